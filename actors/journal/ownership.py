"""The `holdings` table: the scope that owns each key, agent and workspace, and its host.

Only work that came from a hub's client or went to a host has rows here.
"""

import sqlite3
from collections.abc import Callable
from typing import Any

import msgspec

from corral.actors.journal.ambiguity import make_ambiguous_error
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.requests import ANY_HOST
from corral.protocol.hub.scopes import get_scope
from corral.protocol.messages.calls import ClientRequest
from corral.protocol.messages.hub import FindKeys, KeysFound
from corral.protocol.storage.records import AgentRecord, Location, OperationRecord, Phase

_encode = msgspec.json.Encoder().encode

_IN_SCOPE = "scope >= :scope AND scope < :scope || '~'"  # `~` sorts after all that can follow one
_ON_HOST = f"host != '' AND :host IN (host, '{ANY_HOST}')"
_ID_BY_KEY = "SELECT name FROM holdings WHERE kind = 'key' AND id = :scope || :name"
_WORKSPACE_IDS_BY_AGENT = f"""
    SELECT json_extract(CAST(record AS TEXT), '$.workspace_id') FROM holdings
    WHERE kind = 'agent' AND (name = :name OR id IN ({_ID_BY_KEY}))
"""


def build_visibility_sql(kind: str, scope: str, host: str | None = None) -> str:
    """Return a condition on another table's `key` or `id`, which binds `scope` and `host`."""
    if not (scope or host):
        return "1"
    conditions = [f"kind = '{kind}'", _IN_SCOPE]
    if host and not (scope and host == ANY_HOST):  # a client's groups and fences are on no host
        conditions.append(_ON_HOST)
    column = "key" if kind == "key" else "id"
    # Row by row, so that finding one agent does not read all that the scope holds.
    holdings = "(SELECT id AS held, kind, scope, host FROM holdings)"
    return f"EXISTS (SELECT 1 FROM {holdings} WHERE held = {column} AND {' AND '.join(conditions)})"


def record_ownership(db: sqlite3.Connection, record: OperationRecord) -> None:
    scope = get_scope(record.key)
    hosts = {phase.host or "" for phase in record.phases}
    if not (scope or any(hosts)):
        return
    statement = "INSERT OR IGNORE INTO holdings VALUES ('key', ?, ?, ?, NULL, NULL)"
    db.executemany(statement, [(record.key, scope, host) for host in hosts or [""]])
    for phase in record.phases:
        target, host = phase.target, phase.host or ""
        if phase.refused:  # so the key is free to go elsewhere
            statement = "DELETE FROM holdings WHERE kind = 'key' AND id = ? AND host = ?"
            db.execute(statement, (record.key, host))
        if phase.agent_removed:
            statement = "DELETE FROM holdings WHERE kind = 'agent' AND id = ? AND host = ?"
            db.execute(statement, (phase.agent_id, host))
        elif host and phase.kind == "remove_workspace" and _has_succeeded(phase):
            statement = "DELETE FROM holdings WHERE kind = 'workspace' AND id = ? AND host = ?"
            db.execute(statement, (target.workspace_id, host))
        elif phase.kind in ("run", "create", "create_workspace") and (scope or host):
            encoded = _encode(target) if host else None
            rows = [
                ("agent", phase.agent_id, scope, host, phase.agent and phase.agent.title, encoded),
                ("workspace", target.workspace_id, scope, host, target.branch, encoded),
            ]
            statement = "REPLACE INTO holdings VALUES (?, ?, ?, ?, ?, ?)"
            db.executemany(statement, [row for row in rows if row[1]])
        if host and (named_id := phase.agent_id or target.workspace_id):  # a key also names it
            statement = "UPDATE holdings SET name = ? WHERE kind = 'key' AND id = ? AND host = ?"
            db.execute(statement, (named_id, record.key, host))


def _has_succeeded(phase: Phase) -> bool:
    return phase.completion is not None and phase.completion.result == "succeeded"


