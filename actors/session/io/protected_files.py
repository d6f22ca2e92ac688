"""Finds the paths of an edit that could later run commands or grant permissions."""

import logging
import os
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from corral.actors.keeper.process_tree import read_proc
from corral.actors.session.protected_paths import has_protected_name, is_protected_parent
from corral.protocol.storage.home import Home

GIT_TIMEOUT_S = 10
# Each names a start-up file, or a directory of settings.
_LOCATION_VARIABLES = (
    *("BASH_ENV", "PYTHONSTARTUP", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM"),
    *("CLAUDE_CONFIG_DIR", "CODEX_HOME", "OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR"),
    *("GEMINI_CLI_SYSTEM_SETTINGS_PATH", "NPM_CONFIG_USERCONFIG", "PIP_CONFIG_FILE"),
)
logger = logging.getLogger("corral")


def find_protected_paths(
    paths: Mapping[str, str], cwd: str, home: Home, agent_pid: int
) -> tuple[str, ...]:
    """Return the protected values of `paths`, which maps requested paths to resolved ones."""
    directories = {Path(cwd), *Path(cwd).parents}
    directories.update(parent for path in paths.values() for parent in Path(path).parents)
    try:
        roots = {directory for directory in directories if _is_repository(directory)}
        locations = _find_locations(Path(cwd), directories, roots, home, _read_environ(agent_pid))
        return tuple(
            resolved
            for requested, resolved in paths.items()
            if any(_is_protected_by_name(Path(path), cwd, roots) for path in (requested, resolved))
            or _is_overlapping(resolved, locations)
            or _has_other_hard_links(resolved)
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        logger.warning(
            "Treating all files in %s as protected, since listing failed: %s", cwd, error
        )
        return tuple(paths.values())


def _is_protected_by_name(path: Path, cwd: str, roots: set[Path]) -> bool:
    """Names above the repository do not count: a worktree may be under `.claude`."""
    root = next((parent for parent in (Path(cwd), *Path(cwd).parents) if parent in roots), None)
    if root and path.is_relative_to(root):
        path = path.relative_to(root.parent)
    return has_protected_name(str(path)) or is_protected_parent(path.name)


def _is_overlapping(path: str, locations: set[str]) -> bool:
    """A parent counts too, since moving a directory there replaces the location."""
    folded_path = os.path.join(path.casefold(), "")
    return any(
        folded_path.startswith(location) or location.startswith(folded_path)
        for location in locations
    )


def _has_other_hard_links(path: str) -> bool:
    return os.path.isfile(path) and os.stat(path).st_nlink > 1


def _is_repository(directory: Path) -> bool:
    return os.path.lexists(directory / ".git") or all(
        os.path.lexists(directory / name) for name in ("HEAD", "objects", "refs")
    )


def _read_environ(pid: int) -> dict[str, str]:
    """The daemon's environment substitutes for that of a process that cannot be read."""
    entries = os.fsdecode(read_proc(pid, "environ")).split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry) or dict(os.environ)


def _find_locations(
    cwd: Path, directories: set[Path], roots: set[Path], home: Home, environ: Mapping[str, str]
) -> set[str]:
    """Protected files and directories of any name: resolved, case-folded and ending in `/`."""
    user_directory = Path(environ.get("HOME") or os.path.expanduser("~"))
    locations = [home.config, home.state, home.archives]
    locations += [Path(environ[name]) for name in _LOCATION_VARIABLES if environ.get(name)]
    if environ.get("ENV", "").startswith("/"):  # sh's start-up file, unlike `ENV=test`
        locations.append(Path(environ["ENV"]))
    if other_home := environ.get("CORRAL_HOME"):
        locations += [Path(other_home, "config.toml"), Path(other_home, "state")]
    if config_directory := environ.get("XDG_CONFIG_HOME"):
        locations += _scan_protected_entries(Path(config_directory), ".config/")
    for directory in directories | {user_directory}:
        locations += _scan_protected_entries(directory)
    for root in roots or {cwd}:
        locations += _find_git_locations(root, root in roots, user_directory, environ)
    # Entries of a hooks directory are often links to scripts in the working tree.
    links = [
        Path(entry)
        for location in locations
        for entry in _list_directory(location)
        if entry.is_symlink()
    ]
    resolved = {os.path.realpath(cwd / location) for location in locations + links}
    return {os.path.join(location.casefold(), "") for location in resolved}


def _list_directory(directory: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(directory))
    except OSError:  # missing, unreadable or not a directory
        return []


def _scan_protected_entries(directory: Path, prefix: str = "") -> Iterator[Path]:
    """The links with protected names in `directory`, and those directly inside such entries."""
    for entry in _list_directory(directory):
        if has_protected_name(prefix + entry.name):
            children = (child for child in _list_directory(Path(entry)) if child.is_symlink())
            yield from map(Path, [entry] if entry.is_symlink() else children)
        elif is_protected_parent(entry.name) and prefix.count("/") < 2:
            yield from _scan_protected_entries(Path(entry), f"{prefix}{entry.name}/")


def _find_git_locations(
    root: Path, is_repository: bool, user_directory: Path, environ: Mapping[str, str]
) -> Iterator[Path]:
    """Git's directories, hooks and config files, including missing or inactive includes."""
    git_environ = {name: value for name, value in environ.items() if name.startswith("GIT_CONFIG_")}
    git_environ["HOME"] = str(user_directory)
    git_environ["XDG_CONFIG_HOME"] = environ.get("XDG_CONFIG_HOME", "")
    git_environ["PATH"] = os.environ.get("PATH", os.defpath)  # the agent can write to its own

    def run_git(*arguments: str) -> str:
        argv = ("git", "-c", "safe.directory=*", *arguments)
        try:
            output = subprocess.check_output(
                argv, cwd=root, env=git_environ, stderr=subprocess.DEVNULL, timeout=GIT_TIMEOUT_S
            )
        except FileNotFoundError:
            if is_repository:
                raise
            return ""
        return os.fsdecode(output)

    def expand_user(value: str) -> Path:
        return user_directory / value[2:] if value[:2] == "~/" else Path(os.path.expanduser(value))

    if is_repository:
        for line in run_git("rev-parse", "--git-dir", "--git-common-dir").splitlines():
            yield from (root / line, root / line / "hooks")
    sources: list[tuple[str, ...]] = [()]
    for source in sources:
        fields = run_git("config", *source, "--list", "--show-origin", "--null").split("\0")
        for origin, entry in zip(fields[::2], fields[1::2], strict=False):
            key, _, value = entry.partition("\n")
            config_file = root / origin.removeprefix("file:")
            if origin.startswith("file:"):
                yield config_file
            if value and key in ("core.hookspath", "core.fsmonitor", "init.templatedir"):
                yield root / expand_user(value)
            elif value and key.startswith(("include.", "includeif.")) and key.endswith(".path"):
                included_file = config_file.parent / expand_user(value)
                yield included_file
                included_source = ("--file", os.path.realpath(included_file))
                if os.path.isfile(included_file) and included_source not in sources:
                    sources.append(included_source)
