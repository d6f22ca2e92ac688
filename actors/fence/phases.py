"""The stages of a phase. Only `set_stage` writes its stage, and `set_completion` its completion."""

from typing import Any, get_args

from msgspec.structs import replace

from corral.actors.fence.idempotency import list_claims
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.requests import SendPrompt
from corral.protocol.api.results import Result
from corral.protocol.messages.journal import AnyChange, ArchiveAgent, DropClaim, RemoveAgent
from corral.protocol.storage.records import (
    FIRST_TURN,
    Completion,
    HaltReason,
    OperationRecord,
    Phase,
    Stage,
    WorkspaceKind,
)

# Every legal transition, and its cause. A new phase is "waiting".
STAGE_TRANSITIONS: dict[tuple[Stage, Stage], str] = {
    ("waiting", "following"): "another key holds its claim",
    ("waiting", "queued"): "its agent is busy, or no slot is free",
    ("waiting", "working"): "it is admitted at once, or needs no admission",
    ("waiting", "done"): "it is fenced or rejected, or the holder of its claim is done",
    ("following", "following"): "the holder did nothing, and a third key took the claim",
    ("following", "queued"): "the holder did nothing, and this phase is not admitted at once",
    ("following", "working"): "the holder did nothing, and this phase is admitted at once",
    ("following", "done"): "it is fenced or rejected, or the holder is done",
    ("queued", "working"): "it is admitted, or must roll back its worktree",
    ("queued", "done"): "it is fenced, its agent is stopped or removed, or its wait expires",
    ("working", "queued"): "its turn ended in an outage",
    ("working", "waiting"): "a steer found no running turn, or a commit or merge needs an attempt",
    ("working", "done"): "its last step has finished",
    ("done", "done"): "a user resolved its unknown outcome",
}

type PhaseUpdate = tuple[Phase, list[AnyChange]]  # saved in one transaction

WORKSPACE_KINDS = get_args(WorkspaceKind)
_AGENT_WORK_KINDS = ("run", "create", "send")
_CREATING_KINDS = ("run", "create", "create_workspace")


def needs_admission(phase: Phase) -> bool:
    """A "merge" needs it for further attempts. Once done, it may have had some."""
    if phase.kind == "merge" and phase.agent and not phase.host:
        return phase.follow_up.turn_index > 0 or phase.stage == "done"
    return phase.kind in _AGENT_WORK_KINDS and not phase.host


def has_left_queue(phase: Phase) -> bool:
    """From its step "merge" on, a phase holds no slot, and its agent is free."""
    return phase.merges and phase.step in ("merge", "shelve")


def can_abort(phase: Phase) -> bool:
    """False for the kinds that stop an agent, which run even under a fenced key."""
    return phase.kind in _AGENT_WORK_KINDS or phase.kind in WORKSPACE_KINDS


def is_local_stop(phase: Phase) -> bool:
    return phase.kind in ("stop", "archive") and not phase.host


def get_flush_reason(phase: Phase) -> HaltReason | None:
    """Return the reason with which `phase` ends the earlier work of its agent, if it does."""
    if phase.kind == "interrupt" and not phase.host:
        return "interrupt"
    return "stop" if is_local_stop(phase) else None


def set_stage(phase: Phase, stage: Stage, **fields: Any) -> Phase:
    """Return `phase` in `stage`, with `fields` replaced."""
    assert (phase.stage, stage) in STAGE_TRANSITIONS, f"{phase.kind}: {phase.stage} -> {stage}"
    return replace(phase, stage=stage, **fields)


def set_completion(phase: Phase, completion: Completion) -> Phase:
    """Return `phase` as "done", without its prompt and the fields that only execution needs."""
    return set_stage(
        phase,
        "done",
        completion=completion,
        request=None,
        text_digest="",
        caller=None,
        steps=(),
        boot=None,
        abort_reason=None,
        deferred_completion=None,
        credential_digest="",
        fallback_kinds=(),
        follow_up=phase.follow_up if completion.outage else FIRST_TURN,
        outage_wait=None,
        work=phase.work if completion.outage else None,
        changeset=phase.changeset if completion.outage else None,
        committed_at=0,
        default_sandbox=None,
        granted_commit=None,
    )


def complete_phase(phase: Phase, completion: Completion, keep_agent: bool = False) -> PhaseUpdate:
    """Complete a local or remote phase. If it did nothing, drop its claims and its new agent."""
    changes = drop_claims(phase) if completion.did_nothing else []
    agent_removed = completion.did_nothing and phase.kind in _CREATING_KINDS and not keep_agent
    if phase.agent and not phase.host:
        if agent_removed and phase.stage in ("queued", "working"):
            changes.append(RemoveAgent(phase.agent.id))
        if phase.kind == "archive" and completion.result == "succeeded":
            changes.append(ArchiveAgent(phase.agent.id, phase.number))
    if isinstance(phase.request, SendPrompt) and phase.request.human_intervention:
        completion = replace(completion, human_intervention=True)
    return set_completion(replace(phase, agent_removed=agent_removed), completion), changes


def drop_claims(phase: Phase) -> list[AnyChange]:
    return [DropClaim(claim.agent_id, claim.name) for claim in list_claims(phase)]


def replace_target(phase: Phase, **fields: Any) -> Phase:
    """Return `phase` with `fields` of its `target` replaced."""
    if phase.agent:
        return replace(phase, agent=replace(phase.agent, **fields))
    return replace(phase, location=replace(phase.location, **fields))


def replace_current_phase(record: OperationRecord, phase: Phase) -> OperationRecord:
    """Return `record` with `phase` as its current phase, appended if there is none."""
    current = record.current_phase
    phases = tuple(phase if other is current else other for other in record.phases)
    number = max(record.number, phase.number)
    return replace(record, phases=phases if current else (*phases, phase), number=number)


def add_release_phases(record: OperationRecord) -> OperationRecord:
    """If the key is fenced, add a "release" phase for each agent process that it left idle."""
    if not record.fence or not any(phase.left_idle for phase in record.phases):
        return record
    releases = {
        phase.agent_id: Phase("release", phase.agent, location=phase.location)
        for phase in record.phases
        if phase.left_idle
    }
    phases = [replace(phase, left_idle=False) for phase in record.phases]
    # Releases precede a rollback, because an idle process may be running in that worktree.
    index = next((i for i, phase in enumerate(phases) if phase.steps == ("undo",)), len(phases))
    return replace(record, phases=(*phases[:index], *releases.values(), *phases[index:]))


def resolve_unknown_phases(record: OperationRecord, result: Result) -> OperationRecord:
    """Replace each unknown result with `result`, and add an "absolve" phase to free its agent."""
    error = ErrorInfo(ErrorCode.RESOLVED_AS_FAILED, "A user resolved its outcome as failed.")
    phases, new_phases = [], []
    for phase in record.phases:
        if phase.completion and phase.completion.result is None:
            completion = replace(
                phase.completion, result=result, error=error if result == "failed" else None
            )
            phase = set_completion(phase, completion)
            if phase.agent_id or phase.host:
                new_phases.append(Phase("absolve", phase.agent, location=phase.location))
        phases.append(phase)
    return replace(record, phases=(*phases, *new_phases), resolved_as=result)