def _find_on_host(
    db: sqlite3.Connection, scope: str, host: str, agent: str | None, workspace: str | None
) -> AgentRecord | Location | ErrorInfo:
    """Find the host of `agent` or `workspace`. A specific `host` is trusted to resolve the name."""
    kind, name = ("agent", agent) if agent else ("workspace", workspace)
    condition = f"kind = :kind AND {_IN_SCOPE} AND {_ON_HOST}"
    parameters = {"kind": kind, "scope": scope, "host": host, "name": name}
    decode: Callable[[bytes], Any] = msgspec.json.Decoder(AgentRecord if agent else Location).decode
    matches: list[AgentRecord | Location] = []
    for search in (
        "WHERE id = :name",
        "INDEXED BY holdings_by_name WHERE name = :name",
        f"WHERE id IN ({_ID_BY_KEY})",
        f"WHERE id IN ({_WORKSPACE_IDS_BY_AGENT})",
        "WHERE id > :name AND id < :name || 'g'",  # ids are hexadecimal
    ):
        if name and not matches:
            rows = db.execute(f"SELECT record FROM holdings {search} AND {condition}", parameters)
            matches = [decode(encoded) for (encoded,) in rows]
    if len(matches) == 1:
        return matches[0]
    hosts = {match.host for match in matches} if host == ANY_HOST else {host}
    if len(hosts) == 1:  # that host resolves an ambiguous name itself
        return Location(host=hosts.pop())
    if name is None:
        return ErrorInfo(ErrorCode.INVALID_REQUEST, "The request names no host. Set `host`.")
    if hosts:
        candidates = [
            (getattr(match, "id", match.workspace_id), match.branch, f"--host {match.host}")
            for match in matches
        ]
        return make_ambiguous_error("agent" if agent else "workspace", name, candidates)
    code = ErrorCode.AGENT_NOT_FOUND if agent else ErrorCode.WORKSPACE_NOT_FOUND
    return ErrorInfo(code, f"There is no {kind} {name!r} on any host.")


def find_remote_target(
    db: sqlite3.Connection,
    scope: str,
    host: str | None,
    agent: str | None,
    workspace: str | None,
    local_result: object,
) -> AgentRecord | Location | ErrorInfo | None:
    """Return None if the target is on no host. `local_result` is that of the local search."""
    if host:
        return _find_on_host(db, scope, host, agent, workspace)
    # A host that is also a hub hides its own hosts from scoped requests.
    if scope or not _is_not_found(local_result):
        return None
    target = _find_on_host(db, scope, ANY_HOST, agent, workspace)
    return None if _is_not_found(target) else target


def resolve_query_target(
    db: sqlite3.Connection, query: ClientRequest, local_result: object
) -> AgentRecord | Location | None:
    """Return the agent or workspace that `query` names if it is on a host, or else None."""
    agent, workspace = (getattr(query.request, name, None) for name in ("agent", "workspace"))
    target = find_remote_target(db, query.scope, query.host, agent, workspace, local_result)
    if isinstance(target, ErrorInfo):
        raise CorralError(target.code, target.message)
    return target


def find_keys(db: sqlite3.Connection, query: FindKeys) -> KeysFound:
    if not (query.scope or query.host):
        return KeysFound(())
    # A settled key may still have an idle process, or children.
    has_dependents = """fence IS NULL AND (instr(record, CAST('"left_idle":true' AS BLOB))
        OR key IN (SELECT parent FROM operations WHERE parent IS NOT NULL))"""
    is_unknown = "state = 'unknown'"  # which the revocation itself may have caused
    scope = query.scope or ""
    statement = f"""
        SELECT key FROM operations WHERE {build_visibility_sql("key", scope, query.host)}
        AND (state IN ('working', 'open') OR ({has_dependents if scope else is_unknown}))
        ORDER BY number
    """
    rows = db.execute(statement, {"scope": scope, "host": query.host})
    return KeysFound(tuple(key for (key,) in rows))


def _is_not_found(result: object) -> bool:
    codes = (ErrorCode.AGENT_NOT_FOUND, ErrorCode.WORKSPACE_NOT_FOUND)
    return isinstance(result, ErrorInfo) and result.code in codes
