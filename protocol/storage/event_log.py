"""An agent's event log, version 1: JSON Lines, each an Event that begins with its `seq`.

It is append-only, so any process may read its complete lines at any time. Pruning deletes
the file and `seq` continues, so the first line may have any `seq`.
"""

import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

PAGE_BYTES = 1 << 20
_LINE_START = b'{"seq":'
_MAX_RESUME_OFFSETS = 256

# Where the latest page of each log ended. Bisecting reads whole lines, which may be large.
_resume_offsets: dict[Path, int] = {}


def read_page(path: Path, after: int, since: float = 0) -> tuple[list[bytes], bool]:
    """Return about a page of lines, and whether more are stored.

    They follow event `after` or, if that is 0, begin at the time `since`.
    """
    try:
        log = path.open("rb")
    except FileNotFoundError, NotADirectoryError:
        return [], False
    with log:
        if after and not _seek_to_event(log, _resume_offsets.get(path, 0), after + 1):
            _skip_old_lines(log, lambda line: (get_seq(line) or 0) <= after)
        elif since and not after:
            _skip_old_lines(log, lambda line: _get_time(line) < since)
        lines = log.readlines(PAGE_BYTES)
        if len(_resume_offsets) >= _MAX_RESUME_OFFSETS:
            _resume_offsets.clear()
        _resume_offsets[path] = log.tell()
        # A line that is being written can be read as several fragments: drop them all.
        complete_lines = list(itertools.takewhile(lambda line: line.endswith(b"\n"), lines))
        return complete_lines, len(complete_lines) == len(lines) and bool(log.read(1))


def read_lines(path: Path, after: int) -> Iterator[bytes]:
    has_more = True
    while has_more:
        lines, has_more = read_page(path, after)
        yield from lines
        seq = get_seq(lines[-1]) if lines else None
        if seq is None or seq <= after:  # a corrupt line gives no position to continue from
            return
        after = seq


def get_seq(line: bytes) -> int | None:
    digits, comma, _ = line[len(_LINE_START) : len(_LINE_START) + 21].partition(b",")
    return int(digits) if line.startswith(_LINE_START) and comma and digits.isdigit() else None


def _get_time(line: bytes) -> float:
    return float(line[:200].partition(b'"time":')[2].partition(b",")[0].rstrip(b"}\n") or 0)


def _seek_to_event(log: BinaryIO, offset: int, seq: int) -> bool:
    """Return whether the line of event `seq` starts at `offset`, and leave `log` there."""
    expected = b"\n%b%d," % (_LINE_START, seq)
    log.seek(max(offset - 1, 0))
    is_found = log.read(len(expected)) == expected
    log.seek(offset)
    return is_found


def _skip_old_lines(log: BinaryIO, is_old: Callable[[bytes], bool]) -> None:
    """Seek to the first line for which `is_old` is false, by binary search."""
    low, high = 0, log.seek(0, os.SEEK_END)
    while low < high:  # a line starts at `low`, and none that is old starts at `high` or later
        middle = (low + high) // 2
        log.seek(max(middle - 1, low))
        # The first line that starts at `middle` or later.
        line = log.readline() if middle == low or log.readline().endswith(b"\n") else b""
        if line.endswith(b"\n") and is_old(line):
            low = log.tell()
        else:
            high = middle
    log.seek(low)
