"""Waiting for a condition, and inspecting processes through /proc."""

import contextlib
import ctypes
import glob
import os
import signal
import time
from collections.abc import Callable, Collection
from pathlib import Path

TIMEOUT_S = 60  # only to detect a hang
# For a real deadline or lease that must outlast the start of a process, even on a loaded machine.
DEADLINE_S = 8
_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_O_TRACEEXIT = 17, 0x4206, 0x40


def wait_until[T](
    condition: Callable[[], T | None], description: str = "", timeout: float = TIMEOUT_S
) -> T:
    """Poll `condition`, and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"Timed out after {timeout} s waiting for {description or condition}"
            )
        time.sleep(0.005)
    return value


def read_proc_file(pid: int, name: str) -> bytes:
    """Return /proc/`pid`/`name`, or empty bytes if it is missing or unreadable."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def get_process_state(pid: int) -> bytes:
    """Return the state code that `ps` shows, or empty bytes if `pid` does not exist."""
    return read_proc_file(pid, "stat").rpartition(b") ")[2][:1]


def is_alive(pid: int) -> bool:
    """A zombie does not count as alive."""
    return get_process_state(pid) not in (b"", b"Z", b"X")


def find_processes(directory: Path) -> dict[int, str]:
    """Map pid to command line, for processes with a path below `directory` in argv or environ."""
    prefix = os.fsencode(directory) + b"/"
    processes, seen_pids = {}, {os.getpid()}
    # List /proc again, because a process may fork and exit during the scan.
    while pids := set(map(int, glob.glob("[0-9]*", root_dir="/proc"))) - seen_pids:
        seen_pids |= pids
        for pid in pids:
            if prefix in read_proc_file(pid, "environ") + (
                command := read_proc_file(pid, "cmdline")
            ):
                processes[pid] = os.fsdecode(command.replace(b"\0", b" "))
    return processes


def kill_together(pids: Collection[int]) -> None:
    """SIGKILL `pids`. SIGSTOP them first, so that none can restart another."""
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal_number)
    wait_until(lambda: not any(map(is_alive, pids)), f"{list(pids)} to exit")


def kill_leftovers(directory: Path, timeout_s: float = TIMEOUT_S) -> dict[int, str]:
    """Wait for the processes of `directory` to exit. Kill and return those that remain."""
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not find_processes(directory), timeout=timeout_s)
    leaked_processes: dict[int, str] = {}
    while processes := find_processes(directory):
        leaked_processes |= processes
        kill_together(processes)
    return leaked_processes


class ProcessHolder:
    """Prevents processes from running or from exiting, until `release`."""

    def __init__(self) -> None:
        self._cleanup = contextlib.ExitStack()

    def suspend(self, pid: int) -> None:
        # A local import, because benchmarks load this module in environments without corral.
        from corral.actors.keeper import linux

        def resume() -> None:
            with contextlib.suppress(ProcessLookupError):
                linux.pidfd_send_signal(pidfd, signal.SIGCONT)
            os.close(pidfd)

        pidfd = linux.pidfd_open(pid)
        self._cleanup.callback(resume)
        linux.pidfd_send_signal(pidfd, signal.SIGSTOP)
        wait_until(lambda: get_process_state(pid) == b"T", f"{pid} to stop")

    def make_unkillable(self, pid: int) -> None:
        """Trace `pid` with PTRACE_O_TRACEEXIT, so that it stops at exit even after SIGKILL."""
        if _call_ptrace(_PTRACE_SEIZE, pid, _PTRACE_O_TRACEEXIT):
            raise OSError(ctypes.get_errno(), f"Cannot trace process {pid}")
        self._cleanup.callback(_kill_and_detach, pid)

    def release(self) -> None:
        self._cleanup.close()


def _kill_and_detach(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)  # a traced process keeps its pid until it is detached
    while os.WIFSTOPPED(os.waitpid(pid, 0)[1]) and _call_ptrace(_PTRACE_DETACH, pid, 0):
        pass


def _call_ptrace(request: int, pid: int, data: int) -> int:
    arguments = map(ctypes.c_long, (request, pid, 0, data))
    return int(ctypes.CDLL(None, use_errno=True).ptrace(*arguments))
