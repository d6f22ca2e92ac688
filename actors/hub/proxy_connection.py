"""One TCP connection, relayed to the hub's ZeroMQ socket through a Unix socket.

To bound its memory, the relay reads the framing of ZMTP 3 (ZeroMQ's RFC 37), which CURVE leaves
unencrypted.
"""

import contextlib
import functools
import os
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.hub.wire import MAX_WIRE_BYTES

STALL_TIMEOUT_S = 10.0
_DRAIN_TIMEOUT_S = 1.0  # for the last messages of a peer that has closed its end
_CHUNK_BYTES = 64 << 10
_QUEUED_FRAME_OVERHEAD_BYTES = 256
MAX_WINDOW_FRAMES = 16
FRAME_OVERHEAD_BYTES = 20 << 10  # a short frame can pin a whole receive buffer of ZeroMQ
CURVE_OVERHEAD_BYTES = 33  # command name, nonce, MAC and flags of a MESSAGE (RFC 26)
_GREETING_BYTES = 64
_HANDSHAKE_FRAMES, _MAX_HANDSHAKE_FRAME_BYTES = 2, 4096  # HELLO and INITIATE
_LONG_SIZE_FLAG = 2


class OversizedFrameError(Exception):
    pass


class FrameWindow:
    """Counts one connection's frames that ZeroMQ has received but not yet delivered."""

    def __init__(self) -> None:
        self._header = bytearray()
        self._remaining_bytes = _GREETING_BYTES  # of the greeting, or of the latest frame's body
        self._handshake_frames_left = _HANDSHAKE_FRAMES
        self._frame_sizes: deque[int] = deque()

    @property
    def held_bytes(self) -> int:
        """An upper estimate of the memory that the undelivered frames take."""
        sizes = self._frame_sizes
        if not sizes:
            return 0
        return sum(sizes) - self._remaining_bytes + len(sizes) * FRAME_OVERHEAD_BYTES

    def admit_bytes(self, data: bytes, index: int) -> int:
        """Scan `data` from `index`. Return the index at which the window is full, or its length."""
        while index < len(data):
            if self._remaining_bytes:
                byte_count = min(self._remaining_bytes, len(data) - index)
                self._remaining_bytes -= byte_count
                index += byte_count
            elif not self._header and self._is_full():
                break
            else:
                self._header.append(data[index])
                index += 1
                if len(self._header) == (9 if self._header[0] & _LONG_SIZE_FLAG else 2):
                    self._begin_frame(int.from_bytes(self._header[1:]))
        return index

    def release_frame(self, payload_size: int) -> None:
        """ZeroMQ has delivered a frame, and so has consumed any commands that came before it."""
        size = payload_size + CURVE_OVERHEAD_BYTES
        if size in self._frame_sizes:
            while self._frame_sizes.popleft() != size:
                pass

    def _is_full(self) -> bool:
        return len(self._frame_sizes) >= MAX_WINDOW_FRAMES or self.held_bytes > MAX_WIRE_BYTES

    def _begin_frame(self, size: int) -> None:
        if size > (_MAX_HANDSHAKE_FRAME_BYTES if self._handshake_frames_left else MAX_WIRE_BYTES):
            raise OversizedFrameError(f"a frame of {size} bytes is over the limit")
        self._header.clear()
        self._remaining_bytes = size
        if self._handshake_frames_left:
            self._handshake_frames_left -= 1
        else:
            self._frame_sizes.append(size)


class ConnectionOwner(Protocol):
    def handle_change(self, connection: ProxyConnection) -> None: ...

    def close_connection(self, connection: ProxyConnection, reason: str | None = None) -> None: ...


