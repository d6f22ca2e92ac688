"""One home's daemon: a supervisor, the shells, and the server that forks keepers."""

import contextlib
import functools
import logging
import os
import resource
import select
import socket
import sys
from collections.abc import Callable

import zmq
from msgspec.structs import replace

from corral.actors.daemon import locks
from corral.actors.daemon.roles import hosts, roles
from corral.actors.daemon.state_check import RuntimeFiles, refuse_network_file_system
from corral.actors.runtime.children import Program, ShellProcess, ShellThread
from corral.actors.runtime.clock import Clock, shared_clock
from corral.actors.runtime.keeper import server_command
from corral.actors.runtime.links import Network
from corral.actors.runtime.recorder import Recorder
from corral.actors.runtime.supervisor import Child, Sleeper, Supervisor
from corral.protocol import codec
from corral.protocol.config import ConfigFile
from corral.protocol.home import Home
from corral.protocol.paths import get_file_id
from corral.protocol.sockets import SocketDirectory
from corral.protocol.version import RELEASE

# Clients take the lock for an instant, to see whether a daemon runs.
LOCK_TIMEOUT_S = 0.3

logger = logging.getLogger("corral")


class Daemon:
    def __init__(
        self,
        home: Home,
        *,
        single_process: bool = False,
        clock: Clock | None = None,
        comes_back: bool = False,
        inherited_lock: int | None = None,
        inherited_journal_lock: int | None = None,
    ) -> None:
        """With `comes_back`, a child that outlives a killed supervisor takes its place."""
        self._home = home
        self._single_process = single_process
        self._clock = clock
        self._comes_back = comes_back
        self._lock = inherited_lock  # tells clients that a daemon is running
        self._journal_lock = inherited_journal_lock
        self._resources = contextlib.ExitStack()
        self._quit_asked, self._ask_to_quit = map(
            self._resources.enter_context, socket.socketpair()
        )
        self._ask_to_quit.setblocking(False)
        self.close_in_children: list[int] = []

    def run(self, on_ready: Callable[[], None]) -> bool:
        """Serve until told to quit. Return False, at once, if the home has a daemon already."""
        with self._resources:
            self._home.create()
            refuse_network_file_system(self._home.journal)
            if not (self._lock_journal() and self._supervise(on_ready)):
                return False
            while self._has_journal() and not self._is_quitting():
                logger.warning("Runtime files in %s were removed; restarting", self._home.state)
                self._home.create()
                if not self._supervise(on_ready):
                    break
            if not self._has_journal():
                logger.error("%s was removed, so all agents were stopped", self._home.journal)
            logger.info("corral is exiting")
        return True

    def quit(self) -> None:
        """Exit, and leave the keepers running. For any thread, process or signal handler."""
        with contextlib.suppress(OSError):
            self._ask_to_quit.send(b".")

    def _lock_journal(self) -> bool:
        """Every daemon process shares the first lock. The second is the supervisor's alone."""
        journal = self._home.journal
        if self._journal_lock is None:
            self._journal_lock = locks.try_lock_byte(journal, locks.DAEMON_BYTE, LOCK_TIMEOUT_S)
        if self._journal_lock is None:
            return False
        self._resources.callback(os.close, self._journal_lock)
        os.set_inheritable(self._journal_lock, False)
        own = locks.try_lock_byte(journal, locks.SUPERVISOR_BYTE)
        if own is not None:
            self._resources.callback(os.close, own)
            self.close_in_children.append(own)
        return own is not None

    def _supervise(self, on_ready: Callable[[], None]) -> bool:
        """Run the children until a quit or the loss of a file. False if `daemon_lock` is taken."""
        if self._lock is None:
            self._lock = locks.try_lock_file(self._home.daemon_lock, LOCK_TIMEOUT_S)
        if self._lock is None:
            return False
        with contextlib.ExitStack() as resources:
            resources.callback(os.close, self._lock)
            os.set_inheritable(self._lock, False)
            self._children = self._make_children(resources)
            supervisor = Supervisor(self._children, self._publish_processes, self._sleepers)
            self._supervisor = supervisor
            resources.callback(supervisor.stop)
            supervisor.start()
            files = RuntimeFiles(self._home, self._lock)
            logger.info("corral %s has started", RELEASE)
            on_ready()
            supervisor.run(
                self._quit_asked,
                lambda: self._has_journal() and files.are_intact(self._list_socket_names()),
            )
        self._lock = None
        return True

    def _list_socket_names(self) -> list[str]:
        _launcher, *event_loops = self._children
        started_names = [child.name for child in event_loops if child.pid]
        return ["gateway", "keepers", *([] if self._single_process else started_names)]

    def _has_journal(self) -> bool:
        assert self._journal_lock is not None
        return get_file_id(self._home.journal) == get_file_id(self._journal_lock)

    def _is_quitting(self) -> bool:
        return bool(select.select([self._quit_asked], [], [], 0)[0])

    def _make_children(self, resources: contextlib.ExitStack) -> list[Child]:
        assert self._lock is not None
        home, keep = self._home, resources.enter_context
        sockets = keep(contextlib.closing(SocketDirectory(home.run)))
        listener = keep(socket.socket(socket.AF_UNIX))  # held here, so it outlives its server
        with contextlib.suppress(FileNotFoundError):
            os.unlink(sockets.path("keepers"))
        listener.bind(sockets.path("keepers"))
        listener.listen(socket.SOMAXCONN)
        command = functools.partial(server_command, home, listener.fileno())
        launcher = Program("launcher", command, (listener.fileno(), self._lock))

        clock = self._clock or shared_clock(home.run)
        shells = roles(home, clock.boot, sockets.endpoint("gateway"), self.quit)
        if share := _trace_bytes(home) // len(shells):
            record = functools.partial(Recorder, home.traces, clock=clock, max_bytes=share)
            shells = [replace(r, recorder=functools.partial(record, r.name)) for r in shells]
        self._sleepers = {
            role.name: keep(contextlib.closing(Sleeper(role.is_wanted)))
            for role in shells
            if role.is_wanted
        }
        if self._single_process:
            network = Network(clock, hosts(shells), "inproc://{}".format, self._sleepers)
            context = keep(zmq.Context())
            return [launcher, *(ShellThread(role, network, context) for role in shells)]
        network = Network(clock, hosts(shells), sockets.endpoint, self._sleepers)
        hooks = self._after_fork, self._take_over
        return [launcher, *(ShellProcess(role, network, *hooks) for role in shells)]

    def _after_fork(self, role: str) -> None:
        for fd in self.close_in_children:
            os.close(fd)
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        # An orphan of this role may still be running, and ZeroMQ would bind over its socket.
        role_index = [child.name for child in self._children].index(role)
        locks.wait_for_byte(self._home.journal, locks.FIRST_ROLE_BYTE + role_index)
        # The supervisor looks for removed files only once this child has bound its sockets.
        with contextlib.suppress(OSError):
            self._home.run.mkdir(mode=0o700, exist_ok=True)

    def _take_over(self) -> None:
        if self._comes_back and self._has_journal() and not self._is_quitting():
            assert self._lock is not None and self._journal_lock is not None
            os.set_inheritable(self._lock, True)
            os.set_inheritable(self._journal_lock, True)
            where = ["--home", str(self._home.root)] if self._home.root else []
            module = ["-P", "-m", "corral.actors.daemon", "--lock-fd", str(self._lock)]
            module += ["--journal-lock-fd", str(self._journal_lock)]
            os.execv(sys.executable, [sys.executable, *module, *where])

    def _publish_processes(self) -> None:
        listed: list[dict[str, object]] = [{"role": "supervisor", "pid": os.getpid()}]
        listed += [
            {
                "role": child.name,
                "pid": child.pid,
                "restarts": self._supervisor.restarts[child.name],
            }
            for child in self._children
            if child.pid
        ]
        if self._single_process:  # the program that embeds the daemon is not one of its processes
            listed = [entry for entry in listed if entry["pid"] != os.getpid()]
        # In place and padded, in one write: no reader sees half of it, and a full disk allows it.
        # If it was removed, the daemon restarts its children, or runs on without it on a full disk.
        with contextlib.suppress(OSError):
            fd = os.open(self._home.processes, os.O_WRONLY | os.O_CREAT, 0o600)
            with contextlib.closing(os.fdopen(fd, "wb", buffering=0)) as file:
                file.write(codec.encode(listed).ljust(1024))


def _trace_bytes(home: Home) -> int:
    return round(ConfigFile(home.config).read_or_last_good().trace_mib * (1 << 20))
