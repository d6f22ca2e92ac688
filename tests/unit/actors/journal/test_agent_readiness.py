"""When the journal lets a prompt go straight to an agent."""

from contextlib import closing

import pytest

from corral.actors.journal import reads, workspaces, writes
from corral.actors.journal.schema import open_journal
from corral.protocol.api.errors import ErrorCode
from corral.protocol.messages.journal import AddAgent, Load, Save, UseAgent
from corral.protocol.messages.workspaces import Checkout, SaveWorkspace, WorkspaceRecord
from corral.protocol.storage.records import AgentRecord, OperationRecord

AGENT = AgentRecord("agent", "scripted", "acp", "workspace", "/worktree", "ask", 0)
RECORD = OperationRecord("key", 1)


@pytest.fixture
def db(tmp_path):
    with closing(open_journal(tmp_path / "journal.db")) as connection:
        yield connection


def test_prompt_does_not_overtake_creation_of_its_agent(db):
    query = Load("other", agent=AGENT.id, to_prompt=True)
    writes.save_operation(db, Save(RECORD, (AddAgent(AGENT),)))
    assert reads.load_key(db, query, 2).missing.code == ErrorCode.AGENT_NOT_FOUND
    writes.save_operation(db, Save(RECORD, (UseAgent(AGENT.id, 1),)))
    assert reads.load_key(db, query, 2).agent == AGENT


@pytest.mark.parametrize("setup", ["", "make"])
def test_interrupted_setup_is_finished_before_a_prompt(db, setup):
    checkout = Checkout(AGENT.cwd, "branch", "/repo/.git", setup=setup)
    record = WorkspaceRecord(AGENT.workspace_id, AGENT.cwd, 0, "active", checkout)
    workspaces.save_workspace(db, SaveWorkspace(record))
    assert workspaces.needs_preparation(db, AGENT) == bool(setup)
