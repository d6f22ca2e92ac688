"""A TCP proxy for injecting network faults."""

import contextlib
import select
import socket
import threading
from collections.abc import Callable


class TcpProxy:
    """Listens on loopback. While frozen, it keeps connections open and forwards no data."""

    def __init__(self, endpoint: str) -> None:
        self._target = ("127.0.0.1", int(endpoint.rpartition(":")[2]))
        self._server = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"tcp://127.0.0.1:{self._server.getsockname()[1]}"
        self.listeners: list[Callable[[bytes], object]] = []  # called with all forwarded data
        self._state = "open"
        self._peer_by_socket: dict[socket.socket, socket.socket] = {}
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def disconnect(self) -> None:
        """Close all proxied connections, and reject new ones."""
        self._set_state("disconnected")

    def freeze(self) -> None:
        self._set_state("frozen")

    def restore(self) -> None:
        self._set_state("open")

    def close(self) -> None:
        self._set_state("closed")
        self._thread.join()
        self._server.close()

    def _set_state(self, state: str) -> None:
        with self._lock:
            self._state = state
            for stream in list(self._peer_by_socket) if state in ("disconnected", "closed") else ():
                self._close_connection(stream)

    def _run(self) -> None:
        while self._state != "closed":
            sockets = [] if self._state == "frozen" else [self._server, *list(self._peer_by_socket)]
            with contextlib.suppress(OSError, ValueError):  # another thread has closed a socket
                for stream in select.select(sockets, [], [], 0.02)[0]:
                    with self._lock:
                        if self._state != "frozen":
                            self._handle_readable(stream)

    def _handle_readable(self, stream: socket.socket) -> None:
        if stream is self._server:
            self._accept_connection()
        else:
            self._forward_data(stream)

    def _accept_connection(self) -> None:
        downstream = self._server.accept()[0]
        with contextlib.suppress(OSError):
            if self._state == "open":
                upstream = socket.create_connection(self._target)
                self._peer_by_socket |= {downstream: upstream, upstream: downstream}
                for stream in (downstream, upstream):
                    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return
        downstream.close()

    def _forward_data(self, stream: socket.socket) -> None:
        with contextlib.suppress(OSError, KeyError):
            if data := stream.recv(1 << 16):
                for listener in self.listeners:
                    listener(data)
                return self._peer_by_socket[stream].sendall(data)
        self._close_connection(stream)

    def _close_connection(self, stream: socket.socket) -> None:
        if peer := self._peer_by_socket.pop(stream, None):
            del self._peer_by_socket[peer]
            stream.close()
            peer.close()
