"""Scheduling, reruns, corrections and recovery of a batch's machine."""

import random

import msgspec
import pytest
from msgspec.structs import replace

from corral.actors.batch.submission import COMPARISONS_PER_TICK
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.requests import Worktree
from corral.protocol.api.results import Operation
from corral.protocol.messages.batches import StopBatch, WakeBatch
from tests.unit.batch.driver import OUTAGE, STORAGE_FAILED, Driver, make_task

A, B, C = make_task("a"), make_task("b"), make_task("c")
B_AFTER_A, C_AFTER_B = make_task("b", "a"), make_task("c", "b")
EDITED_A = make_task("a", prompt="other")
BLOCKED, STOPPED = ErrorCode.DEPENDENCY_FAILED, ErrorCode.DAEMON_UNAVAILABLE


@pytest.fixture
def driver():
    return Driver()


def assert_ended(driver, **expected_results):
    assert (driver.record.stage, driver.machine, driver.environments) == ("ended", None, set())
    assert driver.get_results() == expected_results


def test_tasks_start_in_plan_order_within_jobs(driver):
    driver.submit(B_AFTER_A, A, C, make_task("d"), jobs=2)
    assert driver.started_keys == ["b/a", "b/c"]
    driver.finish("b/a")
    assert driver.list_running_keys() == ["b/c", "b/b"]
    for key in ("b/b", "b/c", "b/d"):
        assert driver.record.stage == "running"
        driver.finish(key)
    assert_ended(driver, **dict.fromkeys("abcd", "succeeded"))


@pytest.mark.parametrize(("result", "outcome"), [("failed", "settled"), (None, "unknown")])
def test_task_without_success_blocks_its_dependents(driver, result, outcome):
    driver.submit(A, B_AFTER_A, C_AFTER_B)
    driver.finish("b/a", result, outcome=outcome)
    assert_ended(driver, a=result, b=BLOCKED, c=BLOCKED)
    assert driver.started_keys == ["b/a"]


@pytest.mark.parametrize(
    ("fields", "plain_keys", "retry_keys"),
    [
        ({"result": "succeeded"}, [], []),
        ({"result": "failed", "delivered": False}, ["b/a"], ["b/a#2"]),
        ({"result": "failed", "error": OUTAGE}, ["b/a"], ["b/a"]),
        ({"result": "failed", "error": OUTAGE, "fenced": True}, [], ["b/a#2"]),
        ({"result": "failed"}, [], ["b/a#2"]),
        ({"result": "canceled", "fenced": True}, [], ["b/a#2"]),
        ({"result": None, "outcome": "unknown"}, [], []),
    ],
)
@pytest.mark.parametrize("retry", [False, True])
def test_rerun_follows_documented_table(driver, fields, plain_keys, retry_keys, retry):
    driver.submit(A)
    driver.finish("b/a", **fields)
    assert driver.submit(A, retry=retry) is None
    assert driver.started_keys[1:] == (retry_keys if retry else plain_keys)


def test_rerun_rejoins_running_task_and_replaces_environment(driver):
    driver.submit(A, jobs=1)
    driver.submit(A, B, jobs=1, retry=True)
    assert (driver.started_keys, driver.environments) == (["b/a"], {"call-2"})
    driver.finish("b/a")
    driver.finish("b/b")
    assert_ended(driver, a="succeeded", b="succeeded")


def test_batch_waits_for_running_task_that_rerun_has_removed(driver):
    driver.submit(A)
    driver.submit(B)
    driver.finish("b/b")
    assert driver.record.stage == "running"
    driver.finish("b/a", "failed")
    assert_ended(driver, b="succeeded")


def test_resent_retry_makes_one_attempt(driver):
    driver.submit(A)
    driver.finish("b/a", "failed")
    driver.submit(A, retry=True, call_id="retry")
    driver.finish("b/a#2", "failed")
    driver.submit(A)
    driver.submit(A, retry=True, call_id="retry")
    assert driver.started_keys == ["b/a", "b/a#2"]
    assert_ended(driver, a="failed")


