"""A phase's wait for an outage to end: when it retries, and when it falls back or fails.

A waiting phase is "queued", so it has no process and no slot, and a reboot loses nothing.
"""

import math
import time

from msgspec.structs import replace
lazy import tenacity

from corral.actors.fence import phases
from corral.protocol.api.errors import RETRY_ADVICE, ErrorCode, ErrorInfo
from corral.protocol.api.requests import MAX_SECONDS, TurnRequest
from corral.protocol.storage.digests import compute_digest
from corral.protocol.storage.records import Completion, OperationRecord, Outage, OutageWait, Phase

MIN_BACKOFF_S = 5.0
MAX_BACKOFF_S = 300.0
MAX_JITTER = 0.25  # as a fraction of the backoff
LAST_RETRY_MARGIN_S = 1.0  # the last retry is this long before `outage_timeout` expires
PROBE_GRACE_S = 10.0  # how long a key with a fallback waits for a probe that is in progress
_KINDS_WITHOUT_OUTAGES = ("command", "wrapper")


def can_have_outage(phase: Phase) -> bool:
    has_prompt = isinstance(phase.request, TurnRequest)
    return has_prompt and phase.agent is not None and phase.agent.kind not in _KINDS_WITHOUT_OUTAGES


def can_outlast_outage(phase: Phase) -> bool:
    return can_have_outage(phase) and (get_remaining_s(phase) > 0 or has_fallback(phase))


def has_fallback(phase: Phase) -> bool:
    return phase.follow_up.fallback_count < len(phase.fallback_kinds)


def get_fallback_time(phase: Phase) -> float | None:
    """Return when the waiting `phase` goes to its next provider, or None if it never does."""
    wait = phase.outage_wait
    assert wait
    if not has_fallback(phase) or phase.left_idle or _is_final_login_refusal(phase):
        return None
    is_probing = wait.retry_at <= wait.started_at
    return wait.started_at + (min(PROBE_GRACE_S, get_remaining_s(phase)) if is_probing else 0)


def get_remaining_s(phase: Phase) -> float:
    """Return the part of `outage_timeout` that earlier waits have not used."""
    assert isinstance(phase.request, TurnRequest)
    return max(phase.request.limits.outage_timeout - phase.follow_up.waited_s, 0)


def get_expiry_time(phase: Phase) -> float | None:
    """Return when `phase` stops waiting, to fall back or to fail. None if it is not waiting."""
    if not (phase.outage_wait and phase.stage == "queued"):
        return None
    return get_fallback_time(phase) or phase.outage_wait.started_at + get_remaining_s(phase)


def begin_wait(record: OperationRecord, phase: Phase, failure: Completion, now: float) -> Phase:
    assert failure.outage and failure.error
    reset_at, outage_count = failure.outage.reset_at, phase.follow_up.outage_count
    if reset_at is not None and reset_at > now:
        # The lower bound grows, so that a reset that is always imminent causes no busy loop.
        reset_at = min(reset_at, now + MAX_SECONDS)
        retry_at = max(reset_at, now + outage_count - 1)
    else:
        reset_at, delay_s = None, compute_backoff(record.key, outage_count)
        last_delay_s = get_remaining_s(phase) - LAST_RETRY_MARGIN_S
        retry_at = now + (min(delay_s, last_delay_s) if last_delay_s >= 1 else delay_s)
    error = ErrorInfo(failure.error.code, failure.error.message.removesuffix(f" {RETRY_ADVICE}."))
    wait = OutageWait(error, now, retry_at, reset_at)
    return phases.set_stage(phase, "queued", outage_wait=wait)


def end_wait(phase: Phase, now: float) -> Phase:
    if phase.outage_wait is None:
        return phase
    waited_s = phase.follow_up.waited_s + max(now - phase.outage_wait.started_at, 0)
    return replace(phase, outage_wait=None, follow_up=replace(phase.follow_up, waited_s=waited_s))


def check_wait(record: OperationRecord, phase: Phase, now: float) -> Completion | None:
    """Return the phase's failure if its wait has expired, or cannot end in time."""
    wait, expires_at = phase.outage_wait, get_expiry_time(phase)
    assert wait and expires_at is not None
    reset_at = wait.reset_at
    if _is_final_login_refusal(phase):
        advice = "Then repeat the key to continue."
    elif reset_at is not None and reset_at > min(expires_at, record.deadline or math.inf):
        limit = "--outage-timeout" if reset_at > expires_at else "the deadline"
        reset_time = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(math.ceil(reset_at)))
        advice = f"It resets at {reset_time}, beyond {limit}. Repeat the key then to continue."
    elif expires_at <= now:
        advice = "The outage outlasted --outage-timeout. Repeat the key later to continue."
    else:
        return None
    error = ErrorInfo(wait.error.code, f"{wait.error.message} {advice}")
    return Completion("failed", error, outage=Outage(reset_at))


def compute_backoff(key: str, outage_count: int) -> float:
    """The jitter derives from the arguments, because a state machine reads no random number."""
    fraction = int(compute_digest([key, outage_count])[:4], 16) / 0xFFFF
    wait = tenacity.wait_exponential(
        MIN_BACKOFF_S * (1 + MAX_JITTER * fraction), max=MAX_BACKOFF_S * (1 - MAX_JITTER * fraction)
    )
    retry_state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
    retry_state.attempt_number = outage_count
    return wait(retry_state)


def _is_final_login_refusal(phase: Phase) -> bool:
    assert phase.outage_wait and isinstance(phase.request, TurnRequest)
    is_login = phase.outage_wait.error.code == ErrorCode.LOGIN_REFUSED
    return is_login and not phase.request.limits.waits_for_login
