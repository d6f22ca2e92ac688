"""Reads of operations, agents and claims."""

import sqlite3
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from corral.actors.journal import corrections, ownership, spares, work_summaries, workspaces
from corral.actors.journal.ambiguity import MAX_CANDIDATES, make_ambiguous_error
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.metrics import Counters, Metrics, Queues
from corral.protocol.api.results import Agent, ResultOrOutcome, Usage, Workspace
from corral.protocol.hub.scopes import add_scope
from corral.protocol.messages.journal import Claim, DescendantMerges, Load, Loaded
from corral.protocol.messages.workspaces import WorkspaceRecord
from corral.protocol.storage.operations import build_operation
from corral.protocol.storage.records import (
    AgentRecord,
    Conversation,
    Location,
    OperationRecord,
    Reason,
    State,
)

MAX_LINEAGE = 64

decode_record = msgspec.json.Decoder(OperationRecord).decode
decode_agent = msgspec.json.Decoder(AgentRecord).decode

DESCENDANTS_CTE = """
    WITH RECURSIVE descendants(key) AS (
        SELECT key FROM operations WHERE parent = :key
        UNION SELECT operations.key FROM operations JOIN descendants ON parent = descendants.key
    )
"""
# The keys whose usage counts for `key`: itself, its descendants, and the corrections of those.
USAGE_KEYS = """
    WITH RECURSIVE billed(key) AS (
        SELECT key FROM operations WHERE parent = :key
        UNION SELECT operations.key FROM operations JOIN billed ON parent = billed.key
        UNION SELECT corrections.key FROM corrections JOIN billed ON attempt_key = billed.key
    )
    SELECT key FROM billed UNION ALL SELECT :key
"""
# The cost of those keys. It is rounded, because the cached sum has the error of each addition.
TREE_COST_SQL = f"""
    round(coalesce(
        (SELECT cost_usd FROM tree_costs WHERE key = :key),
        (SELECT total(cost_usd) FROM spending WHERE key IN ({USAGE_KEYS}))
    ), 10)
"""
_BY_KEY = "id = :key_agent_id"
SELECT_AGENTS = "SELECT record, key, archived FROM agents"
# The ResultOrOutcome of a row of `operations`.
RESULT_SQL = """
    CASE state WHEN 'settled' THEN nullif(coalesce(failure, 'succeeded'), '')
        WHEN 'unknown' THEN state ELSE 'pending' END
"""
_SELECT_RESULT = f"SELECT {RESULT_SQL} FROM operations WHERE key = ?"


def load_key(db: sqlite3.Connection, query: Load, number: int) -> Loaded:
    record, stored_fence = _read_operation(db, query.key) or (OperationRecord(query.key), None)
    requester = find_latest_key(db, query.calling_agent)
    parent_key = record.parent if record.number else query.parent or requester
    parent = _read_operation(db, parent_key) if parent_key else None
    row = find_agent(db, query.agent, query.scope) if query.agent and not query.host else None
    agent = decode_agent(row[0]) if isinstance(row, tuple) else None
    if agent and query.to_prompt and _is_awaiting_creation(db, agent.id):
        row, agent = _make_not_found_error(agent.id), None
    claim = None
    if query.creation_key and not query.host:
        claim = find_claim(db, "", query.creation_key)
    elif query.message_id and agent:
        claim = find_claim(db, agent.id, query.message_id)
    workspace = None
    if query.workspace and not query.host:
        workspace = workspaces.find_workspace(db, query.workspace, query.scope)
    # A new agent is created on a host only if the request names one.
    local_result = None if query.creation_key else row or workspace
    remote_target = ownership.find_remote_target(
        db, query.scope, query.host, query.agent, query.workspace, local_result
    )
    errors = (result for result in (remote_target, row, workspace) if isinstance(result, ErrorInfo))
    is_remote = isinstance(remote_target, AgentRecord | Location)
    loaded = Loaded(
        record,
        number,
        inherited_fence=None if record.fence else stored_fence,
        descendants=list_unsettled_descendants(db, query.key) if record.ends_children else {},
        descendant_merges=list_descendant_merges(db, query.key) if stored_fence else {},
        agent=agent,
        claim=claim,
        lineage=tuple(list_lineage(db, parent_key)),
        parent=parent and replace(parent[0], fence=parent[1]),
        requester=requester,
        workspace=workspace.to_result() if isinstance(workspace, WorkspaceRecord) else None,
        missing=None if is_remote else next(errors, None),
        budget_left_usd=get_budget_left(db, parent_key) if is_remote else None,
        agent_is_archived=agent is not None and workspaces.needs_preparation(db, agent),
        remote_agent=remote_target if isinstance(remote_target, AgentRecord) else None,
        remote_location=remote_target if isinstance(remote_target, Location) else None,
        workspace_is_shared=bool(query.scope)
        and isinstance(workspace, WorkspaceRecord)
        and workspaces.is_shared(db, workspace, query.scope),
    )
    if query.spare_source and not query.host:
        loaded = replace(loaded, spare_id=spares.find_spare(db, query.key, query.spare_source))
    if query.message_id and (prompted_agent := loaded.remote_agent or agent):
        loaded = replace(loaded, failed_task=corrections.find_failed_task(db, prompted_agent.id))
    if workspace_id := query.summarized_workspace_id:
        agent = work_summaries.find_latest_agent(db, workspace_id, query.scope)
        return replace(loaded, work=work_summaries.summarize_work(db, workspace_id), agent=agent)
    if query.base_from and not is_remote:
        source = workspaces.find_base_workspace(db, query.base_from, query.scope)
        if isinstance(source, ErrorInfo):
            loaded = replace(loaded, base_error=source)
        else:
            loaded = replace(loaded, base_workspace=source)
    return _add_fork_source(db, loaded, query.fork, query.scope) if query.fork else loaded


