"""Finds the files that the programs on PATH need, without the data that is stored beside them."""

import os
from collections.abc import Iterator, Mapping

from corral.actors.keeper.sandbox.mount_table import MountTable, is_within
from corral.actors.keeper.worktree_paths import list_links

_PROGRAM_DIRECTORIES = ("bin", "sbin", "shims", "condabin")
_PREFIX_ENTRIES = ("bin", "lib", "lib64", "libexec", "include", "share")
# An entry that identifies an installation, and what that needs beside _PREFIX_ENTRIES.
_ENTRIES_BY_MARKER = {
    "pyvenv.cfg": ("pyvenv.cfg",),
    "conda-meta": ("conda-meta", "ssl", "x86_64-conda-linux-gnu", "aarch64-conda-linux-gnu"),
    **dict.fromkeys(("libexec/pyenv", "libexec/rbenv", "libexec/nodenv"), (".",)),
    "shims": ("shims", "installs", "plugins"),  # asdf and mise
    "Cellar": ("Cellar", "opt"),  # Homebrew
    "tools/image": ("tools",),  # Volta
    "pkg/tool": ("pkg", "src", "VERSION", "go.env"),  # Go
    "lib/modules": ("conf", "jmods", "release"),  # a JDK
}
# Installations that a program finds by itself: a variable, its default below HOME, and entries.
_MANAGED_INSTALLATIONS = (
    ("RUSTUP_HOME", ".rustup", ("toolchains", "settings.toml")),
    ("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python", ("",)),
    ("HOME", "", (".tool-versions",)),
)


class Toolchains:
    """Exposes toolchains in a table that already has the system's and the writable mounts."""

    def __init__(self, table: MountTable, user_home: str, excluded: list[str]) -> None:
        self._table = table
        self._user_home = user_home
        self._excluded = excluded  # directories whose toolchains stay hidden
        self._visited_directories: set[str] = set()

    def expose_search_path(self, variables: Mapping[str, str]) -> None:
        for entry in dict.fromkeys(filter(os.path.isabs, variables.get("PATH", "").split(":"))):
            directory = self._table.resolve(entry)[0]
            if self._is_excluded(directory) or not self._table.add_links(entry):
                continue
            self._expose_directory(directory)
            # As bytes, since /usr/bin has hundreds of links that need nothing.
            raw_directory, is_system = os.fsencode(directory), directory.startswith("/usr/")
            for name_bytes, target in list_links(raw_directory).items():
                if is_system and target.startswith(b"/usr/"):
                    continue
                if target.rpartition(b"/")[0] == raw_directory:
                    continue
                if not self._is_excluded(os.fsdecode(target)):
                    self.expose_program(f"{directory}/{os.fsdecode(name_bytes)}")
        for variable, default, names in _MANAGED_INSTALLATIONS:
            root = variables.get(variable) or f"{self._user_home}/{default}"
            for name in names:
                self._table.expose(f"{root}/{name}")

    def expose_program(self, path: str) -> None:
        """Expose an executable file, and the installation that it is part of."""
        if os.path.isfile(path) and os.access(path, os.X_OK):
            self.expose_script(path)

    def expose_script(self, path: str) -> None:
        real_path, links = self._table.resolve(path)
        if not self._table.add_links(path):
            return
        for directory in map(os.path.dirname, links):
            if os.path.isfile(f"{directory}/../pyvenv.cfg"):  # its libraries are beside the link
                self._expose_directory(directory)
        directory = os.path.dirname(real_path)
        if directory.endswith("/bin") or "/node_modules/" in real_path:
            self._expose_directory(directory)
        self._table.expose(real_path)

    def _is_excluded(self, directory: str) -> bool:
        mount_path, mount = self._table.find_mount(directory)
        if mount.kind == "write" or (mount.kind, mount_path) == ("private", directory):
            return True
        return is_within(self._user_home, directory) or is_within(directory, *self._excluded)

    def _expose_directory(self, directory: str) -> None:
        if directory in self._visited_directories or self._table.is_exposed(directory):
            return
        self._visited_directories.add(directory)
        for path in self._list_installed_paths(directory):
            if os.path.exists(path) and is_within(
                os.path.realpath(path), path, os.path.dirname(path)
            ):
                self._table.expose(path)
        if os.path.isfile(f"{directory}/../pyvenv.cfg"):
            self.expose_program(f"{directory}/python")

    def _list_installed_paths(self, directory: str) -> Iterator[str]:
        project, separator, _ = f"{directory}/".partition("/node_modules/")
        if separator:  # a package's dependencies are beside it
            yield f"{project}/node_modules"
            return
        yield directory
        prefix, name = os.path.split(directory)
        if name not in _PROGRAM_DIRECTORIES or is_within(self._user_home, prefix):
            return
        markers = [name for name in _ENTRIES_BY_MARKER if os.path.exists(f"{prefix}/{name}")]
        names = [name for marker in markers for name in _ENTRIES_BY_MARKER[marker]]
        if prefix == f"{self._user_home}/.local":  # its `share` holds applications' data
            names = ["lib"]
        elif markers or not os.path.lexists(f"{prefix}/.git"):  # a project's `lib` is its source
            names += _PREFIX_ENTRIES
        yield from (os.path.normpath(f"{prefix}/{name}") for name in names)
