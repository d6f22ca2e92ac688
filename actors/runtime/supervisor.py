"""Starts a list of children, and restarts those that exit, within a crash limit.

Each child holds one end of a socket pair, its control socket. After starting, it writes one line to
it: empty, or an encoded `ErrorInfo`. End of file tells either side that the other has exited.
"""

import logging
import select
import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import msgspec
lazy import tenacity  # importing it takes a tenth of a cold start

from corral.actors.runtime.wakeup import WakeupSocket
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo

RESTART_DELAY_S = 0.1
MAX_START_ATTEMPTS = 8
MAX_CRASHES, CRASH_PERIOD_S = 20, 60
STOP_TIMEOUT_S = 5
HEALTH_CHECK_INTERVAL_S = 0.5
STOP_REQUEST = b"."

logger = logging.getLogger("corral")


class Child(Protocol):
    name: str
    pid: int

    def start(self, control_socket: socket.socket, other_sockets: Sequence[socket.socket]) -> None:
        """Take ownership of `control_socket`. A fork must close its copies of `other_sockets`."""

    def reap(self, force: bool) -> bool:
        """Wait for the exit. Return whether the child failed, as opposed to stopped or killed."""


class LazyChild(WakeupSocket):
    """A child that starts with the supervisor only if `is_required()`, and otherwise on `wake`."""

    def __init__(self, is_required: Callable[[], bool]) -> None:
        super().__init__()
        self.is_required = is_required


class _ExitDuringStartError(Exception):
    pass


class Supervisor:
    def __init__(
        self,
        children: Sequence[Child],
        on_launch: Callable[[], None],
        lazy_children: Mapping[str, LazyChild] | None = None,
    ) -> None:
        self._children: list[Child] = []
        self._unstarted_children: dict[WakeupSocket, Child] = {}
        for child in children:
            lazy_child = (lazy_children or {}).get(child.name)
            if lazy_child and not lazy_child.is_required():
                self._unstarted_children[lazy_child] = child
            else:
                self._children.append(child)
        self._on_launch = on_launch
        self._control_sockets: dict[Child, socket.socket] = {}
        self._crash_times: deque[float] = deque(maxlen=MAX_CRASHES)
        self.restart_counts: Counter[str] = Counter()

    def start(self) -> None:
        for child in self._children:  # concurrently, because a client is waiting
            self._launch_child(child)
        for child in self._children:
            try:
                self._wait_for_start(child)
            except _ExitDuringStartError:
                self._start_with_retries(child)

    def run(self, quit_socket: WakeupSocket, is_healthy: Callable[[], bool] = lambda: True) -> None:
        """Restart each child that exits, until `quit_socket` is woken or `is_healthy` fails."""
        while True:
            sockets: list[WakeupSocket | socket.socket] = [quit_socket, *self._unstarted_children]
            sockets += self._control_sockets.values()
            readable, _, _ = select.select(sockets, [], [], HEALTH_CHECK_INTERVAL_S)
            if not is_healthy() or quit_socket in readable:
                return
            if woken_sockets := self._unstarted_children.keys() & readable:
                self._children.append(child := self._unstarted_children.pop(woken_sockets.pop()))
                self._start_with_retries(child)
            elif readable:
                if select.select([quit_socket], [], [], RESTART_DELAY_S)[0]:
                    return
                for child in self._children:
                    if self._control_sockets[child] in readable:
                        self._restart_child(child)

    def stop(self) -> None:
        for child, control_socket in reversed(self._control_sockets.items()):
            with control_socket:
                try:
                    control_socket.settimeout(STOP_TIMEOUT_S)
                    control_socket.send(STOP_REQUEST)
                    control_socket.shutdown(socket.SHUT_WR)
                    while control_socket.recv(4096):
                        pass
                except OSError:
                    child.reap(force=True)
                else:
                    child.reap(force=False)
        self._control_sockets.clear()

    def _launch_child(self, child: Child) -> None:
        self._control_sockets[child], child_socket = socket.socketpair()
        child.start(child_socket, list(self._control_sockets.values()))
        self._on_launch()

    def _wait_for_start(self, child: Child) -> None:
        with self._control_sockets[child].makefile("rb") as stream:
            line = stream.readline()
        if not line:
            logger.error("%s (pid %d) exited while starting", child.name, child.pid)
            self._reap_child(child)
            raise _ExitDuringStartError
        if line.strip():
            error_info = msgspec.json.decode(line, type=ErrorInfo)
            raise CorralError(error_info.code, error_info.message)

    def _reap_child(self, child: Child) -> None:
        self._control_sockets.pop(child).close()
        if child.reap(force=False):
            self._crash_times.append(time.monotonic())
            period_s = self._crash_times[-1] - self._crash_times[0]
            if len(self._crash_times) == MAX_CRASHES and period_s < CRASH_PERIOD_S:
                raise _make_crash_loop_error(child)

    def _restart_child(self, child: Child) -> None:
        logger.warning("%s (pid %d) has exited; restarting it", child.name, child.pid)
        self.restart_counts[child.name] += 1
        self._reap_child(child)
        self._start_with_retries(child)

    def _start_with_retries(self, child: Child) -> None:
        try:
            for attempt in tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(_ExitDuringStartError),
                stop=tenacity.stop_after_attempt(MAX_START_ATTEMPTS),
                wait=tenacity.wait_exponential(multiplier=RESTART_DELAY_S, max=1),
                reraise=True,
            ):
                with attempt:
                    self._launch_child(child)
                    self._wait_for_start(child)
        except _ExitDuringStartError:
            raise _make_crash_loop_error(child) from None


def _make_crash_loop_error(child: Child) -> CorralError:
    return CorralError(
        ErrorCode.DAEMON_UNAVAILABLE,
        f"The daemon's {child.name} keeps failing. The cause is in daemon.log, beside the journal.",
    )
