"""The hub's ZeroMQ socket: authentication, rate limits, and logging of rejected calls."""

import logging
from collections import Counter
from collections.abc import Callable

import zmq
from msgspec import Struct
from zmq.utils import z85

from corral.actors.hub.proxy import Proxy
from corral.actors.hub.registry import MemberEntry, Registry
from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.replies import ErrorReply
from corral.protocol.hub.wire import MAX_WIRE_BYTES
from corral.protocol.sockets import open_socket, receive_available

CALLS_PER_S, CALL_BURST = 1000, 2000
LOG_LINES_PER_S, LOG_LINE_BURST = 1, 20
MAX_UNREAD_FRAMES = 20_000  # queued for one peer
MAX_UNREAD_BYTES = 128 << 20  # queued for one member; above it, large replies are rejected
MAX_QUEUED_BYTES = 256 << 20  # above it, one of a client's connections is closed
LARGE_FRAME_BYTES = 4096
MAX_CLIENT_CONNECTIONS = 1024  # the blocking client has one for each call in flight
MAX_OTHER_CONNECTIONS = 4  # of a host, or under an invitation
MAX_REVOKED_HANDSHAKES = 10  # for a revoked member that never acknowledges its revocation
_LINGER_S = 0.2
_POLLIN = int(zmq.POLLIN)
_MAX_ERROR_CHARS = 1000
_READ_AHEAD_FRAMES = (
    4  # frames, each of up to MAX_WIRE_BYTES, that ZeroMQ takes from one connection
)
_ZAP_ENDPOINT = "inproc://zeromq.zap.01"
logger = logging.getLogger("corral")


class PeerIdentity(Struct, frozen=True):
    entry: MemberEntry
    route: bytes
    is_enrolled: bool  # False if it authenticated with the invitation's key

    @property
    def account(self) -> str:
        """The key under which its rate and memory limits are counted."""
        return self.entry.scope if self.is_enrolled else self.entry.invitation

    @property
    def is_client(self) -> bool:
        return self.is_enrolled and self.entry.role != "host"


class RateLimiter:
    """A token bucket for each name."""

    def __init__(self, rate_per_s: float, burst: float) -> None:
        self._rate_per_s, self._burst = rate_per_s, burst
        self._full_at: dict[str, float] = {}

    def try_acquire(self, name: str, now: float, cost: float = 1) -> bool:
        full_at = max(self._full_at.get(name, now), now)
        if full_at - now >= self._burst / self._rate_per_s:
            return False
        self._full_at[name] = full_at + cost / self._rate_per_s
        return True


