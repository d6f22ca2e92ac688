"""The usage of turns that an agent began itself."""

from contextlib import closing

from msgspec.structs import replace

from corral.actors.journal import reads, writes
from corral.actors.journal.schema import open_journal
from corral.protocol.api.results import Usage
from corral.protocol.messages.journal import RecordUsage, Save
from corral.protocol.storage.records import AgentRecord, OperationRecord

AGENT = AgentRecord("first", "scripted", "acp", "workspace", "/worktree", "ask", 0)


def test_bills_of_fallback_chain_with_equal_index_count_once_each(tmp_path):
    record = OperationRecord("key", 1, budget_usd=10)
    with closing(open_journal(tmp_path / "journal.db")) as db:
        for agent_id, cost_usd in [("first", 1), ("second", 2), ("first", 3), ("second", 4)]:
            agent, usage = replace(AGENT, id=agent_id), Usage(cost_usd=cost_usd)
            change = RecordUsage(1, agent, 0, usage, None, bill_index=7)
            writes.save_operation(db, Save(record, (change,)))
        assert reads.get_budget_left(db, "key") == 3
