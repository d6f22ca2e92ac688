"""The hub's I/O actor: manages the members, and routes their frames."""

import logging
import re
import socket
from collections.abc import Callable
from typing import assert_never

from msgspec.structs import replace

from corral.actors.hub import authorization
from corral.actors.hub.clients import RemoteClients, decode_call
from corral.actors.hub.host_links import HostLinks
from corral.actors.hub.messages import RevokeWork, Transmit, WorkRevoked, get_revocation_address
from corral.actors.hub.queries import HostQueries
from corral.actors.hub.registry import MemberEntry, Registry
from corral.actors.hub.server_socket import HubSocket, PeerIdentity
from corral.actors.runtime.interfaces import ActorContext, IOActor
from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.replies import (
    EndpointReply,
    ErrorReply,
    MemberListReply,
    MemberReply,
    PingReply,
    Reply,
    TokenReply,
    Welcome,
    WelcomeReply,
)
from corral.protocol.api.requests import Call, Enroll, Invite, Listen, ListMembers, Ping, Revoke
from corral.protocol.api.results import Member
from corral.protocol.api.version import FEATURES, PROTOCOL, RELEASE
from corral.protocol.config.file import ConfigFile
from corral.protocol.hub import wire
from corral.protocol.messages.base import HUB, JOURNAL
from corral.protocol.messages.calls import ClientRequest, ReplyAddress
from corral.protocol.messages.hub import FindKeys, KeysFound, Returned
from corral.protocol.messages.usage import HostUsageStored
from corral.protocol.storage.home import Home

POLL_INTERVAL_S = 0.25
LISTEN_RETRY_S = 5.0
logger = logging.getLogger("corral")


