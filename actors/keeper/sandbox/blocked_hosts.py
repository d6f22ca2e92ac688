"""The hosts that the proxy has blocked since the current turn began."""

import os
import select
import threading
from contextlib import suppress

from corral.actors.keeper import files, wire
from corral.actors.keeper.client_connection import ClientConnection
from corral.actors.keeper.service import Service

MAX_BLOCKED_HOSTS = 32  # in one turn; more are blocked, but not reported


class BlockedHostLog(Service):
    """The proxy's threads add lines, and the event loop sends them.

    The file has the same lines, for a client that connects later.
    """

    def __init__(self, keeper_directory: str) -> None:
        self._path = f"{keeper_directory}/{files.BLOCKED_HOSTS}"
        self._lock = threading.Lock()
        self._lines: set[bytes] = set()
        self._unsent = b""
        self._event_fd = os.eventfd(0)  # readable while a line is unsent

    def add_host(self, host: str, address: str | None) -> None:
        line = f"{host} {address or ''}\n".encode()
        with self._lock:
            if line not in self._lines and len(self._lines) < MAX_BLOCKED_HOSTS:
                self._lines.add(line)
                self._unsent += line
                with suppress(OSError), open(self._path, "ab") as file:
                    file.write(line)
                os.eventfd_write(self._event_fd, 1)

    def register(self, poller: select.poll) -> None:
        poller.register(self._event_fd, select.POLLIN)

    def send_frames(self, client: ClientConnection) -> None:
        with self._lock:
            if lines := self._unsent:
                self._unsent = b""
                os.eventfd_read(self._event_fd)
        if lines and client.connection:
            client.connection.queue_frame(wire.HOSTS_BLOCKED, lines)
            client.connection.flush()

    def handle_turn_start(self) -> None:
        with self._lock, suppress(OSError):
            if self._lines:
                self._lines.clear()
                os.unlink(self._path)
