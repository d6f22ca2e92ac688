"""The merge queue's grouping, bisection, cancels and recovery, driven directly through `step`."""

import math
import random

import pytest
from msgspec.structs import replace

from corral.actors.merge_queue import errors, stacks
from corral.actors.merge_queue.machine import MAX_JOB_ATTEMPTS
from corral.actors.merge_queue.stages import JOB_TIMEOUT_S
from corral.actors.workspace.messages import RunJob
from corral.protocol.api.errors import ErrorCode
from corral.protocol.messages import keepers
from corral.protocol.messages.base import PeerUp, Tick
from corral.protocol.messages.calls import DAEMON_ENVIRONMENT_NAME
from corral.protocol.messages.instructions import Finished, RequestSwap
from corral.protocol.messages.merges import MergeQueueSaved
from corral.protocol.storage.records import SUCCESS, Distrust, Sandbox
from tests.unit.merge_queue.driver import ERROR, Driver

NAMES = [f"n{index}" for index in range(20)]


@pytest.fixture
def driver():
    return Driver()


def list_scripts(driver, name="check"):
    return [job for job in driver.list_sent(RunJob) if job.work.name == name]


# Grouping and bisection


def test_waiting_changesets_share_one_check_and_one_swap(driver):
    driver.submit("a", "b", "c")
    assert driver.run() == dict.fromkeys("abc", "succeeded")
    assert driver.list_jobs() == ["stack", "prepare", "check", "swap", "clean_up"]
    assert driver.checks == [("test", "base+a+b+c")]
    assert {(r.merged_commit, r.notes) for r in driver.reports.values()} == {("base+a+b+c", ())}


def test_the_last_results_follow_the_cleanup(driver):
    driver.submit("a")
    driver.run_until("clean_up")
    assert not driver.reports
    driver.replace_result(error=ERROR)
    assert driver.run() == {"a": "succeeded"}
    assert ERROR.message in driver.reports["a"].notes[0]


@pytest.mark.parametrize(("stage", "check_count"), [("prepare", 1), ("check", 2)])
def test_a_changeset_joins_a_stack_until_its_check_begins(driver, stage, check_count):
    driver.submit("a")
    driver.run_until(stage)
    driver.submit("b")
    driver.events.rotate()
    driver.run()
    assert (driver.target, len(driver.checks)) == ("base+a+b", check_count)


@pytest.mark.parametrize("bad_index", range(20))
def test_bisection_finds_one_bad_changeset_in_logarithmic_checks(driver, bad_index):
    good_names = NAMES[:bad_index] + NAMES[bad_index + 1 :]
    driver.submit(*good_names[:bad_index], "bad", *good_names[bad_index:])
    assert driver.run() == dict.fromkeys(good_names, "succeeded") | {"bad": "failed"}
    assert driver.target == "+".join(["base", *good_names])
    assert ("test", "+".join(["base", *good_names[:bad_index], "bad"])) in driver.checks
    assert len(driver.checks) <= 2 + math.ceil(math.log2(20))
    completion = driver.reports["bad"].completion
    assert completion.feedback == "Fix it."
    assert "on top of main, the check `test` fails" in completion.error.message


def test_a_broken_target_takes_a_linear_number_of_checks():
    driver = Driver(lambda command, names: True)
    driver.submit(*NAMES)
    assert driver.run() == dict.fromkeys(NAMES, "failed")
    assert len(driver.checks) <= len(NAMES) + 2 * math.log2(len(NAMES))


def test_grouping_resumes_once_a_changeset_has_landed():
    driver = Driver(lambda command, names: names[-1] in "xy" or "y" in names or "x" in names)
    driver.submit("x", "y", "a", "b", "c")
    driver.run()
    assert driver.swaps == ["base+a", "base+a+b+c"]


def test_a_stack_is_limited_in_entries_and_in_message_size(driver, monkeypatch):
    monkeypatch.setattr(stacks, "MAX_STACK_ENTRIES", 3)
    monkeypatch.setattr(stacks, "MAX_STACK_MESSAGE_CHARS", 1)
    driver.submit("a", "b", "c")
    driver.submit("d", "e", "f", squash=True)
    driver.run()
    assert [commit[-1] for commit in driver.swaps] == ["c", "e", "f"]