class Listener(IOActor):
    def __init__(self, context: ActorContext, home: Home) -> None:
        self._context = context
        self._config = ConfigFile(home.config)
        self._registry = registry = Registry(home)
        self._hub_socket = hub_socket = HubSocket(context, registry, self._handle_frame)
        self._links = HostLinks(context, registry, hub_socket, home.callers)
        self._queries = HostQueries(context, registry, self._links)
        self._clients = RemoteClients(context, registry, hub_socket)
        self._revoke_requesters: dict[str, set[ReplyAddress]] = {}  # by scope
        self._has_all_relays = False
        self._listen_at = 0.0
        self._is_polling = False
        self.handle_peer_up()
        for entry in registry.entries.values():
            is_revoked = entry.revoked_at is not None
            if entry.role == "client" and is_revoked and not entry.is_work_revoked:
                self._revoke_work(entry)

    def handle(
        self,
        message: Transmit | Returned | ClientRequest | KeysFound | WorkRevoked | HostUsageStored,
    ) -> None:
        match message:
            case Transmit():
                self._links.handle_transmit(message)
            case HostUsageStored():
                self._links.acknowledge_usage(message)
            case Returned():
                self._clients.handle_reply(message)
            case ClientRequest():
                try:
                    self._handle_request(message)
                except CorralError as error:
                    self._send_response(message.reply_to, ErrorReply, error.problem)
            case KeysFound():
                self._has_all_relays = True
                self._start_polling()
            case WorkRevoked():
                self._handle_work_revoked(message)
            case _:
                assert_never(message)

    def handle_peer_up(self) -> None:
        self._clients.forget_open_calls()
        self._links.forget_usage_in_flight()
        if not self._has_all_relays:
            # KeysFound arrives after every fence's Relay. The hub listens only then, so that no
            # host gets new work before a pending cancel.
            self._context.send(JOURNAL, FindKeys(HUB))

    def close(self) -> None:
        self._hub_socket.close()

    def _start_polling(self) -> None:
        is_hub = self._registry.endpoint or self._registry.entries
        if is_hub and self._has_all_relays and not self._is_polling:
            self._is_polling = True
            self._poll()

    def _poll(self) -> None:
        now = self._context.clock.now()
        if self._registry.endpoint and not self._hub_socket.endpoint and now >= self._listen_at:
            self._listen_at = now + LISTEN_RETRY_S
            try:
                self._hub_socket.listen(self._registry.endpoint)
            except CorralError as error:
                logger.error("hub: %s", error)
        self._links.close_timed_out_links()
        self._queries.expire_queries()
        self._context.call_at(now + POLL_INTERVAL_S, self._poll)

    # Frames from members

    def _handle_frame(self, peer: PeerIdentity, frame: bytes) -> None:
        if peer.is_enrolled and peer.entry.role == "host":
            return self._links.handle_frame(peer, frame)
        call = decode_call(self._hub_socket, peer, frame)
        if peer.is_enrolled:
            return self._clients.handle_call(peer, call, len(frame))
        reply = self._handle_invitee_call(peer.entry, call)
        self._hub_socket.send_frame(peer.route, codec.encode(reply))

    def _handle_invitee_call(self, entry: MemberEntry, call: Call) -> Reply:
        authorization.require_permission("invitation", call.request)
        if isinstance(call.request, Ping):
            return PingReply(call.id, working=False)
        if not isinstance(call.request, Enroll):
            return WelcomeReply(call.id, Welcome(PROTOCOL, RELEASE, FEATURES))
        if entry.public_key is None:  # otherwise the enrolled member must still be notified
            self._registry.mark_notified(entry)
        now = self._context.clock.now()
        member = self._registry.enroll_member(entry, call.request.public_key, now)
        if member is not entry:
            logger.warning("hub: the %s %r has joined", member.role, member.name)
            if member.role == "host":
                self._links.close_link(member.name)  # of any earlier host with this name
        return MemberReply(call.id, self._describe_member(member))

    # Requests from the hub's owner, through the gateway

    def _handle_request(self, client_request: ClientRequest) -> None:
        reply_to, request = client_request.reply_to, client_request.request
        match request:
            case Listen(None):
                self._send_response(reply_to, EndpointReply, self._stop_listening())
            case Listen(str(endpoint)):
                bound_endpoint = self._start_listening(wire.parse_tcp_endpoint(endpoint))
                self._send_response(reply_to, EndpointReply, bound_endpoint)
            case Invite():
                token = self._create_token(request, reply_to.call)
                self._send_response(reply_to, TokenReply, token.to_text())
            case ListMembers():
                entries = [
                    entry for entry in self._registry.entries.values() if entry.revoked_at is None
                ]
                members = tuple(map(self._describe_member, entries))
                response = reply_to.make_reply(MemberListReply, members, self._hub_socket.endpoint)
                self._context.send(response.to, response.message)
            case Revoke(name):
                self._revoke_member(name, reply_to)
            case Enroll():
                raise authorization.make_forbidden_error(
                    "Send `enrol` over TCP, under the invitation's key."
                )
            case _:
                self._queries.handle_request(client_request)

    def _start_listening(self, endpoint: str) -> str:
        if current_endpoint := self._hub_socket.endpoint:
            address = _strip_port(current_endpoint)
            if endpoint in (current_endpoint, f"{address}:*", f"{address}:0"):
                return current_endpoint
        self._listen_at = 0  # if binding fails, `_poll` restores the previous endpoint
        bound_endpoint = self._hub_socket.listen(endpoint)
        self._registry.set_endpoint(bound_endpoint)
        self._start_polling()
        return bound_endpoint

    def _stop_listening(self) -> str | None:
        if endpoint := self._registry.endpoint:
            self._registry.set_endpoint(None)
            self._hub_socket.stop_listening()
        return endpoint

    def _create_token(self, request: Invite, call_id: str) -> wire.Token:
        registry = self._registry
        if not re.fullmatch(r"\w[\w.-]{0,63}", request.name, re.ASCII):
            message = (
                f"The name {request.name!r:.80} is invalid. "
                "Use 1 to 64 letters, digits, `_`, dots or dashes."
            )
            raise CorralError(ErrorCode.INVALID_REQUEST, message)
        if registry.endpoint is None:
            message = "This home is not a hub. Run `corral hub listen tcp://0.0.0.0:7447` first."
            raise CorralError(ErrorCode.INVALID_REQUEST, message)
        endpoint = wire.parse_tcp_endpoint(
            request.endpoint or _get_public_endpoint(registry.endpoint)
        )
        if "*" in endpoint:
            raise CorralError(ErrorCode.INVALID_REQUEST, "--endpoint needs an address and a port.")
        secret_key = registry.create_invitation(request, call_id, self._context.clock.now())
        hub_key, public_key = map(wire.derive_public_key, (registry.secret_key, secret_key))
        return wire.Token(endpoint, hub_key, secret_key, public_key, request.name, request.role)

    def _revoke_member(self, name: str, reply_to: ReplyAddress) -> None:
        entry = self._registry.by_name.get(name)
        if entry is None:
            message = f"There is no member {name!r}. See `corral hub ls`."
            raise CorralError(ErrorCode.HOST_NOT_FOUND, message)
        if entry.revoked_at is None:
            entry = self._registry.update_entry(
                replace(entry, revoked_at=self._context.clock.now())
            )
            logger.warning("hub: revoked the %s %r", entry.role, name)
            if entry.role == "host" and entry.public_key:
                self._links.publish_state(name)
        self._revoke_requesters.setdefault(entry.scope, set()).add(reply_to)
        self._revoke_work(entry)

    def _revoke_work(self, entry: MemberEntry) -> None:
        grace_periods = self._config.read_or_last_good().grace_periods
        is_host = entry.role == "host"
        request = RevokeWork(
            HUB, grace_periods, None if is_host else entry.scope, entry.name if is_host else None
        )
        self._context.send(get_revocation_address(entry.scope), request)

    def _handle_work_revoked(self, event: WorkRevoked) -> None:
        entry = self._registry.entries[event.name]
        try:
            self._registry.update_entry(replace(entry, is_work_revoked=True))
        except CorralError as error:
            logger.error("hub: %s", error)  # the next start repeats the revocation
        member = replace(self._describe_member(entry), unconfirmed=event.unconfirmed)
        for reply_to in self._revoke_requesters.pop(event.name, ()):
            self._send_response(reply_to, MemberReply, member)

    def _describe_member(self, entry: MemberEntry) -> Member:
        if entry.revoked_at is not None:
            return Member(entry.name, False, entry.role, "revoked")
        if entry.public_key is None:
            has_expired = entry.expires_at < self._context.clock.now()
            return Member(entry.name, False, entry.role, "expired" if has_expired else "invited")
        if entry.role == "host":
            return Member(entry.name, self._links.is_connected(entry.name), entry.role, "joined")
        return Member(entry.name, self._clients.is_connected(entry), entry.role, "joined")

    def _send_response[T](
        self, reply_to: ReplyAddress, reply_type: Callable[[str, T], Reply], result: T
    ) -> None:
        response = reply_to.make_reply(reply_type, result)
        self._context.send(response.to, response.message)


def _strip_port(endpoint: str) -> str:
    return endpoint.rpartition(":")[0]


def _get_public_endpoint(endpoint: str) -> str:
    """Replace a wildcard address, which no peer can connect to, with this machine's hostname."""
    if _strip_port(endpoint) in ("tcp://0.0.0.0", "tcp://[::]"):
        return f"tcp://{socket.gethostname()}:{endpoint.rpartition(':')[2]}"
    return endpoint
