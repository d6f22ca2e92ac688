"""`Client`: the methods on a transport that blocks the calling thread."""

import math
import os
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, Self

import zmq

from corral.client.arguments import AgentName, PathLike
from corral.client.connection import DaemonConnection, create_daemon_handle
from corral.client.daemon import Daemon
from corral.client.methods import ClientMethods
from corral.client.transport import Dealer
from corral.protocol.api.replies import Reply
from corral.protocol.api.results import Event
from corral.protocol.storage.home import Home

_READABLE = int(zmq.POLLIN)


class _SocketPool:
    """Gives each call a socket of its own, because ZeroMQ sockets are not thread-safe."""

    interrupt_type = KeyboardInterrupt

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._idle: list[Dealer] = []

    def open_channel(self) -> _BlockingChannel:
        return _BlockingChannel(self)

    async def run_blocking[T](self, function: Callable[[], T]) -> T:
        return function()

    async def run_shielded[T](
        self, name: Hashable, function: Callable[[], Coroutine[Any, Any, T]]
    ) -> T:
        return await function()

    def acquire(self) -> Dealer:
        try:
            while (dealer := self._idle.pop()).pid != os.getpid():
                pass  # inherited through a fork
        except IndexError:
            return self._daemon.connect()
        return dealer

    def release(self, dealer: Dealer) -> None:
        self._idle.append(dealer)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


class _BlockingChannel:
    def __init__(self, pool: _SocketPool) -> None:
        self._pool = pool
        self._dealer = pool.acquire()

    def send(self, call_id: str, frame: bytes) -> None:
        self._dealer.socket.send(frame)

    async def receive(self, timeout_s: float) -> Reply | None:
        ready = zmq.zmq_poll([(self._dealer.socket, _READABLE)], math.ceil(timeout_s * 1000))
        return self._dealer.receive() if ready else None

    def release(self, error: BaseException | None) -> None:
        if error:
            self._dealer.close()
        else:
            self._pool.release(self._dealer)


def create_blocking_connection() -> DaemonConnection:
    """Connect to the daemon of `$CORRAL_HOME`. `run_to_completion` runs the coroutines."""
    daemon = Daemon(Home())
    return DaemonConnection(_SocketPool(daemon), daemon)


def run_to_completion[T](awaitable: Awaitable[T]) -> T:
    iterator = awaitable.__await__()
    try:
        next(iterator)
    except StopIteration as stop:
        result: T = stop.value
        return result
    iterator.close()
    raise TypeError("on_event must not suspend in a Client. Use AsyncClient.")


def _make_blocking[**P, T](
    method: Callable[Concatenate[ClientMethods, P], Awaitable[T]],
) -> Callable[Concatenate[Client, P], T]:
    @wraps(method)
    def call_method(client: Client, /, *args: P.args, **options: P.kwargs) -> T:
        return run_to_completion(method(client._methods, *args, **options))

    return call_method


class Client:
    """Drives the daemon of `home` (default: `$CORRAL_HOME`), and starts it when it is needed.

    A call returns its Operation whatever the result, and `Operation.check()` raises. A rejected
    request raises CorralError. Threads may share one client.

    With `hub`, an invitation, it drives that hub instead, and keeps only a credential in `home`.
    `host` is the joined host for calls that name none.
    """

    def __init__(
        self, home: PathLike | None = None, *, hub: str | None = None, host: str | None = None
    ) -> None:
        daemon = create_daemon_handle(Home(home), hub)
        self._pool = _SocketPool(daemon)
        self._methods = ClientMethods(daemon, self._pool, host)

    run = _make_blocking(ClientMethods.run)
    exec = _make_blocking(ClientMethods.exec)
    create = _make_blocking(ClientMethods.create)
    send = _make_blocking(ClientMethods.send)
    merge = _make_blocking(ClientMethods.merge)
    batch = _make_blocking(ClientMethods.batch)
    read_batch = _make_blocking(ClientMethods.read_batch)
    group = _make_blocking(ClientMethods.group)
    wait = _make_blocking(ClientMethods.wait)
    inspect = _make_blocking(ClientMethods.inspect)
    renew = _make_blocking(ClientMethods.renew)
    ops = _make_blocking(ClientMethods.ops)
    cancel = _make_blocking(ClientMethods.cancel)
    resolve = _make_blocking(ClientMethods.resolve)
    interrupt = _make_blocking(ClientMethods.interrupt)
    stop = _make_blocking(ClientMethods.stop)
    archive = _make_blocking(ClientMethods.archive)
    ls = _make_blocking(ClientMethods.ls)
    await_change = _make_blocking(ClientMethods.await_change)
    show = _make_blocking(ClientMethods.show)
    logs = _make_blocking(ClientMethods.logs)
    permit = _make_blocking(ClientMethods.permit)
    drive = _make_blocking(ClientMethods.drive)
    usage = _make_blocking(ClientMethods.usage)
    report = _make_blocking(ClientMethods.report)
    workspace_create = _make_blocking(ClientMethods.workspace_create)
    workspace_archive = _make_blocking(ClientMethods.workspace_archive)
    workspace_restore = _make_blocking(ClientMethods.workspace_restore)
    workspace_rm = _make_blocking(ClientMethods.workspace_rm)
    workspace_prune = _make_blocking(ClientMethods.workspace_prune)
    workspace_push = _make_blocking(ClientMethods.workspace_push)
    workspace_ls = _make_blocking(ClientMethods.workspace_ls)
    workspace_inspect = _make_blocking(ClientMethods.workspace_inspect)
    workspace_diff = _make_blocking(ClientMethods.workspace_diff)
    gc = _make_blocking(ClientMethods.gc)
    hub_listen = _make_blocking(ClientMethods.hub_listen)
    hub_invite = _make_blocking(ClientMethods.hub_invite)
    hub_ls = _make_blocking(ClientMethods.hub_ls)
    hub_revoke = _make_blocking(ClientMethods.hub_revoke)
    hub_join = _make_blocking(ClientMethods.hub_join)
    hub_close = _make_blocking(ClientMethods.hub_close)
    hub_status = _make_blocking(ClientMethods.hub_status)
    hub_leave = _make_blocking(ClientMethods.hub_leave)
    daemon_start = _make_blocking(ClientMethods.daemon_start)
    daemon_stop = _make_blocking(ClientMethods.daemon_stop)
    daemon_restart = _make_blocking(ClientMethods.daemon_restart)
    daemon_status = _make_blocking(ClientMethods.daemon_status)

    def events(
        self, agent: AgentName, after: int = 0, follow: bool = False, *, host: str | None = None
    ) -> Iterator[Event]:
        for batch in self.event_batches(agent, after, follow, host=host):
            yield from batch

    def event_batches(
        self, agent: AgentName, after: int = 0, follow: bool = False, *, host: str | None = None
    ) -> Iterator[list[Event]]:
        batches = self._methods.event_batches(agent, after, follow, host=host)
        with suppress(StopAsyncIteration):
            while True:
                yield run_to_completion(anext(batches))

    events.__doc__ = ClientMethods.events.__doc__
    event_batches.__doc__ = ClientMethods.event_batches.__doc__

    def close(self) -> None:
        """Close the connections. The daemon and its work continue."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
