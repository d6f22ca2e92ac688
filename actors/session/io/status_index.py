"""The I/O actor that adds live session status to agent queries, and serves long polls."""

import functools
import os
from collections import OrderedDict, defaultdict
from typing import assert_never

from msgspec.structs import replace

from corral.actors.keeper.process_tree import list_descendants
from corral.actors.runtime.interfaces import ActorContext, IOActor
from corral.actors.session.messages import (
    ConversationReserved,
    Postponed,
    ReserveConversation,
    SessionStopped,
    SessionView,
    ViewUpdated,
)
from corral.protocol.api.replies import AgentListReply, AgentReply, RevisionReply
from corral.protocol.api.requests import AwaitChange, Drive, ListAgents, Permit, ReadEvents
from corral.protocol.api.results import Agent
from corral.protocol.messages.base import GATEWAY, JOURNAL, get_session_address
from corral.protocol.messages.calls import (
    ClientRequest,
    DescribeAgents,
    EventsReadable,
    QueueHead,
    ReplyAddress,
)

FOLLOW_TIMEOUT_S = 1.0
RETRY_INTERVAL_S = 0.05
WATCH_TIMEOUT_S = 2.0
_MAX_STOPPED_VIEWS = 256

type _SessionMessage = ViewUpdated | SessionStopped | Postponed | ReserveConversation


