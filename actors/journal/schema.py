"""Opening the journal: its schema, its migrations, and the checks that refuse a file unmodified."""

import sqlite3
from pathlib import Path
from typing import Literal

from corral.protocol.api.errors import CorralError, ErrorCode

APPLICATION_ID = 0x434F5252  # "CORR"
# Checking every page of a larger file would delay each start. Damage then shows when it is read.
FULL_CHECK_BYTES = 32 << 20

# Version N is what the first N scripts create. A released script never changes.
MIGRATIONS = (
    f"""
    PRAGMA application_id = {APPLICATION_ID};
    CREATE TABLE operations (
        number INTEGER PRIMARY KEY,
        key TEXT NOT NULL UNIQUE,
        parent TEXT,
        fence TEXT,  -- may be ahead of the record's, when an ancestor set it
        ends_children INTEGER NOT NULL,
        state TEXT NOT NULL,
        budget REAL,
        record BLOB NOT NULL
    );
    CREATE INDEX unsettled ON operations (state) WHERE state != 'settled';
    CREATE INDEX children ON operations (parent) WHERE parent IS NOT NULL;
    CREATE TABLE claims (
        agent_id TEXT NOT NULL,  -- empty for a creation key; otherwise this is a message id
        name TEXT NOT NULL,
        key TEXT NOT NULL,
        fingerprint TEXT NOT NULL,
        PRIMARY KEY (agent_id, name)
    ) WITHOUT ROWID;
    CREATE TABLE agents (
        id TEXT NOT NULL UNIQUE,
        title TEXT,
        workspace_id TEXT NOT NULL,
        archived INTEGER NOT NULL DEFAULT 0,
        key TEXT NOT NULL,  -- its latest operation
        number INTEGER NOT NULL DEFAULT 0,
        record BLOB NOT NULL
    );
    CREATE INDEX titles ON agents (title) WHERE title IS NOT NULL;
    CREATE INDEX tenants ON agents (workspace_id);
    CREATE TABLE workspaces (
        id TEXT NOT NULL UNIQUE,
        branch TEXT,
        status TEXT NOT NULL,
        record BLOB NOT NULL
    );
    CREATE INDEX branches ON workspaces (branch) WHERE branch IS NOT NULL;
    CREATE TABLE spending (
        number INTEGER PRIMARY KEY,  -- of the turn's phase
        key TEXT NOT NULL,
        agent_id TEXT NOT NULL,
        at REAL NOT NULL,
        provider TEXT NOT NULL,
        model TEXT,
        input_tokens INTEGER NOT NULL,
        output_tokens INTEGER NOT NULL,
        cost_usd REAL
    );
    CREATE INDEX spending_by_key ON spending (key);
    CREATE INDEX spending_by_agent ON spending (agent_id);
    CREATE TABLE holdings (
        kind TEXT NOT NULL,  -- key, agent or workspace
        id TEXT NOT NULL,
        scope TEXT NOT NULL,
        host TEXT NOT NULL,  -- empty for what is on this machine
        name TEXT,  -- a title or a branch
        record BLOB,  -- what a hub knows of an agent or workspace on a host
        PRIMARY KEY (kind, id, scope, host)
    ) WITHOUT ROWID;
    CREATE INDEX holdings_by_name ON holdings (kind, name) WHERE name IS NOT NULL;
    """,
    """
    -- A turn is now identified by `key` and `part`, and `number` orders the changes of rows.
    ALTER TABLE spending ADD COLUMN part TEXT NOT NULL DEFAULT '';  -- empty for the key's own turn
    ALTER TABLE spending ADD COLUMN hub_key TEXT;  -- on a host, until its hub has the row
    UPDATE spending SET part = number
        WHERE number NOT IN (SELECT max(number) FROM spending GROUP BY key);
    DROP INDEX spending_by_key;
    CREATE UNIQUE INDEX spending_by_key ON spending (key, part);
    CREATE INDEX unreported ON spending (number) WHERE hub_key IS NOT NULL;
    """,
    """
    CREATE TABLE merge_queues (
        id TEXT NOT NULL UNIQUE,
        save_count INTEGER NOT NULL,
        saved_at REAL NOT NULL,
        record BLOB NOT NULL
    );
    """,
    """
    CREATE TABLE batches (
        key TEXT NOT NULL UNIQUE,
        round_key TEXT NOT NULL,
        is_active INTEGER NOT NULL,
        task_count INTEGER NOT NULL,
        record BLOB NOT NULL
    );
    CREATE INDEX batches_by_round ON batches (round_key);
    CREATE INDEX active_batches ON batches (is_active) WHERE is_active;
    CREATE TABLE batch_tasks (
        batch_key TEXT NOT NULL,
        id TEXT NOT NULL,
        position INTEGER NOT NULL,
        revision INTEGER NOT NULL,  -- orders the changes within a batch
        attempt_key TEXT NOT NULL,  -- of its current attempt
        has_succeeded INTEGER NOT NULL,  -- these two cache that attempt's result, or a correction's
        ended_at REAL,
        state BLOB NOT NULL,
        after_ids BLOB NOT NULL,
        plan BLOB NOT NULL,
        UNIQUE (batch_key, id)
    );
    CREATE INDEX tasks_by_revision ON batch_tasks (batch_key, revision);
    CREATE INDEX tasks_by_attempt ON batch_tasks (attempt_key);
    CREATE TABLE corrections (key TEXT PRIMARY KEY, attempt_key TEXT NOT NULL) WITHOUT ROWID;
    CREATE INDEX corrections_by_attempt ON corrections (attempt_key);
    -- NULL if it has succeeded or is not done, so that a success costs no write to an index.
    ALTER TABLE operations ADD COLUMN failure TEXT;  -- see `get_failure`
    WITH failures(number, failure) AS MATERIALIZED (
        SELECT number, (
            SELECT CASE
                WHEN count(*) THEN min(nullif(result, 'succeeded'))
                WHEN fence IN ('deadline', 'idle') THEN 'timed_out'
                WHEN fence = 'budget' THEN 'over_budget'
                ELSE iif(fence IS NULL, '', 'canceled')
            END
            FROM (
                SELECT json_extract(value, '$.ending.result') AS result
                FROM json_each(CAST(record AS TEXT), '$.phases')
                WHERE json_extract(value, '$.kind') NOT IN ('release', 'absolve')
            )
        )
        FROM operations WHERE state = 'settled' AND json_valid(CAST(record AS TEXT))
    )
    UPDATE operations SET failure = failures.failure FROM failures
        WHERE operations.number = failures.number AND failures.failure IS NOT NULL;
    CREATE INDEX failures ON operations (failure) WHERE failure IS NOT NULL;
    CREATE INDEX failed_children
        ON operations (json_extract(CAST(record AS TEXT), '$.phases[0].agent.id'))
        WHERE failure IS NOT NULL AND parent IS NOT NULL;
    """,
    """
    -- A cache of the cost that counts against each budget. A missing row is summed from `spending`.
    CREATE TABLE tree_costs (key TEXT PRIMARY KEY, cost_usd REAL NOT NULL) WITHOUT ROWID;
    CREATE TABLE spares (
        id TEXT NOT NULL UNIQUE,  -- of a workspace
        git_dir TEXT,
        batch_key TEXT NOT NULL,
        state TEXT NOT NULL,  -- preparing, ready, removing or failed
        claimed_by TEXT  -- the key whose worktree it will be
    );
    """,
)


