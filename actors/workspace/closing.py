"""The tasks that archive or remove a workspace: first its agents, then `teardown`, then files."""

from msgspec.structs import replace

from corral.actors.workspace import stages
from corral.actors.workspace.context import WorkspaceContext
from corral.actors.workspace.messages import (
    GIT_GRACE_PERIODS,
    JobFinished,
)
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.replies import ErrorReply, OperationReply
from corral.protocol.api.requests import Control
from corral.protocol.api.results import WorkspaceStatus
from corral.protocol.messages.base import (
    get_fence_address,
    get_workspace_address,
)
from corral.protocol.messages.calls import (
    DAEMON_ENVIRONMENT_NAME,
    ClientRequest,
    ClientResponse,
    ReplyAddress,
)
from corral.protocol.messages.instructions import (
    ArchiveWorkspace,
    DeleteWorkspace,
    ExecuteTask,
    RollBackWorkspace,
)
from corral.protocol.messages.workspaces import (
    ActiveTask,
    WorkspaceAgent,
)
from corral.protocol.storage.records import (
    SUCCESS,
    Completion,
    make_failure,
)

MAX_REMOVAL_RETRIES = 12  # the delay doubles each time: 68 minutes in all
_ArchivingTask = ArchiveWorkspace | DeleteWorkspace


def claim_workspace(context: WorkspaceContext, status: WorkspaceStatus) -> None:
    """One transaction stores `status`, which blocks new agents, and lists the existing ones."""
    assert context.task
    context.record = replace(context.record, status=status)
    context.set_stage(replace(context.task, process=None, keeper=None), "stop")
    context.save_record(list_agents=True)


def handle_agents_listed(
    context: WorkspaceContext, task: ActiveTask, agents: tuple[WorkspaceAgent, ...]
) -> None:
    request = task.request
    other_agents = [agent for agent in agents if agent.agent_id != request.agent_id]
    busy_ids = [agent.agent_id for agent in other_agents if agent.is_busy]
    if isinstance(request, RollBackWorkspace) and context.record.status == "archiving":
        _revert_restore(context, task, agents)
    elif isinstance(request, RollBackWorkspace) and other_agents:
        context.task = replace(task, notes=("The worktree was kept: another agent uses it.",))
        context.complete_task("active", SUCCESS)
    elif isinstance(request, RollBackWorkspace):
        close_worktree(context, task, request.teardown)
    elif isinstance(request, DeleteWorkspace) and busy_ids and not request.force:
        message = (
            f"The agent {busy_ids[0]} is working in the worktree. Wait for it, or add --force."
        )
        context.complete_task(task.initial_status, make_failure(ErrorCode.AGENT_BUSY, message))
    elif (request.agent_id or stages.list_stages(request)) and busy_ids:
        notes = ("The worktree was kept: another agent is working in it.",)
        stop_agents(context, replace(task, keeps_workspace=True, notes=notes), ())
    else:
        # An agent that is being unarchived is still marked `is_archived`, yet may start a turn.
        moves_files = context.record.checkout is not None and task.initial_status != "archived"
        agent_ids = [
            agent.agent_id for agent in other_agents if moves_files or not agent.is_archived
        ]
        log_agent_id = request.agent_id or (other_agents[-1].agent_id if other_agents else None)
        stop_agents(context, replace(task, log_agent_id=log_agent_id), tuple(agent_ids))


def _revert_restore(
    context: WorkspaceContext, task: ActiveTask, agents: tuple[WorkspaceAgent, ...]
) -> None:
    """`teardown` has run at the earlier archive, so it is not due."""
    if any(agent.is_busy or not agent.is_archived for agent in agents):
        context.task = replace(task, notes=("The worktree was restored: an agent uses it.",))
        return context.complete_task("active", SUCCESS)
    note = f"The worktree is still archived. To edit it: `corral workspace restore {context.id}`."
    context.task = replace(task, notes=(note,))
    context.enter_stage("pack")


def stop_agents(
    context: WorkspaceContext, task: ActiveTask, other_agent_ids: tuple[str, ...]
) -> None:
    task = context.set_stage(task, "stop")
    context.stopping_agent_ids = [*other_agent_ids, *filter(None, [task.request.agent_id])]
    for agent_id in context.stopping_agent_ids:
        archive_agent(context, task, agent_id)
    _continue_if_agents_stopped(context, task)


