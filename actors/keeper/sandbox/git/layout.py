"""Where a checkout's git directories are, and what sandboxed work may have written.

`Home.repositories` has a directory for each root that a sandbox could write:

    unreviewed-*    markers: see `find_marker` and `settings_marker.py`
    state.json      what the latest synchronization saw, with `index` for the index's entries
    source          see `record_source`
    config          the configuration that the sandbox sees, with `exclude` for ignore patterns
    common/         the private repository. Sandboxed work writes it, and these two:
    worktrees/      its list of linked worktrees
    own/            HEAD and the index, if the checkout is a linked worktree
"""

import dataclasses
import hashlib
import os
from pathlib import Path

PROJECT_FILE_NAME = "corral.toml"
WRITABLE_NAMES = ("common", "worktrees", "own")
_NESTED = "nested-repositories"


@dataclasses.dataclass(frozen=True)
class Repository:
    root: Path
    own_dir: Path  # the real directory of HEAD and the index
    common_dir: Path  # the real directory of refs and objects
    directory: Path  # in `Home.repositories`

    @property
    def is_linked(self) -> bool:
        return self.own_dir != self.common_dir

    @property
    def private_common_dir(self) -> Path:
        return self.directory / "common"

    @property
    def private_own_dir(self) -> Path:
        return self.directory / ("own" if self.is_linked else "common")


def find_root(directory: str) -> str:
    """Return the checkout that holds `directory`, or else `directory`.

    A repository of dotfiles does not count: it would make the home directory a workspace.
    """
    path = Path(directory).resolve()
    for parent in (path, *path.parents):
        if Path.home().resolve().is_relative_to(parent):
            break
        if os.path.lexists(parent / ".git"):
            return str(parent)
    return str(path)


def find_repository(repositories: Path, root: Path) -> Repository | None:
    """Return None if `root` has no repository, or one that its own sandbox may have created."""
    directory = get_directory(repositories, root)
    if not os.path.lexists(root / ".git") or _get_marker(directory, ".git").exists():
        return None
    own_dir = _follow_pointer(root / ".git", "gitdir: ") or (root / ".git").resolve()
    common_dir = _follow_pointer(own_dir / "commondir") or own_dir
    require_reviewed(repositories, common_dir)
    if _follow_pointer(own_dir / "gitdir") != root / ".git" or own_dir.parents[1] != common_dir:
        require_reviewed(repositories, root / ".git")  # the repository does not vouch for the link
    return Repository(root, own_dir, common_dir, directory)


def get_directory(repositories: Path, root: Path) -> Path:
    return repositories / hashlib.sha256(bytes(root)).hexdigest()[:16]


def get_ref_prefix(directory: Path) -> str:
    """Below it, the real repository keeps the sandbox's commits that are not on the branch."""
    return f"refs/corral/sandbox/{directory.name}/"


def was_writable(repositories: Path, directory: str) -> bool:
    """Whether sandboxed work may have written `directory`."""
    path = Path(directory).resolve()
    return any(get_directory(repositories, root).exists() for root in (path, *path.parents))


def record_source(repositories: Path, root: Path, source: str) -> None:
    """The worktree at `root` was made from the checkout that holds `source`."""
    (get_directory(repositories, root) / "source").write_bytes(os.fsencode(source))


def read_source(repositories: Path, root: Path) -> str | None:
    path = get_directory(repositories, root) / "source"
    return _read_text(path) if path.exists() else None


def mark_writable(repositories: Path, root: Path) -> None:
    """Call this before a sandbox can write `root`. What exists by then is mounted read-only."""
    directory = get_directory(repositories, root)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    missing_names = [name for name in (".git", PROJECT_FILE_NAME) if not (root / name).exists()]
    for name in (_NESTED, *missing_names):
        _get_marker(directory, name).touch()


def find_marker(repositories: Path, path: Path) -> Path | None:
    """Return a marker if sandboxed work may have made `path`, a git directory or a corral.toml.

    Either can name programs. A user who has reviewed it deletes the marker.
    """
    for root, name in zip(path.parents, reversed(path.parts), strict=False):
        kind = name if name in (".git", PROJECT_FILE_NAME) else _NESTED
        if (marker := _get_marker(get_directory(repositories, root), kind)).exists():
            return marker
    return None


def require_reviewed(repositories: Path, path: Path) -> None:
    if marker := find_marker(repositories, path):
        raise PermissionError(
            f"Sandboxed work may have written {path}, which can name programs to run outside the "
            f"sandbox. Review it, and then delete {marker}"
        )


def list_object_directories(objects: Path) -> list[Path]:
    """Return `objects`, and those from which it borrows, as a clone with --reference does."""
    directories = [objects.resolve()]
    for directory in directories:
        if (alternates := directory / "info/alternates").is_file():
            paths = ((directory / line).resolve() for line in _read_text(alternates).splitlines())
            directories += [path for path in paths if path.is_dir() and path not in directories]
    return directories


def _get_marker(directory: Path, name: str) -> Path:
    return directory / f"unreviewed-{name.lstrip('.')}"


def _follow_pointer(path: Path, prefix: str = "") -> Path | None:
    if not path.is_file():
        return None
    return (path.parent / _read_text(path).rstrip("\r\n").removeprefix(prefix)).resolve()


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        return os.fsdecode(file.read(1 << 16))
