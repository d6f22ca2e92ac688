"""What the templates show. All text is plain and unescaped, and times are Unix times."""

from typing import Literal

from msgspec import Struct

from corral.protocol.api.results import Operation

Tone = Literal["good", "bad", "warning", "active", "merge", "neutral"]
# In the order in which a report shows tasks.
Category = Literal["attention", "mergeable", "active", "blocked", "done"]
URGENT_STATES = ("needs input", "unknown")  # work is waiting for a person's answer


class SuggestedCommand(Struct, frozen=True):
    label: str
    text: str  # quoted for a POSIX shell
    target: str | None = None  # the branch into which it merges


class DiffLine(Struct, frozen=True):
    sign: str  # "+", "-", " ", "@" for the header of a hunk, or "\" for a remark
    text: str
    number: int | None = None  # in the old file if it is deleted, and otherwise in the new one


class FileDiff(Struct, kw_only=True):
    path: str
    remarks: list[str] = []  # such as "new file" or "binary"
    added_line_count: int = 0
    deleted_line_count: int = 0
    lines: list[DiffLine] = []
    omitted_line_count: int = 0

    @property
    def patch(self) -> str:
        return "\n".join(line.sign + line.text for line in self.lines)


class TaskDiff(Struct, kw_only=True):
    files: list[FileDiff] = []
    # These four include what has been cut.
    file_count: int = 0
    added_line_count: int = 0
    deleted_line_count: int = 0
    is_cut: bool = False

    @property
    def shown_line_count(self) -> int:
        return sum(len(file.lines) for file in self.files)


class Attempt(Struct, kw_only=True):
    """One turn of an agent or, where no log has one, a whole operation."""

    key: str
    state: str
    started_at: float | None
    ended_at: float | None = None
    message: str = ""
    check_output: str = ""


class TaskSection(Struct, frozen=True, kw_only=True):
    index: int
    name: str
    operation: Operation
    state: str
    category: Category
    cause: str  # why it has not succeeded, or needs a person
    agent: str  # its provider and model
    cost_usd: float | None  # of all attempts
    facts: list[tuple[str, str]]
    prompt: str
    answer: str
    verify: str
    attempts: list[Attempt]
    denied: list[str]
    blocked_hosts: list[str]
    notes: list[str]
    diff: TaskDiff | None
    commands: list[SuggestedCommand]  # the most useful one first

    @property
    def summary(self) -> str:
        """Return the cause with the last line of its check's output, or else the answer."""
        output = self.attempts[-1].check_output if self.attempts and self.state == "failed" else ""
        last_line = output.strip().rpartition("\n")[2]
        return f"{self.cause} {last_line}".strip() if self.cause else self.answer

    @property
    def outage_count(self) -> int:
        return sum(attempt.state == "outage" for attempt in self.attempts)

    @property
    def next_commands(self) -> list[SuggestedCommand]:
        """Return the first command, and its alternative if a person must choose."""
        return self.commands[: 2 if self.state in URGENT_STATES else 1]

    @property
    def has_attempt_details(self) -> bool:
        has_output = any(attempt.check_output for attempt in self.attempts)
        return has_output or len(self.attempts) > 1 or bool(self.attempts and self.verify)


class Span(Struct, frozen=True):
    state: str
    started_at: float
    ended_at: float


class TimelineRow(Struct, frozen=True):
    task: TaskSection
    spans: list[Span]  # a later one covers an earlier one
    merged_at: float | None


class Timeline(Struct, frozen=True):
    started_at: float
    ended_at: float
    rows: list[TimelineRow]

    @property
    def duration_s(self) -> float:
        """Return how long the tasks took, without any later merge."""
        return max(span.ended_at for row in self.rows for span in row.spans) - self.started_at

    def get_percent(self, time: float) -> float:
        return round(100 * (time - self.started_at) / (self.ended_at - self.started_at or 1), 2)


class ReportModel(Struct, frozen=True, kw_only=True):
    key: str
    state: str
    cause: str  # why a batch has ended early
    created_at: float
    cost_usd: float | None
    budget_usd: float | None
    budget_spent_usd: float  # less than `cost_usd` if a retry has renewed the budget
    deadline: float | None
    state_counts: dict[str, int]
    notes: list[str]
    commands: list[SuggestedCommand]
    timeline: Timeline | None
    comparisons: list[list[TaskSection]]  # the tasks of each have the same prompt
    tasks: list[TaskSection]

    def select_tasks(self, category: Category) -> list[TaskSection]:
        return [task for task in self.tasks if task.category == category]


_STATES_BY_TONE: dict[Tone, tuple[str, ...]] = {
    "good": ("succeeded",),
    "merge": ("merged",),
    "bad": ("failed", "timed out", "over budget", "unknown", "conflicting", "merge failed"),
    "warning": ("needs input", "canceled", "outage"),
    "active": ("running",),
}


def get_tone(state: str) -> Tone:
    return next((tone for tone, states in _STATES_BY_TONE.items() if state in states), "neutral")
