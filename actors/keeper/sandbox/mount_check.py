"""Detects a mount whose source was swapped for a symbolic link while bubblewrap was starting.

Other sandboxed work, such as a child's parent, may be running in the same directories.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

type FileId = tuple[int, int]  # the device and the inode


def get_real_file_id(path: str) -> FileId | None:
    """Runs in the daemon. Return None if `path` is missing, or has a link in any component."""
    with suppress(OSError), _open_path(path) as fd:
        if os.readlink(f"/proc/self/fd/{fd}") == path and not stat.S_ISLNK(os.fstat(fd).st_mode):
            return get_file_id(fd)
    return None


def find_wrong_mount(pid: int, expected_ids: dict[str, FileId]) -> str | None:
    """Runs in the keeper. Return a path at which `pid` has no mount of the expected file."""
    for path, expected_id in expected_ids.items():
        directory, name = os.path.split(f"/proc/{pid}/root{path}")
        try:
            with _open_path(f"{directory}/.") as parent_fd, _open_path(name, parent_fd) as fd:
                is_mount_point = _read_mount_id(fd) != _read_mount_id(parent_fd)
                if not is_mount_point or get_file_id(fd) != expected_id:
                    return path
        except OSError:
            return path
    return None


@contextmanager
def _open_path(path: str, directory_fd: int | None = None) -> Iterator[int]:
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory_fd)
    try:
        yield fd
    finally:
        os.close(fd)


def get_file_id(fd: int) -> FileId:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def _read_mount_id(fd: int) -> bytes:
    with open(f"/proc/self/fdinfo/{fd}", "rb") as file:
        return file.read().partition(b"mnt_id:")[2].split()[0]
