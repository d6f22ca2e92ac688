"""The owner-only files of callers' environments."""

import contextlib
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.api import codec
from corral.protocol.api.requests import CallerEnvironment
from corral.protocol.messages.calls import DAEMON_ENVIRONMENT_NAME
from corral.protocol.messages.spares import SPARE_ENVIRONMENT_PREFIX
from corral.protocol.storage.paths import sync_path

_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_BACKGROUND_NICENESS = 10  # at 19, a busy machine could starve a git that holds a lock


class CallerEnvironments:
    """Keeps each environment in a file, for as long as its request may launch a process."""

    def __init__(self, context: ActorContext, directory: Path) -> None:
        self._context = context
        self._directory_fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        self._directory = directory
        self._names_to_delete: set[str] = set()
        self._names_to_sync: set[str] = set()
        self._is_syncing = False
        self._latest: tuple[str, CallerEnvironment] | None = None
        daemon_environ = b"\0".join(map(b"=".join, os.environb.items()))
        self.store(DAEMON_ENVIRONMENT_NAME, CallerEnvironment(daemon_environ))

    def store(self, name: str, environment: CallerEnvironment) -> None:
        """Ignore an OSError: the launch then fails with a clear error, and delivers nothing."""
        self._names_to_delete.discard(name)
        with contextlib.suppress(OSError):
            if not self._link_to_latest(name, environment):
                self._write_file(name, environment)
            self._latest = name, environment

    def store_background_copy(self, environment: CallerEnvironment) -> str:
        """Store it with a high niceness, which also lowers the I/O priority. Return its name."""
        name = SPARE_ENVIRONMENT_PREFIX + os.urandom(8).hex()
        niceness = max(environment.niceness or 0, _BACKGROUND_NICENESS)
        self.store(name, replace(environment, niceness=niceness))
        return name

    def read(self, name: str) -> CallerEnvironment:
        return msgspec.json.decode((self._directory / name).read_bytes(), type=CallerEnvironment)

    def delete(self, name: str) -> None:
        """Delete the file at the next `flush`, so that no reply waits for it."""
        self._names_to_delete.add(name)
        if self._latest and self._latest[0] == name:
            self._latest = None

    def delete_all_except(self, names: frozenset[str]) -> None:
        self._names_to_delete |= (
            set(os.listdir(self._directory_fd)) - names - {DAEMON_ENVIRONMENT_NAME}
        )

    def sync(self, names: Iterable[str]) -> None:
        """Make the files survive a reboot. Those named during one sync share the next."""
        self._names_to_sync.update(names)
        if self._names_to_sync and not self._is_syncing:
            paths = [self._directory / name for name in self._names_to_sync]
            self._names_to_sync, self._is_syncing = set(), True
            self._context.run_in_worker(
                partial(_sync_paths, [*paths, self._directory]), self._handle_synced
            )

    def flush(self) -> None:
        while self._names_to_delete:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._names_to_delete.pop(), dir_fd=self._directory_fd)

    def close(self) -> None:
        os.close(self._directory_fd)

    def _handle_synced(self, _: None) -> None:
        self._is_syncing = False
        self.sync(())

    def _link_to_latest(self, name: str, environment: CallerEnvironment) -> bool:
        """A program's requests mostly have one environment, and a link costs less than a file."""
        if self._latest and self._latest[1] == environment:
            directory_fd = self._directory_fd
            with contextlib.suppress(OSError):
                os.link(self._latest[0], name, src_dir_fd=directory_fd, dst_dir_fd=directory_fd)
                return True
        return False

    def _write_file(self, name: str, environment: CallerEnvironment) -> None:
        try:
            fd = os.open(name, _CREATE_FLAGS, 0o600, dir_fd=self._directory_fd)
        except FileExistsError:  # other names may be hard links to it, so do not overwrite it
            os.unlink(name, dir_fd=self._directory_fd)
            fd = os.open(name, _CREATE_FLAGS, 0o600, dir_fd=self._directory_fd)
        try:
            os.write(fd, codec.encode(environment))
        finally:
            os.close(fd)


def write_synced_file(path: Path, content: bytes) -> None:
    """Create an owner-only file that survives a reboot."""
    with open(os.open(path, _CREATE_FLAGS, 0o600), "wb") as file:
        file.write(content)
    sync_path(path)
    sync_path(path.parent)


def _sync_paths(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):  # as in `store`; or the request has ended meanwhile
            sync_path(path)
