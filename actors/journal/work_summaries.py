"""What was done in a worktree, from the operations of its agents."""

import sqlite3

import msgspec

from corral.actors.journal.ownership import build_visibility_sql
from corral.protocol.storage.records import (
    MAX_EXCERPT_CHARS,
    AgentRecord,
    OperationRecord,
    Phase,
    WorkSummary,
)

_decode_agent = msgspec.json.Decoder(AgentRecord).decode
_decode_operation = msgspec.json.Decoder(OperationRecord).decode

_AGENT_IDS = "SELECT id FROM agents WHERE workspace_id = :id"
# Each prompt holds a claim on its agent.
_SELECT_OPERATIONS = f"""
    SELECT record FROM operations
    WHERE key IN (SELECT key FROM claims WHERE agent_id IN ({_AGENT_IDS})) ORDER BY number
"""
_SELECT_COST = f"SELECT sum(cost_usd) FROM spending WHERE agent_id IN ({_AGENT_IDS})"


def summarize_work(db: sqlite3.Connection, workspace_id: str) -> WorkSummary:
    """The task is the first prompt, the answer the first success, and the check the latest."""
    parameters = {"id": workspace_id}
    records = (_decode_operation(row[0]) for row in db.execute(_SELECT_OPERATIONS, parameters))
    turns = [
        (record.key, phase)
        for record in records
        for phase in record.phases
        if phase.kind in ("run", "send") and phase.target.workspace_id == workspace_id
    ]
    if not turns:
        return WorkSummary()
    agent_turns = [(key, phase) for key, phase in turns if not _is_command(phase.agent)]
    key, task = (agent_turns or turns)[0]
    completions = (phase.completion for _, phase in agent_turns if _has_succeeded(phase))
    answer = next((item.text for item in completions if item and item.text), "")
    checked = next((phase for _, phase in reversed(turns) if phase.check), task)
    return WorkSummary(
        key,
        task.agent.title if task.agent else None,
        task.prompt_excerpt,
        answer[:MAX_EXCERPT_CHARS],
        checked.check,
        _has_succeeded(checked),
        db.execute(_SELECT_COST, parameters).fetchone()[0],
        checked.target.cwd,
    )


def find_latest_agent(db: sqlite3.Connection, workspace_id: str, scope: str) -> AgentRecord | None:
    """Return the workspace's most recently used agent that is no plain command."""
    query = f"""
        SELECT record FROM agents
        WHERE workspace_id = :id AND {build_visibility_sql("agent", scope)} ORDER BY number DESC
    """
    rows = db.execute(query, {"id": workspace_id, "scope": scope}).fetchall()
    agents = (_decode_agent(encoded) for (encoded,) in rows)
    return next((agent for agent in agents if not _is_command(agent)), None)


def _is_command(agent: AgentRecord | None) -> bool:
    return agent is not None and agent.provider == "exec"


def _has_succeeded(phase: Phase) -> bool:
    return phase.completion is not None and phase.completion.result == "succeeded"
