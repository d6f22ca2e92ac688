"""Runs the current phase: its claims, its admission and its commits."""

from collections.abc import Sequence

from msgspec.structs import replace

from corral.actors.fence import (
    cancel,
    circuits,
    follow_ups,
    idempotency,
    outages,
    phases,
    steps,
)
from corral.actors.fence.context import STORAGE_RETRY_S, FenceContext, Handler, StaleRecordError
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.requests import SendPrompt
from corral.protocol.messages.admission import Block, EnterQueue, LeaveQueue, QueueEntered
from corral.protocol.messages.base import (
    ADMISSION,
    Send,
    get_fence_address,
)
from corral.protocol.messages.instructions import Follow
from corral.protocol.messages.journal import (
    AddAgent,
    AnyChange,
    Claim,
    ClaimSpare,
    Load,
    Loaded,
    RecordHalt,
    UseAgent,
)
from corral.protocol.storage.digests import derive_worktree_id
from corral.protocol.storage.records import (
    COMPLETION_BY_REASON,
    Completion,
    Halt,
    OperationRecord,
    Phase,
)


def commit_phase(
    context: FenceContext,
    record: OperationRecord,
    phase: Phase,
    changes: Sequence[AnyChange] = (),
    is_new_work: bool = False,
) -> Handler[None]:
    """Commit `phase` as the current phase of `record`, and only then act on it."""
    stored_phase = context.record.current_phase
    record = phases.replace_current_phase(record, phase)
    if phase.stage == "done" and phase.fingerprint:
        record = replace(record, ended_at=context.now)
    yield from context.save_record(record, changes, is_new_work)
    if phase.stage != "done":
        context.send_instruction(is_first=not stored_phase or stored_phase.stage != phase.stage)
        return
    context.reset_phase_state()
    context.is_hook_pending |= record.hooked and bool(phase.fingerprint)
    if phases.needs_admission(phase) or phase.kind == "absolve":
        _release_slot(context)
    if stored_phase:
        context.drop_environments(stored_phase)
    context.send_instruction()  # resumes a rollback that was waiting for this "release" phase


def commit_completion(
    context: FenceContext, record: OperationRecord, phase: Phase, completion: Completion
) -> Handler[None]:
    update = steps.conclude_phase(record, phase, completion, is_open=bool(phase.steps))
    yield from commit_phase(context, record, *update)


def _release_slot(context: FenceContext) -> None:
    if context.record.has_unknown:
        message = (
            f"The outcome of this agent's operation {context.key!r} is unknown. "
            "Check what it did, then `corral resolve` it."
        )
        context.send(ADMISSION, Block(context.key, ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, message)))
    else:
        context.send(ADMISSION, LeaveQueue(context.key))


def advance_phases(context: FenceContext) -> Handler[None]:
    """Make every transition that needs no further event. Runs after each event."""
    while context.retry_at is None:
        try:
            if not context.is_loaded:
                yield from context.load_record()
            yield from cancel.enforce_limits(context)
            if not (yield from _advance_phase(context)):
                return
        except StaleRecordError:
            context.is_loaded = False
        except CorralError:
            context.retry_at = context.now + STORAGE_RETRY_S


def _advance_phase(context: FenceContext) -> Handler[bool]:
    """Make one transition of the current phase. Return False if none is possible."""
    record, phase = context.record, context.record.current_phase
    if phase is None or phase.stage == "working":
        return False
    if phases.can_abort(phase) and (record.fence or record.has_unknown):
        completion = COMPLETION_BY_REASON[record.fence or "cancel"]
        yield from commit_completion(context, record, phase, completion)
        return True
    if phase.outage_wait and context.is_recovered and (yield from _apply_halt(context, phase)):
        return True
    if phase.outage_wait and not context.is_admitted:
        return (yield from _advance_wait(context, phase))
    if context.is_following or (phase.stage == "queued" and not context.is_admitted):
        return False
    query = Load(context.key)
    if phase.request and not phase.host:
        query = idempotency.build_query(phase.request, agent_id=phase.agent_id)
    loaded = yield from context.load_record(replace(query, to_prompt=phase.stage == "queued"))
    if context.inherited_fence:
        raise StaleRecordError
    if loaded.agent:  # its conversation may have changed while the phase waited
        phase = replace(phase, agent=loaded.agent)
    if phase.kind in ("send", "merge") and loaded.missing:
        yield from commit_completion(context, record, phase, Completion("failed", loaded.missing))
    elif phase.stage == "queued":
        yield from _start_steps(context, record, phase, loaded)
    else:
        yield from start_phase(context, record, phase, loaded)
    return True


