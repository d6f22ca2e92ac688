"""The client's handle on one process tree, from Spawn or Adopt to TreeExited."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from corral.actors.keeper import cgroup, files, process_tree, spool, wire
from corral.actors.keeper.client import recovery
from corral.actors.keeper.client.channel import Channel
from corral.actors.keeper.client.output_stream import EXPIRED_LIMITS, OutputStream
from corral.actors.keeper.client.pool import SHORTAGE_ERRNOS
from corral.actors.keeper.client.tasks import GeneratorTask, TaskSteps, generate_backoff_delays
from corral.actors.keeper.records import ASK, ExitRecord, KeeperStatus, LaunchSpec
from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages.base import Message
from corral.protocol.messages.keepers import HostBlocked, Keeper, Spawned, TreeExited

_READ_STEP_BYTES = 128 << 10  # less than the unread output at which a keeper stops reading
_ACK_STEP_BYTES = 1 << 20
_MAX_IMMEDIATE_BYTES = 8 << 10  # a larger backlog yields to the event loop between chunks

_KEEPER_DIED = ErrorInfo(
    ErrorCode.START_FAILED,
    "The keeper was killed before it could run the command. Repeat the request.",
)
_NEWER_KEEPER = ErrorInfo(
    ErrorCode.VERSION_MISMATCH,
    "The keeper belongs to a newer release of corral, and was sent SIGTERM. Update corral.",
)


class TreeHandle:
    def __init__(
        self,
        context: ActorContext,
        directory: Path,
        offset: int,
        raw: bool,
        send: Callable[[Message], None],
    ) -> None:
        self._context = context
        self._process = directory.name
        self._directory = str(directory)
        self._send = send
        self._output = OutputStream(self._process, self._directory, offset, raw, send)
        self._channel: Channel | None = None
        self._is_connected = False  # a matching HELLO has arrived
        self._was_connected = False  # if so, this client observed the keeper's exit
        self._pending_frames: list[tuple[int, bytes]] = []  # until connected and started
        self._reported_offsets = (offset, 0)
        self._reconnect_task = GeneratorTask(context)
        self._delivery_task = GeneratorTask(context)
        self._watchdog = recovery.Watchdog(context)
        self._exit_message: TreeExited | None = None
        self.keeper: Keeper | None = None
        self.launch: LaunchSpec | None = None  # None if the tree was adopted
        self.adopted_offset: int | None = None  # reset when delivery starts
        self.is_started = False  # also True if an adopted tree may have started
        self.has_exited = False

    @property
    def command_pid(self) -> int | None:
        status = self._output.status
        return status.pid if process_tree.is_alive(status.pid, status.start_ticks) else None

    @property
    def sandbox_init(self) -> tuple[int, int]:
        """The pid and start ticks of the sandbox's init process, or zeros if there is none."""
        status = self._read_last_status()
        return status.init_pid, status.init_ticks

    # Called by KeeperClient.

    def attach_keeper(self, channel: Channel, keeper: Keeper) -> None:
        """Take over a new keeper from the pool."""
        channel.handler = self
        self.keeper = keeper
        self._channel = channel
        self._send(Spawned(self._process, keeper))
        self.handle_hello(channel, keeper)

    def adopt(self, keeper: Keeper) -> None:
        self.keeper = keeper
        self.is_started = True
        self.adopted_offset = self._output.read_offset
        self._reconnect_task.start(self._reconnect(keeper))

    def start(self, launch: LaunchSpec) -> None:
        self.is_started, self.launch = True, launch
        self._pending_frames.insert(0, (wire.START, launch.pack()))

    def queue_command(self, kind: int, payload: bytes) -> None:
        if not self._exit_message:
            self._pending_frames.append((kind, payload))

    def terminate(self, stop_level: int, grace_periods_s: tuple[float, float]) -> None:
        self.queue_command(wire.TERMINATE, wire.TERMINATE_BODY.pack(stop_level, *grace_periods_s))
        if self.keeper and not self._exit_message:
            self._watchdog.start(self.keeper, kill_after_s=sum(grace_periods_s[stop_level - ASK :]))

    def acknowledge_output(self, offset: int) -> None:
        self._output.acknowledge_output(offset)
        self._report_progress()

    def flush(self) -> None:
        if self._channel and self._is_connected and self.is_started:
            for kind, payload in self._pending_frames:
                self._channel.queue_frame(kind, payload)
            self._pending_frames.clear()
            self._channel.flush()

    def abort_launch(self, problem: ErrorInfo | None = None) -> None:
        """Report the exit of a tree that never started. Its keeper exits on disconnection."""
        self._report_exit(
            TreeExited(self._process, "empty", started=False, written=0, problem=problem)
        )

    def list_pids_started_since(self, since_boot_s: float) -> tuple[int, ...]:
        root = self.keeper and process_tree.find_process(self.keeper.pid, self.keeper.start_ticks)
        since_ticks = int(since_boot_s * process_tree.TICKS_PER_S)
        return tuple(
            process.pid
            for process in (process_tree.walk_work(root) if root else ())
            if process.start_ticks >= since_ticks and process.pid != self._output.status.pid
        )

    def close(self) -> None:
        """Release the client's resources. A started keeper keeps running."""
        self.flush()
        self._disconnect()
        self._reconnect_task.cancel()
        self._delivery_task.cancel()
        self._watchdog.cancel()
        self._output.close()

    # Called by Channel.

    def handle_hello(self, channel: Channel, keeper: Keeper | None) -> None:
        assert self.keeper
        if keeper == self.keeper:
            self._is_connected = self._was_connected = True
            if self.is_started:
                self._read_blocked_hosts()
            if read_offset := self._output.read_offset:
                self.queue_command(wire.PROGRESS, wire.PROGRESS_BODY.pack(read_offset, 0))
            self.flush()
        else:
            self._abandon_keeper(self.keeper, None if keeper else _NEWER_KEEPER)

    def handle_frame(self, kind: int, payload: bytes) -> None:
        if kind == wire.STATUS:
            self._output.update(KeeperStatus.unpack(payload))
            self._start_delivery()
        elif kind == wire.STDIN_CLOSED:
            self._output.handle_stdin_closed(*wire.STDIN_CLOSED_BODY.unpack(payload))
            self._start_delivery()
        elif kind == wire.HOSTS_BLOCKED:
            self._report_blocked_hosts(payload)
        elif kind == wire.EXIT_RECORD:
            self._handle_exit_record(ExitRecord.unpack(payload))

    def handle_close(self, channel: Channel) -> None:
        assert self.keeper
        self._disconnect()
        self._reconnect_task.start(self._reconnect(self.keeper, initial_delay_s=0.001))

    # Reconnection and recovery.

    def _reconnect(self, keeper: Keeper, initial_delay_s: float = 0) -> TaskSteps:
        """Connect to `keeper`, read its exit record, or clean up if it was killed."""
        if initial_delay_s:
            yield initial_delay_s
        self._output.has_rebooted = keeper.boot != self._context.clock.boot
        for delay_s in generate_backoff_delays():
            with suppress(OSError):  # the keeper is starting or exiting, or no fd is available
                return (yield from self._try_reconnect(keeper))
            yield delay_s

    def _try_reconnect(self, keeper: Keeper) -> TaskSteps:
        has_rebooted = self._output.has_rebooted
        # Check this before reading the files, which cannot change once the keeper is dead.
        is_alive = not has_rebooted and process_tree.is_alive(keeper.pid, keeper.start_ticks)
        exit_record = files.read_exit_record(self._directory)
        if exit_record or not is_alive:
            self._read_blocked_hosts()
        if exit_record:
            if keeper.cgroup and not is_alive and not has_rebooted:
                cgroup.remove(keeper.cgroup)
            self._handle_exit_record(exit_record)
        elif is_alive and self._is_socket_deleted(keeper):
            self._abandon_keeper(keeper)
        elif is_alive:
            self._channel = Channel(self._context, Path(self._directory), "keeper", self)
        elif has_rebooted:  # pids are stale, and a missing directory may not have been synced
            exit_record = ExitRecord(self._read_last_status(), swept=True)
            self._handle_exit_record(exit_record, is_proven=False)
        else:
            yield from self._clean_up_killed_keeper(keeper)

    def _clean_up_killed_keeper(self, keeper: Keeper) -> TaskSteps:
        status = self._read_last_status()
        yield from recovery.empty_sandbox(status)
        had_orphans = yield from recovery.kill_orphans(keeper, self._directory, status)
        if not (had_orphans or status.pid or os.path.isdir(self._directory)):
            spare_name = files.make_spare_name(keeper.pid, keeper.start_ticks)
            files.remove_directory(os.path.join(os.path.dirname(self._directory), spare_name))
            self.abort_launch(_KEEPER_DIED if self._was_connected else None)
            return
        if status.is_sandboxed and not status.init_pid:
            self.abort_launch(_KEEPER_DIED if self._was_connected else None)
            return
        exit_record = ExitRecord(status, swept=True)
        is_cgroup_swept = keeper.cgroup is not None and (had_orphans or self._was_connected)
        is_proven = status.is_sandboxed or is_cgroup_swept
        if is_proven:
            # A later client would find no cgroup.
            files.write_exit_record(self._directory, exit_record)
        self._handle_exit_record(exit_record, is_proven)

    def _is_socket_deleted(self, keeper: Keeper) -> bool:
        """List descendants first, because a keeper creates its directory before its child."""
        descendant_pids = process_tree.list_descendants(keeper.pid, keeper.start_ticks)
        return bool(descendant_pids) and not os.path.exists(f"{self._directory}/{files.SOCKET}")

    def _abandon_keeper(self, keeper: Keeper, problem: ErrorInfo | None = None) -> None:
        recovery.terminate_keeper(keeper)
        self._report_exit(TreeExited(self._process, "lost", problem=problem))

    def _read_last_status(self) -> KeeperStatus:
        return spool.read_header(self._directory)[1] or self._output.status

    # Delivery to the owner.

    def _read_blocked_hosts(self) -> None:
        """Report the hosts that the proxy may have blocked while no client was connected."""
        with suppress(OSError):
            self._report_blocked_hosts(Path(self._directory, files.BLOCKED_HOSTS).read_bytes())

    def _report_blocked_hosts(self, lines: bytes) -> None:
        """Each line has HOST:PORT and, if the host is allowed, its private address."""
        for line in lines.decode("ascii", errors="replace").split("\n")[:-1]:
            host, _, address = line.partition(" ")
            self._send(HostBlocked(self._process, host, address or None))

    def _handle_exit_record(self, exit_record: ExitRecord, is_proven: bool = True) -> None:
        status = exit_record.status
        self._output.finish(status, exit_record.unspooled_output)
        self._report_exit(
            TreeExited(
                self._process,
                ("swept" if exit_record.swept else "empty") if is_proven else "lost",
                started=exit_record.failure is None,
                written=None if exit_record.swept else status.written,
                problem=ErrorInfo(*exit_record.failure) if exit_record.failure else None,
                expired=EXPIRED_LIMITS.get(status.expired),
                exit_code=status.exit_code if status.exited else None,
                stderr=exit_record.stderr.decode(errors="replace"),
            )
        )

    def _report_exit(self, exit_message: TreeExited) -> None:
        self._exit_message = exit_message
        self._pending_frames.clear()
        self._disconnect()
        self._reconnect_task.cancel()
        self._watchdog.cancel()
        self._start_delivery()

    def _start_delivery(self) -> None:
        if not self._delivery_task.is_running:
            self._delivery_task.start(self._deliver_output())

    def _deliver_output(self) -> TaskSteps:
        self.adopted_offset = None
        has_more = True
        while has_more:
            if self._output.status.end_offset - self._output.read_offset > _MAX_IMMEDIATE_BYTES:
                yield 0
            try:
                has_more = self._output.deliver_next()
            except OSError as error:
                self._output.is_truncated = error.errno not in SHORTAGE_ERRNOS
                yield 0.05
            self._report_progress()
        if self._exit_message and not self.has_exited:
            self.has_exited = True
            self._output.close()
            if self._output.is_truncated:  # it must not be reported as complete
                self._exit_message = replace(self._exit_message, proof="lost")
            self._send(self._exit_message)

    def _report_progress(self) -> None:
        read_offset, acked_offset = self._output.read_offset, self._output.get_reusable_offset()
        reported_read, reported_acked = self._reported_offsets
        if acked_offset - reported_acked < _ACK_STEP_BYTES:
            acked_offset = reported_acked
        if read_offset - reported_read >= _READ_STEP_BYTES or acked_offset > reported_acked:
            self._reported_offsets = (read_offset, acked_offset)
            self.queue_command(wire.PROGRESS, wire.PROGRESS_BODY.pack(read_offset, acked_offset))
            self.flush()

    def _disconnect(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None
        self._is_connected = False
