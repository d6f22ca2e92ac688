"""The hub's end of each host's link: heartbeats, membership state, calls and usage reports."""

import functools
import itertools
import logging
import re
from collections.abc import Callable
from pathlib import Path

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from corral.actors.hub.messages import HostReply, HostState, Transmit
from corral.actors.hub.registry import MemberEntry, Registry
from corral.actors.hub.server_socket import (
    CALL_BURST,
    CALLS_PER_S,
    HubSocket,
    PeerIdentity,
    RateLimiter,
)
from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.merge_options import MERGING, find_merge_option
from corral.protocol.api.replies import ErrorReply, OperationReply, Reply
from corral.protocol.api.request_table import drop_list_limit, has_list_filter
from corral.protocol.api.requests import MAX_ATTEMPTS, CallerEnvironment, Launch, Request
from corral.protocol.api.results import Operation, Resources, Usage
from corral.protocol.api.safe_defaults import find_safety_requirement
from corral.protocol.api.sandbox_options import (
    SANDBOX,
    drop_default_permissions,
    find_sandbox_option,
)
from corral.protocol.api.unattended import UNATTENDED, drop_outage_limits, find_unattended_option
from corral.protocol.api.version import PROTOCOL
from corral.protocol.hub.wire import (
    BATCHES,
    HEARTBEAT_INTERVAL_S,
    LINK_FEATURES,
    LINK_TIMEOUT_S,
    SAFE_DEFAULTS,
    USAGE_REPORTS,
    Dispatch,
    Heartbeat,
    HeartbeatAck,
    HostAnswer,
    UsageAck,
    UsageReport,
    check_size,
)
from corral.protocol.messages.base import JOURNAL, get_host_address
from corral.protocol.messages.usage import HostUsageStored, StoreHostUsage

_MAX_RESOURCE_VALUE = 1 << 53
_MAX_TOKENS = 1 << 53
_ID_PATTERN = re.compile(r"[0-9a-f]{16}")
_COMMIT_PATTERN = re.compile("[0-9a-f]{40,64}")
_MAX_PATH_CHARS, _MAX_PHASES = 4096, 16
_HostFrame = Heartbeat | HostAnswer | UsageReport
_frame_decoder: codec.Decoder[_HostFrame] = codec.Decoder(_HostFrame)  # type: ignore[arg-type]
_request_decoder: codec.Decoder[Request] = codec.Decoder(Request)  # type: ignore[arg-type]
_caller_decoder = codec.Decoder(CallerEnvironment)
logger = logging.getLogger("corral")


class _HostLink(Struct):
    number: int
    route: bytes
    last_received_at: float
    last_heartbeat_sent_at: float
    features: tuple[str, ...]
    is_open: bool = True
    # The reply callback of each open call, by call id. With None, HostMachine gets the reply.
    open_calls: dict[str, Callable[[Reply], None] | None] = field(default_factory=dict)

    @property
    def is_outdated(self) -> bool:
        return not set(LINK_FEATURES).issubset(self.features)