class StatusIndex(IOActor):
    def __init__(self, context: ActorContext) -> None:
        self._context = context
        self._views: dict[str, SessionView] = {}
        # A session stops shortly before the fence of its last turn leaves the agent's queue.
        self._stopped_views: OrderedDict[str, SessionView] = OrderedDict()
        self._readers: dict[str, set[str]] = defaultdict(set)  # reply address names, by agent
        self._resuming_ids: set[str] = set()  # hold a reservation until their session stops
        self._revision: str | None = None  # None until a client sees the latest change
        self._watchers: set[ReplyAddress] = set()
        self._queries: list[DescribeAgents] = []

    def handle(self, message: _SessionMessage | DescribeAgents | ClientRequest) -> None:
        match message:
            case ViewUpdated(agent_id, view):
                previous, self._views[agent_id] = self._views.get(agent_id), view
                if self._revision and (previous is None or replace(previous, seq=view.seq) != view):
                    self._invalidate_revision()
                if agent_id in self._readers and (previous is None or view.seq > previous.seq):
                    for reply_to in list(self._readers[agent_id]):
                        self._wake_reader(agent_id, reply_to)
            case SessionStopped(agent_id) if agent_id in self._views:
                self._resuming_ids.discard(agent_id)
                self._stopped_views[agent_id] = self._views.pop(agent_id)
                if len(self._stopped_views) > _MAX_STOPPED_VIEWS:
                    self._stopped_views.popitem(last=False)
            case SessionStopped():
                pass  # it never published a view
            case ReserveConversation(agent_id):
                self._context.send(
                    get_session_address(agent_id), self._reserve_conversation(message)
                )
            case Postponed(query):  # start over at the journal: the turn may be canceled by then
                retry = functools.partial(
                    self._context.send, JOURNAL, ClientRequest(query.reply_to, query.request)
                )
                self._context.call_at(self._context.clock.now() + RETRY_INTERVAL_S, retry)
            case ClientRequest():
                agent_ids = (*self._views, *self._stopped_views)
                self._context.send(JOURNAL, replace(message, session_agent_ids=agent_ids))
            case DescribeAgents(request=ReadEvents() as request):
                self._register_reader(message, request)
            case DescribeAgents(request=AwaitChange(revision)):
                self._register_watcher(message.reply_to, revision)
            case DescribeAgents(request=Permit() | Drive()):
                self._context.send(get_session_address(message.agents[0].id), message)
            case DescribeAgents():
                self._queries.append(message)
            case _:
                assert_never(message)

    def flush(self) -> None:
        """Reply to queries last, so that each reply reflects the instructions that preceded it."""
        while self._queries:
            self._reply_to_query(self._queries.pop(0))

    def _reserve_conversation(self, request: ReserveConversation) -> ConversationReserved:
        """Equal session ids conflict only if one was adopted: each process may count from 1."""
        for agent_id, view in self._views.items():
            is_same = view.session_id == request.session_id and (view.adopted or request.adopted)
            is_open = view.keeper or view.status == "quarantined" or agent_id in self._resuming_ids
            if is_same and is_open and agent_id != request.agent_id:
                return ConversationReserved(agent_id)
        self._resuming_ids.add(request.agent_id)
        return ConversationReserved()

    def _reply_to_query(self, query: DescribeAgents) -> None:
        agents = [
            self._add_live_status(agent, query.queue_heads.get(agent.id)) for agent in query.agents
        ]
        if isinstance(query.request, ListAgents):
            hidden_ids = {agent_id for agent_id, view in self._views.items() if view.hidden}
            reply = query.reply_to.make_reply(
                AgentListReply, tuple(agent for agent in agents if agent.id not in hidden_ids)
            )
        else:
            reply = query.reply_to.make_reply(AgentReply, agents[0])
        self._context.send(reply.to, reply.message)

    def _add_live_status(self, agent: Agent, queue_head: QueueHead | None) -> Agent:
        view = self._views.get(agent.id) or self._stopped_views.get(agent.id)
        if view and view.status != "stopped":
            keeper = view.keeper
            pids = tuple(
                pid
                for root in filter(None, (keeper, *view.auxiliary_keepers))
                for pid in list_descendants(root.pid, root.start_ticks)
            )
            agent = replace(
                agent,
                status=view.status,
                pids=pids,
                session_id=view.session_id,
                rung=view.stop_level,
                containment=keeper.containment if keeper else None,
                keeper_pid=keeper.pid if keeper else None,
                questions=view.questions,
                tool=view.tool,
                turn_usage=view.turn_usage,
            )
        if queue_head is None or agent.status not in ("stopped", "archived", "idle"):
            return agent
        if queue_head.retry_at is not None:
            return replace(agent, status="waiting", retry_at=queue_head.retry_at)
        if not queue_head.admitted:  # also a follow-up, which has the number of a finished turn
            return replace(agent, status="queued")
        is_finished = view and queue_head.number <= view.finished
        return agent if is_finished else replace(agent, status="starting")

    def _register_watcher(self, reply_to: ReplyAddress, revision: str) -> None:
        self._watchers.add(reply_to)
        if revision == self._revision:
            deadline = self._context.clock.now() + WATCH_TIMEOUT_S
            self._context.call_at(deadline, functools.partial(self._reply_to_watcher, reply_to))
        else:
            self._reply_to_watcher(reply_to)

    def _invalidate_revision(self) -> None:
        self._revision = None
        for reply_to in list(self._watchers):
            self._reply_to_watcher(reply_to)

    def _reply_to_watcher(self, reply_to: ReplyAddress) -> None:
        if reply_to in self._watchers:
            self._watchers.remove(reply_to)
            self._revision = self._revision or os.urandom(8).hex()  # new after a restart too
            reply = reply_to.make_reply(RevisionReply, self._revision)
            self._context.send(reply.to, reply.message)

    def _register_reader(self, query: DescribeAgents, request: ReadEvents) -> None:
        agent_id, reply_to = query.agents[0].id, query.reply_to.name
        view = self._views.get(agent_id)
        is_active = view is not None or agent_id in query.queue_heads
        latest_view = view or self._stopped_views.get(agent_id)
        is_caught_up = latest_view is None or latest_view.seq <= request.after
        if request.follow and is_active and is_caught_up:
            self._readers[agent_id].add(reply_to)
            deadline = self._context.clock.now() + FOLLOW_TIMEOUT_S
            self._context.call_at(
                deadline, functools.partial(self._wake_reader, agent_id, reply_to)
            )
        else:
            self._context.send(GATEWAY, EventsReadable(reply_to, agent_id, is_active))

    def _wake_reader(self, agent_id: str, reply_to: str) -> None:
        if reply_to in self._readers.get(agent_id, ()):
            self._readers[agent_id].remove(reply_to)
            if not self._readers[agent_id]:
                del self._readers[agent_id]
            self._context.send(GATEWAY, EventsReadable(reply_to, agent_id, True))
