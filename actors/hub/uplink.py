"""A host's I/O actor: forwards the hub's calls to the gateway, within its scope and grant."""

import functools
import logging
from collections.abc import Callable
from typing import Final, assert_never

from msgspec import field
from msgspec.structs import replace

from corral.actors.hub import authorization, grant
from corral.actors.hub.connector import Connector, HubFrame
from corral.actors.hub.messages import RevokeWork, WorkRevoked, get_revocation_address
from corral.actors.hub.server_socket import LOG_LINE_BURST, LOG_LINES_PER_S, RateLimiter
from corral.actors.hub.usage_reporter import UsageReporter
from corral.actors.runtime.interfaces import ActorContext, IOActor
from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.replies import ErrorReply, MemberReply, OperationReply, Reply
from corral.protocol.api.requests import (
    Call,
    CallerEnvironment,
    Grant,
    Join,
    Launch,
    ReadEvents,
    Request,
    ShowMembership,
    WorkspaceQuery,
)
from corral.protocol.api.results import Member
from corral.protocol.api.version import PROTOCOL
from corral.protocol.config.file import ConfigFile
from corral.protocol.hub import credentials, wire
from corral.protocol.hub.scopes import make_scope
from corral.protocol.hub.wire import Dispatch, Heartbeat, HeartbeatAck, HostAnswer, Token, UsageAck
from corral.protocol.messages.base import GATEWAY, UPLINK
from corral.protocol.messages.calls import ClientRequest, ReplyAddress
from corral.protocol.messages.hub import Forwarded, Peer, Returned
from corral.protocol.messages.usage import UnreportedUsage, UsageChanged
from corral.protocol.storage.home import Home
from corral.protocol.storage.origins import RemoteOrigin

JOIN_TIMEOUT_S = 10.0
LEAVE_TIMEOUT_S = 3.0  # for the hub to acknowledge that its work here has ended
_LEAVING_HEARTBEAT_INTERVAL_S = 0.02
_TRUNCATED_TEXT_CHARS = 8 << 20  # of a text that exceeds MAX_WIRE_BYTES
_request_decoder: codec.Decoder[Request] = codec.Decoder(Request)  # type: ignore[arg-type]
logger = logging.getLogger("corral")


class Membership(credentials.KeyFile):
    credential: str
    token: Token
    grant: Grant
    caller: CallerEnvironment  # that of `hub join`, which the hub's agents inherit
    # It has been revoked or is leaving, and the hub's work is not yet confirmed to have ended.
    is_leaving: bool = field(default=False, name="parting")


