"""Stops the daemon: cancels every pending key, stops every agent, and only then exits.

It sends the same requests as a client, so each stop is equally durable and equally proven.
"""

from typing import Literal, assert_never

from msgspec import field

from corral.actors.runtime.state_machine import StateMachine
from corral.protocol.api.replies import (
    AgentListReply,
    OperationListReply,
    OperationReply,
    Reply,
    ShutdownReply,
    ShutdownResult,
)
from corral.protocol.api.requests import Cancel, Control, ListAgents, ListOperations, Shutdown
from corral.protocol.messages.base import GATEWAY, JOURNAL, SHUTDOWN, PeerUp, get_fence_address
from corral.protocol.messages.calls import ClientRequest, ClientResponse, Quit, ReplyAddress
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import GracePeriods

ShutdownEvent = ClientRequest | ClientResponse | PeerUp


class DaemonShutdown(StateMachine):
    """Each stage lists its work, then sends rounds of stop requests while they make progress."""

    requesters: list[ReplyAddress] = field(default_factory=list, name="askers")
    grace_periods: GracePeriods = field(default=GracePeriods(), name="graces")
    stage: Literal["operations", "agents"] = "operations"
    # The keys of this round that have no reply yet. None until the stage's listing has arrived.
    awaited_keys: Unredacted[set[str] | None] = field(default=None, name="awaited")
    unconfirmed: Unredacted[list[str]] = field(default_factory=list)
    unaccounted: Unredacted[list[str]] = field(default_factory=list)
    round_requests: list[Cancel | Control] = field(default_factory=list)
    # The keys of this round whose reply had the outcome `pending`.
    pending_keys: Unredacted[list[str]] = field(default_factory=list)

    def handle_event(self, event: ShutdownEvent) -> None:
        match event:
            case ClientRequest():
                self._handle_shutdown_request(event)
            case ClientResponse(key, reply):
                self._handle_response(key, reply)
            case PeerUp():
                if self.stage == "agents" and self.awaited_keys is None:
                    self._send_request(JOURNAL, "", ListAgents(all=True))
            case _:
                assert_never(event)

    def _handle_shutdown_request(self, event: ClientRequest) -> None:
        if isinstance(event.request, Shutdown) and event.request.keep_agents:
            return self._send_result([event.reply_to], ShutdownResult())
        self.requesters.append(event.reply_to)
        self.grace_periods = event.grace_periods
        if len(self.requesters) == 1:
            self._send_request(JOURNAL, "", ListOperations(0))

    def _handle_response(self, key: str, reply: Reply) -> None:
        if not self.requesters:  # a second reply to a resent listing
            self.stop()
            return
        if self.awaited_keys is None:
            self._handle_listing(reply)
        elif key in self.awaited_keys:
            self.awaited_keys.remove(key)
            self._record_outcome(key, reply)
        if not self.awaited_keys:
            self._finish_round()

    def _handle_listing(self, reply: Reply) -> None:
        operations = reply.operations if isinstance(reply, OperationListReply) else ()
        agents = reply.agents if isinstance(reply, AgentListReply) else ()
        # Without a `rung`, no stop escalation is in progress that could still prove the exit.
        self.unaccounted += [
            agent.id for agent in agents if agent.status == "quarantined" and not agent.rung
        ]
        cancels = [
            Cancel(operation.key) for operation in operations if operation.outcome == "pending"
        ]
        stops = [
            Control(f"shutdown-{self.requesters[0].name}-{agent.id}", "stop", agent.id)
            for agent in agents
            if agent.keeper_pid
        ]
        self._start_round([*cancels, *stops])

    def _record_outcome(self, key: str, reply: Reply) -> None:
        if not isinstance(reply, OperationReply):
            self.unconfirmed.append(key)
        elif reply.operation.outcome == "pending":
            self.pending_keys.append(key)
        elif self.stage == "agents" and reply.operation.outcome == "unknown":
            self.unaccounted.append(reply.operation.agent_id or key)

    def _start_round(self, requests: list[Cancel | Control]) -> None:
        self.round_requests, self.pending_keys = requests, []
        self.awaited_keys = {request.key for request in requests}
        for request in requests:
            self._send_request(get_fence_address(request.key), request.key, request)

    def _finish_round(self) -> None:
        # With many agents, some proofs arrive after their waiter's timeout. So repeat the
        # pending requests for as long as each round settles at least one.
        if 0 < len(self.pending_keys) < len(self.round_requests):
            keys = set(self.pending_keys)
            self._start_round([request for request in self.round_requests if request.key in keys])
            return
        self.unconfirmed += self.pending_keys
        self.round_requests, self.pending_keys = [], []
        if self.stage == "operations":
            self.stage, self.awaited_keys = "agents", None
            self._send_request(JOURNAL, "", ListAgents(all=True))
        else:
            result = ShutdownResult(tuple(self.unconfirmed), tuple(self.unaccounted))
            self._send_result(self.requesters, result)
            self.stop()

    def _send_result(self, requesters: list[ReplyAddress], result: ShutdownResult) -> None:
        self.effects += [reply_to.make_reply(ShutdownReply, result) for reply_to in requesters]
        self.send(GATEWAY, Quit(confirmed=not result.unconfirmed))

    def _send_request(
        self, to: str, reply_name: str, request: ListOperations | ListAgents | Cancel | Control
    ) -> None:
        reply_to = ReplyAddress(SHUTDOWN, reply_name, self.requesters[0].call)
        self.send(to, ClientRequest(reply_to, request, self.grace_periods, shutting_down=True))
