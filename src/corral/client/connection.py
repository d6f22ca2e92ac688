"""A client's connection to one daemon: starts it, checks its version, calls it and stops it."""

import os
from time import monotonic

from msgspec.structs import asdict, replace

from corral.client.arguments import validate_host
from corral.client.daemon import Daemon, DaemonStatus
from corral.client.pending_calls import DaemonExitedError, PendingCalls, ensure_running
from corral.client.transport import ClientTransport
from corral.client.versions import VersionCache, VersionCheck
from corral.protocol.api.codec import encode
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.replies import (
    MetricsReply,
    Reply,
    ShutdownReply,
    Welcome,
    WelcomeReply,
    check_reply,
)
from corral.protocol.api.request_table import get_required_features
from corral.protocol.api.requests import (
    ANY_HOST,
    Call,
    CallerEnvironment,
    GetMetrics,
    Hello,
    Launch,
    Request,
    Shutdown,
)
from corral.protocol.api.version import PROTOCOL, RELEASE
from corral.protocol.storage.home import Home
lazy from corral.client.hub import RemoteHub

STATUS_TIMEOUT_S = 1.0
_SHUTDOWN_ATTEMPTS = 3


def create_daemon_handle(home: Home, invitation: str | None) -> Daemon:
    return Daemon(home) if invitation is None else RemoteHub(home, invitation)


class DaemonConnection:
    def __init__(self, transport: ClientTransport, daemon: Daemon, host: str | None = None) -> None:
        validate_host(host)
        self.transport = transport
        self.daemon = daemon
        self.host = ANY_HOST if host is None and daemon.is_remote else host
        self._version_cache = VersionCache()

    def with_host(self, host: str | None) -> DaemonConnection:
        """Return a connection to the same daemon, whose calls are routed to `host`."""
        if host is None:
            return self
        connection = DaemonConnection(self.transport, self.daemon, host)
        connection._version_cache = self._version_cache
        return connection

    async def open_calls(self, request: Request) -> PendingCalls:
        """Return an empty PendingCalls, after checking that the daemon supports `request`."""
        features = get_required_features(request)
        if self.daemon.calling_agent and isinstance(request, Launch):
            features.append("children")
        if self.host is not None:
            features.append("hub")
        elif getattr(request, "worktree", None):
            # A daemon from before an upgrade would start git jobs from modules that are gone.
            features.append("safe_defaults")
        welcome = self._version_cache.welcome
        if not (welcome and all(feature in welcome.features for feature in features)):
            welcome = await self.transport.run_shielded("hello", self.send_hello)
        return PendingCalls(
            self.transport,
            self.daemon,
            version_check=VersionCheck(self._version_cache, welcome, features),
            host=self.host,
        )

    async def call[R: Reply](
        self,
        request: Request,
        reply_type: type[R],
        host: str | None = None,
        caller: CallerEnvironment | None = None,
    ) -> R:
        """Return the reply to `request`, or raise its error."""
        calls = await self.with_host(host).open_calls(request)
        return await _call_and_close(calls, request, reply_type, caller)

    async def send_hello(self) -> Welcome:
        self._version_cache.welcome = None
        await ensure_running(self.transport, self.daemon)
        calls = PendingCalls(self.transport, self.daemon)
        welcome = (await _call_and_close(calls, Hello(PROTOCOL, RELEASE), WelcomeReply)).welcome
        self._version_cache.update(welcome)
        return welcome

    async def get_status(self) -> DaemonStatus:
        """If the daemon does not reply within STATUS_TIMEOUT_S, return only its processes."""
        if not self.daemon.is_running():
            return DaemonStatus(False, ())
        replies = await self._call_without_retry(Hello(PROTOCOL, RELEASE), GetMetrics())
        status = self.daemon.get_status()
        for reply in replies if status.running else ():
            if isinstance(reply, WelcomeReply):
                status = replace(status, release=reply.welcome.release)
            elif isinstance(reply, MetricsReply):
                status = replace(status, **asdict(reply.metrics))
        return status

    async def _call_without_retry(self, *requests: Request) -> list[Reply]:
        calls = {os.urandom(12).hex(): request for request in requests}
        channel, replies = self.transport.open_channel(), []
        deadline = monotonic() + STATUS_TIMEOUT_S
        try:
            for call_id, request in calls.items():
                channel.send(call_id, encode(Call(call_id, request)))
            while calls and (reply := await channel.receive(max(deadline - monotonic(), 0))):
                if calls.pop(reply.id, None) is not None:
                    replies.append(reply)
        finally:
            channel.release(TimeoutError() if calls else None)
        return replies

    async def shut_down(self, *, keep_agents: bool) -> DaemonStatus:
        """Works on a daemon of any version, because this is how a daemon is upgraded."""
        self._version_cache.welcome = None
        for _ in range(_SHUTDOWN_ATTEMPTS):
            must_end_agents = not keep_agents and self.daemon.has_keepers()
            if not (must_end_agents or self.daemon.is_running()):
                return DaemonStatus(False, ())
            try:
                return await self._shut_down_once(keep_agents, must_end_agents)
            except DaemonExitedError:
                continue  # no ShutdownResult: it may have died before it ended the agents
        raise CorralError(
            ErrorCode.DAEMON_UNAVAILABLE,
            f"The daemon keeps exiting before it ends its agents. See {self.daemon.home.log}.",
        )

    async def _shut_down_once(self, keep_agents: bool, can_start: bool) -> DaemonStatus:
        transport, daemon = self.transport, self.daemon
        if can_start:
            await ensure_running(transport, daemon)
        with PendingCalls(transport, daemon, can_start_daemon=can_start) as calls:
            calls.send_request(Hello(PROTOCOL, RELEASE))
            await calls.receive_reply()  # by then it has written its process list
        status = daemon.get_status()
        calls = PendingCalls(transport, daemon, can_start_daemon=False)
        reply = await _call_and_close(calls, Shutdown(keep_agents), ShutdownReply)
        if unconfirmed := reply.shutdown_result.unconfirmed:
            return replace(daemon.get_status(), unconfirmed=unconfirmed)
        await transport.run_blocking(lambda: daemon.wait_for_exit(status.processes))
        return DaemonStatus(False, (), unaccounted=reply.shutdown_result.unaccounted)


async def _call_and_close[R: Reply](
    calls: PendingCalls,
    request: Request,
    reply_type: type[R],
    caller: CallerEnvironment | None = None,
) -> R:
    with calls:
        calls.send_request(request, caller)
        _, reply = await calls.receive_reply()
    return check_reply(reply, reply_type)
