"""A queue of notifications for each hook, stored one per file so that they outlive the daemon.

A file is named `NUMBER.HOOK_ID`, where the id is a digest of the hook's name. It holds the hook's
standard input. Nothing is synced.
"""

import contextlib
import errno
import re
from collections import Counter, defaultdict, deque
from pathlib import Path

MAX_PENDING = 1000
MAX_PENDING_BYTES = 256 << 20
_FILE_NAME = re.compile(r"\d{20}\.[0-9a-f]+")


def get_hook_id(name: str) -> str:
    return name.rpartition(".")[2]


class Backlog:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._queues: dict[str, deque[tuple[str, int]]] = defaultdict(deque)  # names and sizes
        self._byte_counts: Counter[str] = Counter()
        for path in sorted(directory.glob("*")):
            if _FILE_NAME.fullmatch(path.name):
                self._enqueue(path.name, path.stat().st_size)

    @property
    def pending_hook_ids(self) -> list[str]:
        return [hook_id for hook_id, queue in self._queues.items() if queue]

    def add(self, number: int, hook_id: str, notification: bytes) -> None:
        """Raise OSError if the queue or the disk is full."""
        is_too_large = self._byte_counts[hook_id] + len(notification) > MAX_PENDING_BYTES
        if is_too_large or len(self._queues[hook_id]) >= MAX_PENDING:
            raise OSError(
                errno.ENOBUFS, f"{len(self._queues[hook_id])} notifications are already pending"
            )
        name = f"{number:020}.{hook_id}"
        self._directory.mkdir(mode=0o700, exist_ok=True)
        try:
            (self._directory / name).write_bytes(notification)
        except OSError:
            self.delete(name)
            raise
        self._enqueue(name, len(notification))

    def pop_name(self, hook_id: str) -> str | None:
        """Dequeue the oldest name. Its file stays until `consume` or `delete`."""
        if not self._queues[hook_id]:
            return None
        name, size = self._queues[hook_id].popleft()
        self._byte_counts[hook_id] -= size
        return name

    def consume(self, name: str) -> bytes:
        """Read and delete the file before its hook runs, so that no crash makes it run twice."""
        path = self._directory / name
        notification = path.read_bytes()
        path.unlink()
        if not notification.endswith(b"\n"):
            raise OSError(errno.EIO, "it was truncated by a crash")
        return notification

    def delete(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self._directory / name).unlink()

    def _enqueue(self, name: str, size: int) -> None:
        self._queues[get_hook_id(name)].append((name, size))
        self._byte_counts[get_hook_id(name)] += size
