"""Observes spares from outside the daemon."""

import contextlib

from corral.actors.journal import schema, spares
from corral.protocol.storage.home import Home
from tests.support.processes import wait_until


class SetupLog:
    """`command` is a `setup` that logs its directory, and writes HEAD to the ignored build/head."""

    def __init__(self, path):
        self._path = path
        self.command = f"mkdir -p build; git rev-parse HEAD >build/head; pwd -P >>'{path}'"

    def list_paths(self):
        return self._path.read_text().splitlines() if self._path.exists() else []

    def count_runs(self, worktree_path):
        return self.list_paths().count(worktree_path)


def limit_to_spares(command):
    """Return a `setup` that runs `command` only in a spare, whose git commands are traced."""
    return f'if [ -n "$GIT_TRACE" ]; then {command}; fi'


def list_worktree_paths(home):
    return set(map(str, home.path.glob("worktrees/*")))


def list_ready_spares(home):
    """Return the directories of the spares that a request could claim."""
    with contextlib.closing(schema.open_read_only(Home(home.path).journal)) as db:
        return [
            str(home.path / "worktrees" / spare.id)
            for spare in spares.list_spares(db)
            if spare.is_ready and not (spare.is_claimed or spare.is_abandoned)
        ]


def wait_for_spares(home, count):
    def find_spares():
        paths = list_ready_spares(home)
        return paths if len(paths) == count else None

    return wait_until(find_spares, f"{count} ready spares")
