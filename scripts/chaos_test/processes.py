"""This process's descendants, as /proc shows them. No other process is ever signalled."""

import ctypes
import os
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from corral.actors.keeper import linux
from tests.support.processes import read_proc_file

_PR_SET_CHILD_SUBREAPER = 36
_PARENT_INDEX, _START_TICKS_INDEX = 1, 19


def adopt_orphans() -> None:
    """Become a subreaper, so that daemonized and orphaned processes remain descendants."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "Cannot become a subreaper")


def reap_children() -> bool:
    """Reap exited children. Return whether any child remains."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def is_running(process: str) -> bool:
    """`process` is PID@START_TICKS@PID_NAMESPACE."""
    pid, ticks, namespace = process.split("@")
    fields = _read_stat_fields(_translate_pid(int(pid), ticks, namespace))
    return bool(fields) and fields[0] not in "ZX" and fields[_START_TICKS_INDEX] == ticks


@cache
def _translate_pid(pid: int, ticks: str, namespace: str) -> int:
    """Return the pid that a process of `namespace` has here, or 0 if it has exited.

    `ticks` is only part of the cache's key, since the name of a namespace is reused.
    """
    if namespace == os.readlink("/proc/self/ns/pid"):
        return pid
    for candidate in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if os.readlink(f"/proc/{candidate}/ns/pid") == namespace and re.search(
                rb"NSpid:.*\t%d\n" % pid, read_proc_file(candidate, "status")
            ):
                return candidate
    return 0


def read_command_line(pid: int) -> list[str]:
    """Return the argv of `pid`, which is empty for a zombie."""
    return os.fsdecode(read_proc_file(pid, "cmdline")).split("\0")[:-1]


def list_descendants() -> list[int]:
    return [
        pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if _is_descendant(pid)
    ]


@contextmanager
def open_descendant_pidfd(pid: int) -> Iterator[int | None]:
    """Yield a pidfd, or None if `pid` is not a descendant. The pidfd is immune to pid reuse."""
    try:
        pidfd = linux.pidfd_open(pid)
    except OSError:
        yield None
        return
    try:
        yield pidfd if _is_descendant(pid) else None
    finally:
        os.close(pidfd)


def send_signal(pidfd: int, signal_number: signal.Signals) -> bool:
    with suppress(ProcessLookupError):
        linux.pidfd_send_signal(pidfd, signal_number)
        return True
    return False


def kill_descendants() -> None:
    while reap_children():
        for pid in list_descendants():
            with open_descendant_pidfd(pid) as pidfd:
                if pidfd is not None:
                    send_signal(pidfd, signal.SIGKILL)


def _is_descendant(pid: int) -> bool:
    while fields := _read_stat_fields(pid):
        if (pid := int(fields[_PARENT_INDEX])) == os.getpid():
            return True
    return False


def _read_stat_fields(pid: int) -> list[str]:
    return read_proc_file(pid, "stat").rpartition(b") ")[2].decode().split()
