"""The hub's state machine for one host: it sends each remote phase until the host completes it.

The host's own fence makes every call idempotent, so each new connection starts by resending all
open calls, cancels first. Nothing here is persisted: the hub's fences resend their Relay messages.
"""

from typing import Literal, assert_never

from msgspec import Struct, field
from msgspec.structs import replace

from corral.actors.hub.messages import HostReply, HostState, Transmit
from corral.actors.runtime.state_machine import StateMachine
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.fields import get_identity_fields
from corral.protocol.api.requests import (
    MAX_SECONDS,
    Cancel,
    Control,
    Inspect,
    Launch,
    Renew,
    Request,
    Resolve,
    Wait,
)
from corral.protocol.api.results import Operation
from corral.protocol.hub.scopes import get_scope
from corral.protocol.messages.base import HUB, PeerUp, Tick, get_fence_address, get_host_address
from corral.protocol.messages.calls import ClientRequest, ClientResponse, ReplyAddress
from corral.protocol.messages.hub import Forget, Relay, Relayed
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import COMPLETION_BY_REASON, SUCCESS, Completion

RETRY_DELAY_S = 1.0
# Limits on one client's open phases for one host, which the hub keeps in memory.
MAX_OPEN_PHASES = 10_000
MAX_OPEN_CHARS = 128 << 20
ITEM_OVERHEAD_BYTES = 64  # of each decoded string in a list
_LONG_PROMPT_CHARS = 4096
_REVOCATION_MARGIN_S = 0.5  # added to the grace periods, for a revoked host to confirm a cancel
_TRANSIENT_ERRORS = (ErrorCode.DAEMON_UNAVAILABLE, ErrorCode.JOURNAL_UNUSABLE, ErrorCode.HUB_BUSY)

Event = Relay | Forget | HostState | HostReply | ClientResponse | PeerUp | Tick


class RelayedPhase(Struct, omit_defaults=True):
    relay: Relay = field(name="order")  # the fence's latest instruction
    maybe_sent: bool
    stage: Literal["submit", "check", "wait", "cancel", "force"] = "submit"
    rejection: ErrorInfo | None = field(default=None, name="refusal")
    # Kept until the fence has committed it.
    final_report: Relayed | None = field(default=None, name="report")
    retry_at: float | None = None
    renew_at: float | None = None
    abandon_at: float | None = field(default=None, name="give_up_at")


