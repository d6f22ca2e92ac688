"""A socket pair that interrupts a poll."""

import contextlib
import socket


class WakeupSocket:
    """Readable from `wake` until `clear`. Any thread, forked child or signal handler may wake."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # full, so already readable; or closed
            self._writer.send(b".")

    def clear(self) -> None:
        """Call it only while the socket is readable."""
        self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