def _apply_halt(context: FenceContext, phase: Phase) -> Handler[bool]:
    """End a wait whose agent was stopped or interrupted, if a crash has lost the Flushed."""
    assert phase.outage_wait
    agent = (yield from context.load_record(Load(context.key, phase.agent_id))).agent
    halt = agent.latest_halt if agent else None
    if halt and halt.at > phase.outage_wait.started_at:
        yield from commit_completion(
            context, context.record, phase, COMPLETION_BY_REASON[halt.reason]
        )
        return True
    context.is_recovered = False
    return False


def _advance_wait(context: FenceContext, phase: Phase) -> Handler[bool]:
    """Fall back to the next provider, or fail if waiting is of no use. Return False to wait on."""
    if context.is_due(outages.get_fallback_time(phase)):
        loaded = yield from context.load_record()
        phase, changes = follow_ups.fall_back(outages.end_wait(phase, context.now))
        yield from commit_phase(context, context.record, phase, changes)
        context.send(ADMISSION, LeaveQueue(context.key))
        yield from _request_admission(context, _build_queue_entry(context, phase, loaded))
    elif failure := outages.check_wait(context.record, phase, context.now):
        yield from commit_completion(context, context.record, phase, failure)
    else:
        return False
    return True


def start_phase(
    context: FenceContext,
    record: OperationRecord,
    phase: Phase,
    loaded: Loaded,
    is_new_work: bool = False,
) -> Handler[None]:
    """Number a phase that has become current, and run it, queue it or make it a follower."""
    phase = replace(phase, number=loaded.number)
    if not phases.needs_admission(phase):
        phase = _assign_own_worktree(phase, loaded.spare_id) if loaded.spare_id else phase
        changes = _list_spare_claims(phase, loaded)
        yield from _start_steps(context, record, phase, loaded, changes, is_new_work)
    elif phase.follow_up.turn_index:  # it is continued, and still has its claims and its worktree
        yield from _enter_queue(context, record, phase, loaded, is_new_work)
    elif loaded.claim:
        yield from _follow_claim(context, record, phase, loaded.claim)
    else:
        phase = _assign_own_worktree(phase, loaded.spare_id)
        yield from _enter_queue(context, record, phase, loaded, is_new_work)


def _follow_claim(
    context: FenceContext, record: OperationRecord, phase: Phase, claim: Claim
) -> Handler[None]:
    holder = claim.phase
    if not idempotency.matches_claim(claim, phase):
        conflict = Completion("failed", idempotency.make_claim_conflict(phase).problem)
        yield from commit_completion(context, record, phase, conflict)
    elif holder.completion:
        phase = replace(phase, agent=holder.agent, merged_commit=holder.merged_commit)
        phase = replace(phase, correction=None)  # it has run no turn of its own
        yield from commit_completion(context, record, phase, holder.completion)
    else:
        phase = phases.set_stage(phase, "following", agent=holder.agent)
        yield from commit_phase(context, record, phase)
        context.is_following = True
        context.send(get_fence_address(claim.key), Follow(context.key, holder.number))


def _assign_own_worktree(phase: Phase, spare_id: str | None) -> Phase:
    """A spare keeps its id. A former follower cannot use the holder's, which was rolled back."""
    if not (phase.makes_worktree and phase.caller):
        return phase
    target, workspace_id = phase.target, spare_id or derive_worktree_id(phase.caller)
    if target.workspace_id == workspace_id:
        return phase
    cwd = target.cwd.partition(target.workspace_id)[0] + workspace_id
    phase = phases.replace_target(phase, workspace_id=workspace_id, cwd=cwd, branch=None)
    return phases.replace_target(phase, distrust=None) if phase.agent else phase


def _list_spare_claims(phase: Phase, loaded: Loaded) -> list[AnyChange]:
    return [ClaimSpare(loaded.spare_id)] if loaded.spare_id == phase.target.workspace_id else []