def open_journal(path: Path, is_exclusive: bool = False) -> sqlite3.Connection:
    """Open the connection that writes, after checking and migrating the file."""
    try:
        db = _connect(path, is_exclusive)
        version = _check_version_at_start(db, path)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA wal_autocheckpoint = 4000")  # so that under 1% of turns wait for one
        for new_version, script in enumerate(MIGRATIONS[version:], version + 1):
            db.executescript(
                f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {new_version}; COMMIT"
            )
    except sqlite3.Error as error:
        raise convert_error(error, path) from None
    return db


def open_reader(path: Path, is_exclusive: bool) -> sqlite3.Connection:
    """Open the daemon's connection for reads. Call `open_journal` first."""
    try:
        db = _connect(path, is_exclusive)
        db.execute("PRAGMA query_only = ON")
        db.execute("PRAGMA cache_size = -256")  # KiB; each commit invalidates this cache anyway
    except sqlite3.Error as error:
        raise convert_error(error, path) from None
    return db


def _connect(path: Path, is_exclusive: bool) -> sqlite3.Connection:
    """`is_exclusive` is for a disk with no space for the WAL's index file.

    The `unix-excl` VFS keeps that index in memory, where this process's connections share it, and
    locks out other processes.
    """
    # Every byte is percent-encoded, because `Path.as_uri` would import 4 MiB of HTTP modules.
    uri = f"file:%{bytes(path).hex('%')}?vfs={'unix-excl' if is_exclusive else 'unix'}"
    return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)


_ADVICE_BY_CODE = {  # by primary result code, where a full disk is not the likely cause
    sqlite3.SQLITE_CANTOPEN: "Check its permissions, free inodes and the limit on open files",
    sqlite3.SQLITE_READONLY: "Make it writable",
    sqlite3.SQLITE_BUSY: "Close the program that has it locked",
}


def convert_error(error: sqlite3.Error, path: Path) -> CorralError:
    if isinstance(error, sqlite3.OperationalError):
        advice = _ADVICE_BY_CODE.get(
            getattr(error, "sqlite_errorcode", 0) & 0xFF, "Free some disk space"
        )
        return CorralError(
            ErrorCode.STORAGE_FAILED,
            f"Cannot write to {path}: {error}. Nothing was stored. "
            f"{advice}, then repeat the request.",
        )
    return _make_unusable_error(
        path, f"is damaged ({error})", "Restore it from a backup, or move it away"
    )


def open_read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)


def check_version(
    db: sqlite3.Connection, path: Path, check: Literal["quick", "integrity"] | None
) -> int:
    version: int = db.execute("PRAGMA user_version").fetchone()[0]
    application_id = db.execute("PRAGMA application_id").fetchone()[0]
    has_tables = db.execute("SELECT 1 FROM sqlite_master").fetchone()
    if version > len(MIGRATIONS):
        reason = f"has version {version}, from a newer corral; this one reads {len(MIGRATIONS)}"
        raise _make_unusable_error(path, reason, "Upgrade corral")
    if has_tables and application_id != APPLICATION_ID:
        raise _make_unusable_error(path, "belongs to another program", "Move it away")
    if check and (result := db.execute(f"PRAGMA {check}_check(1)").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(" ".join(result.split()))
    return version


def _check_version_at_start(db: sqlite3.Connection, path: Path) -> int:
    """A journal that is refused must not change, even by a checkpoint when `db` is closed."""
    db.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, True)
    is_small = path.stat().st_size <= FULL_CHECK_BYTES
    version = check_version(db, path, "quick" if is_small else None)
    db.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, False)
    return version


def _make_unusable_error(path: Path, reason: str, remedy: str) -> CorralError:
    return CorralError(
        ErrorCode.JOURNAL_UNUSABLE, f"The journal {path} {reason}. It was left as it is. {remedy}."
    )