def _add_fork_source(db: sqlite3.Connection, loaded: Loaded, name: str, scope: str) -> Loaded:
    row = find_agent(db, name, scope)
    if isinstance(row, ErrorInfo):
        return replace(loaded, fork_error=row)
    source, latest_record = decode_agent(row[0]), find_record(db, row[1])
    phase = latest_record.current_phase if latest_record else None
    is_busy = phase is not None and phase.stage == "working" and phase.agent_id == source.id
    return replace(loaded, fork_source=source, is_fork_source_busy=is_busy)


def find_latest_key(db: sqlite3.Connection, agent_id: str | None) -> str | None:
    row = agent_id and db.execute("SELECT key FROM agents WHERE id = ?", (agent_id,)).fetchone()
    return row[0] if row else None


def find_record(db: sqlite3.Connection, key: str) -> OperationRecord | None:
    operation = _read_operation(db, key)
    return operation[0] if operation else None


def get_budget_left(db: sqlite3.Connection, key: str | None) -> float | None:
    """The least unspent budget of `key` and its ancestors, or None if none of them has one."""
    query = f"""
        SELECT budget - {TREE_COST_SQL} FROM operations WHERE key = :key AND budget IS NOT NULL
    """
    amounts = [
        amount
        for ancestor in list_lineage(db, key)
        for (amount,) in db.execute(query, {"key": ancestor})
    ]
    return min(amounts, default=None)


def list_unsettled_descendants(db: sqlite3.Connection, key: str) -> dict[str, State]:
    if not has_children(db, key):
        return {}
    query = (
        "SELECT key, state FROM descendants JOIN operations USING (key) WHERE state != 'settled'"
    )
    return dict(db.execute(DESCENDANTS_CTE + query, {"key": key}))


def list_descendant_merges(db: sqlite3.Connection, key: str) -> DescendantMerges:
    query = """
        SELECT record FROM descendants JOIN operations USING (key)
        WHERE instr(record, CAST('"merged_commit":' AS BLOB))
            OR instr(record, CAST('"granted_commit":' AS BLOB))
    """
    records = (decode_record(row[0]) for row in db.execute(DESCENDANTS_CTE + query, {"key": key}))
    return {record.key: record.merged_commit for record in records}


def has_children(db: sqlite3.Connection, key: str) -> bool:
    return bool(db.execute("SELECT 1 FROM operations WHERE parent = ? LIMIT 1", (key,)).fetchone())


