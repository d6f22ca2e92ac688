"""Redirects environment variables from a repository's other checkouts into a corral worktree.

Without this, a command in the worktree would run and test the caller's checkout.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
lazy import glob
lazy import shlex
lazy import zlib

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.os_errors import get_advice
from corral.protocol.git_files import find_git_directories

# Variables for a user's settings, credentials or temporary files, which are never mapped.
_UNMAPPED_NAMES = (
    rb"HOME|SHELL|TMPDIR|(CORRAL|XDG|GIT|SSH|SSL|CLAUDE|CODEX|GEMINI|OPENCODE)_.*"
    rb"|.*_(CREDENTIALS|CREDENTIALS_FILE|CA_CERTS|CA_BUNDLE)"
)
# An absolute path after a separator, a compiler's option such as -I, or a URL's two slashes.
_EMBEDDED_PATH = rb"""(^//+(?=/)|[\s=,;"']|(?:^|\s)-[A-Za-z])(/[^\s,;"']+)"""
_MAX_FILE_BYTES = 1 << 20
# How the import hooks of setuptools, and of the `editables` library, pair a module with its path.
_MODULE_AND_PATH = rb"""['"]([\w.]+)['"][:,] \[?(['"])(/.*?)\2"""
# Relative to the parent of `shims`: the Python versions of pyenv, and those of asdf and mise.
_SHIMMED_PREFIXES = (b"/versions/*", b"/installs/python/*")
_SHIMS_NAME = b"corral-shims"


def find_worktree(cwd: str, worktrees_directory: str) -> Worktree | None:
    """Return the corral worktree that contains `cwd`, if any."""
    if not cwd.startswith(f"{worktrees_directory}/"):
        return None
    name = cwd.removeprefix(f"{worktrees_directory}/").partition("/")[0]
    root = os.fsencode(f"{worktrees_directory}/{name}")
    git_directory = _find_common_git_directory(root)
    return Worktree(root, git_directory) if git_directory else None


class Worktree:
    """Caches what it reads from the file system, so an instance serves one launch."""

    def __init__(self, root: bytes, git_directory: bytes) -> None:
        self._root = root
        self._git_directory = git_directory
        self._find_checkout = cache(self._search_ancestors)

    def map_environment(self, environ: dict[bytes, bytes], explicit_names: set[bytes]) -> None:
        for name in _list_mappable_names(environ, explicit_names):
            environ[name] = self._map_value(environ[name])
        if b"PYTHONPATH" not in explicit_names:
            self._shadow_editable_installs(environ)
        if b"PATH" in environ and b"PATH" not in explicit_names:
            self._shadow_linked_programs(environ)

    def drop_from_environment(
        self, environ: dict[bytes, bytes], explicit_names: set[bytes]
    ) -> None:
        """Remove paths into other checkouts: mapped, they could run an untrusted commit's files."""
        for name in _list_mappable_names(environ, explicit_names):
            entries = environ[name].split(b":")
            kept_entries = [entry for entry in entries if self._map_value(entry) == entry]
            if kept_entries == entries:
                continue
            if kept_entries and name.endswith((b"PATH", b"_DIRS")):
                environ[name] = b":".join(kept_entries)
            else:
                del environ[name]

    def _shadow_editable_installs(self, environ: dict[bytes, bytes]) -> None:
        """Python searches PYTHONPATH before the directories that site-packages refers to."""
        entries = environ[b"PYTHONPATH"].split(b":") if environ.get(b"PYTHONPATH") else []
        for path in _list_import_roots(environ, self._root):
            if (mapped_path := self._map_path(path)) != path and mapped_path not in entries:
                entries.append(mapped_path)
                environ[b"PYTHONPATH"] = b":".join(entries)

    def _shadow_linked_programs(self, environ: dict[bytes, bytes]) -> None:
        """Put shims before programs that are symlinks into a checkout, as after `npm link`."""
        entries = []
        for directory in environ[b"PATH"].split(b":"):
            if os.path.basename(os.path.dirname(directory)) == _SHIMS_NAME:
                continue  # the shims of the caller's own worktree
            is_own = directory.startswith(self._root + b"/")  # `setup` may share tools by links
            links = {} if is_own else list_links(directory)
            targets = {
                name: mapped_path
                for name, path in links.items()
                if self._find_checkout(os.path.dirname(path))
                and (mapped_path := self._map_path(path)) != path
            }
            if targets:
                entries.append(_write_shims(self._root, directory, targets))
            entries.append(directory)
        environ[b"PATH"] = b":".join(entries)

    def _map_value(self, value: bytes) -> bytes:
        return b":".join(map(self._map_entry, value.split(b":")))

    def _map_entry(self, entry: bytes) -> bytes:
        if entry.startswith(b"/") and not entry.startswith(b"//"):  # "//" starts a URL's host
            entry = self._map_path(entry)
        return re.sub(_EMBEDDED_PATH, lambda match: match[1] + self._map_path(match[2]), entry)

    def _map_path(self, path: bytes) -> bytes:
        normalized_path = os.path.normpath(path)
        checkout = self._find_checkout(normalized_path)
        if checkout is None:  # a symbolic link may lead into one
            normalized_path = os.path.realpath(path)
            checkout = self._find_checkout(normalized_path)
        if checkout is None or checkout == self._root:
            return path
        suffix = normalized_path.removeprefix(checkout.rstrip(b"/"))
        mapped_path = self._root + suffix + b"/" * path.endswith(b"/")
        if suffix.split(b"/")[1:2] == [b".git"]:
            return path
        # A repository of dotfiles contains everything that its user has installed.
        is_home = Path.home().is_relative_to(os.fsdecode(checkout))
        return path if is_home and not os.path.lexists(mapped_path) else mapped_path

    def _search_ancestors(self, path: bytes) -> bytes | None:
        """Return the innermost checkout of this repository that is `path` or contains it."""
        if _find_common_git_directory(path) == self._git_directory:
            return path
        parent = os.path.dirname(path)
        return None if parent == path else self._find_checkout(parent)


def _list_mappable_names(environ: dict[bytes, bytes], explicit_names: set[bytes]) -> list[bytes]:
    return [
        name
        for name, value in environ.items()
        if b"/" in value and name not in explicit_names and not re.fullmatch(_UNMAPPED_NAMES, name)
    ]


def _find_common_git_directory(checkout: bytes) -> bytes | None:
    """As `git rev-parse --git-common-dir` would, but only at the root of a checkout."""
    if not os.path.lexists(os.path.join(checkout, b".git")):
        return None
    shared_directory = os.fsencode(find_git_directories(os.fsdecode(checkout))[1])
    return os.path.realpath(shared_directory) if os.path.isdir(shared_directory) else None


def _list_import_roots(environ: dict[bytes, bytes], project_root: bytes) -> Iterator[bytes]:
    """Yield the source directories that Python imports through editable installs."""
    for prefix in dict.fromkeys(_list_prefixes(environ, project_root)):
        for directory in glob.glob(glob.escape(prefix) + b"/lib*/python*/*-packages"):
            with suppress(PermissionError, FileNotFoundError, NotADirectoryError):
                for name in sorted(os.listdir(directory)):
                    yield from _read_import_roots(directory, name)


def _list_prefixes(environ: dict[bytes, bytes], project_root: bytes) -> Iterator[bytes]:
    """Yield the prefixes of the active, project, first-on-PATH and user environments."""
    yield from filter(None, map(environ.get, (b"VIRTUAL_ENV", b"CONDA_PREFIX")))
    yield from (project_root + name for name in (b"/.venv", b"/venv"))
    directories = [os.path.normpath(path) for path in environ.get(b"PATH", b"").split(b":")]
    for name in (b"python", b"python3"):
        paths = (os.path.join(directory, name) for directory in directories)
        if (path := next(filter(os.path.isfile, paths), None)) and os.path.isabs(path):
            yield from _list_interpreter_prefixes(path)
    yield environ.get(b"PYTHONUSERBASE") or environ.get(b"HOME", b"") + b"/.local"


def _list_interpreter_prefixes(interpreter: bytes) -> Iterator[bytes]:
    for path in (interpreter, os.path.realpath(interpreter)):
        prefix, directory_name = os.path.split(os.path.dirname(path))
        yield from (prefix, prefix + b"/local")  # a distribution's pip installs in /usr/local
        if directory_name == b"shims":  # which version runs is known only to the shim
            for pattern in _SHIMMED_PREFIXES:
                yield from sorted(glob.glob(glob.escape(prefix) + pattern))


def _read_import_roots(directory: bytes, name: bytes) -> Iterator[bytes]:
    is_path_file = name.endswith(b".pth")
    if not (is_path_file or (b"_editable_" in name and name.endswith(b".py"))):
        return
    with open(os.path.join(directory, name), "rb") as file:
        content = file.read(_MAX_FILE_BYTES)
    if is_path_file:
        lines = (line.strip() for line in content.splitlines())
        paths = (line for line in lines if line and not line.startswith((b"#", b"import ")))
        yield from (os.path.join(directory, path) for path in paths)
        return
    for module, _, path in re.findall(_MODULE_AND_PATH, content):
        path = path.removesuffix(b"/__init__.py")
        yield path.rsplit(b"/", module.count(b".") + 1)[0]


def list_links(directory: bytes) -> dict[bytes, bytes]:
    """Return the real path of each symbolic link in `directory`, by name."""
    if os.path.isabs(directory) and os.path.isdir(directory):
        with suppress(PermissionError, FileNotFoundError):
            return _scan_links(directory, os.stat(directory).st_ctime_ns)
    return {}


@lru_cache(256)
def _scan_links(directory: bytes, ctime_ns: int) -> dict[bytes, bytes]:
    with os.scandir(directory) as entries:
        return {entry.name: os.path.realpath(entry) for entry in entries if entry.is_symlink()}


def _write_shims(worktree_root: bytes, directory: bytes, targets: dict[bytes, bytes]) -> bytes:
    """Return the directory that goes before `directory` on PATH. It is removed with the worktree.

    Each shim is a script, since a search of PATH would skip a link whose target is not built yet.
    """
    git_directory = os.fsencode(find_git_directories(os.fsdecode(worktree_root))[0])
    shim_directory = b"%b/%b/%08x" % (git_directory, _SHIMS_NAME, zlib.crc32(directory))
    try:
        os.makedirs(shim_directory, exist_ok=True)
        for name, target in targets.items():
            script = f'#!/bin/sh\nexec {shlex.quote(os.fsdecode(target))} "$@"\n'
            _write_script(os.path.join(shim_directory, name), os.fsencode(script))
    except OSError as error:
        message = f"Cannot write to {os.fsdecode(shim_directory)}: {error.strerror}."
        raise CorralError(ErrorCode.START_FAILED, f"{message} {get_advice(error)}") from None
    return shim_directory


def _write_script(path: bytes, content: bytes) -> None:
    with suppress(FileNotFoundError), open(path, "rb") as existing:
        if existing.read() == content:
            return
    with open(temporary_path := b"%b.%d" % (path, os.getpid()), "wb") as file:
        file.write(content)
    os.chmod(temporary_path, 0o755)
    os.replace(temporary_path, path)
