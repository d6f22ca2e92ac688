"""Finds the messages that another process has added to an agent's saved conversation."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any
lazy import glob

from msgspec import Struct

from corral.actors.providers.history_file import HistoryFile
from corral.actors.providers.json_lines import LineReader

_FIRST_READ_BYTES = 16 << 10


class _Entry(Struct):
    type: Any = None
    timestamp: Any = None


_reader = LineReader(_Entry)


def has_new_messages(history_file: HistoryFile) -> bool:
    """Read only as far back as the last message. Return False if the file is unreadable."""
    with suppress(OSError):
        for entry in _read_entries_backwards(_find_path(_resolve_pattern(history_file))):
            if entry.type in history_file.message_types and isinstance(entry.timestamp, str):
                return entry.timestamp > (history_file.loaded_until or "")
    return False


def _resolve_pattern(history_file: HistoryFile) -> str:
    if not history_file.roots:
        return history_file.pattern
    try:
        with open(f"/proc/{history_file.pid}/environ", "rb") as file:
            environ = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
    except OSError:  # no procfs
        environ = dict(os.environb)
    for variable, directory in history_file.roots:
        if root := os.fsdecode(environ.get(variable.encode(), b"")):
            return os.path.join(glob.escape(root), directory, history_file.pattern)
    raise FileNotFoundError(history_file.pattern)


@lru_cache(maxsize=1024)
def _find_path(pattern: str) -> str:
    """A glob can cost one stat for each of the user's projects, so a match is cached."""
    for path in glob.iglob(pattern):
        return path
    raise FileNotFoundError(pattern)


def _read_entries_backwards(path: str) -> Iterator[_Entry]:
    with open(path, "rb") as file:
        end, size = file.seek(0, os.SEEK_END), _FIRST_READ_BYTES
        while end:
            start = file.seek(max(end - size, 0))
            data = file.read(end - start)
            partial_line = data[: data.find(b"\n") + 1 or None] if start else b""
            for entry_line in reversed(data[len(partial_line) :].split(b"\n")):
                yield from (item for item in _reader.read(entry_line) if isinstance(item, _Entry))
            end, size = start + len(partial_line), size * 2
