"""A keeper's lifecycle: prepare, wait for START, run the command, write the exit record."""

import os
import select
import signal
import socket
import sys
from contextlib import suppress

from corral.actors.keeper import cgroup, command, files, linux, process_tree, records, wire
from corral.actors.keeper.client_connection import ClientConnection
from corral.actors.keeper.process.escalation import StopEscalation
from corral.actors.keeper.process.loop import STOP_SIGNALS, KeeperLoop
from corral.actors.keeper.process.monitor import ResourceMonitor
from corral.actors.keeper.process.stdio import Stderr, Stdin, Stdout
from corral.actors.keeper.records import ExitRecord, KeeperIdentity, KeeperStatus, LaunchSpec
from corral.actors.keeper.spool import SpoolWriter
from corral.protocol.api.os_errors import get_advice
lazy from corral.actors.keeper.sandbox.running import spawn_in_sandbox

_RECORD_RETRY_MS = 100


def run_keeper(
    stream: socket.socket, keepers_directory: str, boot: str, cgroup_parent: str | None
) -> None:
    """Run a keeper in a newly forked process. `stream` is connected to its first client."""
    _detach_from_daemon(stream.fileno())
    lifecycle = _Lifecycle(stream, keepers_directory, boot, cgroup_parent)
    try:
        lifecycle.run()
    except Exception:
        with open(f"{keepers_directory}/{files.CRASH_LOG}", "a") as sys.stderr:
            sys.excepthook(*sys.exc_info())
        raise
    finally:
        lifecycle.clean_up()


def _detach_from_daemon(connection_fd: int) -> None:
    """Close all inherited fds, so that the daemon's lock is released when the daemon exits."""
    os.setsid()
    # Use a tight bound: without close_range(2), closerange tries every fd in the range.
    highest_fd = max(map(int, os.listdir("/proc/self/fd")))
    os.closerange(3, connection_fd)
    os.closerange(connection_fd + 1, highest_fd + 1)
    null_fd = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null_fd, fd)
    os.close(null_fd)
    linux.set_process_name(b"corral-keeper")
    linux.become_subreaper()


def _catch_signals() -> int:
    """Return a descriptor from which the numbers of signals can be read."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for signal_number in (signal.SIGCHLD, *STOP_SIGNALS):
        signal.signal(signal_number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return reader


class _Lifecycle:
    def __init__(
        self, stream: socket.socket, keepers_directory: str, boot: str, cgroup_parent: str | None
    ) -> None:
        self._signals_fd = _catch_signals()
        own_process = process_tree.read_process(os.getpid())
        assert own_process
        self._own_process = own_process
        self._keepers_directory = keepers_directory
        pid, start_ticks = own_process.pid, own_process.start_ticks
        self._spare_directory = f"{keepers_directory}/{files.make_spare_name(pid, start_ticks)}"
        self._directory: str | None = None  # set by the rename that marks the start
        self._status = KeeperStatus()
        with suppress(OSError):
            # Created first: its name identifies the cgroup if this keeper is killed.
            os.mkdir(self._spare_directory)
        path = cgroup_parent and cgroup.make_path(cgroup_parent, pid, start_ticks)
        self._cgroup = path if path and cgroup.enter(path) else None
        self._identity = KeeperIdentity(pid, start_ticks, boot, self._cgroup)
        self._endpoints: tuple[socket.socket, SpoolWriter] | None = None
        with suppress(OSError):  # retried at START, when the error can be reported
            self._endpoints = self._prepare_directory()
        self._client = ClientConnection(stream, self._identity)

    def run(self) -> None:
        launch = self._wait_for_start()
        if launch is None:
            return
        try:
            exit_record = self._run_command(launch)
        except command.LaunchError as error:
            exit_record = ExitRecord(self._status, failure=error.failure)
        self._deliver_exit_record(exit_record)

    def clean_up(self) -> None:
        self._client.detach()
        if self._endpoints:
            self._endpoints[0].close()
        # Descendants remain only after an exception, and must not outlive the keeper.
        for process in process_tree.walk_tree(self._own_process):
            process.send_signals(signal.SIGKILL)
        if self._cgroup and cgroup.leave(self._cgroup):
            cgroup.remove(self._cgroup)
        files.remove_directory(self._spare_directory)

    def _prepare_directory(self) -> tuple[socket.socket, SpoolWriter]:
        with suppress(FileExistsError):
            os.mkdir(self._spare_directory)
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        # The absolute path may exceed the limit of a socket address.
        os.chdir(self._spare_directory)
        try:
            listener.bind(files.SOCKET)
        finally:
            os.chdir("/")
        listener.listen()
        return listener, SpoolWriter(self._spare_directory, self._identity, self._status)

    def _wait_for_start(self) -> LaunchSpec | None:
        """Return None if the first client disconnects before START: no other may send it."""
        while connection := self._client.connection:
            for kind, payload in connection.read_frames():
                if kind == wire.START:
                    return LaunchSpec.unpack(payload)
            if self._signals_fd in self._poll(self._signals_fd):
                return None
            self._client.receive()
        return None

    def _run_command(self, launch: LaunchSpec) -> ExitRecord:
        directory = f"{self._keepers_directory}/{launch.process}"
        status = self._status
        try:
            if not self._endpoints:
                files.remove_directory(self._spare_directory)
                self._endpoints = self._prepare_directory()
            (stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr) = (
                os.pipe() for _ in range(3)
            )
            listener, spool = self._endpoints
            if launch.sandbox:
                status.is_sandboxed = True
                spool.save_status(status.pack())
            os.rename(self._spare_directory, directory)
        except OSError as error:
            message = f"Cannot create {directory}: {error.strerror}. {get_advice(error)}"
            raise command.LaunchError(command.START_FAILED, message) from None
        self._directory = directory
        stderr_target = stdout if launch.stderr == records.MERGED else stderr
        stdio = (stdin, stdout, stderr_target)
        if launch.sandbox:
            status.pid, services = spawn_in_sandbox(launch, stdio, status, spool)
        else:
            status.pid, services = command.spawn(launch, stdio), []
        for fd in (stdin, stdout, stderr):
            os.close(fd)
        if child := process_tree.read_process(status.pid):
            status.start_ticks = child.start_ticks
        escalation = StopEscalation(self._own_process, self._cgroup, status)
        escalation.grace_periods_s = launch.grace_periods_s
        output = Stdout(from_stdout, spool, status, is_marked=launch.stderr == records.MARKED)
        pipes = (Stdin(to_stdin), output, Stderr(from_stderr))
        return KeeperLoop(
            self._client,
            listener,
            self._signals_fd,
            pipes,
            spool,
            escalation,
            ResourceMonitor(self._own_process, status, status.is_sandboxed),
            status,
            services,
        ).run()

    def _deliver_exit_record(self, exit_record: ExitRecord) -> None:
        """Send `exit_record` to each client until it is on disk or the directory is discarded."""
        directory, client, payload = self._directory, self._client, exit_record.pack()
        while directory and self._endpoints and os.path.exists(f"{directory}/{files.SOCKET}"):
            if files.write_exit_record(directory, exit_record):
                break
            client.send_latest(wire.EXIT_RECORD, payload)
            listener = self._endpoints[0]
            if listener.fileno() in self._poll(listener.fileno(), _RECORD_RETRY_MS):
                client.accept(listener)
            client.receive()
        client.send_latest(wire.EXIT_RECORD, payload)

    def _poll(self, fd: int, timeout_ms: int | None = None) -> dict[int, int]:
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        self._client.register(poller)
        return dict(poller.poll(timeout_ms))
