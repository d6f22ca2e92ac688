"""Replies to waiting clients, and notifies followers, ancestors and hooks."""

from msgspec.structs import replace

from corral.actors.fence import phases
from corral.actors.fence.context import FenceContext, Waiter
from corral.protocol.api.replies import ErrorReply, OperationReply
from corral.protocol.api.results import Operation
from corral.protocol.hub.scopes import get_scope
from corral.protocol.messages.base import Effect, get_fence_address
from corral.protocol.messages.hooks import HOOKS, Ended
from corral.protocol.messages.hub import Relayed
from corral.protocol.messages.instructions import DescendantSettled, Followed
from corral.protocol.storage.batch_status import apply_batch_status
from corral.protocol.storage.operations import build_operation
from corral.protocol.storage.records import COMPLETION_BY_REASON, Phase

# During a stop, waiters get a "pending" reply this long after the last grace period.
STOP_MARGIN_S = 1.0


def add_waiter(context: FenceContext, waiter: Waiter, wait: bool) -> None:
    """Without `wait`, the reply is sent as soon as the current event has been handled."""
    if not wait:
        waiter.reply_at = context.now
    context.waiters.append(waiter)


def is_swap_granted(context: FenceContext) -> bool:
    """If so, only the merge queue's report says whether a cancel has won."""
    phase = context.record.current_phase
    if phase and phase.step == "merge" and phase.granted_commit:
        return True
    granted_keys = (key for key, commit in context.descendant_merges.items() if commit is None)
    return any(context.descendants.get(key) == "working" for key in granted_keys)


def clear_timeouts(context: FenceContext) -> None:
    """Let waiters wait until the operation settles, because no stop is in progress any more."""
    for waiter in context.waiters:
        waiter.reply_at = None


def apply_host_report(context: FenceContext, phase: Phase, report: Relayed) -> None:
    for waiter in context.waiters:
        if waiter.remote_kind == phase.kind:
            waiter.repeated |= bool(report.operation and report.operation.repeated)
            completion = report.completion
            waiter.host_error = completion.error if completion and report.refused else None
            if waiter.host_error or waiter.detached:
                waiter.reply_at = context.now


def send_notifications(context: FenceContext) -> None:
    """Runs after each event."""
    record, phase = context.record, context.record.current_phase
    if context.followers:
        _notify_followers(context)
    is_idle = not (phase or context.has_active_batch)
    if is_idle and not context.inherited_fence:
        for ancestor in context.ancestors:
            settled = DescendantSettled(
                context.key, record.state == "unknown", record.merged_commit
            )
            context.send(get_fence_address(ancestor), settled)
        context.ancestors = []
    has_ended = is_idle and not context.has_active_descendants
    if has_ended and context.is_hook_pending:  # before any reply: the client may stop the daemon
        context.is_hook_pending = False
        context.send(HOOKS, Ended(_build_operation(context)))
    is_stopping = _is_stopping(context)
    if is_stopping and context.has_active_batch and not context.has_active_descendants:
        # No process is being stopped. A large batch takes seconds to record its unstarted tasks.
        for waiter in context.waiters:
            waiter.reply_at = waiter.reply_at if context.is_due(waiter.reply_at) else None
    elif is_stopping and not (context.is_finalizing or is_swap_granted(context)):
        timeout_at = context.now + record.grace_periods.total_s + STOP_MARGIN_S
        for waiter in context.waiters:
            reply_at = min(waiter.reply_at or timeout_at, timeout_at)
            waiter.reply_at = context.now if has_ended else reply_at
    if phase and not is_stopping:
        _notify_hub(context, phase)
    if due_waiters := [waiter for waiter in context.waiters if context.is_due(waiter.reply_at)]:
        operation = _build_operation(context)
        if context.descendant_merges:
            operation = replace(operation, notes=(*operation.notes, *_describe_merges(context)))
        context.effects += [_build_reply(waiter, operation) for waiter in due_waiters]
        context.waiters = [
            waiter for waiter in context.waiters if not context.is_due(waiter.reply_at)
        ]


def _is_stopping(context: FenceContext) -> bool:
    record, phase = context.record, context.record.current_phase
    if context.batch and context.batch.is_active:
        return bool(record.fence) and context.key == context.batch.round_key
    if context.is_waiting_task:
        return False
    return (
        not phase
        or bool(record.fence or context.expected_completion)
        or not phases.can_abort(phase)
    )


def _build_operation(context: FenceContext) -> Operation:
    operation = build_operation(context.record, context.descendants, context.expected_completion)
    if task := context.unstarted_task:
        return replace(operation, parent=task.parent) if context.record.fence else task
    return apply_batch_status(operation, context.batch)


def _describe_merges(context: FenceContext) -> list[str]:
    return [
        f"Its child {key.removeprefix(get_scope(key))!r} had already merged, as {commit}."
        for key, commit in sorted(context.descendant_merges.items())
        if commit
    ]


def _notify_hub(context: FenceContext, phase: Phase) -> None:
    status = phase.retry_at, phase.follow_up.failed_check_count, phase.follow_up.fallback_count
    if status != context.reported_status:
        for waiter in context.waiters:
            if waiter.is_hub:
                waiter.reply_at, context.reported_status = context.now, status


def _notify_followers(context: FenceContext) -> None:
    open_numbers = {phase.number for phase in context.record.phases if phase.stage != "done"}
    for follow in context.followers:
        if follow.number not in open_numbers:
            context.send(get_fence_address(follow.follower), Followed())
    context.followers = [follow for follow in context.followers if follow.number in open_numbers]


def _build_reply(waiter: Waiter, operation: Operation) -> Effect:
    if waiter.host_error:
        return waiter.reply_to.make_reply(ErrorReply, waiter.host_error)
    if waiter.rejected_by and operation.outcome != "unknown":
        completion = COMPLETION_BY_REASON[waiter.rejected_by]
        operation = replace(operation, result=completion.result, error=completion.error)
    if waiter.repeated:
        operation = replace(operation, repeated=True)
    return waiter.reply_to.make_reply(OperationReply, operation)