def get_last_number(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT coalesce(max(number), 0) FROM operations").fetchone()[0])


def list_unsettled(db: sqlite3.Connection) -> Iterator[OperationRecord]:
    """Working operations come first, so that they regain their admission slots."""
    query = """
        SELECT record FROM operations INDEXED BY unsettled WHERE state != 'settled'
        ORDER BY state = 'open', number
    """
    return (decode_record(encoded) for (encoded,) in db.execute(query))


def get_metrics(db: sqlite3.Connection, commits: int) -> Metrics:
    operations, agents, unsettled, unknown = db.execute("""
        SELECT (SELECT count(*) FROM operations), (SELECT count(*) FROM agents),
            count(*), count(*) FILTER (WHERE state = 'unknown')
        FROM operations INDEXED BY unsettled WHERE state != 'settled'
    """).fetchone()
    queues = Queues(pending=unsettled - unknown, unknown=unknown)
    return Metrics(Counters(operations, agents, commits=commits), queues)


def find_agent(
    db: sqlite3.Connection, name: str, scope: str = ""
) -> tuple[bytes, str, int] | ErrorInfo:
    """Match `name` as an id, a title, an archived agent's title, a key, then an id prefix."""
    visibility = ownership.build_visibility_sql("agent", scope)
    for condition in (
        "id = :name",
        "title = :name AND NOT archived",
        "title = :name",
        _BY_KEY,
        "id > :name AND id < :name || 'g'",  # ids are hexadecimal
    ):
        key_agent_id = _find_agent_id(db, add_scope(scope, name)) if condition is _BY_KEY else None
        rows: list[tuple[bytes, str, int]]
        query = f"{SELECT_AGENTS} WHERE {condition} AND {visibility} LIMIT {MAX_CANDIDATES + 1}"
        rows = db.execute(
            query, {"name": name, "key_agent_id": key_agent_id, "scope": scope}
        ).fetchall()
        if len(rows) == 1:
            return rows[0]
        if rows:
            agents = [(decode_agent(encoded), key) for encoded, key, _ in rows]
            candidates = [
                (agent.id, agent.title, agent.provider, key if key.startswith(scope) else None)
                for agent, key in agents
            ]
            return make_ambiguous_error("agent", name, candidates)
    return _make_not_found_error(name)


def _make_not_found_error(name: str) -> ErrorInfo:
    return ErrorInfo(
        ErrorCode.AGENT_NOT_FOUND, f"There is no agent {name!r}. See `corral ls --all`."
    )


def _is_awaiting_creation(db: sqlite3.Connection, agent_id: str) -> bool:
    """After a failed creation, a retry with the same id queues behind the pending prompts."""
    query = "SELECT 1 FROM agents WHERE id = ? AND number = 0"
    return bool(db.execute(query, (agent_id,)).fetchone())


def _find_agent_id(db: sqlite3.Connection, key: str) -> str | None:
    operation = _read_operation(db, key)
    return build_operation(operation[0], {}).agent_id if operation else None


def build_agent(db: sqlite3.Connection, encoded: bytes, key: str, archived: int) -> Agent:
    record = decode_agent(encoded)
    conversation = Conversation() if record.conversation.is_fork_source else record.conversation
    query = "SELECT total(input_tokens), total(output_tokens), sum(cost_usd) FROM spending"
    input_tokens, output_tokens, cost_usd = db.execute(
        f"{query} WHERE agent_id = ?", (record.id,)
    ).fetchone()
    result: ResultOrOutcome | None = (db.execute(_SELECT_RESULT, (key,)).fetchone() or (None,))[0]
    return Agent(
        id=record.id,
        title=record.title,
        provider=record.provider,
        status="archived" if archived else "stopped",
        workspace_id=record.workspace_id,
        cwd=record.cwd,
        model=record.model,
        usage=Usage(int(input_tokens), int(output_tokens), cost_usd),
        key=key,
        result=result,
        created_at=record.created_at,
        session_id=conversation.session_id,
        has_history=conversation.has_history,
        sandboxed=record.sandbox is not None,
    )


def add_latest_turn(db: sqlite3.Connection, workspace: Workspace, scope: str) -> Workspace:
    """Give a worktree the first title among its agents, and the result of their latest turn."""
    if workspace.kind != "worktree":
        return workspace
    query = f"""
        SELECT title, key, number FROM agents
        WHERE workspace_id = :id AND {ownership.build_visibility_sql("agent", scope)} ORDER BY rowid
    """
    rows = db.execute(query, {"id": workspace.id, "scope": scope}).fetchall()
    record = find_record(db, max(rows, key=lambda row: row[2])[1]) if rows else None
    if record is None:
        return workspace
    operation = build_operation(record, {})
    return replace(
        workspace,
        title=next((title for title, _, _ in rows if title), None),
        result=operation.result if operation.outcome == "settled" else operation.outcome,
    )


def find_claim(db: sqlite3.Connection, agent_id: str, name: str) -> Claim | None:
    query = """
        SELECT key, claims.fingerprint, record FROM claims JOIN operations USING (key)
        WHERE agent_id = ? AND name = ?
    """
    row = db.execute(query, (agent_id, name)).fetchone()
    if row is None:
        return None
    kinds = ("run", "send" if agent_id else "create")
    phase = next(phase for phase in decode_record(row[2]).phases if phase.kind in kinds)
    return Claim(row[0], row[1], phase)


def _read_operation(
    db: sqlite3.Connection, key: str
) -> tuple[OperationRecord, Reason | None] | None:
    row = db.execute("SELECT record, fence FROM operations WHERE key = ?", (key,)).fetchone()
    return (decode_record(row[0]), row[1]) if row else None


def list_lineage(db: sqlite3.Connection, key: str | None) -> Iterator[str]:
    for _ in range(MAX_LINEAGE):
        if key is None:
            return
        yield key
        row = db.execute("SELECT parent FROM operations WHERE key = ?", (key,)).fetchone()
        key = row[0] if row else None
