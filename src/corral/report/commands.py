"""The commands that a report suggests. Each can be pasted into a shell as it is."""

from collections.abc import Iterator

from corral.protocol.api.errors import ErrorCode
from corral.render import format_command, truncate_text
from corral.report.model import SuggestedCommand
from corral.report.records import TaskRecord


def suggest_commands(record: TaskRecord, state: str) -> list[SuggestedCommand]:
    host = record.task.operation.host
    host_options = [f"--host={host}"] if host else []
    return [
        SuggestedCommand(
            label,
            format_command(subcommand, name, *options, *host_options),
            record.changes.target if record.changes and subcommand == "merge" else None,
        )
        for label, subcommand, name, *options in _list_commands(record, state)
    ]


def _list_commands(record: TaskRecord, state: str) -> Iterator[tuple[str, ...]]:
    """Yield a label, a subcommand, the name that it acts on, and any further arguments."""
    operation, pending, changes = record.task.operation, record.pending_operation, record.changes
    agent_id, workspace_id = operation.agent_id, operation.workspace_id or ""
    failure = record.later_merge if record.later_merge and state == "merge failed" else operation
    code = failure.error.code if failure.error else None
    is_verified = state in ("succeeded", "merge failed") and code != ErrorCode.VERIFY_FAILED
    if record.agent and state == "needs input":
        request = f"--request={record.agent.questions[0].id}"
        yield "Allow", "permit", record.agent.id, "allow", request
        yield "Deny", "permit", record.agent.id, "deny", request
    if operation.outcome == "unknown":
        yield "If it was done", "resolve", operation.key, "--as", "succeeded"
        yield "If it was not", "resolve", operation.key, "--as", "failed"
    elif pending:
        if state != "waiting":
            yield "Cancel", "cancel", pending.key
    elif (
        changes and changes.target and (state == "conflicting" or code == ErrorCode.MERGE_CONFLICT)
    ):
        yield "Resolve and merge", "merge", workspace_id, "--attempts", "2"
    elif changes and changes.target and changes.state == "unmerged" and is_verified:
        yield "Merge", "merge", workspace_id
    elif agent_id and state not in ("succeeded", "merged") and _is_correctable(record):
        verify = record.task.verify if failure is operation else None
        yield "Correct", "send", agent_id, _build_correction(code, verify)
    if agent_id and record.attempts:
        yield "Read the log", "logs", agent_id
    if changes and record.diff and record.diff.is_cut:
        yield "Show the whole diff", "workspace diff", workspace_id
    if changes and changes.state != "merged" and operation.outcome == "settled" and not pending:
        yield "Discard", "workspace rm", workspace_id, "--force"


def _is_correctable(record: TaskRecord) -> bool:
    operation = record.task.operation
    is_worktree_gone = record.owns_worktree and record.changes is None
    return operation.delivered and operation.provider != "exec" and not is_worktree_gone


def _build_correction(error_code: str | None, verify: str | None) -> str:
    if error_code != ErrorCode.VERIFY_FAILED:
        return "The task is not finished. Finish it."
    if verify:
        return f"Make this check pass: {truncate_text(verify)}"
    return "The check failed. Find the cause and fix it."
