"""Finds and signals Linux processes, safely against pid reuse."""

import errno
import os
import signal
from collections.abc import Callable, Iterable, Iterator

SANDBOX_TITLE = "corral-sandbox"  # argv[0] of bubblewrap
TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_HAS_CHILD_LISTS = os.path.exists("/proc/thread-self/children")  # needs CONFIG_PROC_CHILDREN
_INACCESSIBLE_ERRORS = (FileNotFoundError, ProcessLookupError, PermissionError)
_PF_FORKNOEXEC = 0x40


class Process:
    """`pid` and `start_ticks` together identify a process within one boot."""

    def __init__(self, pid: int, stat: bytes) -> None:
        fields = stat.rpartition(b")")[2].split()  # the process name may contain ")"
        self.pid = pid
        self.parent_pid = int(fields[1])
        self.start_ticks = int(fields[19])
        # A process whose first thread has ended reads as a zombie while its other threads run.
        self.is_alive = fields[0] not in b"ZX" or int(fields[17]) > 1
        self.is_suspended = fields[0] in b"Tt"  # by a signal, or by a debugger
        self.cpu_ticks = sum(map(int, fields[11:15]))  # includes the children that it has reaped
        self.has_called_exec = not int(fields[6]) & _PF_FORKNOEXEC
        self.address_space_sizes = (int(fields[20]), int(fields[21]))  # virtual and resident

    def exists(self) -> bool:
        return find_process(self.pid, self.start_ticks) is not None

    def send_signals(self, *signals: int) -> None:
        _send_signals(self.pid, signals, self.exists)


def read_proc(pid: int, name: str) -> bytes:
    """Return the content of /proc/`pid`/`name`, or b"" if it is missing or inaccessible."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except _INACCESSIBLE_ERRORS:
        return b""


def read_process(pid: int) -> Process | None:
    stat = read_proc(pid, "stat")
    return Process(pid, stat) if stat else None


def find_process(pid: int, start_ticks: int) -> Process | None:
    process = read_process(pid)
    return process if process and process.start_ticks == start_ticks else None


def is_alive(pid: int, start_ticks: int) -> bool:
    process = find_process(pid, start_ticks)
    return process is not None and process.is_alive


def read_umask(pid: int) -> int:
    """Return the umask of `pid`, or 0o077 if the process has exited."""
    return int(read_proc(pid, "status").partition(b"Umask:")[2][:5] or b"77", 8)


def list_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def walk_tree(root: Process) -> list[Process]:
    """Return the live descendants of `root`, parents first. A reparented one may be missed."""
    return [process for process in iterate_descendants(root) if process.is_alive]


def iterate_descendants(root: Process) -> Iterator[Process]:
    """As `walk_tree`, with zombies."""
    list_children = _read_child_lists if _HAS_CHILD_LISTS else _scan_for_children()
    parents = [root]
    for parent in parents:
        children = [
            child
            for child in map(read_process, list_children(parent.pid))
            if child and child.parent_pid == parent.pid
        ]
        # If `parent` no longer exists, its pid may have been reused while the list was read.
        if children and parent.exists():
            yield from children
            parents += [child for child in children if child.is_alive]


def walk_work(keeper: Process) -> list[Process]:
    """Like `walk_tree`, without bubblewrap, its init process and its placeholder."""
    processes = walk_tree(keeper)
    if processes and read_proc(processes[0].pid, "cmdline").startswith(SANDBOX_TITLE.encode()):
        parent = keeper
        for _ in range(3):  # each is the first child of the previous one
            if child := next((p for p in processes if p.parent_pid == parent.pid), None):
                processes.remove(parent := child)
    return processes


def list_descendants(keeper_pid: int, start_ticks: int) -> list[int]:
    """Return the live pids under a keeper, the command's first, or [] if the keeper has exited."""
    root = find_process(keeper_pid, start_ticks)
    return [process.pid for process in walk_work(root)] if root else []


def kill_own_children() -> None:
    """SIGKILL this process's children, newest first, to catch one that repeatedly forks and exits.

    No identity check is needed: a child keeps its pid until this thread reaps it.
    """
    if _HAS_CHILD_LISTS:
        own_pid = os.getpid()
        for pid in reversed(read_proc(own_pid, f"task/{own_pid}/children").split()):
            _send_signals(int(pid), (signal.SIGKILL,), lambda: True)


def _send_signals(pid: int, signals: Iterable[int], is_same_process: Callable[[], bool]) -> None:
    from corral.actors.keeper import linux  # ctypes would slow the daemon's start

    try:
        pidfd = linux.pidfd_open(pid)
    except ProcessLookupError, FileNotFoundError:
        return
    except OSError as error:
        if error.errno == errno.EINVAL:  # it is being reaped, or the pid is now a thread's
            return
        raise
    try:
        if is_same_process():  # checked after pidfd_open, so the pidfd refers to this process
            for signal_number in signals:
                linux.pidfd_send_signal(pidfd, signal_number)
    except _INACCESSIBLE_ERRORS:
        pass
    finally:
        os.close(pidfd)


def _read_child_lists(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except _INACCESSIBLE_ERRORS:
        return []
    child_lists = [read_proc(pid, f"task/{thread}/children") for thread in threads]
    return [int(child) for children in child_lists for child in children.split()]


def _scan_for_children() -> Callable[[int], list[int]]:
    children: dict[int, list[int]] = {}
    processes = filter(None, map(read_process, list_pids()))
    for process in sorted(processes, key=lambda process: process.start_ticks):
        children.setdefault(process.parent_pid, []).append(process.pid)
    return lambda pid: children.get(pid, [])