class HostLinks:
    def __init__(
        self,
        context: ActorContext,
        registry: Registry,
        hub_socket: HubSocket,
        callers_directory: Path,
    ) -> None:
        self._context, self._registry, self._hub_socket = context, registry, hub_socket
        self._callers_directory = callers_directory
        self.on_open: Callable[[str], None] = lambda host: None
        self._links: dict[str, _HostLink] = {}  # by name
        self._link_numbers = itertools.count(1)
        self._storing_usage: dict[str, str] = {}  # the scope of the reporting host, by its name
        self._pending_reply_limiter = RateLimiter(CALLS_PER_S / 10, CALL_BURST)
        self._first_joined_at: dict[str, float] = {}
        for entry in registry.entries.values():
            if entry.role == "host" and entry.joined_at is not None:
                self._first_joined_at.setdefault(entry.name, entry.joined_at)
        for name in self._first_joined_at:
            self.publish_state(name)

    def is_connected(self, name: str) -> bool:
        return name in self._links and self._links[name].is_open

    def publish_state(self, name: str) -> None:
        """Send a HostState to the host's state machine, which then resends all its open calls."""
        entry = self._registry.hosts[name]
        assert entry.joined_at is not None
        state = HostState(
            self.is_connected(name),
            self._first_joined_at.setdefault(name, entry.joined_at),
            entry.joined_at,
            entry.revoked_at,
            entry.clear,
            self._get_link_number(name),
        )
        self._context.send(get_host_address(name), state)

    def close_link(self, name: str) -> None:
        self._links.pop(name, None)
        self.publish_state(name)

    def close_timed_out_links(self) -> None:
        cutoff = self._context.clock.now() - LINK_TIMEOUT_S
        for name, link in self._links.items():
            if link.is_open and link.last_received_at < cutoff:
                logger.warning("hub: lost contact with the host %r", name)
                link.is_open = False
                self.publish_state(name)

    def handle_transmit(self, call: Transmit) -> None:
        if call.link_number != self._get_link_number(call.host):
            return
        try:
            environ = self._read_added_environment(call.caller) if call.caller else b""
            request = Raw(codec.encode(call.request))
            dispatch = Dispatch(
                call.id, request, call.as_of, "", call.ceiling, environ, call.allow_ceiling
            )
            self.send_call(call.host, dispatch)
        except CorralError as error:
            self._context.send(get_host_address(call.host), HostReply(call.id, error=error.problem))

    def send_call(
        self, name: str, dispatch: Dispatch, on_reply: Callable[[Reply], None] | None = None
    ) -> None:
        check_size(dispatch.request)
        if self.is_connected(name):
            link = self._links[name]
            if link.is_outdated:
                request = _request_decoder.decode(bytes(dispatch.request))
                if error := find_incompatibility(name, link.features, request):
                    reply = ErrorReply(dispatch.id, error)
                    deliver = functools.partial(self._deliver_reply, name, on_reply, reply)
                    return self._context.call_at(self._context.clock.now(), deliver)
                if UNATTENDED not in link.features:
                    request = drop_outage_limits(request)
                if SANDBOX not in link.features:
                    request = drop_default_permissions(request)
                if BATCHES not in link.features:
                    request = drop_list_limit(request)
                dispatch = replace(dispatch, request=Raw(codec.encode(request)))
            link.open_calls[dispatch.id] = on_reply
            if not self._hub_socket.send_frame(link.route, codec.encode(dispatch)):
                link.is_open = False  # the next heartbeat reopens it, and the calls are resent
                self.publish_state(name)

    def handle_frame(self, peer: PeerIdentity, frame: bytes) -> None:
        try:
            message = _frame_decoder.decode(frame)
        except CorralError:
            self._hub_socket.check_rate_limit(peer)
            raise
        link = self._links.get(peer.entry.name) if self._is_current_host(peer.entry) else None
        if isinstance(message, Heartbeat):
            self._hub_socket.check_rate_limit(peer)
            self._handle_heartbeat(peer, link, message)
        elif isinstance(message, UsageReport):
            self._store_usage(peer, link, message)
        elif link and message.reply.id in link.open_calls:
            link.last_received_at = self._context.clock.now()
            on_reply = link.open_calls.pop(message.reply.id)
            self._deliver_reply(peer.entry.name, on_reply, message.reply)
        else:
            self._hub_socket.check_rate_limit(peer, 0.1)  # a resent call may get two replies

    def acknowledge_usage(self, stored: HostUsageStored) -> None:
        scope, link = self._storing_usage.pop(stored.host, None), self._links.get(stored.host)
        # The revision does not apply to another host that has since joined under the same name.
        is_same_host = link and scope == self._registry.hosts[stored.host].scope
        if link and is_same_host and stored.revision is not None:
            self._hub_socket.send_frame(link.route, codec.encode(UsageAck(stored.revision)))

    def forget_usage_in_flight(self) -> None:
        """Call when the journal may have restarted, and so lost them. The hosts resend them."""
        self._storing_usage.clear()

    def _store_usage(self, peer: PeerIdentity, link: _HostLink | None, report: UsageReport) -> None:
        name = peer.entry.name
        if not (link and link.route == peer.route) or name in self._storing_usage:
            return self._hub_socket.check_rate_limit(peer)
        self._storing_usage[name] = peer.entry.scope
        rows = tuple(replace(row, usage=_clamp_usage(row.usage)) for row in report.rows)
        now = link.last_received_at = self._context.clock.now()
        self._context.send(JOURNAL, StoreHostUsage(name, report.revision, rows, now))

    def _get_link_number(self, name: str) -> int:
        return self._links[name].number if name in self._links else 0

    def _is_current_host(self, entry: MemberEntry) -> bool:
        return self._registry.hosts[entry.name].scope == entry.scope

    def _handle_heartbeat(
        self, peer: PeerIdentity, link: _HostLink | None, heartbeat: Heartbeat
    ) -> None:
        entry, now = peer.entry, self._context.clock.now()
        if heartbeat.protocol != PROTOCOL:
            message = (
                f"The host has protocol {heartbeat.protocol}, the hub {PROTOCOL}. Upgrade one."
            )
            self._hub_socket.log_rejection(entry, ErrorInfo(ErrorCode.VERSION_MISMATCH, message))
            return self._acknowledge_heartbeat(peer, entry, heartbeat)
        if heartbeat.leave_stage:
            self._registry.mark_notified(entry)
            entry = self._registry.entries[entry.scope]
        if entry.clear or not self._is_current_host(entry):
            is_clear = heartbeat.leave_stage == "clear"
            return self._acknowledge_heartbeat(peer, entry, heartbeat, dismissed=is_clear)
        if link and link.is_open and heartbeat.sent_at < link.last_heartbeat_sent_at:
            return  # from a connection that the host has closed
        is_state_changed = not (link and link.is_open and link.route == peer.route)
        if heartbeat.leave_stage and entry.revoked_at is None:
            logger.warning("hub: the host %r is leaving", entry.name)
            entry = self._registry.update_entry(replace(entry, revoked_at=now, notified=True))
            is_state_changed = True
        if (
            heartbeat.leave_stage == "clear"
            and link
            and not is_state_changed
            and not link.open_calls
        ):
            entry = self._registry.update_entry(replace(entry, clear=True))
            self._acknowledge_heartbeat(peer, entry, heartbeat, dismissed=True)
            return self.close_link(entry.name)
        # The host needs the clock offset from this before it can accept a call.
        self._acknowledge_heartbeat(peer, entry, heartbeat)
        if link and not is_state_changed:
            link.last_received_at, link.last_heartbeat_sent_at = now, heartbeat.sent_at
        elif not self._hub_socket.has_backlog(peer):  # a new link resends all open calls
            link = _HostLink(
                next(self._link_numbers), peer.route, now, heartbeat.sent_at, heartbeat.features
            )
            self._links[entry.name] = link
            if link.is_outdated:
                logger.warning("hub: %s", format_outdated_note(entry.name))
            self.publish_state(entry.name)
            self.on_open(entry.name)

    def _acknowledge_heartbeat(
        self, peer: PeerIdentity, entry: MemberEntry, heartbeat: Heartbeat, dismissed: bool = False
    ) -> None:
        now = self._context.clock.now()
        ack = HeartbeatAck(heartbeat.sent_at, now, "member", PROTOCOL, LINK_FEATURES)
        if entry.revoked_at is not None:
            ack = replace(ack, membership="dismissed" if dismissed else "revoked")
        self._hub_socket.send_frame(peer.route, codec.encode(ack))

    def _deliver_reply(
        self, name: str, on_reply: Callable[[Reply], None] | None, reply: Reply
    ) -> None:
        if on_reply:
            on_reply(reply)
        elif not reply.id.endswith(".renew"):
            operation = (
                _sanitize_operation(reply.operation) if isinstance(reply, OperationReply) else None
            )
            link, now = self._links.get(name), self._context.clock.now()
            if operation and link and link.is_outdated:
                notes = (*operation.notes, format_outdated_note(name))
                operation = replace(operation, notes=notes)
            error = reply.error if isinstance(reply, ErrorReply) else None
            host_reply = HostReply(reply.id, operation, error)
            is_pending = operation is not None and operation.outcome == "pending"
            # A pending reply triggers another Wait, so without a rate limit a host could spin it.
            if is_pending and not self._pending_reply_limiter.try_acquire(name, now):
                send = functools.partial(self._context.send, get_host_address(name), host_reply)
                self._context.call_at(now + HEARTBEAT_INTERVAL_S, send)
            else:
                self._context.send(get_host_address(name), host_reply)

    def _read_added_environment(self, caller: str) -> bytes:
        """Return only the `--env` variables: the caller's other variables stay on this machine."""
        try:
            environment = _caller_decoder.decode((self._callers_directory / caller).read_bytes())
        except OSError, CorralError:
            message = "The hub cannot read this request's stored --env. Retry the request."
            raise CorralError(ErrorCode.STORAGE_FAILED, message) from None
        return environment.select_added_variables().environ


