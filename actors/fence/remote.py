"""Phases that run on a joined host. The hub stores the key, and the host executes all steps."""

from msgspec.structs import replace

from corral.actors.fence import follow_ups, phases
from corral.protocol.api.errors import OUTAGE_CODES
from corral.protocol.api.requests import Launch, Resolve, TurnRequest, Work, WorkspaceRequest
from corral.protocol.api.results import Operation, Resources, Usage
from corral.protocol.messages.hub import Relay, Relayed
from corral.protocol.messages.journal import RecordUsage
from corral.protocol.storage.records import (
    COMPLETION_BY_REASON,
    SUCCESS,
    AgentRecord,
    Completion,
    OperationRecord,
    Outage,
    OutageWait,
    Phase,
    Reason,
)

_MIN_BUDGET_USD = 1e-9  # `Limits.budget` must be positive


def cap_budget(phase: Phase, budget_left_usd: float | None) -> Phase:
    """The host does not know the ancestors, so the request carries their remaining budget."""
    request = phase.request
    if budget_left_usd is None or not phase.host or not isinstance(request, Launch):
        return phase
    cap_usd = max(round(budget_left_usd, 12), _MIN_BUDGET_USD)
    limits = replace(request.limits, budget=min(request.limits.budget or cap_usd, cap_usd))
    return replace(phase, request=replace(request, limits=limits))


def drop_rejected_phases(record: OperationRecord) -> OperationRecord:
    """A request that its host rejected does not occupy the key."""
    accepted_phases = tuple(phase for phase in record.phases if not phase.refused)
    if len(accepted_phases) == len(record.phases):
        return record
    if accepted_phases or record.fence:
        return replace(record, phases=accepted_phases)
    return OperationRecord(record.key, record.number, record.parent)


def build_relay(record: OperationRecord, phase: Phase, force: bool, is_first: bool) -> Relay:
    request: Work | Resolve | None = phase.request
    if phase.kind == "absolve":
        request = Resolve(record.key, "failed" if record.resolved_as == "failed" else "succeeded")
    elif phase.merges and record.parent and isinstance(request, TurnRequest):
        request = replace(request, check_scope=record.parent)
    budgets = [record.budget_usd, request.limits.budget if isinstance(request, Launch) else None]
    return Relay(
        record.key,
        phase.number,
        phase.kind,
        request,
        phase.target.created_at,
        record.grace_periods,
        is_first=is_first,
        is_agent_known=bool(phase.agent_id) or isinstance(request, WorkspaceRequest),
        caller=phase.caller,
        ceiling=record.host_ceiling or record.permissions,
        allow_ceiling=record.allow_ceiling,
        budget_usd=min(filter(None, budgets), default=None),
        deadline=record.deadline,
        lease_s=record.lease_s,
        lease_until=record.lease_until,
        fence=record.fence,
        force=force,
    )


def apply_report(
    record: OperationRecord, phase: Phase, report: Relayed, now: float
) -> phases.PhaseUpdate:
    operation = report.operation
    if operation and phase.kind in operation.phases:
        phase = _copy_progress(_copy_target(phase, operation), operation)
    if not report.is_final:
        return phase, []
    phase = replace(phase, refused=report.refused)
    if not operation:
        assert report.completion
        return phases.complete_phase(phase, follow_ups.add_earlier_turns(phase, report.completion))
    completion = _derive_completion(record, phase, operation)
    phase = replace(phase, follow_up=replace(phase.follow_up, completion=completion))
    stored_notes = {note for other in record.phases for note in other.notes}
    phase = replace(
        phase,
        start_commit=operation.start_commit,
        end_commit=operation.end_commit,
        merged_commit=operation.merged_commit,
        worktree_archived=operation.worktree_archived,
        notes=(*phase.notes, *(note for note in operation.notes if note not in stored_notes)),
        # A later cancel must still reach the host, to stop the idle agent and the children.
        left_idle=not operation.fenced,
    )
    phase, changes = phases.complete_phase(phase, completion, keep_agent=bool(operation.agent_id))
    if phase.agent and completion.usage and not operation.repeated:
        changes.append(RecordUsage(phase.number, phase.agent, now, completion.usage, None))
    return phase, changes


