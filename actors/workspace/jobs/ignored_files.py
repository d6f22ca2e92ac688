"""Deleting an archive's ignored files, for `gc --force`: all of them, or none.

They move to `discarding/`, at their own relative paths. Renaming that to `discarded/` commits.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from corral.actors.workspace.jobs import filesystem
from corral.actors.workspace.jobs.archive_format import NO_FETCH, Archive, Manifest
from corral.actors.workspace.jobs.compaction import is_git_settings_file


def list_ignored_paths(archive: Archive) -> list[str]:
    """Relative paths. A directory, with a final `/`, stands for all that is in it."""
    git = archive.get_git().with_options(**NO_FETCH)
    ignored = set(git.run_records("ls-files", "-z", "--others", "--ignored", "--exclude-standard"))
    ignored_parents = _get_parents(ignored)
    tracked_parents = _get_parents(set(git.run_records("ls-files", "-z")))

    def collapse_directory(directory: str) -> list[str]:
        children = sorted(directory + name for name in os.listdir(archive.tree / directory))
        if directory and _is_repository(archive.tree / directory):
            return []
        paths: list[str] = []
        for child in children:
            if child in ignored:
                paths.append(child)
            elif f"{child}/" in ignored_parents:
                paths += collapse_directory(f"{child}/")
        is_fully_ignored = [path.removesuffix("/") for path in paths] == children
        if directory and children and is_fully_ignored and directory not in tracked_parents:
            return [directory]
        return [path for path in paths if not is_git_settings_file(path)]

    return collapse_directory("")


def discard_paths(archive: Archive, paths: list[str]) -> None:
    """Take `paths` out of the tree, for `delete_discarded`. After an error, none is missing."""
    for path in paths:
        _require_deletable(archive.tree / path)
    try:
        for path in paths:
            target = archive.discard_staging / path
            target.parent.mkdir(parents=True, exist_ok=True)
            _move_entry(archive.tree / path, target)
        archive.discard_staging.rename(archive.discarded)
    finally:
        roll_back_discard(archive)


def roll_back_discard(archive: Archive) -> None:
    if os.path.lexists(archive.discard_staging):
        _merge_directory(archive.discard_staging, archive.tree)


def delete_discarded(archive: Archive, manifest: Manifest) -> None:
    """The directory itself records the deletion until the manifest does, which needs space."""
    if os.path.lexists(archive.discarded):
        for path in list(archive.discarded.iterdir()):
            filesystem.delete_path(path)
        manifest.ignored_dropped = True
        archive.write_manifest(manifest)
        archive.discarded.rmdir()


def _get_parents(paths: set[str]) -> set[str]:
    parents: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and f"{path}/" not in parents:
            parents.add(f"{path}/")
    return parents


def _is_repository(directory: Path) -> bool:
    """A repository inside the worktree is kept whole, even in a directory that is ignored."""
    is_bare = (directory / "HEAD").is_file() and (directory / "objects").is_dir()
    return is_bare or os.path.lexists(directory / ".git")


def _require_deletable(path: Path) -> None:
    """A container may have left directories of another user, whose mode cannot be changed."""
    for directory, _, _ in () if path.is_symlink() else path.walk():
        if directory.stat().st_uid != os.geteuid() and not os.access(directory, os.W_OK):
            raise PermissionError(f"{directory} belongs to another user and is not writable")


def _merge_directory(source: Path, target: Path) -> None:
    for entry in list(source.iterdir()):
        if os.path.lexists(target / entry.name):
            _merge_directory(entry, target / entry.name)
        else:
            _move_entry(entry, target / entry.name)
    source.rmdir()


def _move_entry(source: Path, target: Path) -> None:
    with (
        _make_writable(source.parent),
        _make_writable(target.parent),
        _make_writable(source, target),
    ):
        source.rename(target)


@contextlib.contextmanager
def _make_writable(path: Path, moved_to: Path | None = None) -> Iterator[None]:
    """A rename writes to both parents, and to the `..` of a directory that it moves."""
    mode = path.lstat().st_mode
    if not stat.S_ISDIR(mode) or mode & stat.S_IWUSR:
        yield
        return
    path.chmod(mode | stat.S_IWUSR)
    try:
        yield
    finally:
        (moved_to if moved_to and not path.exists() else path).chmod(mode)
