"""A real fork server and KeeperClient, driven by a minimal event loop on the test's thread."""

import heapq
import itertools
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing

import msgspec

from corral.actors.keeper import build_server_command, cgroup, files, process_tree, spool
from corral.actors.keeper.client.actor import KeeperClient
from corral.actors.runtime.clock import load_shared_clock
from corral.protocol.api.requests import CallerEnvironment
from corral.protocol.messages.keepers import (
    Output,
    Spawn,
    Spawned,
    Start,
    TreeExited,
    TreeStatus,
    get_owner_address,
)
from corral.protocol.sockets import SocketDirectory
from corral.protocol.storage.home import Home
from corral.protocol.storage.records import GracePeriods

TIMEOUT_S = 30
SHORT_GRACE = GracePeriods(0.05, 0.05, 0.5)
# A test that passes with these waited for no grace period.
LONG_GRACE = GracePeriods(3600, 3600, 3600)


def make_python_argv(source):
    return (sys.executable, "-I", "-S", "-u", "-c", source)


def make_shell_argv(script):
    return ("sh", "-c", script)


def is_running(pid):
    process = process_tree.read_process(pid)
    return process is not None and process.is_alive


class PollingContext:
    def __init__(self, clock):
        self.clock = clock
        self.messages = []
        self.watched = {}
        self._poller = select.poll()
        self._timers = []
        self._sequence_numbers = itertools.count()

    def send(self, to, message):
        assert to == get_owner_address(message.process)
        self.messages.append(message)

    def watch(self, fd, on_read, on_write=None):
        if on_read or on_write:
            self.watched[fd] = (on_read, on_write)
            self._poller.register(fd, select.POLLIN | select.POLLOUT * bool(on_write))
        else:
            del self.watched[fd]
            self._poller.unregister(fd)

    def call_at(self, due_at, callback):
        heapq.heappush(self._timers, (due_at, next(self._sequence_numbers), callback))

    def run_iteration(self, timeout_s=0.005):
        if self._timers:
            timeout_s = min(timeout_s, max(0, self._timers[0][0] - self.clock.now()))
        for fd, events in self._poller.poll(1000 * timeout_s):
            if events & ~select.POLLOUT and fd in self.watched:
                self.watched[fd][0]()
            if events & select.POLLOUT and self.watched.get(fd, (None, None))[1]:
                self.watched[fd][1]()
        due = []
        while self._timers and self._timers[0][0] <= self.clock.now():
            due.append(heapq.heappop(self._timers)[2])
        for callback in due:
            callback()


class KeeperHarness:
    def __init__(self, root, uses_cgroups):
        self.home = Home(root)
        self.home.create()
        self.uses_cgroups = uses_cgroups
        self.clock = load_shared_clock(self.home.run)
        self.keepers = {}
        self._numbers = itertools.count(1)
        self.listener = socket.socket(socket.AF_UNIX)
        with closing(SocketDirectory(self.home.run)) as sockets:
            self.listener.bind(sockets.path("keepers"))
        self.listener.listen(128)
        self._control_fd, self.control_peer_fd = (end.detach() for end in socket.socketpair())
        self.set_caller_environment(b"PATH=" + os.environb[b"PATH"])
        self.start_server()
        self.start_client()

    def set_caller_environment(self, environ, umask=0o022, **fields):
        caller = CallerEnvironment(environ, umask, **fields)
        (self.home.callers / "caller").write_bytes(msgspec.json.encode(caller))

    def start_server(self, extra_fds=(), **options):
        fds = (self.listener.fileno(), self._control_fd)
        self.server = subprocess.Popen(
            build_server_command(self.home, *fds),
            pass_fds=(*fds, *extra_fds),
            env={} if self.uses_cgroups else {"CORRAL_CGROUP": "off"},
            **options,
        )

    def kill_server(self):
        self.server.kill()
        self.server.wait()

    def start_client(self, kind="session"):
        self.context = PollingContext(self.clock)
        self.client = KeeperClient(self.context, self.home, kind)

    def stop_client(self):
        self.client.close()
        assert not self.context.watched

    def send(self, *messages):
        for message in messages:
            self.client.handle(message)
        self.client.flush()

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not (result := condition()):
            assert time.monotonic() < deadline, repr(self.context.messages[-5:])[:2000]
            self.context.run_iteration()
        return result

    def list_messages(self, process, kind=object):
        return [m for m in self.context.messages if m.process == process and isinstance(m, kind)]

    def wait_for_message(self, process, kind, **fields):
        def list_matches():
            messages = self.list_messages(process, kind)
            return [m for m in messages if all(getattr(m, k) == v for k, v in fields.items())]

        return self.wait_until(list_matches)[0]

    def get_output(self, process):
        return b"".join(message.data for message in self.list_messages(process, Output))

    def wait_for_output(self, process, text):
        self.wait_until(lambda: text in self.get_output(process))

    def wait_for_exit(self, process):
        return self.wait_for_message(process, TreeExited)

    def spawn_keeper(self):
        process = f"session-a-{next(self._numbers)}"
        self.send(Spawn(process))
        self.keepers[process] = self.wait_for_message(process, Spawned).keeper
        return process

    def start_command(
        self,
        argv,
        *message_factories,
        provider=None,
        cwd="/",
        variables=None,
        grace_periods=SHORT_GRACE,
        **start_fields,
    ):
        """Send Spawn and Start, then the message that each factory builds from the tree's name."""
        process = self.spawn_keeper()
        start = Start(
            process,
            provider,
            tuple(argv),
            str(cwd),
            "caller",
            variables or {},
            grace_periods,
            **start_fields,
        )
        self.send(start, *(make_message(process) for make_message in message_factories))
        return process

    def run_command(self, argv, **options):
        """Start, and wait until the command runs."""
        process = self.start_command(argv, **options)
        self.wait_for_message(process, TreeStatus)
        return process

    def list_pids(self, process):
        keeper = self.keepers[process]
        return process_tree.list_descendants(keeper.pid, keeper.start_ticks)

    def read_stored_status(self, process):
        return spool.read_header(str(self.home.keepers / process))[1]

    def is_keeper_alive(self, process):
        keeper = self.keepers[process]
        return process_tree.is_alive(keeper.pid, keeper.start_ticks)

    def signal_keeper(self, process, *numbers):
        keeper = self.keepers[process]
        if keeper_process := process_tree.find_process(keeper.pid, keeper.start_ticks):
            keeper_process.send_signals(*numbers)

    def wait_for_keeper_exit(self, process):
        self.wait_until(lambda: not self.is_keeper_alive(process))

    def close(self):
        self.client.close()
        self.context = PollingContext(self.clock)
        for process, keeper in self.keepers.items():
            if root := process_tree.find_process(keeper.pid, keeper.start_ticks):
                root.send_signals(signal.SIGCONT, signal.SIGTERM)
                for member in process_tree.walk_tree(root):
                    member.send_signals(signal.SIGKILL)
            self.wait_for_keeper_exit(process)
        # Stop further forks, so that its spares can be listed.
        self.server.send_signal(signal.SIGSTOP)
        server = process_tree.read_process(self.server.pid)
        self.wait_until(lambda: not (server and process_tree.walk_tree(server)))
        self.kill_server()
        self.listener.close()
        os.close(self._control_fd)
        os.close(self.control_peer_fd)
        crashes = self.home.keepers / files.CRASH_LOG
        assert not crashes.exists(), crashes.read_text()


def cgroups_are_writable():
    parent = cgroup.get_own_directory()
    return parent is not None and os.access(f"{parent}/cgroup.procs", os.W_OK)