def copy_fence(record: OperationRecord, report: Relayed) -> OperationRecord:
    """Fence the key on the hub if it ended fenced on its host, for example by its lease."""
    if record.fence or not (report.is_final and report.operation and report.operation.fenced):
        return record
    return replace(record, fence=_get_fence_reason(report.operation))


def _get_fence_reason(operation: Operation) -> Reason:
    for reason, completion in COMPLETION_BY_REASON.items():
        if completion.error == operation.error:
            return reason
    return "cancel"


def _copy_target(phase: Phase, operation: Operation) -> Phase:
    """Store the agent id, workspace and directory that the host has chosen."""
    workspace_id, cwd = operation.workspace_id or "", operation.cwd or ""
    if operation.agent_id:
        agent = phase.agent or AgentRecord(
            operation.agent_id,
            provider="",
            kind="",  # an Operation does not report it
            workspace_id=workspace_id,
            cwd=cwd,
            permissions="allow",
            created_at=phase.location.created_at,
            host=phase.host,
        )
        provider = operation.provider or agent.provider
        phase = replace(phase, agent=replace(agent, id=operation.agent_id, provider=provider))
    return phases.replace_target(phase, workspace_id=workspace_id, cwd=cwd, branch=operation.branch)


def _copy_progress(phase: Phase, operation: Operation) -> Phase:
    failed_check_count = max(operation.attempt_count - 1, 0)
    follow_up = replace(phase.follow_up, failed_check_count=failed_check_count)
    error, retry_at = operation.error, operation.retry_at
    wait = OutageWait(error, phase.target.created_at, retry_at) if error and retry_at else None
    return replace(phase, follow_up=follow_up, outage_wait=wait)


def _derive_completion(record: OperationRecord, phase: Phase, operation: Operation) -> Completion:
    """The host determines what happened, and the hub the reason for a cancel."""
    if phase.kind in ("release", "absolve"):
        is_newly_unknown = operation.outcome == "unknown" and not record.has_unknown
        return Completion(None, operation.error) if is_newly_unknown else SUCCESS
    if phase.kind not in operation.phases:  # the host fenced the key before the request arrived
        return COMPLETION_BY_REASON[record.fence or _get_fence_reason(operation)]
    result, error = operation.result, operation.error
    if operation.outcome == "unknown":
        result = None
    elif result == "canceled" and record.fence:
        aborted = COMPLETION_BY_REASON[record.fence]
        result, error = aborted.result, aborted.error
    completion = Completion(result, error, operation.text, left_running=operation.left_running)
    completion = replace(completion, resources=_derive_resources(record, operation.resources))
    if phase.kind not in ("run", "send", "merge"):
        return completion
    return replace(
        completion,
        exit_code=operation.exit_code,
        usage=None if operation.usage == Usage() else operation.usage,
        delivered=operation.delivered,
        denied=operation.denied,
        human_intervention=operation.human_intervention,
        # A repeat then goes to the host, which decides whether it continues.
        outage=Outage() if error and error.code in OUTAGE_CODES else None,
        attempt_count=operation.attempt_count if operation.attempt_count > 1 else 0,
    )


def _derive_resources(record: OperationRecord, total: Resources) -> Resources | None:
    """The host's `total` includes the key's earlier phases."""
    earlier = (phase.completion.resources for phase in record.phases if phase.completion)
    cpu_seconds = total.cpu_seconds - sum(part.cpu_seconds for part in earlier if part)
    resources = replace(total, cpu_seconds=max(round(cpu_seconds, 3), 0))
    return None if resources == Resources() else resources
