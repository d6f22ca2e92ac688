"""Every format that corral stores or sends: its type or layout, and its version."""

import dataclasses
import importlib
import pkgutil
import re
import sqlite3
import struct
import tempfile
from contextlib import closing
from pathlib import Path
from typing import get_args, get_type_hints

import msgspec

from corral import actors, protocol
from corral.actors.daemon.topology import build_process_specs
from corral.actors.hub.connector import HubFrame
from corral.actors.hub.host_links import _HostFrame as HostFrame
from corral.actors.hub.registry import _Stored as Members
from corral.actors.hub.uplink import Membership
from corral.actors.journal.schema import MIGRATIONS
from corral.actors.keeper import files as keeper_files
from corral.actors.keeper import records as keeper_records
from corral.actors.keeper import wire as keeper_wire
from corral.actors.session.io import checkpoint_file
from corral.actors.session.io.checkpoint_file import PrunedAgents
from corral.actors.session.state import SessionState
from corral.actors.workspace.jobs import archive_format
from corral.actors.workspace.jobs.archive_format import Manifest
from corral.protocol.api.replies import AnyReply
from corral.protocol.api.requests import Call, CallerEnvironment
from corral.protocol.api.results import Event
from corral.protocol.api.version import PROTOCOL
from corral.protocol.hub import credentials
from corral.protocol.hub.credentials import Credential
from corral.protocol.hub.wire import _TOKEN_PREFIX, Token
from corral.protocol.messages.base import Effect, Message
from corral.protocol.messages.merges import MergeQueueRecord
from corral.protocol.messages.workspaces import WorkspaceRecord
from corral.protocol.storage import trace
from corral.protocol.storage.home import Home
from corral.protocol.storage.records import AgentRecord, OperationRecord
from corral.temporal.worker import _HomeIdentity as WorkerIdentity


def list_subclasses(base):
    return [cls for child in base.__subclasses__() for cls in (child, *list_subclasses(child))]


def get_stored_types():
    """By format. A list stands for a union whose tags need not be unique."""
    stored_types = {
        "journal.operations": OperationRecord,
        "journal.agents": AgentRecord,
        "journal.holdings": AgentRecord,
        "journal.workspaces": WorkspaceRecord,
        "journal.merge_queues": MergeQueueRecord,
        "caller": CallerEnvironment,
        "event": Event,
        "checkpoint": SessionState,
        "pruned_agents.state": SessionState,
        "manifest": build_archive_manifest_type(),
        "members": Members,
        "membership": Membership,
        "credential": Credential,
        "token": Token,
        "worker": WorkerIdentity,
        "trace.line": trace.TraceHeader
        | trace.TraceStart
        | trace.Snapshot
        | trace.TraceStep
        | trace.TraceEnd,
        "trace.effect": list(get_args(Effect)),
    }
    for process_spec in build_process_specs(Home("/"), "", "", lambda: None):
        for kind, create_machine in process_spec.machines.items():
            machine_type = type(create_machine(""))
            stored_types[f"trace.state.{kind}"] = machine_type
            stored_types[f"trace.event.{kind}"] = get_type_hints(machine_type.handle_event)["event"]
    return stored_types | {"trace.message": list_message_types()}


def get_wire_types():
    return {
        "wire.call": Call,
        "wire.reply": AnyReply,
        "wire.event": Event,  # a reply's page holds these as raw JSON
        "wire.hub_frame": HubFrame,
        "wire.host_frame": HostFrame,
    }


def get_family(format_name):
    """Formats with the same prefix, such as `trace.line` and `trace.effect`, share a version."""
    return format_name.partition(".")[0]


def get_versions():
    """By family. The versions of events, pruned agents and tokens are part of a name."""
    session_sources = Path(checkpoint_file.__file__).parent.glob("*.py")
    session_text = "".join(path.read_text() for path in session_sources)
    return {
        "journal": len(MIGRATIONS),
        "event": parse_version(r"\.v(\d+)\.", Home("/").get_event_log_path("agent").name),
        "checkpoint": checkpoint_file.VERSION,
        "pruned_agents": parse_version(r"pruned-agents\.v(\d+)\.", session_text),
        "keeper_files": keeper_files.VERSION,
        "keeper_link": keeper_wire.VERSION,
        "manifest": archive_format.VERSION,
        "trace": trace.VERSION,
        "token": parse_version(r"(\d+)", _TOKEN_PREFIX),
        **dict.fromkeys(("members", "membership", "credential", "worker"), credentials.VERSION),
        # A caller's environment is stored as the `Call` carried it.
        **dict.fromkeys(("wire", "caller"), PROTOCOL),
    }


def get_layouts():
    """By family: the SQL columns and binary records, which have no msgspec type."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "pruned.sqlite3")
        with closing(PrunedAgents(path)) as pruned_agents:
            assert pruned_agents.save_checkpoints({})
        pruned_columns = list_columns(path)
    return {
        "journal": list_columns(":memory:", ";".join(MIGRATIONS)),
        "pruned_agents": pruned_columns,
        "checkpoint": list_binary_records(checkpoint_file),
        "keeper_files": [*list_binary_records(keeper_files), keeper_records._STATUS.format],
        "keeper_link": list_binary_records(keeper_wire, keeper_records),
    }


def parse_version(pattern, text):
    return max(map(int, re.findall(pattern, text)))


def list_columns(path, script=""):
    query = """
        SELECT t.name || '.' || c.name || ' ' || c.type || iif(c."notnull", ' NOT NULL', '')
            || iif(c.pk, ' KEY', '') || coalesce(' DEFAULT ' || c.dflt_value, '')
        FROM sqlite_master t, pragma_table_info(t.name) c
        WHERE t.type = 'table' ORDER BY t.name, c.cid
    """
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)
        return [column for (column,) in db.execute(query)]


def list_binary_records(*modules):
    values = (value for module in modules for value in vars(module).values())
    return sorted(value.format for value in values if isinstance(value, struct.Struct))


def build_archive_manifest_type():
    """`Manifest` is a dataclass whose keys are in a separate table. This Struct combines them."""

    def convert_field(field):
        options = {"default": field.default, "default_factory": field.default_factory}
        defaults = {
            key: value for key, value in options.items() if value is not dataclasses.MISSING
        }
        encoded_name = archive_format._KEY_BY_FIELD[field.name]
        return field.name, field.type, msgspec.field(name=encoded_name, **defaults)

    return msgspec.defstruct("Manifest", [*map(convert_field, dataclasses.fields(Manifest))])


def list_message_types():
    """Import every module first, so that the list does not depend on what other tests imported."""
    prefixes = tuple(f"{package.__name__}." for package in (actors, protocol))
    for package, prefix in zip((actors, protocol), prefixes, strict=True):
        for module in pkgutil.walk_packages(package.__path__, prefix):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
    message_types = {cls for cls in list_subclasses(Message) if cls.__module__.startswith(prefixes)}
    return sorted(message_types, key=repr)
