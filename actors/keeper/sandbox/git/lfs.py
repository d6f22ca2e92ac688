"""Exporting the contents of files that git-lfs has stored in a private repository."""

import hashlib
import os
import re
import shutil
import stat
from pathlib import Path

from corral.actors.keeper.sandbox.git.layout import Repository


def export_objects(repository: Repository) -> None:
    """A file is named after its SHA-256. Nothing else is copied, so no link can leak a file."""
    store = repository.private_common_dir / "lfs"
    for _, _, names, directory_fd in os.fwalk(store) if store.is_dir() else ():
        for name in names:
            target = repository.common_dir / "lfs/objects" / name[:2] / name[2:4] / name
            if re.fullmatch("[0-9a-f]{64}", name) and not target.exists():
                fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory_fd)
                _copy_verified(fd, target)


def _copy_verified(fd: int, target: Path) -> None:
    temporary_path = target.with_suffix(".tmp")
    with open(fd, "rb") as source:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("w+b") as copy:
            shutil.copyfileobj(source, copy)
            copy.seek(0)
            is_intact = hashlib.file_digest(copy, "sha256").hexdigest() == target.name
            os.fsync(copy.fileno())
    if is_intact:
        temporary_path.rename(target)
    else:
        temporary_path.unlink()