def _enter_queue(
    context: FenceContext, record: OperationRecord, phase: Phase, loaded: Loaded, is_new_work: bool
) -> Handler[None]:
    assert phase.request
    busy = phase.request.busy if isinstance(phase.request, SendPrompt) else "queue"
    entry = replace(
        _build_queue_entry(context, phase, loaded),
        only_if_free=busy in ("fail", "steer"),
        awaited=bool(loaded.requester) and phase.request.wait,
    )
    reply = yield from _request_admission(context, entry)
    is_continued = phase.follow_up.turn_index > 0
    changes: list[AnyChange] = [] if is_continued else [*idempotency.list_claims(phase)]
    if reply.rejection:
        if busy == "steer" and reply.rejection.code == ErrorCode.AGENT_BUSY:
            phase = phases.set_stage(phase, "working", steps=("steer",), boot=context.boot)
            yield from commit_phase(context, record, phase, changes, is_new_work)
        else:
            failure = Completion("failed", reply.rejection)
            if _list_spare_claims(phase, loaded):  # the spare stays free for another key
                phase = _assign_own_worktree(phase, None)
            yield from commit_completion(context, record, phase, failure)
        return
    if phase.agent and phase.kind != "send" and not is_continued:
        changes += (AddAgent(phase.agent), *_list_spare_claims(phase, loaded))
    try:
        if reply.admitted:
            yield from _start_steps(context, record, phase, loaded, changes, is_new_work)
        else:
            interrupts = reply.behind_another and busy == "interrupt"
            phase = phases.set_stage(phase, "queued", interrupts=interrupts)
            if interrupts:
                changes.append(RecordHalt(phase.agent_id, Halt("interrupt", context.now)))
            yield from commit_phase(context, record, phase, changes, is_new_work)
    except StaleRecordError, CorralError:
        context.reset_phase_state()
        context.send(ADMISSION, LeaveQueue(context.key))
        raise


def _request_admission(context: FenceContext, entry: EnterQueue) -> Handler[QueueEntered]:
    reply: QueueEntered = yield Send(ADMISSION, entry)
    context.is_admitted, context.is_probe = reply.admitted, reply.is_probe
    return reply


def _build_queue_entry(context: FenceContext, phase: Phase, loaded: Loaded) -> EnterQueue:
    is_turn = phase.kind != "create"
    entry = EnterQueue(context.key, phase.number, phase.agent_id, loaded.lineage, is_turn)
    return circuits.add_circuit(entry, phase)


def _start_steps(
    context: FenceContext,
    record: OperationRecord,
    phase: Phase,
    loaded: Loaded,
    changes: Sequence[AnyChange] = (),
    is_new_work: bool = False,
) -> Handler[None]:
    planned_steps = steps.plan_steps(phase, loaded.agent_is_archived)
    if phases.needs_admission(phase) and not loaded.agent_is_archived:
        changes = (*changes, UseAgent(phase.agent_id, phase.number))
    if reason := phases.get_flush_reason(phase):
        changes = (*changes, RecordHalt(phase.agent_id, Halt(reason, context.now)))
    if phase.follow_up.turn_index and not phase.steps:  # a repeat continues it
        query = Load(context.key, calling_agent=phase.agent_id)
        if (yield from context.load_record(query)).requester != context.key:
            phase = replace(phase, follow_up=replace(phase.follow_up, has_later_prompts=True))
    is_workspace_open = planned_steps[0] == "turn" and not phase.host
    head = yield from context.read_head(phase.target.cwd if is_workspace_open else None)
    phase = phases.set_stage(
        outages.end_wait(phase, context.now),
        "working",
        steps=planned_steps,
        boot=context.boot,
        start_commit=phase.start_commit or head.commit,
        outage_wait=phase.outage_wait if context.is_probe else None,
    )
    yield from commit_phase(context, record, phase, changes, is_new_work)


def restore_queue_entry(context: FenceContext, loaded: Loaded) -> Handler[None]:
    """Admission stores nothing, so after a restart each fence enters the queue again."""
    for phase in context.record.phases:
        is_unknown = phase.completion is not None and phase.completion.result is None
        was_in_queue = phase.stage in ("queued", "working") and phase.steps != ("steer",)
        was_in_queue &= not phases.has_left_queue(phase)
        if phases.needs_admission(phase) and (is_unknown or was_in_queue):
            context.is_unconfirmed = phase.stage == "working"
            context.is_recovered = phase.retry_at is not None
            entry = _build_queue_entry(context, phase, loaded)
            entry = replace(entry, recovering=True, admitted=phase.stage != "queued")
            yield from _request_admission(context, entry)
            if is_unknown:
                _release_slot(context)
            return
