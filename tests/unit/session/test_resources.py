"""Resource limits and `resources`, across turns and restarts."""

from corral.protocol.api.requests import Limits
from corral.protocol.api.results import Resources
from corral.protocol.messages.instructions import Finished
from corral.protocol.messages.keepers import (
    LimitExceeded,
    Monitor,
    ResourcesMeasured,
    Spawn,
    Spawned,
    Terminate,
    TreeExited,
    Write,
)
from tests.unit.session.harness import KEEPER, make_turn

LIMITS = Limits(max_memory=1 << 30)
EXCEEDED = LimitExceeded("memory", 1 << 30, 3 << 29)


def send_resources(harness, cpu_seconds, peak_memory_bytes):
    harness.step(ResourcesMeasured(harness.process, Resources(cpu_seconds, peak_memory_bytes)))


def test_resources_that_adoption_repeats_count_once(harness):
    harness.prompt(make_turn(limits=LIMITS))
    send_resources(harness, 2, 100)
    harness.restart()
    send_resources(harness, 2, 100)
    assert harness.send_status().get_one(Monitor) == Monitor(harness.process, 1 << 30)
    send_resources(harness, 3, 100)
    assert harness.end_turn().get_one(Finished).completion.resources == Resources(3, 100)


def test_turn_without_new_sample_reports_the_unchanged_peak(harness):
    harness.prompt(make_turn(limits=LIMITS))
    send_resources(harness, 2, 100)
    assert harness.end_turn().get_one(Monitor) == Monitor(harness.process, 1 << 30, is_idle=True)
    harness.step(make_turn(2))
    assert harness.end_turn().get_one(Finished).completion.resources == Resources(0, 100)


def test_limit_restarts_an_agent_whose_keeper_cannot_enforce_it(harness):
    harness.prompt(make_turn())
    harness.end_turn()
    effects = harness.step(make_turn(2, limits=LIMITS))
    assert effects.get_one(Terminate) and not effects.get_all(Write)


def test_agent_that_exceeds_a_limit_during_verify_fails_the_turn(harness):
    harness.prompt(make_turn(verify="make test", limits=LIMITS))
    name = harness.end_turn().get_one(Spawn).process
    monitor = harness.step(Spawned(name, KEEPER)).get_one(Monitor)
    assert monitor == Monitor(name, 1 << 30, peers=((KEEPER.pid, KEEPER.start_ticks),))
    harness.send_status(stop_level="kill", exceeded=EXCEEDED)
    harness.step(TreeExited(name, "empty", exit_code=0))
    error = harness.send_exit(exit_code=-9).get_one(Finished).completion.error
    assert error.code == "resource_limit_exceeded"
    assert "peak of 1.5G of memory, above --max-memory 1G" in error.message
