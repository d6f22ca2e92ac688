"""What a submission does with the current attempt of each task."""

from msgspec.structs import replace

from corral.protocol.api.errors import OUTAGE_CODES
from corral.protocol.api.results import Operation
from corral.protocol.messages.batches import TaskSummary
from corral.protocol.storage.batches import TaskState


def choose_state(task: TaskSummary, group: Operation, retry: bool) -> TaskState:
    """Implement the table of reruns in docs/batch.md. `group` is the latest round's operation."""
    operation, attempt = task.operation, task.state.attempt
    if operation is None:
        return TaskState("waiting", attempt)
    if operation.outcome == "pending":
        return TaskState("running", attempt, is_repeated=True)
    if task.has_succeeded or operation.outcome == "unknown":
        return TaskState("ended", attempt, is_repeated=True)
    # A new attempt would repeat the work that was done before the outage.
    if operation.parent == group.key and not (operation.fenced or group.fenced):
        state = TaskState("waiting", attempt, previous_ended_at=operation.ended_at, may_retry=retry)
        if operation.error and operation.error.code in OUTAGE_CODES:
            return state
        # After a second failed launch, `retry` gives up on a conversation that may be lost.
        is_continuable = task.has_outage and operation.result == "failed"
        if is_continuable and not (retry and task.state.is_relaunch):
            return replace(state, is_relaunch=True)
    if retry:
        return TaskState("waiting", attempt + 1)
    if is_undelivered_failure(operation) and not operation.fenced:
        return TaskState("waiting", attempt, previous_ended_at=operation.ended_at)
    return TaskState("ended", attempt, is_repeated=True)


def can_compare(task: TaskSummary, state: TaskState) -> bool:
    """Whether its key has a request whose result stands. Any other may run with another `env`."""
    operation = task.operation
    if operation is None or not operation.phases or state.stage == "waiting":
        return False
    return not is_undelivered_failure(operation)


def is_undelivered_failure(operation: Operation) -> bool:
    return operation.result == "failed" and not operation.delivered
