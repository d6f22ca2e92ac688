"""The steps of a "working" phase. `Phase.steps` is journaled, and its first item is in progress.

To add a step: add its name to `Step`, give it a task in `_build_task`, and schedule it in
`plan_steps`, or in `_choose_cleanup_step` if it depends on the result. Recovery, deadlines and
cancels then apply to it, because `build_instruction` depends only on the stored record.
"""

from typing import assert_never

from msgspec.structs import replace

from corral.actors.fence import follow_ups, merging, outages, phases, remote
from corral.actors.fence.idempotency import build_from_options, get_worktree
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.requests import (
    Control,
    Create,
    CreateWorkspace,
    RemoveWorkspace,
    Run,
    SendPrompt,
    TurnRequest,
)
from corral.protocol.messages.base import (
    Message,
    get_host_address,
    get_merge_queue_address,
    get_session_address,
    get_workspace_address,
)
from corral.protocol.messages.instructions import (
    Abort,
    ArchiveWorkspace,
    DeleteWorkspace,
    ExecuteTask,
    Finished,
    MergeChangeset,
    OpenWorkspace,
    RollBackWorkspace,
    Steer,
    StopTask,
    Task,
    Turn,
    WorkspaceTask,
)
from corral.protocol.messages.journal import (
    AnyChange,
    RemoveAgent,
    SetAgentLocation,
    SetConversation,
    UseAgent,
)
from corral.protocol.messages.workspaces import Head
from corral.protocol.storage.digests import derive_merge_queue_id
from corral.protocol.storage.records import (
    COMPLETION_BY_REASON,
    Completion,
    OperationRecord,
    Phase,
    Step,
)

_UNABORTABLE_STEPS: tuple[Step, ...] = ("halt", "undo")


def plan_steps(phase: Phase, agent_is_archived: bool) -> tuple[Step, ...]:
    if phase.host:  # one step stands for all of the host's
        return ("turn",) if phase.kind in ("run", "send") else ("halt",)
    if phase.steps:  # it has waited for an outage, with its workspace open
        return phase.steps
    final_steps = merging.list_final_steps(phase)
    match phase.kind:
        case _ if phase.changeset:  # its merge has failed
            return ("open", "hand_back", "turn", *final_steps)
        case "merge" if not phase.follow_up.turn_index:
            return ("open", *final_steps)
        case "send" if not (agent_is_archived or phase.merges):  # "open" checks the target
            return ("turn", *final_steps)
        case "run" | "create" | "send" | "merge":
            return ("open", "turn", *final_steps)
        case "push":
            return ("open", "commit", "push")
        case "remove_workspace":
            return ("delete",)
        case "create_workspace" | "restore":
            return ("open",)
        case "archive_workspace":
            return ("shelve",)
        case "interrupt" | "stop" | "archive" | "release" | "absolve":
            return ("halt",)
        case _:
            assert_never(phase.kind)


def build_instruction(
    record: OperationRecord, phase: Phase, force: bool, is_first: bool, is_probe: bool
) -> tuple[str, Message]:
    """Return the worker's address and the instruction for the current step. It is idempotent."""
    if phase.host:
        return get_host_address(phase.host), remote.build_relay(record, phase, force, is_first)
    task = _build_task(record, phase, force)
    if is_probe and isinstance(task, Turn):
        task = replace(task, is_probe=True)
    if isinstance(task, WorkspaceTask):
        address = get_workspace_address(phase.target.workspace_id)
    elif isinstance(task, MergeChangeset):
        address = get_merge_queue_address(derive_merge_queue_id(task.changeset))
    else:
        address = get_session_address(phase.agent_id)
    instruction = ExecuteTask(record.key, phase.number, task, record.grace_periods)
    if (reason := record.fence or phase.abort_reason) and phase.steps[0] not in _UNABORTABLE_STEPS:
        return address, Abort(instruction, reason, force)
    return address, instruction