@pytest.mark.parametrize(
    "fields",
    [
        {"check": "lint"},
        {"check_scope": "s"},
        {"check_directory": "web"},
        {"max_memory": 1 << 30},
        {"sandbox": Sandbox()},
        {"distrust": Distrust()},
    ],
)
def test_incompatible_changesets_get_separate_stacks(driver, fields):
    driver.submit("a")
    driver.submit("b", **fields)
    driver.submit("c")
    driver.run()
    assert driver.swaps == ["base+a+c", "base+a+c+b"]


def test_without_a_check_the_merge_has_a_note(driver):
    driver.submit("a", check=None)
    driver.run()
    assert driver.list_jobs() == ["stack", "swap", "clean_up"]
    assert driver.reports["a"].notes == (errors.UNCHECKED_NOTE,)


def test_an_empty_changeset_succeeds_and_moves_nothing(driver):
    driver.submit("base")
    assert driver.run() == {"base": "succeeded"}
    report = driver.reports["base"]
    assert (report.merged_commit, report.notes, driver.swaps) == (None, (errors.EMPTY_NOTE,), [])


@pytest.mark.parametrize(("other", "result"), [("a", "failed"), ("bad", "succeeded")])
def test_a_conflict_is_final_only_if_the_other_changeset_lands(driver, other, result):
    driver.conflicts = {"b": other}
    driver.submit(other, "b", "c")
    results = driver.run()
    assert (results["b"], results["c"]) == (result, "succeeded")


def test_a_conflict_with_the_target_is_reported_before_the_check_ends(driver):
    driver.conflicts = {"a": "base"}
    driver.submit("a", "b")
    driver.run_until("check")
    completion = driver.reports["a"].completion
    assert completion.error.code == ErrorCode.MERGE_CONFLICT
    assert completion.feedback


# Each task's own check


@pytest.mark.parametrize("is_together", [True, False])
def test_a_changeset_must_pass_the_checks_of_its_scope(is_together):
    driver = Driver(lambda command, names: command == "test-a" and "b" in names)
    driver.submit("a", check="test-a", check_scope="s")
    if not is_together:
        driver.run()
    driver.submit("b", check="test-b", check_scope="s")
    assert driver.run() == {"a": "succeeded", "b": "failed"}
    assert "`test-a`" in driver.reports["b"].completion.error.message


def test_the_checks_of_another_scope_do_not_apply(driver):
    for name in "ab":
        driver.submit(name, check=f"test-{name}", check_scope=name)
        driver.run()
    assert driver.checks == [("test-a", "base+a"), ("test-b", "base+a+b")]


def test_each_check_gets_a_prepared_worktree_and_its_own_environment(driver):
    driver.setup, driver.teardown = "up", "down"
    for name in "ab":
        driver.submit(name, check=f"test-{name}", check_scope="s")
    driver.run()
    assert driver.list_jobs()[1:-2] == ["prepare", "setup", "check", "teardown"] * 2
    assert [job.caller for job in list_scripts(driver)] == ["caller-a", "caller-b"]


def test_a_landed_check_of_sandboxed_work_stays_sandboxed(driver):
    driver.submit("a", check="test-a", check_scope="s", sandbox=Sandbox())
    driver.submit("b", check="test-b", check_scope="s")
    driver.run()
    checks = [(job.work.text, bool(job.work.confinement)) for job in list_scripts(driver)]
    assert checks == [("test-a", True), ("test-b", False), ("test-a", True)]


def test_a_failed_setup_is_bisected_and_gives_no_feedback():
    driver = Driver(lambda command, names: command in ("up", "down") and "b" in names)
    driver.setup, driver.teardown = "up", "down"
    driver.submit("a", "b")
    assert driver.run() == {"a": "succeeded", "b": "failed"}
    assert driver.reports["b"].completion.feedback is None
    assert len(list_scripts(driver, "teardown")) == 2


def test_a_check_that_cannot_start_fails_without_feedback(driver):
    driver.submit("a")
    for _ in range(MAX_JOB_ATTEMPTS):
        driver.run_until("check")
        driver.replace_result(has_started=False, is_complete=False, error=ERROR)
        driver.step()
    assert driver.run() == {"a": "failed"}
    assert driver.reports["a"].completion.feedback is None


def test_a_failed_stack_job_fails_only_the_first_entry(driver):
    driver.submit("a", "b")
    driver.run_until("stack")
    driver.replace_result(error=ERROR)
    assert driver.run() == {"a": "failed", "b": "succeeded"}


# The swap


def test_a_moved_target_gets_a_new_stack_and_a_new_check(driver):
    driver.submit("a")
    driver.run_until("check")
    driver.target = "base+other"
    driver.run()
    assert driver.swaps == ["base+other+a"]
    assert driver.checks[-1] == ("test", "base+other+a")


