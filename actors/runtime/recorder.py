"""Writes one process's trace, in files of bounded size that can each be replayed alone."""

import contextlib
import errno
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from corral.actors.runtime.clock import Clock
from corral.actors.runtime.state_machine import StateMachine
from corral.protocol.api.version import RELEASE
from corral.protocol.messages.base import ADMISSION, Effect, Message
from corral.protocol.messages.calls import DescribeAgents
from corral.protocol.storage import trace

FILES_PER_PROCESS = 8
MIN_FREE_BYTES = 64 << 20  # below this, tracing pauses and leaves the space to the journal
RETRY_DELAY_S = 10.0


class Recorder:
    """Each file begins with snapshots of the machines.

    A machine that cannot be snapshotted yet is deferred: its steps go on to the previous file until
    it can, and its snapshot is then appended to the current file.
    """

    def __init__(self, directory: Path, process_name: str, clock: Clock, max_bytes: int) -> None:
        self._directory = directory
        self._process_name = process_name
        self._clock = clock
        self._max_bytes = max_bytes
        self._steps: list[trace.TraceStep] = []
        self._fd: int | None = None
        self._previous_fd: int | None = None
        self._deferred_addresses: list[str] = []
        self._remaining_bytes = 0
        self._retry_at = 0.0
        self._is_first_file = True

    def record_step(
        self, address: str, now: float, event: Message, effects: list[Effect] | None
    ) -> None:
        # Listings only pass through admission, and would displace all other steps.
        if address != ADMISSION or not isinstance(event, DescribeAgents):
            self._steps.append(trace.TraceStep(now, address, event, effects))

    def flush(self, machines: Mapping[str, StateMachine]) -> None:
        """Call it only between runs of the dispatcher."""
        try:
            self._write_steps()
            if self._deferred_addresses:
                self._write_snapshots(machines, self._deferred_addresses)
            elif self._remaining_bytes <= 0 and self._clock.now() >= self._retry_at:
                self._start_file(machines)
        except OSError:
            self._close_files()
            self._retry_at = self._clock.now() + RETRY_DELAY_S

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._write_steps()
        self._close_files()

    def _write_steps(self) -> None:
        steps, self._steps = self._steps, []
        if self._deferred_addresses:
            deferred = set(self._deferred_addresses)
            _write_lines(self._previous_fd, [step for step in steps if step.actor in deferred])
            steps = [step for step in steps if step.actor not in deferred]
        self._remaining_bytes -= _write_lines(self._fd, steps)

    def _write_snapshots(self, machines: Mapping[str, StateMachine], addresses: list[str]) -> None:
        now, snapshots, self._deferred_addresses = self._clock.now(), [], []
        for address in addresses:
            machine = machines.get(address)
            if machine is not None and not machine.can_snapshot():
                self._deferred_addresses.append(address)
            elif machine is not None:
                snapshots.append(trace.Snapshot(now, address, machine))
        _write_lines(self._fd, snapshots)
        if not self._deferred_addresses and self._previous_fd is not None:
            os.close(self._previous_fd)
            self._previous_fd = None

    def _start_file(self, machines: Mapping[str, StateMachine]) -> None:
        self._previous_fd, self._fd = self._fd, None
        self._directory.mkdir(mode=0o700, exist_ok=True)
        file_number = self._prune_files() + 1
        disk = os.statvfs(self._directory)  # shutil would load three compressors into every process
        if disk.f_bavail * disk.f_frsize < MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, f"less than {MIN_FREE_BYTES} bytes are free")
        path = self._directory / f"{self._process_name}.{file_number:09}.jsonl"
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        clock = self._clock
        start = trace.TraceStart(clock.now(), self._process_name, clock.boot, self._is_first_file)
        _write_lines(self._fd, [trace.TraceHeader(trace.VERSION, RELEASE), start])
        self._write_snapshots(machines, list(machines))
        self._remaining_bytes, self._is_first_file = self._max_bytes // FILES_PER_PROCESS, False

    def _prune_files(self) -> int:
        """Delete the oldest files until one more fits. Return the number of the newest."""
        pattern = f"{self._process_name}.{'[0-9]' * 9}.jsonl"
        paths = sorted(self._directory.glob(pattern), reverse=True)
        used_bytes = self._max_bytes // FILES_PER_PROCESS
        for path in paths:
            used_bytes += max(path.stat().st_size, 4096)
            if used_bytes > self._max_bytes:
                path.unlink()
        return int(paths[0].name.split(".")[1]) if paths else 0

    def _close_files(self) -> None:
        for fd in (self._fd, self._previous_fd):
            if fd is not None:
                os.close(fd)
        self._fd = self._previous_fd = None
        self._deferred_addresses, self._remaining_bytes = [], 0


def _write_lines(fd: int | None, entries: Sequence[object]) -> int:
    """Return the number of bytes written. With no open file, `entries` are discarded."""
    if fd is None or not entries:
        return 0
    lines = trace.encoder.encode_lines(entries)
    if os.write(fd, lines) < len(lines):
        raise OSError(errno.ENOSPC, "short write")
    return len(lines)