def archive_agent(context: WorkspaceContext, task: ActiveTask, agent_id: str) -> None:
    """Send the request that a client would, which has the same guarantees."""
    key = f"archive-{context.id}-{task.instruction.number}-{agent_id}"
    reply_to = ReplyAddress(get_workspace_address(context.id), agent_id, key)
    control = Control(key, "archive", agent_id)
    request = ClientRequest(reply_to, control, task.instruction.grace_periods)
    context.send(get_fence_address(key), request)


def handle_agent_response(
    context: WorkspaceContext, task: ActiveTask, agent_id: str, response: ClientResponse
) -> None:
    reply = response.reply
    assert isinstance(reply, OperationReply | ErrorReply)
    operation = reply.operation if isinstance(reply, OperationReply) else None
    error = reply.operation.error if isinstance(reply, OperationReply) else reply.error
    if operation and operation.outcome == "pending":
        archive_agent(context, task, agent_id)
    elif error and error.code != ErrorCode.AGENT_NOT_FOUND:
        failure = Completion("failed", make_stop_error(agent_id, error))
        context.complete_task(task.initial_status, failure)
    else:
        context.stopping_agent_ids.remove(agent_id)
        _continue_if_agents_stopped(context, task)


def make_stop_error(agent_id: str, cause: ErrorInfo) -> ErrorInfo:
    message = f"Cannot confirm that the agent {agent_id} has stopped. {cause.message}"
    return ErrorInfo(ErrorCode.WORKSPACE_FAILED, message)


def _continue_if_agents_stopped(context: WorkspaceContext, task: ActiveTask) -> None:
    if context.stopping_agent_ids:
        return
    if task.keeps_workspace:
        context.complete_task(task.initial_status, SUCCESS)
    elif context.record.checkout:
        close_worktree(context, task, run_teardown=task.initial_status == "active")
    else:
        context.complete_task("archived", SUCCESS)


def close_worktree(context: WorkspaceContext, task: ActiveTask, run_teardown: bool) -> None:
    checkout = task.spare or context.record.checkout
    assert checkout
    if run_teardown and checkout.teardown:
        context.enter_stage("teardown")
    else:
        context.enter_stage("pack" if isinstance(task.request, _ArchivingTask) else "remove")


def handle_teardown_finished(
    context: WorkspaceContext, task: ActiveTask, event: JobFinished
) -> None:
    if task.completion and isinstance(task.request, _ArchivingTask):
        return context.complete_task(task.initial_status, task.completion)
    if event.error and event.has_started:
        context.task = replace(task, notes=(*task.notes, event.error.message))
    close_worktree(context, task, run_teardown=False)


def handle_cleanup_finished(
    context: WorkspaceContext, task: ActiveTask, event: JobFinished
) -> None:
    """Even a failed "pack" gives "archived": the next "unpack" completes any partial move."""
    status: WorkspaceStatus = "removed" if task.stage == "remove" else "archived"
    is_deletion = task.stage == "pack" and isinstance(task.request, DeleteWorkspace)
    if is_deletion and not (event.error or task.completion):
        return context.enter_stage("delete")
    if not event.error:
        return context.complete_task(status, task.completion or SUCCESS)
    if task.stage == "remove":
        status = "removing"
        _schedule_removal_retry(context)
    elif isinstance(task.request, _ArchivingTask) and event.status.is_unchanged:
        status = task.initial_status
    if task.completion:
        note = f"Rollback of workspace {context.id} failed: {event.error.message}"
        context.task = replace(task, notes=(*task.notes, note))
    context.complete_task(status, task.completion or Completion("failed", event.error))


def _schedule_removal_retry(context: WorkspaceContext) -> None:
    """The cause, such as a full disk, may be temporary. A restart or an archive retries too."""
    if context.removal_failure_count < MAX_REMOVAL_RETRIES:
        context.removal_retry_at = context.now + 2**context.removal_failure_count
        context.removal_failure_count += 1


def get_removal_retry_time(context: WorkspaceContext) -> float | None:
    return context.removal_retry_at if context.record.status == "removing" else None


def retry_removal(context: WorkspaceContext) -> None:
    context.removal_retry_at = None
    request = RollBackWorkspace(caller=DAEMON_ENVIRONMENT_NAME, teardown=False)
    context.task = ActiveTask(ExecuteTask("", 0, request, GIT_GRACE_PERIODS), "removing")
    context.enter_stage("remove")
