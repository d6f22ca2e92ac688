"""Builds the model of a report from its records."""

from collections import Counter, defaultdict
from typing import get_args

import msgspec
from msgspec.structs import replace

from corral import render
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.results import Operation
from corral.report.commands import suggest_commands
from corral.report.limits import MAX_LIST_ITEMS, TaskLimits, cut_list, cut_text
from corral.report.model import (
    URGENT_STATES,
    Attempt,
    Category,
    ReportModel,
    Span,
    SuggestedCommand,
    TaskSection,
    Timeline,
    TimelineRow,
)
from corral.report.records import ReportRecords, TaskRecord

# Any other state needs a person.
_CATEGORY_BY_STATE: dict[str, Category] = {
    "succeeded": "done",
    "merged": "done",
    "running": "active",
    "outage": "active",
    "waiting": "active",
    "not started": "blocked",
}
_CHECK_OUTPUT_SEPARATOR = " Its output ends:\n"


def build_report(records: ReportRecords, now: float) -> ReportModel:
    limits = TaskLimits.for_task_count(len(records.tasks))
    successors = {
        record.task.base_from: record.task.id
        for record in records.tasks
        if record.task.operation.result == "succeeded"
    }
    pairs = [
        (record, _build_section(record, successors.get(record.task.id), limits))
        for record in records.tasks
    ]
    tasks = sorted((task for _, task in pairs), key=_get_priority)
    tasks_by_prompt = defaultdict(list)
    for record, task in pairs:
        if record.prompt_hash is not None and task.operation.provider != "exec":
            # Tasks that follow different tasks have different inputs, whatever their prompts.
            tasks_by_prompt[record.prompt_hash, frozenset(record.task.after)].append(task)
    comparisons = [group for group in tasks_by_prompt.values() if len(group) > 1]
    batch, state = records.batch, _get_report_state(records, tasks)
    task_cost_usd = _sum_costs([task.cost_usd for task in tasks])
    costs = (records.spent_usd, records.operation.usage.cost_usd, task_cost_usd)
    cost_usd = max((cost for cost in costs if cost is not None), default=None)
    is_renewed = records.operation.key != records.key
    return ReportModel(
        key=records.key,
        state=state,
        cause=_describe_error(records.operation) if records.batch else "",
        created_at=now,
        cost_usd=cost_usd,
        budget_usd=batch.budget_usd if batch else None,
        budget_spent_usd=(records.spent_usd if is_renewed else cost_usd) or 0,
        deadline=batch.deadline if batch else None,
        state_counts=Counter(task.state for task in tasks),
        notes=records.notes,
        commands=_suggest_report_commands(records, tasks, comparisons),
        timeline=_build_timeline(pairs, now),
        comparisons=comparisons,
        tasks=tasks,
    )


def _get_priority(task: TaskSection) -> tuple[int, bool, int]:
    return get_args(Category).index(task.category), task.state not in URGENT_STATES, task.index


def _format_state(operation: Operation) -> str:
    return render.format_state(operation).replace("pending", "running").replace("_", " ")


def _get_report_state(records: ReportRecords, tasks: list[TaskSection]) -> str:
    """Without a plan, a parent's own result says nothing about its children."""
    if records.batch or [task.operation.key for task in tasks] in ([], [records.key]):
        return _format_state(records.operation)
    states = {_format_state(task.operation) for task in tasks}
    if "running" in states or "unknown" in states:
        return "running" if "running" in states else "unknown"
    if records.operation.result not in (None, "succeeded"):
        return _format_state(records.operation)
    return "succeeded" if states == {"succeeded"} else "failed"


def _get_task_state(record: TaskRecord) -> str:
    operation, merge = record.task.operation, record.later_merge
    if record.task.stage == "waiting" and operation.outcome == "pending":
        return "waiting"
    if pending := record.pending_operation:
        if record.agent and record.agent.questions:
            return "needs input"
        return "outage" if pending.retry_at else "running"
    if (operation.outcome, operation.result) != ("settled", "succeeded"):
        return _format_state(operation)
    if record.changes is None:
        return "merged" if record.is_merged else "succeeded"
    if record.changes.state in ("merged", "conflicting"):
        return record.changes.state
    return "merge failed" if merge and merge.result == "failed" else "succeeded"


