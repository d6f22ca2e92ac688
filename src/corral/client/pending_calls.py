"""One caller's concurrent calls. Each is pinged, and resent if lost, until it has a reply."""

import os
from operator import attrgetter
from time import monotonic
from typing import Self

from msgspec.structs import replace

from corral.client.daemon import Daemon
from corral.client.transport import ClientTransport
from corral.client.versions import VersionCheck
from corral.protocol.api.codec import encode
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.replies import ErrorReply, PingReply, Reply, WelcomeReply
from corral.protocol.api.request_table import drop_list_limit
from corral.protocol.api.requests import (
    Call,
    CallerEnvironment,
    Launch,
    Ping,
    ReadBatch,
    ReadEvents,
    Renew,
    Request,
    Wait,
)
from corral.protocol.api.sandbox_options import SANDBOX, drop_default_permissions
from corral.protocol.api.unattended import UNATTENDED, drop_outage_limits

MIN_PING_INTERVAL_S = 0.1
MAX_PING_INTERVAL_S = 1.0
UNRESPONSIVE_TIMEOUT_S = 30.0  # for a daemon that runs, but does not acknowledge the call
DOWNTIME_TIMEOUT_S = 60.0  # for a daemon that is down, if this process may not start it

# Once acknowledged, these have no downtime timeout, because the turn runs on without the daemon.
_LONG_RUNNING_REQUESTS = Launch | Wait | ReadBatch | ReadEvents | Renew
_RETRYABLE_ERROR_CODES = (ErrorCode.DAEMON_UNAVAILABLE, ErrorCode.HUB_BUSY)


class DaemonExitedError(Exception):
    """The daemon has exited, and `can_start_daemon` is false."""


class _PendingCall:
    attempt_count = 0
    first_sent_at = 0.0
    ping_id = ""  # new with each attempt, so that a reply to an earlier ping is dropped
    unanswered_pings = 0
    interval_s = MIN_PING_INTERVAL_S
    # Sums of intervals, not clock readings, so that a suspended client does not time out.
    unresponsive_s = 0.0
    downtime_s = 0.0
    rejection: ErrorInfo | None = None

    def __init__(self, call: Call, due_at: float) -> None:
        self.call = call
        self.due_at = due_at


