"""Cancel in each stage, interrupts, and the timeouts that stop a turn."""

import pytest

from corral.actors.session.messages import Restored
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.requests import Limits
from corral.protocol.messages.base import Tick
from corral.protocol.messages.instructions import Abort, Finished, IdleTimeoutExpired, Progress
from corral.protocol.messages.keepers import (
    ListProcesses,
    ProcessesListed,
    Spawn,
    Spawned,
    Start,
    Terminate,
    Write,
)
from corral.protocol.storage.records import GracePeriods
from tests.unit.session.harness import KEEPER, make_stop, make_turn

CANCEL = Abort(make_turn(), "cancel")


def test_cancel_before_instruction_prevents_launch(harness):
    harness.step(CANCEL)
    report = harness.step(Restored(None, 0)).get_one(Finished)
    assert report.completion.result == "canceled"
    harness.restart()
    effects = harness.step(make_turn())
    assert effects.get_one(Finished) == report and not effects.get_all(Spawn)


def test_cancel_before_spawned_prevents_start(harness):
    harness.request_keeper(make_turn())
    harness.step(CANCEL)
    assert not harness.step(Spawned(harness.process, KEEPER)).get_all(Start)
    assert harness.send_exit(started=False).get_one(Finished).completion.result == "canceled"


def test_cancel_during_handshake_prevents_prompt(harness):
    harness.launch(make_turn())
    harness.respond({"protocolVersion": 1})
    assert harness.step(CANCEL).get_one(Terminate).stop_level == "terminate"
    assert not harness.respond({"sessionId": "conversation"}).get_all(Write)
    assert not harness.send_exit().get_one(Finished).completion.delivered


def test_cancel_after_prompt_wins_over_later_success(harness):
    harness.prompt(make_turn())
    effects = harness.step(CANCEL)
    assert [frame["method"] for frame in effects.get_frames()] == ["session/cancel"]
    assert effects.get_one(Terminate).stop_level == "ask"
    assert not harness.end_turn().get_all(Finished)
    completion = harness.send_exit().get_one(Finished).completion
    assert completion.result == "canceled" and completion.delivered


def test_cancel_while_counting_stops_process(harness):
    harness.prompt(make_turn())
    harness.step(make_stop("interrupt", 2))
    harness.respond({"stopReason": "cancelled"})
    assert harness.stage == "counting"
    assert harness.step(CANCEL).get_one(Terminate)
    assert not harness.step(ProcessesListed(harness.process, ())).get_all(Finished)
    assert not harness.send_exit().get_all(Finished)[0].left_idle


def test_forced_cancel_after_success_only_escalates_stop(harness):
    harness.prompt(make_turn(keep=False))
    harness.end_turn()
    assert harness.stage == "over"
    assert harness.step(Abort(make_turn(), "cancel", True)).get_one(Terminate).stop_level == "kill"
    assert harness.send_exit().get_one(Finished).completion.result == "succeeded"


def test_late_cancel_does_not_affect_next_turn(harness):
    harness.prompt(make_turn())
    harness.end_turn()
    harness.step(make_turn(2))
    assert not harness.step(CANCEL).get_all(Terminate)
    assert harness.end_turn().get_one(Finished).completion.result == "succeeded"


def test_process_that_survives_sigkill_is_quarantined(harness):
    harness.prompt(make_turn())
    harness.step(Abort(make_turn(), "cancel", True))
    effects = harness.advance_time(GracePeriods().kill_s)
    assert effects.get_one(Progress).quarantined and not effects.get_all(Finished)
    assert harness.status == "quarantined"


def test_stop_cancels_earlier_turn_that_arrives_after_it(harness):
    harness.step(make_stop("stop", 2))
    harness.step(Restored(None, 0))
    harness.restart()
    assert harness.step(make_turn(1)).get_one(Finished).completion.result == "canceled"


def test_interrupt_keeps_process_and_reports_processes_left_running(harness):
    harness.prompt(make_turn())
    assert not harness.step(make_stop("interrupt", 2)).get_all(Terminate)
    assert harness.respond({"stopReason": "cancelled"}).get_one(ListProcesses)
    turn, interrupt = harness.step(ProcessesListed(harness.process, (7,))).get_all(Finished)
    assert turn.completion.result == "canceled" and turn.left_idle
    assert interrupt.completion.left_running == (7,)


def test_ignored_interrupt_is_resent_and_then_escalates(harness):
    harness.prompt(make_turn())
    harness.step(make_stop("interrupt", 2))
    assert harness.advance_time(0.25).get_frames()[0]["method"] == "session/cancel"
    effects = harness.advance_time(GracePeriods().interrupt_s - 0.25)
    assert effects.get_one(Terminate).stop_level == "terminate"


def test_repeated_interrupt_does_not_affect_turn_that_arrives_later(harness):
    harness.prompt(make_turn(prompt=None))
    harness.step(make_stop("interrupt", 3))
    harness.step(make_turn(2))
    assert not harness.step(make_stop("interrupt", 3)).get_all(Write)
    assert harness.end_turn().get_one(Finished).completion.result == "succeeded"


def test_turn_past_deadline_gets_no_prompt(harness):
    harness.launch(make_turn(deadline=harness.now + 5))
    harness.respond({"protocolVersion": 1})
    harness.now += 5
    assert not harness.respond({"sessionId": "conversation"}).get_all(Write)
    assert harness.send_exit().get_one(Finished).completion.result == "timed_out"


def test_slow_handshake_reaches_start_timeout(harness):
    harness.launch(make_turn(limits=Limits(start_timeout=10)))
    assert harness.advance_time(10).get_one(Terminate)
    error = harness.send_exit().get_one(Finished).completion.error
    assert error.code == ErrorCode.START_TIMEOUT


def test_output_restarts_stall_timeout(harness):
    harness.prompt(make_turn(limits=Limits(stall_timeout=10)))
    harness.advance_time(9)
    harness.send_text("working")
    harness.advance_time(9)
    assert harness.status == "running"
    completion = harness.advance_time(1).get_one(Progress).expected_completion
    assert completion.error.code == ErrorCode.AGENT_STALLED


@pytest.mark.parametrize("suspension_s", [11, 3600])
def test_suspension_does_not_count_as_stall(harness, suspension_s):
    harness.prompt(make_turn(limits=Limits(stall_timeout=10)))
    harness.now += suspension_s
    assert not harness.step(Tick()).get_all(Terminate)
    assert harness.advance_time(9).get_one(Terminate)


def test_idle_timeout_stops_process(harness):
    harness.prompt(make_turn(prompt=None, limits=Limits(idle_timeout=30)))
    effects = harness.advance_time(30)
    assert effects.get_one(Terminate) and effects.get_one(IdleTimeoutExpired)
