"""Which private repositories `gc` may delete. Only files' metadata is read in them."""

import json
import os
from pathlib import Path

from corral.actors.keeper.sandbox.git import layout, state
from corral.actors.keeper.sandbox.git.layout import Repository

_STASH_NAMES = ("refs/stash", "logs/refs/stash")
_UNFINISHED_NAMES = (
    *("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "BISECT_LOG"),
    *("rebase-merge", "rebase-apply", "sequencer"),
)


def list_redundant_paths(repositories: Path, root: Path, git_dir: Path) -> list[Path]:
    """Return what to delete for an archived worktree, in order, if the real repository has it all.

    The markers stay. The next sandboxed turn creates the rest again.
    """
    directory = layout.get_directory(repositories, root)
    repository = Repository(root, git_dir / "worktrees" / root.name, git_dir, directory)
    saved = state.load_state(repository)
    if saved is None or _has_private_work(repository, saved):
        return []
    return [directory / name for name in ("state.json", "index", *layout.WRITABLE_NAMES)]


def read_root(directory: Path) -> Path | None:
    """Return the checkout of a directory in `Home.repositories`, if it has a private repository."""
    try:
        return Path(json.loads((directory / "state.json").read_bytes())["root"])
    except OSError, ValueError, KeyError:
        return None


def _has_private_work(repository: Repository, saved: state.State) -> bool:
    own_dir, common_dir = repository.private_own_dir, repository.private_common_dir
    paths = [common_dir / name for name in _STASH_NAMES]
    paths += [own_dir / name for name in _UNFINISHED_NAMES]
    worktree_names = set(os.listdir(repository.directory / "worktrees"))
    return (
        saved.has_private_refs
        or saved.private_stamp != state.compute_refs_stamp(own_dir, common_dir)
        or any(map(os.path.lexists, paths))
        or bool(worktree_names - {repository.own_dir.name})
    )
