"""Starts the tasks that are ready, records how each has ended, and ends the batch."""

from contextlib import suppress

from msgspec.structs import replace

from corral.actors.batch import prefetch, reruns, runs
from corral.actors.batch.context import (
    QUERY_PREFIX,
    STORAGE_RETRY_S,
    BatchContext,
    get_operation,
)
from corral.actors.runtime.coroutine_machine import Handler
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.requests import Group, Wait
from corral.protocol.api.results import Operation
from corral.protocol.messages.base import GATEWAY, get_fence_address
from corral.protocol.messages.batches import (
    BatchLoaded,
    FenceTasks,
    LoadBatch,
    LoadTask,
    SaveBatch,
    TaskLoaded,
    TasksFenced,
)
from corral.protocol.messages.calls import ClientRequest, ClientResponse, DeleteEnvironment
from corral.protocol.storage.batches import BatchRecord, TaskState, get_task_key

FENCED_JOBS = 256  # under a fenced key, so that the tasks that cannot start share their syncs
BUSY_DELAY_S = 1.0
MAX_DELAY_COUNT = 3600  # a source whose turn is `unknown` stays in use until a person resolves it
_STORAGE_ERROR_CODES = (ErrorCode.STORAGE_FAILED, ErrorCode.JOURNAL_UNUSABLE)
_DAEMON_STOPPED = ErrorInfo(
    ErrorCode.DAEMON_UNAVAILABLE, "The daemon was stopped before the task started."
)


def reload_tasks(context: BatchContext) -> Handler[None]:
    """Rebuild the schedule from the journal, which alone knows of corrections."""
    context.save_states()
    loaded: BatchLoaded = yield from context.query_journal(LoadBatch(context.key))
    record = context.record or loaded.record
    if record is None or record.stage == "ended":
        return
    if context.record is None:
        for task_id, attempt in record.removed_attempts.items():
            context.schedule.running[task_id] = TaskState("running", attempt)
            _send_wait(context, record, task_id)
    context.record = record
    yield from _poll_round(context, record)
    context.schedule.rebuild(loaded.tasks)
    context.recovered_ids += rejoin_tasks(context, record)


def rejoin_tasks(context: BatchContext, record: BatchRecord) -> list[str]:
    """Wait for the tasks that run without this machine's request, and return their ids."""
    schedule = context.schedule
    task_ids = [
        task_id
        for task_id, node in schedule.nodes.items()
        if node.state.stage == "running" and task_id not in schedule.running
    ]
    for task_id in task_ids:
        schedule.mark_running(task_id)
        _send_wait(context, record, task_id)
    return task_ids


def stop_batch(context: BatchContext) -> Handler[None]:
    if context.record is None:
        yield from reload_tasks(context)
    if context.record and context.record.stage == "running":
        context.record = replace(context.record, stage="stopping", was_stopped=True)
        yield from context.query_journal(SaveBatch(context.record))


def advance_tasks(context: BatchContext) -> Handler[None]:
    """Runs after each event."""
    while (record := context.record) and record.stage != "ended":
        schedule = context.schedule
        if schedule.is_fenced:  # first, because a large batch takes seconds to end its tasks
            prefetch.release_spares(context, record)
        jobs = max(record.jobs, FENCED_JOBS) if schedule.is_fenced else record.jobs
        while schedule.ready_heap and (len(schedule.running) < jobs or record.stage == "stopping"):
            if schedule.is_fenced and record.stage == "running":
                yield from _fence_tasks(context, record)
            else:
                yield from _start_task(context, record, schedule.pop_ready())
        yield from prefetch.update_spares(context, record)
        if not schedule.is_finished or prefetch.awaits_release(context, record):
            return
        yield from _end_batch(context, record)


def handle_response(context: BatchContext, response: ClientResponse) -> Handler[None]:
    """Handle the reply to a task's Run or Wait."""
    record, schedule, task_id = context.record, context.schedule, response.reply_to
    assert record
    is_source_busy = task_id in context.delay_counts and _is_busy_failure(response)
    if is_source_busy and (yield from _delay_task(context, record, task_id)):
        return None
    context.delay_counts.pop(task_id, None)
    state, is_recovered = schedule.running[task_id], task_id in context.recovered_ids
    try:
        operation = get_operation(response)
    except CorralError as error:
        return (yield from _handle_rejection(context, task_id, error))
    if operation.outcome == "pending":  # its processes are still being stopped
        return _send_wait(context, record, task_id)
    if is_recovered:
        context.recovered_ids.remove(task_id)
    has_not_run_again = operation.ended_at == state.previous_ended_at is not None
    if is_recovered and (has_not_run_again or _may_have_lost_launch(operation, state)):
        return _restart_task(context, task_id)
    if has_not_run_again and state.may_retry:  # a release that could not continue it has stored it
        return schedule.requeue_task(task_id, TaskState(attempt=state.attempt + 1))
    has_succeeded = operation.outcome == "settled" and operation.result == "succeeded"
    try:
        if not has_succeeded:
            yield from _poll_round(context, record)  # a limit may be the cause
    except CorralError:
        context.retry_at = context.now + STORAGE_RETRY_S
    schedule.end_task(task_id, state, has_succeeded)
    return None


def _is_busy_failure(response: ClientResponse) -> bool:
    try:
        operation = get_operation(response)
    except CorralError as error:
        return error.code == ErrorCode.AGENT_BUSY
    is_busy = operation.error is not None and operation.error.code == ErrorCode.AGENT_BUSY
    return is_busy and reruns.is_undelivered_failure(operation) and not operation.fenced


