"""The task that creates, restores or checks a workspace, and reverts that if it fails."""

from msgspec.structs import replace

from corral.actors.workspace import closing, spare_tasks, stages
from corral.actors.workspace.context import WorkspaceContext
from corral.actors.workspace.messages import (
    DirectoryProbed,
    JobFinished,
    ProbeDirectory,
)
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages.base import (
    JOBS,
    get_workspace_address,
)
from corral.protocol.messages.instructions import (
    OpenWorkspace,
)
from corral.protocol.messages.workspaces import (
    ActiveTask,
    Checkout,
    WorkspaceRecord,
)
from corral.protocol.storage.records import (
    SUCCESS,
    Completion,
    make_failure,
)

REMOVED = make_failure(
    ErrorCode.WORKSPACE_NOT_FOUND, "The worktree has been removed. Create another."
)
CANCELED_BY_ARCHIVE = Completion(
    "canceled",
    ErrorInfo(ErrorCode.CANCELED, "The workspace was archived. Use a new key to restore it."),
)


def begin_open(context: WorkspaceContext, task: ActiveTask, request: OpenWorkspace) -> None:
    record = context.record
    if record.status == "removing":
        context.complete_unsaved(REMOVED)
    elif not record.id and request.worktree:
        begin_creation(context, task, request)
    elif task.instruction.number < record.archived_by_phase:
        context.complete_unsaved(CANCELED_BY_ARCHIVE)
    elif record.checkout and record.status == "archived":
        context.record = replace(
            record, status="restoring", sandbox=request.sandbox or record.sandbox
        )
        context.enter_stage("unpack")
    else:
        context.send(JOBS, ProbeDirectory(get_workspace_address(context.id), request.cwd))


def begin_creation(context: WorkspaceContext, task: ActiveTask, request: OpenWorkspace) -> None:
    checkout = Checkout(request.cwd, stages.make_branch_name(context.id, request))
    source = request.base_workspace
    sandbox = request.sandbox or (source.sandbox if source else None)  # it gets those files
    record = WorkspaceRecord(
        context.id, request.cwd, context.now, "creating", checkout, sandbox=sandbox
    )
    if context.record.spare:
        spare_tasks.begin_claim(context, task, record)
    else:
        context.record = record
    context.enter_stage("create")


def handle_checked_out(context: WorkspaceContext, task: ActiveTask, event: JobFinished) -> None:
    if task.stage == "create":
        task = spare_tasks.apply_creation(context, task, event)
    if task.spare:  # its `setup` does not suit this request
        context.enter_stage("teardown")
    elif needs_assessment(context, event):
        context.enter_stage("assess")
    else:
        continue_open(context, task)


def handle_spare_torn_down(context: WorkspaceContext, task: ActiveTask, event: JobFinished) -> None:
    assert task.spare
    notes = (*task.notes, event.error.message) if event.error and event.has_started else task.notes
    context.task = task = replace(task, spare=replace(task.spare, teardown=""), notes=notes)
    if task.completion:
        revert_open(context, task, event)
    else:
        context.enter_stage("create")


def handle_probed(context: WorkspaceContext, task: ActiveTask, event: DirectoryProbed) -> None:
    record, request = context.record, task.request
    assert isinstance(request, OpenWorkspace)
    if task.completion or event.error:
        return context.complete_unsaved(task.completion or Completion("failed", event.error))
    context.record = record if record.id else WorkspaceRecord(context.id, request.cwd, context.now)
    if request.sandbox:
        context.record = replace(context.record, sandbox=request.sandbox)
    is_ready = record.status == "active" and not (record.checkout and record.checkout.setup)
    if needs_assessment(context, event):
        context.enter_stage("assess")
    elif is_ready and context.record.sandbox == record.sandbox and not record.restored_by_phase:
        context.complete_unsaved(SUCCESS)
    else:
        continue_open(context, task)


def needs_assessment(context: WorkspaceContext, event: DirectoryProbed | JobFinished) -> bool:
    checkout, request = context.record.checkout, context.task and context.task.request
    has_target = isinstance(request, OpenWorkspace) and request.merge_target
    return bool(checkout and (event.needs_assessment or checkout.distrust or has_target))


def continue_open(context: WorkspaceContext, task: ActiveTask) -> None:
    """Run `setup` if it has not succeeded yet, or else complete the task."""
    checkout = context.record.checkout
    if checkout and checkout.setup and context.has_queued_archive():
        context.complete_task("active", CANCELED_BY_ARCHIVE)
    elif checkout and checkout.setup:
        context.enter_stage("setup")
    else:
        if checkout and task.stage == "setup":
            checkout = replace(checkout, setup_ended_at=context.now)
            context.record = replace(context.record, checkout=checkout)
        if checkout and task.initial_status == "creating":
            context.record = replace(context.record, created_by_phase=task.instruction.number)
        restored_by_phase = task.instruction.number if context.is_restoring(task) else 0
        context.record = replace(context.record, restored_by_phase=restored_by_phase)
        spare_tasks.request_refill(context, task)
        context.complete_task("active", SUCCESS)


def revert_open(context: WorkspaceContext, task: ActiveTask, event: JobFinished) -> None:
    """The stage has failed or, if `task.completion` is set, the task was aborted."""
    completion = task.completion or Completion("failed", event.error)
    context.task = replace(task, completion=completion)
    was_archived = task.initial_status == "archived"
    is_unchanged = event.status.is_unchanged or (task.attempt == 1 and not event.has_started)
    if completion == CANCELED_BY_ARCHIVE or task.initial_status == "active":
        context.complete_task("active", completion)
    elif is_unchanged and task.stage in ("create", "unpack") and not task.spare:
        context.complete_task("archived" if was_archived else "removed", completion)
    elif was_archived:
        context.enter_stage("pack")
    else:
        context.record = replace(context.record, status="removing")
        has_run_setup = task.stage == "setup" or task.spare is not None
        closing.close_worktree(context, task, run_teardown=has_run_setup and not task.completion)
