"""Compares what clients were told about their batches with what the agents ran."""

from collections.abc import Iterable, Iterator

from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.results import TaskReport
from scripts.chaos_test import audit
from scripts.chaos_test.batching.records import BatchRun
from scripts.chaos_test.history import History
from scripts.chaos_test.records import AgentAction

# The other checks of a history assume that a client requests each key, whose result is final.
HISTORY_CHECKS = (audit.check_overlap, audit.check_refused, audit.check_stuck)


def audit_batches(history: History, runs: Iterable[BatchRun]) -> Iterator[str]:
    for run in runs:
        assert run.page
        results = {task.id: task.operation.result for task in run.page.tasks}
        has_succeeded = all(results.get(task_id) == "succeeded" for task_id in run.dependencies)
        operation = run.page.operation
        if operation.result == "succeeded" and not has_succeeded:
            yield f"false_success: {run.key} succeeded, and its tasks are {results}"
        elif has_succeeded and operation.result != "succeeded" and not operation.fenced:
            yield f"lost_work: {run.key} is {operation.result}, though every task succeeded"
        for task in run.page.tasks:
            yield from _check_prompts(history, run, task)
            yield from _check_result(history, run, task)
            is_ready = all(results[other_id] == "succeeded" for other_id in task.after)
            if is_ready and not (task.operation.result or operation.fenced):
                yield f"lost_work: {task.operation.key} never started: {task.operation.error}"
        yield from _check_jobs(history, run)


def _list_actions(history: History, kind: str, run: BatchRun, task_id: str) -> list[AgentAction]:
    return history.get_actions(kind).get(f"{run.key}.{task_id}", [])


def _check_prompts(history: History, run: BatchRun, task: TaskReport) -> Iterator[str]:
    key, prompts = f"{run.key}/{task.id}", _list_actions(history, "prompted", run, task.id)
    attempts = [other for other in (*task.history, task.operation) if other.key.startswith(key)]
    delivered_count = sum(attempt.delivered for attempt in attempts)
    if len(prompts) > min(delivered_count, 1 + run.retry_count):
        yield f"duplicate: {key} got {len(prompts)} prompts in {delivered_count} attempts"
    if any(attempt.result == "succeeded" for attempt in attempts[:-1]):
        yield f"duplicate: {key} got an attempt after its success"
    for prompt in prompts:
        is_late = any(start < prompt.time < end for start, end in run.ended_intervals)
        if is_late and prompt.keeper not in history.keeper_kills:  # it may outlive a `resolve`
            yield f"after_end: {key} got a prompt after its batch had settled"
        for other_id in run.dependencies[task.id]:
            checks = _list_actions(history, "check_passed", run, other_id)
            if not any(check.time < prompt.time for check in checks):
                yield f"order: {key} got a prompt before {other_id} passed its check"


def _check_result(history: History, run: BatchRun, task: TaskReport) -> Iterator[str]:
    operation = task.operation
    if (task.stage, operation.outcome) != ("ended", "settled"):
        yield f"stuck: {operation.key} is {task.stage} and {operation.outcome}"
    elif operation.result == "succeeded":
        checks = _list_actions(history, "check_passed", run, task.id)
        if not checks:
            yield f"false_success: {operation.key} succeeded, but passed no check"
    elif operation.result == "canceled" and not history.keys[run.key].cancel_requested:
        yield f"lost_work: {operation.key} was canceled for no reason"
    elif operation.error and operation.error.code == ErrorCode.DAEMON_UNAVAILABLE:
        yield f"lost_work: {operation.key} did not continue after a crash"


def _check_jobs(history: History, run: BatchRun) -> Iterator[str]:
    """Count the turns that were answered. One whose keeper was killed may outlive its task."""
    intervals = [
        (prompt.time, answer.time)
        for task_id in run.dependencies
        for prompt in _list_actions(history, "prompted", run, task_id)
        for answer in _list_actions(history, "answered", run, task_id)
        if answer.process == prompt.process and prompt.keeper not in history.keeper_kills
    ]
    counts = (sum(start <= time < end for start, end in intervals) for time, _ in intervals)
    if (peak_count := max(counts, default=0)) > run.jobs:
        yield f"jobs: {run.key} ran {peak_count} tasks at once, with jobs = {run.jobs}"
