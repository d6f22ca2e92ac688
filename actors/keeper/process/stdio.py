"""The keeper's ends of the command's three pipes. None blocks; an `fd` is -1 once it is closed."""

import fcntl
import os
import sys
import termios
from contextlib import suppress

from corral.actors.keeper.records import KeeperStatus
from corral.actors.keeper.spool import SpoolWriter

STDERR_TAIL_BYTES = 8 << 10
_READ_BYTES = 64 << 10
_FULL_RETRY_S = 0.05

# As in protocol.messages.keepers. A mark byte in stderr is replaced by another invalid UTF-8 byte.
_STDERR_MARK, _STDOUT_MARK = b"\xfe", b"\xff"
_STDOUT_ESCAPES = ((b"\xfd", b"\xfd0"), (_STDERR_MARK, b"\xfd1"), (_STDOUT_MARK, b"\xfd2"))
_REPLACE_MARKS = bytes.maketrans(_STDERR_MARK + _STDOUT_MARK, b"\xfd\xfd")

# Each read wakes the client, so a long burst of small reads is throttled into batches.
_BURST_INTERVAL_S = 0.0005
_BURST_READ_BYTES = 4 << 10  # a read of this size continues a burst, even if the keeper woke late
_THROTTLE_READ_COUNT = 32
_THROTTLE_DELAY_S = 0.004
_THROTTLED_PIPE_BYTES = 256 << 10


class _Pipe:
    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd = fd

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    def _count_unread_bytes(self) -> int:
        if self.fd < 0:
            return 0
        return int.from_bytes(fcntl.ioctl(self.fd, termios.FIONREAD, bytes(4)), sys.byteorder)

    def _read(self, size: int) -> bytes:
        try:
            data = os.read(self.fd, size)
        except BlockingIOError:
            return b""
        if not data:
            self.close()
        return data

    def _read_remainder(self) -> bytes:
        """Read only the buffered bytes: a process outside the tree may keep the pipe open."""
        size = self._count_unread_bytes()
        data = self._read(size) if size else b""
        self.close()
        return data


class Stdin(_Pipe):
    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self.unsent = bytearray()
        self.is_closing = False
        self.is_reader_closed = False  # the command closed its stdin before CLOSE_INPUT

    def write(self, data: bytes) -> None:
        if self.fd >= 0:
            self.unsent += data
            self.flush()

    def close_when_sent(self) -> None:
        self.is_closing = True
        self.flush()

    def flush(self) -> None:
        try:
            if self.unsent:
                del self.unsent[: os.write(self.fd, self.unsent)]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self.handle_reader_closed()
        if self.is_closing and not self.unsent:
            self.close()

    def handle_reader_closed(self) -> None:
        self.is_reader_closed = not self.is_closing
        self.unsent.clear()
        self.close()


class Stdout(_Pipe):
    """Copies the pipe into the spool. While the spool is full, the command blocks on the pipe."""

    def __init__(self, fd: int, spool: SpoolWriter, status: KeeperStatus, is_marked: bool) -> None:
        super().__init__(fd)
        self.is_marked = is_marked
        self._spool = spool
        self._status = status
        self._burst_read_count = 0
        self.pending_output = b""  # read, but not yet stored
        self.resume_at = 0.0

    def get_output_offset(self) -> int:
        """Return the offset that the command has reached, including bytes not yet spooled."""
        return self._status.end_offset + len(self.pending_output) + self._count_unread_bytes()

    def reset_read_throttle(self) -> None:
        """Called on each write to stdin: a request-reply exchange must not be throttled."""
        self._burst_read_count = 0

    def read_available(self, now: float) -> None:
        data = self.pending_output or self._read(_READ_BYTES)
        self._append_to_spool(data)
        self._status.output_closed = self.fd < 0
        is_burst = now - self.resume_at < _BURST_INTERVAL_S or len(data) >= _BURST_READ_BYTES
        self._burst_read_count = self._burst_read_count + 1 if is_burst else 0
        self.resume_at = now
        if self.pending_output:
            self.resume_at += _FULL_RETRY_S
        elif self._burst_read_count >= _THROTTLE_READ_COUNT and 0 < len(data) < _READ_BYTES:
            self.resume_at += _THROTTLE_DELAY_S
        if self._burst_read_count == _THROTTLE_READ_COUNT and self.fd >= 0:
            with suppress(OSError):  # the user's limit on pipe memory may be reached
                if fcntl.fcntl(self.fd, fcntl.F_GETPIPE_SZ) < _THROTTLED_PIPE_BYTES:
                    fcntl.fcntl(self.fd, fcntl.F_SETPIPE_SZ, _THROTTLED_PIPE_BYTES)

    def insert_stderr(self, data: bytes) -> None:
        if data and self.is_marked:
            data = data.translate(_REPLACE_MARKS)
            self._append_to_spool(self.pending_output + _STDERR_MARK + data + _STDOUT_MARK)

    def finish(self) -> bytes:
        """Spool the remaining output, and return the bytes that did not fit."""
        self._append_to_spool(self.pending_output + self._read_remainder())
        self._status.output_closed = True
        return self.pending_output

    def _read(self, size: int) -> bytes:
        data = super()._read(size)
        for byte, escaped in _STDOUT_ESCAPES if self.is_marked else ():
            data = data.replace(byte, escaped)
        return data

    def _append_to_spool(self, data: bytes) -> None:
        self.pending_output = data[self._spool.append(data) :]


class Stderr(_Pipe):
    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self.tail = b""

    def read_available(self) -> bytes:
        return self._read(_READ_BYTES)

    def finish(self) -> bytes:
        return self._read_remainder()

    def _read(self, size: int) -> bytes:
        data = super()._read(size)
        self.tail = (self.tail + data)[-STDERR_TAIL_BYTES:]
        return data
