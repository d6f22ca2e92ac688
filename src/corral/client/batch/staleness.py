"""Rejects the rerun of a batch whose stored results were produced from different code."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
lazy import subprocess

from corral.client.batch.parsed import BatchTask, ParsedBatch
from corral.client.batch.previous_run import PreviousRun
from corral.client.batch.state import has_succeeded, is_retryable, is_used
from corral.protocol.api.errors import OUTAGE_CODES, CorralError, ErrorCode
from corral.protocol.api.results import Operation

_ADVICE = "Nothing was started. To run it here and now, give a new --key"


def reject_stale_results(
    batch: ParsedBatch, previous: PreviousRun, current_directory: str, retry: bool
) -> None:
    """A file's path does not identify the code that produced its stored results."""
    tasks = batch.tasks.values()
    _reject_other_repository(tasks, previous.group, current_directory)
    operations = {task_id: Operation(key=task_id) for task_id in batch.tasks} | previous.operations
    if not retry and all(_is_finished(task, operations, previous.group) for task in tasks):
        _reject_moved_head([(task, operations[task.id]) for task in tasks], previous.group)


def _is_finished(task: BatchTask, operations: dict[str, Operation], group: Operation) -> bool:
    """A task is finished if a rerun neither starts it nor continues it after an outage."""
    latest = operations[task.id]
    if not is_used(latest):
        return group.fenced or not all(has_succeeded(operations[other]) for other in task.after)
    is_open = latest.parent == group.key and not (latest.fenced or group.fenced)
    is_outage = latest.error is not None and latest.error.code in OUTAGE_CODES
    return latest.outcome != "pending" and not (is_open and is_outage and is_retryable(latest))


def _reject_other_repository(
    tasks: Iterable[BatchTask], group: Operation, current_directory: str
) -> None:
    if not group.cwd or all(task.options.keys() & {"cwd", "workspace", "host"} for task in tasks):
        return
    checkout = _find_checkout(current_directory)
    if checkout and checkout != _find_checkout(group.cwd):
        message = f"This batch file first ran in {group.cwd}, and {checkout} is another repository."
        raise CorralError(ErrorCode.KEY_CONFLICT, f"{message} {_ADVICE}.")


def _reject_moved_head(results: Iterable[tuple[BatchTask, Operation]], group: Operation) -> None:
    """`results` has the latest attempt of each task of a batch that has finished."""
    find_checkout = cache(_find_checkout)
    by_checkout: dict[str, list[tuple[BatchTask, Operation]]] = defaultdict(list)
    for task, operation in results:
        directory = task.options.get("cwd", group.cwd)
        is_local = directory and not task.options.keys() & {"workspace", "host", "fork"}
        if is_local and (checkout := find_checkout(directory)):
            by_checkout[checkout].append((task, operation))
    for checkout, checkout_results in by_checkout.items():
        is_first_checkout = group.cwd and checkout == find_checkout(group.cwd)
        expected = _get_expected_heads(
            checkout, checkout_results, group.start_commit if is_first_checkout else None
        )
        head = _run_git(checkout, "rev-parse", "--verify", "HEAD")
        if expected and head not in expected:
            message = f"This batch has finished, and HEAD of {checkout} has moved since."
            retry_advice = "--retry keeps its successes, and runs the other tasks"
            raise CorralError(ErrorCode.KEY_CONFLICT, f"{message} {_ADVICE}. {retry_advice}.")


def _get_expected_heads(
    checkout: str, results: list[tuple[BatchTask, Operation]], batch_start_commit: str | None
) -> set[str]:
    """A task that works in the checkout itself may move HEAD. One in a worktree does not."""
    in_checkout = [
        operation
        for task, operation in results
        if operation.end_commit and not (task.options.get("worktree") or _has_start_ref(task))
    ]
    if in_checkout:
        return {str(max(in_checkout, key=lambda operation: operation.ended_at or 0).end_commit)}
    reflog = _read_head_reflog(checkout) if any(_has_start_ref(task) for task, _ in results) else []
    heads = [
        _find_head_at_start(operation, reflog) if _has_start_ref(task) else operation.start_commit
        for task, operation in results
    ]
    merged_commits = (operation.merged_commit for _, operation in results)
    return set(filter(None, (batch_start_commit, *heads, *merged_commits)))


def _has_start_ref(task: BatchTask) -> bool:
    """Whether its `start_commit` may differ from the checkout's HEAD at that time."""
    return any(map(task.options.get, ("branch", "base", "pr")))


def _read_head_reflog(checkout: str) -> list[tuple[float, float, str]]:
    """Return the earliest and latest Unix time, and the commit, of each entry, newest first.

    A reflog has whole seconds, but its file's modification time is that of its newest entry.
    """
    options = ("--walk-reflogs", "--no-show-signature", "--date=unix", "--format=%gd %H")
    output = _run_git(checkout, "log", *options, "HEAD", "--") or ""
    matches = re.findall(r"@\{(\d+)\} (\w+)", output)
    entries = [(float(time), float(time) + 1, commit) for time, commit in matches]
    path = os.path.join(checkout, _run_git(checkout, "rev-parse", "--git-path", "logs/HEAD") or "")
    if entries and os.path.isfile(path):  # the reftable format has no such file
        earliest, latest, commit = entries[0]
        if earliest <= (modified_at := os.path.getmtime(path)) < latest:
            entries[0] = (modified_at, modified_at, commit)
    return entries


def _find_head_at_start(operation: Operation, reflog: list[tuple[float, float, str]]) -> str | None:
    """`start_commit` decides among the entries that may be from before or after the start."""
    start_time, candidates = operation.started_at or 0, []
    for earliest, latest, commit in reflog:
        if earliest <= start_time:
            candidates.append(commit)
        if latest <= start_time:
            break
    if operation.start_commit in candidates:
        return operation.start_commit
    return candidates[0] if candidates else None


def _find_checkout(directory: str) -> str | None:
    return _run_git(directory, "rev-parse", "--show-toplevel")


def _run_git(directory: str, *arguments: str) -> str | None:
    """Return None if git is missing, or fails as it does outside a repository."""
    # Inside a git hook, GIT_DIR names the hook's repository, whatever `directory` is.
    environment = {name: value for name, value in os.environ.items() if name[:4] != "GIT_"}
    try:
        output = subprocess.check_output(
            ["git", "-C", directory, *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    except FileNotFoundError, subprocess.CalledProcessError:
        return None
    return os.fsdecode(output).removesuffix("\n")
