"""Timers by key, earliest first."""

import heapq
import itertools
import math
from collections.abc import Hashable


class Timers[K: Hashable]:
    """Each key has one due time: the earliest that was set for it."""

    def __init__(self) -> None:
        self._due_times: dict[K, float] = {}
        self._heap: list[tuple[float, int, K]] = []
        self._insertion_order = itertools.count()

    @property
    def earliest(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def set(self, key: K, due_at: float) -> None:
        if due_at < self._due_times.get(key, math.inf):
            self._due_times[key] = due_at
            heapq.heappush(self._heap, (due_at, next(self._insertion_order), key))

    def cancel(self, key: K) -> None:
        self._due_times.pop(key, None)
        if len(self._heap) > 2 * len(self._due_times) + 64:  # mostly canceled entries
            self._heap = [
                entry for entry in self._heap if self._due_times.get(entry[2]) == entry[0]
            ]
            heapq.heapify(self._heap)

    def pop_due(self, now: float, max_count: float = math.inf) -> list[K]:
        due_keys: list[K] = []
        while self._heap and self._heap[0][0] <= now and len(due_keys) < max_count:
            due_at, _, key = heapq.heappop(self._heap)
            if self._due_times.get(key) == due_at:
                del self._due_times[key]
                due_keys.append(key)
        return due_keys
