"""Replication of `spending` rows from a host's journal to its hub's.

A row's `hub_key` is set until the hub has committed it, and its `number` grows with each change.
"""

import logging
import sqlite3

from corral.actors.journal import reads, usage, writes
from corral.actors.journal.database import Database
from corral.protocol.api.results import Usage
from corral.protocol.hub.scopes import DIGEST_CHARS
from corral.protocol.messages.base import HUB, UPLINK, get_fence_address
from corral.protocol.messages.instructions import CancelDescendant
from corral.protocol.messages.usage import (
    MAX_REPORT_ROWS,
    HostUsageStored,
    ReadUnreportedUsage,
    StoreHostUsage,
    UnreportedUsage,
    UsageRequest,
    UsageRow,
)
from corral.protocol.storage.digests import compute_digest
from corral.protocol.storage.records import OperationRecord

UsageReply = HostUsageStored | UnreportedUsage | CancelDescendant

logger = logging.getLogger("corral")


def handle_request(database: Database, request: UsageRequest) -> list[tuple[str, UsageReply]]:
    """Commit `request` in a transaction of its own. After an error, the host repeats it."""
    try:
        with database.begin_write() as db:
            if isinstance(request, StoreHostUsage):
                return _store_rows(db, request)
            return [(UPLINK, _read_rows(db, request))]
    except sqlite3.Error as error:
        logger.error("hub: cannot replicate usage: %s", error)
    if isinstance(request, StoreHostUsage):
        return [(HUB, HostUsageStored(request.host, None))]
    return []


def _read_rows(db: sqlite3.Connection, request: ReadUnreportedUsage) -> UnreportedUsage:
    db.execute(
        "UPDATE spending INDEXED BY unreported SET hub_key = NULL "
        "WHERE hub_key IS NOT NULL AND number <= ?",
        (request.acknowledged_revision,),
    )
    query = """
        SELECT number, hub_key, key, part, agent_id, provider, model,
            input_tokens, output_tokens, cost_usd
        FROM spending INDEXED BY unreported
        WHERE hub_key IS NOT NULL AND instr(hub_key, ?) = 1 ORDER BY number LIMIT ?
    """
    table_rows = db.execute(query, (request.scope, MAX_REPORT_ROWS)).fetchall()
    rows = tuple(
        UsageRow(
            hub_key.removeprefix(request.scope),
            "" if (key, part) == (hub_key, "") else compute_digest([key, part]),
            agent_id,
            provider,
            model,
            Usage(*amounts),
        )
        for _, hub_key, key, part, agent_id, provider, model, *amounts in table_rows
    )
    return UnreportedUsage(request.scope, table_rows[-1][0] if rows else 0, rows)


def _store_rows(db: sqlite3.Connection, request: StoreHostUsage) -> list[tuple[str, UsageReply]]:
    overspent_keys: list[str] = []
    for row in request.rows:
        if record := _find_record(db, request.host, row.key):
            usage.store_row(db, record, row, request.at)
            overspent_keys += writes.fence_overspent_keys(db, record)
    cancels = [(get_fence_address(key), CancelDescendant(None)) for key in overspent_keys]
    return [*cancels, (HUB, HostUsageStored(request.host, request.revision))]


def _find_record(db: sqlite3.Connection, host: str, reported_key: str) -> OperationRecord | None:
    """A host may report only on its own work. It reports a long key as a prefix and a digest."""
    query = "SELECT id FROM holdings WHERE kind = 'key' AND host = :host AND "
    parameters = {"host": host, "key": reported_key, "prefix": reported_key[:-DIGEST_CHARS]}
    keys = [key for (key,) in db.execute(query + "id = :key", parameters)]
    if not keys and parameters["prefix"]:
        candidates = db.execute(query + "id >= :prefix AND id < :prefix || x'FF'", parameters)
        keys = [key for (key,) in candidates if compute_digest(key) == reported_key[-DIGEST_CHARS:]]
    return reads.find_record(db, keys[0]) if keys else None
