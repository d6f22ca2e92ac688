"""Each check of `scripts/chaos --merges` reports the fault that it is for."""

import subprocess

import pytest

from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.results import Operation
from scripts.chaos_test import repository
from scripts.chaos_test.history import History
from scripts.chaos_test.merging import audit, tasks
from scripts.chaos_test.records import Fault, Request, RequestEntry, ResponseEntry

# `merge FILE TEXT` lands a commit as the queue does, and `check` records that it has passed.
SHELL_FUNCTIONS = """
merge() {
  git checkout -q --detach; echo "$2" >"$1"; git add "$1"; git commit -qm "Add $1" "$1"
  git update-ref -m "merge corral" refs/heads/main HEAD; git checkout -q main
}
check() { git rev-parse main >>../../passed-commits; }
"""


@pytest.fixture
def read_target_after(tmp_path):
    checkout = repository.get_checkout(tmp_path)
    checkout.parent.mkdir()
    repository.create_checkout(checkout, ["true"])
    tasks.configure_project(tmp_path)

    def run_script(script):
        command = ["sh", "-ec", SHELL_FUNCTIONS + script]
        subprocess.run(command, cwd=checkout, check=True, capture_output=True)
        return audit.read_target(tmp_path)

    return run_script


@pytest.mark.parametrize(
    ("script", "foreign_subjects", "expected"),
    [
        ("merge a; check; git commit --allow-empty --only -m own", ["own"], []),
        ("merge a", [], ["unchecked"]),
        ("merge a.broken; check", [], ["unchecked"]),
        ("merge a '<<<<<<< ours'; check", [], ["unchecked"]),
        ("merge a; check; git reset --soft HEAD^", [], ["unchecked", "overwritten"]),
        ("merge a; check", ["own"], ["overwritten"]),
        ("merge a; check; git rm a; git commit -m own a; merge a; check", [], ["duplicate"]),
    ],
)
def test_check_target_reports_faulty_history(read_target_after, script, foreign_subjects, expected):
    findings = audit.check_target(read_target_after(script), foreign_subjects)
    assert {finding.partition(":")[0] for finding in findings} == set(expected)


def list_findings(commits, change_kind="good", faults=(), **operation_fields):
    """Audit a task whose file the commit "b" adds, if `commits` has it."""
    script = tasks.build_script("k", change_kind, 0)
    request = Request("run", "k", "", script, {"merge_into": "main"})
    entries = [
        RequestEntry("call", 1, request),
        ResponseEntry("call", 3, Operation(key="k", **operation_fields)),
    ]
    additions = [("b", "k.task")] if "b" in commits else []
    target = audit.Target([], list(commits), [], additions, set())
    findings = audit.check_results(History(entries, (), faults), target)
    return [finding.partition(":")[0] for finding in findings]


@pytest.mark.parametrize(
    ("commits", "merged_commit", "expected"),
    [
        ("abc", "b", []),
        ("abc", "c", []),
        ("abc", "a", ["false_success"]),
        ("abc", None, ["false_success"]),
        ("ac", "c", ["false_success"]),
    ],
)
def test_success_must_name_commit_that_has_its_work(commits, merged_commit, expected):
    assert list_findings(commits, result="succeeded", merged_commit=merged_commit) == expected


@pytest.mark.parametrize(("commits", "expected"), [("a", []), ("ab", ["unreported"])])
def test_canceled_merge_must_not_be_in_target(commits, expected):
    assert list_findings(commits, result="canceled", fenced=True) == expected


@pytest.mark.parametrize(
    ("change_kind", "faults", "expected"),
    [
        ("good", [], ["lost_work"]),
        ("conflicting", [], ["lost_work"]),
        ("broken", [], []),
        ("good", [Fault("keeper_kill", "home", 2, "jobs-merge_queue.q.1")], []),
        ("good", [Fault("keeper_kill", "home", 2, "jobs-workspace.other.1")], ["lost_work"]),
        ("good", [Fault("keeper_kill", "home", 4, "jobs-merge_queue.q.1")], ["lost_work"]),
    ],
)
def test_failure_needs_cause(change_kind, faults, expected):
    error = ErrorInfo(ErrorCode.VERIFY_FAILED, "The check fails.")
    assert list_findings("a", change_kind, faults, result="failed", error=error) == expected
