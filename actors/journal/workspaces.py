"""The table of workspaces. Each row is written only by its own workspace actor."""

import os
import sqlite3
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from corral.actors.journal import spares
from corral.actors.journal.ambiguity import make_ambiguous_error
from corral.actors.journal.ownership import build_visibility_sql
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.results import Workspace
from corral.protocol.git_files import read_head
from corral.protocol.hub.scopes import add_scope
from corral.protocol.messages.workspaces import (
    SaveWorkspace,
    WorkspaceAgent,
    WorkspaceRecord,
    WorkspaceSaved,
)
from corral.protocol.storage.operations import build_operation
from corral.protocol.storage.records import AgentRecord, BaseWorkspace, OperationRecord
from corral.protocol.storage.trust_files import get_marker_path

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(WorkspaceRecord).decode
_decode_operation = msgspec.json.Decoder(OperationRecord).decode

# The row of a rolled-back worktree stays, so that a repeated instruction cannot recreate it.
# A spare has the same `status` column, whatever its record says, so that no request finds it.
_SELECT_EXISTING = "SELECT record FROM workspaces WHERE status != 'removed'"
_UPSERT = """
    INSERT INTO workspaces VALUES (?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET status = excluded.status, record = excluded.record
"""
_SELECT_AGENTS = """
    SELECT id, archived, iif(state = 'settled', NULL, operations.record)
    FROM agents JOIN operations USING (key)
    WHERE workspace_id = ? ORDER BY agents.rowid
"""
_SELECT_UNSETTLED = "SELECT record FROM operations WHERE state != 'settled' AND instr(record, ?)"


def load_workspace(db: sqlite3.Connection, workspace_id: str) -> WorkspaceRecord | None:
    row = db.execute("SELECT record FROM workspaces WHERE id = ?", (workspace_id,)).fetchone()
    return _decode(row[0]) if row else None


def save_workspace(db: sqlite3.Connection, request: SaveWorkspace) -> WorkspaceSaved:
    record = request.record
    branch = record.checkout.branch if record.checkout else None
    previous = load_workspace(db, record.id)
    if previous is None or previous.revision < record.revision:  # otherwise a delayed duplicate
        status = "removed" if record.spare else record.status
        db.execute(_UPSERT, (record.id, branch, status, _encode(record)))
        if record.spare or (previous and previous.spare):
            spares.index_spare(db, record)
    agents = tuple(_list_agents(db, record.id)) if request.list_agents else ()
    return WorkspaceSaved(record.revision, agents)


def _list_agents(db: sqlite3.Connection, workspace_id: str) -> Iterator[WorkspaceAgent]:
    # A turn that is queued, or waits for its workspace, is not its agent's latest operation yet.
    rows = db.execute(_SELECT_UNSETTLED, (workspace_id.encode(),))
    phases = (phase for (encoded,) in rows for phase in _decode_operation(encoded).phases)
    prompted_ids = {
        phase.agent_id for phase in phases if phase.stage == "queued" or "turn" in phase.steps
    }
    for agent_id, archived, unsettled_record in db.execute(_SELECT_AGENTS, (workspace_id,)):
        is_busy = agent_id in prompted_ids or _is_busy(agent_id, unsettled_record)
        yield WorkspaceAgent(agent_id, bool(archived), is_busy)


def _is_busy(agent_id: str, unsettled_record: bytes | None) -> bool:
    """After a fallback, an agent's latest operation goes on without it."""
    phases = _decode_operation(unsettled_record).phases if unsettled_record else ()
    # The archive that follows a merge spares any agent but the one whose work was merged.
    return any(
        phase.agent_id == agent_id and not (phase.merges and phase.step == "shelve")
        for phase in phases
    )


def list_removing_ids(db: sqlite3.Connection) -> list[str]:
    query = """
        SELECT id FROM workspaces WHERE status = 'removing'
        UNION ALL SELECT id FROM spares WHERE state = 'removing'
    """
    return [row[0] for row in db.execute(query)]


def needs_preparation(db: sqlite3.Connection, agent: AgentRecord) -> bool:
    """Whether its workspace must be restored, set up or assessed, or finish a task, first."""
    query = "SELECT status, iif(branch IS NULL, NULL, record) FROM workspaces WHERE id = ?"
    status, encoded = db.execute(query, (agent.workspace_id,)).fetchone() or ("active", None)
    record = _decode(encoded) if encoded else None
    if status != "active" or not (record and (checkout := record.checkout)):
        return bool(status != "active")
    if record.task or checkout.setup or checkout.distrust != agent.distrust:
        return True
    # A record may lack `distrust` for a worktree that is marked and was never assessed.
    marker = get_marker_path(checkout.git_dir or "", checkout.root)
    return checkout.distrust is None and os.path.exists(marker)


def list_workspaces(
    db: sqlite3.Connection, include_archived: bool, scope: str
) -> tuple[Workspace, ...]:
    condition = f"{build_visibility_sql('workspace', scope)} AND (:all OR status != 'archived')"
    rows = db.execute(
        f"{_SELECT_EXISTING} AND {condition} ORDER BY rowid",
        {"all": include_archived, "scope": scope},
    )
    return tuple(_refresh_branch(_decode(encoded)).to_result() for (encoded,) in rows)


def load_worktrees(
    db: sqlite3.Connection, workspace_ids: tuple[str, ...], scope: str
) -> tuple[WorkspaceRecord, ...]:
    """Leave out those that are being created, archived, restored or removed."""
    query = f"""
        {_SELECT_EXISTING} AND id = :id AND branch IS NOT NULL
        AND status IN ('active', 'archived') AND {build_visibility_sql("workspace", scope)}
    """
    results = (
        db.execute(query, {"id": id_, "scope": scope}) for id_ in dict.fromkeys(workspace_ids)
    )
    return tuple(_decode(encoded) for rows in results for (encoded,) in rows)


