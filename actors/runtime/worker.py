"""Threads for blocking calls, which must never run on an event loop."""

import contextlib
from collections.abc import Callable
from types import TracebackType
from typing import Any

import msgspec
import pykka
import zmq

from corral.actors.runtime.interfaces import ActorContext, IOActor, SendFunction
from corral.protocol.messages.base import Message
from corral.protocol.sockets import open_socket


class Worker(pykka.ThreadingActor):
    """Calls each function that it receives, in order.

    With `ask`, an exception goes to the future. With `tell`, it stops the worker and goes to
    `on_error`.
    """

    use_daemon_thread = True

    def __init__(self, on_error: Callable[[BaseException], None] | None = None) -> None:
        super().__init__()
        self._on_error = on_error

    def on_receive(self, message: Callable[[], object]) -> object:
        return message()

    def on_failure(
        self,
        exception_type: type[BaseException] | None,
        exception_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._on_error and exception_value:
            self._on_error(exception_value)


def start_in_worker[T](function: Callable[[], T]) -> pykka.Future[T]:
    """Call `function` on a new worker, which then stops."""
    worker = Worker.start()
    future: pykka.Future[T] = worker.ask(function, block=False)
    worker.stop(block=False)
    return future


class ThreadedActor(IOActor):
    """Hosts an I/O actor whose `handle` blocks on a worker of its own.

    Messages in both directions are encoded and cross an `inproc://` socket pair. The actor and the
    event loop fail together, so no message between them is ever lost or repeated.
    """

    def __init__(
        self,
        context: ActorContext,
        create_actor: Callable[[SendFunction], IOActor],
        message_type: Any,
    ) -> None:
        """`message_type` is the union of all that the actor receives and sends."""
        self._context = context
        # Not `codec`, whose size limit is for one request: a frame here may hold many.
        self._encode = msgspec.json.Encoder().encode
        self._decode_request = msgspec.json.Decoder(message_type).decode
        self._decode_reply = msgspec.json.Decoder(tuple[str, message_type]).decode
        self._actor = create_actor(self._send_from_worker)
        self._socket = open_socket(context.zmq_context, zmq.PAIR)
        self._worker_socket = open_socket(context.zmq_context, zmq.PAIR)
        self._socket.bind(endpoint := f"inproc://worker-{id(self)}-{context.clock.now()}")
        self._worker_socket.connect(endpoint)
        self._worker = Worker.start(context.raise_in_loop)
        context.watch_socket(self._socket, self._receive_reply)

    def handle(self, message: Message) -> None:
        self._socket.send(self._encode(message))
        self._worker.tell(self._handle_on_worker)

    def drain(self) -> bool:
        self._worker.ask(lambda: None)  # returns after all earlier messages have been handled
        if has_reply := bool(self._socket.poll(0)):
            self._receive_reply()
        return has_reply

    def close(self) -> None:
        with contextlib.closing(self._socket), contextlib.closing(self._worker_socket):
            self._worker.stop()
            self._actor.close()

    def _handle_on_worker(self) -> None:
        self._actor.handle(self._decode_request(self._worker_socket.recv()))

    def _send_from_worker(self, to: str, message: Message) -> None:
        self._worker_socket.send(self._encode((to, message)))

    def _receive_reply(self) -> None:
        self._context.send(*self._decode_reply(self._socket.recv()))
