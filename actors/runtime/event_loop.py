"""The pykka actor that runs one process's dispatcher, and polls for its I/O actors."""

import contextlib
import functools
import logging
import socket
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Literal, NoReturn

import pykka
from msgspec import Struct, field

from corral.actors.runtime.dispatcher import Dispatcher
from corral.actors.runtime.interfaces import ActorContext, Callback, IOActor
from corral.actors.runtime.poller import Poller
from corral.actors.runtime.recorder import Recorder
from corral.actors.runtime.state_machine import StateMachine
from corral.actors.runtime.timers import Timers
from corral.actors.runtime.transport import Network, Transport
from corral.actors.runtime.wakeup import WakeupSocket
from corral.actors.runtime.worker import Worker
from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError
from corral.protocol.sockets import Context

# Whatever killed the supervisor may be about to kill its children, so do not replace it at once.
ORPHAN_DELAY_S = 0.5

ExitReason = Literal["stopped", "failed", "orphaned"]
logger = logging.getLogger("corral")


class ProcessSpec(Struct, frozen=True):
    """The actors of one process. I/O actors are created in order, and closed in reverse."""

    name: str
    machines: Mapping[str, Callable[[str], StateMachine]]
    io_actors: Mapping[str, Callable[[ActorContext], IOActor]] = field(name="devices")
    create_recorder: Callable[[], Recorder] | None = None
    # If this returns False when the daemon starts, the process starts with its first message.
    is_required: Callable[[], bool] | None = field(default=None, name="is_wanted")


class EventLoop(pykka.ThreadingActor):
    """Its pykka messages are callbacks: its own polling loop, and the results of workers.

    This thread reads the sockets itself, because a reader thread would add a context switch to
    every message. Any exception ends the loop, and its successor recovers from stored state, so a
    bug takes the same recovery path as SIGKILL.
    """

    use_daemon_thread = True

    def __init__(
        self,
        spec: ProcessSpec,
        network: Network,
        zmq_context: Context,
        control_socket: socket.socket,
        on_exit: Callable[[ExitReason], None],
    ) -> None:
        super().__init__()
        self.clock = network.clock
        self.zmq_context = zmq_context
        self._spec = spec
        self._network = network
        self._control_socket = control_socket
        self._on_exit = on_exit
        self._exit_reason: ExitReason = "stopped"
        self._start_error: Exception | None = None
        self._timers: Timers[Callback] = Timers()
        self._resources = contextlib.ExitStack()
        self._poller = self._resources.enter_context(contextlib.closing(Poller()))
        self._wakeup = self._resources.enter_context(contextlib.closing(WakeupSocket()))
        self.watch = self._poller.watch
        self.watch_socket = self._poller.watch_socket

    def call_at(self, due_at: float, callback: Callback) -> None:
        self._timers.set(functools.partial(callback), due_at)  # wrapped, so each is a distinct key

    def run_in_worker[T](self, function: Callable[[], T], on_result: Callable[[T], None]) -> None:
        def call_function() -> None:
            self._call_in_loop(functools.partial(on_result, function()))

        worker = Worker.start(self.raise_in_loop)
        worker.tell(call_function)
        worker.stop(block=False)

    def raise_in_loop(self, error: BaseException) -> None:
        def raise_error() -> NoReturn:
            raise error

        self._call_in_loop(raise_error)

    def on_start(self) -> None:
        try:
            self._set_up()
        except Exception as error:  # noqa: BLE001 - pykka would not call on_failure
            self._start_error = error
            self.stop()

    def on_receive(self, message: Callback) -> None:
        message()

    def on_stop(self) -> None:
        self._exit(self._start_error)

    def on_failure(
        self,
        exception_type: type[BaseException] | None,
        exception_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._exit(exception_value)

    def _call_in_loop(self, callback: Callback) -> None:
        def run_callback() -> None:
            callback()
            self._run_dispatcher()

        with contextlib.suppress(pykka.ActorDeadError):
            self.actor_ref.tell(run_callback)
        self._wakeup.wake()

    def _set_up(self) -> None:
        spec = self._spec
        transport = Transport(self._network, self.zmq_context, spec.name)
        self._resources.callback(transport.close)
        self._recorder = recorder = spec.create_recorder() if spec.create_recorder else None
        if recorder:
            self._resources.callback(recorder.close)
            recorder.flush({})
        on_step = recorder.record_step if recorder else None
        self._dispatcher = Dispatcher(
            self.clock.now, spec.machines, transport.send, on_step, transport.flush
        )
        self.send = self._dispatcher.send
        for address, create_actor in spec.io_actors.items():
            self._dispatcher.io_actors[address] = io_actor = create_actor(self)
            self._resources.callback(io_actor.close)
        transport.open()
        self.watch_socket(transport.pull_socket, lambda: transport.receive(self._dispatcher))
        self.watch(self._wakeup.fileno(), self._wakeup.clear)
        self.watch(self._control_socket.fileno(), self._read_control_socket)
        self._drain_actors()  # before the first poll, so recovery precedes every new request
        self._report_start(b"")
        self.actor_ref.tell(self._poll_until_message)

    def _poll_until_message(self) -> None:
        self._run_iteration()  # at least one, so that workers' results cannot starve the sockets
        while self.actor_inbox.empty():
            self._run_iteration()
        self.actor_ref.tell(self._poll_until_message)

    def _run_iteration(self) -> None:
        due_at = min(self._dispatcher.timers.earliest, self._timers.earliest)
        ready_callbacks = self._poller.poll(due_at - self.clock.now())
        # One timer per iteration, so a cancel waits for one chunk of output, not one per agent.
        for callback in (*ready_callbacks, *self._timers.pop_due(self.clock.now(), max_count=1)):
            callback()
        self._run_dispatcher()

    def _run_dispatcher(self) -> None:
        self._dispatcher.run()
        if self._recorder:
            self._recorder.flush(self._dispatcher.machines)

    def _drain_actors(self) -> None:
        self._run_dispatcher()
        while any(io_actor.drain() for io_actor in self._dispatcher.io_actors.values()):
            self._run_dispatcher()

    def _read_control_socket(self) -> None:
        """A byte is the supervisor's stop request. End of file means that it has died."""
        self.watch(self._control_socket.fileno(), None)
        with contextlib.suppress(ConnectionResetError):
            if self._control_socket.recv(1):
                return self._request_stop()
        self._exit_reason = "orphaned"
        self.call_at(self.clock.now() + ORPHAN_DELAY_S, self._request_stop)

    def _request_stop(self) -> None:
        """Queue both behind this iteration, and so ahead of the next poll."""
        self.actor_ref.tell(self._drain_actors)  # a commit in progress still gets its replies sent
        self.stop()

    def _exit(self, error: BaseException | None) -> None:
        try:
            self._resources.close()
        finally:
            if isinstance(error, CorralError) and error is self._start_error:
                self._report_start(codec.encode(error.problem))  # the supervisor logs it
            elif error:
                logger.error("%s failed", self._spec.name, exc_info=error)
            self._on_exit("failed" if error else self._exit_reason)

    def _report_start(self, encoded_error: bytes) -> None:
        with contextlib.suppress(OSError):
            self._control_socket.sendall(encoded_error + b"\n")
