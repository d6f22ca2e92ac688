"""Chooses the worktrees that `merge --batch` merges, and finds the tasks that are merged."""

import math
import os
from collections.abc import Sequence

from corral.client.arguments import build_request
from corral.client.batch.reading import read_batch
from corral.client.batch.state import has_succeeded
from corral.client.connection import DaemonConnection
from corral.client.listing import list_operations_since
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.replies import OperationListReply
from corral.protocol.api.requests import ANY_HOST, ListOperations
from corral.protocol.api.results import Operation, TaskReport

_MAX_BATCH_OPERATIONS = 100_000


async def list_mergeable_tasks(connection: DaemonConnection, batch: str) -> list[Operation]:
    try:
        tasks = (await read_batch(connection, batch, with_plan=True)).tasks
    except CorralError as error:
        if error.code != ErrorCode.KEY_NOT_FOUND:
            raise
        tasks = await _list_unplanned_tasks(connection, batch)
        if not tasks and os.path.isfile(batch):  # the default key is the real path of the file
            tasks = await _list_unplanned_tasks(connection, os.path.realpath(batch))
    if not any(task.operation.started_at or task.history for task in tasks):
        message = f"No batch with the key {batch!r} has run a task. `corral ops` lists the keys."
        raise CorralError(ErrorCode.KEY_NOT_FOUND, message)
    operations = select_mergeable(tasks)
    return [item for item in operations if connection.host in (None, ANY_HOST, item.host)]


def select_mergeable(tasks: Sequence[TaskReport]) -> list[Operation]:
    """Return an operation for each worktree that has succeeded, and whose work is not merged."""
    turns = [
        (operation, task)
        for task in tasks
        for operation in (*task.history, task.operation)
        if operation.branch and operation.delivered
    ]
    turns.sort(key=lambda turn: turn[0].started_at or 0)
    # Tasks may share a worktree, which then has the work of a later one that failed.
    last_turns = {operation.workspace_id: operation for operation, _ in turns}
    last_tasks = {
        operation.workspace_id: task for operation, task in turns if not operation.corrects
    }
    succeeded_tasks = [
        task
        for workspace_id, task in last_tasks.items()
        if task.operation.workspace_id == workspace_id
        and has_succeeded(task.operation)
        and has_succeeded(last_turns[workspace_id])
    ]
    included_ids = _find_included_ids(succeeded_tasks, {task.id: task for task in tasks})
    return [
        task.operation
        for task in succeeded_tasks
        if not (task.operation.merged_commit or task.id in included_ids)
    ]


async def find_merged_ids(connection: DaemonConnection, batch: str) -> set[str]:
    tasks = (await read_batch(connection, batch, with_plan=True)).tasks
    since = min((task.operation.started_at or math.inf for task in tasks), default=None)
    operations, _ = await list_operations_since(connection, since)
    return select_merged_ids(tasks, operations)


def select_merged_ids(tasks: Sequence[TaskReport], operations: Sequence[Operation]) -> set[str]:
    """Return the ids of the tasks that a merge of their worktree, or of a copy of it, includes."""
    merges = (operation for operation in operations if operation.merged_commit)
    merge_times = {
        merge.workspace_id: merge.started_at or 0
        for merge in sorted(merges, key=lambda merge: merge.started_at or 0)
    }
    merged_tasks = [
        task
        for task in tasks
        if (operation := task.operation).merged_commit
        or (
            has_succeeded(operation)
            and merge_times.get(operation.workspace_id, 0) > (operation.started_at or 0)
        )
    ]
    included_ids = _find_included_ids(merged_tasks, {task.id: task for task in tasks})
    return included_ids | {task.id for task in merged_tasks}


def _find_included_ids(tasks: Sequence[TaskReport], tasks_by_id: dict[str, TaskReport]) -> set[str]:
    """Return the ids of the tasks whose work is part of that of `tasks`, through `base_from`."""
    included_ids: set[str] = set()
    for task in tasks:
        while (source := tasks_by_id.get(task.base_from or "")) and source.id not in included_ids:
            key = task.operation.corrects
            attempt = next((item for item in task.history if item.key == key), task.operation)
            is_later = (source.operation.started_at or 0) > (attempt.started_at or 0)
            if source.operation.corrects and is_later:  # the copy lacks that correction
                break
            included_ids.add(source.id)
            task = source
    return included_ids


async def _list_unplanned_tasks(connection: DaemonConnection, batch: str) -> tuple[TaskReport, ...]:
    """For a batch of an earlier release, which stored no plan: each attempt stands for a task."""
    request = build_request(ListOperations, limit=_MAX_BATCH_OPERATIONS, prefix=f"{batch}/")
    operations = (await connection.call(request, OperationListReply)).operations
    # After a cancel or a limit, a batch's next attempts are children of `KEY#2`, and so on.
    return tuple(
        TaskReport(id=operation.key, index=index, stage="ended", operation=operation)
        for index, operation in enumerate(operations)
        if (parent := operation.parent) and batch in (parent, parent.rpartition("#")[0])
    )
