"""Reserved disk space, so that a full disk can still record a cancel or a stop."""

import os
from contextlib import suppress
from pathlib import Path

RESERVE_BYTES = 1 << 20
_WAL_HEADER_BYTES = 32


class DiskReserve:
    """Across a restart on a full disk, its file and the WAL exchange the same blocks.

    Blocks that were freed instead would go to whichever process is filling the disk.
    """

    def __init__(self, journal: Path) -> None:
        self._path = journal.with_name("reserve")
        self._wal_path = Path(f"{journal}-wal")
        self.is_held = False

    def try_acquire(self) -> bool:
        """Allocate the reserve if necessary. Return whether there is also space for new work."""
        if not self.is_held:
            try:
                with self._path.open("ab") as file:
                    os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
                self.is_held = True
            except OSError:
                self.release()
        return self.is_held and not self.is_disk_full()

    def release(self) -> None:
        self.is_held = False
        self._path.unlink(missing_ok=True)

    def is_disk_full(self) -> bool:
        disk = os.statvfs(self._path.parent)
        return disk.f_bavail * disk.f_frsize < RESERVE_BYTES

    def transfer_to_wal(self) -> None:
        """Call it before the journal is opened. SQLite reads a log without a header as empty."""
        with suppress(OSError):
            if not (self._wal_path.exists() and self._wal_path.stat().st_size):
                with self._path.open("r+b") as file:
                    file.write(bytes(_WAL_HEADER_BYTES))
                    file.flush()
                    os.fsync(file.fileno())
                self._path.rename(self._wal_path)

    def reclaim_from_wal(self) -> None:
        """Call it before the journal is closed, which unlinks the log."""
        with suppress(OSError):
            if self.is_disk_full():
                self._path.hardlink_to(self._wal_path)
