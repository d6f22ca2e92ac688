"""ZeroMQ sockets with safe options, and addresses that fit a Unix socket."""

import os
from collections.abc import Iterator
from pathlib import Path

import zmq

from corral.protocol.api.codec import MAX_FRAME_BYTES

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

_MAX_DIRECTORY_BYTES = 80  # leaves space for a name in the 103 bytes that every Unix allows
# As plain ints: arithmetic on the enums costs more than the calls that take them.
_NOBLOCK, _EVENTS, _POLLIN = int(zmq.NOBLOCK), zmq.EVENTS, int(zmq.POLLIN)
_MORE = int(zmq.SNDMORE | zmq.NOBLOCK)


class SocketDirectory:
    """Names the sockets in one directory, however long its path. Close it after them."""

    def __init__(self, path: Path) -> None:
        # The parent, so that the names still hold after `path` is removed and recreated.
        self._fd = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        name = str(path)
        is_short = name.isascii() and len(name) <= _MAX_DIRECTORY_BYTES
        self._prefix = name if is_short else f"/proc/self/fd/{self._fd}/{path.name}"

    def path(self, name: str) -> str:
        return f"{self._prefix}/{name}.sock"

    def endpoint(self, name: str) -> str:
        return f"ipc://{self.path(name)}"

    def close(self) -> None:
        os.close(self._fd)


def open_socket(context: Context, socket_type: int, linger_ms: int = 0) -> Socket:
    socket = context.socket(socket_type)
    socket.setsockopt(zmq.LINGER, linger_ms)
    socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
    socket.setsockopt(zmq.RECONNECT_IVL, 10)
    socket.setsockopt(zmq.RECONNECT_IVL_MAX, 100)
    return socket


def send_routed(router: Socket, route: bytes, frame: bytes | zmq.Frame) -> bool:
    """Return False if the peer has disconnected or its queue is full."""
    try:
        router.send(route, _MORE)
        router.send(frame, _NOBLOCK)
    except zmq.ZMQError:
        return False
    return True


def receive_available(socket: Socket, max_count: int = 256) -> Iterator[bytes]:
    """Yield up to `max_count` frames of a readable socket. The caller may read more in between."""
    for _ in range(max_count):
        yield socket.recv(_NOBLOCK)
        if not socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            return
