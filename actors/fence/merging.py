"""The steps that commit, push or merge a worktree's work, and the attempts that follow a failure.

An attempt enters admission again under a new number. So it is ordered after whatever its agent
did meanwhile, and no worker takes its instructions for repeats.
"""

from msgspec.structs import replace

from corral.actors.fence import follow_ups, phases
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.requests import Merge, PushWorkspace, Run, SendPrompt, TurnRequest
from corral.protocol.api.validation import make_request_error
from corral.protocol.messages.instructions import (
    CommitWorkspace,
    Finished,
    HandBackChangeset,
    MergeChangeset,
    PushBranch,
)
from corral.protocol.messages.journal import Loaded
from corral.protocol.storage.records import (
    MAX_EXCERPT_CHARS,
    Completion,
    OperationRecord,
    Phase,
    Sandbox,
    Step,
    WorkSummary,
)
lazy from corral.actors.fence import commit_messages

_NO_AGENT_NOTE = "The worktree has no agent, so --attempts has no effect."
_HAND_BACK_PROMPT = (
    "Your work could not be merged into the branch {target}. It has been applied to that branch's "
    "latest commit, in your working tree. Edit the files so that both your task and the changes "
    "of that branch work. Do not commit, rebase or merge: that is done for you afterwards."
)


def add_work_summary(phase: Phase, loaded: Loaded) -> Phase:
    """Give a new `phase` that commits its WorkSummary and, for further attempts, its agent."""
    request, work = phase.request, loaded.work or WorkSummary()
    assert request
    if not phase.is_in_worktree:
        raise make_request_error(
            f"{phase.target.cwd} is not a worktree that corral created, so corral commits "
            "nothing there. Run the task with --worktree."
        )
    if isinstance(request, Run | SendPrompt):
        key, title = request.key, request.title if isinstance(request, Run) else None
        if phase.correction and phase.agent:  # it commits the work of its task
            key, title = phase.correction.attempt_key, phase.agent.title
        work = WorkSummary(
            key,
            title,
            phase.prompt_excerpt,
            check=phase.check or work.check,
            check_cwd=None if phase.check else work.check_cwd,
        )
    elif isinstance(request, Merge) and (request.attempts or 1) > 1:
        agent = loaded.agent or phase.agent
        phase = replace(phase, agent=agent, notes=() if agent else (_NO_AGENT_NOTE,))
    return replace(phase, work=replace(work, key=work.key or request.key))


def list_final_steps(phase: Phase) -> tuple[Step, ...]:
    """Return the steps that follow a successful turn."""
    if phase.merges:
        return ("commit", "merge")
    return ("commit",) if phase.commits else ()


def build_workspace_task(phase: Phase) -> CommitWorkspace | HandBackChangeset | PushBranch:
    request, work, caller = phase.request, phase.work, phase.callers[-1]
    assert work
    if phase.step == "commit":
        return CommitWorkspace(
            caller=caller,
            message=commit_messages.build_commit_message(work),
            moves_branch=phase.moves_branch,
            target=_get_target_branch(phase),
        )
    assert phase.changeset
    if not isinstance(request, PushWorkspace):
        return HandBackChangeset(caller=caller, changeset=phase.changeset)
    return PushBranch(
        caller=caller,
        changeset=phase.changeset,
        open_pr=request.open_pr,
        title=commit_messages.build_subject(work),
        body=commit_messages.build_pull_request_body(work),
    )


def _get_target_branch(phase: Phase) -> str | None:
    request = phase.request
    if isinstance(request, Run | SendPrompt):
        return request.merge_into
    return request.into if isinstance(request, Merge) else None


def build_merge_task(record: OperationRecord, phase: Phase) -> MergeChangeset:
    request, changeset, work = phase.request, phase.changeset, phase.work
    assert isinstance(request, TurnRequest) and changeset and work
    if record.sandbox_ceiling and not changeset.sandbox:  # as on a host that requires its sandbox
        changeset = replace(changeset, sandbox=record.sandbox_ceiling.sandbox)
    # The `verify` of a prompt is its task's own check, which the project's overrides.
    requested_check = request.verify if isinstance(request, Merge) else None
    common_check = requested_check or changeset.project_check
    check_cwd = work.check_cwd or phase.target.cwd
    subdirectory = check_cwd.partition(f"/{changeset.workspace_id}/")[2]
    return MergeChangeset(
        changeset,
        phase.callers[-1],
        commit_messages.build_commit_message(work),
        check=common_check or work.check,
        check_scope=None if common_check else record.parent or request.check_scope,
        check_directory="" if common_check else subdirectory,
        default_sandbox=phase.default_sandbox or Sandbox(),
        max_memory=request.limits.max_memory,
        max_processes=request.limits.max_processes,
        squash=isinstance(request, Merge) and request.squash,
        deadline=record.deadline,
        lease_until=record.lease_until,
    )


def store_step_output(phase: Phase, report: Finished, now: float) -> Phase:
    """Keep from a successful step what the remaining steps of `phase` need."""
    completion = report.completion
    match report.step:
        case "turn":
            assert phase.work and phase.agent
            answer = "" if phase.agent.provider == "exec" else completion.text or ""
            work = replace(phase.work, answer=phase.work.answer or answer[:MAX_EXCERPT_CHARS])
            return replace(follow_ups.store_turn(phase, completion), work=work, outage_wait=None)
        case "commit":
            return replace(phase, changeset=report.changeset, committed_at=now)
        case "hand_back":
            return replace(_prepare_turn(phase, completion.feedback), changeset=None)
        case _:
            return phase


def _prepare_turn(phase: Phase, conflicts: str | None) -> Phase:
    """Write the prompt that follows a hand-back, or drop the turn if it has nothing to correct."""
    follow_up = phase.follow_up
    assert phase.changeset and follow_up.completion and follow_up.completion.error
    is_conflict = follow_up.completion.error.code == ErrorCode.MERGE_CONFLICT
    if is_conflict and not conflicts:  # the target has changed, or only single commits conflicted
        return replace(phase, steps=list_final_steps(phase), outage_wait=None)
    introduction = _HAND_BACK_PROMPT.format(target=phase.changeset.target)
    parts = (introduction, conflicts, None if is_conflict else follow_up.feedback)
    return replace(phase, follow_up=replace(follow_up, feedback="\n\n".join(filter(None, parts))))


def needs_attempt(phase: Phase, report: Finished) -> bool:
    """Whether the agent is to correct what has failed a commit or a merge."""
    return (
        report.step in ("commit", "merge")
        and phase.agent is not None
        and follow_ups.needs_follow_up(phase, report.completion)
    )


def plan_attempt(phase: Phase, completion: Completion) -> Phase:
    request = phase.request
    assert isinstance(request, TurnRequest)
    if isinstance(request, SendPrompt):
        request = replace(request, busy="queue")
    phase = follow_ups.plan_follow_up(phase, completion)
    return phases.set_stage(phase, "waiting", steps=(), request=request, granted_commit=None)
