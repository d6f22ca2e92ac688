"""Launch, prompt, repeated instructions and --verify."""

from corral.actors.session import errors
from corral.actors.session.messages import GetProfile, Restore, Restored
from corral.protocol.messages.base import STORE, Send
from corral.protocol.messages.calls import DeleteEnvironment
from corral.protocol.messages.instructions import Abort, ExecuteTask, Finished, Progress, Steer
from corral.protocol.messages.keepers import (
    Limit,
    Output,
    Spawn,
    Spawned,
    Start,
    Terminate,
    TreeExited,
    TreeStatus,
    Write,
)
from corral.protocol.storage.records import GracePeriods
from tests.unit.session.harness import KEEPER, make_turn


def test_events_before_restore_are_deferred(harness):
    assert harness.session.step(make_turn(), 0) == [Send(STORE, Restore("a"))]
    assert harness.session.step(make_turn(), 0) == []
    harness.step(Restored(None, 0))
    assert harness.stage == "starting"


def test_start_and_prompt_are_sent_only_after_their_checkpoint(harness):
    harness.request_keeper(make_turn())
    effects = harness.step(Spawned(harness.process, KEEPER))
    assert effects.get_one(Start) in [send.message for send in effects.checkpoint.then]
    effects = harness.finish_handshake()
    assert effects.get_one(Write) in [send.message for send in effects.checkpoint.then]
    assert effects.get_one(Write).begins_turn and harness.stage == "prompted"


def test_turn_without_prompt_succeeds_after_handshake(harness):
    effects = harness.prompt(make_turn(prompt=None))
    report = effects.get_one(Finished)
    assert report.completion.result == "succeeded" and not report.completion.delivered
    assert not effects.get_all(Write) and harness.status == "idle"


def test_second_turn_reuses_idle_process(harness):
    harness.prompt(make_turn())
    report = harness.end_turn().get_one(Finished)
    assert report.completion.text == "answer" and report.left_idle
    effects = harness.step(make_turn(2))
    assert effects.get_one(Write).process == harness.process and not effects.get_all(Spawn)


def test_success_without_keep_is_reported_only_after_process_exit(harness):
    harness.prompt(make_turn(keep=False))
    effects = harness.end_turn()
    assert effects.get_one(Terminate).stop_level == "ask" and not effects.get_all(Finished)
    effects = harness.send_exit(exit_code=0)
    assert effects.get_one(Finished).completion.result == "succeeded" and effects.is_stopped


def test_turn_without_model_output_fails(harness):
    harness.prompt(make_turn())
    completion = harness.respond({"stopReason": "end_turn"}).get_one(Finished).completion
    assert completion.error == errors.EMPTY_TURN.error


def test_turn_fails_only_at_tenth_lost_launch(harness):
    harness.request_keeper(make_turn())
    for _ in range(9):
        harness.process = harness.send_exit(started=False, written=0).get_one(Spawn).process
    report = harness.send_exit(started=False, written=0).get_one(Finished)
    assert report.completion.error.code == "agent_start_failed"


def test_idle_process_that_exits_before_reading_prompt_is_relaunched(harness):
    harness.prompt(make_turn(prompt=None))
    prompt_write = harness.step(make_turn(2)).get_one(Write)
    effects = harness.send_exit(written=prompt_write.number - 1, exit_code=0)
    assert effects.get_all(GetProfile) and harness.stage == "starting"


def test_exit_after_delivered_prompt_fails_without_relaunch(harness):
    harness.prompt(make_turn())
    effects = harness.send_exit(written=harness.write_count, exit_code=1, stderr="out of memory")
    completion = effects.get_one(Finished).completion
    assert completion.delivered and completion.error.message.endswith("out of memory")
    assert not effects.get_all(Spawn)


def test_repeat_during_turn_renews_lease_without_second_prompt(harness):
    harness.prompt(make_turn(lease_until=1010))
    effects = harness.step(make_turn(lease_until=1020))
    assert effects.get_one(Progress) == Progress(1) and not effects.get_all(Write)
    assert effects.get_one(Limit).lease_until == 1020


def test_repeat_after_turn_gets_same_report(harness):
    harness.prompt(make_turn())
    report = harness.end_turn().get_one(Finished)
    effects = harness.step(make_turn())
    assert effects.get_one(Finished) == report and not effects.get_all(Write)


def test_rejected_steer_stays_rejected_when_repeated_in_next_turn(harness):
    harness.prompt(make_turn(prompt=None))
    steer = ExecuteTask("steer", 2, Steer("more", "boot"), GracePeriods())
    report = harness.step(steer).get_one(Finished)
    assert report.completion == errors.NO_TURN_TO_STEER
    harness.step(make_turn(3))
    assert harness.step(steer).get_one(Finished) == report


def start_verify(harness, instruction):
    harness.prompt(instruction)
    effects = harness.end_turn()
    assert not effects.get_all(Finished)
    name = effects.get_one(Spawn).process
    assert harness.step(Spawned(name, KEEPER)).get_one(Start).arguments[2] == "make test"
    assert harness.step(TreeStatus(name, 102, 0)).get_one(DeleteEnvironment)
    return name


def test_passing_verify_gives_success(harness):
    name = start_verify(harness, make_turn(verify="make test"))
    completion = harness.step(TreeExited(name, "empty", exit_code=0)).get_one(Finished).completion
    assert (completion.result, completion.text) == ("succeeded", "answer")


def test_failing_verify_overrides_agent_success(harness):
    name = start_verify(harness, make_turn(verify="make test"))
    harness.step(Output(name, b"3 failed", 8, 0))
    completion = harness.step(TreeExited(name, "empty", exit_code=2)).get_one(Finished).completion
    assert (completion.error.code, completion.exit_code) == ("verify_failed", 2)
    assert completion.error.message.endswith("3 failed")
    assert completion.feedback.endswith(
        "make test\n\nIt exited with status 2. Its output ends:\n3 failed"
    )


def test_cancel_during_verify_wins_over_its_later_success(harness):
    instruction = make_turn(verify="make test")
    name = start_verify(harness, instruction)
    commands = harness.step(Abort(instruction, "cancel")).get_all(Terminate)
    assert {command.process for command in commands} == {harness.process, name}
    assert not harness.step(TreeExited(name, "empty", exit_code=0)).get_all(Finished)
    assert harness.send_exit().get_one(Finished).completion.result == "canceled"
