"""Delivers a tree's output to its owner, with each state change at its offset in the stream."""

from collections import deque
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from corral.actors.keeper.records import DEADLINE, LEASE, MEMORY, PROCESSES, KeeperStatus
from corral.actors.keeper.spool import SpoolReader
from corral.protocol.api.results import Resources, StopLevel
from corral.protocol.messages.base import Message
from corral.protocol.messages.keepers import (
    MAX_LINE_BYTES,
    LimitExceeded,
    Output,
    Overflow,
    ResourcesMeasured,
    TreeStatus,
)

STOP_LEVELS: tuple[StopLevel | None, ...] = (None, "ask", "terminate", "kill")
EXPIRED_LIMITS: dict[int, Literal["deadline", "lease"]] = {DEADLINE: "deadline", LEASE: "lease"}
_RESOURCES: dict[int, Literal["memory", "processes"]] = {MEMORY: "memory", PROCESSES: "processes"}
_CHUNK_BYTES = 64 << 10


class OutputStream:
    """Converts KeeperStatus records and the spool into Output, Overflow and TreeStatus."""

    def __init__(
        self, process: str, directory: str, offset: int, raw: bool, send: Callable[[Message], None]
    ) -> None:
        self._process = process
        self._directory = directory
        self._raw = raw
        self._send = send
        self._spool: SpoolReader | None = None
        self._buffer = LineBuffer(MAX_LINE_BYTES)
        # With the offset at which to send each.
        self._reports: deque[tuple[int, TreeStatus]] = deque()
        self._last_report = TreeStatus(process, pid=0, written=0)
        self._unspooled_output = b""
        self._is_final = False
        self._delivered_offset = offset
        self._acked_offset = 0
        self._initial_offset = offset
        self.status = KeeperStatus()
        self.read_offset = offset
        self.has_rebooted = False  # the spool is not synced, so a reboot may leave holes
        self.is_truncated = False

    def update(self, status: KeeperStatus) -> None:
        has_changed = status.get_reported_state() != self.status.get_reported_state()
        self._set_status(status)
        if has_changed:
            report = TreeStatus(
                self._process,
                status.pid,
                status.written,
                STOP_LEVELS[status.stop_level],
                EXPIRED_LIMITS.get(status.expired),
                status.exit_code if status.exited else None,
                status.output_closed,
                exceeded=_get_exceeded_limit(status),
            )
            due_offset = max(status.changed_offset, status.end_offset)
            if due_offset > status.expired_offset:
                self._queue_expiry()
            self._queue_report(due_offset, report)

    def handle_stdin_closed(self, offset: int) -> None:
        """Report the close after the output up to `offset`, which may complete the turn."""
        if self._last_report.pid:
            self._queue_report(offset, replace(self._last_report, stdin_closed=True))

    def finish(self, status: KeeperStatus, unspooled_output: bytes = b"") -> None:
        """Set the final status. Only an expiry in it is reported before TreeExited."""
        self._set_status(status)
        self._unspooled_output = unspooled_output
        self._is_final = True
        self._queue_expiry()

    def acknowledge_output(self, offset: int) -> None:
        self._acked_offset = max(self._acked_offset, min(offset, self._delivered_offset))

    def get_reusable_offset(self) -> int:
        """Return the offset before which the spool is no longer needed."""
        # The owner cannot acknowledge an offset in a skipped line, which may exceed the ring.
        is_acked = self._delivered_offset in (self._acked_offset, self._initial_offset)
        return self.read_offset if self._buffer.is_skipping and is_acked else self._acked_offset

    def deliver_next(self) -> bool:
        """Send one chunk and the reports that are then due. Return whether output remains."""
        end_offset = self.status.end_offset + len(self._unspooled_output)
        stop_offset = min(end_offset, self._reports[0][0]) if self._reports else end_offset
        if self.read_offset < stop_offset and not self.is_truncated:
            self._deliver_chunk(stop_offset)
        is_at_end = self.read_offset >= end_offset or self.is_truncated
        is_finished = is_at_end and self._is_final
        if is_finished or (is_at_end and self.status.output_closed):
            self._send_output(self._buffer.take_remainder())
        while self._reports and (self._reports[0][0] <= self.read_offset or is_finished):
            self._send(replace(self._reports.popleft()[1], written=self.status.written))
        return not is_at_end

    def close(self) -> None:
        if self._spool:
            self._spool.close()
            self._spool = None

    def _set_status(self, status: KeeperStatus) -> None:
        previous, self.status = self.status, status
        if (
            status.cpu_ms != previous.cpu_ms
            or status.peak_memory_bytes != previous.peak_memory_bytes
        ):
            resources = Resources(status.cpu_ms / 1000, status.peak_memory_bytes)
            self._send(ResourcesMeasured(self._process, resources))

    def _queue_expiry(self) -> None:
        """Report an expiry at `expired_offset`, between the output before it and after it."""
        status = self.status
        if status.expired and not (self._last_report.expired or self._last_report.exceeded):
            report = replace(
                self._last_report,
                pid=status.pid,
                stop_level=STOP_LEVELS[status.stop_level],
                expired=EXPIRED_LIMITS.get(status.expired),
                exceeded=_get_exceeded_limit(status),
            )
            self._queue_report(status.expired_offset, report)

    def _queue_report(self, due_offset: int, report: TreeStatus) -> None:
        self._reports.append((due_offset, report))
        self._last_report = report

    def _deliver_chunk(self, stop_offset: int) -> None:
        if self.read_offset < self.status.start_offset:  # a previous client was skipping a line
            self.read_offset = self.status.start_offset
            if not self._buffer.is_skipping:
                self._buffer.skip_line()
                self._send(Overflow(self._process))
            return
        chunk = self._read_chunk(min(stop_offset - self.read_offset, _CHUNK_BYTES))
        self.is_truncated = not chunk
        self.read_offset += len(chunk)
        overflowed, lines = (False, chunk) if self._raw else self._buffer.feed(chunk)
        if overflowed:
            self._send(Overflow(self._process))
        self._send_output(lines)

    def _read_chunk(self, size: int) -> bytes:
        spooled_bytes = self.status.end_offset - self.read_offset
        if spooled_bytes <= 0:
            return self._unspooled_output[-spooled_bytes : size - spooled_bytes]
        try:
            self._spool = self._spool or SpoolReader(self._directory)
        except FileNotFoundError:
            return b""
        chunk = self._spool.read(self.read_offset, min(size, spooled_bytes))
        return chunk.partition(b"\0")[0] if self.has_rebooted else chunk

    def _send_output(self, lines: bytes) -> None:
        if lines:
            self._delivered_offset = self.read_offset - self._buffer.buffered_bytes
            self._send(Output(self._process, lines, self._delivered_offset, self.status.written))


