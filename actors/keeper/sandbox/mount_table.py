"""The mounts of one sandbox, by path, and their translation into bubblewrap's arguments.

Sandboxed work can create symbolic links and rename directories wherever it may write, and
bubblewrap resolves paths outside the sandbox. So no link in a writable directory is followed, and
every writable parent of a mount point becomes a mount point too, which cannot be renamed.
"""

import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Literal, NamedTuple

from corral.actors.keeper.sandbox.mount_check import FileId, get_real_file_id

_MAX_LINKS = 40  # as in Linux
_BIND_OPTIONS = {"read": "--ro-bind-try", "write": "--bind", "private": "--bind"}


class Mount(NamedTuple):
    # "private": a writable directory of this sandbox. "hidden": empty and read-only.
    # "reserved": only the mount point, for `extra_arguments`.
    kind: Literal["read", "write", "private", "hidden", "link", "reserved"]
    source: str = ""  # a real path, or a link's target


def is_within(path: str, *directories: str) -> bool:
    """Whether `path` is one of `directories` or below it. All must be normalized."""
    return path in directories or not set(directories).isdisjoint(list_parents(path))


@lru_cache(4096)
def list_parents(path: str) -> tuple[str, ...]:
    """Return the innermost first."""
    parent = os.path.dirname(path)
    return () if parent == path else (parent, *list_parents(parent))


def create_private_directory(storage: str, path: str) -> str:
    """Return the directory in `storage` that appears at `path`. No sandbox sees `storage`."""
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
    directory = f"{storage}/{os.path.basename(path).lstrip('.')[:40]}-{digest}"
    os.makedirs(directory, 0o700, exist_ok=True)
    return directory


