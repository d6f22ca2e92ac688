"""Writes of operations, agents and claims. The caller owns the transaction."""

import sqlite3
from typing import assert_never

import msgspec
from msgspec.structs import replace

from corral.actors.journal import batch_status, corrections, ownership, reads, spares, usage
from corral.protocol.messages.journal import (
    AddAgent,
    AddClaim,
    AnyChange,
    ArchiveAgent,
    ClaimSpare,
    DropClaim,
    DropTitle,
    RecordHalt,
    RecordUsage,
    RemoveAgent,
    Save,
    Saved,
    SetAgentLocation,
    SetConversation,
    Stale,
    UseAgent,
)
from corral.protocol.storage.operations import get_failure
from corral.protocol.storage.records import OperationRecord

_encode = msgspec.json.Encoder().encode

# The condition makes "is this key fenced?" and "record the intent" one statement.
_UPSERT = """
    INSERT INTO operations
        (number, key, parent, fence, ends_children, state, budget, failure, record)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET
        number = excluded.number, fence = excluded.fence, ends_children = excluded.ends_children,
        state = excluded.state, budget = excluded.budget, failure = excluded.failure,
        record = excluded.record
    WHERE fence IS NULL OR excluded.fence IS NOT NULL
"""
# Each stays unsettled, so that its own fence completes the cancel even after a crash.
_FENCE_TREE = f"""
    {reads.DESCENDANTS_CTE}
    UPDATE operations SET fence = :reason, ends_children = 1,
        state = CASE state WHEN 'working' THEN state ELSE 'open' END
    WHERE fence IS NULL AND (key IN descendants OR (key = :key AND :itself))
"""


def save_operation(db: sqlite3.Connection, request: Save) -> Saved | Stale:
    record = request.record
    if _has_parent_ended(db, record) or any(_is_taken(db, change) for change in request.changes):
        return Stale()
    ends_children = record.ends_children
    is_active_batch = not record.phases and batch_status.is_batch_active(db, record.key)
    state = "open" if is_active_batch else record.state
    row = (record.number, record.key, record.parent, record.fence, ends_children, state)
    values = (*row, record.budget_usd, get_failure(record), _encode(record))
    if not db.execute(_UPSERT, values).rowcount:
        return Stale()
    ownership.record_ownership(db, record)
    if record.corrects:
        corrections.store_correction(db, record)
    usage.invalidate_tree_costs(db, record)
    for change in request.changes:
        _apply_change(db, record, change)
    has_usage = any(isinstance(change, RecordUsage) for change in request.changes)
    overspent_keys = fence_overspent_keys(db, record) if has_usage else []
    descendants, descendant_merges = {}, {}
    if ends_children and reads.has_children(db, record.key):
        reason = record.child_abort_reason
        db.execute(_FENCE_TREE, {"key": record.key, "reason": reason, "itself": False})
        descendants = reads.list_unsettled_descendants(db, record.key)
        if record.fence:
            descendant_merges = reads.list_descendant_merges(db, record.key)
    has_usage_for_hub = has_usage and usage.find_hub_key(db, record) is not None
    return Saved(descendants, tuple(overspent_keys), has_usage_for_hub, descendant_merges)


def fence_overspent_keys(db: sqlite3.Connection, record: OperationRecord) -> list[str]:
    overspent_keys = usage.list_overspent_keys(db, record) if record.budgeted else []
    for key in overspent_keys:
        db.execute(_FENCE_TREE, {"key": key, "reason": "budget", "itself": True})
    return overspent_keys


def _has_parent_ended(db: sqlite3.Connection, record: OperationRecord) -> bool:
    if record.parent is None or record.fence:
        return False
    query = "SELECT 1 FROM operations WHERE key = ? AND ends_children"
    return bool(db.execute(query, (record.parent,)).fetchone())


def _is_taken(db: sqlite3.Connection, change: AnyChange) -> bool:
    if isinstance(change, ClaimSpare):
        return not spares.is_available(db, change.spare_id)
    query = "SELECT 1 FROM claims WHERE agent_id = ? AND name = ?"
    return isinstance(change, AddClaim) and bool(
        db.execute(query, (change.agent_id, change.name)).fetchone()
    )


def _apply_change(db: sqlite3.Connection, record: OperationRecord, change: AnyChange) -> None:
    key = record.key
    match change:
        case UseAgent(agent_id, number):
            statement = "UPDATE agents SET key = ?, number = ?, archived = 0 WHERE id = ?"
            db.execute(statement, (key, number, agent_id))
        case AddClaim(agent_id, name, fingerprint):
            db.execute("INSERT INTO claims VALUES (?, ?, ?, ?)", (agent_id, name, key, fingerprint))
        case DropClaim(agent_id, name):
            statement = "DELETE FROM claims WHERE agent_id = ? AND name = ? AND key = ?"
            db.execute(statement, (agent_id, name, key))
        case ClaimSpare(spare_id):
            spares.claim_spare(db, spare_id, key)
        case AddAgent(agent):
            statement = (
                "INSERT INTO agents (id, title, workspace_id, key, record) VALUES (?,?,?,?,?)"
            )
            db.execute(statement, (agent.id, agent.title, agent.workspace_id, key, _encode(agent)))
        case SetConversation(agent_id, conversation):
            _update_agent(db, agent_id, conversation=conversation)
        case SetAgentLocation(agent_id, cwd, branch, distrust):
            _update_agent(db, agent_id, cwd=cwd, branch=branch, distrust=distrust)
        case RecordHalt(agent_id, halt):
            _update_agent(db, agent_id, latest_halt=halt)
        case DropTitle(agent_id):
            db.execute("UPDATE agents SET title = NULL WHERE id = ?", (agent_id,))
            _update_agent(db, agent_id, title=None)
        case ArchiveAgent(agent_id, number):
            statement = "UPDATE agents SET archived = 1 WHERE id = ? AND number < ?"
            db.execute(statement, (agent_id, number))
        case RecordUsage():
            usage.store_usage(db, record, change)
        case RemoveAgent(agent_id):
            db.execute("DELETE FROM agents WHERE id = ?", (agent_id,))
        case _:
            assert_never(change)


def _update_agent(db: sqlite3.Connection, agent_id: str, **fields: object) -> None:
    for (encoded,) in db.execute("SELECT record FROM agents WHERE id = ?", (agent_id,)).fetchall():
        agent = replace(reads.decode_agent(encoded), **fields)
        db.execute("UPDATE agents SET record = ? WHERE id = ?", (_encode(agent), agent_id))
