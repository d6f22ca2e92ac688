"""Derives the status of a batch from its row and the rows of its tasks."""

import sqlite3

import msgspec

from corral.actors.journal import usage
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.results import ResultOrOutcome, Usage
from corral.protocol.storage.batch_status import BatchStatus
from corral.protocol.storage.batches import BatchRecord, get_attempt_key
from corral.protocol.storage.records import (
    COMPLETION_BY_REASON,
    SUCCESS,
    Completion,
    make_failure,
)

decode_batch = msgspec.json.Decoder(BatchRecord).decode

_BY_EITHER_KEY = "(key = :key OR round_key = :key)"
_STOPPED = Completion(
    "canceled",
    ErrorInfo(ErrorCode.DAEMON_UNAVAILABLE, "The daemon was stopped. Run the batch again."),
)


def find_batch(db: sqlite3.Connection, key: str) -> BatchRecord | None:
    """Return the batch whose key, or the key of whose current round, is `key`."""
    query = f"SELECT record FROM batches WHERE {_BY_EITHER_KEY} ORDER BY key != :key"
    row = db.execute(query, {"key": key}).fetchone()
    return decode_batch(row[0]) if row else None


def is_batch_active(db: sqlite3.Connection, key: str) -> bool:
    query = f"SELECT max(is_active) FROM batches WHERE {_BY_EITHER_KEY}"
    return bool(db.execute(query, {"key": key}).fetchone()[0])


def list_active_batches(db: sqlite3.Connection) -> list[BatchRecord]:
    rows = db.execute("SELECT record FROM batches WHERE is_active")
    return [decode_batch(encoded) for (encoded,) in rows]


def list_keys(db: sqlite3.Connection, result: ResultOrOutcome) -> list[str]:
    """Return the keys of the ended batches that have `result`, and of their current rounds."""
    keys: list[str] = []
    for (encoded,) in db.execute("SELECT record FROM batches WHERE NOT is_active").fetchall():
        batch = decode_batch(encoded)
        if (_derive_completion(db, batch).result or "unknown") == result:
            keys += (batch.key, batch.round_key)
    return keys


def find_status(db: sqlite3.Connection, key: str, with_usage: bool) -> BatchStatus | None:
    batch = find_batch(db, key)
    return build_status(db, batch, with_usage) if batch else None


def build_status(db: sqlite3.Connection, batch: BatchRecord, with_usage: bool) -> BatchStatus:
    """Summing the usage reads every task, so for an active batch it needs `with_usage`."""
    is_active = batch.stage != "ended"
    completion = Completion(None) if is_active else _derive_completion(db, batch)
    return BatchStatus(
        batch.key,
        batch.round_key,
        is_active,
        batch.submission.submitted_at,
        batch.submission.lease_s,
        _sum_usage(db, batch) if with_usage or not is_active else Usage(),
        completion.result,
        completion.error,
        None if is_active else batch.ended_at,
        batch.uses_spares,
    )


def _derive_completion(db: sqlite3.Connection, batch: BatchRecord) -> Completion:
    query = "SELECT count(*), total(NOT has_succeeded) FROM batch_tasks WHERE batch_key = ?"
    task_count, failure_count = db.execute(query, (batch.key,)).fetchone()
    if not failure_count:
        return SUCCESS
    query = """
        SELECT key FROM operations INDEXED BY unsettled
        CROSS JOIN batch_tasks INDEXED BY tasks_by_attempt ON attempt_key = key
        WHERE operations.state != 'settled' AND operations.state = 'unknown' AND batch_key = ?
    """
    if row := db.execute(query, (batch.key,)).fetchone():
        message = f"The outcome of its task {row[0]!r} is unknown. Check that, then resolve it."
        return Completion(None, ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, message))
    query = "SELECT fence FROM operations WHERE key = ? AND fence IS NOT NULL"
    if row := db.execute(query, (batch.round_key,)).fetchone():
        return COMPLETION_BY_REASON[row[0]]
    if batch.was_stopped:
        return _STOPPED
    message = f"{failure_count:.0f} of {task_count} tasks did not succeed. See `corral report`."
    return make_failure(ErrorCode.TASKS_FAILED, message)


def _sum_usage(db: sqlite3.Connection, batch: BatchRecord) -> Usage:
    round_keys = (get_attempt_key(batch.key, index + 1) for index in range(batch.round_number))
    rows = [row for key in round_keys for row in usage.summarize_usage(db, 0, None, key, "", None)]
    costs = [row.cost_usd for row in rows if row.cost_usd is not None]
    return Usage(
        sum(row.input_tokens for row in rows),
        sum(row.output_tokens for row in rows),
        sum(costs) if costs else None,
    )
