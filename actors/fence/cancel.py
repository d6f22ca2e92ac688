"""Sets the fence, for a cancel or for an expired limit."""

from msgspec.structs import replace

from corral.actors.fence import phases
from corral.actors.fence.context import FenceContext, Handler
from corral.protocol.messages.base import get_batch_address
from corral.protocol.messages.batches import WakeBatch
from corral.protocol.messages.instructions import CancelDescendant
from corral.protocol.storage.records import GracePeriods, OperationRecord, Reason


def set_fence(
    context: FenceContext, reason: Reason, grace_periods: GracePeriods | None = None
) -> Handler[None]:
    """Commit the fence, and only then send the Abort."""
    record, phase = context.record, context.record.current_phase
    if record.fence:
        return
    if (
        phase
        and phases.needs_admission(phase)
        and phase.step not in ("commit", "merge")  # only the worker knows whether it has happened
        and (phase.stage != "working" or _should_override_result(context, reason))
    ):
        record = phases.replace_current_phase(record, replace(phase, abort_reason=reason))
    grace_periods = grace_periods or record.grace_periods
    yield from context.save_record(replace(record, fence=reason, grace_periods=grace_periods))
    context.send_instruction()
    if context.batch and context.batch.is_active and context.batch.uses_spares:
        context.send(get_batch_address(context.batch.key), WakeBatch())  # it stops their `setup`
    if context.batch:  # its result depends on the fence
        yield from context.load_record()


def _should_override_result(context: FenceContext, reason: Reason) -> bool:
    """Whether `reason` replaces the result that the running turn will report."""
    expected = context.expected_completion
    if reason == "budget":
        return not (expected and expected.result)
    # Only the keeper knows whether a turn was complete before its deadline.
    return not (expected or context.is_unconfirmed or reason == "deadline")


def enforce_limits(context: FenceContext) -> Handler[None]:
    """Set the fence if an ancestor or a budget requires it, or a time limit has expired."""
    record = context.record
    if context.inherited_fence:
        yield from set_fence(context, context.inherited_fence)
    elif record.current_phase and (reason := get_expired_limit(record, context.now)):
        yield from set_fence(context, reason)
    elif context.has_active_batch:
        if context.is_due(record.deadline):
            yield from set_fence(context, "deadline")
        elif context.is_due(get_batch_lease_end(context)):
            yield from set_fence(context, "lease")


def get_batch_lease_end(context: FenceContext) -> float | None:
    """The lease of the latest submission applies, from that submission or its latest renewal."""
    batch = context.batch
    if not (batch and batch.lease_s):
        return None
    return max(batch.submitted_at + batch.lease_s, context.record.lease_until or 0)


def get_expired_limit(record: OperationRecord, now: float) -> Reason | None:
    if record.deadline is not None and record.deadline <= now:
        return "deadline"
    return "lease" if record.lease_until is not None and record.lease_until <= now else None


def force_stop(context: FenceContext) -> None:
    """Make this key's aborts, and its descendants', skip to SIGKILL."""
    if context.is_forced:
        return
    context.is_forced = True
    if context.record.fence:
        context.send_instruction()
    descendants, context.descendants = context.descendants, {}
    context.cancel_descendants(descendants)


def handle_cancel_descendant(context: FenceContext, event: CancelDescendant) -> Handler[None]:
    if event.ancestor:
        context.ancestors.append(event.ancestor)
    yield from context.load_record()
    if event.force:
        force_stop(context)
    yield from enforce_limits(context)
