"""The fence of a batch's key."""

from corral.actors.fence.machine import Fence
from corral.protocol.api.requests import Cancel
from corral.protocol.messages.base import GATEWAY, Send, Tick
from corral.protocol.messages.calls import ClientRequest, ReplyAddress
from corral.protocol.messages.instructions import DescendantSettled
from corral.protocol.messages.journal import Loaded, Save, Saved
from corral.protocol.storage.batch_status import BatchStatus
from corral.protocol.storage.records import OperationRecord


def cancel_batch_with_running_task():
    fence, descendants = Fence("b", "boot"), {}
    status = BatchStatus("b", "b", is_active=True, submitted_at=0)
    effects = fence.step(ClientRequest(ReplyAddress(GATEWAY, "name", "call"), Cancel("b")), 1)
    while not fence.can_snapshot():
        if isinstance(effects[-1].message, Save):
            descendants = {"b/a": "working"}
            effects = fence.step(Saved(descendants), 1)
        else:
            record = OperationRecord("b", 1, started_at=0)
            effects = fence.step(Loaded(record, 2, descendants=descendants, batch=status), 1)
    return fence


def list_outcomes(effects):
    sends = [effect for effect in effects if isinstance(effect, Send) and effect.to == GATEWAY]
    return [send.message.reply.operation.outcome for send in sends]


def test_cancel_times_out_while_task_is_stopping():
    assert list_outcomes(cancel_batch_with_running_task().step(Tick(), 100)) == ["pending"]


def test_cancel_waits_while_batch_records_unstarted_tasks():
    fence = cancel_batch_with_running_task()
    fence.step(DescendantSettled("b/a", False), 2)
    assert list_outcomes(fence.step(Tick(), 100)) == []
    assert len(fence.waiters) == 1
