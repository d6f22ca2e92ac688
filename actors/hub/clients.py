"""Forwards the calls of the hub's remote clients to the gateway, each within its own scope."""

from collections import defaultdict

from msgspec import Struct, field

from corral.actors.hub import authorization, batches
from corral.actors.hub.host import ITEM_OVERHEAD_BYTES
from corral.actors.hub.registry import MemberEntry, Registry
from corral.actors.hub.server_socket import LARGE_FRAME_BYTES, HubSocket, PeerIdentity
from corral.actors.runtime.interfaces import ActorContext
from corral.protocol.api import codec
from corral.protocol.api import requests as r
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.replies import ErrorReply, OperationReply
from corral.protocol.api.requests import ANY_HOST, Call, CallerEnvironment, Cancel, Hello, Ping
from corral.protocol.api.results import Operation
from corral.protocol.hub.scopes import get_scope
from corral.protocol.hub.wire import LINK_TIMEOUT_S, check_size
from corral.protocol.messages.base import GATEWAY, HUB
from corral.protocol.messages.hub import Forwarded, Peer, Returned
from corral.protocol.storage.origins import RemoteOrigin

MAX_OPEN_CALLS = 10_000
MAX_OPEN_BYTES = 128 << 20  # of one client's open calls, which the gateway keeps in memory
MAX_CALL_ITEMS = 500_000
# Rate limit costs; the default is 1. Each open call pings once a second, and listings are slow.
_COSTS: dict[type, float] = {
    r.Ping: 0.1,
    **dict.fromkeys((r.ListOperations, r.ListAgents, r.ListSpending, r.ListWorkspaces), 20),
    r.SubmitBatch: 20,
    **dict.fromkeys((r.InspectWorkspace, r.DiffWorkspace, r.CompareWorkspaces), 20),
}
_call_decoder = codec.Decoder(Call)


def decode_call(hub_socket: HubSocket, peer: PeerIdentity, frame: bytes) -> Call:
    try:
        check_size(frame)
        call = _call_decoder.decode(frame)
        if (item_count := _count_items(call)) > MAX_CALL_ITEMS:
            message = f"A call has {item_count} list items. Send at most {MAX_CALL_ITEMS}."
            raise CorralError(ErrorCode.LIMIT_EXCEEDED, message)
    except CorralError:
        hub_socket.check_rate_limit(peer)
        raise
    hub_socket.check_rate_limit(peer, _COSTS.get(type(call.request), 1))
    return call


def _count_items(call: Call) -> int:
    environments = filter(None, (call.caller, *call.task_environments))
    count = len(call.task_environments)
    count += sum(len(item.added) + len(item.rlimits) for item in environments)
    for task in call.request.tasks if isinstance(call.request, r.SubmitBatch) else ():
        count += 1 + len(task.run.argv) + len(task.after) + len(task.input_from)
    return count + len(getattr(call.request, "argv", ()))


class OpenCalls(Struct):
    """One client's open calls: the key, if any, and the size of each, by route and call id."""

    calls: dict[tuple[bytes, str], tuple[str | None, int]] = field(default_factory=dict)
    size: int = 0

    def add_call(self, route: bytes, call: Call, size: int) -> None:
        if len(self.calls) >= MAX_OPEN_CALLS and not isinstance(call.request, Cancel):
            message = f"{MAX_OPEN_CALLS} of this client's calls are already open. Detach some."
            raise CorralError(ErrorCode.LIMIT_EXCEEDED, message)
        if size >= LARGE_FRAME_BYTES and self.size + size > MAX_OPEN_BYTES:
            message = f"This client's open calls use {MAX_OPEN_BYTES >> 20} MiB. Retry later."
            raise CorralError(ErrorCode.HUB_BUSY, message)
        if (route, call.id) not in self.calls:  # the gateway ignores duplicates too
            self.calls[route, call.id] = getattr(call.request, "key", None), size
            self.size += size

    def pop_call(self, route: bytes, call_id: str) -> str | None:
        key, size = self.calls.pop((route, call_id), (None, 0))
        self.size -= size
        return key


