"""The journal's table of merge queues."""

from contextlib import closing

import pytest

from corral.actors.journal import writes
from corral.actors.journal.merge_queues import load_merge_queue, save_merge_queue
from corral.actors.journal.schema import open_journal
from corral.protocol.messages.instructions import Finished
from corral.protocol.messages.journal import Save
from corral.protocol.messages.merges import MergeQueueRecord, MergeReceipt
from corral.protocol.storage.records import SUCCESS, OperationRecord, Phase


@pytest.fixture
def db(tmp_path):
    with closing(open_journal(tmp_path / "journal.db")) as connection:
        yield connection


@pytest.mark.parametrize("stale_revision", [(1, 9.0), (2, 4.0)])
def test_a_delayed_save_does_not_replace_a_later_one(db, stale_revision):
    assert load_merge_queue(db, "q") is None
    latest = MergeQueueRecord("q", "grant", revision=(2, 5.0))
    stale = MergeQueueRecord("q", revision=stale_revision)
    for record in (stale, latest, stale):
        save_merge_queue(db, record)
    assert load_merge_queue(db, "q") == latest


def test_a_save_reports_which_receipts_have_settled_keys(db):
    phases = {"done": Phase("merge", stage="done", completion=SUCCESS), "open": Phase("merge")}
    for number, (key, phase) in enumerate(phases.items(), 1):
        writes.save_operation(db, Save(OperationRecord(key, number, phases=(phase,))))
    receipts = tuple(MergeReceipt(key, Finished(1, "merge", SUCCESS)) for key in phases)
    assert save_merge_queue(db, MergeQueueRecord("q", receipts=receipts)).settled_keys == ("done",)
