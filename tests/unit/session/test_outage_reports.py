"""What the session reports of an outage, and whether it keeps the agent's process."""

import pytest

from corral.protocol.messages.instructions import Finished
from corral.protocol.messages.keepers import Terminate
from tests.unit.session.harness import make_turn

RATE_LIMIT = {"code": -32003, "message": "Rate limit"}


def send_rate_limit(harness):
    return harness.send_frame(id=harness.request_id, error=RATE_LIMIT)


@pytest.mark.parametrize("has_output", [False, True])
def test_prompt_is_retained_after_model_output(harness, has_output):
    harness.prompt(make_turn(prompt="/review", expand_prompt=True, keep=False))
    if has_output:
        harness.send_update("tool_call", toolCallId="1", title="Edit")
    send_rate_limit(harness)
    outage = harness.send_exit().get_one(Finished).completion.outage
    assert outage.is_prompt_retained == has_output


@pytest.mark.parametrize("is_stopped", [False, True])
def test_kept_process_is_stopped_only_before_a_wait(harness, is_stopped):
    harness.prompt(make_turn(awaits_outage=is_stopped))
    effects = send_rate_limit(harness)
    assert bool(effects.get_all(Terminate)) == is_stopped
    report = (harness.send_exit() if is_stopped else effects).get_one(Finished)
    assert report.completion.outage and report.left_idle != is_stopped


def test_outage_during_handshake_is_undelivered(harness):
    harness.launch(make_turn())
    harness.respond({"protocolVersion": 1})
    send_rate_limit(harness)
    completion = harness.send_exit().get_one(Finished).completion
    assert not completion.delivered and not completion.outage.is_prompt_retained
