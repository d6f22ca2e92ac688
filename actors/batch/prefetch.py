"""Has spares prepared for the tasks that start next. Each task's Run claims one by itself."""

from corral.actors.batch import runs
from corral.actors.batch.context import BatchContext, PrefetchState, SpareNeed
from corral.actors.runtime.coroutine_machine import Handler
from corral.protocol.api.requests import PlannedTask, SubmitBatch
from corral.protocol.messages.admission import WatchCircuits
from corral.protocol.messages.base import ADMISSION, GATEWAY
from corral.protocol.messages.batches import LoadTask, TaskLoaded
from corral.protocol.messages.spares import KeepSpares, ReleaseSpares
from corral.protocol.storage.batches import BatchRecord, Submission

MAX_PREFETCH_COUNT = 8  # or `jobs`, if that is less


def should_prefetch(request: SubmitBatch) -> bool:
    """Whether any task that could use a spare may have to wait for another."""
    assert request.jobs
    return any(
        _can_use_spare(task) and (task.after or len(request.tasks) > request.jobs)
        for task in request.tasks
    )


def update_spares(context: BatchContext, record: BatchRecord) -> Handler[None]:
    """Request the spares of the next tasks or, once no task can start, release all of them."""
    schedule, state = context.schedule, context.prefetch
    if not record.uses_spares:
        return
    if schedule.is_finished or schedule.is_fenced or record.stage == "stopping":
        release_spares(context, record)
    elif state.stage != "active":
        context.prefetch = PrefetchState("active")
        context.send(ADMISSION, WatchCircuits(context.key, is_watching=True))
    elif state.open_circuits is not None:
        yield from _load_needs(context, record)
        _send_requests(context, record)


def release_spares(context: BatchContext, record: BatchRecord) -> None:
    if record.uses_spares and context.prefetch.stage in ("idle", "active"):
        context.prefetch = PrefetchState("releasing")
        context.send(ADMISSION, WatchCircuits(context.key, is_watching=False))
        context.send(GATEWAY, ReleaseSpares(context.key))


def awaits_release(context: BatchContext, record: BatchRecord) -> bool:
    """A slow removal must not make `daemon stop` fail. The next start completes it."""
    may_wait = record.stage != "stopping" or context.stop_deadline is not None
    return record.uses_spares and context.prefetch.stage != "released" and may_wait


def handle_released(context: BatchContext) -> None:
    if context.prefetch.stage == "releasing":
        context.prefetch.stage = "released"


def resend_requests(context: BatchContext) -> None:
    """The process of the spares has restarted, and has lost them."""
    context.prefetch.requests = {}
    if context.prefetch.stage == "releasing":
        context.send(GATEWAY, ReleaseSpares(context.key))


def _can_use_spare(task: PlannedTask) -> bool:
    run = task.run
    has_other_source = task.base_from or task.fork_from or task.host or run.fork or run.workspace
    return bool(
        run.worktree and not (run.worktree.pr or run.worktree.base_from or has_other_source)
    )


def _load_needs(context: BatchContext, record: BatchRecord) -> Handler[None]:
    """Load the plan of each task once, when it becomes one of the next."""
    schedule, needs = context.schedule, {}
    for task_id in schedule.list_next_ids(min(record.jobs, MAX_PREFETCH_COUNT)):
        if task_id in context.prefetch.needs:
            needs[task_id] = context.prefetch.needs[task_id]
            continue
        attempt = schedule.nodes[task_id].state.attempt
        loaded: TaskLoaded = yield from context.query_journal(
            LoadTask(context.key, task_id, attempt)
        )
        task = runs.bind_to_batch(loaded.plan.task, record, attempt, wait=True)
        run, worktree = task.run, task.run.worktree
        needs[task_id] = None
        shares_worktree = loaded.plan.branch_from or (attempt > 1 and worktree and worktree.branch)
        if worktree and _can_use_spare(task) and not shares_worktree:
            needs[task_id] = SpareNeed(
                run.cwd, worktree.base, task.environment_index, run.provider, run.model
            )
    context.prefetch.needs = needs


def _send_requests(context: BatchContext, record: BatchRecord) -> None:
    state, submission = context.prefetch, record.submission
    needs_by_source: dict[str, list[SpareNeed]] = {source: [] for source in state.requests}
    for task_id, need in state.needs.items():
        if need and _can_prepare(context, submission, task_id, need):
            needs_by_source.setdefault(need.source, []).append(need)
    # Any task may claim any spare, and its `setup` may read what the tasks of its `after` produce.
    # If tasks run serially, `setup` may reset a resource, such as a database, that one is using.
    defers_setup = record.jobs == 1 or state.is_serial or context.schedule.has_blocked_task
    for source, needs in needs_by_source.items():
        request = KeepSpares(
            source,
            len(needs),
            submission.environment,
            base=needs[0].base if needs else None,
            batch_key=context.key,
            environment_index=needs[0].environment_index if needs else None,
            defers_setup=defers_setup,
        )
        if request != state.requests.pop(source, None):
            context.send(GATEWAY, request)
        if needs:
            state.requests[source] = request


def _can_prepare(
    context: BatchContext, submission: Submission, task_id: str, need: SpareNeed
) -> bool:
    if submission.calling_agent or submission.remote_origin:
        return False  # only the task's fence checks that such a submitter may use `need.source`
    if need.base and context.schedule.nodes[task_id].blocker_count:
        return False  # its dependencies may still create or move `base`, by merging into it
    return not any(
        (circuit.provider, circuit.model) == (need.provider, need.model)
        for circuit in context.prefetch.open_circuits or ()
    )