def _sanitize_operation(operation: Operation) -> Operation:
    """Bound the values from a host, which must not be able to corrupt or fill the hub's journal."""
    if operation.outcome == "pending":  # a host can send any number of these, so keep them small
        error = operation.error
        operation = Operation(
            key="",
            outcome="pending",
            agent_id=operation.agent_id,
            workspace_id=operation.workspace_id,
            cwd=operation.cwd and operation.cwd[:_MAX_PATH_CHARS],
            branch=operation.branch and operation.branch[:_MAX_PATH_CHARS],
            repeated=operation.repeated,
            phases=tuple(kind[:_MAX_PATH_CHARS] for kind in operation.phases[:_MAX_PHASES]),
            error=error
            and ErrorInfo(error.code[:_MAX_PATH_CHARS], error.message[:_MAX_PATH_CHARS]),
            attempt_count=operation.attempt_count,
            provider=operation.provider,
            retry_at=operation.retry_at,
        )
    return replace(
        operation,
        output=None,  # derived from `text`
        usage=_clamp_usage(operation.usage),
        resources=_clamp_resources(operation.resources),
        agent_id=_sanitize_id(operation.agent_id),
        workspace_id=_sanitize_id(operation.workspace_id),
        merged_commit=_sanitize_commit(operation.merged_commit),
        attempt_count=min(max(operation.attempt_count, 0), MAX_ATTEMPTS),
        provider=operation.provider and operation.provider[:_MAX_PATH_CHARS],
    )


