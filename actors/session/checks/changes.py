"""Whether a repository differs from its baseline: its state before the operation's first turn.

git only lists the files. Their bytes are hashed here, so no filter or hook runs, the index is not
written, and neither timestamps nor the index's flags can hide or fake a change.
"""

import glob
import hashlib
import os
import stat
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, field

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.storage.reflogs import MERGE_REFLOG_MESSAGE

MAX_EARLIER_BASELINES = 16  # of an agent, for keys that ended in an outage and may be repeated
_GIT_ARGV = ("git", "-c", "core.fsmonitor=false", "-c", "safe.directory=*")
# A fetch would run the programs that a nested repository's configuration names.
_GIT_VARIABLES = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "", "LC_ALL": "C"}

type Digests = dict[bytes, bytes]  # by path. That of a `.git` identifies the tree of its HEAD


class Baseline(Struct):
    digests: Digests
    ignored_paths: set[bytes]  # --verify or another process writes them
    # What the agent had changed at the latest comparison, until the next turn begins.
    changed_paths: set[bytes] | None = None
    prior_turn_paths: set[bytes] = field(default_factory=set)  # `changed_paths`, after that
    # These two are from before the latest turn.
    turn_started_at: float = 0
    merged_commit: bytes = b""  # of the latest merge of corral's into this checkout


