"""Samples a tree's CPU time, memory and process count from /proc, and checks their limits."""

import resource
import time
from itertools import chain, islice

from corral.actors.keeper import process_tree, wire
from corral.actors.keeper.process.escalation import NEVER
from corral.actors.keeper.process.memory import MemoryMeter
from corral.actors.keeper.process_tree import Process
from corral.actors.keeper.records import MEMORY, PROCESSES, KeeperStatus

_UNLIMITED_INTERVAL_S = 0.25
_LIMITED_INTERVAL_S = 0.05
_MIN_INTERVAL_S = 0.01
_ALLOCATION_BYTES_PER_S = 4 << 30  # the next sample is due before this rate could reach the limit
# The least time between samples, as a multiple of their cost.
_INTERVAL_FOR_LIMIT, _INTERVAL_FOR_REPORT = 4, 50
_SANDBOX_PROCESS_COUNT = 3  # bubblewrap's own, which do not count against the limit
_MAX_EXCESS_PROCESSES = 256  # a fork loop is killed before all its processes are counted


class ResourceMonitor:
    """Updates the resource fields of `status`. It does nothing until the first MONITOR frame.

    Those fields reach the client with the next status, so they cause no message of their own.
    """

    def __init__(self, keeper: Process, status: KeeperStatus, is_sandboxed: bool) -> None:
        self._keeper = keeper
        self._status = status
        self._overhead_process_count = _SANDBOX_PROCESS_COUNT if is_sandboxed else 0
        self._meter = MemoryMeter()
        self._limits = {MEMORY: NEVER, PROCESSES: NEVER}
        self._peers: list[tuple[int, int]] = []
        self._is_enabled = False
        self._is_idle = True
        self._has_been_idle = False  # since the command started
        self._idle_cpu_ms = 0
        self._counts_cpu = True  # the time since the latest sample belongs to a turn
        self._memory_bytes = 0
        self._stale_at = 0.0  # from then on, output must be preceded by a sample
        self._cpu_stale_at = 0.0  # the same for CPU time alone, which is much cheaper to read
        self._sample_at = NEVER

    @property
    def due_at(self) -> float:
        has_limits = min(self._limits.values()) < NEVER
        return self._sample_at if has_limits or not self._is_idle else NEVER

    def configure(self, payload: bytes, now: float) -> None:
        """Apply a MONITOR frame."""
        max_memory, max_processes, is_idle = wire.MONITOR_HEADER.unpack_from(payload)
        self._peers = list(wire.MONITOR_PEER.iter_unpack(payload[wire.MONITOR_HEADER.size :]))
        limits = {MEMORY: max_memory or NEVER, PROCESSES: max_processes or NEVER}
        if limits != self._limits:
            self._limits, self._sample_at = limits, now
        if self._is_idle and not is_idle and self._has_been_idle:  # another turn begins
            self._status.peak_memory_bytes = self._memory_bytes
            if now >= self._stale_at:
                self._status.peak_memory_bytes, self._meter = 0, MemoryMeter()
                self._counts_cpu, self._sample_at = False, now
        self._sample_at = min(self._sample_at, now + _LIMITED_INTERVAL_S)
        self._is_enabled, self._is_idle = True, is_idle
        self._has_been_idle |= is_idle

    def check(self, now: float, has_new_output: bool) -> tuple[int, int, int] | None:
        """Take a sample if one is due. Return the kind, limit and value of an exceeded limit."""
        is_reporting = has_new_output and not self._is_idle
        try:
            if now < self.due_at and not (is_reporting and now >= self._stale_at):
                if is_reporting and now >= self._cpu_stale_at:
                    self._sample_cpu_time(now)
                return None
            values = self._take_sample(now)
            if values[MEMORY] > self._limits[MEMORY]:  # /proc is not a snapshot, so confirm it
                values = self._take_sample(now)
        except OSError:  # no fd or memory is available
            self._sample_at = now + _LIMITED_INTERVAL_S
            return None
        self._status.peak_memory_bytes = max(self._status.peak_memory_bytes, values[MEMORY])
        for kind, limit in self._limits.items():
            if values[kind] > limit:
                return kind, int(limit), values[kind]
        return None

    def finish(self) -> None:
        """The tree is empty, so the kernel's totals include what the samples have missed."""
        if not self._is_enabled:
            return
        self._update_cpu_time([])
        if not self._has_been_idle:
            max_rss_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10
            self._status.peak_memory_bytes = max(self._status.peak_memory_bytes, max_rss_bytes)

    def _take_sample(self, now: float) -> dict[int, int]:
        started_at = time.process_time()
        peers = filter(None, (process_tree.find_process(*peer) for peer in self._peers))
        trees = [self._sample_cpu_time(now), *map(self._list_processes, peers)]
        process_count = sum(max(len(tree) - self._overhead_process_count, 0) for tree in trees)
        if process_count <= self._limits[PROCESSES]:
            self._memory_bytes = self._meter.measure(list(chain(*trees)), self._limits[MEMORY], now)
        self._schedule_sample(now, time.process_time() - started_at)
        return {MEMORY: self._memory_bytes, PROCESSES: process_count}

    def _sample_cpu_time(self, now: float) -> list[Process]:
        """Return the processes of this keeper's tree."""
        started_at = time.process_time()
        processes = self._list_processes(self._keeper)
        self._update_cpu_time(processes)
        cost_s = time.process_time() - started_at
        self._cpu_stale_at = now + max(_LIMITED_INTERVAL_S, _INTERVAL_FOR_REPORT * cost_s)
        return processes

    def _list_processes(self, keeper: Process) -> list[Process]:
        max_count = self._limits[PROCESSES] + _MAX_EXCESS_PROCESSES
        processes = process_tree.iterate_descendants(keeper)
        return list(islice(processes, None if max_count == NEVER else int(max_count)))

    def _update_cpu_time(self, processes: list[Process]) -> None:
        status, reaped = self._status, resource.getrusage(resource.RUSAGE_CHILDREN)
        unreaped_s = sum(process.cpu_ticks for process in processes) / process_tree.TICKS_PER_S
        total_ms = round(1000 * (reaped.ru_utime + reaped.ru_stime + unreaped_s))
        if self._is_idle or not self._counts_cpu:
            self._idle_cpu_ms = total_ms - status.cpu_ms
        # The total can fall: a process that is being reaped is missed.
        status.cpu_ms = max(status.cpu_ms, total_ms - self._idle_cpu_ms)
        self._counts_cpu = True

    def _schedule_sample(self, now: float, cost_s: float) -> None:
        self._stale_at = now + max(_LIMITED_INTERVAL_S, _INTERVAL_FOR_REPORT * cost_s)
        interval_s = max(_UNLIMITED_INTERVAL_S, _INTERVAL_FOR_REPORT * cost_s)
        if self._limits[PROCESSES] < NEVER and not self._is_idle:
            interval_s = _LIMITED_INTERVAL_S
        headroom_bytes = self._limits[MEMORY] - self._memory_bytes
        interval_s = min(interval_s, headroom_bytes / _ALLOCATION_BYTES_PER_S)
        min_interval_s = _LIMITED_INTERVAL_S if self._is_idle else _MIN_INTERVAL_S
        self._sample_at = now + max(interval_s, min_interval_s, _INTERVAL_FOR_LIMIT * cost_s)
