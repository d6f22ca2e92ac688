"""Stops a tree from the daemon when its keeper is killed, suspended or unreachable."""

import math
import os
import signal
from collections.abc import Generator
from contextlib import suppress
from itertools import islice

from corral.actors.keeper import cgroup, process_tree
from corral.actors.keeper.client.tasks import GeneratorTask, TaskSteps, generate_backoff_delays
from corral.actors.keeper.command import KEEPER_VARIABLE
from corral.actors.keeper.records import KeeperStatus
from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.messages.keepers import Keeper

KillSteps = Generator[float, None, bool]  # returns whether any process was found

_PIDS_PER_STEP = 64
_MAX_SEARCHES = 12
_MIN_CHECK_INTERVAL_S = 0.05  # most trees exit sooner, and are never checked
_MAX_CHECK_INTERVAL_S = 0.5


def terminate_keeper(keeper: Keeper) -> None:
    """Send SIGTERM, which starts the keeper's stop escalation without a connection."""
    if process := process_tree.find_process(keeper.pid, keeper.start_ticks):
        process.send_signals(signal.SIGTERM, signal.SIGCONT)


def kill_orphans(keeper: Keeper, directory: str, status: KeeperStatus) -> KillSteps:
    if not keeper.cgroup:
        return _kill_by_variable(directory, status)
    # A sandbox is proven empty by now, and its exiting init process may keep the cgroup populated.
    return _empty_cgroup(keeper.cgroup, _MAX_SEARCHES if status.is_sandboxed else None)


def empty_sandbox(status: KeeperStatus) -> TaskSteps:
    """Kill the sandbox's init process, and wait until the kernel has killed all the others."""
    delays = generate_backoff_delays(max_s=1.0)
    while init := process_tree.find_process(status.init_pid, status.init_ticks):
        # An exiting init has no command line. It remains until the command, an orphan, is reaped,
        # which never happens in some containers.
        is_exiting = not process_tree.read_proc(init.pid, "cmdline")
        is_command_alive = process_tree.is_alive(status.pid, status.start_ticks)
        if is_exiting and not is_command_alive and not process_tree.walk_tree(init):
            return
        init.send_signals(signal.SIGKILL)
        yield next(delays)


def _empty_cgroup(path: str, max_waits: int | None) -> KillSteps:
    """Kill the cgroup's members, wait until it is empty, and remove it."""
    had_orphans = cgroup.has_members(path)
    for delay_s in islice(generate_backoff_delays(max_s=1.0), max_waits):
        if not cgroup.is_populated(path):
            break
        cgroup.kill(path)
        yield delay_s
    cgroup.remove(path)
    return had_orphans


def _kill_by_variable(directory: str, status: KeeperStatus) -> KillSteps:
    """Kill the command, processes whose CORRAL_KEEPER is `directory`, and their descendants.

    This does not prove the tree empty: an orphan that cleared its environment is not found.
    """
    environ_entry = b"%s=%s" % (KEEPER_VARIABLE, os.fsencode(directory))
    had_orphans = False
    for delay_s in islice(generate_backoff_delays(), _MAX_SEARCHES):
        command = process_tree.find_process(status.pid, status.start_ticks)
        has_killed = _kill_with_descendants(command)
        for count, pid in enumerate(process_tree.list_pids(), 1):
            has_killed |= _kill_with_descendants(_find_process_with_variable(pid, environ_entry))
            if count % _PIDS_PER_STEP == 0:
                yield 0
        if not has_killed:
            break
        had_orphans = True
        yield delay_s
    return had_orphans


def _find_process_with_variable(pid: int, environ_entry: bytes) -> process_tree.Process | None:
    try:
        if pid == os.getpid() or os.stat(f"/proc/{pid}").st_uid != os.geteuid():
            return None
    except FileNotFoundError, ProcessLookupError, PermissionError:
        return None
    # Read before the environment, so that a signal cannot reach a process that reuses the pid.
    process = process_tree.read_process(pid)
    return process if environ_entry in process_tree.read_proc(pid, "environ").split(b"\0") else None


def _kill_with_descendants(root: process_tree.Process | None) -> bool:
    if not root or not root.is_alive:
        return False
    # List the descendants before killing `root`, because its exit reparents them.
    for process in (root, *process_tree.walk_tree(root)):
        process.send_signals(signal.SIGKILL)
    return True


class Watchdog:
    """Completes a stop escalation whose keeper is suspended."""

    def __init__(self, context: ActorContext) -> None:
        self._clock = context.clock
        self._task = GeneratorTask(context)
        self._kill_at = math.inf

    def start(self, keeper: Keeper, kill_after_s: float) -> None:
        """Monitor `keeper`, which should send SIGKILL to its tree after `kill_after_s`."""
        if keeper.boot == self._clock.boot:
            self._kill_at = min(self._kill_at, self._clock.now() + kill_after_s)
            self._task.start(self._check_periodically(keeper))

    def cancel(self) -> None:
        self._task.cancel()

    def _check_periodically(self, keeper: Keeper) -> TaskSteps:
        for delay_s in generate_backoff_delays(_MIN_CHECK_INTERVAL_S, _MAX_CHECK_INTERVAL_S):
            yield delay_s
            with suppress(OSError):  # no fd is available; retry at the next check
                self._resume_if_suspended(keeper)

    def _resume_if_suspended(self, keeper: Keeper) -> None:
        process = process_tree.find_process(keeper.pid, keeper.start_ticks)
        if process and process.is_suspended:
            # SIGCONT is not enough if a debugger has stopped the keeper, or its tree stops it
            # again.
            if self._clock.now() >= self._kill_at:
                for descendant in process_tree.walk_tree(process):
                    descendant.send_signals(signal.SIGKILL)
            process.send_signals(signal.SIGCONT)
