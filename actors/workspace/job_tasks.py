"""The tasks that run a fixed list of stages in an active worktree. They have nothing to revert.

To add one: give it a step and a case in `list_stages`, and give each new stage a row in
`STAGES` and a case in `_build_work`, all in `stages`. `add_results` there fills its receipt.
"""

from msgspec.structs import replace

from corral.actors.workspace import closing, stages
from corral.actors.workspace.context import WorkspaceContext
from corral.actors.workspace.messages import JobFinished
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages.base import get_session_address, get_workspace_address
from corral.protocol.messages.instructions import ArchiveWorkspace
from corral.protocol.messages.workspaces import (
    ActiveTask,
    IdleAgentStopped,
    StopIdleAgent,
    WorkspaceAgent,
)
from corral.protocol.storage.records import SUCCESS, Completion, make_failure


def begin_task(context: WorkspaceContext, task: ActiveTask) -> None:
    record, request = context.record, task.request
    if record.checkout and isinstance(request, ArchiveWorkspace) and request.merged:
        head, commit = request.merged.head, request.merged_commit
        if commit:  # the changeset was not empty
            checkout = replace(record.checkout, merged_head=head, merged_commit=commit)
            checkout = replace(checkout, merged_base=checkout.merged_base or request.merged.base)
            context.record = replace(record, checkout=checkout)
    if not record.checkout:
        message = f"The workspace {context.id} is no worktree. Start the work with --worktree."
        context.complete_unsaved(make_failure(ErrorCode.INVALID_REQUEST, message))
    elif record.status == "active":
        _enter_next_stage(context, task)
    elif isinstance(request, ArchiveWorkspace):
        closing.claim_workspace(context, "archiving")
    else:
        message = f"The workspace {context.id} was archived meanwhile. Repeat the request."
        context.complete_unsaved(make_failure(ErrorCode.WORKSPACE_FAILED, message))


def handle_agents_listed(
    context: WorkspaceContext, task: ActiveTask, agents: tuple[WorkspaceAgent, ...]
) -> None:
    """While the journal holds `task`, a new turn waits for an OpenWorkspace behind it."""
    for agent in agents:
        if agent.is_busy and agent.agent_id != task.request.agent_id:
            return _fail_task(context, task, _make_busy_error(agent.agent_id))
    context.stopping_agent_ids = [agent.agent_id for agent in agents if not agent.is_archived]
    for agent_id in context.stopping_agent_ids:
        stop_idle_agent(context, agent_id)
    if not context.stopping_agent_ids:
        _enter_next_stage(context, task)


def stop_idle_agent(context: WorkspaceContext, agent_id: str) -> None:
    request = StopIdleAgent(get_workspace_address(context.id), context.record.revision)
    context.send(get_session_address(agent_id), request)


def handle_agent_stopped(
    context: WorkspaceContext, task: ActiveTask, event: IdleAgentStopped
) -> None:
    if event.revision != context.record.revision:
        return  # a late reply to an earlier task
    if event.is_busy:
        return _fail_task(context, task, _make_busy_error(event.agent_id))
    if event.error:
        return _fail_task(context, task, closing.make_stop_error(event.agent_id, event.error))
    context.stopping_agent_ids.remove(event.agent_id)
    if not context.stopping_agent_ids:
        _enter_next_stage(context, task)


def handle_job_finished(context: WorkspaceContext, task: ActiveTask, event: JobFinished) -> None:
    context.task = task = replace(task, outputs=task.outputs | event.outputs)
    if task.completion:
        context.complete_task("active", task.completion)
    elif event.error:
        _fail_task(context, task, event.error)
    else:
        _enter_next_stage(context, task)


def _enter_next_stage(context: WorkspaceContext, task: ActiveTask) -> None:
    path = ("probe", *stages.list_stages(task.request))
    match path[path.index(task.stage) + 1 :]:
        case ("suspend", *_):
            context.set_stage(task, "suspend")
            context.save_record(list_agents=True)
        case (stage, *_):
            context.enter_stage(stage)
        case _ if isinstance(task.request, ArchiveWorkspace):
            closing.claim_workspace(context, "archiving")
        case _:
            context.complete_task("active", SUCCESS)


def _fail_task(context: WorkspaceContext, task: ActiveTask, error: ErrorInfo) -> None:
    if isinstance(task.request, ArchiveWorkspace):  # the merge before it has succeeded
        context.task = replace(task, notes=(*task.notes, f"The worktree was kept. {error.message}"))
        context.complete_task("active", SUCCESS)
    else:
        context.complete_task("active", Completion("failed", error))


def _make_busy_error(agent_id: str) -> ErrorInfo:
    message = f"The agent {agent_id} has a turn running or queued in the worktree. "
    return ErrorInfo(ErrorCode.AGENT_BUSY, message + "Wait for it, or run `corral stop`.")
