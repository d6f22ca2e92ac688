"""Submits one Merge for each workspace under one parent key, and waits for them."""

from collections.abc import Mapping
from typing import Any, cast

from msgspec.structs import replace

from corral.client import builders, turns
from corral.client.arguments import (
    convert_to_list,
    get_or_create_key,
    make_invalid_error,
)
from corral.client.connection import DaemonConnection
from corral.client.environment import capture_environment
from corral.client.options import MergeOptions, Repeatable
from corral.protocol.api import replies, requests
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.results import Operation
from corral.protocol.storage.digests import compute_digest
lazy from corral.client.batch_merges import list_mergeable_tasks

_MAX_KEY_CHARS = 512
_GROUP_OPTIONS = ("parent", "timeout", "deadline", "budget")
# These concern one workspace, so they do not keep the others from merging.
_WORKSPACE_ERROR_CODES = (ErrorCode.AGENT_BUSY, ErrorCode.WORKSPACE_NOT_FOUND)


async def merge_workspaces(
    connection: DaemonConnection, workspaces: Repeatable[str], options: MergeOptions
) -> list[Operation]:
    """Every merge is submitted before the first wait, so that the queue can check them together."""
    builders.reject_unknown_options(options, MergeOptions)
    fields: dict[str, Any] = dict(options)
    key, batch = get_or_create_key(fields.pop("key", None)), fields.pop("batch", None)
    group_options = {name: fields.pop(name, None) for name in _GROUP_OPTIONS}
    # Only the repeat of a group with a `cwd` may probe a provider that an outage has paused.
    group = builders.build_group(key, "/", **group_options)
    host_connection = connection.with_host(options.get("host"))
    merges: dict[str, requests.Merge] = {}  # by workspace id, since names may be synonyms
    if not (names := cast(list[str], convert_to_list(workspaces))) and batch is None:
        raise make_invalid_error("workspaces", "there is none. Name one, or give --batch")
    for name in names:
        request = _build_merge(key, name, fields)
        merges.setdefault(await _find_workspace_id(host_connection, request), request)
    named_keys = {request.key for request in merges.values()}
    hosts: dict[str, str | None] = dict.fromkeys(merges, options.get("host"))
    for task in await list_mergeable_tasks(host_connection, batch) if batch is not None else ():
        assert task.workspace_id
        merges.setdefault(task.workspace_id, _build_merge(key, task.workspace_id, fields))
        hosts[task.workspace_id] = task.host
    try:
        await connection.call(group, replies.OperationReply)
        operations = [
            await _submit_merge(connection.with_host(hosts[workspace_id]), request, fields)
            for workspace_id, request in merges.items()
        ]
        # A task's worktree that has been pruned or discarded has nothing left to merge.
        operations = [
            item for item in operations if item.key in named_keys or not _is_removed(item)
        ]
        if options.get("wait", True):
            return [await _wait_for_merge(connection, operation) for operation in operations]
    except connection.transport.interrupt_type as interrupt:
        await turns.cancel_after_interrupt(connection, key, interrupt)
        raise
    return operations


def _build_merge(parent_key: str, name: str, fields: Mapping[str, Any]) -> requests.Merge:
    key = f"{parent_key}/{name}"
    if len(key) > _MAX_KEY_CHARS:
        key = f"{parent_key}/{compute_digest([name])[:16]}"
    return builders.build_merge(name, {**fields, "key": key, "parent": parent_key, "wait": False})


async def _find_workspace_id(connection: DaemonConnection, request: requests.Merge) -> str:
    """A misspelt name must start no merge. A repeat gets its result even if the name is gone."""
    inspect = requests.Inspect(request.key)
    if stored_id := (await connection.call(inspect, replies.OperationReply)).operation.workspace_id:
        return stored_id
    query = requests.InspectWorkspace(request.workspace)
    reply = await connection.call(query, replies.WorkspaceReply, caller=capture_environment())
    if reply.workspace.status is None:
        message = f"There is no workspace {request.workspace!r}. `corral workspace ls` lists them."
        raise CorralError(ErrorCode.WORKSPACE_NOT_FOUND, message)
    return reply.workspace.id


async def _submit_merge(
    connection: DaemonConnection, request: requests.Merge, fields: Mapping[str, Any]
) -> Operation:
    caller = capture_environment(fields.get("env"))
    try:
        return (await connection.call(request, replies.OperationReply, caller=caller)).operation
    except CorralError as error:
        if error.code not in _WORKSPACE_ERROR_CODES:
            raise
        return Operation(
            key=request.key, parent=request.parent, result="failed", error=error.problem
        )


def _is_removed(operation: Operation) -> bool:
    return operation.error is not None and operation.error.code == ErrorCode.WORKSPACE_NOT_FOUND


async def _wait_for_merge(connection: DaemonConnection, operation: Operation) -> Operation:
    if operation.outcome != "pending":
        return operation
    request = requests.Wait(operation.key)
    result = await turns.wait_for_result(connection.with_host(operation.host), request, None)
    return replace(result, repeated=operation.repeated)
