"""Handles what workers, hosts and admission report about the current phase."""

from msgspec.structs import replace

from corral.actors.fence import (
    base_workspaces,
    cancel,
    circuits,
    follow_ups,
    merging,
    phases,
    remote,
    steps,
    waiters,
)
from corral.actors.fence.context import FenceContext, Handler
from corral.actors.fence.execution import commit_completion, commit_phase
from corral.protocol.api.results import Usage
from corral.protocol.messages.admission import Block, Flushed, LeaveQueue
from corral.protocol.messages.base import ADMISSION, GATEWAY, get_host_address, get_session_address
from corral.protocol.messages.calls import SyncEnvironment
from corral.protocol.messages.hub import Forget, Relayed
from corral.protocol.messages.instructions import Finished, Progress, UsageUpdated
from corral.protocol.messages.journal import Load, RecordUsage
from corral.protocol.messages.usage import BillStored, StoreBill
from corral.protocol.storage.records import (
    COMPLETION_BY_REASON,
    QUARANTINED,
    Completion,
    Phase,
    Step,
)

_HALTED_NOTE = "The agent was stopped or interrupted meanwhile, so it got no further attempt."


def handle_finished(context: FenceContext, phase: Phase, report: Finished) -> Handler[None]:
    if not _is_current_step(phase, report.step, report.turn_index):
        return  # a duplicate report of an earlier step
    context.is_finalizing = False
    completion, usage_changes = report.completion, []
    if completion.usage and phase.agent:
        usage_changes.append(_build_usage(context, phase, completion.usage, completion.model))
        if context.record.budgeted:  # stored first, because an exceeded budget changes the result
            yield from _store_usage(context, usage_changes[0])
    if completion.error == COMPLETION_BY_REASON["lease"].error:
        # The keeper's lease expired, even if a renewal that reached it too late is stored here.
        yield from cancel.set_fence(context, "lease")
    phase = context.record.current_phase or phase
    if report.step == "merge" and merging.needs_attempt(phase, report):
        report = yield from _drop_feedback_if_halted(context, phase, report)
    head = yield from context.read_head(steps.get_head_directory(phase, report))
    if context.flush_reason and follow_ups.needs_follow_up(phase, completion):
        phase = replace(phase, abort_reason=phase.abort_reason or context.flush_reason)
    if (
        completion.delivered
        and completion.result in ("succeeded", "failed")
        and not completion.outage
    ):
        circuits.close_circuit(context)
    record, boot, now = context.record, context.boot, context.now
    phase, changes = steps.apply_report(record, phase, report, head, boot, now)
    is_turn_next = report.step == "open" and phase.step == "turn"
    if is_turn_next and (yield from base_workspaces.has_source_changed(context, phase)):
        failure = base_workspaces.SOURCE_CHANGED
        phase, removals = steps.conclude_phase(record, phase, failure, is_open=True)
        changes += removals
    yield from commit_phase(context, record, phase, (*changes, *usage_changes))
    if phase.stage == "queued":
        circuits.open_circuit(context, phase)
    if report.step == "commit" and (phase.stage == "waiting" or phases.has_left_queue(phase)):
        context.reset_phase_state()
        context.send(ADMISSION, LeaveQueue(context.key))
        context.send(GATEWAY, SyncEnvironment(phase.callers))
    if phase.stage != "done" and report.step == "turn" and not context.record.fence:
        context.expected_completion = None
        waiters.clear_timeouts(context)


def _drop_feedback_if_halted(
    context: FenceContext, phase: Phase, report: Finished
) -> Handler[Finished]:
    """No attempt restarts an agent that a user has stopped while its work waited to be merged."""
    agent = (yield from context.load_record(Load(context.key, phase.agent_id))).agent
    if not (agent and agent.latest_halt and agent.latest_halt.at > phase.committed_at):
        return report
    completion = replace(report.completion, feedback=None)
    return replace(report, completion=completion, notes=(*report.notes, _HALTED_NOTE))


def _is_current_step(phase: Phase, step: Step, turn_index: int) -> bool:
    is_current_turn = step != "turn" or turn_index == phase.follow_up.turn_index
    return phase.step == step and is_current_turn


def handle_relayed(context: FenceContext, report: Relayed) -> Handler[None]:
    stored_phase = context.record.current_phase
    if stored_phase and stored_phase.number == report.number:
        phase, changes = remote.apply_report(context.record, stored_phase, report, context.now)
        if phase != stored_phase:
            record = remote.copy_fence(context.record, report)
            yield from commit_phase(context, record, phase, changes)
        waiters.apply_host_report(context, phase, report)
    if report.is_final:
        context.send(get_host_address(report.host), Forget(report.number))


def handle_progress(context: FenceContext, phase: Phase, progress: Progress) -> None:
    if progress.turn_index != phase.follow_up.turn_index:
        return
    if progress.has_model_output:
        circuits.close_circuit(context)
    context.is_unconfirmed, context.is_finalizing = False, progress.is_finalizing
    if progress.is_finalizing:
        waiters.clear_timeouts(context)
    expected = progress.expected_completion
    if expected and not progress.quarantined and follow_ups.will_follow_up(phase, expected):
        expected = None
    # A success is not shown to clients before Finished has confirmed it.
    is_success = expected and expected.result == "succeeded"
    context.expected_completion = Completion(None) if is_success else expected
    if progress.quarantined:
        context.send(ADMISSION, Block(context.key, QUARANTINED))


def handle_flushed(context: FenceContext, phase: Phase, event: Flushed) -> Handler[None]:
    """The agent is being stopped or interrupted. The session ends a turn that has reached it."""
    if phase.stage == "queued":
        # An interrupt ends the turn that waits for an outage, but no prompt queued behind it.
        if event.reason == "stop" or phase.outage_wait or phase.steps:
            completion = COMPLETION_BY_REASON[event.reason]
            yield from commit_completion(context, context.record, phase, completion)
    elif phase.steps[:1] == ("turn",):
        context.flush_reason = event.reason
    elif phase.step in ("open", "hand_back") and event.reason == "stop" and not phase.abort_reason:
        yield from commit_phase(context, context.record, replace(phase, abort_reason="stop"))


def handle_usage_updated(context: FenceContext, phase: Phase, event: UsageUpdated) -> Handler[None]:
    if event.turn_index == phase.follow_up.turn_index:
        yield from _store_usage(context, _build_usage(context, phase, event.usage, event.model))


def _build_usage(
    context: FenceContext, phase: Phase, usage: Usage, model: str | None
) -> RecordUsage:
    assert phase.agent
    earlier = phase.follow_up.completion
    turn_index = phase.follow_up.turn_index if earlier and earlier.usage else 0
    return RecordUsage(phase.number, phase.agent, context.now, usage, model, turn_index=turn_index)


def handle_store_bill(context: FenceContext, bill: StoreBill) -> Handler[None]:
    """The session repeats `bill` until it gets BillStored, so a failed write loses nothing."""
    agents = (phase.agent for phase in context.record.phases if phase.agent_id == bill.agent_id)
    query = Load(context.key, bill.agent_id)  # after a fallback, no phase has that agent
    if agent := next(agents, None) or (yield from context.load_record(query)).agent:
        change = RecordUsage(bill.number, agent, context.now, bill.usage, bill.model, bill.index)
        yield from _store_usage(context, change)
    reply = BillStored(bill.index, bill.usage, context.record.fence == "budget")
    context.send(get_session_address(bill.agent_id), reply)


def _store_usage(context: FenceContext, change: RecordUsage) -> Handler[None]:
    yield from context.save_record(context.record, [change])
    yield from cancel.enforce_limits(context)
