"""For which tasks a batch requests spares, and when it releases them."""

import pytest

from corral.actors.admission.machine import Admission
from corral.actors.batch.prefetch import MAX_PREFETCH_COUNT
from corral.protocol.api.requests import Worktree
from corral.protocol.messages.admission import Circuit, CircuitsChanged, Configure, WatchCircuits
from corral.protocol.messages.base import PeerUp, Send
from corral.protocol.messages.batches import StopBatch
from corral.protocol.messages.spares import SparesReleased
from tests.unit.batch.driver import Driver, make_task


def submit_tasks(task_count, **options):
    driver = Driver()
    tasks = (make_task(str(index), worktree=Worktree()) for index in range(task_count))
    driver.submit(*tasks, **options)
    return driver


@pytest.mark.parametrize(
    ("task_count", "jobs", "expected"),
    [(4, 4, 0), (5, 4, 1), (20, 4, 4), (40, 16, MAX_PREFETCH_COUNT)],
)
def test_count_is_bounded(task_count, jobs, expected):
    assert submit_tasks(task_count, jobs=jobs).spare_counts.get("/repo", 0) == expected


@pytest.mark.parametrize(
    "task",
    [
        make_task("b"),
        make_task("b", worktree=Worktree(pr=7)),
        make_task("b", worktree=Worktree(), host="other"),
        make_task("b", "a", worktree=Worktree(), base_from="a"),
        make_task("b", "a", worktree=Worktree(), fork_from="a"),
        make_task("b", "a", worktree=Worktree(base="main")),
        make_task("b", "a", worktree=Worktree(branch="shared")),
    ],
)
def test_task_gets_no_spare(task):
    driver = Driver()
    driver.submit(make_task("a", worktree=Worktree(branch="shared")), task, jobs=1)
    assert (driver.started_keys, driver.spare_counts) == (["b/a"], {})


def test_batch_of_an_agent_gets_no_spare():
    assert submit_tasks(2, jobs=1, calling_agent="agent").spare_counts == {}


def test_only_open_circuit_of_the_task_suspends_its_request():
    driver = submit_tasks(2, jobs=1)
    for circuit, expected in ((Circuit("p"), 0), (Circuit("other"), 1), (Circuit("p", "large"), 1)):
        driver.deliver(CircuitsChanged((circuit,)))
        assert driver.spare_counts == {"/repo": expected}


def test_changed_max_running_decides_whether_setup_is_deferred():
    driver, admission = submit_tasks(3, jobs=2), Admission()
    admission.step(WatchCircuits("b", is_watching=True), 0)
    for max_running, expected in ((1, True), (2, False)):
        effects = admission.step(Configure(max_running), 0)
        driver.deliver(*(effect.message for effect in effects if isinstance(effect, Send)))
        assert driver.machine.prefetch.requests["/repo"].defers_setup == expected


def test_request_is_repeated_after_restart_of_peer():
    driver = submit_tasks(2, jobs=1)
    driver.spare_counts = {}
    driver.deliver(PeerUp())
    assert driver.spare_counts == {"/repo": 1}


def test_canceled_batch_ends_after_release():
    driver = submit_tasks(2, jobs=1)
    driver.is_release_delayed = True
    driver.cancel()
    assert (driver.spare_counts, driver.record.stage) == ({}, "running")
    driver.deliver(SparesReleased())
    assert (driver.record.stage, driver.environments) == ("ended", set())


def test_stopped_batch_waits_for_release_until_deadline():
    driver = submit_tasks(2, jobs=1)
    driver.is_release_delayed = True
    driver.deliver(StopBatch(deadline=9))
    driver.finish("b/0", "canceled")
    assert (driver.record.stage, driver.timer_at) == ("stopping", 9)
    driver.expire_timer()
    assert driver.record.stage == "ended"
