"""The dashboard's data. Only the operations of agents that changed are fetched again."""

import asyncio
from collections.abc import AsyncIterator
from itertools import islice
from time import monotonic

from msgspec.structs import replace

from corral.client.asynchronous import AsyncClient
from corral.protocol.api.results import Agent, Operation
from corral.top.tree import TreeRow, build_tree_rows, is_active

_MAX_STOPPED_AGENTS = 10_000  # the tasks of the largest batch
_MAX_CONCURRENT_LOOKUPS = 32
_MIN_INTERVAL_S = 0.1
_IDLE_RATIO = 4  # limits polling to a fifth of the daemon's time


class DashboardModel:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._agents: dict[str, Agent] = {}
        self._operations: dict[str, Operation] = {}

    async def watch_rows(self) -> AsyncIterator[list[TreeRow]]:
        """Yield the rows now, and whenever the daemon reports a change."""
        revision = ""
        while True:
            revision = await self._client.await_change(revision)
            started_at = monotonic()
            yield await self.fetch_rows()
            await asyncio.sleep(max(_MIN_INTERVAL_S, _IDLE_RATIO * (monotonic() - started_at)))

    async def fetch_rows(self) -> list[TreeRow]:
        agents = await self._client.ls(all=True, limit=_MAX_STOPPED_AGENTS)
        missing_keys = {agent.key for agent in agents if agent.key and self._is_stale(agent)}
        if len(missing_keys) > _MAX_CONCURRENT_LOOKUPS:
            operations = await self._client.ops(limit=2 * len(missing_keys))
            missing_keys = self._cache_operations(operations, missing_keys)
        while missing_keys:
            keys = set(islice(missing_keys, _MAX_CONCURRENT_LOOKUPS))
            operations = await asyncio.gather(*map(self._client.inspect, keys))
            missing_keys = self._cache_operations(operations, missing_keys - keys)
        self._agents = {agent.id: self._apply_default_title(agent) for agent in agents}
        return build_tree_rows(self._agents.values(), self._operations)

    def _apply_default_title(self, agent: Agent) -> Agent:
        """Give an untitled agent the first key that it was seen with as its title."""
        previous = self._agents.get(agent.id, agent)
        return replace(agent, title=previous.title or agent.key or agent.id)

    def _is_stale(self, agent: Agent) -> bool:
        previous, operation = self._agents.get(agent.id), self._operations.get(agent.key or "")
        if previous is None or operation is None or previous.key != agent.key:
            return True
        is_inactive = agent.status == "idle" or not is_active(agent)
        return is_inactive and (operation.outcome != "settled" or previous.status != agent.status)

    def _cache_operations(self, operations: list[Operation], missing_keys: set[str]) -> set[str]:
        """Return the keys that remain to be fetched, with new parents and corrected attempts."""
        fetched = {op.key: replace(op, text=None, output=None) for op in operations}
        self._operations |= fetched
        related_keys = {key for op in operations for key in (op.parent, op.corrects) if key}
        return (missing_keys - fetched.keys()) | (related_keys - self._operations.keys())
