"""When the session aborts an agent's own retries, and which outage it then reports."""

import pytest

from corral.actors.providers.acp_traits import CLAUDE, GEMINI
from corral.protocol.api.requests import Limits
from corral.protocol.messages.instructions import Finished
from corral.protocol.messages.keepers import Terminate
from corral.protocol.storage.records import Outage
from tests.unit.session.harness import make_turn


def start_turn(harness, agent_name=CLAUDE, outage_timeout=900):
    limits = Limits(outage_timeout=outage_timeout)
    harness.launch(make_turn(limits=limits, awaits_outage=bool(outage_timeout)))
    agent = {"agentInfo": {"name": agent_name}, "agentCapabilities": {"loadSession": True}}
    harness.respond({"protocolVersion": 1, **agent})
    harness.respond({"sessionId": "conversation"})
    if agent_name == CLAUDE:
        harness.respond({})  # to session/set_mode
    assert harness.stage == "prompted"


def send_retry(harness, status, delay_s):
    message = {"subtype": "api_retry", "error_status": status, "retry_delay_ms": delay_s * 1000}
    return harness.send_frame(method="_claude/sdkMessage", params={"message": message})


def is_aborted(effects):
    return "session/cancel" in [frame["method"] for frame in effects.get_frames()]


def count_retries_until_abort(harness, status, delay_s):
    for retry_count in range(1, 100):
        if is_aborted(send_retry(harness, status, delay_s)):
            return retry_count
        harness.advance_time(delay_s)
    return None


def get_outage(harness):
    harness.respond({"stopReason": "cancelled"})
    return harness.send_exit().get_one(Finished).completion.outage


@pytest.mark.parametrize(
    ("status", "has_output", "outage_timeout", "expected_count"),
    [
        (529, False, 900, 3),
        (None, False, 900, 3),
        (429, True, 900, 30),
        (429, True, 10, 5),
        (529, True, 0, 1),
        (401, True, 0, 2),
        (400, False, 0, None),
    ],
)
def test_retries_end_at_their_timeout(harness, status, has_output, outage_timeout, expected_count):
    start_turn(harness, outage_timeout=outage_timeout)
    if has_output:
        harness.send_text("working")
    assert count_retries_until_abort(harness, status, 2) == expected_count


def test_model_output_restarts_the_timeout(harness):
    start_turn(harness)
    for _ in range(3):
        harness.send_text("working")
        assert not is_aborted(send_retry(harness, 529, 50))
        harness.advance_time(50)


def test_long_retry_after_is_the_reset_time(harness):
    start_turn(harness)
    assert send_retry(harness, 429, 30).get_all(Terminate)
    assert get_outage(harness) == Outage(harness.now + 30, True)


def test_kept_process_survives_abort_if_nothing_waits(harness):
    start_turn(harness, outage_timeout=0)
    effects = send_retry(harness, 529, 1)
    assert is_aborted(effects) and not effects.get_all(Terminate)


@pytest.mark.parametrize("has_output", [False, True])
def test_gemini_is_aborted_only_while_it_has_nothing_to_forget(harness, has_output):
    start_turn(harness, GEMINI, outage_timeout=1)
    if has_output:
        harness.send_update("tool_call", toolCallId="1", title="Edit")
    text = '[Retry 1/10] {"error":{"code":503}}. Retrying in 5s...'
    effects = harness.send_update("agent_thought_chunk", content={"type": "text", "text": text})
    assert is_aborted(effects) is not has_output
    if not has_output:
        assert get_outage(harness) == Outage(None, False)


@pytest.mark.parametrize(("message", "expected"), [("Try again in 20s.", 1020), ("No.", None)])
def test_past_reset_time_gives_way_to_the_message(harness, message, expected):
    start_turn(harness)
    error = {"code": -32003, "message": message, "data": {"resetsAt": 999}}
    harness.send_frame(id=harness.request_id, error=error)
    assert harness.send_exit().get_one(Finished).completion.outage.reset_at == expected
