"""Opens a path that an agent controls: in its sandbox, through no symlink, and without blocking."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import PurePosixPath

from corral.protocol.ancestry import find_process_tree
from corral.protocol.storage.home import Home


@contextmanager
def open_root(pid: int, sandboxed_process: str | None, home: Home) -> Iterator[int]:
    """Yield the root directory of `pid`, if it is in the tree `sandboxed_process`, or else ours."""
    with ExitStack() as stack:
        if sandboxed_process is None:
            yield _open_path(stack, "/")
            return
        # This descriptor refers to one process, even if `pid` is reused after the check.
        process_fd = _open_path(stack, f"/proc/{pid}")
        is_outside = os.stat("ns/mnt", dir_fd=process_fd).st_ino == _get_own_mount_namespace()
        if is_outside or find_process_tree(pid, home.keepers) != sandboxed_process:
            raise OSError(errno.ESRCH, "The agent's process has exited")
        yield _open_path(stack, "root", process_fd)


def open_for_reading(root_fd: int, path: str) -> int:
    with _open_parent(root_fd, path, None) as (parent_fd, name):
        return _open_regular_file(name, os.O_RDONLY, parent_fd)


def open_for_writing(root_fd: int, path: str, umask: int) -> int:
    """Create the file and its parents if they are missing, with the modes that `umask` leaves."""
    with _open_parent(root_fd, path, umask) as (parent_fd, name):
        try:
            fd = _open_regular_file(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, parent_fd)
        except FileExistsError:
            return _open_regular_file(name, os.O_WRONLY, parent_fd)
        os.fchmod(fd, 0o666 & ~umask)
        return fd


def _open_regular_file(path: str, flags: int, directory_fd: int) -> int:
    flags |= os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    fd = os.open(path, flags, 0o600, dir_fd=directory_fd)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(errno.EINVAL, "Not a regular file")
    return fd


@contextmanager
def _open_parent(root_fd: int, path: str, umask: int | None) -> Iterator[tuple[int, str]]:
    """Yield the directory and the name of the normalized `path`. With `umask`, create parents.

    Each component is opened by itself, because the agent can swap any for a symlink meanwhile.
    """
    *parent_names, name = PurePosixPath(path).parts[1:] or (".",)
    with ExitStack() as stack:
        fd = root_fd
        for parent_name in parent_names:
            is_new = False
            if umask is not None:
                with suppress(FileExistsError):
                    os.mkdir(parent_name, 0o700, dir_fd=fd)
                    is_new = True
            fd = _open_path(stack, parent_name, fd, os.O_NOFOLLOW)
            mode = os.fstat(fd).st_mode
            if stat.S_ISLNK(mode):
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            if umask is not None and is_new and stat.S_ISDIR(mode):
                os.chmod(f"/proc/self/fd/{fd}", 0o777 & ~umask)  # fchmod refuses O_PATH
        yield fd, name


def _open_path(stack: ExitStack, path: str, directory_fd: int | None = None, flags: int = 0) -> int:
    fd = os.open(path, os.O_PATH | flags, dir_fd=directory_fd)
    stack.callback(os.close, fd)
    return fd


def _get_own_mount_namespace() -> int:
    return os.stat("/proc/self/ns/mnt").st_ino
