"""The supervised children: an event loop in a thread or in a process, and another program."""

import gc
import logging
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence

import pykka
import zmq

from corral.actors.runtime.event_loop import EventLoop, ExitReason, ProcessSpec
from corral.actors.runtime.interfaces import Callback
from corral.actors.runtime.transport import Network
from corral.protocol.sockets import Context

logger = logging.getLogger("corral")


class EventLoopThread:
    def __init__(self, spec: ProcessSpec, network: Network, zmq_context: Context) -> None:
        self.name, self.pid = spec.name, os.getpid()
        self._spec, self._network, self._zmq_context = spec, network, zmq_context

    def start(self, control_socket: socket.socket, other_sockets: Sequence[socket.socket]) -> None:
        exit_future: pykka.Future[ExitReason] = pykka.ThreadingFuture()

        def handle_exit(exit_reason: ExitReason) -> None:
            exit_future.set(exit_reason)
            control_socket.close()

        self._exit_future = exit_future
        EventLoop.start(self._spec, self._network, self._zmq_context, control_socket, handle_exit)

    def reap(self, force: bool) -> bool:
        """Wait even with `force`: closing a running thread's sockets would abort the process."""
        return self._exit_future.get() == "failed"


class EventLoopProcess:
    """Forked, not spawned, so that imports cost their time and memory only once."""

    def __init__(
        self,
        spec: ProcessSpec,
        network: Network,
        on_fork: Callable[[str], None],
        on_orphaned: Callback,
    ) -> None:
        self.name, self.pid = spec.name, 0
        self._spec, self._network = spec, network
        self._on_fork, self._on_orphaned = on_fork, on_orphaned

    def start(self, control_socket: socket.socket, other_sockets: Sequence[socket.socket]) -> None:
        gc.freeze()  # or the collector would copy every shared page
        self.pid = os.fork()
        if self.pid:
            control_socket.close()
            return
        exit_reason: ExitReason = "failed"
        try:
            for other_socket in other_sockets:
                other_socket.close()
            self._on_fork(self.name)
            exit_future: pykka.Future[ExitReason] = pykka.ThreadingFuture()
            with zmq.Context() as context:  # on exit, it sends the replies that are still queued
                EventLoop.start(self._spec, self._network, context, control_socket, exit_future.set)
                exit_reason = exit_future.get()
            if exit_reason == "orphaned":
                self._on_orphaned()
        except BaseException:
            logger.exception("%s failed", self.name)
        finally:
            os._exit(exit_reason == "failed")

    def reap(self, force: bool) -> bool:
        if force:
            os.kill(self.pid, signal.SIGKILL)
        return _is_failure(os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]))


class Program:
    def __init__(
        self, name: str, build_argv: Callable[[int], list[str]], inherited_fds: Sequence[int]
    ) -> None:
        """`build_argv` takes the descriptor of the control socket."""
        self.name, self.pid = name, 0
        self._build_argv, self._inherited_fds = build_argv, inherited_fds

    def start(self, control_socket: socket.socket, other_sockets: Sequence[socket.socket]) -> None:
        with control_socket:
            fd = control_socket.fileno()
            self._process = subprocess.Popen(
                self._build_argv(fd), pass_fds=(fd, *self._inherited_fds), start_new_session=True
            )
            self.pid = self._process.pid

    def reap(self, force: bool) -> bool:
        if force:
            self._process.kill()
        return _is_failure(self._process.wait())


def _is_failure(exit_code: int) -> bool:
    return exit_code not in (0, -signal.SIGKILL, -signal.SIGTERM)
