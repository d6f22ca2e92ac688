"""Empty directories at the paths of missing settings, so that a sandbox cannot create those.

Only what exists can be a mount point, and git lists no empty directory. Removing one detaches it
from every sandbox, so each keeper holds a shared lock on it, and the last one removes it.
"""

import fcntl
import os
from contextlib import suppress

from corral.actors.keeper.sandbox.mount_check import FileId, get_file_id


class Placeholders:
    """Runs in the keeper."""

    def __init__(self) -> None:
        self._fds: dict[str, int] = {}

    def create(self, paths: list[str]) -> None:
        """Create and lock `paths`, in which a parent precedes its entries."""
        for path in paths:
            while path not in self._fds:
                with suppress(FileExistsError):
                    os.mkdir(path)
                try:
                    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                except FileNotFoundError:  # another keeper has just removed it
                    continue
                fcntl.flock(fd, fcntl.LOCK_SH)
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(fd), os.lstat(path)):
                        self._fds[path] = fd
                        continue
                os.close(fd)

    def get_file_ids(self) -> dict[str, FileId]:
        return {path: get_file_id(fd) for path, fd in self._fds.items()}

    def remove(self) -> None:
        """Remove those that are empty and in no other sandbox."""
        while self._fds:
            path, fd = self._fds.popitem()
            with suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_UN)
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(fd), os.lstat(path)):
                    os.rmdir(path)
            os.close(fd)
