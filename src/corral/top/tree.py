"""Arranges agents as a tree, each below the agent or group of its parent operation."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from corral import render
from corral.protocol.api.results import Agent, Operation
from corral.protocol.storage.batches import remove_repeat_suffix

HEADER = ("AGENT", "STATUS", "PROVIDER", "TIME", "COST", "DOING")


class TreeRow(Struct):
    id: str  # an agent's id, or `:` and a group's key
    operation: Operation  # for an agent, its latest operation
    agent: Agent | None = None
    attempt: Operation | None = None  # of a batch's task: `operation`, or the one that it corrects
    tree_prefix: str = ""  # box-drawing characters before the name
    agent_count: int = 0  # this field and the next three include descendants
    active_count: int = 0
    cost_usd: float | None = None
    last_created_at: float = 0

    @property
    def name(self) -> str:
        if self.agent and self.agent.title:
            attempt_key = self.attempt.key if self.attempt else ""
            suffix = attempt_key.removeprefix(remove_repeat_suffix(attempt_key))
            return self.agent.title.removesuffix(suffix) + suffix
        key = self.operation.key
        # The default key of a batch is its file's path.
        return os.path.basename(key) or key if key.startswith("/") else key

    @property
    def status(self) -> str:
        """For a stopped agent, the result of its last turn, which is more informative."""
        if self.agent is None:
            return f"{self.agent_count - self.active_count}/{self.agent_count} ended"
        if self.agent.status == "archived" and self.operation.merged_commit:
            return "merged"
        has_result = self.operation.result or self.operation.outcome == "unknown"
        if self.agent.status == "stopped" and has_result:
            return "unknown" if self.operation.outcome == "unknown" else str(self.operation.result)
        return self.agent.status

    def format_cells(self) -> tuple[str, ...]:
        agent, operation = self.agent, self.operation
        name = self.tree_prefix + self.name
        if agent is None:
            return name, self.status, "", "", render.format_dollars(self.cost_usd), ""
        error = operation.error.message if operation.error else ""
        activity = agent.questions[0].title if agent.questions else agent.tool or error
        activity = render.format_retry(agent.retry_at) or activity
        elapsed, cost = render.format_duration(operation), render.format_dollars(_get_cost(agent))
        return name, self.status, agent.provider, elapsed, cost, render.truncate_text(activity)


def is_active(agent: Agent) -> bool:
    return agent.status not in ("stopped", "archived")


def build_tree_rows(agents: Iterable[Agent], operations: Mapping[str, Operation]) -> list[TreeRow]:
    """Order trees with active agents first, then newest first. Children keep creation order."""
    rows = _select_visible_rows([_build_row(agent, operations) for agent in agents])
    parents = _link_parents(rows, operations)
    children: dict[str | None, list[TreeRow]] = defaultdict(list)
    for row in rows.values():
        children[parents.get(row.id)].append(row)
    for row in reversed(_flatten_tree(children)):
        if parent := rows.get(parents.get(row.id, "")):
            parent.agent_count += row.agent_count
            parent.active_count += row.active_count
            parent.last_created_at = max(parent.last_created_at, row.last_created_at)
            if row.cost_usd is not None:
                parent.cost_usd = (parent.cost_usd or 0) + row.cost_usd
    children[None].sort(key=lambda row: (not row.active_count, -row.last_created_at))
    return _flatten_tree(children)


def _get_cost(agent: Agent) -> float | None:
    """Take the maximum, not the sum: under a budget, `usage` already includes `turn_usage`."""
    costs = (agent.usage.cost_usd, agent.turn_usage.cost_usd if agent.turn_usage else None)
    return max((cost for cost in costs if cost is not None), default=None)


def _build_row(agent: Agent, operations: Mapping[str, Operation]) -> TreeRow:
    operation = operations.get(agent.key or "") or Operation(key=agent.key or "")
    attempt = operations.get(operation.corrects or "", operation)
    return TreeRow(
        agent.id,
        operation,
        agent,
        attempt if _find_batch_key(attempt) else None,
        agent_count=1,
        active_count=is_active(agent),
        cost_usd=_get_cost(agent),
        last_created_at=agent.created_at,
    )


def _find_batch_key(attempt: Operation | None) -> str | None:
    """An attempt has the key `KEY/ID`. Its parent is `KEY` or a later round, such as `KEY#2`."""
    if not (attempt and attempt.parent):
        return None
    keys = attempt.parent, remove_repeat_suffix(attempt.parent)
    return next((key for key in keys if attempt.key.startswith(f"{key}/")), None)


def _select_visible_rows(rows: list[TreeRow]) -> dict[str, TreeRow]:
    """Omit archived agents, except tasks that archived themselves in a batch that is still shown.

    Without those, a batch with `merge_into` would show only its failed attempts.
    """
    archived_ids = {row.id for row in rows if row.agent and row.agent.status == "archived"}
    batch_keys = {_find_batch_key(row.attempt) for row in rows if row.id not in archived_ids}

    def is_visible(row: TreeRow) -> bool:
        if row.id not in archived_ids:
            return True
        is_self_archived = bool(row.operation.merged_commit) or row.operation.worktree_archived
        return is_self_archived and bool(row.attempt) and _find_batch_key(row.attempt) in batch_keys

    return {row.id: row for row in rows if is_visible(row)}


def _link_parents(rows: dict[str, TreeRow], operations: Mapping[str, Operation]) -> dict[str, str]:
    """Return each row's parent. Add a row for each parent that is not a listed agent."""
    parents: dict[str, str] = {}
    unlinked = list(rows.values())
    for row in unlinked:
        if (key := (row.attempt or row.operation).parent) is None:
            continue
        operation = operations.get(key) or Operation(key=key)
        parent = operation.agent_id if operation.agent_id in rows else f":{key}"
        assert parent
        if parent not in rows:
            rows[parent] = TreeRow(parent, operation)
            unlinked.append(rows[parent])
        ancestor: str | None = parent
        while ancestor and ancestor != row.id:
            ancestor = parents.get(ancestor)
        if ancestor is None:  # agents that prompt each other must not form a cycle
            parents[row.id] = parent
    return parents


def _flatten_tree(children: Mapping[str | None, list[TreeRow]]) -> list[TreeRow]:
    ordered = []
    stack = [(root, "") for root in reversed(children.get(None, []))]
    while stack:
        row, indent = stack.pop()
        ordered.append(row)
        for index, child in enumerate(reversed(children.get(row.id, []))):
            child.tree_prefix = indent + ("├ " if index else "└ ")
            stack.append((child, indent + ("│ " if index else "  ")))
    return ordered
