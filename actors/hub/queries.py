"""Queries to hosts. They change nothing on the hub, so they bypass the fence and HostMachine."""

import functools
import itertools
from collections.abc import Callable

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from corral.actors.hub.host import make_host_not_found_error
from corral.actors.hub.host_links import HostLinks
from corral.actors.hub.registry import Registry
from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.replies import (
    AgentListReply,
    AgentReply,
    ErrorReply,
    OperationReply,
    Page,
    PageReply,
    Reply,
    RevisionReply,
    WorkspaceListReply,
    check_reply,
)
from corral.protocol.api.request_table import REQUEST_SPECS
from corral.protocol.api.requests import (
    ANY_HOST,
    AwaitChange,
    CompareWorkspaces,
    ListWorkspaces,
    ReadEvents,
)
from corral.protocol.hub.wire import HEARTBEAT_INTERVAL_S, LINK_TIMEOUT_S, Dispatch
from corral.protocol.messages.calls import ClientRequest, ClientResponse
from corral.protocol.storage.digests import compute_digest


class _HostQuery(Struct):
    host: str
    dispatch: Dispatch
    expires_at: float  # applies only while the host is disconnected
    fallback_reply: Reply
    callbacks: dict[str, Callable[[Reply], None]] = field(default_factory=dict)  # by reply address


class HostQueries:
    def __init__(self, context: ActorContext, registry: Registry, links: HostLinks) -> None:
        self._context, self._registry, self._links = context, registry, links
        links.on_open = self._resend_queries
        self._open_queries: dict[str, dict[str, _HostQuery]] = {}  # by host, then by call id

    def handle_request(self, client_request: ClientRequest) -> None:
        host, respond = client_request.host, functools.partial(self._send_response, client_request)
        assert host
        if host == ANY_HOST and isinstance(client_request.request, AwaitChange):
            # The hub cannot tell when a host changes, so it reports a change at each interval.
            due_at = self._context.clock.now() + HEARTBEAT_INTERVAL_S
            return self._context.call_at(due_at, lambda: respond(RevisionReply("", ANY_HOST)))
        if host == ANY_HOST:
            return self._query_all_hosts(client_request)
        if not self._is_member(host):
            error = make_host_not_found_error(host)
            raise CorralError(error.code, error.message)
        self._query_host(host, client_request, respond)

    def _resend_queries(self, host: str) -> None:
        for query in self._open_queries.get(host, {}).values():
            self._send_query(query)

    def expire_queries(self) -> None:
        now = self._context.clock.now()
        for host, queries in self._open_queries.items():
            if queries and not self._links.is_connected(host):
                for query in [query for query in queries.values() if query.expires_at <= now]:
                    self._complete_query(query, query.fallback_reply)

    def _is_member(self, host: str) -> bool:
        return host in self._registry.hosts and self._registry.hosts[host].revoked_at is None

    def _query_all_hosts(self, client_request: ClientRequest) -> None:
        """Merge the listings of all connected hosts."""
        members = filter(self._is_member, self._registry.hosts)
        hosts = list(filter(self._links.is_connected, members))
        replies: list[Reply] = []

        def collect_reply(reply: Reply) -> None:
            replies.append(reply)
            if len(replies) > len(hosts):
                self._send_response(client_request, _merge_listings(client_request, replies))

        for host in hosts:
            self._query_host(host, client_request, collect_reply)
        collect_reply(Reply(""))

    def _query_host(
        self, host: str, client_request: ClientRequest, on_reply: Callable[[Reply], None]
    ) -> None:
        scope, now = client_request.scope, self._context.clock.now()
        # The id is deterministic, so that the host recognizes a repeated Permit or Drive.
        call_id = compute_digest([scope, client_request.reply_to.call])
        query = self._open_queries.setdefault(host, {}).get(call_id)
        if query is None:
            dispatch = Dispatch(call_id, Raw(codec.encode(client_request.request)), now, scope)
            fallback_reply = _make_unreachable_reply(host, client_request)
            query = _HostQuery(host, dispatch, now + LINK_TIMEOUT_S, fallback_reply)
            self._send_query(query)
            self._open_queries[host][call_id] = query
        query.callbacks[client_request.reply_to.name] = on_reply

    def _send_query(self, query: _HostQuery) -> None:
        on_reply = functools.partial(self._complete_query, query)
        self._links.send_call(query.host, query.dispatch, on_reply)

    def _complete_query(self, query: _HostQuery, reply: Reply) -> None:
        if self._open_queries[query.host].get(query.dispatch.id) is query:
            del self._open_queries[query.host][query.dispatch.id]
            for on_reply in query.callbacks.values():
                on_reply(_add_host_name(query.host, reply))

    def _send_response(self, client_request: ClientRequest, reply: Reply) -> None:
        """Pass on only an error, or the type of reply that the request has."""
        reply_to = client_request.reply_to
        try:
            reply = check_reply(reply, REQUEST_SPECS[type(client_request.request)].reply_type)
        except CorralError as error:
            reply = ErrorReply("", error.problem)
        response = ClientResponse(reply_to.name, replace(reply, id=reply_to.call))
        self._context.send(reply_to.to, response)


def _merge_listings(client_request: ClientRequest, replies: list[Reply]) -> Reply:
    if isinstance(client_request.request, ListWorkspaces | CompareWorkspaces):
        parts = [reply.workspaces for reply in replies if isinstance(reply, WorkspaceListReply)]
        return WorkspaceListReply("", tuple(itertools.chain(*parts)))
    for reply in replies:  # a host that cannot filter must not seem to have no such agent
        if isinstance(reply, ErrorReply) and reply.error.code == ErrorCode.VERSION_MISMATCH:
            return reply
    agents = itertools.chain(
        *(reply.agents for reply in replies if isinstance(reply, AgentListReply))
    )
    return AgentListReply("", tuple(sorted(agents, key=lambda agent: agent.created_at)))


def _make_unreachable_reply(host: str, client_request: ClientRequest) -> Reply:
    request = client_request.request
    if isinstance(request, ReadEvents) and request.follow:  # the follower continues to poll
        return PageReply("", Page(request.agent, Raw(b"[]"), True))
    message = f"The host {host!r} is unreachable. Retry when `corral hub ls` shows it connected."
    return ErrorReply("", ErrorInfo(ErrorCode.HOST_UNREACHABLE, message))


def _add_host_name(host: str, reply: Reply) -> Reply:
    match reply:
        case AgentReply(call_id, agent):
            return AgentReply(call_id, replace(agent, host=host))
        case AgentListReply(call_id, agents):
            return AgentListReply(call_id, tuple(replace(agent, host=host) for agent in agents))
        case OperationReply(call_id, operation):
            return OperationReply(call_id, replace(operation, host=host))
    return reply