class Uplink(IOActor):
    def __init__(self, context: ActorContext, home: Home) -> None:
        self._context, self._home = context, home
        self._config = ConfigFile(home.config)
        self._log_limiter = RateLimiter(LOG_LINES_PER_S, LOG_LINE_BURST)
        self._membership: Membership | None = None
        self._connector: Connector | None = None
        self._usage_reporter: UsageReporter | None = None
        self._scope = ""
        self._is_clear = False
        self._open_calls: dict[str, Forwarded] = {}
        self._join_requesters: set[ReplyAddress] = set()
        self._leave_requesters: set[ReplyAddress] = set()
        if membership := credentials.read_key_file(home.hub_membership, Membership):
            self._activate_membership(membership)

    def handle(
        self, message: Returned | ClientRequest | WorkRevoked | UsageChanged | UnreportedUsage
    ) -> None:
        match message:
            case Returned(scope, reply):
                if scope == self._scope and reply.id in self._open_calls:
                    del self._open_calls[reply.id]
                    self._send_reply(authorization.remove_reply_scope(scope, reply))
            case ClientRequest(reply_to, request):
                try:
                    if isinstance(request, Join):
                        self._handle_join(reply_to, request)
                    elif isinstance(request, ShowMembership):
                        self._handle_show_membership(reply_to)
                    else:
                        self._handle_leave(reply_to)
                except CorralError as error:
                    self._send_response({reply_to}, ErrorReply, error.problem)
            case WorkRevoked(scope, unconfirmed) if scope == self._scope:
                self._handle_work_revoked(unconfirmed)
            case UsageChanged() if self._usage_reporter:
                self._usage_reporter.handle_change()
            case UnreportedUsage() if self._usage_reporter:
                self._usage_reporter.handle_rows(message)
            case WorkRevoked() | UsageChanged() | UnreportedUsage():
                pass  # for an earlier membership
            case _:
                assert_never(message)

    def handle_peer_up(self) -> None:
        for forwarded in self._open_calls.values():
            self._context.send(GATEWAY, forwarded)
        if self._usage_reporter:
            self._usage_reporter.handle_change()

    def close(self) -> None:
        if self._connector:
            self._connector.close(linger_ms=200)  # the last results of a `daemon stop`

    # The hub's calls

    def _handle_frame(self, message: HubFrame) -> None:
        assert self._usage_reporter
        if isinstance(message, UsageAck):
            return self._usage_reporter.handle_usage_ack(message)
        if isinstance(message, HeartbeatAck):
            self._usage_reporter.handle_heartbeat_ack(message)
            return self._handle_heartbeat_ack(message)
        try:
            forwarded = self._authorize_dispatch(message)
        except CorralError as error:
            self._send_reply(ErrorReply(message.id, error.problem))
        else:
            self._open_calls[message.id] = forwarded
            self._context.send(GATEWAY, forwarded)

    def _authorize_dispatch(self, dispatch: Dispatch) -> Forwarded:
        membership, connector = self._membership, self._connector
        assert membership and connector
        request = _request_decoder.decode(bytes(dispatch.request))
        authorization.require_permission("hub", request)
        request = grant.apply_grant(
            membership.grant, authorization.add_request_scope(self._scope, request)
        )
        if isinstance(request, ReadEvents) and request.since:
            request = replace(request, since=connector.to_local_time(request.since))
        as_of = min(connector.to_local_time(dispatch.as_of), self._context.clock.now())
        ceiling = grant.get_permission_ceiling(membership.grant, request, dispatch.ceiling)
        allow_ceiling = dispatch.allow_ceiling if membership.grant.allow_exec else ()
        host_grant = membership.grant
        if isinstance(request, Launch) and self._config.read_or_last_good().is_sandbox_default:
            host_grant = replace(host_grant, sandbox=True)
        remote_origin = RemoteOrigin(
            self._scope + dispatch.scope, as_of, ceiling, allow_ceiling, host_grant.sandbox
        )
        if membership.is_leaving and isinstance(request, Launch):
            raise authorization.make_forbidden_error(
                "This host is leaving the hub, and accepts no new work."
            )
        grant.check_request(host_grant, self._home, request, bool(dispatch.environ))
        caller = membership.caller if isinstance(request, Launch | WorkspaceQuery) else None
        if caller and dispatch.environ:
            entries = dispatch.environ.split(b"\0")
            added = tuple(entry.partition(b"=")[0].decode(errors="replace") for entry in entries)
            environ = _merge_environ(caller.environ, dispatch.environ)
            caller = replace(caller, environ=environ, added=added)
        call = Call(dispatch.id, request, caller)
        return Forwarded(Peer(UPLINK, self._scope), call, remote_origin)

    def _send_reply(self, reply: Reply) -> None:
        if isinstance(reply, ErrorReply) and reply.error.code in authorization.LOGGED_ERROR_CODES:
            self._log_rejection(reply.error)
        frame = codec.encode(HostAnswer(reply))
        if len(frame) > wire.MAX_WIRE_BYTES - 1024:
            frame = codec.encode(HostAnswer(_truncate_reply(reply, len(frame))))
        if self._connector:
            self._connector.send_frame(frame)

    def _log_rejection(self, error: ErrorInfo) -> None:
        now = self._context.clock.now()
        if self._membership and self._log_limiter.try_acquire(error.code, now):
            endpoint = self._membership.token.endpoint
            logger.warning("hub: refused the hub at %s: %.300r", endpoint, error.message)

    # Membership

    def _activate_membership(self, membership: Membership) -> None:
        self._membership, self._is_clear = membership, False
        self._scope = make_scope(membership.token.public_key)
        self._connector = self._connector or Connector(
            self._context, membership.token, self._build_heartbeat, self._handle_frame
        )
        self._usage_reporter = UsageReporter(self._context, self._scope, self._connector.send_frame)
        if membership.is_leaving:
            self._revoke_work()

    def _build_heartbeat(self) -> Heartbeat:
        heartbeat = Heartbeat(self._context.clock.now(), PROTOCOL, features=wire.LINK_FEATURES)
        if self._membership and self._membership.is_leaving:
            return replace(heartbeat, leave_stage="clear" if self._is_clear else "leaving")
        return heartbeat

    def _handle_join(self, reply_to: ReplyAddress, request: Join) -> None:
        previous = self._membership
        if previous and (previous.credential != request.credential or previous.is_leaving):
            raise credentials.make_already_joined_error()
        credential_path = self._home.hub / request.credential
        credential = credentials.read_key_file(credential_path, credentials.Credential)
        if credential is None:
            message = "That invitation has been used. Ask for a new one."
            raise CorralError(ErrorCode.INVALID_REQUEST, message)
        caller = codec.Decoder(CallerEnvironment).decode(self._read_caller(reply_to))
        membership = Membership(request.credential, credential.token, request.grant, caller)
        credentials.write_key_file(self._home.hub_membership, membership)
        self._join_requesters.add(reply_to)
        self._activate_membership(membership)
        if previous and self._connector:
            self._connector.send_heartbeat()
        respond = functools.partial(self._complete_join, connected=False)
        self._context.call_at(self._context.clock.now() + JOIN_TIMEOUT_S, respond)

    def _read_caller(self, reply_to: ReplyAddress) -> bytes:
        try:
            return (self._home.callers / reply_to.name).read_bytes()
        except OSError as error:
            message = f"Cannot read the environment of `hub join`: {error}."
            raise CorralError(ErrorCode.STORAGE_FAILED, message) from None

    def _complete_join(self, connected: bool) -> None:
        if self._membership:
            member = Member(self._membership.token.name, connected, "host", "joined")
            self._send_response(self._join_requesters, MemberReply, member)

    def _handle_show_membership(self, reply_to: ReplyAddress) -> None:
        membership, connector = self._membership, self._connector
        if not (membership and connector):
            return self._send_response({reply_to}, MemberReply, None)
        status: Final = "leaving" if membership.is_leaving else "joined"
        member = Member(membership.token.name, connector.is_connected(), "host", status)
        self._send_response({reply_to}, MemberReply, member)

    def _handle_leave(self, reply_to: ReplyAddress) -> None:
        if self._membership is None:
            return self._send_response({reply_to}, MemberReply, None)
        self._start_leaving()
        self._leave_requesters.add(reply_to)

    def _handle_heartbeat_ack(self, ack: HeartbeatAck) -> None:
        assert self._membership and self._connector
        if ack.membership == "member":
            self._complete_join(connected=True)
        elif not self._membership.is_leaving:
            logger.warning("hub: revoked by the hub at %s", self._membership.token.endpoint)
            rejection = authorization.make_forbidden_error(
                "This host has been revoked. Ask for a new invitation."
            )
            self._send_response(self._join_requesters, ErrorReply, rejection.problem)
            self._start_leaving()
        elif self._is_clear and ack.membership == "dismissed":
            self._remove_membership(self._scope)
        elif self._is_clear:
            due_at = self._context.clock.now() + _LEAVING_HEARTBEAT_INTERVAL_S
            self._context.call_at(due_at, self._connector.send_heartbeat)

    def _start_leaving(self) -> None:
        assert self._membership and self._connector
        if not self._membership.is_leaving:
            self._membership.is_leaving = True
            try:
                credentials.write_key_file(self._home.hub_membership, self._membership)
            except CorralError as error:  # cancel the work regardless
                logger.error("hub: %s", error)
            self._connector.send_heartbeat()
            self._revoke_work()

    def _revoke_work(self) -> None:
        grace_periods = self._config.read_or_last_good().grace_periods
        request = RevokeWork(UPLINK, grace_periods, self._scope)
        self._context.send(get_revocation_address(self._scope), request)

    def _handle_work_revoked(self, unconfirmed: tuple[str, ...]) -> None:
        assert self._membership and self._connector
        now = self._context.clock.now()
        if unconfirmed:
            member = Member(self._membership.token.name, True, "host", "leaving", unconfirmed)
            self._send_response(self._leave_requesters, MemberReply, member)
            self._context.call_at(now + wire.HEARTBEAT_INTERVAL_S, self._revoke_work)
        else:
            self._is_clear = True
            self._connector.send_heartbeat()
            on_timeout = functools.partial(self._remove_membership, self._scope)
            self._context.call_at(now + LEAVE_TIMEOUT_S, on_timeout)

    def _remove_membership(self, scope: str) -> None:
        membership = self._membership
        if membership and self._connector and scope == self._scope:
            self._connector.close()
            for path in (self._home.hub / membership.credential, self._home.hub_membership):
                path.unlink(missing_ok=True)
            self._membership, self._connector, self._scope = None, None, ""
            self._usage_reporter = None
            self._open_calls.clear()
            logger.warning("hub: left the hub at %s", membership.token.endpoint)
            member = Member(membership.token.name, False, "host", "left")
            self._send_response(self._leave_requesters, MemberReply, member)

    def _send_response[T](
        self, requesters: set[ReplyAddress], reply_type: Callable[[str, T], Reply], result: T
    ) -> None:
        while requesters:
            response = requesters.pop().make_reply(reply_type, result)
            self._context.send(response.to, response.message)


def _merge_environ(environ: bytes, added: bytes) -> bytes:
    entries = (*environ.split(b"\0"), *added.split(b"\0"))
    return b"\0".join(
        {entry.partition(b"=")[0]: entry for entry in entries if b"=" in entry}.values()
    )


def _truncate_reply(reply: Reply, size: int) -> Reply:
    operation = reply.operation if isinstance(reply, OperationReply) else None
    if operation and operation.text:
        note = "The text was too long for the link, so this is its end. The host has all of it."
        text, notes = operation.text[-_TRUNCATED_TEXT_CHARS:], (*operation.notes, note)
        return OperationReply(reply.id, replace(operation, text=text, output=None, notes=notes))
    message = f"The reply of {size >> 20} MiB is too long for the link. Run this on the host."
    return ErrorReply(reply.id, ErrorInfo(ErrorCode.LIMIT_EXCEEDED, message))
