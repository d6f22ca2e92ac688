"""Event orders that the simulator reaches too rarely to guard."""

from msgspec.structs import replace

from corral.actors.providers.adapter import Profile
from corral.actors.session.messages import ProfileLoaded, Restored
from corral.protocol.messages.instructions import Finished
from corral.protocol.messages.keepers import Spawn, TreeFound, Write
from corral.protocol.storage.records import Conversation
from tests.unit.session.harness import AGENT, make_turn


def test_write_numbers_follow_keeper_after_writes_without_checkpoint(harness):
    harness.prompt(make_turn())
    harness.end_turn()
    harness.restart(answer="answer")
    harness.write_count += 2  # a full disk kept these writes out of the checkpoint
    expected_number = harness.write_count + 1
    harness.send_status()
    assert harness.step(make_turn(2)).get_one(Write).number == expected_number


def test_name_of_found_process_is_not_reused_after_checkpoint_loss(harness):
    harness.step(TreeFound("session-a-4"))
    harness.step(Restored(None, 0))
    harness.step(make_turn())
    assert harness.step(ProfileLoaded(Profile())).get_one(Spawn).process == "session-a-5"


def test_outdated_conversation_does_not_replace_that_of_live_process(harness):
    harness.prompt(make_turn())
    harness.send_frame(id=harness.request_id, error={"code": 529})
    harness.step(make_turn(2, agent=replace(AGENT, conversation=Conversation("outdated"))))
    assert harness.end_turn().get_one(Finished).conversation == Conversation("conversation", True)
