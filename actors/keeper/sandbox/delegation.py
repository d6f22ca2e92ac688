"""The keeper's end of `--delegate`: it starts one `corral mcp` for each connection from inside."""

import os
import select
import socket
import sys
from collections.abc import Collection
from contextlib import suppress

from corral.actors.keeper import linux
from corral.actors.keeper.records import KeeperStatus, LaunchSpec
from corral.actors.keeper.resources import ResourceSettings
from corral.actors.keeper.service import Service
from corral.protocol.sandboxed_delegation import (
    ADDED_PREFIX,
    INHERITED_PREFIX,
    INTERPRETER_PATH,
    RELAY_PATH,
    SOCKET_NAME,
)

MAX_SERVERS = 8  # further connections wait until one has exited

type ServerCommand = tuple[tuple[str, ...], dict[str, str]]  # its argv and environment


def build_server_command(
    argv: tuple[str, ...], caller_environ: bytes, added_names: Collection[str]
) -> ServerCommand:
    """Runs in the daemon."""
    environ = dict(os.environ)
    for entry in filter(None, os.fsdecode(caller_environ).split("\0")):
        name, _, value = entry.partition("=")
        environ[(ADDED_PREFIX if name in added_names else INHERITED_PREFIX) + name] = value
    return argv, environ


def build_mount_arguments() -> list[str]:
    """Runs in the daemon. The interpreter's installation must be mounted too."""
    return [
        *("--symlink", os.path.realpath(sys.executable), INTERPRETER_PATH),
        *("--ro-bind", f"{os.path.dirname(__file__)}/relay.py", RELAY_PATH),
    ]


def bind_listener() -> socket.socket:
    """Runs in a fork that has entered the sandbox."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0{SOCKET_NAME}")
    listener.listen()
    return listener


class DelegationService(Service):
    def __init__(
        self,
        listener: socket.socket,
        command: ServerCommand,
        launch: LaunchSpec,
        status: KeeperStatus,
    ) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._command = command
        self._launch = launch
        self._status = status
        self._server_fds: set[int] = set()  # pidfds

    def register(self, poller: select.poll) -> None:
        for fd in self._server_fds:
            poller.register(fd, select.POLLIN)
        if self._can_accept():
            poller.register(self._listener, select.POLLIN)

    def handle_ready_fds(self, ready_fds: dict[int, int]) -> None:
        for fd in self._server_fds & ready_fds.keys():
            self._server_fds.remove(fd)
            os.close(fd)
        if self._listener.fileno() in ready_fds and self._can_accept():
            with suppress(OSError), self._listener.accept()[0] as connection:
                self._server_fds.add(linux.pidfd_open(self._start_server(connection)))

    def _can_accept(self) -> bool:
        """A server that started after the tree's SIGTERM would delay its stop."""
        return len(self._server_fds) < MAX_SERVERS and not self._status.stop_level

    def _start_server(self, connection: socket.socket) -> int:
        """It gets the agent's umask and resource limits, to pass them on to its children."""
        (argv, environ), keeper_pid = self._command, os.getpid()
        if (pid := os.fork()) == 0:
            try:
                linux.die_with_parent(keeper_pid)
                for target_fd in (0, 1):
                    os.dup2(connection.fileno(), target_fd)
                os.umask(self._launch.umask)
                ResourceSettings(self._launch).apply()
                os.execve(argv[0], argv, environ)
            finally:
                os._exit(127)
        return pid