def _get_exceeded_limit(status: KeeperStatus) -> LimitExceeded | None:
    resource = _RESOURCES.get(status.expired)
    return resource and LimitExceeded(resource, status.exceeded_limit, status.exceeded_peak)


class LineBuffer:
    """Splits a stream into complete lines, in linear time and bounded memory."""

    def __init__(self, max_line_bytes: int) -> None:
        self._max_line_bytes = max_line_bytes
        self._parts: list[bytes] = []
        self.buffered_bytes = 0  # bytes of an unfinished line
        self.is_skipping = False  # inside a line that is too long

    def feed(self, chunk: bytes) -> tuple[bool, bytes]:
        """Return whether a line has just become too long, and the whole lines that follow.

        A chunk is no longer than the longest line, so only its first line can be too long.
        """
        newline = chunk.find(b"\n")
        length = self.buffered_bytes + (len(chunk) if newline < 0 else newline)
        overflowed = not self.is_skipping and length > self._max_line_bytes
        if overflowed:
            self.skip_line()
        if self.is_skipping:
            if newline < 0:
                return overflowed, b""
            self.is_skipping = False
            chunk = chunk[newline + 1 :]
        lines_end = chunk.rfind(b"\n") + 1
        lines = b""
        if lines_end:
            self._parts.append(chunk[:lines_end])
            lines = self.take_remainder()
        if lines_end < len(chunk):
            self._parts.append(chunk[lines_end:])
            self.buffered_bytes += len(chunk) - lines_end
        return overflowed, lines

    def skip_line(self) -> None:
        """Drop everything up to the next newline."""
        self._parts.clear()
        self.buffered_bytes = 0
        self.is_skipping = True

    def take_remainder(self) -> bytes:
        remainder = b"".join(self._parts)
        self._parts.clear()
        self.buffered_bytes = 0
        return remainder