def test_a_target_that_always_moves_ends_the_merge(driver):
    def move_target(command, names):
        driver.target += "+other"

    driver.is_failing = move_target
    driver.submit("a")
    driver.run()
    assert driver.reports["a"].completion == errors.TARGET_UNSTABLE


def test_uncommitted_files_fail_only_the_changesets_that_touch_them(driver):
    driver.blocked_names = {"b"}
    driver.submit("a", "b", "c")
    driver.run()
    assert driver.reports["b"].completion.error.message == "b is blocked."
    assert driver.checks[-1] == ("test", driver.target) == ("test", "base+a+c")


def test_a_refused_grant_drops_its_changeset(driver):
    driver.refusing_names = {"b"}
    driver.submit("a", "b", "c")
    assert driver.run() == {"a": "succeeded", "b": "canceled", "c": "succeeded"}
    assert driver.swaps == ["base+a+c"]


@pytest.mark.parametrize("is_peer_up", [True, False])
def test_an_unanswered_request_for_a_grant_is_repeated(driver, is_peer_up):
    driver.submit("a")
    driver.run_until("grant")
    driver.events.popleft()
    driver.events.append(PeerUp() if is_peer_up else driver.instructions["a"])
    assert driver.run() == {"a": "succeeded"}
    assert len(driver.list_sent(RequestSwap)) == 2


def test_a_grant_for_another_commit_is_ignored(driver):
    driver.submit("a")
    driver.run_until("grant")
    driver.events[0] = replace(driver.events[0], commit="other")
    assert driver.run() == {}
    assert not driver.swaps


# Aborts and limits


@pytest.mark.parametrize("stage", ["stack", "prepare", "check", "grant"])
def test_an_abort_before_the_swap_wins(driver, stage):
    driver.submit("a", "b")
    driver.run_until(stage)
    driver.abort("a")
    assert driver.run() == {"a": "canceled", "b": "succeeded"}
    assert driver.swaps == ["base+b"]


def test_an_abort_is_reported_only_after_the_check_has_exited(driver):
    driver.submit("a")
    driver.run_until("check")
    exit_event = driver.events.popleft()
    driver.abort("a")
    driver.step()
    assert [m.process for m in driver.list_sent(keepers.Terminate)] == [exit_event.process]
    assert not (driver.events or driver.reports)


def test_an_abort_of_a_waiting_entry_leaves_the_check_running(driver):
    driver.submit("a")
    driver.run_until("check")
    exit_event = driver.events.popleft()
    driver.submit("b")
    driver.step()
    driver.abort("b")
    while driver.events:
        driver.step()
    assert list(driver.reports) == ["b"]
    driver.events.append(exit_event)
    assert driver.run() == {"a": "succeeded", "b": "canceled"}
    assert not driver.list_sent(keepers.Terminate)


def test_an_abort_during_the_swap_reports_the_merge(driver):
    driver.submit("a")
    driver.run_until("swap")
    driver.abort("a")
    assert driver.run() == {"a": "succeeded"}
    assert not driver.list_sent(keepers.Terminate)


@pytest.mark.parametrize("second_deadline", [900.0, 9000.0, None])
def test_the_keeper_gets_the_latest_deadline_within_the_check_timeout(driver, second_deadline):
    driver.submit("a", deadline=500.0)
    driver.submit("b", deadline=second_deadline)
    driver.run_until("check")
    timeout_at = driver.record.job.requested_at + 3600
    expected = 900.0 if second_deadline == 900.0 else timeout_at
    assert driver.list_sent(keepers.Limit)[-1].deadline == expected


def test_a_renewed_lease_reaches_the_keeper_and_an_expired_one_ends_the_stack(driver):
    driver.submit("a", lease_until=500.0)
    driver.run_until("check")
    driver.replace_result(error=ERROR, expired="lease")
    instruction = driver.instructions["a"]
    driver.events.appendleft(replace(instruction, task=replace(instruction.task, lease_until=900)))
    assert driver.run() == {"a": "canceled"}
    assert driver.list_sent(keepers.Limit)[-2].lease_until == 900


# Recovery


def test_after_a_crash_the_running_check_is_adopted(driver):
    driver.submit("a")
    driver.run_until("check")
    driver.crash()
    assert driver.run() == {"a": "succeeded"}
    assert len(driver.checks) == 1


def test_a_killed_check_runs_again(driver):
    driver.submit("a")
    driver.run_until("check")
    driver.replace_result(is_complete=False, error=ERROR, feedback="Fix it.")
    assert driver.run() == {"a": "succeeded"}
    assert len(driver.checks) == 2


