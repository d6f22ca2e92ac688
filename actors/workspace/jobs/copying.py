"""Copying the files that `worktree.copy` names from the user's checkout into a new worktree."""

import fcntl
import glob
import os
import shutil
from collections.abc import Iterator
lazy from pathlib import Path

from corral.actors.workspace.jobs.git import Git
from corral.actors.workspace.jobs.interface import FAILED, JobError
from corral.protocol.storage.paths import get_file_stamp
lazy from corral.actors.workspace.jobs import project

_RECORD_NAME = "corral-copied"  # in a worktree's admin directory: NUL-terminated paths


def copy_files(patterns: list[str], checkout: str, root: str, was_sandboxed: bool) -> list[str]:
    """Copy the matches of `patterns` from `checkout` to `root`, except tracked files.

    Return the paths of the files and symbolic links.
    """
    tracked_paths = set(Git(root).run_records("ls-files", "-z"))
    matches = (path for pattern in patterns for path in _expand_pattern(pattern, checkout))
    pending, file_paths, link_paths = list(dict.fromkeys(matches)), [], []
    while pending:
        path = pending.pop()
        source = f"{checkout}/{path}"
        if path in tracked_paths or source == os.path.dirname(root):
            continue
        if was_sandboxed and not Path(source).parent.resolve().is_relative_to(
            Path(checkout).resolve()
        ):
            continue  # sandboxed work may have made the link that leads there
        if os.path.islink(source):
            link_paths.append(path)
        elif os.path.isdir(source):
            os.makedirs(_prepare_target(root, path), exist_ok=True)
            pending += (f"{path}/{name}" for name in os.listdir(source))
        elif os.path.isfile(source) and not os.path.isdir(f"{root}/{path}"):
            _copy_file(source, _prepare_target(root, path))
            file_paths.append(path)
    _copy_links(sorted(set(link_paths), reverse=True), checkout, root)
    return file_paths + link_paths


def list_source_stamps(patterns: list[str], checkout: str) -> Iterator[tuple[str, str]]:
    """Yield the path and the stamp of each file and directory that `patterns` would copy."""
    pending = [path for pattern in patterns for path in _expand_pattern(pattern, checkout)]
    while pending:
        source = f"{checkout}/{(path := pending.pop())}"
        yield path, get_file_stamp(source, follow_symlinks=False)
        if os.path.isdir(source) and not os.path.islink(source):
            pending += (f"{path}/{name}" for name in os.listdir(source))


def record_copied_paths(admin_dir: str, paths: list[str]) -> None:
    with open(f"{admin_dir}/{_RECORD_NAME}", "wb") as file:
        file.write(os.fsencode("".join(f"{path}\0" for path in paths)))


def read_copy_time(admin_dir: Path) -> float:
    """Return the Unix time at which `copy` ended, or 0 if there is no record."""
    record = admin_dir / _RECORD_NAME
    return record.stat().st_mtime if record.exists() else 0


def list_copied_paths(admin_dir: str, checkout: str) -> set[str]:
    """Without a record, as in a worktree of an earlier release, list what would be copied now."""
    if os.path.exists(record := f"{admin_dir}/{_RECORD_NAME}"):
        return set(os.fsdecode(Path(record).read_bytes()).split("\0")[:-1])
    if not os.path.isfile(settings := f"{checkout}/corral.toml"):
        return set()
    patterns = project.read_settings(settings).copy
    matches = [
        Path(checkout, path) for pattern in patterns for path in _expand_pattern(pattern, checkout)
    ]
    paths = (path for match in matches for path in (match, *match.rglob("*")))
    tracked_paths = Git(checkout).run_records("ls-files", "-z") if matches else ()
    return {
        str(path.relative_to(checkout)) for path in paths if path.is_symlink() or path.is_file()
    }.difference(tracked_paths)


def hash_named_files(git: Git, checkout: str, copied_paths: set[str]) -> dict[str, str]:
    """Return, by object id, the non-empty files in `copied_paths` that a pattern names itself.

    A copied directory, such as node_modules, has files that the work may have too, like licenses.
    """
    if not (copied_paths and os.path.isfile(settings := f"{checkout}/corral.toml")):
        return {}
    patterns = project.read_settings(settings).copy
    matches = (path for pattern in patterns for path in _expand_pattern(pattern, checkout))
    files = (Path(checkout, path) for path in copied_paths.intersection(matches))
    paths = [
        path for path in files if path.is_file() and path.stat().st_size and "\n" not in str(path)
    ]
    stdin = os.fsencode("".join(f"{path}\n" for path in paths))
    object_ids = git.run_text("hash-object", "--no-filters", "--stdin-paths", stdin=stdin).split()
    return dict(zip(object_ids, (str(path.relative_to(checkout)) for path in paths), strict=True))


def _expand_pattern(pattern: str, checkout: str) -> Iterator[str]:
    is_literal = os.path.lexists(f"{checkout}/{pattern}")
    paths = [pattern] if is_literal else glob.glob(pattern, root_dir=checkout, recursive=True)
    return (os.path.normpath(path) for path in paths if ".git" not in path.split("/"))


def _prepare_target(root: str, path: str) -> str:
    """Return where `path` goes, with its parents made and any untracked file there removed."""
    target = f"{root}/{path}"
    parent = os.path.dirname(target)
    if os.path.realpath(parent) != parent:
        message = f"Cannot copy to {target}: the branch has a symbolic link in that path. "
        raise JobError(FAILED, message + "Take that path out of worktree.copy in corral.toml.")
    os.makedirs(parent, exist_ok=True)
    if os.path.islink(target) or os.path.isfile(target):
        os.unlink(target)
    return target


def _copy_file(source: str, target: str) -> None:
    """Like `shutil.copy2`, but make a reflink if the file system can, as XFS and Btrfs do.

    shutil makes none in a Python that was built for an old glibc, such as uv's and conda's.
    """
    with open(source, "rb") as source_file, open(target, "wb") as target_file:
        try:
            fcntl.ioctl(target_file, fcntl.FICLONE, source_file.fileno())
        except OSError:
            shutil.copyfileobj(source_file, target_file)
    shutil.copystat(source, target)


def _copy_links(paths: list[str], checkout: str, root: str) -> None:
    """A relative link stays relative if it resolves in the worktree, and else becomes absolute."""
    relative_links = []
    for path in paths:
        if os.path.islink(f"{root}/{path}") or not os.path.isdir(f"{root}/{path}"):
            text = os.readlink(f"{checkout}/{path}")
            os.symlink(text, _prepare_target(root, path))
            if not os.path.isabs(text):
                relative_links.append((path, text))
    for path, text in relative_links:
        source = f"{checkout}/{path}"
        leaves_root = os.path.normpath(f"{path}/../{text}").split("/")[0] == ".."
        if leaves_root or (os.path.exists(source) and not os.path.exists(f"{root}/{path}")):
            absolute_text = os.path.normpath(f"{os.path.realpath(os.path.dirname(source))}/{text}")
            os.symlink(absolute_text, _prepare_target(root, path))
