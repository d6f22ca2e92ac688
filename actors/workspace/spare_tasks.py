"""A workspace's tasks while it is a spare, and the start of the task that claims it.

    preparation   create -> [setup] -> seal, or after a failure as a discard
    discard       [teardown] -> remove
    claim         create -> [teardown -> create] -> as any other OpenWorkspace

The first two come from `SparePools`, with an empty key, and SpareSettled is their reply.
"""

from msgspec.structs import replace

from corral.actors.workspace import closing
from corral.actors.workspace.context import WorkspaceContext
from corral.actors.workspace.jobs.interface import CreateResult, SealResult
from corral.actors.workspace.messages import GIT_GRACE_PERIODS, JobFinished
from corral.protocol.api.requests import Worktree
from corral.protocol.messages.base import GATEWAY, SPARES
from corral.protocol.messages.calls import DAEMON_ENVIRONMENT_NAME
from corral.protocol.messages.instructions import ExecuteTask, OpenWorkspace, RollBackWorkspace
from corral.protocol.messages.spares import KeepSpares, SpareSettled
from corral.protocol.messages.workspaces import ActiveTask, Checkout, WorkspaceRecord
from corral.protocol.storage.records import COMPLETION_BY_REASON, SUCCESS, Spare

PREPARATION_TIMEOUT_S = 3600


def build_preparation(request: KeepSpares, now: float) -> ExecuteTask:
    task = OpenWorkspace(
        caller=request.caller,
        deadline=now + PREPARATION_TIMEOUT_S,
        cwd=request.worktrees_directory,
        worktree=Worktree(base=request.base),
        source=request.source,
        spare=Spare(request.source, request.batch_key, defers_setup=request.defers_setup),
    )
    return ExecuteTask("", 0, task, GIT_GRACE_PERIODS)


def build_discard() -> ExecuteTask:
    """No caller's environment is kept for a spare, so `teardown` gets the daemon's."""
    task = RollBackWorkspace(caller=DAEMON_ENVIRONMENT_NAME, teardown=True)
    return ExecuteTask("", 0, task, GIT_GRACE_PERIODS)


def begin_task(context: WorkspaceContext, task: ActiveTask) -> None:
    record, request = context.record, task.request
    if isinstance(request, OpenWorkspace) and not record.id:
        root = f"{request.cwd}/{context.id}"
        # The seal searches for this name, so it must not occur in `root`.
        checkout = Checkout(root, f"spare{context.id[:-9:-1]}")
        context.record = WorkspaceRecord(
            context.id, root, context.now, "creating", checkout, spare=request.spare
        )
        context.enter_stage("create")
    elif record.spare and record.status != "removed":
        _begin_discard(context, run_teardown=record.status != "removing")
    else:  # it has been claimed or removed since
        context.task = None
        context.send(SPARES, SpareSettled(context.id))


def continue_preparation(context: WorkspaceContext, task: ActiveTask, event: JobFinished) -> None:
    spare, checkout = context.record.spare, context.record.checkout
    assert spare and checkout
    if error := task.completion.error if task.completion else event.error:
        is_canceled = task.completion == COMPLETION_BY_REASON["cancel"]
        if event.has_started and not (is_canceled or spare.batch_key):  # for `doctor`
            context.record = replace(context.record, spare=replace(spare, error=error.message))
        _begin_discard(context, run_teardown=task.stage != "create")
    elif task.stage == "create" and checkout.setup:
        context.enter_stage("setup")
    elif task.stage != "seal":
        context.enter_stage("seal")
    else:
        size = SealResult.decode(event.outputs).size or 0
        context.record = replace(
            context.record,
            checkout=replace(checkout, setup_ended_at=context.now),
            spare=replace(spare, size=size, output_tail=task.output_tail),
        )
        context.complete_task("active", SUCCESS)


def _begin_discard(context: WorkspaceContext, run_teardown: bool) -> None:
    context.record = replace(context.record, status="removing")
    context.task = task = ActiveTask(build_discard(), "removing", "stop")
    closing.close_worktree(context, task, run_teardown)


def begin_claim(context: WorkspaceContext, task: ActiveTask, new_record: WorkspaceRecord) -> None:
    """Replace the spare's record. If it has been discarded, the job makes a new worktree."""
    record = context.record
    assert record.spare and record.checkout and new_record.checkout
    teardown = record.checkout.teardown if record.status == "active" else ""
    context.task = replace(
        task,
        initial_status="creating",
        spare=replace(record.checkout, teardown=teardown),
        output_tail=record.spare.output_tail,
    )
    context.record = replace(
        new_record,
        checkout=replace(new_record.checkout, git_dir=record.checkout.git_dir),
        process_count=record.process_count,
        revision=record.revision,
    )


def apply_creation(context: WorkspaceContext, task: ActiveTask, event: JobFinished) -> ActiveTask:
    """Store what a successful "create" has reported about spares."""
    result, checkout = CreateResult.decode(event.outputs), context.record.checkout
    assert checkout
    task = replace(
        task,
        spare_count=result.spare_count or 0,
        is_spare_stale=task.is_spare_stale or result.is_spare_stale,
    )
    if task.spare and result.is_setup_done:
        checkout = replace(checkout, setup="", setup_ended_at=task.spare.setup_ended_at)
        context.record = replace(context.record, checkout=checkout)
    else:
        task = replace(task, output_tail=None)
    if task.spare and not result.needs_teardown:
        task = replace(task, spare=None)
        context.send(SPARES, SpareSettled(context.id))
    context.task = task
    return task


def request_refill(context: WorkspaceContext, task: ActiveTask) -> None:
    """Call it before the task completes, while the caller's environment still exists."""
    request, checkout = task.request, context.record.checkout
    if task.spare_count and isinstance(request, OpenWorkspace):
        assert request.worktree and checkout and checkout.project
        refill = KeepSpares(
            checkout.project,
            task.spare_count,
            request.caller,
            request.worktree.base,
            stale_before=context.record.created_at if task.is_spare_stale else 0,
        )
        context.send(GATEWAY, refill)