def test_edit_conflicts_and_leaves_earlier_plan_running(driver):
    driver.submit(A, B_AFTER_A)
    error = driver.submit(EDITED_A, C)
    assert error.code == ErrorCode.KEY_CONFLICT
    assert "since they ran: a." in error.message
    driver.finish("b/a")
    driver.finish("b/b")
    assert_ended(driver, a="succeeded", b="succeeded")


def test_retry_keeps_result_of_edited_task_that_is_running(driver):
    driver.submit(A)
    driver.submit(EDITED_A, retry=True)
    driver.crash()
    driver.deliver(WakeBatch())
    driver.finish("b/a")
    assert_ended(driver, a="succeeded")
    assert driver.states["a"].is_edited


def test_retry_of_task_edited_after_outage_makes_new_attempt(driver):
    driver.submit(A)
    driver.finish("b/a", "failed", error=OUTAGE)
    driver.submit(EDITED_A, retry=True)
    assert driver.list_running_keys() == ["b/a#2"]


def test_retry_makes_new_attempt_if_outage_cannot_be_continued(driver):
    driver.submit(A)
    driver.finish("b/a", "failed", error=replace(OUTAGE, message="From an earlier release."))
    driver.submit(A, retry=True)
    assert driver.list_running_keys() == ["b/a#2"]


def test_comparison_of_many_tasks_yields_to_event_loop(driver):
    tasks = [make_task(str(index)) for index in range(COMPARISONS_PER_TICK + 1)]
    driver.submit(*tasks, jobs=len(tasks))
    driver.submit(*tasks[:-1], replace(tasks[-1], run=EDITED_A.run))
    driver.finish("b/0")
    assert driver.reply is None
    driver.expire_timer()
    assert f"since they ran: {COMPARISONS_PER_TICK}." in driver.reply.error.message
    assert driver.get_results() == {"0": "succeeded"}


def test_cancel_ends_all_tasks_and_retry_opens_next_round(driver):
    driver.submit(A, B_AFTER_A, C, jobs=1)
    driver.cancel()
    driver.submit(A, B_AFTER_A, C)
    assert_ended(driver, **dict.fromkeys("abc", "canceled"))
    driver.submit(A, B_AFTER_A, C, retry=True)
    assert driver.started_keys == ["b/a", "b/a#2", "b/c#2"]
    assert driver.operations["b/a#2"].parent == driver.record.round_key == "b#2"


def test_canceled_task_is_invalid_without_its_dependency_only_if_its_key_is_used(driver):
    driver.submit(A, make_task("b", "a", fork_from="a"), make_task("c", "a", fork_from="a"))
    driver.operations["b/b"] = Operation(key="b/b", result="failed")
    driver.gateway_error = ErrorInfo(ErrorCode.AGENT_NOT_FOUND, "No such agent.")
    driver.cancel()
    assert_ended(driver, a="canceled", b=BLOCKED, c="canceled")


def test_agent_can_replace_only_its_own_plan(driver):
    driver.submit(A, calling_agent="first")
    assert driver.submit(A, B, calling_agent="second").code == ErrorCode.FORBIDDEN
    assert driver.submit(A, C, calling_agent="first") is None
    assert driver.started_keys == ["b/a", "b/c"]


def test_batch_without_stored_plan_is_rejoined(driver):
    driver.submit(A, B, C_AFTER_B)
    driver.finish("b/a", "failed")
    driver.submit(A, B, C_AFTER_B, retry=True)
    driver.finish("b/a#2")
    driver.crash()
    driver.record, driver.plans, driver.states, driver.environments = None, {}, {}, set()
    assert driver.submit(EDITED_A, B, C_AFTER_B).code == ErrorCode.KEY_CONFLICT
    driver.submit(A, B, C_AFTER_B)
    driver.finish("b/b")
    driver.finish("b/c")
    assert driver.started_keys == ["b/a", "b/b", "b/a#2", "b/c"]
    assert_ended(driver, **dict.fromkeys("abc", "succeeded"))


