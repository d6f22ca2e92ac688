"""The loss of a keeper, and restoring a session from its checkpoint."""

from msgspec.structs import replace

from corral.actors.session import errors
from corral.actors.session.messages import Restored
from corral.protocol.messages.instructions import Abort, Finished
from corral.protocol.messages.keepers import Adopt, Discard, Spawn, Terminate, TreeFound, Write
from tests.unit.session.harness import KEEPER, make_stop, make_turn


def test_killed_keeper_with_cgroup_fails_turn(harness):
    harness.prompt(make_turn())
    effects = harness.send_exit("swept")
    assert effects.get_one(Finished).completion.error == errors.KEEPER_KILLED.error
    assert effects.get_one(Discard) and effects.is_stopped


def test_killed_keeper_without_cgroup_quarantines_agent_until_resolved(harness):
    harness.prompt(make_turn(), replace(KEEPER, containment="subreaper", cgroup=None))
    effects = harness.send_exit("lost")
    assert effects.get_one(Finished).completion.result is None and not effects.get_all(Discard)
    assert harness.step(make_turn(2)).get_one(Finished).completion == errors.STILL_UNACCOUNTED
    assert harness.step(make_stop("absolve", 3)).get_one(Discard) and harness.status == "stopped"


def test_restart_in_mid_turn_continues_without_second_prompt(harness):
    harness.prompt(make_turn())
    harness.send_text("first ")
    assert harness.restart(answer="first ").get_one(Adopt).offset == harness.offset
    harness.step(make_turn())
    assert not harness.send_status().get_all(Write)
    assert harness.end_turn().get_one(Finished).completion.text == "first answer"


def test_restart_resends_unconfirmed_prompt_with_same_number(harness):
    prompt_write = harness.prompt(make_turn()).get_one(Write)
    harness.restart()
    harness.write_count -= 1
    assert harness.send_status().get_one(Write) == prompt_write


def test_turn_that_ended_during_restart_wins_over_deferred_cancel(harness):
    harness.prompt(make_turn())
    harness.restart()
    assert not harness.step(Abort(make_turn(), "cancel")).get_all(Terminate)
    assert harness.end_turn().get_one(Finished).completion.result == "succeeded"
    assert not harness.send_status().get_all(Terminate)


def test_unresponsive_keeper_delays_cancel_only_until_adoption_timeout(harness):
    harness.prompt(make_turn())
    harness.restart()
    harness.step(Abort(make_turn(), "cancel"))
    assert harness.advance_time(5).get_one(Terminate)


def test_reboot_during_launch_gives_unknown_outcome(harness):
    harness.request_keeper(make_turn())
    effects = harness.restart(boot="next boot")
    assert effects.get_one(Finished).completion.result is None and not effects.get_all(Spawn)


def test_unreadable_checkpoint_quarantines_agent(harness):
    harness.step(Restored(None, 0, error="bad checksum"))
    assert harness.status == "quarantined"
    assert harness.step(TreeFound("session-a-4")).get_one(Discard).process == "session-a-4"
    completion = harness.step(make_turn()).get_one(Finished).completion
    assert completion.result is None and "bad checksum" in completion.error.message