def _describe_cause(record: TaskRecord, state: str) -> str:
    operation = record.task.operation
    if record.is_unblocked:
        return render.UNBLOCKED_TASK_ADVICE
    if state == "needs input" and record.agent:
        question = record.agent.questions[0]
        details = render.format_permission_details(msgspec.to_builtins(question.details))
        return "\n".join([f"It asks for permission: {question.title}", *details])
    if state == "conflicting" and record.changes:
        return f"The task succeeded, but its work conflicts with {record.changes.target}."
    if record.later_merge and state == "merge failed":
        return _describe_error(record.later_merge)
    return _describe_error(operation)


def _describe_error(operation: Operation) -> str:
    """Drop the advice to use a new key, for which a batch has --retry."""
    error = operation.error
    if error and error.code in (ErrorCode.CANCELED, ErrorCode.OVER_BUDGET):
        return error.message.partition(" Use a new key")[0]
    return error.message if error and error.code != ErrorCode.TASKS_FAILED else ""


def _build_section(record: TaskRecord, successor: str | None, limits: TaskLimits) -> TaskSection:
    """The task `successor` has continued this one's work, which is therefore merged with it."""
    if successor and record.changes and record.changes.state != "merged":
        note = f"Its work is continued by {successor}, and is merged with that."
        record = replace(
            record, changes=None, later_merge=None, last_merged=None, notes=[*record.notes, note]
        )
    operation, state = record.task.operation, _get_task_state(record)
    category = "attention" if record.is_unblocked else _CATEGORY_BY_STATE.get(state, "attention")
    if state == "succeeded" and record.changes and record.changes.state == "unmerged":
        category = "mergeable"
    attempts, cause = _list_attempts(record), _describe_cause(record, state)
    notes = [note for note in operation.notes if note not in record.blocked_hosts] + record.notes
    if record.task.is_edited:
        notes.append("The result is from before the task was edited.")
    if len(attempts) > MAX_LIST_ITEMS:
        notes.append(f"Only the last {MAX_LIST_ITEMS} of {len(attempts)} attempts are shown.")
    if attempts:
        cause = _remove_check_output(cause, attempts[-1])
    cost_usd = _sum_costs([earlier.usage.cost_usd for earlier in record.operations])
    model = record.model or (record.agent.model if record.agent else None)
    denied = dict.fromkeys(title for earlier in record.operations for title in earlier.denied)
    return TaskSection(
        index=record.task.index,
        name=record.task.id,
        operation=operation,
        state=state,
        category=category,
        cause=cut_text(cause, limits.text_chars),
        agent=" · ".join(filter(None, (operation.provider, model))),
        cost_usd=cost_usd,
        facts=_list_facts(record),
        prompt=record.prompt,
        answer=operation.text or "",
        verify=cut_text(record.task.verify or "", limits.text_chars),
        attempts=attempts[-MAX_LIST_ITEMS:],
        denied=cut_list(list(denied)),
        blocked_hosts=cut_list(record.blocked_hosts),
        notes=cut_list(notes),
        diff=record.diff,
        commands=suggest_commands(record, state),
    )


def _remove_check_output(message: str, attempt: Attempt) -> str:
    """Drop the output that ends `message` if `attempt` shows it too."""
    summary, _, output = message.partition(_CHECK_OUTPUT_SEPARATOR)
    is_duplicate = output and attempt.check_output.rstrip().endswith(output[-200:])
    return summary if is_duplicate else message


def _list_attempts(record: TaskRecord) -> list[Attempt]:
    turns_by_key = defaultdict(list)
    for turn in record.attempts:
        message = _remove_check_output(turn.message, turn)
        turns_by_key[turn.key].append(
            replace(turn, state=turn.state.replace("_", " "), message=message)
        )
    attempts = []
    for operation in record.operations:
        whole_operation = Attempt(
            key=operation.key,
            state=_format_state(operation),
            started_at=operation.started_at,
            ended_at=operation.ended_at,
            message=operation.error.message if operation.error else "",
        )
        attempts += turns_by_key[operation.key] or [whole_operation] * bool(operation.started_at)
    return attempts


