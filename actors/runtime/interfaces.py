"""I/O actors, which own resources, and the event loop as they see it."""

from collections.abc import Callable
from typing import Any, Protocol

from corral.actors.runtime.clock import Clock
from corral.protocol.messages.base import Message
from corral.protocol.sockets import Context, Socket

Callback = Callable[[], None]
SendFunction = Callable[[str, Message], None]


class ActorContext(Protocol):
    """The event loop, as an I/O actor uses it. Callbacks run on its thread, and must not block."""

    clock: Clock
    zmq_context: Context

    def send(self, to: str, message: Message) -> None: ...

    def watch(self, fd: int, on_read: Callback | None, on_write: Callback | None = None) -> None:
        """Call back while `fd` is ready. Pass no callback to unregister it before closing it."""

    def watch_socket(self, socket: Socket, on_read: Callback | None) -> None:
        """Call back while `socket` is readable. Pass None to unregister it before closing it."""

    def call_at(self, due_at: float, callback: Callback) -> None:
        """Call back once. If `due_at` has passed, callbacks that are ready run first."""

    def run_in_worker[T](self, function: Callable[[], T], on_result: Callable[[T], None]) -> None:
        """Call `function`, which may block, on a new worker, then `on_result` on the event loop."""

    def raise_in_loop(self, error: BaseException) -> None:
        """Fail the event loop with `error`. This is the only method that any thread may call."""


class IOActor:
    """An actor that owns a resource, operates on it, and reports the results in messages."""

    def handle(self, message: Any) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Complete batched work. Called each time the dispatcher's queue becomes empty."""

    def drain(self) -> bool:
        """Wait for work on another thread, at start and stop. Return whether it sent messages."""
        return False

    def handle_peer_up(self) -> None:
        """Another process has started: resend the messages that its predecessor may have lost."""

    def close(self) -> None:
        """Release the resource. Also called when the event loop fails."""
