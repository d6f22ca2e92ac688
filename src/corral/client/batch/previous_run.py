"""Finds what is stored under a batch's key before the batch is submitted."""

from collections.abc import Callable
from itertools import count

from msgspec import Struct

from corral.client.batch.parsed import ParsedBatch
from corral.client.batch.reading import read_all_pages
from corral.client.batch.state import is_retryable, is_used
from corral.client.connection import DaemonConnection
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.replies import OperationReply
from corral.protocol.api.requests import Inspect
from corral.protocol.api.results import Operation
from corral.protocol.storage.batches import get_attempt_key


class PreviousRun(Struct, frozen=True):
    group: Operation  # the parent of the latest attempts
    operations: dict[str, Operation]  # the latest of each task, by id


async def find_previous_run(connection: DaemonConnection, batch: ParsedBatch) -> PreviousRun | None:
    try:
        page = await read_all_pages(connection, batch.key)
    except CorralError as error:
        if error.code != ErrorCode.KEY_NOT_FOUND:
            raise
        return None if connection.daemon.is_remote else await _inspect_attempts(connection, batch)
    return PreviousRun(page.operation, {task.id: task.operation for task in page.tasks})


async def _inspect_attempts(connection: DaemonConnection, batch: ParsedBatch) -> PreviousRun | None:
    """A batch from before journal version 4 has operations, but no stored plan."""
    group = await _inspect_latest(connection, batch.key, lambda group: group.fenced)
    if not is_used(group):
        return None
    operations = {
        task.id: await _inspect_latest(connection, batch.get_task_key(task, 1), is_retryable)
        for task in batch.tasks.values()
    }
    return PreviousRun(group, operations)


async def _inspect_latest(
    connection: DaemonConnection, key: str, may_have_successor: Callable[[Operation], bool]
) -> Operation:
    """Return the last of `key`, `key#2` and so on that is used."""
    latest = Operation(key=key)
    for number in count(1):
        request = Inspect(get_attempt_key(key, number))
        if is_used(operation := (await connection.call(request, OperationReply)).operation):
            latest = operation
        if not may_have_successor(operation):
            break
    return latest
