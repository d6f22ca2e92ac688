"""Measures the memory of processes: anonymous, shared and swapped pages.

Pages of mapped files do not count, because the kernel can drop them.
"""

import time

from corral.actors.keeper.process_tree import Process, read_proc

_RSS_FIELDS = (b"\nRssAnon:", b"\nRssShmem:", b"\nVmSwap:")
_PSS_FIELDS = (b"\nPss_Anon:", b"\nPss_Shmem:", b"\nSwapPss:")
# The time between reads of PSS, as a multiple of their cost.
_PSS_INTERVAL_FOR_LIMIT, _PSS_INTERVAL_FOR_PEAK = 10, 100


class MemoryMeter:
    """RSS is quick to read, but counts a shared page in each process. PSS is exact, but slow."""

    def __init__(self) -> None:
        # From the latest read of PSS.
        self._pss_bytes = self._rss_bytes = 0
        self._read_at = self._cost_s = 0.0

    def measure(self, processes: list[Process], limit_bytes: float, now: float) -> int:
        """Return the total in bytes. A result up to `limit_bytes` may be an earlier one."""
        pids = _list_address_spaces(processes)
        rss_bytes = sum(map(_read_rss, pids))
        if len(pids) <= 1:
            return rss_bytes
        # A write to a page that a fork has shared raises PSS, but not RSS.
        interval = _PSS_INTERVAL_FOR_LIMIT if rss_bytes > limit_bytes else _PSS_INTERVAL_FOR_PEAK
        estimate_bytes = self._pss_bytes + max(rss_bytes - self._rss_bytes, 0)
        if estimate_bytes > limit_bytes or now >= self._read_at + interval * self._cost_s:
            self._read_pss(pids, now)
        return min(self._pss_bytes, rss_bytes)

    def _read_pss(self, pids: list[int], now: float) -> None:
        started_at = time.process_time()
        pss_sizes = [_read_size(pid, "smaps_rollup", _PSS_FIELDS) for pid in pids]
        # RSS is read again: a process that has exited meanwhile has left its share to the others.
        rss_sizes = list(map(_read_rss, pids))
        sizes = zip(pss_sizes, rss_sizes, strict=True)
        # PSS is unreadable for a process that is not dumpable.
        self._pss_bytes = sum(min(pss or rss, rss) for pss, rss in sizes)
        self._rss_bytes = sum(rss_sizes)
        self._read_at, self._cost_s = now, time.process_time() - started_at


def _list_address_spaces(processes: list[Process]) -> list[int]:
    """Omit a child between vfork and exec: /proc shows all its parent's memory as its own."""
    sizes = {process.pid: process.address_space_sizes for process in processes}
    return [
        process.pid
        for process in processes
        if process.has_called_exec or sizes[process.pid] != sizes.get(process.parent_pid)
    ]


def _read_rss(pid: int) -> int:
    return _read_size(pid, "status", _RSS_FIELDS)


def _read_size(pid: int, file_name: str, fields: tuple[bytes, ...]) -> int:
    content = read_proc(pid, file_name)
    return sum(int(content.partition(field)[2].partition(b"kB")[0] or 0) for field in fields) << 10
