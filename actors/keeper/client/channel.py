"""The client's end of a connection to a keeper."""

import socket
from contextlib import closing
from pathlib import Path
from typing import Protocol

from corral.actors.keeper import wire
from corral.actors.keeper.records import KeeperIdentity
from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.api.results import Containment
from corral.protocol.messages.keepers import Keeper
from corral.protocol.sockets import SocketDirectory


class ChannelHandler(Protocol):
    def handle_hello(self, channel: Channel, keeper: Keeper | None) -> None:
        """`keeper` is None if its protocol version is unknown."""

    def handle_frame(self, kind: int, payload: bytes) -> None: ...

    def handle_close(self, channel: Channel) -> None:
        """The keeper has closed the connection. `channel` is already closed."""


def convert_identity(identity: KeeperIdentity) -> Keeper:
    containment: Containment = "cgroup" if identity.cgroup else "subreaper"
    return Keeper(identity.pid, identity.start_ticks, identity.boot, containment, identity.cgroup)


class Channel:
    def __init__(
        self, context: ActorContext, directory: Path, name: str, handler: ChannelHandler
    ) -> None:
        """Connect to the socket `name` in `directory` without blocking, or raise OSError."""
        stream = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            with closing(SocketDirectory(directory)) as sockets:
                stream.connect(sockets.path(name))
        except OSError:
            stream.close()
            raise
        self._context = context
        self._connection = wire.Connection(stream)
        self._is_open = True
        self._is_congested = False
        self.handler = handler
        self.queue_frame = self._connection.queue_frame
        context.watch(self._connection.fd, self._handle_readable)

    def flush(self) -> None:
        connection = self._connection
        if self._is_open and connection.unsent:
            connection.flush()
            if self._is_congested != bool(connection.unsent):
                self._is_congested = not self._is_congested
                on_writable = self.flush if self._is_congested else None
                self._context.watch(connection.fd, self._handle_readable, on_writable)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._context.watch(self._connection.fd, None)
            self._connection.close()

    def _handle_readable(self) -> None:
        if self._is_open and not self._connection.receive():
            self.close()
            self.handler.handle_close(self)
        for kind, payload in self._connection.read_frames():
            if not self._is_open:
                return
            if kind != wire.HELLO:
                self.handler.handle_frame(kind, payload)
            elif wire.HELLO_HEADER.unpack_from(payload)[0] in wire.KNOWN_VERSIONS:
                identity = KeeperIdentity.unpack(payload[wire.HELLO_HEADER.size :])
                self.handler.handle_hello(self, convert_identity(identity))
            else:
                self.handler.handle_hello(self, None)
