"""Obtains keepers from the fork server, and preforks one because joining a cgroup is slow."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress

from corral.actors.keeper import cgroup, files, process_tree, wire
from corral.actors.keeper.client.channel import Channel
from corral.actors.keeper.client.tasks import GeneratorTask, TaskSteps, generate_backoff_delays
from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.os_errors import get_advice
from corral.protocol.messages.keepers import Keeper
from corral.protocol.storage.home import Home

KeeperCallback = Callable[[Channel, Keeper], None]
FailureCallback = Callable[[ErrorInfo], None]

_REFILL_AFTER_S = 0.005  # lets the launch that took the spare use the CPU first
_RETRY_AFTER_S = 0.02
_MAX_CONNECTING = 32  # well under the fork server's backlog
_SHORTAGE_TIMEOUT_S = 2.0  # for descriptors, processes or memory, which another tree may free
SHORTAGE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def make_launch_error(error: OSError) -> ErrorInfo:
    message = f"Cannot start another command: {error.strerror}. {get_advice(error)}"
    return ErrorInfo(ErrorCode.START_FAILED, message)


class KeeperPool:
    def __init__(self, context: ActorContext, home: Home, prefork: bool) -> None:
        """Unless `prefork` is set, no spare keeper is forked before the first request."""
        self._context = context
        self._home = home
        self._spare_count = int(prefork)
        self._connecting: set[Channel] = set()
        self._ready: dict[Channel, Keeper] = {}
        self._requests: dict[KeeperCallback, tuple[float, FailureCallback]] = {}  # oldest first
        self._refill_task = GeneratorTask(context)
        self._cleanup_task = GeneratorTask(context)
        self._schedule_refill(0)
        self._cleanup_task.start(self._remove_dead_spares())

    def request_keeper(self, on_keeper: KeeperCallback, on_failure: FailureCallback) -> None:
        """Call `on_keeper`, synchronously if a spare is ready, or else `on_failure`."""
        self._spare_count = 1
        if self._ready:
            on_keeper(*self._ready.popitem())
            self._schedule_refill(_REFILL_AFTER_S)
        else:
            self._requests[on_keeper] = self._context.clock.now() + _SHORTAGE_TIMEOUT_S, on_failure
            self._schedule_refill(0)

    def cancel_request(self, on_keeper: KeeperCallback) -> None:
        self._requests.pop(on_keeper, None)

    def close(self) -> None:
        self._refill_task.cancel()
        self._cleanup_task.cancel()
        for channel in (*self._connecting, *self._ready):
            channel.close()

    def handle_hello(self, channel: Channel, keeper: Keeper | None) -> None:
        self._connecting.remove(channel)
        if keeper and self._requests:
            self.cancel_request(on_keeper := next(iter(self._requests)))
            on_keeper(channel, keeper)
        elif keeper and len(self._ready) < self._spare_count:
            self._ready[channel] = keeper
        else:
            channel.close()
        self._schedule_refill(0 if keeper and self._requests else _REFILL_AFTER_S)

    def handle_frame(self, kind: int, payload: bytes) -> None:
        if kind == wire.FORK_FAILED:
            (error_number,) = wire.FORK_FAILED_BODY.unpack(payload)
            self._fail_overdue_requests(OSError(error_number, os.strerror(error_number)))

    def handle_close(self, channel: Channel) -> None:
        self._connecting.discard(channel)
        self._ready.pop(channel, None)
        self._schedule_refill(_RETRY_AFTER_S)
        self._cleanup_task.start(self._remove_dead_spares())

    def _schedule_refill(self, delay_s: float) -> None:
        self._refill_task.start(self._refill(delay_s))

    def _refill(self, delay_s: float) -> TaskSteps:
        if delay_s:
            yield delay_s
        delays = generate_backoff_delays()
        while len(self._connecting) < min(self._count_missing_keepers(), _MAX_CONNECTING):
            try:
                self._connecting.add(Channel(self._context, self._home.run, "keepers", self))
            except OSError as error:
                if error.errno in SHORTAGE_ERRNOS:
                    self._fail_overdue_requests(error)
                yield next(delays)

    def _fail_overdue_requests(self, error: OSError) -> None:
        for on_keeper, (deadline, on_failure) in list(self._requests.items()):
            if deadline <= self._context.clock.now():
                self.cancel_request(on_keeper)
                on_failure(make_launch_error(error))

    def _count_missing_keepers(self) -> int:
        return len(self._requests) + self._spare_count - len(self._ready)

    def _remove_dead_spares(self) -> TaskSteps:
        """Remove the directories and cgroups of spare keepers that were killed."""
        yield _RETRY_AFTER_S  # a connection closes shortly before its keeper has exited
        with suppress(OSError, ValueError):
            for name in os.listdir(self._home.keepers):
                if name.startswith(files.SPARE_PREFIX):
                    pid, start_ticks = map(int, name.removeprefix(files.SPARE_PREFIX).split("-"))
                    if not process_tree.is_alive(pid, start_ticks):
                        if parent := cgroup.get_own_directory():
                            cgroup.remove(cgroup.make_path(parent, pid, start_ticks))
                        files.remove_directory(f"{self._home.keepers}/{name}")