class PendingCalls:
    def __init__(
        self,
        transport: ClientTransport,
        daemon: Daemon,
        *,
        can_start_daemon: bool = True,
        version_check: VersionCheck | None = None,
        host: str | None = None,
    ) -> None:
        self._host = host
        self._version_check = version_check
        self._transport = transport
        self.daemon = daemon
        self.can_start_daemon = can_start_daemon
        self._channel = transport.open_channel()
        self._calls: dict[str, _PendingCall] = {}
        self._is_acknowledged = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._channel.release(error if self._calls else None)

    def send_request(
        self,
        request: Request,
        caller: CallerEnvironment | None = None,
        delay_s: float = 0,
        task_environments: tuple[CallerEnvironment, ...] = (),
    ) -> None:
        expects = self._version_check.release if self._version_check else None
        if caller and self._host:
            caller = caller.select_added_variables()
        call_id, agent = os.urandom(12).hex(), self.daemon.calling_agent
        call = Call(call_id, request, caller, agent, expects, self._host, task_environments)
        entry = self._calls[call.id] = _PendingCall(call, monotonic() + delay_s)
        if not delay_s:
            self._send_call(entry)

    async def receive_reply(self) -> tuple[Request, Reply]:
        """Wait for the reply to any call, and return it with its request."""
        while True:
            now = monotonic()
            for entry in self._calls.values():
                if not entry.attempt_count and entry.due_at <= now:
                    self._send_call(entry)
            next_due = min(self._calls.values(), key=attrgetter("due_at"))
            reply = await self._channel.receive(max(next_due.due_at - now, 0))
            if reply is None:
                if next_due.attempt_count:
                    await self._send_ping(next_due)
            elif request := self._handle_reply(reply):
                return request, reply

    def _handle_reply(self, reply: Reply) -> Request | None:
        """Return the request that `reply` completes, if any."""
        entry = self._calls.get(reply.id.partition("?")[0])
        if entry is None:
            return None
        match reply:
            case PingReply(working=False) if reply.id == entry.ping_id:
                self._send_call(entry)
            case PingReply() if reply.id == entry.ping_id:
                self._is_acknowledged = True
                entry.unanswered_pings = 0
                entry.unresponsive_s = entry.downtime_s = 0
                entry.interval_s = min(entry.interval_s * 2, MAX_PING_INTERVAL_S)
                entry.due_at = monotonic() + entry.interval_s
            case _ if reply.id != entry.call.id:
                pass  # it replies to an earlier ping, or rejects a ping
            case WelcomeReply(welcome=welcome) if self._version_check:
                self._version_check.accept_welcome(welcome)  # another release replaced the daemon
                entry.call = replace(entry.call, expects=welcome.release)
                self._send_call(entry)
            case ErrorReply(error=error) if error.code in _RETRYABLE_ERROR_CODES:
                entry.rejection = error  # a later ping resends the call, perhaps to a new daemon
            case _:
                del self._calls[reply.id]
                self._is_acknowledged = True
                return entry.call.request
        return None

    def _send_call(self, entry: _PendingCall) -> None:
        call, now = entry.call, monotonic()
        if entry.attempt_count:
            call = _reduce_timeout(call, now - entry.first_sent_at)
            entry.unresponsive_s += entry.interval_s
        else:
            entry.first_sent_at = now
        version_check = self._version_check
        if call.caller and version_check and not version_check.has_feature("caller_limits"):
            call = replace(call, caller=replace(call.caller, rlimits=(), niceness=None))
        if call.caller and version_check and not version_check.has_feature(UNATTENDED):
            call = replace(call, request=drop_outage_limits(call.request))
        if call.caller and version_check and not version_check.has_feature(SANDBOX):
            call = replace(call, request=drop_default_permissions(call.request))
        if version_check and not version_check.has_feature("batches"):
            call = replace(call, request=drop_list_limit(call.request))
        entry.attempt_count += 1
        entry.ping_id = f"{call.id}?{entry.attempt_count}"
        entry.unanswered_pings = 0
        entry.due_at = now + entry.interval_s
        self.daemon.validate_frame(frame := encode(call))
        self._channel.send(call.id, frame)

    async def _send_ping(self, entry: _PendingCall) -> None:
        interval_s = min(
            MIN_PING_INTERVAL_S * 2 ** min(entry.unanswered_pings, 8), MAX_PING_INTERVAL_S
        )
        if entry.unanswered_pings:
            if await self._ensure_daemon_running():
                entry.unresponsive_s += interval_s
            else:
                entry.unresponsive_s = 0
                is_long_running = isinstance(entry.call.request, _LONG_RUNNING_REQUESTS)
                entry.downtime_s += 0 if is_long_running and self._is_acknowledged else interval_s
        self._raise_if_timed_out(entry)
        entry.unanswered_pings += 1
        entry.due_at = monotonic() + interval_s
        self._channel.send(entry.ping_id, encode(Call(entry.ping_id, Ping(entry.call.id))))

    async def _ensure_daemon_running(self) -> bool:
        if self.daemon.is_remote:
            return False  # a silent hub cannot be told from one that is down
        if self.can_start_daemon:
            return await ensure_running(self._transport, self.daemon)
        if not self.daemon.is_running():
            raise DaemonExitedError
        return True

    def _raise_if_timed_out(self, entry: _PendingCall) -> None:
        if entry.downtime_s > DOWNTIME_TIMEOUT_S:
            raise self.daemon.make_downtime_error(DOWNTIME_TIMEOUT_S)
        if entry.unresponsive_s > UNRESPONSIVE_TIMEOUT_S:
            if entry.rejection and not entry.unanswered_pings:
                raise CorralError(entry.rejection.code, entry.rejection.message)
            raise CorralError(
                ErrorCode.DAEMON_UNAVAILABLE,
                f"The daemon has not answered for {UNRESPONSIVE_TIMEOUT_S:g} s, and may yet act "
                f"on the request. See {self.daemon.home.log}; `corral daemon status` lists "
                "its processes, which are safe to kill. Then repeat the request with the same key.",
            )


async def ensure_running(transport: ClientTransport, daemon: Daemon) -> bool:
    """Start the daemon if it is down and this process may. Return whether it runs."""
    if daemon.is_running():
        return True
    if not daemon.is_inside_agent:
        await transport.run_shielded("start", lambda: transport.run_blocking(daemon.start))
    return not daemon.is_inside_agent


def _reduce_timeout(call: Call, elapsed_s: float) -> Call:
    request = call.request
    if not isinstance(request, Launch) or request.limits.timeout is None:
        return call
    limits = replace(request.limits, timeout=max(request.limits.timeout - elapsed_s, 0))
    return replace(call, request=replace(request, limits=limits))
