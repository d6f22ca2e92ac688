"""Print the JSON Schema of every frame on a hub's socket. docs/protocol.md explains it."""

import json

import msgspec

from corral.protocol.api.replies import AnyReply
from corral.protocol.api.requests import Call
from corral.protocol.api.results import Event
from corral.protocol.api.version import PROTOCOL
from corral.protocol.hub.wire import (
    Dispatch,
    Heartbeat,
    HeartbeatAck,
    HostAnswer,
    Token,
    UsageAck,
    UsageReport,
)


def build_schema() -> str:
    frame_types = (
        Call,
        AnyReply,
        Event,
        Token,
        Heartbeat,
        HostAnswer,
        HeartbeatAck,
        Dispatch,
        UsageReport,
        UsageAck,
    )
    _, definitions = msgspec.json.schema_components(frame_types)
    # These two are passed on without being parsed, so their types do not say what they hold.
    events = {"type": "array", "items": {"$ref": "#/$defs/Event"}}
    definitions["Page"]["properties"]["events"] = events
    definitions["Dispatch"]["properties"]["request"] = {"$ref": "#/$defs/Call/properties/request"}
    document = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"corral's protocol, version {PROTOCOL}",
        "$defs": definitions,
    }
    return json.dumps(document, indent=1) + "\n"


if __name__ == "__main__":
    print(build_schema(), end="")
