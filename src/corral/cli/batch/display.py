"""Prints a batch's progress: a line for each change and, on a terminal, the active tasks."""

import os
import time

from corral import render
from corral.cli.activity import TurnActivity
from corral.cli.console import Console
from corral.client.batch.state import BatchState, has_succeeded
from corral.client.batch.watcher import BatchObserver
from corral.protocol.api.results import Event, Operation, TaskReport
from corral.render import format_one_line
lazy from corral.cli import terminal
lazy from corral.client.batch.parsed import ParsedBatch

_EVENT_DELAY_S = 0.5  # without a terminal, the events of a shorter task are never read


def print_header(console: Console, state: BatchState, batch: ParsedBatch) -> None:
    if console.json:
        return
    console.print_note(f"Key: {format_one_line(state.operation.key)}")
    tasks = state.list_tasks()
    if ended_count := sum(task.stage == "ended" and task.operation.repeated for task in tasks):
        count = f"{ended_count} of {len(tasks)}"
        console.print_note(f"This is a repeat: {count} tasks had ended, and do not run again.")
    if state.operation.outcome == "pending" and state.operation.repeated and batch.limits:
        console.print_note("The limits are those of the batch's first run.")
    directory = state.operation.cwd
    uses_directory = any(task.uses_batch_cwd for task in batch.tasks.values())
    if directory and directory != os.getcwd() and uses_directory:
        console.print_note(
            f"This batch works in {format_one_line(directory)}. Pass a new --key to run it here."
        )


class BatchDisplay(BatchObserver):
    def __init__(
        self, console: Console, state: BatchState, batch: ParsedBatch | None = None
    ) -> None:
        self._console = console
        self._batch = batch
        self._task_count = len(state.list_tasks())
        self._is_live = console.is_live
        self._started_at = time.time()
        self._active: dict[str, TurnActivity] = {}
        self._ended: dict[str, TaskReport] = {}
        if batch is None:  # `wait` prints no line for what has ended before it
            self._ended = {task.id: task for task in state.list_tasks() if task.stage == "ended"}
        self._retry_times: dict[str | None, float] = {}  # as last printed, by provider
        console.show_footer(self._format_footer)

    def needs_events(self, task: TaskReport) -> bool:
        """They drive the live display, and report outages and permission requests."""
        planned = self._batch and self._batch.tasks.get(task.id)
        permissions = planned.options.get("permissions") if planned else None
        if self._console.json and permissions in ("allow", "deny"):
            return False
        return self._is_live or time.time() - self._active[task.id].started_at > _EVENT_DELAY_S

    def on_task_changed(self, task: TaskReport) -> None:
        operation, earlier = task.operation, self._ended.pop(task.id, None)
        if task.stage == "running":
            if task.id not in self._active:
                self._active[task.id] = TurnActivity(operation.started_at)
                self._print_start(task)
            return
        was_active = self._active.pop(task.id, None) is not None
        if task.stage != "ended":
            return
        self._ended[task.id] = task
        has_run = operation.started_at is not None or operation.result == "failed"
        if was_active or (has_run and not (earlier or operation.repeated)):
            if not was_active:  # it has started and ended between two pages
                self._print_start(task)
            self._print_end(task.id, operation)

    def on_task_event(self, task_id: str, event: Event) -> None:
        self._active[task_id].handle_event(event)
        if event.type == "permission" and event.status == "pending":
            self._console.print_permission_request(task_id, event)
        elif event.status == "waiting" and event.data and not self._console.json:
            provider, retry_at = event.data.get("provider"), event.data.get("retry_at")
            if retry_at and retry_at > self._retry_times.get(provider, time.time()):
                self._retry_times[provider] = retry_at
                line = render.describe_wait(provider, retry_at, event.text)
                self._console.print_note(format_one_line(line), "yellow")

    def _print_start(self, task: TaskReport) -> None:
        if not (self._console.json or self._is_live):
            verb = "rejoined" if task.operation.repeated else "started"
            self._console.print_note(f"{task.id}: {verb if self._batch else 'running'}")

    def _print_end(self, task_id: str, operation: Operation) -> None:
        if self._console.json:
            return
        state, elapsed = render.format_state(operation), render.format_duration(operation)
        line = f"{task_id}: {state}{elapsed and ' after '}{elapsed}"
        if state == "failed" and operation.error:  # the summary may be hours away
            line += f". {format_one_line(render.truncate_text(operation.error.message))}"
        self._console.print_note(line, render.STYLES[state])

    def _format_footer(self) -> str:
        """Runs on the footer's thread, so it reads copies."""
        active, ended = self._active.copy(), self._ended.copy().values()
        unsuccessful_count = sum(not has_succeeded(task.operation) for task in ended)
        active_costs = (activity.cost_usd for activity in active.values())
        totals = (
            f"{len(ended)}/{self._task_count} ended",
            f"{unsuccessful_count} unsuccessful" if unsuccessful_count else "",
            render.format_seconds(time.time() - self._started_at),
            render.format_dollars(*list_costs(*ended), *active_costs),
        )
        rows = [(name, *activity.format_cells()) for name, activity in active.items()]
        rows.sort(key=lambda row: row[1] != "needs_input")
        summary = "  ".join(filter(None, totals))
        return terminal.format_progress(rows, min(len(ended) / self._task_count, 1), summary)


def list_costs(*tasks: TaskReport) -> list[float | None]:
    """Return the cost of every attempt and correction of `tasks`."""
    return [
        operation.usage.cost_usd for task in tasks for operation in (*task.history, task.operation)
    ]