def test_a_check_whose_processes_may_live_on_gives_an_unknown_outcome(driver):
    driver.submit("a")
    driver.run_until("check")
    driver.replace_result(is_complete=False, is_lost=True, error=ERROR)
    assert driver.run() == {"a": None}
    assert not driver.swaps


@pytest.mark.parametrize(("has_moved", "result"), [(True, "succeeded"), (False, "canceled")])
def test_a_killed_swap_is_not_repeated_under_its_old_grant(driver, has_moved, result):
    driver.submit("a")
    driver.run_until("swap")
    driver.target = driver.target if has_moved else "base"
    driver.replace_result(is_complete=False, error=ERROR)
    driver.abort("a")
    assert driver.run() == {"a": result}
    assert len(driver.swaps) == 1


@pytest.mark.parametrize("has_moved", [True, False])
def test_a_swap_that_times_out_is_not_tried_again(driver, has_moved):
    driver.submit("a")
    driver.run_until("swap")
    assert driver.list_sent(keepers.Limit)[-1].deadline <= driver.now + JOB_TIMEOUT_S
    driver.target = driver.target if has_moved else "base"
    driver.replace_result(is_complete=False, error=ERROR, expired="deadline")
    driver.run()
    assert driver.reports["a"].completion == (SUCCESS if has_moved else errors.SWAP_TIMED_OUT)


def test_a_swap_whose_outcome_cannot_be_read_is_unknown(driver):
    driver.submit("a")
    for stage in ["swap", *["recover"] * MAX_JOB_ATTEMPTS]:
        driver.run_until(stage)
        driver.replace_result(is_complete=False, error=ERROR)
        driver.step()
    assert driver.run() == {"a": None}
    assert driver.list_sent(RunJob)[-2].caller == DAEMON_ENVIRONMENT_NAME


def test_a_repeat_gets_its_receipt_until_its_key_is_settled(driver):
    driver.submit("a")
    driver.run()
    driver.events.append(driver.instructions["a"])
    driver.run()
    assert (len(driver.list_sent(Finished)), driver.list_jobs().count("stack")) == (2, 1)
    driver.settled_keys = ("a",)
    driver.submit("b")
    driver.run()
    assert [receipt.key for receipt in driver.record.receipts] == ["b"]
    driver.crash()
    driver.events.append(driver.instructions["a"])  # a late repeat
    driver.run()
    assert driver.list_jobs().count("stack") == 2


def test_nothing_runs_until_a_failed_save_has_been_repeated(driver):
    driver.submit("a")
    while not isinstance(driver.events[0], MergeQueueSaved):
        driver.step()
    driver.events[0] = replace(driver.events[0], problem=ERROR)
    assert (driver.run(), driver.list_jobs()) == ({}, [])
    driver.events.append(Tick())
    assert driver.run() == {"a": "succeeded"}


@pytest.mark.parametrize("seed", range(60))
def test_random_faults_land_only_checked_work_and_report_it_truthfully(seed):
    rng = random.Random(seed)
    driver = Driver(lambda command, names: "bad" in names or {"n1", "n2"} <= set(names))
    driver.conflicts = {"n3": "n4", "n4": "n3"}
    driver.setup, driver.teardown = rng.choice([("", ""), ("up", "down")])
    names = rng.sample([*NAMES[:7], "bad"], 8)
    driver.submit(names[0])
    pending_names, fault_count = names[1:], 8
    while driver.events or pending_names:
        if pending_names and (not driver.events or rng.random() < 0.2):
            driver.submit(pending_names.pop())
        if fault_count and rng.random() < 0.04:
            fault_count -= 1
            match rng.choice(["crash", "crash", "reboot", "abort", "commit"]):
                case "abort":
                    driver.abort(rng.choice(list(driver.instructions)))
                case "commit":
                    driver.target += f"+other{fault_count}"
                case fault:
                    driver.crash(reboots=fault == "reboot")
        if driver.events:
            driver.step()
    results = driver.run()
    assert results.keys() == set(names)
    landed_names = [name for name in driver.target.split("+") if name in names]
    assert sorted(landed_names) == sorted(n for n in names if results[n] == "succeeded")
    for commit in driver.swaps:
        assert ("test", commit) in driver.checks
        assert not driver.is_failing("test", commit.split("+"))
    for name in {"n0", "n5", "n6"} - driver.refusing_names:
        assert results[name] == "succeeded"