def _build_task(record: OperationRecord, phase: Phase, force: bool) -> Task:
    request, step = phase.request, phase.steps[0]
    match step:
        case "open":
            owner = phase.agent or record.sandbox_ceiling
            sandbox = owner.sandbox if owner else None
            task = OpenWorkspace(caller=phase.callers[-1], cwd=phase.target.cwd, sandbox=sandbox)
            if isinstance(request, Run | SendPrompt) and request.merge_into:
                task = replace(task, merge_target=request.merge_into)
            if worktree := get_worktree(request):
                assert isinstance(request, Run | Create | CreateWorkspace)
                title = phase.agent.title if phase.agent else None
                copies_files = isinstance(request, Run | Create) and request.fork is not None
                task = replace(
                    task,
                    worktree=worktree,
                    source=request.cwd,
                    title=title,
                    copies_files=copies_files or phase.base_workspace is not None,
                    base_workspace=phase.base_workspace,
                )
            return _add_limits(task, record, phase)
        case "shelve" if phase.merges:
            changeset, commit = phase.changeset, phase.merged_commit
            caller = phase.callers[-1]
            archive = ArchiveWorkspace(caller=caller, merged=changeset, merged_commit=commit)
            return replace(_add_limits(archive, record, phase), agent_id=None)
        case "shelve":
            return _add_limits(ArchiveWorkspace(caller=phase.callers[-1]), record, phase)
        case "undo":
            # Nothing may start under a fenced key, including the teardown script.
            return RollBackWorkspace(
                caller=phase.callers[-1], agent_id=phase.agent_id, teardown=not record.fence
            )
        case "commit" | "hand_back" | "push":
            return _add_limits(merging.build_workspace_task(phase), record, phase)
        case "merge":
            return merging.build_merge_task(record, phase)
        case "delete":
            assert isinstance(request, RemoveWorkspace)
            delete = DeleteWorkspace(caller=phase.callers[-1], force=request.force)
            return _add_limits(delete, record, phase)
        case "turn":
            return _build_turn(record, phase)
        case "steer":
            assert isinstance(request, SendPrompt) and phase.boot
            return build_from_options(Steer, request, boot=phase.boot)
        case "halt":
            assert phase.kind in ("interrupt", "stop", "archive", "release", "absolve")
            return StopTask(phase.kind, force or (isinstance(request, Control) and request.force))
        case _:
            assert_never(step)


def _add_limits[T: WorkspaceTask](task: T, record: OperationRecord, phase: Phase) -> T:
    agent_id = phase.agent_id if phases.needs_admission(phase) else None
    return replace(
        task, agent_id=agent_id, deadline=record.deadline, lease_until=record.lease_until
    )


def _build_turn(record: OperationRecord, phase: Phase) -> Turn:
    request = phase.request
    assert isinstance(request, Create | TurnRequest)
    assert phase.agent and phase.caller and phase.boot and record.permissions
    return build_from_options(
        Turn,
        request,
        agent=phase.agent,
        keep=_keeps_process(phase),
        permissions=record.permissions,
        allow=record.allow,
        caller=phase.caller,
        boot=phase.boot,
        deadline=record.deadline,
        lease_until=record.lease_until,
        budgeted=record.budgeted,
        parent_key=record.parent,
        awaits_outage=outages.can_outlast_outage(phase),
        has_fallback=outages.has_fallback(phase),
        **follow_ups.get_turn_fields(phase),
    )


def _keeps_process(phase: Phase) -> bool:
    return phase.request.keep if isinstance(phase.request, Run) else not phase.commits


def get_head_directory(phase: Phase, report: Finished) -> str | None:
    """Return where to read git's HEAD after this step: after a turn, commit or successful open."""
    if report.step in ("turn", "commit") or _has_opened(report):
        return report.location.cwd if report.location else phase.target.cwd
    return None


def apply_report(
    record: OperationRecord, phase: Phase, report: Finished, head: Head, boot: str, now: float
) -> phases.PhaseUpdate:
    """Apply the result of the current step, and go to the next step or complete the phase."""
    phase, agent_changes = _update_location(phase, report, head)
    if phase.agent and report.conversation and report.conversation != phase.agent.conversation:
        agent_changes.append(SetConversation(phase.agent.id, report.conversation))
        phase = phases.replace_target(phase, conversation=report.conversation)
    phase, changes = _advance_step(record, phase, report, boot, now)
    return phase, agent_changes + changes


def _has_opened(report: Finished) -> bool:
    return report.step == "open" and report.completion.result == "succeeded"


def _update_location(phase: Phase, report: Finished, head: Head) -> phases.PhaseUpdate:
    has_opened, stored_agent = _has_opened(report), phase.agent
    if report.location:
        phase = phases.replace_target(phase, cwd=report.location.cwd, branch=report.location.branch)
    if phase.target.branch and head.branch:  # the agent may have switched branches
        phase = phases.replace_target(phase, branch=head.branch)
    agent = phase.agent
    if agent and has_opened:
        agent = replace(agent, distrust=report.distrust)
    changes: list[AnyChange] = []
    if agent and agent.id and agent != stored_agent:
        changes.append(SetAgentLocation(agent.id, agent.cwd, agent.branch, agent.distrust))
    # The agent stays archived until its workspace is open.
    if has_opened and phase.kind in ("send", "merge") and phases.needs_admission(phase):
        changes.append(UseAgent(phase.agent_id, phase.number))
    may_be_last_step = report.step != "open" or len(phase.steps) == 1
    phase = replace(
        phase,
        agent=agent,
        start_commit=phase.start_commit or (head.commit if has_opened else None),
        end_commit=head.commit if may_be_last_step and head.commit else phase.end_commit,
        worktree_archived=report.worktree_archived,
        worktree_restored=phase.kind == "merge"
        and (phase.worktree_restored or report.worktree_restored),
        merged_commit=phase.merged_commit or report.merged_commit,
        notes=tuple(dict.fromkeys(phase.notes + report.notes)),  # attempts may repeat one
    )
    return phase, changes


