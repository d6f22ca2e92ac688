"""An agent's checkpoint and event log, which are updated atomically even under SIGKILL.

A checkpoint, version 1, is a header, the state, and the lines about to be appended to the log. It
overwrites the older of two slot files, and only then is the log written. Recovery uses the newer
valid checkpoint, and writes its lines again at the same log offset.

Nothing is synced: after a power loss, only the journal is authoritative.
"""

import contextlib
import errno
import logging
import os
import sqlite3
import struct
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from corral.protocol.storage import event_log
from corral.protocol.storage.paths import exists

VERSION = 1
_PREFIX = struct.Struct("<HI")  # the version, and a CRC of all that follows
_HEADER = struct.Struct("<QQQQQ")  # generation, seq, log offset, state bytes, line bytes
_MAX_IDLE_SLOT_BYTES = 16 << 10
_MTIME_RESOLUTION_S = 2
_TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_PRUNED_SCHEMA = """
    CREATE TABLE IF NOT EXISTS checkpoints (
        agent_id TEXT PRIMARY KEY, seq INTEGER NOT NULL, state BLOB
    ) WITHOUT ROWID
"""
logger = logging.getLogger("corral")

PrunedCheckpoint = tuple[int, bytes | None]  # seq, state


class CheckpointFile:
    def __init__(self, log_path: Path, pruned: PrunedCheckpoint | None = None) -> None:
        """Recover from disk or `pruned`. A transient OSError is raised; others set `error`."""
        self.seq, self.state = pruned or (0, None)
        self.error: str | None = None  # why the latest state cannot be read
        self.log_intact = True
        self._log_path = log_path
        self._slot_paths = _list_slot_paths(log_path.parent)
        self._generation = 0
        self._log_size = 0
        self._unwritten_lines = b""  # after a failed write; the next checkpoint includes them
        self._is_dirty = False
        self._descriptors: dict[str, int] = {}  # by path
        try:
            self._recover_state()
        except OSError as error:
            if error.errno in _TRANSIENT_ERRORS:
                raise
            self.error = str(error)

    def flush_pending(self) -> None:
        if self._is_dirty:
            self.write(self.state or b"", b"", self.seq)

    def write(self, state: bytes, lines: bytes, seq: int) -> None:
        self.state, self.seq, self._is_dirty = state, seq, True
        self._unwritten_lines = lines = self._unwritten_lines + lines
        self.error = None  # the session has recorded it in `state`
        generation = self._generation + 1
        header = _HEADER.pack(generation, seq, self._log_size, len(state), len(lines))
        crc = zlib.crc32(lines, zlib.crc32(state, zlib.crc32(header)))
        slot_fd = self._open_file(self._slot_paths[generation % 2])
        _write_at(slot_fd, b"".join((_PREFIX.pack(VERSION, crc), header, state, lines)), 0)
        self._generation = generation
        # Created after the checkpoint: an empty log with an older one would mean data loss.
        _write_at(self._open_file(str(self._log_path)), lines, self._log_size)
        self._log_size += len(lines)
        self._unwritten_lines, self._is_dirty = b"", False

    def shrink_slots(self) -> None:
        """A slot keeps the size of its largest checkpoint, which may have held a large prompt."""
        if any(os.fstat(fd).st_size > _MAX_IDLE_SLOT_BYTES for fd in self._get_open_slots()):
            self._rewrite_slots()

    def delete_output(self) -> None:
        """Delete all files but the checkpoints, and shrink those. It needs no free disk space."""
        self.close()
        for path in self._log_path.parent.iterdir():
            if str(path) not in self._slot_paths:
                path.unlink()
        self._log_size, self._unwritten_lines = 0, b""
        self._rewrite_slots()

    def read_lines(self, after: int) -> Iterator[bytes]:
        """Yield the log's lines that follow event `after`, including the unwritten ones."""
        for line in event_log.read_lines(self._log_path, after):
            after = event_log.get_seq(line) or after
            yield line
        for line in self._unwritten_lines.splitlines(keepends=True):
            if (event_log.get_seq(line) or 0) > after:
                yield line

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _open_file(self, path: str) -> int:
        if not self._descriptors:
            self._log_path.parent.mkdir(mode=0o700, exist_ok=True)
        if path not in self._descriptors:
            self._descriptors[path] = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        return self._descriptors[path]

    def _get_open_slots(self) -> list[int]:
        return [self._descriptors[path] for path in self._slot_paths if path in self._descriptors]

    def _rewrite_slots(self) -> None:
        state = self.state or b""
        for _ in self._slot_paths:
            self.write(state, b"", self.seq)
            slot_fd = self._descriptors[self._slot_paths[self._generation % 2]]
            os.ftruncate(slot_fd, _PREFIX.size + _HEADER.size + len(state))

    def _recover_state(self) -> None:
        if not exists(self._log_path.parent):
            return
        log_stat = self._log_path.stat() if exists(self._log_path) else None
        log_size, pruned_seq = log_stat.st_size if log_stat else 0, self.seq
        checkpoints = list(map(_read_checkpoint, self._slot_paths))
        candidates = (entry for entry in checkpoints if entry and entry[1] >= pruned_seq)
        if newest := max(candidates, default=None):
            self._generation, self.seq, self._log_size, self.state, self._unwritten_lines = newest
        expected_size = self._log_size + len(self._unwritten_lines)
        if newest and self._log_size <= log_size <= expected_size:
            if log_size == expected_size:
                self._log_size, self._unwritten_lines = log_size, b""
            self._is_dirty = bool(self._unwritten_lines)
            return
        self._log_size, self._unwritten_lines, self.log_intact = 0, b"", False
        if log_stat is None:  # pruned: `seq` continues
            return
        # Lines are written after their checkpoint, so without a reboot that checkpoint must exist.
        has_extra_lines = log_size > expected_size
        if has_extra_lines and None in checkpoints and log_stat.st_mtime > _get_boot_time():
            self.error = "it is missing, corrupt or of an unknown version"
        self.seq = pruned_seq
        self._salvage_log()
        with contextlib.suppress(PermissionError):
            os.utime(self._log_path, ns=(log_stat.st_atime_ns, log_stat.st_mtime_ns))

    def _salvage_log(self) -> None:
        """Truncate the log after its last valid line. After a power loss it may be inconsistent."""
        for line in event_log.read_lines(self._log_path, 0):
            seq = event_log.get_seq(line)
            if seq is None or b"\0" in line or (self._log_size and seq != self.seq + 1):
                break
            self.seq = seq
            self._log_size += len(line)
        os.truncate(self._log_path, self._log_size)


