"""The cached cost of a tree, against which its budget is checked."""

import random
from contextlib import closing

import pytest
from msgspec.structs import replace

from corral.actors.journal import reads, usage, writes
from corral.actors.journal.schema import open_journal
from corral.protocol.api.results import Usage
from corral.protocol.messages.journal import RecordUsage, Save
from corral.protocol.storage.records import AgentRecord, OperationRecord

AGENT = AgentRecord("agent", "scripted", "acp", "workspace", "/worktree", "ask", 0)
ROOT = OperationRecord("root", 1, budget_usd=1000, budgeted=True)


@pytest.fixture
def db(tmp_path):
    with closing(open_journal(tmp_path / "journal.db")) as db:
        db.execute("BEGIN")
        writes.save_operation(db, Save(ROOT))
        yield db


def save_cost(db, record, cost_usd, turn_index=0):
    change = RecordUsage(1, AGENT, 0, Usage(cost_usd=cost_usd), None, turn_index=turn_index)
    return writes.save_operation(db, Save(record, (change,)))


@pytest.mark.parametrize("seed", range(10))
def test_cached_cost_equals_sum_of_tree(db, seed):
    generator, records = random.Random(seed), [ROOT]
    for number in range(2, 20):
        parent = generator.choice([None, *(record.key for record in records)])
        records.append(OperationRecord(str(number), number, parent=parent, budgeted=bool(parent)))
    writes.save_operation(db, Save(records[1]))  # the attempt that the corrections name
    for _ in range(100):  # a child may be saved before its parent
        record = records[index := generator.randrange(len(records))]
        if index and not record.parent and generator.random() < 0.3:
            record = records[index] = replace(record, corrects="2")
        save_cost(db, record, generator.choice([None, generator.random()]), generator.randrange(2))
        rows = usage.summarize_usage(db, 0, None, "root", "", None)
        expected_usd = 1000 - sum(row.cost_usd or 0 for row in rows)
        assert reads.get_budget_left(db, "root") == pytest.approx(expected_usd, abs=1e-8)


def test_budget_check_does_not_read_earlier_children(db):
    instruction_counts = []

    def count_instruction():
        instruction_counts[-1] += 1

    db.set_progress_handler(count_instruction, 1)
    for number in range(2, 103):
        instruction_counts.append(0)
        saved = save_cost(
            db, OperationRecord(str(number), number, parent="root", budgeted=True), 10
        )
        assert saved.overspent == (("root",) if number == 102 else ())
    assert instruction_counts[-2] < 2 * instruction_counts[2]
