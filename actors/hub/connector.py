"""A host's connection to its hub: connects, sends heartbeats, and reconnects after a timeout."""

import functools
import logging
from collections import deque
from collections.abc import Callable

import tenacity
import zmq

from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError
from corral.protocol.api.version import PROTOCOL
from corral.protocol.hub import wire
from corral.protocol.hub.wire import (
    HEARTBEAT_INTERVAL_S,
    LINK_TIMEOUT_S,
    Dispatch,
    Heartbeat,
    HeartbeatAck,
    Token,
    UsageAck,
)
from corral.protocol.sockets import Socket, receive_available

MAX_RECONNECT_DELAY_S = 2.0
MAX_LINK_TIMEOUT_S = 80.0
_compute_reconnect_delay = tenacity.wait_random_exponential(
    multiplier=0.1, min=0.02, max=MAX_RECONNECT_DELAY_S
)
HubFrame = HeartbeatAck | Dispatch | UsageAck
_frame_decoder: codec.Decoder[HubFrame] = codec.Decoder(HubFrame)  # type: ignore[arg-type]
logger = logging.getLogger("corral")


class Connector:
    """Uses a new socket for each attempt, so that no stale frame is sent or received."""

    def __init__(
        self,
        context: ActorContext,
        token: Token,
        build_heartbeat: Callable[[], Heartbeat],
        on_message: Callable[[HubFrame], None],
    ) -> None:
        self._context, self._token = context, token
        self._build_heartbeat, self._on_message = build_heartbeat, on_message
        self._socket: Socket | None = None
        self._retry_state = _create_retry_state()
        self._timeout_s = LINK_TIMEOUT_S
        self._last_received_at = self._last_timeout_at = 0.0
        self._clock_offsets: deque[float] = deque(maxlen=8)
        self._is_closed = False
        self._connect()

    def is_connected(self) -> bool:
        return bool(self._clock_offsets)

    def to_local_time(self, hub_time: float) -> float:
        """Never too late, because the hub read its clock after each heartbeat had been sent."""
        return hub_time + max(self._clock_offsets)

    def send_frame(self, frame: bytes) -> None:
        if self._socket:
            try:
                self._socket.send(frame, zmq.NOBLOCK)
            except zmq.ZMQError:
                self._reconnect()

    def send_heartbeat(self) -> None:
        self.send_frame(codec.encode(self._build_heartbeat()))

    def close(self, linger_ms: int = 0) -> None:
        self._is_closed = True
        self._disconnect(linger_ms)

    def _connect(self) -> None:
        if self._is_closed:
            return
        self._socket = socket = wire.create_dealer(self._context.zmq_context, self._token)
        socket.setsockopt(zmq.RECONNECT_IVL, -1)
        socket.setsockopt(zmq.MAXMSGSIZE, wire.MAX_WIRE_BYTES)
        close_events = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED
        self._monitor = socket.get_monitor_socket(
            close_events, f"inproc://monitor-{id(self)}-{self._context.clock.now()}"
        )
        self._context.watch_socket(socket, functools.partial(self._receive_frames, socket))
        self._context.watch_socket(
            self._monitor, functools.partial(self._handle_disconnect, socket)
        )
        socket.connect(self._token.endpoint)
        self._last_received_at = self._context.clock.now()
        self._run_heartbeat_timer(socket)

    def _run_heartbeat_timer(self, socket: Socket) -> None:
        if socket is self._socket and not self._reconnect_if_timed_out():
            self.send_heartbeat()
            callback = functools.partial(self._run_heartbeat_timer, socket)
            self._context.call_at(self._context.clock.now() + HEARTBEAT_INTERVAL_S, callback)

    def _reconnect_if_timed_out(self) -> bool:
        now = self._context.clock.now()
        if now - self._last_received_at <= self._timeout_s:
            return False
        if self._clock_offsets:
            # After repeated timeouts, a large frame on a slow link may be delaying the heartbeats.
            is_repeated = now - self._last_timeout_at < 3 * self._timeout_s
            self._timeout_s = (
                min(2 * self._timeout_s, MAX_LINK_TIMEOUT_S) if is_repeated else LINK_TIMEOUT_S
            )
            self._last_timeout_at = now
        self._reconnect()
        return True

    def _handle_disconnect(self, socket: Socket) -> None:
        if socket is self._socket:
            self._reconnect()

    def _reconnect(self) -> None:
        if self._clock_offsets:
            logger.warning("hub: lost contact with the hub at %s", self._token.endpoint)
        self._disconnect()
        delay_s = _compute_reconnect_delay(self._retry_state)
        self._context.call_at(self._context.clock.now() + delay_s, self._connect)
        self._retry_state.prepare_for_next_attempt()

    def _disconnect(self, linger_ms: int = 0) -> None:
        if self._socket:
            self._socket.disable_monitor()
            for socket, linger in ((self._socket, linger_ms), (self._monitor, 0)):
                self._context.watch_socket(socket, None)
                socket.close(linger)
        self._socket = None
        self._clock_offsets.clear()

    def _receive_frames(self, socket: Socket) -> None:
        # After a system suspend, the queued frames may be work that the hub has since canceled.
        if socket is not self._socket or self._reconnect_if_timed_out():
            return
        now = self._last_received_at = self._context.clock.now()
        if now - self._last_timeout_at > 3 * self._timeout_s:
            self._timeout_s = LINK_TIMEOUT_S
        for frame in list(receive_available(socket)):
            try:
                message = _frame_decoder.decode(frame)
            except CorralError as error:
                logger.warning(
                    "hub: cannot decode a frame from the hub: %.300r", frame[:300] or error
                )
                continue
            if isinstance(message, HeartbeatAck) and message.protocol == PROTOCOL:
                self._clock_offsets.append(message.sent_at - message.hub_time)
                self._retry_state = _create_retry_state()
            if socket is self._socket and self._clock_offsets:
                self._on_message(message)


def _create_retry_state() -> tenacity.RetryCallState:
    """The event loop must not sleep, so tenacity only computes the delay."""
    return tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