def _list_facts(record: TaskRecord) -> list[tuple[str, str]]:
    operation, operations = record.task.operation, record.operations
    input_tokens = sum(earlier.usage.input_tokens for earlier in operations)
    output_tokens = sum(earlier.usage.output_tokens for earlier in operations)
    cpu_seconds = sum(earlier.resources.cpu_seconds for earlier in operations)
    peak_bytes = max(earlier.resources.peak_memory_bytes for earlier in operations)
    merged_commit = (record.last_merged or operation).merged_commit
    facts = {
        "Tokens": (input_tokens or output_tokens) and f"{input_tokens:,} in, {output_tokens:,} out",
        "CPU": cpu_seconds and f"{cpu_seconds:,.2f} s",
        "Peak memory": peak_bytes and f"{peak_bytes / (1 << 20):,.0f} MiB",
        "Branch": operation.branch,
        "Merged as": merged_commit and merged_commit[:12],
        "Host": operation.host,
        "After": render.join_truncated(", ", list(record.task.after)),
        "Key": operation.key,
    }
    return [(name, str(value)) for name, value in facts.items() if value]


def _sum_costs(costs: list[float | None]) -> float | None:
    known_costs = [cost for cost in costs if cost is not None]
    return sum(known_costs) if known_costs else None


def _suggest_report_commands(
    records: ReportRecords, tasks: list[TaskSection], comparisons: list[list[TaskSection]]
) -> list[SuggestedCommand]:
    def count_mergeable(group: list[TaskSection]) -> int:
        return sum(task.category == "mergeable" for task in group)

    # `merge --batch` would also take every candidate of a comparison, and what failed to merge.
    needs_choice = any(
        count_mergeable(group) + any(task.state == "merged" for task in group) > 1
        for group in comparisons
    ) or any(task.state == "merge failed" for task in tasks)
    if not records.batch or count_mergeable(tasks) < 2 or needs_choice:
        return []
    command = render.format_command("merge", None, f"--batch={records.key}")
    return [SuggestedCommand("Merge all", command)]


def _build_timeline(pairs: list[tuple[TaskRecord, TaskSection]], now: float) -> Timeline | None:
    rows = [row for record, task in pairs if (row := _build_row(record, task, now)).spans]
    if not rows:
        return None
    rows.sort(key=lambda row: row.spans[0].started_at)
    end_times = [span.ended_at for row in rows for span in row.spans]
    ended_at = max(end_times + [row.merged_at for row in rows if row.merged_at])
    return Timeline(rows[0].spans[0].started_at, ended_at, rows)


def _build_row(record: TaskRecord, task: TaskSection, now: float) -> TimelineRow:
    """An outage lasts from the end of its turn to the next turn, or else the operation's end."""
    spans, end_times = [], {}
    for operation in record.operations:
        if operation.started_at:
            default_end = now if operation.outcome == "pending" else operation.started_at
            end_times[operation.key] = operation.ended_at or default_end
            spans.append(
                Span(_format_state(operation), operation.started_at, end_times[operation.key])
            )
    for turn, next_turn in zip(task.attempts, [*task.attempts[1:], None], strict=False):
        if turn.started_at and turn.ended_at and turn.key in end_times:
            next_start = next_turn.started_at if next_turn and next_turn.key == turn.key else None
            if turn.state == "outage":
                spans.append(Span("outage", turn.ended_at, next_start or end_times[turn.key]))
            elif next_start and task.state != turn.state:
                spans.append(Span(turn.state, turn.started_at, turn.ended_at))
    merges = (record.last_merged, *reversed(record.operations))
    merged_at = next((merge.ended_at for merge in merges if merge and merge.merged_commit), None)
    return TimelineRow(task, spans, merged_at)
