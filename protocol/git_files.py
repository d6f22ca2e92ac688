"""Reading what a directory has checked out from a few small files, without running git.

Only git's default ref storage is supported: with reftable, `Head.commit` is None.
"""

import contextlib
import functools
import mmap
import os
import re

from corral.protocol.messages.workspaces import Head

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def find_checkout(directory: str) -> str | None:
    """Return the nearest of `directory` and its parents that has a `.git`."""
    while not os.access(f"{directory}/.git", os.F_OK):
        if not directory:
            return None
        directory = directory.rpartition("/")[0]
    return directory


def read_head(directory: str) -> Head:
    if (root := find_checkout(directory)) is None:
        return Head()
    own_git_dir, common_git_dir = find_git_directories(root)
    head = _read_line(f"{own_git_dir}/HEAD")
    branch = None
    if head.startswith("ref: refs/heads/") and head != "ref: refs/heads/.invalid":
        ref = head.removeprefix("ref: ")
        branch = os.fsencode(ref.removeprefix("refs/heads/")).decode(errors="replace")
        head = _read_line(f"{common_git_dir}/{ref}") or _read_packed_ref(
            f"{common_git_dir}/packed-refs", ref
        )
    return Head(head if _COMMIT.fullmatch(head) else None, branch)


def find_git_directories(root: str) -> tuple[str, str]:
    """Return the checkout's own git directory, and the one that all worktrees share."""
    pointer = _read_line(f"{root}/.git")  # a file in a linked worktree or a submodule
    if not pointer:
        return f"{root}/.git", f"{root}/.git"
    own_git_dir = os.path.join(root, pointer.removeprefix("gitdir: "))
    return own_git_dir, os.path.join(own_git_dir, _read_line(f"{own_git_dir}/commondir"))


def _read_line(path: str) -> str:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.fsdecode(os.read(fd, 4096)).rstrip()
        finally:
            os.close(fd)
    except OSError, ValueError:
        return ""


def _read_packed_ref(path: str, ref: str) -> str:
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        if status.st_size:
            return _search_packed_refs(
                path, (status.st_ino, status.st_mtime_ns, status.st_size), ref
            )
    return ""


@functools.lru_cache(256)
def _search_packed_refs(path: str, version: tuple[int, int, int], ref: str) -> str:
    """`version` is only part of the cache key."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as refs:
        end = refs.find(b" %b\n" % os.fsencode(ref))
        return refs[refs.rfind(b"\n", 0, end) + 1 : end].decode() if end > 0 else ""