def load_merged_worktree(
    db: sqlite3.Connection, workspace_id: str, scope: str
) -> WorkspaceRecord | None:
    """Return it if it has been removed after a merge, whose commits may still give its diff."""
    query = f"""
        SELECT record FROM workspaces
        WHERE id = :id AND status = 'removed' AND {build_visibility_sql("workspace", scope)}
    """
    row = db.execute(query, {"id": workspace_id, "scope": scope}).fetchone()
    record = _decode(row[0]) if row else None
    return record if record and record.checkout and record.checkout.merged_head else None


def is_shared(db: sqlite3.Connection, workspace: WorkspaceRecord, scope: str) -> bool:
    """Whether it is a plain directory, with agents from outside `scope`."""
    condition = (
        f"workspace_id = :id AND NOT archived AND NOT {build_visibility_sql('agent', scope)}"
    )
    rows = db.execute(
        f"SELECT 1 FROM agents WHERE {condition}", {"id": workspace.id, "scope": scope}
    )
    return not workspace.checkout and rows.fetchone() is not None


def find_workspace(
    db: sqlite3.Connection, name: str, scope: str = ""
) -> WorkspaceRecord | ErrorInfo:
    for records in _list_candidates(db, name, scope):
        if len(records) == 1:
            return records[0]
        if records:
            matches = map(WorkspaceRecord.to_result, records)
            candidates = [(match.id, match.branch or match.cwd, match.status) for match in matches]
            return make_ambiguous_error("workspace", name, candidates)
    message = f"There is no workspace {name!r}. See `corral workspace ls --all`."
    return ErrorInfo(ErrorCode.WORKSPACE_NOT_FOUND, message)


def find_base_workspace(db: sqlite3.Connection, name: str, scope: str) -> BaseWorkspace | ErrorInfo:
    """Look up the `base_from` of a new worktree."""
    record = find_workspace(db, name, scope)
    if isinstance(record, ErrorInfo):
        return record
    checkout, subject = record.checkout, f"The workspace {record.id}, which `base_from` names,"
    if not (checkout and checkout.project):
        return ErrorInfo(ErrorCode.INVALID_REQUEST, f"{subject} is no worktree. Name one.")
    if record.status == "archived" and checkout.merged_commit:
        cwd = checkout.project + record.cwd.removeprefix(checkout.root)
        return BaseWorkspace(cwd, checkout.merged_commit)
    if record.status != "active":
        message = f"{subject} is {record.status}. Run `corral workspace restore`, and try again."
        return ErrorInfo(ErrorCode.WORKSPACE_FAILED, message)
    if any(agent.is_busy for agent in _list_agents(db, record.id)):
        return ErrorInfo(ErrorCode.AGENT_BUSY, f"{subject} is in use. Wait, and try again.")
    query = "SELECT coalesce(max(number), 0) FROM agents WHERE workspace_id = ?"
    return BaseWorkspace(
        record.cwd,
        base=checkout.base,
        target=checkout.target,
        is_base_on_target=checkout.is_base_on_target,
        sandbox=record.sandbox,
        phase_number=db.execute(query, (record.id,)).fetchone()[0],
    )


def _list_candidates(
    db: sqlite3.Connection, name: str, scope: str
) -> Iterator[list[WorkspaceRecord]]:
    """In order of precedence: by id, branch (active ones first), title, key, then id prefix."""

    def select_records(condition: str, name: str = name) -> list[WorkspaceRecord]:
        query = f"{_SELECT_EXISTING} AND {condition} AND {build_visibility_sql('workspace', scope)}"
        rows = db.execute(query, {"name": name, "scope": scope})
        return [_refresh_branch(_decode(encoded)) for (encoded,) in rows]

    def filter_by_branch(records: list[WorkspaceRecord]) -> list[WorkspaceRecord]:
        return [record for record in records if record.to_result().branch == name]

    yield select_records("id = :name")
    created_on_branch = select_records("branch = :name AND status NOT IN ('archived', 'removing')")
    yield filter_by_branch(created_on_branch)
    yield filter_by_branch(select_records("branch IS NOT NULL AND status = 'active'"))
    yield created_on_branch
    current_branch = "json_extract(CAST(record AS TEXT), '$.checkout.current_branch')"
    yield select_records(f"branch IS NOT NULL AND coalesce({current_branch}, branch) = :name")
    yield select_records("branch = :name")
    has_title = "id IN (SELECT workspace_id FROM agents WHERE title = :name)"
    yield select_records(f"{has_title} AND status != 'archived'")
    yield select_records(has_title)
    if workspace_id := _find_workspace_id(db, add_scope(scope, name)):
        yield select_records("id = :name", workspace_id)
    yield select_records("id > :name AND id < :name || 'g'")  # ids are hexadecimal


def _find_workspace_id(db: sqlite3.Connection, key: str) -> str | None:
    row = db.execute("SELECT record FROM operations WHERE key = ?", (key,)).fetchone()
    return build_operation(_decode_operation(row[0]), {}).workspace_id if row else None


def _refresh_branch(record: WorkspaceRecord) -> WorkspaceRecord:
    """The branch may have been renamed or switched, and git sends no notification."""
    checkout = record.checkout
    if not (checkout and record.status == "active" and os.path.exists(f"{checkout.root}/.git")):
        return record
    branch = read_head(checkout.root).branch
    if branch in (None, checkout.current_branch or checkout.branch):
        return record
    return replace(record, checkout=replace(checkout, current_branch=branch))
