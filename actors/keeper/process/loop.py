"""A keeper's event loop: it serves the pipes, the client and the timers until the tree is empty."""

import os
import select
import signal
import socket
import time

from corral.actors.keeper import linux, wire
from corral.actors.keeper.client_connection import ClientConnection
from corral.actors.keeper.process.escalation import NEVER, StopEscalation
from corral.actors.keeper.process.monitor import ResourceMonitor
from corral.actors.keeper.process.stdio import Stderr, Stdin, Stdout
from corral.actors.keeper.records import (
    ASK,
    DEADLINE,
    KILL,
    LEASE,
    TERMINATE,
    ExitRecord,
    KeeperStatus,
)
from corral.actors.keeper.service import Service
from corral.actors.keeper.spool import SpoolWriter

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_MAX_POLL_TIMEOUT_S = 1.0  # poll's timeout excludes system suspend, and limits include it
_MAX_REAPS_PER_ITERATION = 1000
_EXIT_WAIT_S = 0.5  # if the command exits this soon after closing stdin, report only the exit


def _get_boot_time() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class KeeperLoop:
    def __init__(
        self,
        client: ClientConnection,
        listener: socket.socket,
        signals_fd: int,
        pipes: tuple[Stdin, Stdout, Stderr],
        spool: SpoolWriter,
        escalation: StopEscalation,
        monitor: ResourceMonitor,
        status: KeeperStatus,
        services: list[Service],
    ) -> None:
        self._client = client
        self._listener = listener
        self._signals_fd = signals_fd
        self._stdin, self._stdout, self._stderr = pipes
        self._spool = spool
        self._escalation = escalation
        self._monitor = monitor
        self._status = status
        self._services = services
        # The earlier of the deadline and the lease, and which it is.
        self._limit = (NEVER, DEADLINE)
        self._published_state = KeeperStatus().get_reported_state()
        self._published_end = 0
        self._packed_status = b""
        self._is_tree_empty = False
        self._report_stdin_at = NEVER

    def run(self) -> ExitRecord:
        self._publish_status()
        self._handle_frames(_get_boot_time())  # frames received together with START
        self._publish_status()
        while not self._is_tree_empty:
            self._handle_ready_fds(self._poll())
        for service in self._services:
            service.handle_ready_fds({})
            service.send_frames(self._client)
            service.close()
        self._stdout.insert_stderr(self._stderr.finish())
        unspooled_output = self._stdout.finish()
        self._stdin.close()
        self._monitor.finish()
        self._spool.save_status(self._status.pack())
        return ExitRecord(self._status, self._stderr.tail, unspooled_output)

    def _poll(self) -> dict[int, int]:
        stdout = self._stdout
        now = _get_boot_time()
        wake_at = min(self._escalation.due_at, self._monitor.due_at, self._limit[0])
        if not self._client.is_stdin_close_reported:
            wake_at = min(wake_at, self._report_stdin_at)
        poller = select.poll()
        poller.register(self._signals_fd, select.POLLIN)
        poller.register(self._listener, select.POLLIN)
        self._client.register(poller)
        for service in self._services:
            service.register(poller)
        if self._stdin.fd >= 0:  # poll always reports POLLERR once the pipe has no reader
            poller.register(self._stdin.fd, select.POLLOUT * bool(self._stdin.unsent))
        is_full = stdout.pending_output or self._client.is_behind(self._status.end_offset)
        if self._stderr.fd >= 0 and not (is_full and stdout.is_marked):
            poller.register(self._stderr.fd, select.POLLIN)
        if stdout.pending_output or now < stdout.resume_at:
            wake_at = min(wake_at, stdout.resume_at)
        elif stdout.fd >= 0 and not is_full:
            poller.register(stdout.fd, select.POLLIN)
        if wake_at == NEVER:
            return dict(poller.poll())
        return dict(poller.poll(1000 * min(max(wake_at - now, 0), _MAX_POLL_TIMEOUT_S)))

    def _handle_ready_fds(self, ready_fds: dict[int, int]) -> None:
        now = _get_boot_time()
        self._check_limit(now)  # first, so that a late LIMIT cannot undo an expiry
        if self._signals_fd in ready_fds:
            self._handle_signals(now)
            if self._is_tree_empty:
                return
        is_retry_due = self._stdout.pending_output and now >= self._stdout.resume_at
        if self._stdout.fd in ready_fds or is_retry_due:
            self._stdout.read_available(now)
        if self._stderr.fd in ready_fds:
            self._stdout.insert_stderr(self._stderr.read_available())
        if ready_fds.get(self._stdin.fd, 0) & select.POLLERR:
            self._stdin.handle_reader_closed()
        elif self._stdin.fd in ready_fds:
            self._stdin.flush()
        if self._client.connection and self._client.connection.fd in ready_fds:
            self._client.receive()
            self._handle_frames(now)
        elif self._listener.fileno() in ready_fds:  # the previous client has no unread frames
            self._client.accept(self._listener)
            self._packed_status = self._status.pack()
        for service in self._services:
            service.handle_ready_fds(ready_fds)
            service.send_frames(self._client)
        self._check_resources(now)
        if now >= self._escalation.due_at:
            self._escalation.handle_timeout(now)
        self._publish_status()

    def _publish_status(self) -> None:
        """Send the status if it changed. A change of `written` alone waits for the next one."""
        status = self._status
        has_changed = status.get_reported_state() != self._published_state
        if has_changed:
            self._published_state = status.get_reported_state()
            status.changed_offset = self._stdout.get_output_offset()
        if has_changed or status.end_offset != self._published_end:
            self._published_end = status.end_offset
            self._packed_status = status.pack()
            self._spool.save_status(self._packed_status)
        self._client.send_latest(wire.STATUS, self._packed_status)
        if self._stdin.is_reader_closed:
            self._report_stdin_at = min(self._report_stdin_at, _get_boot_time() + _EXIT_WAIT_S)
            if _get_boot_time() >= self._report_stdin_at:
                self._client.report_stdin_closed(self._stdout.get_output_offset())

    def _handle_frames(self, now: float) -> None:
        connection = self._client.connection
        for kind, payload in connection.read_frames() if connection else ():
            if kind == wire.WRITE:
                number, begins_turn = wire.WRITE_HEADER.unpack_from(payload)
                self._handle_write(number, begins_turn, payload[wire.WRITE_HEADER.size :])
            elif kind == wire.PROGRESS:
                self._client.read_offset, acked_offset = wire.PROGRESS_BODY.unpack(payload)
                for position, size in self._spool.release(acked_offset):
                    linux.punch_hole(self._spool.fd, position, size)
            elif kind == wire.LIMIT and not self._status.expired:
                deadline, lease, interrupt_s, terminate_s = wire.LIMIT_BODY.unpack(payload)
                self._escalation.grace_periods_s = (interrupt_s, terminate_s)
                self._limit = min((deadline, DEADLINE), (lease, LEASE))
                self._check_limit(now)
            elif kind == wire.TERMINATE:
                stop_level, interrupt_s, terminate_s = wire.TERMINATE_BODY.unpack(payload)
                self._escalation.grace_periods_s = (interrupt_s, terminate_s)
                self._escalation.escalate_to(stop_level, now)
            elif kind == wire.MONITOR:
                self._monitor.configure(payload, now)
            elif kind == wire.CLOSE_INPUT:
                self._stdin.close_when_sent()

    def _handle_write(self, number: int, begins_turn: bool, data: bytes) -> None:
        status = self._status
        is_rejected = self._stdin.is_closing or (begins_turn and status.stop_level)
        if is_rejected or number != status.written + 1:
            return
        status.written = number
        for service in self._services if begins_turn else ():
            service.handle_turn_start()
        self._stdin.write(data)
        self._stdout.reset_read_throttle()

    def _check_limit(self, now: float) -> None:
        expires_at, kind = self._limit
        if now >= expires_at:
            self._limit = (NEVER, kind)
            self._status.expired = kind
            self._status.expired_offset = self._stdout.get_output_offset()
            self._escalation.escalate_to(ASK if self._client.connection else TERMINATE, now)

    def _check_resources(self, now: float) -> None:
        """An exceeded limit allows no grace period, in which the tree would keep growing."""
        status = self._status
        if exceeded := self._monitor.check(now, status.end_offset != self._published_end):
            if not status.expired:
                self._limit = (NEVER, DEADLINE)
                status.expired, status.exceeded_limit, status.exceeded_peak = exceeded
                status.expired_offset = self._stdout.get_output_offset()
            self._escalation.escalate_to(KILL, now)

    def _handle_signals(self, now: float) -> None:
        signal_numbers = os.read(self._signals_fd, 4096)
        had_exited = self._status.exited
        self._reap_children()
        if self._services and self._status.exited and not had_exited:
            for service in self._services:
                service.handle_command_exit()
            self._reap_children()
        if self._is_tree_empty:
            return
        self._escalation.handle_child_exit()
        if self._status.exited or any(number in signal_numbers for number in STOP_SIGNALS):
            self._escalation.escalate_to(TERMINATE, now)

    def _reap_children(self) -> None:
        status = self._status
        for _ in range(_MAX_REAPS_PER_ITERATION):
            try:
                pid, wait_status = os.waitpid(-1, os.WNOHANG | linux.WAIT_FOR_ALL)
            except ChildProcessError:
                self._is_tree_empty = True  # a subreaper with no child has no descendant
                return
            if pid == 0:
                return
            if pid == status.pid and not status.exited:
                status.exited = True
                status.exit_code = os.waitstatus_to_exitcode(wait_status)
        signal.raise_signal(signal.SIGCHLD)  # reap the rest in the next iteration
