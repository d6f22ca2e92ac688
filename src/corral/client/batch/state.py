"""A client's copy of the state of a batch, which pages of changes keep current."""

from collections.abc import Sequence

from msgspec.structs import replace

from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.results import BatchPage, Operation, TaskReport
from corral.protocol.storage.records import COMPLETION_BY_REASON


class BatchState:
    def __init__(self, key: str, task_ids: Sequence[str], page: BatchPage) -> None:
        self.key = key
        self.is_daemon_stopped = False  # any further call would start it again
        self._task_ids = task_ids
        self._tasks: dict[str, TaskReport] = {}
        self.apply_page(page)

    @property
    def operation(self) -> Operation:
        """That of the key to cancel: KEY, or KEY#2 after a fenced KEY."""
        return self.page.operation

    def apply_page(self, page: BatchPage) -> None:
        self.page = page
        self._tasks.update((task.id, task) for task in page.tasks)

    def list_tasks(self) -> list[TaskReport]:
        return [self._tasks[task_id] for task_id in self._task_ids if task_id in self._tasks]

    def list_operations(self) -> list[Operation]:
        """A task that has yet to start is `pending`, unless the batch is over."""
        is_pending = self.operation.outcome == "pending" and not self.is_daemon_stopped
        return [
            replace(task.operation, outcome="pending", result=None, error=None)
            if is_pending and task.stage == "waiting"
            else task.operation
            for task in self.list_tasks()
        ]


def has_succeeded(operation: Operation) -> bool:
    return operation.outcome == "settled" and operation.result == "succeeded"


def find_unblocked_ids(tasks: Sequence[TaskReport]) -> set[str]:
    """Return the ids of the tasks that ended unstarted, and whose `after` has since succeeded."""
    succeeded_ids = {task.id for task in tasks if has_succeeded(task.operation)}
    return {
        task.id
        for task in tasks
        if task.stage == "ended"
        and task.operation.error
        and task.operation.error.code == ErrorCode.DEPENDENCY_FAILED
        and succeeded_ids.issuperset(task.after)
    }


def is_retryable(operation: Operation) -> bool:
    return operation.outcome == "settled" and operation.result not in ("succeeded", None)


def is_used(operation: Operation) -> bool:
    return operation.fenced or operation.started_at is not None


def is_ended_by_daemon_stop(operation: Operation) -> bool:
    error = operation.error
    return error is not None and (
        error == COMPLETION_BY_REASON["shutdown"].error
        or error.code == ErrorCode.DAEMON_UNAVAILABLE
    )
