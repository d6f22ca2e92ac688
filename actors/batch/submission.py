"""Handles a SubmitBatch, which is either a new batch, a rerun or a resend."""

from itertools import batched

from msgspec.structs import replace

from corral.actors.batch import execution, prefetch, reruns, runs
from corral.actors.batch.context import QUERY_PREFIX, BatchContext, get_operation
from corral.actors.batch.schedule import Schedule
from corral.actors.runtime.coroutine_machine import Handler
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import Group, ReadBatch, SubmitBatch
from corral.protocol.api.results import Operation
from corral.protocol.messages.base import GATEWAY, JOURNAL, SetTimer
from corral.protocol.messages.batches import (
    BatchLoaded,
    LoadBatch,
    LoadTask,
    SaveBatch,
    TaskLoaded,
    TaskSummary,
)
from corral.protocol.messages.calls import ClientRequest, DeleteEnvironment
from corral.protocol.storage.batches import (
    BatchRecord,
    Submission,
    TaskPlan,
    TaskState,
    get_attempt_key,
)

MAX_RECENT_CALLS = 16
COMPARISONS_PER_TICK = 64  # they need no I/O, so the event loop serves nothing else meanwhile


def handle_submit(context: BatchContext, call: ClientRequest) -> Handler[None]:
    request = call.request
    assert isinstance(request, SubmitBatch)
    query = LoadBatch(context.key, tuple(task.id for task in request.tasks))
    loaded: BatchLoaded = yield from context.query_journal(query)
    if loaded.record and call.calling_agent not in (None, loaded.record.submission.calling_agent):
        message = (
            f"An agent cannot replace the plan of the batch {context.key!r}, which it did not "
            "submit. Read its results with `corral wait`, or choose a new key."
        )
        raise CorralError(ErrorCode.FORBIDDEN, message)
    if loaded.record and call.reply_to.call in loaded.record.recent_call_ids:
        context.send(GATEWAY, DeleteEnvironment(call.reply_to.name))
    else:
        yield from _accept_submission(context, call, request, loaded)
    context.send(JOURNAL, replace(call, request=ReadBatch(context.key)))


def _accept_submission(
    context: BatchContext, call: ClientRequest, request: SubmitBatch, loaded: BatchLoaded
) -> Handler[None]:
    group = yield from _open_round(context, call, request, loaded.round_number, request.cwd)
    record = _build_record(context, call, request, loaded, group)
    plans, running = runs.build_plans(request.tasks), dict(context.schedule.running)
    states = {task.id: reruns.choose_state(task, group, request.retry) for task in loaded.tasks}
    states |= {id: replace(running[id], is_repeated=True) for id in running if id in states}
    edited_ids = yield from _find_edited_ids(context, record, plans, loaded.tasks, states)
    if edited_ids and not request.retry:
        raise _make_edit_conflict(edited_ids)
    states |= {id: replace(states[id], is_edited=True) for id in edited_ids}
    running |= {id: states[id] for id in running if id in states}
    if request.retry and group.fenced and any(s.stage == "waiting" for s in states.values()):
        record = replace(record, round_number=record.round_number + 1)
        group = yield from _open_round(context, call, request, record.round_number, record.cwd)

    # The context changes only after the commit, so a failure leaves the earlier plan running.
    schedule = Schedule(running=running, is_fenced=group.fenced)
    schedule.rebuild(
        [
            TaskSummary(task.id, states[task.id], summary.has_succeeded, task.after)
            for task, summary in zip(request.tasks, loaded.tasks, strict=True)
        ]
    )
    removed_attempts = {id: state.attempt for id, state in running.items() if id not in states}
    record = replace(record, removed_attempts=removed_attempts)
    if context.record and prefetch.awaits_release(context, context.record):
        record = replace(record, uses_spares=True)  # it must still release those
    elif schedule.is_finished:
        ended_at = loaded.record.ended_at if loaded.record else None
        record = replace(record, stage="ended", ended_at=ended_at or context.now)
    states |= schedule.take_unsaved_states()
    yield from context.query_journal(SaveBatch(record, states, plans))
    context.record, context.schedule, context.prefetch.needs = record, schedule, {}
    if loaded.record:
        context.send(GATEWAY, DeleteEnvironment(loaded.record.submission.environment))
    if record.stage == "ended":
        context.send(GATEWAY, DeleteEnvironment(record.submission.environment))
    execution.rejoin_tasks(context, record)


