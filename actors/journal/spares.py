"""The table of spares: an index of their workspace records, with the key that has claimed each."""

import os
import sqlite3

import msgspec

from corral.protocol.git_files import find_checkout, find_git_directories
from corral.protocol.messages.spares import StoredSpare
from corral.protocol.messages.workspaces import WorkspaceRecord
from corral.protocol.storage.records import Spare

_decode = msgspec.json.Decoder(WorkspaceRecord).decode

_UPSERT = """
    INSERT INTO spares VALUES (?, ?, ?, ?, NULL)
    ON CONFLICT (id) DO UPDATE SET git_dir = excluded.git_dir, state = excluded.state
"""
_SELECT_EXISTING = """
    SELECT workspaces.record, spares.state, claimed_by IS NOT NULL,
        EXISTS (SELECT 1 FROM operations WHERE key = claimed_by AND operations.state != 'settled'),
        batch_key = '' OR EXISTS (SELECT 1 FROM batches WHERE key = batch_key AND is_active)
    FROM spares JOIN workspaces USING (id) WHERE spares.state != 'failed' ORDER BY spares.rowid
"""
_IS_AVAILABLE = "state = 'ready' AND claimed_by IS NULL"


def index_spare(db: sqlite3.Connection, record: WorkspaceRecord) -> None:
    """Make the table agree with `record`, which is or was that of a spare."""
    spare, checkout = record.spare, record.checkout
    if not (spare and checkout) or (record.status == "removed" and not spare.error):
        db.execute("DELETE FROM spares WHERE id = ?", (record.id,))
        return
    states = {"creating": "preparing", "active": "ready", "removed": "failed"}
    state = states.get(record.status, "removing")
    if state in ("ready", "failed"):  # only a repository's latest outcome is kept
        statement = "DELETE FROM spares WHERE state = 'failed' AND git_dir IS ?"
        db.execute(statement, (checkout.git_dir,))
    db.execute(_UPSERT, (record.id, checkout.git_dir, spare.batch_key, state))


def find_spare(db: sqlite3.Connection, key: str, directory: str) -> str | None:
    """Return the id of a spare that `key` may claim, in the repository of `directory`."""
    query = f"""
        SELECT git_dir, id FROM spares WHERE {_IS_AVAILABLE}
        AND (batch_key = '' OR instr(?, batch_key || '/') = 1) ORDER BY batch_key = '', rowid
    """
    rows = db.execute(query, (key,)).fetchall()
    if not rows or (root := find_checkout(directory)) is None:
        return None
    git_dir = os.path.realpath(find_git_directories(root)[1])
    return next((spare_id for path, spare_id in rows if path == git_dir), None)


def is_available(db: sqlite3.Connection, spare_id: str) -> bool:
    query = f"SELECT 1 FROM spares WHERE id = ? AND {_IS_AVAILABLE}"
    return db.execute(query, (spare_id,)).fetchone() is not None


def claim_spare(db: sqlite3.Connection, spare_id: str, key: str) -> None:
    db.execute("UPDATE spares SET claimed_by = ? WHERE id = ?", (key, spare_id))


def list_spares(db: sqlite3.Connection) -> tuple[StoredSpare, ...]:
    spares = []
    for encoded, state, has_claim, is_claimed, has_owner in db.execute(_SELECT_EXISTING):
        record = _decode(encoded)
        assert record.spare
        spares.append(
            StoredSpare(
                record.id,
                record.spare,
                record.created_at,
                is_ready=state == "ready",
                is_claimed=bool(is_claimed),
                is_abandoned=not is_claimed and bool(has_claim or not has_owner),
                is_removing=state == "removing",
            )
        )
    return tuple(spares)


def list_failures(db: sqlite3.Connection, since: float = 0) -> list[Spare]:
    """Return the latest spare of each repository, if it was begun after `since` and has failed."""
    query = "SELECT record FROM spares JOIN workspaces USING (id) WHERE state = 'failed'"
    records = (_decode(encoded) for (encoded,) in db.execute(query))
    return [record.spare for record in records if record.spare and record.created_at > since]
