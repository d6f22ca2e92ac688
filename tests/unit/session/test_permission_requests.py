import pytest

from corral.actors.session.messages import PermissionFacts, ResolvePermissionFacts
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.requests import Limits, Permit
from corral.protocol.messages.calls import ClientResponse, DescribeAgents, ReplyAddress
from corral.protocol.messages.instructions import Abort, Progress
from corral.protocol.messages.keepers import Write
from tests.unit.session.harness import make_turn

OPTIONS = [{"optionId": kind, "kind": kind} for kind in ("allow_once", "reject_once")]


def request_permission(harness):
    """Return the PermissionFacts that the session then waits for."""
    tool_call = {"toolCallId": "call", "title": "make", "kind": "execute"}
    params = {"sessionId": "conversation", "toolCall": tool_call, "options": OPTIONS}
    effects = harness.send_frame(id="request", method="session/request_permission", params=params)
    return PermissionFacts(effects.get_one(ResolvePermissionFacts).number, "/work", (), ())


def make_permit(call_id):
    return DescribeAgents(ReplyAddress("gateway", "name", call_id), Permit("a", True), ())


def get_outcome(effects):
    (outcome,) = (frame["result"]["outcome"] for frame in effects.get_frames() if "result" in frame)
    return outcome.get("optionId", outcome["outcome"])


@pytest.mark.parametrize(("policy", "expected"), [("allow", "allow_once"), ("deny", "reject_once")])
def test_policy_answers_without_user(harness, policy, expected):
    harness.prompt(make_turn(permissions=policy))
    assert get_outcome(harness.step(request_permission(harness))) == expected


def test_repeated_permit_does_not_allow_next_request(harness):
    harness.prompt(make_turn())
    harness.step(request_permission(harness))
    assert get_outcome(harness.step(make_permit("call"))) == "allow_once"
    harness.step(request_permission(harness))
    assert not harness.step(make_permit("call")).get_all(Write)
    assert harness.status == "needs_input"


def test_cancel_before_facts_arrive_prevents_allow(harness):
    harness.prompt(make_turn(permissions="allow"))
    facts = request_permission(harness)
    assert get_outcome(harness.step(Abort(make_turn(), "cancel"))) == "cancelled"
    assert not harness.step(facts).get_all(Write)


def test_unanswered_request_is_denied_at_permission_timeout_without_stall(harness):
    harness.prompt(make_turn(limits=Limits(permission_timeout=30, stall_timeout=10)))
    harness.step(request_permission(harness))
    effects = harness.advance_time(30)
    assert get_outcome(effects) == "reject_once"
    error = effects.get_one(Progress).expected_completion.error
    assert error.code == ErrorCode.PERMISSION_UNANSWERED
    effects = harness.step(make_permit("late"))
    assert effects.get_one(ClientResponse) and not effects.get_all(Write)
