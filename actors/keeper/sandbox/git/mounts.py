"""The mounts that confine git. They follow all others."""

import hashlib
import os
from pathlib import Path

from corral.actors.keeper.sandbox.git import commands, creation, layout, state
from corral.actors.keeper.sandbox.git.layout import Repository
from corral.actors.keeper.sandbox.git.state import State
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.storage.home import Home

_HUSKY_DIRECTORY = ".husky/_"  # each hook in it runs the script of its name in the parent


def build_mounts(home: Home, root: str, environ: dict[bytes, bytes]) -> list[str]:
    """Return bubblewrap's arguments. `environ` is the caller's, before it is filtered."""
    try:
        return _build_mounts(home, Path(root), environ)
    except OSError as error:
        raise CorralError(ErrorCode.SANDBOX_UNAVAILABLE, f"{error}.") from None


def compute_protection_stamp(home: Home, current: State) -> str:
    """Return a value that changes once a running sandbox may lack a read-only mount.

    That is so for a new path, and for one that was replaced outside, which detaches its mounts.
    """
    identities = []
    for path in filter(Path.exists, _prepare_protected_paths(home, Path(current.root), current)):
        status = path.stat()
        identities.append((str(path), status.st_ino, 0 if path.is_dir() else status.st_ctime_ns))
    return hashlib.sha256(ascii(identities).encode()).hexdigest()[:16] if identities else ""


def _build_mounts(home: Home, root: Path, environ: dict[bytes, bytes]) -> list[str]:
    repository = layout.find_repository(home.repositories, root)
    layout.mark_writable(home.repositories, root)
    if repository is None:
        return _protect_paths(root, _prepare_protected_paths(home, root, None))
    current = state.load_state(repository) or _create_repository(repository, environ)
    paths = _prepare_protected_paths(home, root, current)
    if repository.own_dir != root / ".git":
        paths.append(root / ".git")
    return _protect_paths(root, paths) + commands.build_repository_mounts(repository)


def _prepare_protected_paths(home: Home, root: Path, current: State | None) -> list[Path]:
    """Return what corral or git would obey. Missing directories are created, to be mounted."""
    # In a worktree these are only files of its branch, which a rebase must be able to replace.
    is_worktree = root.parent == home.worktrees.resolve()
    project_file = root / layout.PROJECT_FILE_NAME
    paths = [project_file] if os.path.lexists(project_file) and not is_worktree else []
    if current is None:
        return paths
    hooks = [Path(current.hooks_path)] if current.hooks_path and not is_worktree else []
    hooks = [path.parent if path.match(_HUSKY_DIRECTORY) else path for path in hooks]
    submodules = list(map(Path, current.submodule_directories))
    for path in (*hooks, *submodules):
        if path.resolve() == path and not path.exists():
            path.mkdir(parents=True, exist_ok=True)
    paths += [*map(Path, current.included_paths), *hooks]
    paths += _list_linked_hooks(root, [Path(current.own_dir, "hooks"), *hooks])
    return paths + [
        path / ".git" if os.path.lexists(path / ".git") else path for path in submodules
    ]


def _list_linked_hooks(root: Path, directories: list[Path]) -> list[Path]:
    """Return the files of the checkout to which hooks, or their directories, are symbolic links."""
    paths = (path for directory in directories for path in (directory, *directory.glob("*")))
    targets = {path.resolve() for path in paths if path.is_symlink()}
    return sorted(
        path for path in targets if root in path.parents and root / ".git" not in path.parents
    )


def _create_repository(repository: Repository, environ: dict[bytes, bytes]) -> State:
    """This is rare: the step before a turn creates it, off the event loop."""
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environ.items()}
    with state.hold_lock(repository):
        return state.load_state(repository) or creation.create_repository(repository, variables)


def _protect_paths(root: Path, paths: list[Path]) -> list[str]:
    """Make `paths` read-only. Their parents become mount points, which cannot be renamed."""
    for path in paths:
        if not path.exists() or path.resolve() != path:
            raise OSError(
                f"A sandbox cannot keep {path} from being replaced, since it is missing or behind "
                "a symbolic link. Use --worktree"
            )
    parents = {parent for path in paths for parent in path.parents if root in parent.parents}
    mounts = [("--bind", parent) for parent in sorted(parents)]
    mounts += [("--ro-bind", path) for path in paths]
    return [word for option, path in mounts for word in (option, str(path), str(path))]
