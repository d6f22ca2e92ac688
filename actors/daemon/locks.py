"""Locks that the kernel releases, so that none is ever stale.

Daemons exclude each other through bytes of the journal file itself, so removing other files cannot
admit a second one. SQLite's own locks start at 1 GiB, and do not overlap these.
"""

import fcntl
import os
import struct
import time
from collections.abc import Callable
from pathlib import Path

DAEMON_BYTE = 0  # shared by all processes of one daemon
SUPERVISOR_BYTE = 1
FIRST_CHILD_BYTE = 2  # plus the index of the child

_FLOCK_STRUCT = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


def try_lock_file(path: Path, timeout_s: float) -> int | None:
    """Return the descriptor that holds the flock, or None if another process has it."""
    return _try_lock(path, lambda fd: fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB), timeout_s)


def try_lock_byte(path: Path, offset: int, timeout_s: float = 0) -> int | None:
    """Return the descriptor that holds the lock, or None if another process has it."""
    return _try_lock(path, lambda fd: _lock_byte(fd, offset, fcntl.F_OFD_SETLK), timeout_s)


def wait_for_byte_lock(path: Path, offset: int) -> None:
    """Hold the lock until this process exits."""
    _lock_byte(os.open(path, os.O_RDWR), offset, fcntl.F_OFD_SETLKW)


def _lock_byte(fd: int, offset: int, command: int) -> None:
    """Like an flock, and unlike a POSIX lock, this one is inherited through fork and exec."""
    fcntl.fcntl(fd, command, _FLOCK_STRUCT.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0))


def _try_lock(path: Path, lock: Callable[[int], None], timeout_s: float) -> int | None:
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            lock(fd)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                os.close(fd)
                return None
            time.sleep(0.002)
        else:
            return fd
