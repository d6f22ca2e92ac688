"""The session's timers. None is stored: each is derived from the state, and ends with it."""

from collections.abc import Callable, Iterator
from functools import partial

from corral.actors.providers import ADAPTERS
from corral.actors.session import errors
from corral.actors.session.context import AgentHandle, SessionContext
from corral.actors.session.state import ActiveTurn, SupervisedProcess
from corral.actors.session.transitions import agent, billing, keeper_events, stop
from corral.protocol.storage.records import Completion

DEFAULT_STALL_TIMEOUT_S = 1800
_TICKS_PER_TIMEOUT = 10
_MIN_SUSPENSION_S = 0.25

_Timer = tuple[float, Callable[[], None]]  # the due time and the callback


def get_next_due_time(context: SessionContext) -> float | None:
    return min([due_at for due_at, _ in _list_timers(context)], default=None)


def exclude_suspension(context: SessionContext) -> None:
    """An overdue Tick means that the machine was suspended, which must not count as a stall."""
    turn, due_at = context.state.active_turn, context.tick_due_at
    if turn and due_at and context.now - due_at > _MIN_SUSPENSION_S:
        turn.active_at = min(turn.active_at + context.now - due_at, context.now)


def handle_tick(context: SessionContext) -> None:
    """Fire one timer, as its callback may invalidate the others. Those still due get a new Tick."""
    for due_at, callback in _list_timers(context):
        if due_at <= context.now:
            return callback()


def _list_timers(context: SessionContext) -> Iterator[_Timer]:
    if context.adopting:
        yield context.adopting_until, partial(keeper_events.finish_adoption, context)
        return
    for bill in context.state.bills:
        if bill.retry_at is not None:
            yield bill.retry_at, partial(billing.advance_bills, context)
    turn, handle = context.state.active_turn, context.agent_handle
    if handle:
        yield from _list_agent_timers(context, handle, turn)
    if turn and turn.verify_process:
        yield from _list_quarantine_timers(context, turn.verify_process)
    if turn and not (turn.completion or context.running_check):  # a check has its own timeout
        yield from _list_inactivity_timers(context, handle, turn)


def _list_agent_timers(
    context: SessionContext, handle: AgentHandle, turn: ActiveTurn | None
) -> Iterator[_Timer]:
    process, idle_until = handle.process, context.state.idle_until
    if process.stop_level:
        yield from _list_quarantine_timers(context, process)
    elif idle_until is not None:
        yield idle_until, partial(stop.handle_idle_timeout, context, handle)
    if process.unprompted_end_at is not None and not context.state.log.tools:
        yield process.unprompted_end_at, partial(agent.end_unprompted_turn, context, process)
    if not (turn and turn.stage == "prompted" and process.stop_level in (None, "ask")):
        return
    if turn.interrupt_until is not None:
        yield turn.interrupt_until, partial(stop.handle_interrupt_timeout, context, handle, turn)
    if turn.resend_interrupt_at is not None:
        yield turn.resend_interrupt_at, partial(stop.send_interrupt, context, handle, turn)
    if turn.close_input_at is not None and not process.input_closed:
        yield turn.close_input_at, handle.close_input


def _list_quarantine_timers(
    context: SessionContext, process: SupervisedProcess
) -> Iterator[_Timer]:
    if process.quarantine_at is not None and not process.quarantined:
        yield process.quarantine_at, partial(stop.quarantine_process, context, process)


def _list_inactivity_timers(
    context: SessionContext, handle: AgentHandle | None, turn: ActiveTurn
) -> Iterator[_Timer]:
    if turn.pending_requests:
        request_id, request = next(iter(turn.pending_requests.items()))
        due_at = request.requested_at + turn.task.limits.permission_timeout
        yield due_at, partial(stop.handle_permission_timeout, context, turn, request_id)
    elif timeout := _get_inactivity_timeout(handle, turn):
        timeout_s, build_failure = timeout
        yield turn.active_at + timeout_s, lambda: stop.conclude_turn(context, turn, build_failure())
        # Only a late Tick reveals a suspension, so one must always be due soon.
        yield context.now + max(timeout_s / _TICKS_PER_TIMEOUT, _MIN_SUSPENSION_S), lambda: None


def _get_inactivity_timeout(
    handle: AgentHandle | None, turn: ActiveTurn
) -> tuple[float, Callable[[], Completion]] | None:
    """Return the start, stall or protocol timeout that applies, and a factory of its completion."""
    limits, is_starting = turn.task.limits, turn.stage == "starting"
    timeout_s = limits.start_timeout if is_starting else limits.stall_timeout
    if timeout_s is None:
        if turn.verifying or ADAPTERS[turn.task.agent.kind].PLAIN_INPUT:
            return None
        timeout_s = DEFAULT_STALL_TIMEOUT_S
    step_timeout = handle.process.adapter.get_step_timeout() if handle else None
    if step_timeout and step_timeout[0] <= timeout_s:
        return step_timeout[0], partial(Completion, "failed", step_timeout[1])
    build_failure = errors.build_start_timeout if is_starting else errors.build_stall_timeout
    return timeout_s, partial(build_failure, timeout_s)
