"""Ends a turn in an outage: when the agent fails, or when its own retries take too long.

An agent's retries hold a process and a slot. The fence waits with neither, and can fall back.
"""

from corral.actors.providers.errors import build_outage
from corral.actors.providers.events import Retrying, TextChunk
from corral.actors.providers.reset_times import parse_reset_message
from corral.actors.session.context import SessionContext
from corral.actors.session.state import ActiveTurn
from corral.actors.session.transitions import stop
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.storage.records import Completion, Outage

# How long the retries of one model call may take. After model output an abort costs more: it also
# ends the turn's sub-agents and background commands.
RETRY_TIMEOUT_S = 5.0
RETRY_TIMEOUT_AFTER_OUTPUT_S = 60.0


def build_failure(context: SessionContext, error: ErrorInfo, outage: Outage | None) -> Completion:
    """Add to the adapter's `outage` what only the session knows: the time and the turn's output."""
    if outage:
        turn, reset_at = context.attached_turn, outage.reset_at
        if reset_at is None or reset_at <= context.now:
            reset_at = parse_reset_message(error.message, context.now)
        outage = Outage(
            reset_at if reset_at and reset_at > context.now else None,
            outage.is_prompt_retained or bool(turn and turn.has_model_output),
        )
    return Completion("failed", error, outage=outage)


def handle_retrying(context: SessionContext, retry: Retrying) -> None:
    error, turn = retry.problem, context.running_turn
    context.transcript.add_text(TextChunk("log", f"Retrying: {error.message}\n"))
    if turn is None:
        return
    # A long delay after a rate limit comes from the vendor's `retry-after`.
    delay_s = retry.delay_s or 0
    reset_at = context.now + delay_s if delay_s >= RETRY_TIMEOUT_S else None
    outage = build_outage(error, reset_at, retry.is_turn_retained)
    if outage and _should_abort(turn, retry, context.now):
        failure = build_failure(context, error, outage)
        if turn.task.awaits_outage:
            stop.conclude_turn(context, turn, failure)
        else:
            stop.interrupt_turn(context, turn, failure, turn.grace_periods.interrupt_s)
    turn.retrying_since = turn.retrying_since or context.now


def _should_abort(turn: ActiveTurn, retry: Retrying, now: float) -> bool:
    code, delay_s = retry.problem.code, retry.delay_s
    has_output = turn.has_model_output or retry.follows_output
    if has_output and not retry.is_turn_retained:
        return False
    if code == ErrorCode.LOGIN_REFUSED:  # the first retry may use a refreshed token
        return retry.attempt > 1 if retry.attempt else turn.retrying_since is not None
    if delay_s is None:  # Codex omits it, and retries a 429 only after its `retry-after`
        delay_s = RETRY_TIMEOUT_S if code == ErrorCode.RATE_LIMITED else 0
    timeout_s = RETRY_TIMEOUT_AFTER_OUTPUT_S if has_output else RETRY_TIMEOUT_S
    elapsed_s = now - (turn.retrying_since or now)
    return elapsed_s + delay_s >= min(timeout_s, turn.task.limits.outage_timeout)
