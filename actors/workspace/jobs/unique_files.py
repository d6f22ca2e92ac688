"""Finding the files of a worktree that no commit holds, and that nothing can reproduce."""

import contextlib
import filecmp
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from corral.actors.workspace.jobs import copying
from corral.actors.workspace.jobs.interface import WorktreeInfo


def list_unique_paths(
    root: Path, uncommitted_paths: set[str], worktree: WorktreeInfo, admin_dir: Path
) -> list[str]:
    """Return the files of `uncommitted_paths` that were written after `copy` and `setup` ended.

    Caches, and files that the user's checkout has too, are left out.
    """
    prepared_at = max(worktree.setup_ended_at or 0, copying.read_copy_time(admin_dir))

    @functools.cache
    def is_cache(directory: Path) -> bool:
        return directory != root and (
            directory.name == "__pycache__"
            or os.path.exists(directory / "CACHEDIR.TAG")
            or is_cache(directory.parent)
        )

    unique_paths = []
    for path in _list_files(root, uncommitted_paths):
        if not is_cache(path.parent) and _read_change_time(path) > prepared_at:
            relative_path = path.relative_to(root)
            if not _is_duplicate(path, worktree.project / relative_path):
                unique_paths.append(str(relative_path))
    return sorted(unique_paths)


def _list_files(root: Path, names: set[str]) -> Iterator[Path]:
    for name in names:
        path = root / name
        if name.endswith("/"):  # git does not enter a nested repository
            yield from (parent / file for parent, _, files in path.walk() for file in files)
        elif os.path.lexists(path):
            yield path


def _read_change_time(path: Path) -> float:
    """`mv` and `cp -p` keep the mtime. A package store's new hard link changes only the ctime."""
    status = path.lstat()
    return status.st_mtime if status.st_nlink > 1 else status.st_ctime


def _is_duplicate(path: Path, other_path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_symlink():
            return path.readlink() == other_path.readlink()
        return not other_path.is_symlink() and filecmp.cmp(path, other_path, shallow=False)
    return False