def _open_round(
    context: BatchContext, call: ClientRequest, request: SubmitBatch, number: int, cwd: str | None
) -> Handler[Operation]:
    group = Group(get_attempt_key(context.key, number), cwd, request.parent, request.limits)
    return (yield from context.request_group(call, group))


def _build_record(
    context: BatchContext,
    call: ClientRequest,
    request: SubmitBatch,
    loaded: BatchLoaded,
    group: Operation,
) -> BatchRecord:
    assert request.jobs
    call_id, earlier_ids = (
        call.reply_to.call,
        loaded.record.recent_call_ids if loaded.record else (),
    )
    submission = Submission(
        call_id,
        environment=call.reply_to.name,
        submitted_at=context.now,
        calling_agent=call.calling_agent,
        remote_origin=call.remote_origin,
        lease_s=request.limits.lease,
    )
    return BatchRecord(
        context.key,
        submission,
        request.jobs,
        loaded.round_number,
        cwd=group.cwd or request.cwd,
        is_rerun=group.repeated or group.fenced,
        uses_spares=prefetch.should_prefetch(request),
        recent_call_ids=(*earlier_ids, call_id)[-MAX_RECENT_CALLS:],
    )


def _find_edited_ids(
    context: BatchContext,
    record: BatchRecord,
    plans: tuple[TaskPlan, ...],
    tasks: tuple[TaskSummary, ...],
    states: dict[str, TaskState],
) -> Handler[list[str]]:
    comparable_plans = [
        plan
        for plan, task in zip(plans, tasks, strict=True)
        if reruns.can_compare(task, states[task.id])
    ]
    edited_ids: set[str] = set()
    for index, chunk in enumerate(batched(comparable_plans, COMPARISONS_PER_TICK, strict=False)):
        if index:
            yield SetTimer(context.now)
        edited_ids |= yield from _compare_requests(context, record, chunk, states)
    return [task.id for task in tasks if task.id in edited_ids]


def _compare_requests(
    context: BatchContext,
    record: BatchRecord,
    plans: tuple[TaskPlan, ...],
    states: dict[str, TaskState],
) -> Handler[set[str]]:
    """Repeat each task's request, so that its fence compares fingerprints. Return the conflicts."""
    edited_ids, starts, submission = set(), [], record.submission
    for plan in plans:
        task_id, attempt = plan.task.id, states[plan.task.id].attempt
        query = LoadTask(context.key, task_id, attempt, plan)
        loaded: TaskLoaded = yield from context.query_journal(query)
        try:
            task = runs.bind_to_batch(runs.apply_results(loaded), record, attempt, wait=False)
        except CorralError:  # it ran, but now needs a result that does not exist
            edited_ids.add(task_id)
        else:
            reply_name = QUERY_PREFIX + task_id
            start = context.build_start(task, submission, reply_name, submission.call_id)
            starts.append(replace(start, is_comparison=True))
    for response in (yield from context.query_all(GATEWAY, starts)):
        try:
            get_operation(response)
        except CorralError as error:
            if error.code != ErrorCode.KEY_CONFLICT:
                raise
            edited_ids.add(response.reply_to.removeprefix(QUERY_PREFIX))
    return edited_ids


def _make_edit_conflict(edited_ids: list[str]) -> CorralError:
    return CorralError(
        ErrorCode.KEY_CONFLICT,
        f"These tasks have changed since they ran: {', '.join(edited_ids)}. Nothing was started. "
        "With --retry, those that failed run as they are now, and the others keep their results. "
        "To run one in any case, give it a new `id`.",
    )
