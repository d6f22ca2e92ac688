"""The task that deletes a worktree: an archive, with a stage before it and a stage after it.

"audit" refuses unmerged work before any agent is stopped. "delete" checks again, because only an
archive is certain not to change, and it keeps the archive if work has arrived in between.
"""

from corral.actors.workspace import closing
from corral.actors.workspace.context import WorkspaceContext
from corral.actors.workspace.jobs.interface import DeleteResult
from corral.actors.workspace.messages import JobFinished
from corral.protocol.api.errors import ErrorCode
from corral.protocol.messages.instructions import DeleteWorkspace
from corral.protocol.messages.workspaces import ActiveTask
from corral.protocol.storage.records import SUCCESS, Completion, make_failure


def begin_task(context: WorkspaceContext, request: DeleteWorkspace) -> None:
    if not context.record.checkout:
        message = (
            f"The workspace {context.id} is a directory of yours, which corral never deletes. "
            "Hide it with `corral workspace archive`."
        )
        context.complete_unsaved(make_failure(ErrorCode.INVALID_REQUEST, message))
    elif request.force or context.record.status == "archived":
        closing.claim_workspace(context, "archiving")
    else:
        context.enter_stage("audit")


def handle_job_finished(context: WorkspaceContext, task: ActiveTask, event: JobFinished) -> None:
    failure = Completion("failed", event.error) if event.error else None
    if task.stage == "delete":
        is_removed = DeleteResult.decode(event.outputs).is_committed
        context.complete_task("removed" if is_removed else "archived", failure or SUCCESS)
    elif completion := task.completion or failure:
        context.complete_task(task.initial_status, completion)
    else:
        closing.claim_workspace(context, "archiving")
