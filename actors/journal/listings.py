"""The listings of `ls` and `ops`, and their filters by batch and by result."""

import sqlite3
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import asdict, replace

from corral.actors.journal import batch_status, ownership, reads
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import ListAgents, ListOperations
from corral.protocol.api.results import Agent, Operation, ResultOrOutcome
from corral.protocol.storage.operations import build_operation

# Binds `batch`. The keys under each round (KEY, KEY#2 and so on), and their corrections.
_BATCH_KEYS = """
    WITH RECURSIVE members(key) AS (
        SELECT key FROM operations WHERE parent = :batch
        UNION SELECT key FROM operations
            WHERE parent > :batch || '#' AND parent < :batch || '#:'
            AND rtrim(parent, '0123456789') = :batch || '#'
        UNION SELECT operations.key FROM operations JOIN members ON parent = members.key
        UNION SELECT corrections.key FROM corrections JOIN members ON attempt_key = members.key
    )
    SELECT key FROM members
"""
_IN_BATCH = f"operations.key IN ({_BATCH_KEYS})"
# The second part is for an agent that a fallback has replaced in its operation.
_BATCH_AGENT_IDS = f"""
    SELECT json_extract(CAST(record AS TEXT), '$.phases[0].agent.id') FROM operations
    WHERE {_IN_BATCH}
    UNION SELECT id FROM agents WHERE key IN ({_BATCH_KEYS} UNION ALL SELECT :batch)
"""
_ID_GLOB = "[0-9a-f]" * 16
# A workspace archives each of its agents under such a key: see `closing.archive_agent`.
_IS_SUCCEEDED_INTERNAL_ARCHIVE = (
    f"failure IS NULL AND key GLOB 'archive-{_ID_GLOB}-[0-9]*-{_ID_GLOB}'"
)


def list_operations(
    db: sqlite3.Connection, request: ListOperations, scope: str = "", host: str | None = None
) -> Iterator[Operation]:
    condition = ownership.build_visibility_sql("key", scope, host)
    if request.result:
        condition += f" AND {_build_operation_result_sql(request.result)}"
    if request.batch:
        _require_batch(db, request.batch)
        condition += f" AND {_IN_BATCH}"
    # With `limit` 0, `doctor` also reads a journal of version 1, which has no column `failure`.
    is_omitted = _IS_SUCCEEDED_INTERNAL_ARCHIVE if request.limit else "FALSE"
    query = f"""
        SELECT record FROM operations WHERE number IN (
            SELECT number FROM operations INDEXED BY unsettled
            WHERE state != 'settled' AND {condition}
            UNION SELECT * FROM (
                SELECT number FROM operations WHERE state = 'settled' AND {condition}
                AND NOT ({is_omitted})
                ORDER BY number DESC LIMIT :limit
            )
        ) ORDER BY number
    """
    if request.prefix:  # no UTF-8 text holds the byte FF, so this is a range of the index
        query = f"""
            SELECT record FROM (
                SELECT record, number FROM operations
                WHERE key >= :prefix AND key < :prefix || x'FF' AND {condition}
                ORDER BY number DESC LIMIT :limit
            ) ORDER BY number
        """
    batch_keys = batch_status.list_keys(db, request.result) if request.result else ()
    parameters = {"scope": scope, "host": host, "batch_keys": _encode_list(batch_keys)}
    for (encoded,) in db.execute(query, asdict(request) | parameters):
        record = reads.decode_record(encoded)
        descendants = (
            reads.list_unsettled_descendants(db, record.key) if record.ends_children else {}
        )
        yield replace(build_operation(record, descendants), text=None, output=None)


def list_agents(
    db: sqlite3.Connection, request: ListAgents, scope: str = "", session_ids: Sequence[str] = ()
) -> tuple[Agent, ...]:
    """An agent is stopped unless it is in `session_ids` or has an unsettled operation."""
    ids = list_batch_agent_ids(db, request.batch) if request.batch else request.ids
    condition = f"{ownership.build_visibility_sql('agent', scope)} AND (:all OR NOT archived)"
    if ids is not None:
        condition += " AND id IN (SELECT value FROM json_each(:ids))"
    if request.result:
        result_condition = _build_result_sql(request.result)
        condition += f" AND key IN (SELECT key FROM operations WHERE {result_condition})"
    parameters = asdict(request) | {"ids": _encode_list(ids or ()), "scope": scope}
    if request.limit is not None:
        parameters["live_ids"] = _encode_list([*session_ids, *list_busy_agent_ids(db)])
        condition += f""" AND rowid IN (
            SELECT rowid FROM agents WHERE id IN (SELECT value FROM json_each(:live_ids))
            UNION SELECT * FROM (
                SELECT rowid FROM agents WHERE {condition} ORDER BY rowid DESC LIMIT :limit
            )
        )"""
    rows = db.execute(f"{reads.SELECT_AGENTS} WHERE {condition} ORDER BY rowid", parameters)
    return tuple(reads.build_agent(db, *row) for row in rows)


def list_busy_agent_ids(db: sqlite3.Connection) -> set[str]:
    return {phase.agent_id for record in reads.list_unsettled(db) for phase in record.phases}


def _build_result_sql(result: ResultOrOutcome) -> str:
    """Return a condition on `operations` that binds `result`."""
    match result:
        case "succeeded":
            return "failure IS NULL AND state = 'settled'"
        case "pending" | "unknown":
            return f"state != 'settled' AND {reads.RESULT_SQL} = :result"
        case _:
            return "failure = :result AND state = 'settled'"


def _build_operation_result_sql(result: ResultOrOutcome) -> str:
    """Also binds `batch_keys`, the ended batches that have `result`, which no row holds."""
    return f"""(
        {_build_result_sql(result)} AND (
            state != 'settled'
            OR key NOT IN (SELECT key FROM batches UNION ALL SELECT round_key FROM batches)
        )
        OR key IN (SELECT value FROM json_each(:batch_keys)) AND state = 'settled'
    )"""


def _encode_list(values: Sequence[str]) -> str:
    """Encode a parameter for `json_each`."""
    return msgspec.json.encode(values).decode()


def list_batch_agent_ids(db: sqlite3.Connection, key: str) -> tuple[str, ...]:
    _require_batch(db, key)
    return tuple(row[0] for row in db.execute(_BATCH_AGENT_IDS, {"batch": key}) if row[0])


def _require_batch(db: sqlite3.Connection, key: str) -> None:
    """A misspelt key must not look like a batch with nothing to list."""
    if not db.execute("SELECT 1 FROM operations WHERE key = ?", (key,)).fetchone():
        message = f"There is no batch {key!r}. `corral ops` lists the keys."
        raise CorralError(ErrorCode.KEY_NOT_FOUND, message)
