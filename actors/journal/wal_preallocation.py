"""Appends zeros to SQLite's write-ahead log (WAL), which reads them as the end of the log.

A sync that also lengthens a file takes about three times as long as one that overwrites.
"""

import contextlib
import os
from pathlib import Path

_MIN_BYTES = 1 << 20
_MAX_BYTES = 16 << 20


class WalPreallocator:
    def __init__(self, journal: Path) -> None:
        self._fd: int | None = None
        self._size = 0
        with contextlib.suppress(OSError):  # SQLite locks other files, so this one is safe to open
            self._fd = os.open(f"{journal}-wal", os.O_WRONLY | os.O_APPEND)

    def extend_wal(self) -> None:
        """Call it between transactions. It doubles a log that has outgrown its zeros."""
        if self._fd is None or self._size >= _MAX_BYTES:
            return
        size = os.lseek(self._fd, 0, os.SEEK_END)
        if size > self._size:
            self._size = max(_MIN_BYTES, 1 << size.bit_length())
            with contextlib.suppress(OSError):
                os.write(self._fd, bytes(min(self._size - size, _MAX_BYTES)))

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
