"""What a client collects for a report."""

from msgspec import Struct

from corral.protocol.api.results import (
    Agent,
    BatchPage,
    Changes,
    Event,
    Operation,
    TaskReport,
)
from corral.report.limits import MAX_LIST_ITEMS, TaskLimits, cut_text
from corral.report.model import Attempt, TaskDiff


class TaskRecord(Struct, kw_only=True):
    task: TaskReport
    prompt: str = ""  # from the plan, or else from the log
    prompt_hash: int | None = None  # of the whole prompt
    agent: Agent | None = None
    model: str | None = None
    attempts: list[Attempt] = []
    blocked_hosts: list[str] = []  # a sentence for each
    notes: list[str] = []
    is_unblocked: bool = False  # its dependencies succeeded only after the batch had ended
    is_merged: bool = False  # by corral. If it has `changes`, those are more recent
    # Of the tasks that share a worktree, only the last has the fields below.
    owns_worktree: bool = False
    changes: Changes | None = None  # None if the worktree is gone
    diff: TaskDiff | None = None
    later_merge: Operation | None = (
        None  # the latest other attempt to merge it, unless a turn followed
    )
    last_merged: Operation | None = None  # the latest other operation that has merged it

    @property
    def operations(self) -> list[Operation]:
        """Return all its attempts and corrections, oldest first."""
        operations = (*self.task.history, self.task.operation)
        return sorted(operations, key=lambda operation: operation.started_at or float("inf"))

    @property
    def pending_operation(self) -> Operation | None:
        """Return the attempt or the correction that has not ended."""
        return next((item for item in self.operations if item.outcome == "pending"), None)

    def apply_later_operation(self, operation: Operation) -> None:
        """Take the operations on the task's worktree, oldest first."""
        if (operation.started_at or 0) <= (self.task.operation.started_at or 0):
            return
        if operation.merged_commit:
            self.later_merge = self.last_merged = operation
        elif operation.phases == ("merge",):
            self.later_merge = operation
        elif operation.delivered and operation.result == "succeeded":
            self.later_merge = None  # a turn may have removed the cause of a failed merge

    def set_prompt(self, prompt: str | None, limits: TaskLimits) -> None:
        if prompt and self.prompt_hash is None:
            self.prompt, self.prompt_hash = cut_text(prompt, limits.text_chars), hash(prompt)


class ReportRecords(Struct, frozen=True, kw_only=True):
    key: str
    operation: Operation
    batch: BatchPage | None  # None if the key has no stored plan
    tasks: list[TaskRecord]
    spent_usd: float | None  # by `operation` and its descendants: of a batch, the current round
    notes: list[str]


class TurnReader:
    """Adds the turns of one key to a TaskRecord, and holds no more of a log than a report shows."""

    def __init__(self, record: TaskRecord, key: str, limits: TaskLimits) -> None:
        self._record, self._key, self._limits = record, key, limits
        self._turn: Attempt | None = None
        self._has_tool_calls = False

    def add_event(self, event: Event) -> None:
        record, turn = self._record, self._turn
        if event.type == "turn_started" and event.key == self._key:
            self._turn = Attempt(key=self._key, state="running", started_at=event.time)
            self._has_tool_calls = False
            record.attempts.append(self._turn)
            record.set_prompt(event.text, self._limits)
        elif turn is None:
            return
        elif event.type == "turn_ended" and event.key == self._key:
            turn.state = "outage" if event.kind == "outage" else event.status or "unknown"
            turn.ended_at, self._turn = event.time, None
            turn.message = cut_text(event.text or "", self._limits.text_chars)
            latest_turns = [(item.key, item.state) for item in record.attempts[-2:]]
            if latest_turns == [(self._key, "outage")] * 2 and not self._has_tool_calls:
                record.attempts.pop()  # it only found that the outage had not ended
        elif event.type == "tool_call":
            self._has_tool_calls = True
        elif event.type == "usage" and event.data:
            record.model = event.data.get("model") or record.model
        elif event.type == "log" and event.kind == "verify":
            output = turn.check_output + (event.text or "")
            is_cut = len(output) > self._limits.check_chars
            turn.check_output = "[Cut] " * is_cut + output[-self._limits.check_chars :]
        elif event.type == "log" and event.kind == "sandbox":
            note = (event.text or "").strip()
            if note not in record.blocked_hosts and len(record.blocked_hosts) <= MAX_LIST_ITEMS:
                record.blocked_hosts.append(note)
