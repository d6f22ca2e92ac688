"""One caller's descendants: their keys, the access check, and the limits on their number.

All state is in the journal, so a restarted server continues where the previous one stopped.
"""

from collections.abc import AsyncIterator, Collection, Iterable

from msgspec import Struct

from corral.mcp.client import DelegationClient
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.results import Operation
from corral.protocol.hub.scopes import get_scope
from corral.protocol.storage.digests import compute_digest

KEY_PREFIX = "mcp/"
MAX_CACHED_AGENT_IDS = 1000


class CallerContext(Struct, frozen=True):
    """The caller's current operation and provider."""

    key: str  # the operation that new children belong to
    provider: str | None = None


class PendingChildren(Struct, frozen=True):
    caller_key: str | None  # None if the daemon does not report it
    by_key: dict[str, Operation]


class Descendants:
    def __init__(self, client: DelegationClient, agent_id: str | None, group_key: str) -> None:
        """The children's parent is the latest operation of `agent_id`, or else `group_key`."""
        self._client = client
        self._agent_id = agent_id
        self._group_key = group_key
        self._prefix = f"{KEY_PREFIX}{agent_id or compute_digest(group_key)[:16]}/"
        self._agent_id_by_key: dict[str, str] = {}  # a cache, oldest first

    async def get_caller_context(self) -> CallerContext:
        if self._agent_id is None:
            return CallerContext(self._group_key)
        agent = await self._client.show(self._agent_id)
        assert agent.key
        return CallerContext(agent.key, agent.provider)

    def derive_key(self, caller_key: str, name: str, *content: object) -> str:
        """A retry has a new request id, so only `name` or `content` can identify it."""
        return self._get_scoped_prefix(caller_key) + (
            name or compute_digest((caller_key, *content))[:12]
        )

    async def list_latest(self) -> list[Operation]:
        prefix = self._get_scoped_prefix((await self.get_caller_context()).key)
        latest = await self._client.ops(prefix=prefix)
        operations = (*await self.list_pending(), *latest)
        return list({operation.key: operation for operation in operations}.values())

    async def list_pending(self) -> list[Operation]:
        return list((await self.read_pending_children()).by_key.values())

    async def read_pending_children(self) -> PendingChildren:
        reply = await self._client.list_unsettled()
        by_key = {
            operation.key: operation
            for operation in reply.operations
            if self._is_child_key(operation.key) and operation.outcome == "pending"
        }
        return PendingChildren(reply.caller_key if self._agent_id else self._group_key, by_key)

    async def get_operation(self, key: str) -> Operation:
        """Return a descendant. Another caller's key raises the same error as an unused key."""
        operation = await self._client.inspect(key)
        if operation.phases and self._is_child_key(key):
            return operation
        caller_key = (await self.get_caller_context()).key
        async for ancestor in self._iter_lineage(operation.parent):
            if ancestor == caller_key or self._is_child_key(ancestor):
                return operation
        message = f"{key!r} is not the key of an operation that you started. `status` lists yours."
        raise CorralError(ErrorCode.KEY_NOT_FOUND, message)

    async def get_agent_id(self, key: str, pending_child: Operation | None = None) -> str:
        """`pending_child` is the operation of `key`, if that has been read already."""
        agent_id = (
            self._agent_id_by_key.get(key)
            or (pending_child or await self.get_operation(key)).agent_id
        )
        if agent_id is None:
            raise CorralError(
                ErrorCode.AGENT_NOT_FOUND, f"The operation {key!r} has not started an agent."
            )
        return agent_id

    def cache_agent_ids(self, operations: Iterable[Operation]) -> None:
        """Cache only those of succeeded children: a retry or a fallback can replace any other."""
        cache = self._agent_id_by_key
        for operation in operations:
            has_succeeded = (operation.outcome, operation.result) == ("settled", "succeeded")
            if has_succeeded and operation.agent_id and self._is_child_key(operation.key):
                cache[operation.key] = operation.agent_id
        while len(cache) > MAX_CACHED_AGENT_IDS:
            del cache[next(iter(cache))]

    async def get_depth(self, caller: CallerContext) -> int:
        """Return the number of delegations between the root operation and the caller."""
        keys = [_remove_scope(key) async for key in self._iter_lineage(caller.key)]
        return sum(key.startswith(KEY_PREFIX) for key in keys)

    async def check_child_limit(
        self, keys: Collection[str], pending_keys: set[str], max_children: int
    ) -> None:
        """Raise if starting `keys` would exceed `max_children`. Repeated keys do not count."""
        if len(pending_keys | {*keys}) <= max_children:
            return
        new_keys = {key for key in keys if not (await self._client.inspect(key)).delivered}
        if new_keys - pending_keys and len(pending_keys | new_keys) > max_children:
            raise CorralError(
                ErrorCode.LIMIT_EXCEEDED,
                f"You may have {max_children} pending children (limits.max_children), and have "
                f"{len(pending_keys)}. Nothing was started. Request fewer, or `wait` for some.",
            )

    def _get_scoped_prefix(self, caller_key: str) -> str:
        """A hub sees only the keys in its scope, which must include its agents' children."""
        return get_scope(caller_key) + self._prefix

    def _is_child_key(self, key: str) -> bool:
        return _remove_scope(key).startswith(self._prefix)

    async def _iter_lineage(self, key: str | None) -> AsyncIterator[str]:
        while key:
            yield key
            key = (await self._client.inspect(key)).parent


def _remove_scope(key: str) -> str:
    return key.removeprefix(get_scope(key))
