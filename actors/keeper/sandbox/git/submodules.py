"""Submodules. The user's own `git status` enters each one, and obeys its configuration."""

import dataclasses
from collections.abc import Iterator

from corral.actors.keeper.sandbox.git import commands, index, state
from corral.actors.keeper.sandbox.git.layout import Repository


def list_directories(repository: Repository, listing: str) -> Iterator[str]:
    """Yield those of the submodules in `listing`, from `read_index`, and of their submodules."""
    if f" {index.SUBMODULE_MODE} " not in listing:
        return
    for entry, _, name in (line.partition("\t") for line in listing.split("\0")[:-1]):
        if index.is_submodule([entry]):
            yield str(path := repository.root / name)
            if path.resolve() != path:
                continue
            submodule = dataclasses.replace(repository, root=path, own_dir=path / ".git")
            if (path / ".gitmodules").exists() and submodule.own_dir.exists():
                git = commands.make_real_git(submodule, {})
                yield from list_directories(submodule, state.read_index(git))


def find_unreviewed(real_git: commands.GitCommand, changes: index.Changes) -> index.Changes:
    """Return the changes to submodules that sandboxed work has added, now or earlier.

    No mount protects such a path from a running sandbox, which can put a `.git` there at any time.
    """
    changes = {path: change for path, change in changes.items() if index.is_submodule(change[1])}
    if not changes:
        return {}
    entries = real_git.run("ls-files", "-z", "-v", "--stage").split("\0")[:-1]
    reviewed_paths = {
        path
        for entry, _, path in (line.partition("\t") for line in entries)
        if index.is_submodule([entry]) and entry[0].isupper()  # lower case is assume-unchanged
    }
    return {path: change for path, change in changes.items() if path not in reviewed_paths}
