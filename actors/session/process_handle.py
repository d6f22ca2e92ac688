"""Commands to the keeper of one process tree, each recorded in the state so it can be resent."""

from collections.abc import Callable
from typing import get_args

from msgspec.structs import replace

from corral.actors.session.messages import WriteWithServers
from corral.actors.session.state import PendingWrite, SupervisedProcess
from corral.protocol.api.results import StopLevel
from corral.protocol.messages.base import Message
from corral.protocol.messages.instructions import Turn
from corral.protocol.messages.keepers import CloseInput, Limit, Monitor, Terminate, Write

_STOP_LEVELS: tuple[StopLevel, ...] = get_args(StopLevel)


class ProcessHandle[P: SupervisedProcess]:
    def __init__(self, process: P, send: Callable[[Message], None]) -> None:
        self.process = process
        self._send = send

    def write(self, data: bytes, begins_turn: bool = False, mcp_provider: str | None = None) -> int:
        process = self.process
        if data and not process.input_closed:
            process.write_count += 1
            pending = PendingWrite(process.write_count, data, begins_turn, mcp_provider)
            process.pending_writes.append(pending)
            self._send_write(pending)
        return process.write_count

    def confirm_writes(self, write_count: int) -> None:
        if writes := self.process.pending_writes:
            self.process.pending_writes = [write for write in writes if write.number > write_count]

    def close_input(self) -> None:
        if not self.process.input_closed:
            self.process.input_closed = True
            self._send(CloseInput(self.process.name))

    def set_limits(self, task: Turn | None) -> None:
        """Send the limits of `task` to the keeper. None clears all but the resource limits."""
        process = self.process
        if (monitor := _build_monitor(process, task)) != process.monitor:
            process.monitor = monitor
            self._send(monitor)
        deadline, lease_until = (task.deadline, task.lease_until) if task else (None, None)
        has_limits = deadline is not None or lease_until is not None
        if has_limits or process.has_limits:
            process.has_limits = has_limits
            self._send(Limit(process.name, deadline, lease_until, process.grace_periods))

    def share_limits(self, task: Turn | None, peers: list[SupervisedProcess]) -> None:
        """Count the trees of `peers` with this new one, so the newest keeper covers them all."""
        keepers = [peer.keeper for peer in peers if peer.keeper and not peer.exit_event]
        identities = tuple((keeper.pid, keeper.start_ticks) for keeper in keepers)
        monitor = _build_monitor(peers[0] if peers else self.process, task)
        self.process.monitor = replace(monitor, process=self.process.name, peers=identities)
        self._send(self.process.monitor)
        self.set_limits(task)

    def terminate(self, stop_level: StopLevel, now: float) -> None:
        if self.raise_stop_level(stop_level, now):
            self._send(Terminate(self.process.name, stop_level, self.process.grace_periods))

    def raise_stop_level(self, stop_level: StopLevel, now: float) -> bool:
        """Record `stop_level` if it is above the current level, and return whether it is."""
        process, index = self.process, _STOP_LEVELS.index(stop_level)
        if process.stop_level and _STOP_LEVELS.index(process.stop_level) >= index:
            return False
        grace_periods = process.grace_periods
        durations_s = grace_periods.interrupt_s, grace_periods.terminate_s, grace_periods.kill_s
        process.stop_level, process.quarantine_at = stop_level, now + sum(durations_s[index:])
        return True

    def resend_commands(self, task: Turn | None) -> None:
        """After a restart, it is not known which commands reached the keeper."""
        process = self.process
        process.has_limits = True
        process.monitor = _build_monitor(process, task)
        self._send(process.monitor)
        self.set_limits(task)
        for write in process.pending_writes:
            self._send_write(write)
        if process.input_closed:
            self._send(CloseInput(process.name))
        if process.stop_level:
            self._send(Terminate(process.name, process.stop_level, process.grace_periods))

    def _send_write(self, pending: PendingWrite) -> None:
        write = Write(self.process.name, pending.number, pending.data, pending.begins_turn)
        self._send(WriteWithServers(write, pending.mcp_provider) if pending.mcp_provider else write)


def _build_monitor(process: SupervisedProcess, task: Turn | None) -> Monitor:
    """Between turns, the resource limits of the latest one still apply."""
    monitor = process.monitor or Monitor(process.name)
    if task is None:
        return replace(monitor, is_idle=True)
    return replace(
        monitor,
        max_memory=task.limits.max_memory,
        max_processes=task.limits.max_processes,
        is_idle=False,
    )