class PrunedAgents:
    """The last checkpoint of each pruned agent, version 1: a row of a few hundred bytes in SQLite.

    A resume needs its `seq`, conversation and cost total, and a repeated instruction needs its last
    result. A directory for each agent would take three disk blocks.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        if exists(path):
            with contextlib.suppress(sqlite3.Error):
                self._connect()  # now, since descriptors may have run out at the next lookup

    def load_checkpoint(self, agent_id: str) -> PrunedCheckpoint | None:
        """Every new agent is looked up, so an unreadable database must not be an error."""
        if self._connection is None:
            return None
        query = "SELECT seq, state FROM checkpoints WHERE agent_id = ?"
        try:
            row: PrunedCheckpoint | None = self._connection.execute(query, (agent_id,)).fetchone()
        except sqlite3.Error as error:
            logger.warning("Cannot read %s: %s", self._path, error)
            return None
        return row

    def save_checkpoints(self, checkpoints: dict[str, PrunedCheckpoint]) -> bool:
        """Store all of `checkpoints`, by agent id, or return False and store none."""
        rows = [(agent_id, *checkpoint) for agent_id, checkpoint in checkpoints.items()]
        try:
            with self._connect() as connection:
                connection.execute(_PRUNED_SCHEMA)
                connection.executemany("REPLACE INTO checkpoints VALUES (?, ?, ?)", rows)
        except sqlite3.Error as error:
            logger.warning("Cannot write %s: %s", self._path, error)
            return False
        return True

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _connect(self) -> sqlite3.Connection:
        self._connection = self._connection or sqlite3.connect(self._path, timeout=0)
        return self._connection


def read_state(agent_directory: Path, modified_since: float) -> bytes | None:
    """Return an agent's latest state, unless it is older. Any process may call this at any time."""
    paths = _list_slot_paths(agent_directory)
    for path in paths:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if os.path.getmtime(path) >= modified_since - _MTIME_RESOLUTION_S:
                newest = max(filter(None, map(_read_checkpoint, paths)), default=None)
                return newest[3] if newest else None
    return None


def _list_slot_paths(agent_directory: Path) -> list[str]:
    return [f"{agent_directory}/checkpoint.{index}" for index in (0, 1)]


def _get_boot_time() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def _read_checkpoint(path: str) -> tuple[int, int, int, bytes, bytes] | None:
    """Return (generation, seq, log offset, state, lines), or None if the slot is invalid."""
    try:
        with open(path, "rb") as file:
            version, crc = _PREFIX.unpack(file.read(_PREFIX.size))
            header = file.read(_HEADER.size)
            generation, seq, offset, state_bytes, line_bytes = _HEADER.unpack(header)
            payload = file.read()[: state_bytes + line_bytes]
    except (OSError, struct.error) as error:
        if isinstance(error, OSError) and error.errno in _TRANSIENT_ERRORS:
            raise
        return None
    if version != VERSION or zlib.crc32(header + payload) != crc:
        return None
    return generation, seq, offset, payload[:state_bytes], payload[state_bytes:]


def _write_at(fd: int, data: bytes, offset: int) -> None:
    while data:
        written_count = os.pwrite(fd, data, offset)
        data, offset = data[written_count:], offset + written_count