class WorkingTree:
    def __init__(self, cwd: str, excluded_directories: list[str]) -> None:
        """`excluded_directories` are corral's own, which may be inside the repository."""
        self._root = _run_git(os.fsencode(cwd), "rev-parse", "--show-toplevel").removesuffix(b"\n")
        prefixes = [os.fsencode(os.path.realpath(path)) + b"/" for path in excluded_directories]
        self._excluded_prefixes = tuple(
            prefix for prefix in prefixes if not (self._root + b"/").startswith(prefix)
        )
        self.is_corral_worktree = len(self._excluded_prefixes) < len(prefixes)

    def record_baseline(self, path: Path) -> None:
        """Before a turn. If `path` exists, ignore what has changed since the last comparison."""
        turn_started_at, merged_commit = time.time(), self._find_merged_commit()
        if not path.exists():
            earlier_paths = sorted(path.parent.glob("baseline-*"), key=os.path.getmtime)
            for earlier_path in earlier_paths[:-MAX_EARLIER_BASELINES]:
                earlier_path.unlink()
            baseline = Baseline(self.compute_digests(), set(self._find_open_files()))
        elif (baseline := load_baseline(path)).changed_paths is not None:
            differences = _find_differences(baseline, self.compute_digests())
            baseline.ignored_paths |= differences - baseline.changed_paths
            baseline.prior_turn_paths, baseline.changed_paths = baseline.changed_paths, None
        else:
            return
        baseline.turn_started_at, baseline.merged_commit = turn_started_at, merged_commit
        _save_baseline(path, baseline)

    def contains_directory(self, directory: str) -> bool:
        prefix = os.path.join(os.path.realpath(os.fsencode(directory)), b"")
        is_inside = prefix.startswith(os.path.join(self._root, b""))
        return is_inside and not prefix.startswith(self._excluded_prefixes)

    def has_new_merge(self, baseline: Baseline) -> bool:
        return self._find_merged_commit() != baseline.merged_commit

    def exclude_foreign_changes(self, path: Path, digests: Digests, own_paths: list[str]) -> bool:
        """Move the changes made during the turn into the baseline, except those of `own_paths`.

        Return whether there were any.
        """
        baseline = load_baseline(path)
        real_paths = (os.path.realpath(os.fsencode(name)) for name in own_paths)
        own_prefixes = tuple(os.path.relpath(name, self._root) + b"/" for name in real_paths)
        changed_paths = _find_differences(baseline, digests) - baseline.prior_turn_paths
        foreign_paths = {
            name for name in changed_paths if not (name + b"/").startswith(own_prefixes)
        }
        for foreign_path in foreign_paths:
            baseline.digests.pop(foreign_path, None)
        baseline.digests |= {name: digests[name] for name in foreign_paths & digests.keys()}
        _save_baseline(path, baseline)
        return bool(foreign_paths)

    def compare_with_baseline(self, path: Path, digests: Digests) -> bool:
        """After a turn, and before --verify. Return whether there are changes."""
        baseline = load_baseline(path)
        baseline.changed_paths = _find_differences(baseline, digests)
        _save_baseline(path, baseline)
        return bool(baseline.changed_paths)

    def compute_digests(self) -> Digests:
        return dict(self._hash_files(self._root))

    def _find_merged_commit(self) -> bytes:
        if self.is_corral_worktree:
            return b""
        options = ("--walk-reflogs", f"--grep-reflog={MERGE_REFLOG_MESSAGE}", "--ignore-missing")
        return _run_git(self._root, "rev-list", "--max-count=1", *options, "HEAD", "--")

    def _find_open_files(self) -> Iterator[bytes]:
        """Yield those open for writing, such as the target of `corral run ... >log 2>&1`."""
        prefix = os.path.join(self._root, b"")
        for link in glob.iglob(b"/proc/[0-9]*/fd/*"):
            with suppress(OSError):  # it has been closed
                path = os.readlink(link)
                if path.startswith(prefix) and os.lstat(link).st_mode & stat.S_IWUSR:
                    yield path.removeprefix(prefix)

    def _hash_files(self, root: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the digests of a repository, its submodules and its nested repositories."""
        if tree := _run_git(root, "rev-parse", "--revs-only", "HEAD^{tree}"):
            yield os.path.relpath(os.path.join(root, b".git"), self._root), tree
        listing = _run_git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        prefix_length = len(os.path.join(self._root, b""))
        for name in listing.split(b"\0")[:-1]:
            path = os.path.join(root, name)
            if path.startswith(self._excluded_prefixes):
                continue
            if digest := _hash_file(path):
                yield path[prefix_length:], digest
            elif os.path.exists(path + b"/.git"):
                yield from self._hash_files(path)


def _find_differences(baseline: Baseline, digests: Digests) -> set[bytes]:
    differences = baseline.digests.items() ^ digests.items()
    return {path for path, _ in differences} - baseline.ignored_paths


def _hash_file(path: bytes) -> bytes | None:
    """Return None unless `path` is a regular file or a symbolic link."""
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return b"link " + os.readlink(path)
        if not stat.S_ISREG(status.st_mode):
            return None
        with open(path, "rb", buffering=0) as file:
            digest = hashlib.file_digest(file, "sha256").digest()
    except FileNotFoundError, NotADirectoryError:
        return None
    except PermissionError:
        return b"unreadable"
    return digest + (b"x" if status.st_mode & stat.S_IXUSR else b"")


def _run_git(directory: bytes, *arguments: str) -> bytes:
    argv = (*_GIT_ARGV, "-C", os.fsdecode(directory), *arguments)
    process = subprocess.run(
        argv, check=False, capture_output=True, env=os.environ | _GIT_VARIABLES
    )
    if process.returncode == 0:
        return process.stdout
    cause = process.stderr[-1000:].decode(errors="replace").strip()
    if "not a git repository" in cause or "must be run in a work tree" in cause:
        name = directory.decode(errors="replace")
        message = f"--require-changes needs a git repository, and {name} is not in one."
        raise CorralError(ErrorCode.INVALID_REQUEST, f"{message} Run `git init`, or drop it.")
    raise OSError(f"`git {arguments[0]}` failed: {cause}")


def load_baseline(path: Path) -> Baseline:
    return msgspec.msgpack.decode(path.read_bytes(), type=Baseline)


def _save_baseline(path: Path, baseline: Baseline) -> None:
    """Atomic and synced, since a later turn may follow a crash or a reboot."""
    temporary_path = path.with_suffix(".tmp")
    with temporary_path.open("wb") as file:
        file.write(msgspec.msgpack.encode(baseline))
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    directory_fd = os.open(path.parent, os.O_RDONLY)
    os.fsync(directory_fd)
    os.close(directory_fd)
