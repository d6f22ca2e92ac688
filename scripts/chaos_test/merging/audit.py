"""Compares what clients were told about their merges with the history of the target branch."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from corral.actors.keeper.files import SPARE_PREFIX
from corral.protocol.api.errors import ErrorCode
from scripts.chaos_test import audit
from scripts.chaos_test.causes import is_caused_by_fault
from scripts.chaos_test.history import History, KeyHistory, Observation
from scripts.chaos_test.merging import tasks
from scripts.chaos_test.recording_client import RecordingClient
from scripts.chaos_test.records import Request, Script, open_client_log
from scripts.chaos_test.repository import BRANCH, check_inventory, get_checkout, run_git

# The other checks of a history assume that only a script or an outage adds or fails a turn.
HISTORY_CHECKS = (
    audit.check_forgotten,
    audit.check_changed,
    audit.check_overlap,
    audit.check_refused,
    audit.check_stuck,
)
_CODE_BY_CHANGE_KIND = {
    "conflicting": ErrorCode.MERGE_CONFLICT,
    "incompatible": ErrorCode.VERIFY_FAILED,
    "broken": ErrorCode.VERIFY_FAILED,
}


@dataclass(frozen=True)
class Target:
    """What git and the check's own log say about the target branch."""

    positions: list[tuple[str, str]]  # each commit and reason in its reflog, oldest first
    commits: list[str]  # its history, oldest first
    subjects: list[str]
    additions: list[tuple[str, str]]  # each commit and a path that it adds
    passed_commits: set[str]
    has_markers: bool = False


def read_target(root: Path) -> Target:
    def list_log_lines(*options: str) -> list[str]:
        return run_git(get_checkout(root), "log", *options, BRANCH, "--").splitlines()

    additions, commit = [], ""
    for line in list_log_lines("--format=%x00%H", "--name-only", "--no-renames", "--diff-filter=A"):
        if line.startswith("\0"):
            commit = line[1:]
        elif line:
            additions.append((commit, line))
    reflog = (line.partition(" ") for line in list_log_lines("--walk-reflogs", "--format=%H %gs"))
    return Target(
        [(commit, reason) for commit, _, reason in reflog][::-1],
        list_log_lines("--reverse", "--format=%H"),
        list_log_lines("--format=%s"),
        additions,
        set(tasks.get_passed_commits_path(root).read_text().split()),
        bool(list_log_lines("--format=%H", "-G^<<<<<<< ")),
    )


def check_target(target: Target, foreign_subjects: list[str]) -> Iterator[str]:
    for commit, reason in target.positions:
        if not (reason.startswith("commit") or commit in target.passed_commits):
            yield f"unchecked: the target moved to {commit}, which passed no check"
        if commit not in target.commits:
            yield f"overwritten: the target no longer has {commit}"
    for subject in sorted(set(foreign_subjects) - set(target.subjects)):
        yield f"overwritten: the target lacks the commit {subject!r}"
    for path, count in Counter(path for _, path in target.additions).items():
        if count > 1:
            yield f"duplicate: {count} commits add {path}"
        if path.endswith((".broken", ".ignored")):
            yield f"unchecked: the target has {path}"
    if target.has_markers:
        yield "unchecked: a commit of the target has conflict markers"


def list_merges(history: History) -> Iterator[tuple[KeyHistory, Script]]:
    """Yield each key that merges, and the task whose work it merges."""
    scripts = {
        workspace_id: key.request.script
        for key in history.keys.values()
        for workspace_id in key.workspace_ids
        if key.request.script
    }
    for key in history.keys.values():
        if key.request.action == "merge":
            yield key, scripts[key.request.workspace]
        elif key.request.script and "merge_into" in key.request.options:
            yield key, key.request.script


def check_results(history: History, target: Target) -> Iterator[str]:
    """A task is in the target exactly if one key says so, whatever cancel it has met."""
    commit_by_path = {path: commit for commit, path in target.additions}
    reported_paths = set()
    for key, script in list_merges(history):
        path = f"{script.name}.task"
        for observation in key.settled_observations:
            operation = observation.operation
            if operation.result != "succeeded":
                if not _has_cause(history, key, script, observation):
                    yield f"lost_work: {key.name} ended as {operation.result}: {operation.error}"
                continue
            reported_paths.add(path)
            later_commits = itertools.dropwhile(commit_by_path.get(path, "").__ne__, target.commits)
            if not operation.merged_commit or operation.merged_commit not in later_commits:
                yield f"false_success: {key.name} reports {operation.merged_commit}, without {path}"
    for path in sorted(commit_by_path.keys() - reported_paths):
        if path.endswith(".task"):
            yield f"unreported: the target has {path}, but no merge of it succeeded"


def _has_cause(history: History, key: KeyHistory, script: Script, observation: Observation) -> bool:
    operation, end_time = observation.operation, observation.response.time
    if operation.result == "canceled" and operation.fenced:
        return True
    code = operation.error and operation.error.code
    return (
        code == _CODE_BY_CHANGE_KIND.get(tasks.get_change_kind(script))
        or is_caused_by_fault(history, key, observation)
        or any(
            name.startswith(("jobs-merge_queue", SPARE_PREFIX))
            and key.requested_at < time < end_time
            for name, time in history.keeper_kills.items()
        )
    )


def merge_last_task(recorder: RecordingClient) -> None:
    """No fault remains to excuse its failure, so `check_results` finds a queue that is stuck."""
    options = {"worktree": True, "merge_into": BRANCH, "wait": True}
    recorder.send_request(
        Request("run", "last", "", tasks.build_script("last", "good", 0), options)
    )


def audit_pruning(recorder: RecordingClient) -> Iterator[str]:
    """`workspace prune` must delete each worktree whose task has merged, and no unmerged work."""
    checkout, worktrees = get_checkout(recorder.root), recorder.agents_home.worktrees
    task_paths = sorted(worktrees.glob("*/*.task"))
    unmerged_paths = [path for path in task_paths if not (checkout / path.name).exists()]
    recorder.client.workspace_prune()
    yield from (f"lost_file: prune deleted {path}" for path in unmerged_paths if not path.exists())
    history = History(open_client_log(recorder.root).read_new_entries(), ())
    for key, _ in list_merges(history):
        if key.final and key.final.merged_commit and Path(key.final.cwd or "").exists():
            yield f"leftover: prune kept {key.final.cwd}, which {key.name} merged"
    workspaces = recorder.local_client.workspace_ls(all=True)
    yield from check_inventory(checkout, recorder.agents_home, workspaces)


def audit_merges(root: Path, history: History) -> Iterator[str]:
    target = read_target(root)
    yield from check_target(target, tasks.open_foreign_commit_log(root).read_new_entries())
    yield from check_results(history, target)
    yield from tasks.open_finding_log(root).read_new_entries()
    for path in sorted((get_checkout(root) / ".git").rglob("*.lock")):
        yield f"leftover: {path}"