class RemoteClients:
    def __init__(self, context: ActorContext, registry: Registry, hub_socket: HubSocket) -> None:
        self._context, self._registry, self._hub_socket = context, registry, hub_socket
        self._last_received_at: dict[str, float] = {}  # by scope
        self._open_calls: defaultdict[str, OpenCalls] = defaultdict(OpenCalls)  # by scope

    def is_connected(self, entry: MemberEntry) -> bool:
        return (
            self._last_received_at.get(entry.scope, 0) > self._context.clock.now() - LINK_TIMEOUT_S
        )

    def handle_call(self, peer: PeerIdentity, call: Call, size: int) -> None:
        entry, request, now = peer.entry, call.request, self._context.clock.now()
        self._last_received_at[entry.scope] = now
        if entry.revoked_at is not None and not isinstance(request, Ping):
            self._registry.mark_notified(entry)
            raise authorization.make_forbidden_error(
                "This client has been revoked. Ask for a new invitation."
            )
        authorization.require_permission(entry.role, request)
        if entry.role == "client":
            authorization.reject_scoped_keys(request)
        elif isinstance(request, r.ReadBatch):
            batches.require_readable(request)
        if isinstance(request, r.SubmitBatch):
            request = batches.confine_batch(entry.scope, request, call.host)
        if size >= LARGE_FRAME_BYTES or not isinstance(request, Ping | Hello):
            open_calls = self._open_calls[entry.scope]
            if size >= LARGE_FRAME_BYTES and (peer.route, call.id) in open_calls.calls:
                return  # a duplicate would use memory in the gateway's queue without being counted
            open_calls.add_call(peer.route, call, size + _count_items(call) * ITEM_OVERHEAD_BYTES)
        scope = _get_key_scope(entry)
        caller = call.caller if call.caller and call.caller.added else CallerEnvironment(b"")
        call = Call(
            call.id,
            authorization.add_request_scope(scope, request),
            caller,
            host=call.host or ANY_HOST,
            task_environments=call.task_environments,
        )
        remote_peer = Peer(HUB, entry.scope + peer.route.hex())
        self._context.send(GATEWAY, Forwarded(remote_peer, call, RemoteOrigin(scope, now)))

    def handle_reply(self, returned: Returned) -> None:
        scope, colon, route_hex = returned.peer.rpartition(":")
        entry, route = self._registry.entries[scope + colon], bytes.fromhex(route_hex)
        key = self._open_calls[entry.scope].pop_call(route, returned.reply.id)
        reply = authorization.remove_reply_scope(_get_key_scope(entry), returned.reply, key)
        operation = reply.operation if isinstance(reply, OperationReply) else None
        if operation and _is_on_hub(operation, _get_key_scope(entry)):
            rejection = authorization.make_forbidden_error(
                "That key's work is on the hub's own machine."
            )
            reply = ErrorReply(reply.id, rejection.problem)
        if isinstance(reply, ErrorReply) and reply.error.code in authorization.LOGGED_ERROR_CODES:
            self._hub_socket.log_rejection(entry, reply.error)
        try:
            frame = codec.encode(reply)
        except CorralError as error:
            frame = codec.encode(ErrorReply(reply.id, error.problem))
        self._hub_socket.send_reply(PeerIdentity(entry, route, True), reply.id, frame)

    def forget_open_calls(self) -> None:
        """Call when the gateway may have restarted, and so lost them."""
        self._open_calls.clear()


def _is_on_hub(operation: Operation, removed_scope: str) -> bool:
    """A client's batch is stored on the hub, but all its tasks run on hosts."""
    if operation.phases == ("batch",):
        return not (removed_scope or get_scope(operation.key))
    return bool(operation.phases) and not operation.host


def _get_key_scope(entry: MemberEntry) -> str:
    """A reader creates no keys and has no scope, so it sees all work on hosts."""
    return entry.scope if entry.role == "client" else ""