def _delay_task(context: BatchContext, record: BatchRecord, task_id: str) -> Handler[bool]:
    """Return False if the task must end instead."""
    with suppress(CorralError):  # the next delay polls again
        yield from _poll_round(context, record)
    if context.schedule.is_fenced or context.delay_counts[task_id] >= MAX_DELAY_COUNT:
        return False
    context.delay_counts[task_id] += 1
    context.delayed_ids.append(task_id)
    context.resume_at = context.resume_at or context.now + BUSY_DELAY_S
    return True


def resume_delayed_tasks(context: BatchContext) -> None:
    for task_id in context.delayed_ids:
        context.schedule.requeue_task(task_id, context.schedule.running[task_id])
    context.delayed_ids, context.resume_at = [], None


def _handle_rejection(context: BatchContext, task_id: str, error: CorralError) -> Handler[None]:
    schedule = context.schedule
    state, is_recovered = schedule.running[task_id], task_id in context.recovered_ids
    if is_recovered:
        context.recovered_ids.remove(task_id)
    if is_recovered and error.code == ErrorCode.KEY_NOT_FOUND:
        _restart_task(context, task_id)
    elif error.code == ErrorCode.DAEMON_UNAVAILABLE:
        schedule.requeue_task(task_id, state)
        yield from stop_batch(context)
    elif error.code in _STORAGE_ERROR_CODES:
        schedule.requeue_task(task_id, replace(state, error=error.problem))
        raise error
    elif error.code == ErrorCode.KEY_CONFLICT and state.may_retry:  # edited since its outage
        schedule.requeue_task(task_id, TaskState(attempt=state.attempt + 1))
    elif (node := schedule.nodes.get(task_id)) and node.unmet_id and schedule.is_fenced:
        schedule.end_task(task_id, node.blocked_state)  # its Run lacked that task's result
    else:
        schedule.end_task(task_id, replace(state, error=error.problem, is_rejected=True))


def _may_have_lost_launch(operation: Operation, state: TaskState) -> bool:
    """A reboot can lose the environment file of a task that is queued, or end its `setup`."""
    return reruns.is_undelivered_failure(operation) and not (operation.fenced or state.is_edited)


def _restart_task(context: BatchContext, task_id: str) -> None:
    schedule = context.schedule
    if node := schedule.nodes.get(task_id):
        node.is_recovered = True
    schedule.requeue_task(task_id, schedule.running[task_id])


def _fence_tasks(context: BatchContext, record: BatchRecord) -> Handler[None]:
    """End ready tasks in one write. Only one whose key is used needs the reply of its fence."""
    schedule = context.schedule
    task_ids = [schedule.pop_ready() for _ in schedule.ready_heap[:FENCED_JOBS]]
    keys = tuple(get_task_key(record.key, id, schedule.nodes[id].state.attempt) for id in task_ids)
    request = FenceTasks(record.key, record.round_key, keys, context.now)
    reply: TasksFenced = yield from context.query_journal(request)
    for task_id, key in zip(task_ids, keys, strict=True):
        if key in reply.task_keys:
            schedule.end_task(task_id, replace(schedule.nodes[task_id].state, error=None))
        else:
            yield from _start_task(context, record, task_id)
    context.save_states()


def _start_task(context: BatchContext, record: BatchRecord, task_id: str) -> Handler[None]:
    schedule = context.schedule
    node = schedule.nodes[task_id]
    if record.stage == "stopping":
        return schedule.end_task(task_id, replace(node.state, error=_DAEMON_STOPPED))
    query = LoadTask(context.key, task_id, node.state.attempt)
    loaded: TaskLoaded = yield from context.query_journal(query)
    try:
        # With an unmet dependency, it only gets here under a fenced key.
        task = loaded.plan.task if node.unmet_id else runs.apply_results(loaded)
    except CorralError as error:
        state = replace(node.state, error=error.problem, is_rejected=True)
        return schedule.end_task(task_id, state)
    task = runs.bind_to_batch(task, record, node.state.attempt, wait=True)
    # A fence runs an undelivered failure again for each new call id, and never for a resend.
    call_id = record.submission.call_id + ("/recovered" if node.is_recovered else "")
    if task.base_from and (delay_count := context.delay_counts.setdefault(task_id, 0)):
        call_id += f"/{delay_count}"
    schedule.mark_running(task_id)
    return context.send(GATEWAY, context.build_start(task, record.submission, task_id, call_id))


def _end_batch(context: BatchContext, record: BatchRecord) -> Handler[None]:
    """End the batch, unless the journal has a correction, or lacks a task's latest state."""
    yield from reload_tasks(context)
    if context.schedule.is_finished:
        record = replace(record, stage="ended", ended_at=context.now)
    yield from context.query_journal(SaveBatch(record, context.schedule.take_unsaved_states()))
    context.record = record
    if record.stage == "ended":
        context.send(GATEWAY, DeleteEnvironment(record.submission.environment))


def _poll_round(context: BatchContext, record: BatchRecord) -> Handler[None]:
    if not context.schedule.is_fenced:
        group = Group(record.round_key)
        call = ClientRequest(
            context.make_reply_address(QUERY_PREFIX, record.submission.call_id), group
        )
        context.schedule.is_fenced = (yield from context.request_group(call, group)).fenced


def _send_wait(context: BatchContext, record: BatchRecord, task_id: str) -> None:
    key = get_task_key(record.key, task_id, context.schedule.running[task_id].attempt)
    reply_to = context.make_reply_address(task_id, record.submission.call_id)
    context.send(get_fence_address(key), ClientRequest(reply_to, Wait(key)))
