"""What a synchronization compares: snapshots of a repository, and the stored state, version 1."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from corral.actors.keeper.sandbox.git.commands import GitCommand
from corral.actors.keeper.sandbox.git.layout import Repository

VERSION = 1
_UNSHARED_REFS = ("refs/stash", "refs/corral/", "refs/bisect/", "refs/worktree/", "refs/rewritten/")


@dataclasses.dataclass
class Snapshot:
    head: str  # the ref that is checked out, which is "HEAD" if that is detached
    refs: dict[str, str]  # object ids. "HEAD" is only among them if it is detached


@dataclasses.dataclass
class State:
    """The real repository as of the latest synchronization, which is the base of the next."""

    own_dir: str
    head: str
    refs: dict[str, str]
    real_stamp: str
    private_stamp: str
    submodule_directories: list[str]
    config_stamp: str = ""
    # What the configuration names in the working tree: files to include, and hooks.
    included_paths: list[str] = dataclasses.field(default_factory=list)
    hooks_path: str | None = None
    merge_stamp: str = ""
    root: str = ""
    has_private_refs: bool = False  # other than the stash
    # Those to which transfers that did not finish may have moved the real branch.
    pending_commits: list[str] = dataclasses.field(default_factory=list)
    # For the end of a turn, since others synchronize during it. Each has the time when it arose.
    notes: dict[str, float] = dataclasses.field(default_factory=dict)
    events: dict[str, float] = dataclasses.field(default_factory=dict)  # notes of one transfer
    error: str = ""
    error_at: float = 0
    version: int = VERSION


def read_snapshot(git: GitCommand) -> Snapshot:
    head, refs = None, {}
    listing = git.run("for-each-ref", "--format=%(HEAD)%(objectname) %(refname)")
    for line in filter(None, listing.split("\n")):
        oid, _, ref = line[1:].partition(" ")
        head = ref if line[0] == "*" else head
        if not ref.startswith(_UNSHARED_REFS):
            refs[ref] = oid
    head = head or git.run("symbolic-ref", "-q", "HEAD", max_exit_code=1) or "HEAD"
    if head == "HEAD":
        refs[head] = git.run("rev-parse", "--verify", "HEAD")
    return Snapshot(head, refs)


def read_index(git: GitCommand) -> str:
    """Each entry is "TAG MODE OID STAGE\\tPATH\\0". Outside a sparse checkout, the tag is S."""
    return git.run("ls-files", "-z", "-t", "--stage")


def compute_refs_stamp(own_dir: Path, common_dir: Path) -> str:
    """Return a value that changes with HEAD, the index or any ref. It opens no file."""
    paths = [own_dir / "HEAD", own_dir / "index", common_dir / "packed-refs"]
    paths += [own_dir / "reftable/tables.list", common_dir / "reftable/tables.list"]
    for directory, _, names in (common_dir / "refs").walk():
        paths += [directory / name for name in names]
    return compute_stamp(paths)


def compute_stamp(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.lstat()
            digest.update(
                b"%b %d %d %d" % (bytes(path), status.st_ino, status.st_ctime_ns, status.st_size)
            )
    return digest.hexdigest()


def load_state(repository: Repository) -> State | None:
    path = repository.directory / "state.json"
    try:
        state = State(**json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except ValueError, TypeError:
        state = None
    if not (state and state.version == VERSION and state.own_dir == str(repository.own_dir)):
        raise OSError(
            f"{path} is damaged, or is not that of the repository at {repository.own_dir}. "
            f"Check {repository.root}/.git, and then move {repository.directory} away"
        )
    return state


def save_state(repository: Repository, state: State) -> None:
    write_atomically(repository.directory / "state.json", json.dumps(vars(state)).encode())


def write_atomically(path: Path, content: bytes) -> None:
    temporary_path = path.with_suffix(".tmp")
    with temporary_path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


@contextlib.contextmanager
def hold_lock(repository: Repository) -> Iterator[None]:
    repository.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    fd = os.open(repository.directory, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)
