"""`AsyncClient`: the methods on one socket that the running event loop watches."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Self

import zmq

from corral.client.arguments import PathLike
from corral.client.connection import create_daemon_handle
from corral.client.daemon import Daemon
from corral.client.methods import ClientMethods
from corral.client.transport import Dealer
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.replies import Reply
from corral.protocol.storage.home import Home

_READABLE = int(zmq.POLLIN)
_REPLIES_PER_STEP = 256
_CONNECTION_ERROR_CODES = (ErrorCode.DAEMON_UNAVAILABLE, ErrorCode.HUB_UNREACHABLE)


class _ReplyRouter:
    """Routes each reply to the channel that sent its call."""

    interrupt_type = asyncio.CancelledError

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._dealer: _AsyncDealer | None = None
        self._shielded_tasks: dict[Hashable, asyncio.Task[Any]] = {}
        self.channels: dict[str, _AsyncChannel] = {}

    def open_channel(self) -> _AsyncChannel:
        return _AsyncChannel(self)

    async def run_blocking[T](self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    async def run_shielded[T](
        self, name: Hashable, function: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        def remove_task(task: asyncio.Task[T]) -> None:
            if self._shielded_tasks.get(name) is task:
                del self._shielded_tasks[name]
            if not task.cancelled():
                task.exception()  # asyncio logs an exception that no waiter has retrieved

        task: asyncio.Task[T] | None = self._shielded_tasks.get(name)
        if task is None or task.done() or task.cancelling():
            task = self._shielded_tasks[name] = asyncio.create_task(function())
            task.add_done_callback(remove_task)
        return await asyncio.shield(task)

    def send(self, frame: bytes) -> None:
        if self._dealer is None or self._dealer.loop is not asyncio.get_running_loop():
            self.disconnect()
            self._dealer = _AsyncDealer(self._daemon.connect(), self.channels)
        self._dealer.send(frame)

    def disconnect(self) -> None:
        """Drop unsent frames. Calls that still wait are sent again on the next socket."""
        if self._dealer:
            self._dealer.close()
            self._dealer = None

    async def close(self) -> None:
        try:
            if self._shielded_tasks:
                await asyncio.wait(self._shielded_tasks.values())
        finally:
            self.disconnect()


class _AsyncDealer:
    def __init__(self, dealer: Dealer, channels: dict[str, _AsyncChannel]) -> None:
        self.loop = asyncio.get_running_loop()
        self._dealer = dealer
        self._channels = channels
        self._next_read: asyncio.Handle | None = None
        self.loop.add_reader(dealer.socket.fileno(), self._read_replies)

    def send(self, frame: bytes) -> None:
        self._dealer.socket.send(frame)
        self._schedule_read()  # the descriptor is edge-triggered, and `send` may consume an edge

    def close(self) -> None:
        if self._next_read:
            self._next_read.cancel()
        if not self.loop.is_closed():
            self.loop.remove_reader(self._dealer.socket.fileno())
        self._dealer.close()

    def _schedule_read(self) -> None:
        self._next_read = self._next_read or self.loop.call_soon(self._read_replies)

    def _read_replies(self) -> None:
        if self._next_read:
            self._next_read.cancel()
            self._next_read = None
        for _ in range(_REPLIES_PER_STEP):
            if not zmq.zmq_poll([(self._dealer.socket, _READABLE)], 0):
                return
            reply = self._dealer.receive()
            if channel := self._channels.get(reply.id):
                channel.deliver_reply(reply)
        self._schedule_read()


class _AsyncChannel:
    def __init__(self, router: _ReplyRouter) -> None:
        self._router = router
        self._call_ids: set[str] = set()
        self._replies: deque[Reply] = deque()
        self._wakeup: asyncio.Future[None] | None = None

    def send(self, call_id: str, frame: bytes) -> None:
        self._call_ids.add(call_id)
        self._router.channels[call_id] = self
        self._router.send(frame)

    def deliver_reply(self, reply: Reply) -> None:
        self._replies.append(reply)
        self._wake_receiver()

    async def receive(self, timeout_s: float) -> Reply | None:
        if not self._replies:
            loop = asyncio.get_running_loop()
            self._wakeup = loop.create_future()
            timer = loop.call_later(timeout_s, self._wake_receiver)
            try:
                await self._wakeup
            finally:
                timer.cancel()
        return self._replies.popleft() if self._replies else None

    def release(self, error: BaseException | None) -> None:
        for call_id in self._call_ids:
            del self._router.channels[call_id]
        if isinstance(error, CorralError) and error.code in _CONNECTION_ERROR_CODES:
            self._router.disconnect()

    def _wake_receiver(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)


class AsyncClient(ClientMethods):
    """`Client` for asyncio. Any number of tasks of one event loop may share it.

    Cancelling a task in `run`, `create` or `send` cancels its key and waits until its processes
    have exited. Cancelling it again forces.
    """

    def __init__(
        self, home: PathLike | None = None, *, hub: str | None = None, host: str | None = None
    ) -> None:
        daemon = create_daemon_handle(Home(home), hub)
        self._router = _ReplyRouter(daemon)
        super().__init__(daemon, self._router, host)

    async def close(self) -> None:
        """Finish the cancels in progress and close the connection. Other work continues."""
        await self._router.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