class ProxyConnection:
    """The ZeroMQ socket must connect to `endpoint`. Neither direction buffers more than a chunk."""

    def __init__(
        self,
        context: ActorContext,
        owner: ConnectionOwner,
        route: bytes,
        peer: socket.socket,
        address: str,
    ) -> None:
        self._context, self._owner, self._peer = context, owner, peer
        self.route, self.address = route, address
        self.account = ""  # empty until its handshake identifies the member
        self.accepted_at = context.clock.now()
        self.window = FrameWindow()
        self._upstream = socket.socket(socket.AF_UNIX)  # listens until ZeroMQ has connected
        self._is_relaying = self._is_closed = self._has_peer_closed = False
        self._inbound = self._outbound = b""
        self._admitted_count = 0  # leading bytes of `_inbound` that the window has admitted
        self._unsent_bytes = self._unsent_frames = 0
        self._stalled_at: float | None = None
        self._has_stall_timer = False
        self._watched: tuple[bool, ...] = ()
        peer.setblocking(False)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # detects a dead peer
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        name = f"corral-{os.urandom(16).hex()}"
        self.endpoint = f"ipc://@{name}"
        self._upstream.bind(f"\0{name}")
        self._upstream.listen()
        context.watch(
            self._upstream.fileno(), functools.partial(self._run_action, self._accept_upstream)
        )

    @property
    def queued_bytes(self) -> int:
        """An estimate of the memory of the frames that ZeroMQ holds for the peer."""
        return self._unsent_bytes + self._unsent_frames * _QUEUED_FRAME_OVERHEAD_BYTES

    def count_sent_frame(self, payload_size: int) -> None:
        size = payload_size + CURVE_OVERHEAD_BYTES
        self._unsent_bytes += size + (9 if size > 255 else 2)
        self._unsent_frames += 1

    def release_frame(self, payload_size: int) -> None:
        self.window.release_frame(payload_size)
        self._stalled_at = None
        self._run_action(self._write_upstream)

    def flush(self, deadline: float) -> None:
        """Block until the queued frames have been relayed, or until the monotonic `deadline`."""
        while self._is_relaying and not self._is_closed and (self._unsent_bytes or self._outbound):
            poller = select.poll()
            if self._outbound:
                poller.register(self._peer, select.POLLOUT)
            else:
                poller.register(self._upstream, select.POLLIN)
            timeout_s = deadline - time.monotonic()
            if timeout_s <= 0 or not poller.poll(timeout_s * 1000):
                return
            self._run_action(self._write_peer if self._outbound else self._read_upstream)

    def close(self) -> None:
        self._is_closed = True
        self._inbound = self._outbound = b""
        for stream in (self._peer, self._upstream):
            self._context.watch(stream.fileno(), None)
            stream.close()

    def _run_action(self, action: Callable[[], None]) -> None:
        if self._is_closed:
            return
        try:
            with contextlib.suppress(BlockingIOError):
                action()
        except OversizedFrameError as error:
            self._owner.close_connection(self, str(error))
        except OSError, EOFError:
            self._owner.close_connection(self)
        else:
            self._update_watches()
            self._owner.handle_change(self)

    def _accept_upstream(self) -> None:
        listener = self._upstream
        listener.setblocking(False)
        upstream, _ = listener.accept()
        pid, _, _ = struct.unpack(
            "3i", upstream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        if pid != os.getpid():  # an abstract address has no permissions
            return upstream.close()
        self._context.watch(listener.fileno(), None)
        listener.close()
        upstream.setblocking(False)
        self._upstream, self._is_relaying = upstream, True

    def _read_peer(self) -> None:
        with contextlib.suppress(ConnectionError, TimeoutError):
            self._inbound = self._peer.recv(_CHUNK_BYTES)
        if self._inbound:
            return self._write_upstream()
        # Closing `_upstream` makes ZeroMQ drop the messages that it has not yet delivered.
        if not self.window.held_bytes:
            raise EOFError
        self._has_peer_closed = True
        close = functools.partial(self._owner.close_connection, self)
        self._context.call_at(self._context.clock.now() + _DRAIN_TIMEOUT_S, close)

    def _write_upstream(self) -> None:
        self._admitted_count = self.window.admit_bytes(self._inbound, self._admitted_count)
        if self._admitted_count:
            sent_count = self._upstream.send(self._inbound[: self._admitted_count])
            self._inbound = self._inbound[sent_count:]
            self._admitted_count -= sent_count
        if self._inbound and not self._admitted_count and self._stalled_at is None:
            self._stalled_at = self._context.clock.now()
            self._check_stall()

    def _check_stall(self, is_timer: bool = False) -> None:
        """A full window that never drains holds a message of too many parts, or only commands."""
        self._has_stall_timer &= not is_timer
        if self._is_closed or self._stalled_at is None or self._has_stall_timer:
            return
        deadline = self._stalled_at + STALL_TIMEOUT_S
        if is_timer and deadline <= self._context.clock.now():
            return self._owner.close_connection(self, "its frames do not form a single message")
        self._has_stall_timer = True
        self._context.call_at(deadline, functools.partial(self._check_stall, is_timer=True))

    def _read_upstream(self) -> None:
        self._outbound = self._upstream.recv(_CHUNK_BYTES)
        if not self._outbound:
            raise EOFError
        self._unsent_bytes = max(self._unsent_bytes - len(self._outbound), 0)
        self._unsent_frames = self._unsent_frames if self._unsent_bytes else 0
        self._write_peer()

    def _write_peer(self) -> None:
        try:
            self._outbound = self._outbound[self._peer.send(self._outbound) :]
        except ConnectionError:
            self._outbound = b""  # `_read_peer` reaches EOF after the peer's last messages

    def _update_watches(self) -> None:
        watched = (
            not (self._inbound or self._has_peer_closed),
            bool(self._outbound),
            not self._outbound,
            bool(self._admitted_count),
        )
        if self._is_relaying and watched != self._watched:
            self._watched = watched
            actions = (self._read_peer, self._write_peer, self._read_upstream, self._write_upstream)
            callbacks = [
                functools.partial(self._run_action, action) if is_watched else None
                for action, is_watched in zip(actions, watched, strict=True)
            ]
            self._context.watch(self._peer.fileno(), callbacks[0], callbacks[1])
            self._context.watch(self._upstream.fileno(), callbacks[2], callbacks[3])
