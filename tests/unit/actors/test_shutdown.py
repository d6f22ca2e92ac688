"""`daemon stop` waits for as long as proofs keep arriving."""

from corral.actors.gateway.shutdown import DaemonShutdown
from corral.protocol.api.replies import AgentListReply, OperationListReply, OperationReply
from corral.protocol.api.requests import Cancel, Shutdown
from corral.protocol.api.results import Operation
from corral.protocol.messages.base import Send
from corral.protocol.messages.calls import ClientRequest, ClientResponse, ReplyAddress


def start_shutdown(keys):
    machine = DaemonShutdown()
    machine.step(ClientRequest(ReplyAddress("gateway", "name", "call"), Shutdown()), 0)
    operations = tuple(Operation(key=key, outcome="pending") for key in keys)
    machine.step(ClientResponse("", OperationListReply("call", operations=operations)), 0)
    return machine


def reply_to_cancels(machine, **outcomes):
    """Return the keys that are canceled again."""
    for key, outcome in outcomes.items():
        reply = OperationReply("call", operation=Operation(key=key, outcome=outcome))
        effects = machine.step(ClientResponse(key, reply), 0)
    requests = [effect.message.request for effect in effects if isinstance(effect, Send)]
    return [request.key for request in requests if isinstance(request, Cancel)]


def get_unconfirmed_keys(machine):
    effects = machine.step(ClientResponse("", AgentListReply("call", agents=())), 0)
    return effects[0].message.reply.shutdown_result.unconfirmed


def test_pending_keys_are_awaited_again_while_others_settle():
    machine = start_shutdown("abc")
    assert reply_to_cancels(machine, a="settled", b="pending", c="pending") == ["b", "c"]
    assert reply_to_cancels(machine, b="settled", c="pending") == ["c"]
    assert reply_to_cancels(machine, c="settled") == []
    assert get_unconfirmed_keys(machine) == ()


def test_round_without_any_proof_ends_the_wait():
    machine = start_shutdown("ab")
    assert reply_to_cancels(machine, a="settled", b="pending") == ["b"]
    assert reply_to_cancels(machine, b="pending") == []
    assert get_unconfirmed_keys(machine) == ("b",)
