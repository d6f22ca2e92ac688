"""The journal's two connections, one for reads and one for writes.

In WAL mode a read never waits for a commit, and sees a commit only after its sync.
"""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

from corral.actors.journal.disk_reserve import DiskReserve
from corral.actors.journal.schema import open_journal, open_reader
from corral.actors.journal.wal_preallocation import WalPreallocator


class Database:
    """`begin_read` is for the thread of `Journal`. All else is for that of `JournalWriter`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.reserve = DiskReserve(path)

    def open(self) -> None:
        self._reopen_lock = threading.Lock()
        self._open_connections()

    def close(self) -> None:
        self._reader.close()
        self._preallocator.close()
        self.reserve.reclaim_from_wal()
        self._writer.close()

    @contextlib.contextmanager
    def begin_read(self) -> Iterator[sqlite3.Connection]:
        """All statements in the block see the same commit."""
        with self._reopen_lock, self._reader:
            self._reader.execute("BEGIN")
            yield self._reader

    @contextlib.contextmanager
    def begin_write(self) -> Iterator[sqlite3.Connection]:
        """Commit and sync at the end of the block, or roll back after an exception."""
        with self._writer:
            self._writer.execute("BEGIN IMMEDIATE")
            yield self._writer

    def preallocate_wal(self) -> None:
        if self.reserve.is_held:
            self._preallocator.extend_wal()

    def leave_exclusive_mode(self) -> None:
        """Once the disk has space again, reopen so that other processes can read the journal."""
        if self._is_exclusive and not self.reserve.is_disk_full():
            with self._reopen_lock:
                self.close()
                self._open_connections()

    def _open_connections(self) -> None:
        self._is_exclusive = self.reserve.is_disk_full()
        if self._is_exclusive:
            self.reserve.transfer_to_wal()
        self._writer = open_journal(self.path, self._is_exclusive)
        self._reader = open_reader(self.path, self._is_exclusive)
        self._preallocator = WalPreallocator(self.path)
