"""The summary of an ended batch: a table of results, their causes, and the next steps."""

import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple
lazy from concurrent.futures import ThreadPoolExecutor

from corral import render
from corral.cli.batch.display import list_costs
from corral.cli.console import Console
from corral.client.batch.state import (
    BatchState,
    find_unblocked_ids,
    has_succeeded,
    is_ended_by_daemon_stop,
    is_retryable,
)
from corral.client.blocking import Client, create_blocking_connection, run_to_completion
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.results import Operation
from corral.render import format_one_line
lazy from corral.client.batch_merges import find_merged_ids

_MAX_CONCURRENT_DIFFS = 8
_HUNK = re.compile(r"^@@ .*\n((?:[-+ \\].*\n|\n)*)", re.MULTILINE)
# These replace the operation's message, which advises a new key: a batch uses --retry instead.
_CAUSE_BY_RESULT = {
    "canceled": "Canceled.",
    "over_budget": "The budget is spent.",
    "timed_out": "The time limit passed.",
}


class _DiffStat(NamedTuple):
    text: str = ""  # empty for a removed workspace
    has_changes: bool = False  # "+0 -0" may be a binary file or a rename


def print_summary(console: Console, batch: BatchState) -> None:
    tasks = batch.list_tasks()
    operations = {task.id: task.operation for task in tasks}
    worktrees = {op.workspace_id for op in operations.values() if op.branch and op.workspace_id}
    diff_stats: dict[str | None, _DiffStat] = {}
    merged_ids = {task.id for task in tasks if task.operation.merged_commit}
    if worktrees and not batch.is_daemon_stopped:
        diff_stats = _fetch_diff_stats(worktrees)
        merged_ids |= run_to_completion(find_merged_ids(create_blocking_connection(), batch.key))
    rows = [
        (
            task.id,
            "merged" if task.id in merged_ids else render.format_state(operation),
            operation.branch or "",
            diff_stats.get(operation.workspace_id, _DiffStat()).text,
            render.format_duration(operation),
            render.format_dollars(*list_costs(task)),
        )
        for task, operation in zip(tasks, operations.values(), strict=True)
    ]
    console.print_table([("TASK", "RESULT", "BRANCH", "LINES", "TIME", "COST"), *rows])
    state_counts = Counter(row[1] for row in rows)
    counts = ", ".join(f"{count} {state}" for state, count in state_counts.items())
    cost = render.format_dollars(*list_costs(*tasks))
    console.print_note(f"{counts}{cost and ', for '}{cost}.")
    causes = _format_causes(operations, find_unblocked_ids(tasks), batch.is_daemon_stopped)
    for line in (*causes, *_format_next_steps(batch, operations, merged_ids, diff_stats)):
        console.print_note(line)


def format_diff_stat(patch: str) -> str:
    signs = Counter(line[:1] for hunk in _HUNK.findall(patch) for line in hunk.split("\n"))
    return f"+{signs['+']} -{signs['-']}"


def _fetch_diff_stats(workspaces: set[str]) -> dict[str | None, _DiffStat]:
    def fetch_diff_stat(workspace: str) -> tuple[str, _DiffStat]:
        with suppress(CorralError):
            diff = client.workspace_diff(workspace)
            return workspace, _DiffStat(format_diff_stat(diff.patch), bool(diff.files))
        with suppress(CorralError):
            if client.workspace_inspect(workspace).status in ("removed", None):
                return workspace, _DiffStat()
        return workspace, _DiffStat("?", True)  # the patch is too large, or its host is away

    with Client() as client, ThreadPoolExecutor(_MAX_CONCURRENT_DIFFS) as pool:
        return dict(pool.map(fetch_diff_stat, workspaces))


def _format_causes(
    operations: dict[str, Operation], unblocked_ids: set[str], is_daemon_stopped: bool
) -> list[str]:
    messages = []
    for name, operation in operations.items():
        denied = (f"Denied: {format_one_line(title)}" for title in operation.denied)
        cause = _format_cause(operation, is_daemon_stopped)
        if name in unblocked_ids:
            cause = [render.UNBLOCKED_TASK_ADVICE]
        for message in (*denied, *operation.notes, *cause):
            messages.append((name, message))
    return render.group_messages(messages)


def _format_cause(operation: Operation, is_daemon_stopped: bool) -> list[str]:
    error = operation.error
    if operation.outcome == "pending" and is_daemon_stopped:
        return ["The daemon was stopped before this command had read the task's result."]
    if operation.outcome != "settled":
        return [render.format_outcome(operation)]
    if error and error.code in (ErrorCode.CANCELED, ErrorCode.OVER_BUDGET):
        return [_CAUSE_BY_RESULT.get(operation.result or "", error.message)]
    return [error.message] if error else []


def _format_next_steps(
    batch: BatchState,
    operations: dict[str, Operation],
    merged_ids: set[str],
    diff_stats: dict[str | None, _DiffStat],
) -> list[str]:
    removed_ids = {workspace for workspace, stat in diff_stats.items() if not stat.text}
    unchanged_ids = {workspace for workspace, stat in diff_stats.items() if not stat.has_changes}
    steps = []
    if edited_names := [task.id for task in batch.list_tasks() if task.is_edited]:
        names = render.join_truncated(", ", edited_names)
        steps.append(f"{names}: The result is from before the task was edited.")
    if batch.operation.outcome == "unknown" and batch.operation.fenced:
        steps.append(render.format_outcome(batch.operation))
    steps.append(f"Review the batch with: {render.format_command('report', batch.key)}")
    delivered = [op for op in operations.values() if op.agent_id and op.delivered]
    if sample := min(delivered, key=has_succeeded, default=None):
        steps.append(f"Show a task's log with: corral logs {sample.agent_id}")
    in_worktrees = [op for op in delivered if op.branch and op.workspace_id not in unchanged_ids]
    if sample := max(in_worktrees, key=has_succeeded, default=None):
        diff = render.format_command("workspace diff", sample.branch or "")
        steps.append(f"Show a branch's changes with: {diff}")
    merged_keys = {op.key for name, op in operations.items() if name in merged_ids}
    if any(has_succeeded(op) and op.key not in merged_keys for op in in_worktrees):
        batch_option = f"--batch={batch.key}"
        steps.append(
            f"Merge the successful tasks with: {render.format_command('merge', None, batch_option)}"
        )
    failed = (op for op in delivered if is_retryable(op) and op.workspace_id not in removed_ids)
    if sample := next(failed, None):
        steps.append(f"Correct a task with: corral send {sample.agent_id} PROMPT")
    if any(map(is_retryable, operations.values())):
        steps.append("To rerun the tasks that did not succeed, add --retry to `corral batch`.")
    elif batch.is_daemon_stopped or any(map(is_ended_by_daemon_stop, operations.values())):
        steps.append("Run `corral batch` again to start the remaining tasks.")
    return steps