class HubSocket:
    def __init__(
        self,
        context: ActorContext,
        registry: Registry,
        on_frame: Callable[[PeerIdentity, bytes], None],
    ) -> None:
        self._context, self._registry, self._on_frame = context, registry, on_frame
        self._call_limiter = RateLimiter(CALLS_PER_S, CALL_BURST)
        self._log_limiter = RateLimiter(LOG_LINES_PER_S, LOG_LINE_BURST)
        self._revoked_handshakes: Counter[str] = Counter()  # by scope
        self.endpoint: str | None = None
        self._zap = open_socket(context.zmq_context, zmq.REP)
        self._zap.bind(_ZAP_ENDPOINT)
        self._socket = socket = open_socket(context.zmq_context, zmq.ROUTER)
        socket.setsockopt(zmq.CURVE_SERVER, 1)
        socket.setsockopt(zmq.CURVE_SECRETKEY, registry.secret_key.encode())
        socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)  # with no ZAP handler, reject every peer
        socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        socket.setsockopt(zmq.MAXMSGSIZE, MAX_WIRE_BYTES)
        socket.setsockopt(zmq.RCVHWM, _READ_AHEAD_FRAMES)
        socket.setsockopt(zmq.SNDHWM, MAX_UNREAD_FRAMES)
        socket.setsockopt(zmq.HANDSHAKE_IVL, 10_000)
        self._proxy = Proxy(context, socket, self._log_connection)
        context.watch_socket(self._zap, self._authenticate_peer)
        context.watch_socket(socket, self._receive_frames)

    def listen(self, endpoint: str) -> str:
        """Replace any current listener. Return `endpoint` with the port that was bound."""
        self.stop_listening()
        try:
            self.endpoint = self._proxy.listen(endpoint)
        except OSError as error:
            message = (
                f"Cannot listen on {endpoint}: {error.strerror}. "
                "Give a free port, on 0.0.0.0 or an address of this machine."
            )
            raise CorralError(ErrorCode.INVALID_REQUEST, message) from None
        return self.endpoint

    def stop_listening(self) -> None:
        """Also close the established connections."""
        self._proxy.close()
        self.endpoint = None

    def check_rate_limit(self, peer: PeerIdentity, cost: float = 1) -> None:
        if not self._call_limiter.try_acquire(peer.account, self._context.clock.now(), cost):
            message = f"The hub accepts {CALLS_PER_S} calls a second from each member. Retry later."
            raise CorralError(ErrorCode.HUB_BUSY, message)

    def send_frame(self, route: bytes, frame: bytes) -> bool:
        return self._proxy.send_frame(route, frame)

    def has_backlog(self, peer: PeerIdentity) -> bool:
        return self._proxy.get_queued_bytes(peer.account) > MAX_UNREAD_BYTES

    def send_reply(self, peer: PeerIdentity, call_id: str, frame: bytes) -> None:
        """If the reply is lost, the client's next ping detects that, and it resends the call."""
        if len(frame) >= LARGE_FRAME_BYTES and self.has_backlog(peer):
            error = ErrorInfo(
                ErrorCode.HUB_BUSY, "Too many replies are unread. Read them, then retry."
            )
            return self.reject_call(peer, call_id, error)
        self._enqueue_reply(peer, frame)

    def reject_call(self, peer: PeerIdentity, call_id: str, error: ErrorInfo) -> None:
        self.log_rejection(peer.entry, error)
        error = ErrorInfo(error.code, error.message[:_MAX_ERROR_CHARS])  # it may quote input
        self._enqueue_reply(peer, codec.encode(ErrorReply(call_id, error)))

    def log_rejection(self, entry: MemberEntry, error: ErrorInfo) -> None:
        if self._log_limiter.try_acquire(f"{entry.scope}{error.code}", self._context.clock.now()):
            logger.warning("hub: refused %s %r: %.300r", entry.role, entry.name, error.message)

    def close(self) -> None:
        self._proxy.close(_LINGER_S)
        self._socket.close()
        self._zap.close()

    def _enqueue_reply(self, peer: PeerIdentity, frame: bytes) -> None:
        # A host's queue may be longer, since it holds the prompts of all the hub's callers.
        account = peer.account
        while peer.is_client and self._proxy.get_queued_bytes(account) > MAX_QUEUED_BYTES:
            self._proxy.close_most_queued(account)
        self.send_frame(peer.route, frame)

    def _log_connection(self, text: str) -> None:
        if self._log_limiter.try_acquire("", self._context.clock.now()):
            logger.warning("hub: %s", text)

    def _authenticate_peer(self) -> None:
        """Reply to a ZAP request (ZeroMQ's RFC 27)."""
        version, sequence, route, _, _, mechanism, *keys = self._zap.recv_multipart()
        key = z85.encode(keys[0]) if mechanism == b"CURVE" else b""
        entry = self._registry.by_key.get(key.decode())
        if entry is None or entry.notified or entry.clear:
            kind = "a revoked" if entry else "an unknown"
            self._log_connection(f"refused {kind} key from {self._proxy.get_address(route)}")
            self._zap.send_multipart([version, sequence, b"400", b"Unknown key", b"", b""])
            return
        self._zap.send_multipart([version, sequence, b"200", b"OK", key, b""])
        self._identify_peer(entry, key.decode(), route)
        if entry.revoked_at is not None:
            self._revoked_handshakes[entry.scope] += 1
            if self._revoked_handshakes[entry.scope] >= MAX_REVOKED_HANDSHAKES:
                self._registry.mark_notified(entry)

    def _identify_peer(self, entry: MemberEntry, key: str, route: bytes) -> PeerIdentity:
        peer = PeerIdentity(entry, route, key == entry.public_key)
        max_connections = MAX_CLIENT_CONNECTIONS if peer.is_client else MAX_OTHER_CONNECTIONS
        self._proxy.assign_account(route, peer.account, max_connections)
        return peer

    def _receive_frames(self) -> None:
        # Closing a connection since the poll drops its messages.
        if not self._socket.get(zmq.EVENTS) & _POLLIN:  # type: ignore[operator]
            return
        for route in receive_available(self._socket):
            frame = self._socket.recv(copy=False)
            part_sizes = [len(frame)]
            while self._socket.getsockopt(zmq.RCVMORE):
                part_sizes.append(len(self._socket.recv(copy=False)))
            for size in part_sizes:
                self._proxy.release_frame(route, size)
            key = str(frame.get("User-Id"))
            entry = self._registry.by_key.get(key)
            if entry is None:  # an invitation that another has replaced
                continue
            peer = self._identify_peer(entry, key, route)
            try:
                if len(part_sizes) > 1:
                    raise CorralError(
                        ErrorCode.INVALID_REQUEST, "Send each call as a single frame."
                    )
                self._on_frame(peer, frame.bytes)
            except CorralError as error:
                self.reject_call(peer, codec.read_envelope(frame.bytes).id[:512], error.problem)
