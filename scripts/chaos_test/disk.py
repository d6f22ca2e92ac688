"""A small tmpfs for a home, in a private mount namespace. No other file system is ever filled."""

import ctypes
import errno
import os
import shutil
import tempfile
from pathlib import Path

SIZE_BYTES = 256 << 20
_MS_REC, _MS_PRIVATE, _MNT_DETACH = 1 << 14, 1 << 18, 2


class Tmpfs:
    def __init__(self, directory: Path, size_bytes: int = SIZE_BYTES) -> None:
        self.directory = directory
        options = b"size=%d,mode=700" % size_bytes
        _call_libc("mount", b"chaos", bytes(directory), b"tmpfs", 0, options)
        # O_TMPFILE: the file stays on this tmpfs, and is deleted when this process exits.
        self._filler_fd = os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o600)

    def fill(self) -> None:
        """Allocate every free block."""
        while block_count := (status := os.statvfs(self._filler_fd)).f_bavail:
            offset = os.fstat(self._filler_fd).st_size
            try:
                os.posix_fallocate(self._filler_fd, offset, block_count * status.f_frsize)
            except OSError as error:
                if error.errno != errno.ENOSPC:  # ENOSPC: another writer took a block first
                    raise

    def free(self) -> None:
        os.ftruncate(self._filler_fd, 0)

    def unmount(self, keep_files: bool) -> None:
        os.close(self._filler_fd)
        with tempfile.TemporaryDirectory(dir=self.directory.parent) as copy:
            if keep_files:
                shutil.copytree(self.directory, copy, True, _list_sockets, dirs_exist_ok=True)
            _call_libc("umount2", bytes(self.directory), _MNT_DETACH)
            shutil.copytree(copy, self.directory, symlinks=True, dirs_exist_ok=True)


def enter_mount_namespace() -> None:
    """Make later mounts private to this process tree. The process must be single-threaded."""
    uid, gid = os.geteuid(), os.getegid()
    os.unshare(os.CLONE_NEWNS | (os.CLONE_NEWUSER if uid else 0))
    if uid:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    _call_libc("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)


def _list_sockets(directory: str, names: list[str]) -> list[str]:
    return [name for name in names if Path(directory, name).is_socket()]


def _call_libc(name: str, *arguments: bytes | int | None) -> None:
    converted = (
        ctypes.c_ulong(argument) if isinstance(argument, int) else argument
        for argument in arguments
    )
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*converted):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
