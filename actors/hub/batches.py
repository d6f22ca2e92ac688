"""Confines the batches of a hub's clients to their scopes and to joined hosts."""

from msgspec.structs import replace

from corral.actors.hub import authorization
from corral.protocol.api.requests import ANY_HOST, PlannedTask, ReadBatch, Run, SubmitBatch
from corral.protocol.api.validation import make_request_error
from corral.protocol.hub.scopes import add_scope, get_scope
from corral.protocol.storage.batches import get_task_key

_MAX_ATTEMPT = 9999


def confine_batch(scope: str, request: SubmitBatch, host: str | None) -> SubmitBatch:
    """`host` is that of the call. The keys of `request` itself get `scope` afterwards."""
    tasks = tuple(_confine_task(scope, request.key, task, host) for task in request.tasks)
    return replace(request, tasks=tasks, cwd=None)  # the hub must not open its own directories


def _confine_task(scope: str, batch_key: str, task: PlannedTask, host: str | None) -> PlannedTask:
    key = get_task_key(batch_key, task.id, _MAX_ATTEMPT)
    if add_scope(scope, key) != scope + key:
        raise make_request_error(
            f"The key of the task {task.id!r} is too long for a hub. Shorten `id` or `key`."
        )
    authorization.reject_scoped_keys(task.run)
    run = authorization.add_request_scope(scope, task.run)
    assert isinstance(run, Run)
    return replace(task, run=run, host=task.host or host or ANY_HOST, uses_batch_cwd=False)


def require_readable(request: ReadBatch) -> None:
    """For a read-only client. Only a client's batch is known to have no task on the hub."""
    if not get_scope(request.key):
        raise authorization.make_forbidden_error(
            "A batch of the hub's owner may have tasks on the hub's own machine. "
            "Read those on hosts by their keys, from `corral ops`."
        )