def test_tasks_of_one_branch_share_its_worktree(driver):
    worktree = Worktree("shared")
    driver.submit(make_task("a", worktree=worktree), make_task("b", "a", worktree=worktree))
    driver.finish("b/a", branch="shared", workspace_id="w")
    assert (driver.runs["b/b"].workspace, driver.runs["b/b"].worktree) == ("w", None)


def test_fork_takes_agent_and_provider_of_its_source(driver):
    driver.submit(A, make_task("b", "a", fork_from="a", inherits_provider=True))
    driver.finish("b/a", agent_id="agent", provider="fallback")
    assert (driver.runs["b/b"].fork, driver.runs["b/b"].provider) == ("agent", "fallback")


def test_correction_starts_dependents_of_running_batch(driver):
    driver.submit(A, B_AFTER_A, C_AFTER_B, make_task("d"))
    driver.finish("b/a", "failed")
    driver.correct("b/a")
    assert driver.list_running_keys() == ["b/d", "b/b"]
    assert driver.get_results() == {"a": "failed"}


def test_revoked_correction_blocks_dependents_that_have_not_started(driver):
    driver.submit(A, B_AFTER_A, C, jobs=1)
    driver.finish("b/a", "failed")
    driver.correct("b/a")
    driver.correct("b/a")
    driver.finish("b/c")
    assert_ended(driver, a="failed", b=BLOCKED, c="succeeded")


def test_correction_of_ended_batch_takes_effect_on_rerun(driver):
    driver.submit(A, B_AFTER_A)
    driver.finish("b/a", "failed", error=OUTAGE)
    driver.correct("b/a")
    assert_ended(driver, a="failed", b=BLOCKED)
    driver.submit(A, B_AFTER_A, retry=True)
    assert driver.started_keys == ["b/a", "b/b"]


def test_stop_survives_crash_and_rerun_starts_remaining_tasks(driver):
    driver.submit(A, B, jobs=1)
    driver.deliver(StopBatch())
    driver.crash()
    driver.finish("b/a", "canceled", fenced=True)
    driver.deliver(WakeBatch())
    assert_ended(driver, a="canceled", b=STOPPED)
    assert driver.record.was_stopped
    driver.submit(A, B)
    assert driver.list_running_keys() == ["b/b"]


def test_refusal_by_stopping_gateway_stops_batch(driver):
    driver.submit(A, B, C, jobs=1)
    driver.gateway_error = ErrorInfo(ErrorCode.DAEMON_UNAVAILABLE, "It is stopping.")
    driver.finish("b/a")
    assert_ended(driver, a="succeeded", b=STOPPED, c=STOPPED)


def test_rejected_task_fails_and_starts_on_rerun(driver):
    driver.gateway_error = ErrorInfo(ErrorCode.PROVIDER_NOT_FOUND, "No such provider.")
    driver.submit(A, B_AFTER_A)
    assert_ended(driver, a=ErrorCode.PROVIDER_NOT_FOUND, b=BLOCKED)
    driver.gateway_error = None
    driver.submit(A, B_AFTER_A)
    assert driver.list_running_keys() == ["b/a"]


def test_batch_continues_once_storage_works_again(driver):
    driver.submit(A, B, jobs=1)
    driver.is_disk_full, driver.gateway_error = True, STORAGE_FAILED
    driver.finish("b/a")
    driver.expire_timer()
    assert driver.submit(A, B, C) == STORAGE_FAILED
    driver.is_disk_full, driver.gateway_error = False, None
    driver.expire_timer()
    driver.is_disk_full = True
    driver.finish("b/b")
    assert driver.record.stage == "running"
    driver.is_disk_full = False
    driver.expire_timer()
    assert_ended(driver, a="succeeded", b="succeeded")
    assert driver.started_keys == ["b/a", "b/b"]


