"""Tokens and cost: a row for each turn that reported any, and the budgets they count against."""

import sqlite3

from msgspec.structs import astuple

from corral.actors.journal import ownership, reads
from corral.protocol.api.results import Spending
from corral.protocol.hub.scopes import get_scope
from corral.protocol.messages.journal import RecordUsage
from corral.protocol.messages.usage import UsageRow
from corral.protocol.storage.records import OperationRecord

_IN_TREE = f"key IN ({reads.USAGE_KEYS})"
# `payers` is the inverse of USAGE_KEYS. The row of `key` and `part` is about to be replaced.
_UPDATE_TREE_COSTS = """
    WITH RECURSIVE payers(key) AS (
        SELECT :key
        UNION SELECT parent FROM operations JOIN payers USING (key) WHERE parent IS NOT NULL
        UNION SELECT attempt_key FROM corrections JOIN payers USING (key)
    )
    UPDATE tree_costs SET cost_usd = cost_usd + (
        SELECT :cost_usd - total(cost_usd) FROM spending WHERE key = :key AND part = :part
    ) WHERE key IN payers
"""
_CACHE_TREE_COST = f"""
    INSERT INTO tree_costs SELECT key, {reads.TREE_COST_SQL} FROM operations
    WHERE key = :key AND budget IS NOT NULL AND key NOT IN (SELECT key FROM tree_costs)
"""


def store_usage(db: sqlite3.Connection, record: OperationRecord, change: RecordUsage) -> None:
    agent, part = change.agent, f"turn-{change.turn_index}" if change.turn_index else ""
    if change.bill_index:
        part = f"{change.number}.{change.bill_index}"
        # The agents of a fallback chain share a phase number, and each counts its own bills.
        query = "SELECT 1 FROM spending WHERE key = ? AND part = ? AND agent_id != ?"
        if db.execute(query, (record.key, part, agent.id)).fetchone():
            part += f".{agent.id}"
    # A host's total over several turns only stands in until its own rows have been replicated.
    query = "SELECT 1 FROM spending WHERE key = ? AND part = ''"
    if agent.host and db.execute(query, (record.key,)).fetchone():
        return
    model = change.model or agent.model
    row = UsageRow(record.key, part, agent.id, agent.provider, model, change.usage)
    store_row(db, record, row, change.at)


def store_row(db: sqlite3.Connection, record: OperationRecord, row: UsageRow, at: float) -> None:
    if record.parent or record.corrects or record.budgeted:
        cost_usd = row.usage.cost_usd or 0
        db.execute(_UPDATE_TREE_COSTS, {"key": record.key, "part": row.part, "cost_usd": cost_usd})
    statement = """
        REPLACE INTO spending (number, key, part, hub_key, agent_id, at, provider, model,
            input_tokens, output_tokens, cost_usd)
        VALUES ((SELECT coalesce(max(number), 0) + 1 FROM spending), ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    """
    identity = (record.key, row.part, find_hub_key(db, record))
    db.execute(
        statement, (*identity, row.agent_id, at, row.provider, row.model, *astuple(row.usage))
    )


def invalidate_tree_costs(db: sqlite3.Connection, record: OperationRecord) -> None:
    """Clear the cache if saving `record` may have added earlier usage to a tree."""
    if record.corrects or (record.parent and reads.has_children(db, record.key)):
        db.execute("DELETE FROM tree_costs")


def find_hub_key(db: sqlite3.Connection, record: OperationRecord) -> str | None:
    """The root of the tree of `record`, if a hub has assigned that root to this machine."""
    *_, root_key = record.key, *reads.list_lineage(db, record.parent)
    if not get_scope(root_key):
        return None
    root = reads.find_record(db, root_key) if record.parent else record
    # On a hub, the keys of its clients have a scope too, but no work on this machine.
    return root_key if root and any(not phase.host for phase in root.phases) else None


def list_overspent_keys(db: sqlite3.Connection, record: OperationRecord) -> list[str]:
    """The key and those of its ancestors, if unfenced, whose trees have cost more than allowed."""
    query = f"""
        SELECT 1 FROM operations WHERE key = :key AND fence IS NULL AND budget IS NOT NULL
        AND budget < {reads.TREE_COST_SQL}
    """
    keys = (record.key, *reads.list_lineage(db, record.parent))
    db.executemany(_CACHE_TREE_COST, ({"key": key} for key in keys[1:]))
    return [key for key in keys if db.execute(query, {"key": key}).fetchone()]


def summarize_usage(
    db: sqlite3.Connection,
    since: float,
    agent_id: str | None,
    key: str | None,
    scope: str,
    host: str | None,
) -> tuple[Spending, ...]:
    conditions = (
        "at >= :since",
        agent_id and "agent_id = :agent",
        key and _IN_TREE,
        ownership.build_visibility_sql("key", scope, host),
    )
    query = f"""
        SELECT date(at, 'unixepoch'), provider, model, count(*), total(input_tokens),
            total(output_tokens), sum(cost_usd), count(*) - count(cost_usd)
        FROM spending WHERE {" AND ".join(filter(None, conditions))}
        GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
    """
    rows = db.execute(
        query, {"since": since, "agent": agent_id, "key": key, "scope": scope, "host": host}
    )
    return tuple(
        Spending(
            day, provider, model, turns, int(input_tokens), int(output_tokens), cost_usd, unpriced
        )
        for day, provider, model, turns, input_tokens, output_tokens, cost_usd, unpriced in rows
    )
