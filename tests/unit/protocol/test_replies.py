"""Typed replies have the untagged JSON of the protocol, and decode to their own type."""

import json

import pytest
from msgspec import Raw

from corral.actors.hub import authorization
from corral.protocol.api import codec, replies
from corral.protocol.api.errors import CorralError, ErrorInfo
from corral.protocol.api.replies import check_reply, decode_reply
from corral.protocol.api.results import Operation, Workspace
from corral.protocol.messages.calls import ClientResponse

SCOPE = "hub:0123456789ab:"


@pytest.mark.parametrize(
    ("reply", "expected_fields"),
    [
        (replies.ErrorReply("1", ErrorInfo("c", "m")), {"error"}),
        (replies.OperationReply("1", Operation(key="k")), {"operation"}),
        (replies.AgentListReply("1", ()), {"agents"}),
        (replies.WorkspaceListReply("1", ()), {"workspaces"}),
        (replies.PingReply("1", False), {"working"}),
        (replies.ShutdownReply("1", replies.ShutdownResult()), {"farewell"}),
        (replies.MemberListReply("1", (), "tcp://h:1"), {"members", "endpoint"}),
        (replies.EndpointReply("1", "tcp://h:1"), {"endpoint"}),
    ],
)
def test_reply_round_trips_without_a_tag(reply, expected_fields):
    frame = codec.encode(reply)
    assert json.loads(frame).keys() == {"id", *expected_fields}
    assert decode_reply(frame) == reply
    response = ClientResponse("name", reply)
    assert codec.Decoder(ClientResponse).decode(codec.encode(response)) == response


def test_absent_optional_result_checks_as_its_reply_type():
    frame = codec.encode(replies.MemberReply("1"))
    assert frame == b'{"id":"1"}'
    assert check_reply(decode_reply(frame), replies.MemberReply).member is None


@pytest.mark.parametrize("workspaces", [(), (Workspace(id="w"),)])
def test_listing_with_both_fields_from_an_older_hub_has_its_workspaces(workspaces):
    reply = decode_reply(codec.encode({"id": "1", "agents": [], "workspaces": workspaces}))
    assert check_reply(reply, replies.WorkspaceListReply).workspaces == workspaces


def test_check_raises_for_an_error_or_another_result():
    with pytest.raises(CorralError, match="the cause"):
        check_reply(replies.ErrorReply("1", ErrorInfo("c", "the cause")), replies.MemberReply)
    with pytest.raises(CorralError, match="OperationReply was expected"):
        check_reply(replies.PingReply("1", True), replies.OperationReply)


def unscope_page(events):
    reply = replies.PageReply("1", replies.Page("a", Raw(events), False))
    return authorization.remove_reply_scope(SCOPE, reply)


def test_scope_is_removed_only_from_the_key_of_an_event():
    other_fields = {"data": {"key": f"{SCOPE}x"}, "future_field": 1}
    reply = unscope_page(json.dumps([{"key": f"{SCOPE}é", **other_fields}, {"seq": 2}]))
    assert json.loads(bytes(reply.page.events)) == [{"key": "é", **other_fields}, {"seq": 2}]


@pytest.mark.parametrize("events", ["7", "[7]", '[{"key":7}]'])
def test_malformed_page_from_a_host_becomes_an_error(events):
    assert isinstance(unscope_page(events), replies.ErrorReply)