class HostMachine(StateMachine):
    name: Unredacted[str]
    state: HostState = field(default=HostState(), name="standing")
    phases: dict[int, RelayedPhase] = field(default_factory=dict, name="jobs")  # by Relay.number
    # The number of open phases, and of their characters.
    counts_by_scope: dict[str, tuple[int, int]] = field(default_factory=dict, name="held")

    def handle_event(self, event: Event) -> None:
        match event:
            case Relay():
                self.handle_relay(event)
            case HostReply():
                self.handle_host_reply(event)
            case HostState():
                self.handle_host_state(event)
            case Forget():
                self.handle_forget(event)
            case Tick():
                self.handle_tick()
            case PeerUp():
                self.handle_peer_up()
            case ClientResponse():
                pass  # to a Renew
            case _:
                assert_never(event)
        if not self.phases and self.state.first_joined_at is None:
            self.stop()

    def handle_relay(self, relay: Relay) -> None:
        phase = self.phases.get(relay.number)
        if phase is None:
            return self._add_phase(relay)
        if phase.final_report:
            return self._notify_fence(phase, phase.final_report)
        previous, phase.relay = phase.relay, relay
        if (relay.fence, relay.force) != (previous.fence, previous.force):
            self._advance_phase(phase)
        elif relay.lease_until != previous.lease_until:
            self._send_renewal(phase)

    def handle_host_reply(self, reply: HostReply) -> None:
        number, _, stage = reply.id.partition(".")
        phase, operation = self.phases.get(int(number)), reply.operation
        if phase is None or phase.final_report or stage != phase.stage:
            return
        if operation is None:
            return self._handle_host_error(phase, reply.error)
        if phase.rejection and stage == "check" and not _is_accepted(phase.relay, operation):
            return self._reject_phase(phase, phase.rejection)
        report = Relayed(self.name, phase.relay.number, operation)
        if report.is_final:
            return self._send_final_report(phase, report)
        if stage in ("submit", "check"):
            phase.stage = "wait"
        self._send_call(phase)
        self._notify_fence(phase, report)

    def handle_host_state(self, state: HostState) -> None:
        self.state = state
        for phase in sorted(self._list_open_phases(), key=_get_resend_priority):
            self._advance_phase(phase)

    def handle_forget(self, event: Forget) -> None:
        if (phase := self.phases.pop(event.number, None)) and not phase.final_report:
            self._update_counts(phase.relay, -1)

    def handle_tick(self) -> None:
        for phase in self._list_open_phases():
            self._fire_timers(phase)
        due_times = [
            due_at
            for phase in self._list_open_phases()
            for due_at in (phase.retry_at, phase.renew_at, phase.abandon_at)
            if due_at
        ]
        if due_times:
            self.set_timer(min(due_times))

    def handle_peer_up(self) -> None:
        for phase in self.phases.values():
            if phase.final_report:
                self._notify_fence(phase, phase.final_report)

    def _list_open_phases(self) -> list[RelayedPhase]:
        return [phase for phase in self.phases.values() if not phase.final_report]

    def _add_phase(self, relay: Relay) -> None:
        phase = self.phases[relay.number] = RelayedPhase(relay, maybe_sent=not relay.is_first)
        self._update_counts(relay, 1)
        if relay.is_first and not relay.fence and self._is_over_limit(relay):
            message = (
                f"This client's unfinished work on {self.name!r} is at the limit of "
                f"{MAX_OPEN_PHASES} requests or {MAX_OPEN_CHARS >> 20} MiB of text. "
                "Wait for some to complete, then retry."
            )
            return self._reject_phase(phase, ErrorInfo(ErrorCode.LIMIT_EXCEEDED, message))
        self._advance_phase(phase)
        if isinstance(relay.request, Launch) and relay.request.limits.hub_renews:
            phase.renew_at = self.now
            self.set_timer(self.now)

    def _update_counts(self, relay: Relay, sign: int) -> None:
        if scope := get_scope(relay.key):
            phase_count, char_count = self.counts_by_scope.pop(scope, (0, 0))
            if phase_count + sign > 0:
                char_count += sign * _count_chars(relay)
                self.counts_by_scope[scope] = phase_count + sign, char_count

    def _is_over_limit(self, relay: Relay) -> bool:
        """Detached work has no open call, so the limits in `clients` do not cover it."""
        phase_count, char_count = self.counts_by_scope.get(get_scope(relay.key), (0, 0))
        is_long = _count_chars(relay) >= _LONG_PROMPT_CHARS
        is_over = phase_count > MAX_OPEN_PHASES or (is_long and char_count > MAX_OPEN_CHARS)
        return is_over and not _is_cleanup(relay)

    def _advance_phase(self, phase: RelayedPhase) -> None:
        """Send the call that `phase` needs next, or complete it if no host can run it."""
        relay, state = phase.relay, self.state
        is_revoked = state.revoked_at is not None
        if not _is_cleanup(relay):
            is_before_join = state.first_joined_at is None or relay.since < state.first_joined_at
            is_after_revocation = state.revoked_at is not None and state.revoked_at < relay.since
            if relay.fence and not phase.maybe_sent:
                return self._complete_phase(phase, COMPLETION_BY_REASON[relay.fence])
            if is_before_join or is_after_revocation:
                return self._reject_phase(phase, make_host_not_found_error(self.name))
            if is_revoked and not phase.maybe_sent:
                return self._complete_phase(phase, COMPLETION_BY_REASON["cancel"])
        if relay.since < state.joined_at or (is_revoked and not state.connected):
            return self._abandon_phase(phase)
        if not state.connected:
            return self._notify_fence(phase, Relayed(self.name, relay.number))
        if (relay.fence or is_revoked) and relay.kind != "absolve":
            phase.stage = "force" if relay.force else "cancel"
        if is_revoked and phase.abandon_at is None:
            phase.abandon_at = self.now + relay.grace_periods.total_s + _REVOCATION_MARGIN_S
            self.set_timer(phase.abandon_at)
        if phase.maybe_sent:
            self._send_renewal(phase)
        self._send_call(phase)

    def _send_call(self, phase: RelayedPhase) -> None:
        relay, as_of = phase.relay, _get_reference_time(phase.relay, self.now)
        phase.maybe_sent, phase.retry_at = True, None
        request: Request
        match phase.stage:
            case "submit":
                request = _build_host_request(relay, as_of)
            case "check":
                request = Inspect(relay.key)
            case "wait":
                request = Wait(relay.key)
            case "cancel" | "force":
                request = Cancel(relay.key, force=phase.stage == "force")
            case unknown_stage:
                assert_never(unknown_stage)
        caller = relay.caller if phase.stage == "submit" else None
        call_id = f"{relay.number}.{phase.stage}"
        call = Transmit(
            self.name, self.state.link_number, call_id, request, as_of, relay.ceiling, caller
        )
        self.send(HUB, replace(call, allow_ceiling=relay.allow_ceiling))

    def _send_renewal(self, phase: RelayedPhase) -> None:
        relay = phase.relay
        if relay.lease_s and self.state.connected and not relay.fence:
            call_id, as_of = f"{relay.number}.renew", _get_reference_time(relay, self.now)
            self.send(
                HUB, Transmit(self.name, self.state.link_number, call_id, Renew(relay.key), as_of)
            )

    def _handle_host_error(self, phase: RelayedPhase, error: ErrorInfo | None) -> None:
        if error and error.code == ErrorCode.KEY_NOT_FOUND and phase.stage == "wait":
            message = (
                f"The host {self.name!r} has lost its record of this key. "
                "Check the work there, then `corral resolve` it."
            )
            unknown = ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, message)
            return self._complete_phase(phase, Completion(None, unknown, delivered=True))
        if error and phase.stage == "submit" and error.code not in _TRANSIENT_ERRORS:
            if phase.relay.kind == "absolve":  # the outcome was unknown only to the hub
                return self._complete_phase(phase, SUCCESS)
            # The rejected call may have been a resend of one that the host accepted.
            phase.stage, phase.rejection = "check", error
            return self._send_call(phase)
        phase.retry_at = self.now + RETRY_DELAY_S
        self.set_timer(phase.retry_at)

    def _fire_timers(self, phase: RelayedPhase) -> None:
        relay, now = phase.relay, self.now
        if phase.abandon_at and phase.abandon_at <= now:
            return self._abandon_phase(phase)
        # Renew slightly early, so that many leases share one timer.
        if relay.lease_s and phase.renew_at and phase.renew_at <= now + relay.lease_s / 12:
            phase.renew_at = None if relay.fence else now + relay.lease_s / 3
            if _get_reference_time(relay, now) <= now - relay.lease_s / 12:
                reply_to = ReplyAddress(get_host_address(self.name), "", "")
                self.send(get_fence_address(relay.key), ClientRequest(reply_to, Renew(relay.key)))
        if phase.retry_at and phase.retry_at <= now:
            phase.retry_at = None
            self._advance_phase(phase)

    def _abandon_phase(self, phase: RelayedPhase) -> None:
        """Complete a phase whose host is no longer a member."""
        relay = phase.relay
        is_clear = self.state.clear and relay.since >= self.state.joined_at
        if relay.kind == "absolve" or (relay.kind == "release" and is_clear):
            return self._complete_phase(phase, SUCCESS)
        message = (
            f"The host {self.name!r} is no longer a member, and did not confirm the end of this "
            "work. Check it there, then `corral resolve` it."
        )
        unknown = ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, message)
        has_prompt = relay.kind in ("run", "send")
        self._complete_phase(phase, Completion(None, unknown, delivered=has_prompt))

    def _reject_phase(self, phase: RelayedPhase, error: ErrorInfo) -> None:
        completion = Completion("failed", error)
        report = Relayed(self.name, phase.relay.number, None, completion, refused=True)
        self._send_final_report(phase, report)

    def _complete_phase(self, phase: RelayedPhase, completion: Completion) -> None:
        self._send_final_report(phase, Relayed(self.name, phase.relay.number, None, completion))

    def _send_final_report(self, phase: RelayedPhase, report: Relayed) -> None:
        self._update_counts(phase.relay, -1)
        phase.final_report = report
        self._notify_fence(phase, report)

    def _notify_fence(self, phase: RelayedPhase, report: Relayed) -> None:
        self.send(get_fence_address(phase.relay.key), report)