def test_recovery_starts_task_whose_run_was_not_committed(driver):
    driver.submit(A)
    driver.crash()
    del driver.operations["b/a"]
    driver.deliver(WakeBatch())
    assert driver.list_running_keys() == ["b/a"]


def test_launch_lost_in_crash_is_repeated_once(driver):
    driver.submit(A)
    for _ in range(2):
        driver.crash()
        driver.finish("b/a", "failed", delivered=False)
        driver.deliver(WakeBatch())
    assert driver.started_keys == ["b/a", "b/a"]
    assert_ended(driver, a="failed")


def test_snapshot_holds_no_finished_task(driver):
    driver.submit(*(make_task(f"t{index}") for index in range(200)), A, jobs=1)
    for index in range(200):
        driver.finish(f"b/t{index}")
    assert len(msgspec.json.encode(driver.machine)) < 600


@pytest.mark.parametrize("seed", range(50))
def test_random_graph_runs_each_task_once_after_its_dependencies(driver, seed):
    generator = random.Random(seed)
    ids = [str(index) for index in range(12)]
    after = {
        id: generator.sample(ids[:index], min(index, index % 3)) for index, id in enumerate(ids)
    }
    tasks = generator.sample([make_task(id, *after[id]) for id in ids], len(ids))
    expected = {}
    for id in ids:
        can_start = all(expected[other_id] == "succeeded" for other_id in after[id])
        expected[id] = generator.choice(["failed", *["succeeded"] * 4]) if can_start else BLOCKED
    driver.submit(*tasks, jobs=3)
    while running_keys := driver.list_running_keys():
        assert len(running_keys) <= 3
        key = generator.choice(running_keys)
        assert all(driver.operations[f"b/{id}"].result == "succeeded" for id in after[key[2:]])
        if has_crashed := generator.random() < 0.3:
            driver.crash()
        driver.finish(key, expected[key[2:]])
        if has_crashed:
            driver.deliver(WakeBatch())
        if generator.random() < 0.2:
            assert driver.submit(*tasks, jobs=3) is None
    assert len(driver.started_keys) == len(set(driver.started_keys))
    assert_ended(driver, **expected)


def test_removed_task_is_awaited_after_crash(driver):
    driver.submit(A)
    driver.submit(B)
    driver.crash()
    driver.deliver(WakeBatch())
    driver.finish("b/b")
    assert driver.record.stage == "running"
    driver.finish("b/a", "failed")
    assert_ended(driver, b="succeeded")


def delay_dependent_task(driver):
    driver.submit(A, make_task("b", "a", base_from="a"))
    driver.gateway_error = ErrorInfo(ErrorCode.AGENT_BUSY, "It is in use.")
    driver.finish("b/a", workspace_id="w")
    driver.expire_timer()
    assert driver.get_results() == {"a": "succeeded"}


@pytest.mark.parametrize("has_crashed", [False, True])
def test_task_starts_once_its_base_is_idle(driver, has_crashed):
    delay_dependent_task(driver)
    driver.gateway_error = None
    if has_crashed:
        driver.crash()
        driver.deliver(WakeBatch())
    else:
        driver.expire_timer()
    driver.finish("b/b")
    assert_ended(driver, a="succeeded", b="succeeded")


@pytest.mark.parametrize("cause", ["cancel", "stop", "limit"])
def test_wait_for_busy_base_ends(driver, monkeypatch, cause):
    delay_dependent_task(driver)
    if cause == "cancel":
        driver.cancel()
    elif cause == "stop":
        driver.deliver(StopBatch())
    else:
        monkeypatch.setattr("corral.actors.batch.execution.MAX_DELAY_COUNT", 2)
    driver.expire_timer()
    assert_ended(driver, a="succeeded", b=STOPPED if cause == "stop" else ErrorCode.AGENT_BUSY)
