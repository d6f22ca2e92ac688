"""File checks, identities and syncs."""

import os


def exists(path: os.PathLike[str]) -> bool:
    """Unlike `Path.exists`, this raises after a permission or I/O error."""
    try:
        os.stat(path)
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def get_file_id(file: int | os.PathLike[str]) -> tuple[int, int] | None:
    """Return the device and inode of a path or a descriptor, or None if there is no such file."""
    try:
        status = os.stat(file)
    except FileNotFoundError, NotADirectoryError:
        return None
    return status.st_dev, status.st_ino


def sync_path(path: os.PathLike[str]) -> None:
    """Make a file's content, or a directory's entries, survive a power loss."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def get_file_stamp(path: str, *, follow_symlinks: bool = True) -> str:
    """Return a value that changes when `path` is written or replaced, or "" if it is unreadable."""
    try:
        status = os.stat(path, follow_symlinks=follow_symlinks)
    except OSError:
        return ""
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_ctime_ns}"
