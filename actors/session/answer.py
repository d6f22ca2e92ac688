"""A turn's final text. A short one is kept in memory, and a long one is read back from the log.

Thus neither memory nor a trace's snapshots grow with what an agent prints.
"""

from collections import deque
from collections.abc import Iterable

from msgspec import Struct

MAX_ANSWER_CHARS = 32 << 20
TRUNCATION_NOTICE = "[The start of this answer is only in the log.]\n"
MAX_IN_MEMORY_CHARS = 256 << 10


class Answer(Struct):
    data: list[str] = []
    chars: int = 0

    def append(self, text: str) -> None:
        self.data.append(text)
        self.chars += len(text)
        if self.chars > MAX_IN_MEMORY_CHARS:
            self.data.clear()

    def clear(self) -> None:
        self.data, self.chars = [], 0

    @property
    def text(self) -> str | None:
        """None if the text is only in the log."""
        return None if self.chars > MAX_IN_MEMORY_CHARS else "".join(self.data)


def join_answer_tail(parts: Iterable[str]) -> str:
    tail: deque[str] = deque()
    chars = 0
    for part in parts:
        tail.append(part)
        chars += len(part)
        while chars - len(tail[0]) > MAX_ANSWER_CHARS:
            chars -= len(tail.popleft())
    text = "".join(tail)
    return TRUNCATION_NOTICE + text[-MAX_ANSWER_CHARS:] if chars > MAX_ANSWER_CHARS else text
