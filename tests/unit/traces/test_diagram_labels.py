import json

import pytest
from msgspec import Raw

from corral.actors.hub.messages import RevokeWork, WorkRevoked
from corral.actors.session.messages import AnswerLoaded, ReadAnswer
from corral.traces.diagrams import render_perfetto
from corral.traces.reader import RawStep, get_tag


def get_slice(actor, event_tag, receiver, message_tag):
    effects = [{"type": "Send", "to": receiver, "message": {"type": message_tag}}]
    step = RawStep(1.0, actor, Raw(json.dumps({"type": event_tag})), Raw(json.dumps(effects)))
    return json.loads(b"".join(render_perfetto([step])))["traceEvents"][-1]


@pytest.mark.parametrize(
    ("actor", "event_type", "receiver", "message_type"),
    [
        ("session/a", AnswerLoaded, "store", ReadAnswer),
        ("recall/a", RevokeWork, "hub", WorkRevoked),
    ],
)
def test_shared_tag_is_labeled_with_class_of_receiver(actor, event_type, receiver, message_type):
    labels = get_slice(actor, get_tag(event_type), receiver, get_tag(message_type))
    assert labels["name"] == event_type.__name__
    assert labels["args"]["sends"] == [f"{message_type.__name__} to {receiver}"]


def test_unknown_tag_is_its_own_label():
    labels = get_slice("fence/k", "NewEvent", "journal", "NewMessage")
    assert (labels["name"], labels["args"]["sends"]) == ("NewEvent", ["NewMessage to journal"])