class MountTable:
    def __init__(self, storage: str) -> None:
        self.mounts: dict[str, Mount] = {}  # by real path
        self.extra_arguments: list[str] = []  # they follow those for `mounts`
        self.untrusted_directories: list[str] = []  # sandboxed work may have written their links
        # The path of each placeholder (see placeholders.py), and its project's directory.
        self.missing_settings: dict[str, str] = {}
        self._storage = storage
        self._plain_paths: set[str] = set()  # known to be no link, where no sandbox can make one

    def resolve(self, path: str) -> tuple[str, dict[str, Mount]]:
        """Return the real path and the links that lead to it. An untrusted link ends the search."""
        resolved, links = "/", dict[str, Mount]()
        remaining, link_count = path.split("/")[::-1], 0
        while remaining and link_count < _MAX_LINKS:
            if not (name := remaining.pop()):
                continue
            resolved = os.path.normpath(f"{resolved.rstrip('/')}/{name}")
            if resolved in self._plain_paths:
                continue
            try:
                target = os.readlink(resolved)
            except OSError as error:
                is_trusted = not is_within(resolved, *self.untrusted_directories)
                if error.errno == errno.EINVAL and is_trusted:
                    self._plain_paths.add(resolved)
                continue
            if is_within(os.path.dirname(resolved), *self.untrusted_directories):
                break
            links[resolved] = Mount("link", target)
            link_count += 1
            resolved = "/" if target.startswith("/") else os.path.dirname(resolved)
            remaining += target.split("/")[::-1]
        return resolved, links

    def add_links(self, path: str) -> str | None:
        """Make `path` lead to its real path, and return that. None if it cannot be mounted."""
        real_path, links = self.resolve(path)
        try:
            if stat.S_ISLNK(os.lstat(real_path).st_mode):
                return None
        except OSError:
            return None
        if links:
            self.mounts = links | self.mounts
        return real_path

    def expose(self, path: str) -> None:
        """Make `path` readable, if it exists. What is writable stays so."""
        if (real_path := self.add_links(path)) and not self.is_exposed(real_path):
            self.mounts.setdefault(real_path, Mount("read", real_path))

    def protect(self, path: str) -> None:
        """Make `path` read-only, if it is in a writable directory and has no mount of its own."""
        if (real_path := self.add_links(path)) and self.is_writable(real_path):
            self.mounts.setdefault(real_path, Mount("read", real_path))

    def hide(self, paths: Iterable[str]) -> None:
        """Hide each real path, except for the mounts at and below it."""
        parents = {parent for path in self.mounts for parent in list_parents(path)}
        for path in sorted(paths):
            if (path in parents or self.is_exposed(path)) and os.path.exists(path):
                self.mounts.setdefault(path, Mount("hidden"))

    def add_private(self, path: str, storage: str | None = None) -> str:
        """Mount a private directory at the real path `path`, and return its source."""
        source = create_private_directory(storage or self._storage, path)
        self.mounts[path] = Mount("private", source)
        return source

    def add_arguments(self, arguments: list[str]) -> None:
        """Add mounts whose caller takes care of the mount points below the outermost ones."""
        self.extra_arguments += arguments
        for option, source, path in zip(arguments, arguments[1:], arguments[2:], strict=False):
            is_mount = option.startswith(("--bind", "--ro-bind"))
            if is_mount and self.find_mount(path)[1].kind != "reserved":
                self.mounts[path] = Mount("reserved", source)

    def find_mount(self, path: str) -> tuple[str, Mount]:
        """Return the innermost mount that is at `path` or contains it, with its path."""
        for candidate in (path, *list_parents(path)):
            if (mount := self.mounts.get(candidate)) and mount.kind != "link":
                return candidate, mount
        return "/", Mount("hidden")

    def is_exposed(self, path: str) -> bool:
        mount_path, mount = self.find_mount(path)
        return mount.kind in ("read", "write") and mount.source == mount_path

    def is_writable(self, path: str) -> bool:
        return self.find_mount(path)[1].kind == "write"

    def mount_parents(self) -> None:
        """Make each writable parent of a mount point a mount point too."""
        for path in sorted(self.mounts):
            self._mount_parents(path)

    def identify_sources(self) -> dict[str, FileId]:
        """Return the id of each source that could be swapped. Drop the mounts that add nothing."""
        file_ids = {}
        for path, (kind, source) in list(self.mounts.items()):
            parent_path, parent = self.find_mount(os.path.dirname(path))
            if path != "/" and (kind, source) == ("read", path) and parent == ("read", parent_path):
                del self.mounts[path]  # it is redundant, and each mount delays the start
            elif source == path and is_within(path, *self.untrusted_directories):
                if file_id := get_real_file_id(path):
                    file_ids[path] = file_id
                elif kind == "read":
                    del self.mounts[path]
                else:
                    raise OSError(errno.ENOENT, "Missing, or replaced by a symbolic link", path)
        return file_ids

    def build_arguments(self) -> list[str]:
        """Also create the mount points and links that lie in private directories."""
        arguments, hidden_directories = [], []
        for path, (kind, source) in sorted(self.mounts.items()):
            parent = self.find_mount(os.path.dirname(path))[1]
            if parent.kind == "private":
                _create_entry(f"{parent.source}/{os.path.basename(path)}", Mount(kind, source))
            if kind == "link":
                arguments += ["--symlink", source, path] if parent.kind == "hidden" else []
            elif kind in _BIND_OPTIONS:
                arguments += [_BIND_OPTIONS[kind], source, path]
            elif kind == "hidden" and os.path.isdir(path):
                arguments += ["--tmpfs", path]
                hidden_directories.append(path)
            elif kind == "hidden":
                arguments += ["--ro-bind", os.devnull, path]
        arguments += [*self.extra_arguments, "--dir", "/proc", "--dir", "/dev"]
        for path in (*hidden_directories, "/"):
            arguments += ["--remount-ro", path]
        return arguments

    def _mount_parents(self, path: str) -> None:
        mount_path, mount = self.find_mount(os.path.dirname(path))
        for parent in list_parents(path):
            if parent == mount_path:
                break
            if mount.kind == "private":
                self.add_private(parent)
            elif mount.kind == "write" and self.mounts[path].kind != "link":
                self.mounts[parent] = Mount("write", parent)


def _create_entry(path: str, mount: Mount) -> None:
    """Create a link or a mount point, in place of anything else that is at `path`."""
    is_directory = mount.kind == "hidden" or os.path.isdir(mount.source)
    with suppress(FileNotFoundError):
        mode = os.lstat(path).st_mode
        if mount.kind == "link":
            if stat.S_ISLNK(mode) and os.readlink(path) == mount.source:
                return
        elif stat.S_ISDIR(mode) if is_directory else stat.S_ISREG(mode):
            return
        shutil.rmtree(path) if stat.S_ISDIR(mode) else os.unlink(path)
    if mount.kind == "link":
        os.symlink(mount.source, path)
    elif is_directory:
        os.mkdir(path)
    else:
        os.mknod(path)
