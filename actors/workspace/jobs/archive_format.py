"""One worktree's archive, version 1.

    manifest.json   what was checked out, and which files `gc` has dropped
    tree/           the worktree itself, moved here whole
    git/NAME/       its admin directory: HEAD, the index, a rebase in progress, submodules
    hollow, filling the worktree had been deleted; a restore has begun to check out its index
    reserve         disk space in which `gc` can write the manifest on a full disk

While `tree` exists, the archive holds the work. At any other time the worktree does.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

from corral.actors.workspace.jobs import filesystem
from corral.actors.workspace.jobs.git import Git
from corral.actors.workspace.jobs.interface import FAILED, JobError
from corral.protocol.storage.paths import exists

VERSION = 1
# A partial clone fetches any object that is looked up. Before git 2.39.4, only the second works.
NO_FETCH = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}
_MIN_RESERVE_BYTES = 32 << 10


@dataclasses.dataclass
class Manifest:
    root: str
    git_dir: str
    archived_at: float
    head: str | None = None  # these two are None if the worktree had no admin directory
    branch: str | None = None
    pin: str | None = None  # the commit that keeps git from pruning what the worktree needs
    thinned: bool = False  # unused, but in stored manifests
    ignored_dropped: bool = False
    dropped: dict[str, tuple[str, int]] = dataclasses.field(default_factory=dict)  # blob, mode
    version: int = VERSION


# The keys of manifest.json. Changing one needs a new VERSION.
_KEY_BY_FIELD = {
    "root": "root",
    "git_dir": "git_dir",
    "archived_at": "archived_at",
    "head": "head",
    "branch": "branch",
    "pin": "pin",
    "thinned": "thinned",
    "ignored_dropped": "ignored_dropped",
    "dropped": "dropped",
    "version": "version",
}


class Archive:
    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self.tree = self.directory / "tree"
        self.admin_copies = self.directory / "git"
        self.placeholder_marker = self.directory / "hollow"
        self.checkout_marker = self.directory / "filling"
        self.discard_staging = self.directory / "discarding"  # see `ignored_files`
        self.discarded = self.directory / "discarded"  # ignored files that `gc` is deleting
        self._manifest_path = self.directory / "manifest.json"
        self._reserve_path = self.directory / "reserve"

    def read_manifest(self) -> Manifest | None:
        try:
            fields = json.loads(self._manifest_path.read_bytes())
            if fields["version"] != VERSION:
                raise ValueError("it was written by a newer corral")
            return Manifest(**{name: fields[key] for name, key in _KEY_BY_FIELD.items()})
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError) as error:
            message = f"Cannot read {self._manifest_path}: {error}. The files are in {self.tree}."
            raise JobError(FAILED, message) from None

    def write_manifest(self, manifest: Manifest) -> None:
        fields = {key: getattr(manifest, name) for name, key in _KEY_BY_FIELD.items()}
        filesystem.write_atomically(self._manifest_path, json.dumps(fields).encode())

    def has_lost_ignored_files(self) -> bool:
        manifest = self.read_manifest()
        return os.path.lexists(self.discarded) or bool(manifest and manifest.ignored_dropped)

    def reserve_space(self) -> None:
        """A manifest takes less than twice the bytes of the index for each file that it lists."""
        with contextlib.suppress(OSError):
            index_bytes = (self.admin_copies / self.directory.name / "index").stat().st_size
            with self._reserve_path.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, _MIN_RESERVE_BYTES + 2 * index_bytes)

    @contextlib.contextmanager
    def use_reserve(self) -> Iterator[None]:
        self._reserve_path.unlink(missing_ok=True)
        try:
            yield
        finally:
            self.reserve_space()

    def delete_manifest(self) -> None:
        """Call this before deleting any other part, so that the rest is not read as an archive."""
        self._manifest_path.unlink(missing_ok=True)

    def is_placeholder(self, directory: Path) -> bool:
        """Whether `directory` stands for a deleted worktree. The marker alone may be stale."""
        return (
            exists(self.placeholder_marker)
            and directory.is_dir()
            and set(os.listdir(directory)) <= {".git"}
        )

    def get_git(self) -> Git:
        """Return a Git for `tree`, whose own `.git` file points to a missing directory."""
        admin_dir = str(self.admin_copies / self.directory.name)
        return Git(self.tree, GIT_DIR=admin_dir, GIT_WORK_TREE=str(self.tree))

    @contextlib.contextmanager
    def hold_lock(self, wait: bool = True) -> Iterator[None]:
        """Exclude other jobs from the archive. Without `wait`, it may raise BlockingIOError."""
        fd = os.open(self.directory, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            yield
        finally:
            os.close(fd)
