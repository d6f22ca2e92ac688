"""The hub's TCP listener, which bounds the memory that its connections can take.

ZeroMQ limits neither the number of connections nor the parts of a message, and cannot close one
peer's connection. So the hub accepts connections itself, and relays their encrypted bytes.
"""

import contextlib
import itertools
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter

import zmq

from corral.actors.hub.proxy_connection import ProxyConnection
from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.sockets import Socket, send_routed

MAX_HELD_BYTES = 256 << 20  # of incomplete and undelivered messages, over all connections
MAX_HANDSHAKES = 1024  # further connections wait in the kernel's backlog
_SLOW_HANDSHAKE_S = 5.0  # a slower handshake is closed to admit a waiting connection
_BACKLOG = 4096
_ACCEPT_RETRY_S = 0.1


class Proxy:
    def __init__(
        self, context: ActorContext, router: Socket, log_rejection: Callable[[str], None]
    ) -> None:
        self._context, self._router, self._log_rejection = context, router, log_rejection
        self._listener: socket.socket | None = None
        # Replies can outlive this process, and must not reach a successor's connection.
        self._routes = itertools.count(time.time_ns())
        self._connections: dict[bytes, ProxyConnection] = {}  # by route
        # By account and route, the least recently used first.
        self._by_account: defaultdict[str, dict[bytes, ProxyConnection]] = defaultdict(dict)
        self._held_bytes: dict[bytes, int] = {}  # by route, the longest held first
        self._total_held_bytes = 0
        self._queued_bytes: dict[bytes, int] = {}  # by route
        self._account_queued_bytes: defaultdict[str, int] = defaultdict(int)
        router.setsockopt(zmq.RECONNECT_IVL, -1)

    def listen(self, endpoint: str) -> str:
        """Return `endpoint` with the port that was chosen. Raise OSError if it cannot be bound."""
        host, _, service = endpoint.removeprefix("tcp://").rpartition(":")
        host = {"*": "0.0.0.0", "localhost": "127.0.0.1"}.get(host, host.strip("[]"))
        family, _, _, _, address = socket.getaddrinfo(
            host, service.replace("*", "0"), type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
        )[0]
        is_ipv6 = family == socket.AF_INET6
        listener = socket.create_server(
            address, family=family, backlog=_BACKLOG, dualstack_ipv6=is_ipv6
        )
        listener.setblocking(False)
        self._listener = listener
        self._watch_listener()
        host, service = socket.getnameinfo(
            listener.getsockname(), socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
        )
        return f"tcp://[{host}]:{service}" if is_ipv6 else f"tcp://{host}:{service}"

    def close(self, linger_s: float = 0) -> None:
        """Stop listening and close every connection."""
        if self._listener:
            self._context.watch(self._listener.fileno(), None)
            self._listener.close()
            self._listener = None
        deadline = time.monotonic() + linger_s
        for connection in list(self._connections.values()):
            connection.flush(deadline)
            self.close_connection(connection)

    def get_address(self, route: bytes) -> str | None:
        connection = self._connections.get(route)
        return connection.address if connection else None

    def assign_account(self, route: bytes, account: str, max_connections: int) -> None:
        """Make `route` the most recently used connection of `account`."""
        if connection := self._connections.get(route):
            del self._by_account[connection.account][route]
            connections = self._by_account[account]
            connection.account, connections[route] = account, connection
            if len(connections) > max_connections:
                reason = f"it is the least recently used of its member's {max_connections}"
                self.close_connection(next(iter(connections.values())), reason)

    def release_frame(self, route: bytes, payload_size: int) -> None:
        if connection := self._connections.get(route):
            self._total_held_bytes -= self._held_bytes.pop(route, 0)
            connection.release_frame(payload_size)

    def send_frame(self, route: bytes, frame: bytes) -> bool:
        connection = self._connections.get(route)
        if not (connection and send_routed(self._router, route, frame)):
            return False
        connection.count_sent_frame(len(frame))
        self._set_queued_bytes(connection, connection.queued_bytes)
        return True

    def get_queued_bytes(self, account: str) -> int:
        return self._account_queued_bytes.get(account, 0)

    def close_most_queued(self, account: str) -> None:
        connection = max(self._by_account[account].values(), key=attrgetter("queued_bytes"))
        self.close_connection(connection, "its member does not read its replies")

    def close_connection(self, connection: ProxyConnection, reason: str | None = None) -> None:
        route = connection.route
        if self._connections.pop(route, None) is None:
            return
        if reason:
            self._log_rejection(f"closed a connection from {connection.address}: {reason}")
        del self._by_account[connection.account][route]
        self._total_held_bytes -= self._held_bytes.pop(route, 0)
        self._set_queued_bytes(connection, 0)
        with contextlib.suppress(zmq.ZMQError):  # ZeroMQ may have ended it first
            self._router.disconnect(connection.endpoint)
        connection.close()

    def handle_change(self, connection: ProxyConnection) -> None:
        route, held_bytes = connection.route, connection.window.held_bytes
        self._set_queued_bytes(connection, connection.queued_bytes)
        self._total_held_bytes += held_bytes - self._held_bytes.get(route, 0)
        if held_bytes:
            self._held_bytes[route] = held_bytes
        while self._total_held_bytes > MAX_HELD_BYTES:
            oldest = self._connections[next(iter(self._held_bytes))]
            self.close_connection(oldest, f"incomplete messages hold {MAX_HELD_BYTES >> 20} MiB")

    def _set_queued_bytes(self, connection: ProxyConnection, byte_count: int) -> None:
        previous_count = self._queued_bytes.pop(connection.route, 0)
        self._account_queued_bytes[connection.account] += byte_count - previous_count
        if byte_count:
            self._queued_bytes[connection.route] = byte_count

    def _watch_listener(self) -> None:
        if self._listener:
            self._context.watch(self._listener.fileno(), self._accept_connection)

    def _pause_listener(self, listener: socket.socket) -> None:
        self._context.watch(listener.fileno(), None)
        self._context.call_at(self._context.clock.now() + _ACCEPT_RETRY_S, self._watch_listener)

    def _accept_connection(self) -> None:
        assert self._listener
        handshakes = self._by_account[""]
        if len(handshakes) >= MAX_HANDSHAKES:
            oldest = next(iter(handshakes.values()))
            if oldest.accepted_at > self._context.clock.now() - _SLOW_HANDSHAKE_S:
                return self._pause_listener(self._listener)
            self.close_connection(oldest, "its handshake is too slow")
        route = b"%x" % next(self._routes)
        try:
            with contextlib.ExitStack() as cleanup:
                peer, address = self._listener.accept()
                cleanup.enter_context(peer)
                connection = ProxyConnection(self._context, self, route, peer, address[0])
                cleanup.pop_all()
        except BlockingIOError, ConnectionError:
            return
        except OSError as error:  # out of descriptors, most likely
            self._log_rejection(f"cannot accept a connection: {error.strerror}")
            return self._pause_listener(self._listener)
        self._connections[route] = handshakes[route] = connection
        # The hub sets the route, so a peer can neither take another's nor collide with it.
        self._router.setsockopt(zmq.CONNECT_ROUTING_ID, route)
        self._router.setsockopt(zmq.ZAP_DOMAIN, route)  # so a ZAP request names its connection
        self._router.connect(connection.endpoint)
