"""Linux system calls that the standard library does not wrap.

Python builds for old systems, such as conda's, also lack the pidfd calls.
"""

import ctypes
import os
import struct

WAIT_FOR_ALL = 0x40000000  # __WALL: also children made by clone with another exit signal

_SIGKILL = 9
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_SECCOMP = 22
_PR_CAPBSET_DROP = 24
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_MS_RDONLY, _MS_REMOUNT, _MS_BIND = 0x1, 0x20, 0x1000
_KEEP_SIZE_AND_PUNCH_HOLE = 0x01 | 0x02
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # on every architecture but Alpha and MIPS

_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl
_syscall = _libc.syscall
_syscall.argtypes, _syscall.restype = (ctypes.c_long,) * 5, ctypes.c_long
_fallocate = getattr(_libc, "fallocate64", _libc.fallocate)  # musl has only the plain name
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def become_subreaper() -> None:
    """Inherit every orphaned descendant, so that having no child means having no descendant."""
    _check_result(_prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)))


def die_with_parent(parent_pid: int) -> None:
    """Receive SIGKILL when the thread that spawned this process exits."""
    _check_result(_prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL)))
    if os.getppid() != parent_pid:  # it has exited already
        os.kill(os.getpid(), _SIGKILL)


def enter_namespace(fd: int) -> None:
    _check_result(_libc.setns(fd, 0))


def mount_read_only(path: str) -> None:
    """Mount `path` on itself. A device stays writable, but its mode and owner do not."""
    target = os.fsencode(path)
    locked_flags = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    for flags in (_MS_BIND, _MS_BIND | _MS_REMOUNT | _MS_RDONLY | locked_flags):
        _check_result(_libc.mount(target, target, None, ctypes.c_ulong(flags), None))


def drop_capabilities(kept: list[int]) -> None:
    """Deny all but `kept` to the programs that this process executes, even as root."""
    with open("/proc/sys/kernel/cap_last_cap", "rb") as file:
        last_capability = int(file.read())
    for capability in set(range(last_capability + 1)).difference(kept):
        _check_result(_prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(capability)))
    _check_result(_prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def install_seccomp_filter(program: bytes) -> None:
    """`program` is classic BPF, with 8 bytes for each instruction."""
    buffer = ctypes.create_string_buffer(program)
    sock_fprog = struct.pack("HP", len(program) // 8, ctypes.addressof(buffer))
    _check_result(_prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), sock_fprog))


def pidfd_open(pid: int) -> int:
    return _check_result(_syscall(_PIDFD_OPEN, pid, 0, 0, 0))


def pidfd_send_signal(pidfd: int, signal_number: int) -> None:
    _check_result(_syscall(_PIDFD_SEND_SIGNAL, pidfd, signal_number, 0, 0))


def find_missing_feature() -> str | None:
    """Return an error message if this system lacks a feature that keepers require."""
    try:
        pidfd = pidfd_open(os.getpid())
        try:
            pidfd_send_signal(pidfd, 0)
        finally:
            os.close(pidfd)
    except OSError as error:
        return (
            f"corral stops processes through pidfds, which fail here: {error.strerror}. "
            "Use Linux 5.3 or later, and a container runtime that allows them."
        )
    return None


def set_process_name(name: bytes) -> None:
    _prctl(_PR_SET_NAME, name)


def punch_hole(fd: int, position: int, size: int) -> None:
    """Deallocate a range of the file, if its file system supports that."""
    _fallocate(fd, _KEEP_SIZE_AND_PUNCH_HOLE, position, size)


def _check_result(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