def _advance_step(
    record: OperationRecord, phase: Phase, report: Finished, boot: str, now: float
) -> phases.PhaseUpdate:
    completion, error, next_steps = report.completion, report.completion.error, phase.steps[1:]
    has_stopped_agents = report.step == "commit" and completion.result == "succeeded"
    if report.step == "turn" or has_stopped_agents:
        phase = replace(phase, left_idle=report.left_idle)
    if phase.deferred_completion:  # a cleanup step cannot change the result
        notes = (f"The cleanup of the workspace failed: {error.message}",) if error else ()
        annotated_phase = replace(phase, notes=phase.notes + notes)
        return phases.complete_phase(annotated_phase, phase.deferred_completion)
    is_aborted = record.fence or phase.abort_reason
    if completion.result == "succeeded" and next_steps and not is_aborted:
        phase = replace(phase, steps=next_steps, boot=boot)
        return merging.store_step_output(phase, report, now), []
    if merging.needs_attempt(phase, report) and not is_aborted:
        return merging.plan_attempt(phase, completion), []
    if report.step == "steer" and error and error.code == ErrorCode.AGENT_BUSY:
        # No turn was running, so the prompt is queued as a turn of its own.
        assert isinstance(phase.request, SendPrompt)
        request = replace(phase.request, busy="queue")
        requeued_phase = phases.set_stage(phase, "waiting", steps=(), request=request)
        return requeued_phase, phases.drop_claims(phase)
    needs_follow_up = report.step == "turn" and follow_ups.needs_follow_up(phase, completion)
    # A fence overrides the result if work remains, or if the agent is not registered yet.
    is_unmerged = report.step == "merge" and completion.result != "succeeded"
    is_unfinished = next_steps or needs_follow_up or is_unmerged or phase.kind == "create"
    abort_reason = phase.abort_reason or (record.fence if is_unfinished else None)
    if needs_follow_up and report.left_idle and not (record.fence or _keeps_process(phase)):
        abort_reason = None  # the follow-up is sent in an Abort, which ends the process kept for it
    if abort_reason and completion.result is not None:
        aborted = COMPLETION_BY_REASON[abort_reason]
        completion = replace(completion, result=aborted.result, error=aborted.error, outage=None)
    elif needs_follow_up:
        phase = follow_ups.plan_follow_up(phase, completion)
        if completion.outage:
            return outages.begin_wait(record, phase, completion, now), []
        return replace(phase, boot=boot, outage_wait=None), []
    is_open = report.step != "open" or _has_opened(report)  # a failed open rolls itself back
    return conclude_phase(record, phase, completion, is_open)


def conclude_phase(
    record: OperationRecord, phase: Phase, completion: Completion, is_open: bool
) -> phases.PhaseUpdate:
    """Complete `phase`, after any cleanup. `is_open` says whether it has opened its workspace."""
    completion = follow_ups.add_earlier_turns(phase, completion)
    step = _choose_cleanup_step(record, phase, completion, is_open)
    if step is None:
        return phases.complete_phase(phase, completion)
    if phase.stage == "queued":
        phase = phases.set_stage(phase, "working", outage_wait=None)
    # The claims are held until the cleanup ends, so that no retry starts during it.
    phase = replace(
        phase,
        steps=(step,),
        deferred_completion=completion,
        agent_removed=step == "undo" and phase.makes_worktree,
    )
    # An agent that has a process stays listed, so that an archive of the worktree stops it.
    should_remove = phase.agent_removed and not phase.left_idle
    return phase, [RemoveAgent(phase.agent_id)] if should_remove else []


def _choose_cleanup_step(
    record: OperationRecord, phase: Phase, completion: Completion, is_open: bool
) -> Step | None:
    """Return the workspace step, if any, that must run before `completion` is published."""
    if phase.makes_worktree and is_open and completion.did_nothing:
        return "undo"
    archives = phase.merges or (isinstance(phase.request, Run) and phase.request.archive)
    if archives and completion.result == "succeeded" and not record.fence:
        return "shelve"
    return "undo" if phase.worktree_restored and not phase.follow_up.turn_index else None
