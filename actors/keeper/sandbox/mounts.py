"""Decides which of the host's files a sandbox sees. docs/sandbox.md lists the result."""

import glob
import os
import stat
import sys
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from corral.actors.keeper.sandbox.git.layout import PROJECT_FILE_NAME
from corral.actors.keeper.sandbox.mount_table import Mount, MountTable, is_within, list_parents
from corral.actors.keeper.worktree_paths import list_links
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.config.settings_paths import AGENT_SETTINGS_PATHS
from corral.protocol.git_files import find_git_directories
from corral.protocol.messages.keepers import Confinement
from corral.protocol.storage.home import Home

_SYSTEM_PATHS = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/etc", "/opt", "/sys"),
    *("/nix/store", "/gnu/store", "/run/current-system", "/etc/localtime"),
    "/var/lib/ca-certificates",
)
# They name directories in which programs expect to write.
_DIRECTORY_VARIABLES = (
    *("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
)
# The project settings of the known agents, which a sandbox cannot create either. opencode does not
# start if `opencode.json` is a directory, and git would list a placeholder that is a file.
_RESERVED_SETTINGS_PATHS = (
    *(".agents", ".claude", ".codex", ".gemini", ".mcp.json", ".opencode", ".qwen"),
    *(".github/copilot", ".github/hooks", ".github/mcp.json"),
)
_ETC_SCAN_INTERVAL_S = 10
_PACKAGE_DIRECTORY = Path(__file__).absolute().parents[3]


def add_granted_paths(table: MountTable, confinement: Confinement, root: str, home: Home) -> None:
    """This comes first, since what the work may write decides which links are followed."""
    sandbox, config_directory = confinement.sandbox, os.path.realpath(home.config.parent)
    real_paths = (root, *confinement.add_dir)
    for path in (confinement.workspace, *real_paths):
        if os.path.realpath(path) != path or not is_within(confinement.workspace, root):
            raise make_error(f"{path} has been replaced by a symbolic link. Restore the directory.")
    table.untrusted_directories += real_paths
    table.untrusted_directories += map(os.path.realpath, (*sandbox.write, str(home.worktrees)))
    for path in (*real_paths, *sandbox.write, *sandbox.read):
        real_path = path if path in real_paths else table.resolve(path)[0]
        if is_within(real_path, os.path.realpath(home.state)) or real_path == config_directory:
            raise make_error(f"{path} is part of corral's state. Name another directory.")
        if path in sandbox.write and not os.path.lexists(real_path):
            os.makedirs(real_path)
        if path in real_paths and not os.path.exists(path):
            continue  # the keeper reports a missing workspace
        if path in real_paths or (path in sandbox.write and table.add_links(path)):
            table.mounts[real_path] = Mount("write", real_path)
        elif not table.is_writable(real_path) and table.add_links(path):
            table.mounts[real_path] = Mount("read", real_path)
    if table.is_writable(config_directory):  # only what exists can be hidden
        os.makedirs(config_directory, exist_ok=True)


def add_system(table: MountTable, user_home: str, variables: Mapping[str, str]) -> None:
    for path in _SYSTEM_PATHS:
        table.expose(path)
    for path in ("/tmp", "/var/tmp", user_home):
        if path not in table.mounts and path != "/" and not table.is_writable(path):
            table.add_private(path)
    for path in filter(os.path.isabs, (variables.get(name, "") for name in _DIRECTORY_VARIABLES)):
        table.add_links(path)
        real_path = table.resolve(path)[0]
        if not (real_path in table.mounts or real_path == "/" or table.is_exposed(real_path)):
            table.add_private(real_path)


def protect_programs(table: MountTable, confinement: Confinement, root: str, home: Home) -> None:
    """Make the writable files read-only that would later run outside the sandbox."""
    directories = {*confinement.add_dir, *confinement.sandbox.write} - {root}
    paths = [f"{path}/{name}" for path in directories for name in (".git", PROJECT_FILE_NAME)]
    # A rebase must be able to replace a worktree's settings, which no unconfined agent will load.
    projects = {os.path.realpath(path) for path in directories if os.path.lexists(f"{path}/.git")}
    if not is_within(root, os.path.realpath(home.worktrees)):
        parents = (confinement.workspace, *list_parents(confinement.workspace))
        projects.update(path for path in parents if is_within(path, root))
    for project in sorted(projects):
        _reserve_missing_settings(table, project)
    paths += [f"{path}/{name}" for path in directories | projects for name in AGENT_SETTINGS_PATHS]
    protect_with_targets(table, paths)
    # In a checkout of corral, the subpackages are links.
    packages = (f"{_PACKAGE_DIRECTORY}/{name}" for name in ("", "actors", "protocol"))
    for path in (sys.prefix, sys.base_prefix, *packages):
        table.protect(os.path.realpath(path))


def protect_with_targets(table: MountTable, paths: Iterable[str]) -> None:
    """Make read-only what `paths` lead to, and the targets of the links directly in them."""
    for path in map(os.path.realpath, filter(os.path.exists, paths)):
        if path not in table.missing_settings:
            for target in (path, *map(os.fsdecode, list_links(os.fsencode(path)).values())):
                if table.is_writable(target):
                    table.protect(target)


def _reserve_missing_settings(table: MountTable, project: str) -> None:
    if not (os.path.isdir(project) and table.is_writable(project)):
        return
    if not os.access(project, os.W_OK) and os.stat(project).st_uid != os.geteuid():
        return
    for path in (f"{project}/{name}" for name in _RESERVED_SETTINGS_PATHS):
        if link := next(filter(os.path.islink, (os.path.dirname(path), path)), None):
            raise make_error(
                f"{link} is a symbolic link, which the sandbox could replace with settings that "
                "run outside it. Use --worktree, or replace the link with a copy."
            )
        try:
            is_missing = not os.listdir(path)  # it may be another sandbox's placeholder
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            if os.path.isfile(parent := os.path.dirname(path)):
                table.protect(parent)
        if is_missing:
            table.missing_settings[path] = project


def mount_projects(table: MountTable) -> None:
    """Keep placeholders' projects from being renamed. This follows all that makes one read-only."""
    for path, project in list(table.missing_settings.items()):
        if path in table.mounts or table.find_mount(path)[1].kind not in ("write", "reserved"):
            del table.missing_settings[path]
        else:
            table.mounts.setdefault(project, Mount("write", project))


def list_other_checkouts(
    root: str, user_home: str, excluded_names: Container[str] = ()
) -> list[str]:
    """Return the main checkout of the repository at `root`, and its linked worktrees."""
    git_directory = os.path.realpath(find_git_directories(root)[1])
    checkouts = [git_directory.removesuffix("/.git")] if git_directory.endswith("/.git") else []
    for path in glob.glob(f"{glob.escape(git_directory)}/worktrees/*/gitdir"):
        if path.split("/")[-2] not in excluded_names and os.path.isfile(path):
            link = os.fsdecode(Path(path).read_bytes().rstrip(b"\n"))
            checkouts.append(os.path.realpath(f"{os.path.join(os.path.dirname(path), link)}/.."))
    return [path for path in checkouts if path != root and not is_within(user_home, path)]


def list_corral_paths(home: Home) -> list[str]:
    return [*map(os.path.realpath, (home.state, home.config, home.worktrees, home.archives))]


def list_root_secrets() -> list[str]:
    """Return what only its owner can read. Root needs no capability for its own files."""
    return _scan_etc(int(time.monotonic() / _ETC_SCAN_INTERVAL_S))


@lru_cache(1)
def _scan_etc(interval_index: int) -> list[str]:
    """`interval_index` is only the cache key."""
    return list(_find_unreadable_paths("/etc"))


def _find_unreadable_paths(directory: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.is_symlink():
                    continue
                if not entry.stat().st_mode & stat.S_IROTH and entry.stat().st_size:
                    yield entry.path
                elif entry.is_dir():
                    yield from _find_unreadable_paths(entry.path)


def list_host_sockets() -> Iterator[str]:
    """A read-only mount does not prevent a connection to a socket in it."""
    lines = Path("/proc/net/unix").read_bytes().splitlines()
    for name in {line.partition(b" /")[2] for line in lines}:
        if Path(path := os.fsdecode(b"/" + name)).is_socket():
            yield os.path.realpath(path)


def make_error(reason: str) -> CorralError:
    return CorralError(ErrorCode.SANDBOX_UNAVAILABLE, f"Cannot create the sandbox: {reason}")
