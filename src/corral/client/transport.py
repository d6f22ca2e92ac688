"""The interface through which the client's coroutines wait, and the socket behind it."""

import os
from collections.abc import Callable, Coroutine, Hashable
from functools import cache
from typing import Any, Protocol

import zmq

from corral.protocol.api.codec import Decoder
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.replies import ErrorReply, Reply, decode_reply
from corral.protocol.sockets import Context, SocketDirectory


class CallChannel(Protocol):
    """One caller's use of a socket."""

    def send(self, call_id: str, frame: bytes) -> None: ...

    async def receive(self, timeout_s: float) -> Reply | None: ...

    def release(self, error: BaseException | None) -> None:
        """`error` is set if the caller abandons calls whose frames may still be unsent."""


class ClientTransport(Protocol):
    @property
    def interrupt_type(self) -> type[BaseException]:
        """The exception that interrupts a waiting caller."""

    def open_channel(self) -> CallChannel: ...

    async def run_blocking[T](self, function: Callable[[], T]) -> T: ...

    async def run_shielded[T](
        self, name: Hashable, function: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        """Run `function` even if the task is canceled. Callers with one `name` share a run."""


class Dealer:
    """A DEALER socket, for one thread at a time."""

    def __init__(
        self, socket: zmq.Socket[bytes], endpoint: str, directory: SocketDirectory | None = None
    ) -> None:
        self.pid = os.getpid()
        self.socket = socket
        self._directory = directory  # a local `endpoint` is valid only while this is open
        self._is_closed = False
        # The callers bound this queue, because each waits for its replies.
        socket.setsockopt(zmq.RCVHWM, 0)
        socket.connect(endpoint)

    def receive(self) -> Reply:
        frame = self.socket.recv()
        try:
            return decode_reply(frame)
        except CorralError as error:
            message = (
                f"This client cannot read the daemon's reply ({error}). "
                "Update corral, then run `corral daemon restart`."
            )
            return ErrorReply(
                Decoder(Reply).decode(frame).id, ErrorInfo(ErrorCode.VERSION_MISMATCH, message)
            )

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.socket.close()
            if self._directory:
                self._directory.close()

    __del__ = close


@cache
def get_process_context(pid: int) -> Context:
    """One for each process, because a context does not survive a fork."""
    return zmq.Context()
