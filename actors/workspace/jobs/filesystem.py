"""Copying and deleting directory trees, and finding a worktree's admin directories.

An admin directory is `.git/worktrees/NAME`, where git keeps a worktree's HEAD and index.
"""

import contextlib
import glob
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

lazy from corral.protocol.storage.paths import sync_path


def delete_path(path: Path) -> None:
    """Delete recursively, also in read-only directories, and follow no symbolic link."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        path.chmod(0o700)
        for child in list(path.iterdir()):
            delete_path(child)
        path.rmdir()


def delete_matching_files(tree: Path, is_match: Callable[[str], bool]) -> None:
    """Delete the files whose relative path matches, and empty directories. Skip on any error."""
    for directory, _, names in tree.walk(top_down=False):
        for path in (directory / name for name in names):
            with contextlib.suppress(OSError):
                if is_match(str(path.relative_to(tree))):
                    path.unlink()
        with contextlib.suppress(OSError):
            directory.rmdir()


def measure_size(path: Path) -> int:
    """Return the bytes on disk. A path that disappears or cannot be read counts as 0."""
    with contextlib.suppress(OSError):
        status = path.lstat()
        children = path.iterdir() if stat.S_ISDIR(status.st_mode) else ()
        return status.st_blocks * 512 + sum(map(measure_size, children))
    return 0


def copy_atomically(source: Path, target: Path, scratch: Path) -> None:
    """Copy through `scratch`. git only replaces or appends to its files, so hard links suffice."""
    delete_path(scratch)
    try:
        shutil.copytree(source, scratch, symlinks=True, copy_function=_link_or_copy)
    except shutil.Error as error:  # its argument lists (source, target, reason) for every file
        raise OSError(error.args[0][0][2]) from None
    target.parent.mkdir(exist_ok=True)
    scratch.rename(target)
    sync_path(target.parent)


def _link_or_copy(source: str, target: str) -> None:
    if not os.path.isfile(source):  # for example, the socket of a file system monitor
        return
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
        sync_path(Path(target))


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` durably. Other hard links to the old file are unaffected."""
    temporary_path = path.with_name(f"{path.name}.draft")
    temporary_path.write_bytes(content)
    sync_path(temporary_path)
    temporary_path.replace(path)
    sync_path(path.parent)


def find_admin_dirs(
    git_dir: Path, root: Path, links: dict[str, str] | None = None
) -> Iterator[Path]:
    """Yield that of the worktree at `root`, and those of worktrees nested in it.

    `links` is a result of `read_worktree_links`, for a caller that searches for many roots.
    """
    prefix = f"{root}/"
    for admin_dir, link in (read_worktree_links(git_dir) if links is None else links).items():
        if link.startswith(prefix):
            yield Path(admin_dir)


def read_worktree_links(git_dir: Path) -> dict[str, str]:
    """Return the path of each linked worktree's `.git` file, by its admin directory."""
    links = {}
    # With strings: pathlib would take 10 ms for 200 worktrees, in the archive job of each.
    for name in glob.glob("*", root_dir=git_dir / "worktrees", include_hidden=True):
        admin_dir = f"{git_dir}/worktrees/{name}"
        with contextlib.suppress(OSError), open(f"{admin_dir}/gitdir", "rb") as file:
            target = os.fsdecode(file.read().rstrip(b"\n"))
            links[admin_dir] = os.path.normpath(os.path.join(admin_dir, target))
    return links


def delete_admin_dir(admin_dir: Path) -> None:
    """Rename it first, so that no concurrent git sees it partly deleted."""
    scratch = get_scratch_path(admin_dir)
    delete_path(scratch)
    with contextlib.suppress(FileNotFoundError):
        admin_dir.rename(scratch)
    delete_path(scratch)


def get_scratch_path(admin_dir: Path) -> Path:
    """The path is outside `worktrees`, where git would treat it as an admin directory."""
    return admin_dir.parent.with_name(f"corral-{admin_dir.name}.tmp")
