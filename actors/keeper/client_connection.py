"""The keeper's connection to one client at a time, which may be slow or absent for days."""

import select
import socket

from corral.actors.keeper import wire
from corral.actors.keeper.records import KeeperIdentity

_MAX_UNREAD_BYTES = 512 << 10  # bounds the output that precedes the exit record


class ClientConnection:
    def __init__(self, stream: socket.socket, identity: KeeperIdentity) -> None:
        self._hello = wire.HELLO_HEADER.pack(wire.VERSION) + identity.pack()
        self._last_payload = b""
        self.connection: wire.Connection | None = None
        self.read_offset = 0
        self.is_stdin_close_reported = False  # to the current client
        self._attach(stream)

    def accept(self, listener: socket.socket) -> None:
        """Accept a new client, which replaces the current one."""
        try:
            stream, _ = listener.accept()
        except BlockingIOError, ConnectionError:
            return
        self.detach()
        self._attach(stream)

    def detach(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None

    def receive(self) -> None:
        if self.connection and not self.connection.receive():
            self.detach()

    def send_latest(self, kind: int, payload: bytes) -> None:
        """Send `payload` unless it was sent last. Skip it while the socket buffer is full."""
        connection = self.connection
        if connection and connection.unsent:
            connection.flush()
        if connection and not connection.unsent and payload != self._last_payload:
            self._last_payload = payload
            connection.queue_frame(kind, payload)
            connection.flush()

    def report_stdin_closed(self, output_offset: int) -> None:
        if self.connection and not self.is_stdin_close_reported:
            payload = wire.STDIN_CLOSED_BODY.pack(output_offset)
            self.connection.queue_frame(wire.STDIN_CLOSED, payload)
            self.connection.flush()
        self.is_stdin_close_reported = True

    def is_behind(self, end_offset: int) -> bool:
        return self.connection is not None and end_offset - self.read_offset >= _MAX_UNREAD_BYTES

    def register(self, poller: select.poll) -> None:
        if connection := self.connection:
            poller.register(connection.fd, select.POLLIN | select.POLLOUT * bool(connection.unsent))

    def _attach(self, stream: socket.socket) -> None:
        self.connection = wire.Connection(stream)
        self.connection.queue_frame(wire.HELLO, self._hello)
        self.connection.flush()
        self._last_payload = b""
        self.read_offset = 0
        self.is_stdin_close_reported = False
