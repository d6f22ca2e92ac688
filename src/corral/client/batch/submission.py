"""Converts a parsed batch to a SubmitBatch, and sends it."""

from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from corral.client.arguments import build_request, make_invalid_error, resolve_directory
from corral.client.batch.parsed import BatchTask, ParsedBatch
from corral.client.batch.reading import get_batch_connection
from corral.client.batch.state import BatchState
from corral.client.builders import build_group
from corral.client.connection import DaemonConnection
from corral.client.environment import capture_environment, encode_environment
from corral.protocol.api.replies import AgentReply, BatchReply, check_reply
from corral.protocol.api.requests import (
    CallerEnvironment,
    PlannedTask,
    ReadBatch,
    ShowAgent,
    SubmitBatch,
)
from corral.protocol.api.results import BatchPage
lazy from corral.client.batch.previous_run import find_previous_run
lazy from corral.client.batch.staleness import reject_stale_results


class Submission(Struct, frozen=True):
    request: SubmitBatch
    task_environments: tuple[CallerEnvironment, ...]


async def submit_batch(connection: DaemonConnection, batch: ParsedBatch, retry: bool) -> BatchState:
    """Return once the daemon has stored the batch, with the state of all its tasks."""
    connection, submission = get_batch_connection(connection), build_submission(batch, retry)
    if batch.has_default_key and (previous := await find_previous_run(connection, batch)):
        await connection.transport.run_blocking(
            partial(reject_stale_results, batch, previous, resolve_directory(None), retry)
        )
    page = await _send_submission(connection, submission)
    state = BatchState(batch.key, list(batch.tasks), page)
    while state.page.more:
        request = ReadBatch(batch.key, state.page.revision)
        state.apply_page((await connection.call(request, BatchReply)).batch)
    return state


def reject_detached_lease(batch: ParsedBatch) -> None:
    if batch.lease_s:
        raise make_invalid_error("lease", "no process renews it after --detach. Use --timeout")


def build_submission(batch: ParsedBatch, retry: bool) -> Submission:
    """This does not contact the daemon."""
    environment_indexes: dict[CallerEnvironment, int] = {}
    tasks = []
    for task in batch.tasks.values():
        planned = _build_planned_task(batch, task)
        if env := task.options.get("env"):
            index = environment_indexes.setdefault(
                encode_environment(env), len(environment_indexes)
            )
            planned = replace(planned, environment_index=index)
        tasks.append(planned)
    group = build_group(batch.key, resolve_directory(None), **batch.limits)
    limits = replace(group.limits, lease=batch.lease_s)
    request = SubmitBatch(
        group.key, tuple(tasks), group.cwd, group.parent, limits, batch.jobs, retry
    )
    return Submission(request, tuple(environment_indexes))


async def _send_submission(connection: DaemonConnection, submission: Submission) -> BatchPage:
    """Return the first page of the batch."""
    request = submission.request
    tasks = [await _resolve_forked_agent(connection, task) for task in request.tasks]
    request = replace(request, tasks=tuple(tasks))
    with await connection.open_calls(request) as calls:
        calls.send_request(
            request, capture_environment(), task_environments=submission.task_environments
        )
        _, reply = await calls.receive_reply()
    return check_reply(reply, BatchReply).batch


def _build_planned_task(batch: ParsedBatch, task: BatchTask) -> PlannedTask:
    assert task.run
    options, limits = task.options, task.run.limits
    host, fork = options.get("host"), options.get("fork")
    if (
        task.renewed_lease_s
    ):  # the client renews that of the batch, and the hub that of a remote task
        limits = replace(limits, hub_renews=True) if host else replace(limits, lease=None)
    return PlannedTask(
        task.id,
        replace(task.run, key=batch.get_task_key(task, 1), limits=limits),
        task.after,
        task.input_from,
        task.base_from,
        fork_from=fork if fork in batch.tasks else None,
        host=host,
        uses_batch_cwd=task.uses_batch_cwd,
        inherits_provider="provider" not in options,
    )


async def _resolve_forked_agent(connection: DaemonConnection, task: PlannedTask) -> PlannedTask:
    """Name an agent from outside the batch by its id, as `Client.run` does."""
    if task.run.fork is None or task.fork_from is not None:
        return task
    request = build_request(ShowAgent, agent=task.run.fork)
    source = (await connection.call(request, AgentReply, task.host)).agent
    provider = source.provider if task.inherits_provider else task.run.provider
    run = replace(task.run, fork=source.id, provider=provider)
    return replace(task, run=run, host=source.host, inherits_provider=False)
