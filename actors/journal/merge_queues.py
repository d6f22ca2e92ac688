"""The table of merge queues. Each row is written only by its own queue."""

import sqlite3

import msgspec

from corral.protocol.messages.merges import MergeQueueRecord, MergeQueueSaved

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(MergeQueueRecord).decode

# The condition ignores a delayed duplicate.
_UPSERT = """
    INSERT INTO merge_queues VALUES (?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE
    SET save_count = excluded.save_count, saved_at = excluded.saved_at, record = excluded.record
    WHERE (save_count, saved_at) < (excluded.save_count, excluded.saved_at)
"""
_SELECT_SETTLED = "SELECT 1 FROM operations WHERE key = ? AND state = 'settled'"


def load_merge_queue(db: sqlite3.Connection, queue_id: str) -> MergeQueueRecord | None:
    row = db.execute("SELECT record FROM merge_queues WHERE id = ?", (queue_id,)).fetchone()
    return _decode(row[0]) if row else None


def save_merge_queue(db: sqlite3.Connection, record: MergeQueueRecord) -> MergeQueueSaved:
    db.execute(_UPSERT, (record.id, *record.revision, _encode(record)))
    keys = (receipt.key for receipt in record.receipts)
    settled_keys = tuple(key for key in keys if db.execute(_SELECT_SETTLED, (key,)).fetchone())
    return MergeQueueSaved(record.revision, settled_keys)
