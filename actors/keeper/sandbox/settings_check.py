"""Keeps an agent without a sandbox from loading settings that sandboxed work may have written."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from corral.actors.keeper.sandbox.git import layout
from corral.actors.keeper.sandbox.git.settings_marker import SettingsMarker, read_marker
from corral.actors.keeper.sandbox.mounts import list_other_checkouts
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.config.settings_paths import AGENT_SETTINGS_PATHS
from corral.protocol.storage.home import Home


def require_reviewed_settings(cwd: str, home: Home) -> None:
    """An agent loads the settings of `cwd` and of its parents."""
    for marker, root, directory in _list_markers(cwd, home):
        if path := next(_find_unreviewed(marker, root, directory), None):
            raise CorralError(
                ErrorCode.UNTRUSTED_SETTINGS,
                f"Sandboxed work may have written or committed {path}, which can name programs "
                "that this agent would run outside the sandbox. Add --sandbox, or review the "
                f"agent settings in {root} and then delete {marker.path}",
            )


def require_reviewed_nested_skills(cwd: str, home: Home) -> None:
    """Check each directory below `cwd` that has skills of Claude Code's. This walks the tree.

    Its interactive program runs the hooks and the inline commands of such skills. With `--print`
    it runs neither and ignores their `allowed-tools`, so a turn does not need this check.
    """
    if any(_list_markers(cwd, home)):
        for directory, _, _ in os.walk(cwd):
            if os.path.exists(f"{directory}/.claude/skills"):
                require_reviewed_settings(directory, home)


def _list_markers(cwd: str, home: Home) -> Iterator[tuple[SettingsMarker, Path, Path]]:
    """Yield each marker that covers `cwd`, its root, and the counterpart of `cwd` in that root."""
    for directory in _list_source_directories(Path(cwd).resolve(), home):
        for root in (directory, *directory.parents):
            if marker := read_marker(layout.get_directory(home.repositories, root)):
                yield marker, root, directory


def _list_source_directories(cwd: Path, home: Home) -> list[Path]:
    """A worktree of corral's has the commits, and may have the files, of the user's checkouts."""
    worktrees = home.worktrees.resolve()
    if worktrees not in cwd.parents:
        return [cwd]
    name, *parts = cwd.relative_to(worktrees).parts
    own_names = set(os.listdir(worktrees))
    checkouts = list_other_checkouts(str(worktrees / name), str(Path.home()), own_names)
    return [cwd, *(Path(checkout, *parts) for checkout in checkouts)]


def _find_unreviewed(marker: SettingsMarker, root: Path, cwd: Path) -> Iterator[Path]:
    relative_cwd = cwd.relative_to(root)
    for directory in (relative_cwd, *relative_cwd.parents):
        for path in (directory / name for name in AGENT_SETTINGS_PATHS):
            for committed_path in map(Path, marker.committed):
                if committed_path.is_relative_to(path) or path.is_relative_to(committed_path):
                    yield root / committed_path
            if str(path) not in marker.protected:
                yield from _find_changed(root / path, marker.since_ns, set())


def _find_changed(path: Path, since_ns: int, visited: set[Path]) -> Iterator[Path]:
    """Yield what has changed at or below `path`. It follows links, as an agent does."""
    if not path.exists() or (real_path := path.resolve()) in visited:
        return
    visited.add(real_path)
    is_placeholder = False
    with suppress(NotADirectoryError, PermissionError):  # a chmod changes the ctime too
        is_placeholder = not (entries := [*path.iterdir()])
        for entry in entries:
            yield from _find_changed(entry, since_ns, visited)
    if not is_placeholder and max(path.lstat().st_ctime_ns, path.stat().st_ctime_ns) >= since_ns:
        yield path
