"""Gives a sandboxed agent its settings, its login and its conversation, and nothing else."""

import glob
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from corral.actors.keeper.sandbox import logins
from corral.actors.keeper.sandbox.agent_profiles import KNOWN_PROFILES, AgentDirectory, AgentProfile
from corral.actors.keeper.sandbox.mount_table import Mount, MountTable, is_within

# How the settings of Codex, qwen and opencode name the variable that holds an API key.
_KEY_VARIABLE = re.compile(
    rb"""(?:env_key|envKey|apiKey)["']?\s*[=:]\s*["'](?:\{env:|\$\{?)?(\w+)"""
)


def locate_directories(
    profile: AgentProfile, variables: Mapping[str, str]
) -> Iterator[tuple[str, AgentDirectory]]:
    for directory in profile.directories:
        for variable, subpath in directory.locations:
            if os.path.isabs(variables.get(variable, "")):
                yield os.path.normpath(f"{variables[variable]}/{subpath}"), directory
                break


def list_user_settings(table: MountTable, variables: Mapping[str, str]) -> Iterator[str]:
    """Yield the paths of each known agent's settings, unless the user has made them writable."""
    for profile in KNOWN_PROFILES:
        for path, directory in locate_directories(profile, variables):
            if not os.path.isdir(path):
                continue
            real_path = os.path.realpath(path)
            if table.mounts.get(real_path) != Mount("write", real_path):
                yield from [path] if directory.settings else []
                yield from (f"{path}/{name}" for name in (*directory.settings, *directory.copies))


def list_key_variables(profile: AgentProfile, variables: Mapping[str, str]) -> Iterator[str]:
    for path, directory in locate_directories(profile, variables):
        for name in (*directory.settings, *directory.copies):
            if name.startswith(("config.", "settings.", "opencode.")):
                with suppress(OSError):
                    yield from map(
                        os.fsdecode, _KEY_VARIABLE.findall(Path(path, name).read_bytes())
                    )


class AgentFiles:
    def __init__(self, table: MountTable, storage: Path, projects: list[str]) -> None:
        self._table = table
        self._storage = storage  # beside those of other sandboxes
        self._projects = projects  # the directories whose entries of `.claude.json` apply
        self.logins: list[logins.LoginPaths] = []

    def mount_directory(self, path: str, directory: AgentDirectory, session_id: str | None) -> None:
        table = self._table
        path, links = table.resolve(path)
        mount = table.mounts.get(path)
        is_granted = mount and mount.kind == "write"  # by `[sandbox] write`
        if is_granted or path == "/" or os.path.islink(path):
            return
        table.mounts = links | table.mounts
        if mount and mount.kind == "private":
            private_path = mount.source
        elif mount and not (directory.logins or directory.conversation):  # it is readable already
            return
        else:
            if table.is_exposed(path) and not os.path.isdir(path):
                if not directory.conversation and not directory.logins:
                    return
                os.makedirs(path, 0o700)  # the mount point
            private_path = table.add_private(path, str(self._storage))
            self._storage.touch()  # `gc` finds it by its age
        for name in directory.settings:
            if source := self._find_source(f"{path}/{name}"):
                table.mounts[f"{path}/{name}"] = Mount("read", source)
                self._expose_linked_entries(source)
            else:
                _remove_mount_point(f"{private_path}/{name}")
        for name in directory.copies:
            if source := self._find_source(f"{path}/{name}"):
                logins.replace_file(f"{private_path}/{name}", self._read_copy(name, source))
        for name in directory.logins:
            self._add_login(f"{path}/{name}", f"{private_path}/{name}")
        if directory.conversation and session_id and re.fullmatch(r"[\w-]+", session_id):
            pattern = directory.conversation.format(id=session_id, short=session_id[:8])
            other_paths = self._storage.parent.glob(f"*/{glob.escape(Path(private_path).name)}")
            _import_conversation(pattern, [path, *map(str, other_paths)], private_path)

    def _find_source(self, path: str) -> str | None:
        source = self._table.resolve(path)[0]
        return source if os.path.exists(source) and not os.path.islink(source) else None

    def _expose_linked_entries(self, source: str) -> None:
        """A skill or a hook is often a link into a repository of dotfiles."""
        if os.path.isdir(source):
            for entry in Path(source).iterdir():
                if entry.is_symlink():
                    self._table.expose(str(entry))

    def _read_copy(self, name: str, source: str) -> bytes:
        content = Path(source).read_bytes()
        if name == ".claude.json":  # it describes every project, with its MCP servers' secrets
            with suppress(msgspec.DecodeError, AttributeError):
                state = msgspec.json.decode(content)
                state["projects"] = {
                    root: settings
                    for root, settings in state.get("projects", {}).items()
                    if any(is_within(project, root) for project in self._projects)
                }
                return msgspec.json.encode(state)
        return content

    def _add_login(self, path: str, copy_path: str) -> None:
        base_path = f"{os.path.dirname(copy_path)}.login"
        if source := self._find_source(path):
            self.logins.append((source, copy_path, base_path))
            with suppress(OSError):  # the keeper retries
                logins.synchronize_login(source, copy_path, base_path)
        elif os.path.exists(base_path):  # the user has logged out
            for stale_path in (copy_path, base_path):
                Path(stale_path).unlink(missing_ok=True)


def _remove_mount_point(path: str) -> None:
    """After the user has deleted a settings file, an empty one would be a syntax error."""
    with suppress(OSError):
        if os.lstat(path).st_size == 0:
            os.unlink(path)


def _import_conversation(pattern: str, sources: list[str], destination: str) -> None:
    """For a fork or an adopted session, copy its files from where they were written last."""
    if glob.glob(pattern, root_dir=destination):
        return
    matches = {source: glob.glob(pattern, root_dir=source) for source in sources}
    modified_at = {
        source: max(os.lstat(f"{source}/{name}").st_mtime_ns for name in names)
        for source, names in matches.items()
        if names
    }
    if not modified_at:  # the agent reports the unknown session
        return
    source = max(modified_at, key=modified_at.__getitem__)
    for name in matches[source]:
        with open(_open_below(source, name, os.O_RDONLY | os.O_NONBLOCK), "rb") as original:
            if not stat.S_ISREG((status := os.fstat(original.fileno())).st_mode):
                continue
            with open(_open_below(destination, name, os.O_WRONLY | os.O_CREAT), "wb") as copy:
                shutil.copyfileobj(original, copy)
                copy.flush()
                os.utime(copy.fileno(), ns=(0, status.st_mtime_ns))


def _open_below(root: str, subpath: str, flags: int) -> int:
    """Open a file without following a link below `root`. O_CREAT also creates its parents."""
    *parents, name = subpath.split("/")
    with ExitStack() as stack:
        stack.callback(os.close, fd := os.open(root, os.O_PATH))
        for parent in parents:
            if flags & os.O_CREAT:
                with suppress(FileExistsError):
                    os.mkdir(parent, 0o700, dir_fd=fd)
            fd = os.open(parent, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            stack.callback(os.close, fd)
        return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=fd)