def _clamp_usage(usage: Usage) -> Usage:
    return Usage(
        min(max(usage.input_tokens, 0), _MAX_TOKENS),
        min(max(usage.output_tokens, 0), _MAX_TOKENS),
        usage.cost_usd and min(max(usage.cost_usd, 0), _MAX_TOKENS),
    )


def _clamp_resources(resources: Resources) -> Resources:
    return Resources(
        min(max(0, resources.cpu_seconds), _MAX_RESOURCE_VALUE),  # also replaces NaN
        min(max(0, resources.peak_memory_bytes), _MAX_RESOURCE_VALUE),
    )


def _sanitize_id(text: str | None) -> str | None:
    return text if text and _ID_PATTERN.fullmatch(text) else None


def _sanitize_commit(text: str | None) -> str | None:
    return text if text and _COMMIT_PATTERN.fullmatch(text) else None


def find_incompatibility(
    host: str, features: tuple[str, ...], request: Request
) -> ErrorInfo | None:
    """Return an error if a host with only `features` could not honour `request`."""
    requirement = None
    if USAGE_REPORTS not in features and isinstance(request, Launch) and request.limits.budget:
        requirement = "report usage in time for a budget"
    elif SAFE_DEFAULTS not in features:
        requirement = find_safety_requirement(request)
    if UNATTENDED not in features and isinstance(request, Launch):
        option = find_unattended_option(request)
        requirement = f"take {option}" if option else requirement
    if SANDBOX not in features and (option := find_sandbox_option(request)):
        requirement = f"take {option}"
    if MERGING not in features and (option := find_merge_option(request)):
        requirement = f"take {option}"
    if BATCHES not in features and (worktree := getattr(request, "worktree", None)):
        requirement = "take `base_from`" if worktree.base_from else requirement
    if BATCHES not in features and has_list_filter(request):
        requirement = "filter its agents"
    if requirement is None:
        return None
    message = (
        f"The host {host!r} runs an older corral, which cannot {requirement}. Nothing was run. "
        "Upgrade corral on that host and restart its daemon, then retry."
    )
    return ErrorInfo(ErrorCode.VERSION_MISMATCH, message)


def format_outdated_note(host: str) -> str:
    return f"The host {host!r} runs an older corral, which makes fewer checks. Upgrade it."
