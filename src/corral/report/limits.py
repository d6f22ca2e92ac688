"""The size limits of a report. docs/report.md lists them."""

from typing import Self

from msgspec import Struct

MAX_TEXT_CHARS = 20_000  # of a prompt or an answer
MAX_CHECK_CHARS = 4000  # the end of a check's output
MAX_DIFF_LINES = 2000  # of one task
MAX_DIFF_LINE_CHARS = 500
MAX_DIFF_FILES = 200
MAX_UNFOLDED_DIFF_LINES = 150
MAX_LOG_EVENTS = 500_000  # read for one operation
MAX_LIST_ITEMS = 20  # of a task's turns, denied requests, blocked hosts or notes
MAX_OVERVIEW_ROWS = 200  # of the timeline, and of each list above it
MAX_COMPARED_TASKS = 12
MAX_MARKDOWN_BYTES = 1_000_000  # GitHub accepts 1 MiB in a job summary
_TOTAL_TEXT_CHARS = 4_000_000
_TOTAL_DIFF_LINES = 100_000


class TaskLimits(Struct, frozen=True):
    """One task's equal share of the limits of the whole page."""

    text_chars: int
    diff_lines: int

    @classmethod
    def for_task_count(cls, task_count: int) -> Self:
        divisor = max(task_count, 1)
        return cls(
            min(MAX_TEXT_CHARS, _TOTAL_TEXT_CHARS // divisor),
            min(MAX_DIFF_LINES, _TOTAL_DIFF_LINES // divisor),
        )

    @property
    def check_chars(self) -> int:
        return min(MAX_CHECK_CHARS, self.text_chars)


def cut_text(text: str, max_chars: int) -> str:
    if len(text) <= max_chars:
        return text
    return f"{text[:max_chars]}\n[Cut: {len(text) - max_chars:,} more characters.]"


def cut_list(items: list[str]) -> list[str]:
    omitted_count = len(items) - MAX_LIST_ITEMS
    shown_items = [cut_text(item, MAX_CHECK_CHARS) for item in items[:MAX_LIST_ITEMS]]
    return shown_items + [f"[Cut: {omitted_count:,} more.]"] * (omitted_count > 0)
