"""A follow-up has the number of its phase and the next index, and takes over the kept process."""

import pytest

from corral.protocol.messages.instructions import Abort, Finished, Progress
from corral.protocol.messages.keepers import Terminate, Write
from tests.unit.session.harness import make_stop, make_turn

FOLLOW_UP = make_turn(index=1, prompt="again", keep=False)


@pytest.fixture
def idle_harness(harness):
    """The first turn has ended, and its process is kept."""
    harness.prompt(make_turn())
    harness.send_text("first")
    harness.end_turn()
    return harness


def test_follow_up_is_prompted_once(idle_harness):
    [frame] = idle_harness.step(FOLLOW_UP).get_frames()
    assert frame["params"]["prompt"][0]["text"] == "again"
    repeat = idle_harness.step(FOLLOW_UP)
    assert repeat.get_one(Progress).turn_index == 1 and not repeat.get_all(Write)
    assert idle_harness.step(make_turn()).get_one(Finished).turn_index == 0


def test_abort_of_unseen_follow_up_finishes_only_after_process_exit(idle_harness):
    effects = idle_harness.step(Abort(FOLLOW_UP, "cancel"))
    assert effects.get_all(Terminate) and not (effects.get_frames() or effects.get_all(Finished))
    report = idle_harness.send_exit().get_one(Finished)
    assert (report.turn_index, report.completion.delivered, report.left_idle) == (1, False, False)


@pytest.mark.parametrize("kind", ["stop", "interrupt"])
def test_stop_or_interrupt_between_turns_cancels_follow_up(idle_harness, kind):
    idle_harness.step(make_stop(kind, 2))
    effects = idle_harness.step(FOLLOW_UP)
    assert not (effects.get_frames() or effects.get_all(Finished))
    [report] = [r for r in idle_harness.send_exit().get_all(Finished) if r.step == "turn"]
    assert report.completion.result == "canceled"


def test_probe_reports_first_model_output_only(harness):
    harness.prompt(make_turn(is_probe=True))
    assert harness.send_text("one").get_one(Progress).has_model_output
    assert not harness.send_text("two").get_all(Progress)
