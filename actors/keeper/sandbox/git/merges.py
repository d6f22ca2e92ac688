"""A merge, cherry-pick or revert that the user has begun, and that sandboxed work may conclude."""

import os
import shutil

from corral.actors.keeper.sandbox.git import state
from corral.actors.keeper.sandbox.git.layout import Repository
from corral.actors.keeper.sandbox.git.state import State

_FILE_NAMES = ("MERGE_HEAD", "MERGE_MODE", "MERGE_MSG", "CHERRY_PICK_HEAD", "REVERT_HEAD")


def import_state(repository: Repository, current: State) -> None:
    stamp = _compute_stamp(repository)
    if stamp == current.merge_stamp:
        return
    current.merge_stamp = stamp
    for name in _FILE_NAMES:
        source, target = repository.own_dir / name, repository.private_own_dir / name
        if source.exists():  # a rename follows no link that the sandbox has put at `target`
            shutil.copyfile(source, repository.directory / "draft").replace(target)
        else:
            target.unlink(missing_ok=True)


def clear_concluded(repository: Repository, current: State) -> None:
    """After a commit has left the sandbox, as `git commit` would have."""
    if _compute_stamp(repository) == current.merge_stamp:
        for name in _FILE_NAMES:
            if not os.path.lexists(repository.private_own_dir / name):
                (repository.own_dir / name).unlink(missing_ok=True)
        current.merge_stamp = _compute_stamp(repository)


def _compute_stamp(repository: Repository) -> str:
    return state.compute_stamp(repository.own_dir / name for name in _FILE_NAMES)