def make_host_not_found_error(name: str) -> ErrorInfo:
    return ErrorInfo(ErrorCode.HOST_NOT_FOUND, f"No host {name!r} has joined. See `corral hub ls`.")


def _build_host_request(relay: Relay, as_of: float) -> Request:
    """Convert the limits to durations from `as_of`, and drop `parent`, which only the hub has."""
    request = relay.request
    assert request is not None
    if isinstance(request, Resolve):
        return request
    wait = request.wait and relay.is_agent_known
    if isinstance(request, Control):
        return replace(request, wait=wait)
    timeout = None if relay.deadline is None else min(max(relay.deadline - as_of, 0), MAX_SECONDS)
    limits = replace(
        request.limits, timeout=timeout, deadline=None, lease=relay.lease_s, budget=relay.budget_usd
    )
    return replace(request, parent=None, limits=limits, wait=wait)


def _get_reference_time(relay: Relay, now: float) -> float:
    """Count from the lease's last renewal, so it expires on the host no later than on the hub."""
    return relay.lease_until - relay.lease_s if relay.lease_until and relay.lease_s else now


def _is_accepted(relay: Relay, operation: Operation) -> bool:
    """Return whether the host's `operation` includes the phase of `relay`."""
    is_retryable = operation.result == "failed" and not operation.delivered
    return relay.kind in operation.phases and (operation.outcome == "pending" or not is_retryable)


def _count_chars(relay: Relay) -> int:
    fields = get_identity_fields(type(relay.request), "text") if relay.request else ()
    values = (getattr(relay.request, text_field.name) for text_field in fields)
    texts = [value for value in values if isinstance(value, str | bytes)]
    arguments: tuple[str, ...] = ()
    for name in ("argv", "agent_arg", "allow", "add_dir"):
        arguments += getattr(relay.request, name, ())
    texts += (attachment.data for attachment in getattr(relay.request, "attach", ()))
    return sum(map(len, (*texts, *arguments))) + len(arguments) * ITEM_OVERHEAD_BYTES


def _is_cleanup(relay: Relay) -> bool:
    return relay.kind in ("release", "absolve")


def _get_resend_priority(phase: RelayedPhase) -> tuple[bool, int]:
    """Cancels sort first."""
    return phase.relay.fence is None, phase.relay.number
