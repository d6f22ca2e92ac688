"""A batch and its tasks, once they have been validated."""

from typing import Any

from msgspec import Struct

from corral.protocol.api.requests import Run
from corral.protocol.storage.batches import get_task_key


class BatchTask(Struct, frozen=True):
    id: str
    after: tuple[str, ...]
    options: dict[str, Any]  # for `Client.run`
    run: Run | None = None  # built from `options`. None only while the batch has errors
    input_from: tuple[str, ...] = ()  # these two are part of `after`
    base_from: str | None = None
    inherits_cwd: bool = False  # `base_from` leads to a directory that only the daemon knows

    def get_option_name(self, other_id: str) -> str:
        """Return the option through which it comes after `other_id`."""
        if other_id == self.base_from:
            return "base_from"
        return "input_from" if other_id in self.input_from else "after"

    @property
    def branch(self) -> tuple[str | None, str] | None:
        """The `cwd` and the `branch`, if it names a branch."""
        branch = self.options.get("branch")
        return None if branch is None else (self.options.get("cwd"), branch)

    @property
    def uses_batch_cwd(self) -> bool:
        return not self.options.keys() & {"cwd", "workspace", "host", "fork"}

    @property
    def renewed_lease_s(self) -> float | None:
        """With `renew = false`, the caller renews the task's own key instead."""
        return self.run.limits.lease if self.run and self.options.get("renew", True) else None


class ParsedBatch(Struct, frozen=True):
    key: str
    jobs: int
    limits: dict[str, Any]  # for `Client.group`
    tasks: dict[str, BatchTask]  # by id, in the file's order
    has_default_key: bool = False

    @property
    def lease_s(self) -> float | None:
        """The shortest lease of a task applies to the whole batch."""
        leases = (task.renewed_lease_s for task in self.tasks.values())
        return min(filter(None, leases), default=None)

    def get_task_key(self, task: BatchTask, attempt: int) -> str:
        return get_task_key(self.key, task.id, attempt)
