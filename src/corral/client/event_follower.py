"""Follows one key's turns through its agents' event logs, while another call waits for it."""

import time
from collections.abc import Awaitable

from msgspec.structs import replace

from corral.client.pending_calls import DaemonExitedError, PendingCalls
from corral.protocol.api.codec import Decoder
from corral.protocol.api.replies import AgentReply, OperationReply, Page, PageReply, Reply
from corral.protocol.api.requests import Inspect, ReadEvents, Request, ShowAgent
from corral.protocol.api.results import Agent, Event, Operation
lazy from corral.client.options import OnEvent
lazy from corral.protocol.storage import event_log

_FIRST_RETRY_S = 0.004
_MAX_RETRY_S = 0.25
_event_decoder = Decoder(list[Event])


def decode_events(page: Page) -> list[Event]:
    return _event_decoder.decode(bytes(page.events))


class EventFollower:
    def __init__(self, calls: PendingCalls, key: str, on_event: OnEvent) -> None:
        self._calls = calls
        self._key = key
        self._on_event = on_event
        self._start_time = time.time()
        self._retry_s = _FIRST_RETRY_S
        self._agent_id: str | None = None  # whose log `_cursor` refers to
        self._next_agent_id: str | None = None  # a fallback's, followed after the rest of that log
        self._cursor = 0
        self._since = 0.0  # earlier turns need not be read
        self._deferred_events: list[Event] = []
        self._open_turn_key: str | None = None
        self._has_seen_turn = False
        self._is_caught_up = False  # the latest page was empty, and the key has no open turn
        self._retry_at: float | None = None  # as last emitted
        self.has_seen_pending = False
        self._send_request(Inspect(key))

    async def handle_reply(self, reply: Reply) -> None:
        """Handle the reply to this follower's last request, and send the next request."""
        match reply:
            case OperationReply(operation=operation) if operation.outcome == "pending":
                self.has_seen_pending = True
                if operation.agent_id:
                    self._since = operation.started_at or 0
                    self._agent_id = self._agent_id or operation.agent_id
                    if operation.agent_id != self._agent_id:
                        self._next_agent_id = operation.agent_id
                    elif operation.retry_at != self._retry_at and self._is_caught_up:
                        await self._emit_wait_status(operation, operation.agent_id)
                    return self._request_events(self._agent_id)
            case PageReply(page=page):
                events = decode_events(page)
                if any(map(self._is_recent_stop_level, events)):
                    self._deferred_events = events  # until ShowAgent returns the live pids
                    return self._send_request(ShowAgent(page.agent_id))
                await self._emit_events(events)
                self._is_caught_up = not (events or self._open_turn_key == self._key)
                if page.more and self._is_caught_up:  # it may be waiting for an outage to end
                    return self._send_request(Inspect(self._key))
                if page.more:
                    return self._request_events(page.agent_id)
            case AgentReply(agent=agent):
                events = [self._add_pids(event, agent) for event in self._deferred_events]
                await self._emit_events(events)
                return self._request_events(agent.id)
        if self._next_agent_id:
            self._switch_agent(agent_id := self._next_agent_id)
            return self._request_events(agent_id)
        # The key has no agent yet, or the agent no process.
        self._send_request(Inspect(self._key), delay_s=self._retry_s)
        self._retry_s = min(self._retry_s * 2, _MAX_RETRY_S)

    async def drain_events(self, agent_id: str, since: float) -> None:
        """Emit the remaining events of an operation that has ended with the agent `agent_id`."""
        for later_agent_id in dict.fromkeys((self._agent_id, self._next_agent_id, agent_id)):
            if later_agent_id:
                if later_agent_id != self._agent_id:
                    self._switch_agent(later_agent_id)
                await self._drain_log(later_agent_id, since)

    def _switch_agent(self, agent_id: str) -> None:
        self._agent_id, self._next_agent_id, self._cursor = agent_id, None, 0
        self._open_turn_key, self._has_seen_turn = None, False

    async def _drain_log(self, agent_id: str, since: float) -> None:
        while not (self._has_seen_turn and self._open_turn_key not in (None, self._key)):
            events, has_more = await self._read_page(
                ReadEvents(agent_id, self._cursor, since=since)
            )
            await self._emit_events(events)
            if not has_more:
                return

    async def _read_page(self, request: ReadEvents) -> tuple[list[Event], bool]:
        try:
            self._calls.send_request(request)
            while (response := await self._calls.receive_reply())[0] is not request:
                pass
        except DaemonExitedError:  # the log is complete, so read the file directly
            log_path = self._calls.daemon.home.get_event_log_path(request.agent)
            lines, has_more = event_log.read_page(log_path, request.after, request.since)
            return _event_decoder.decode(b"[%b]" % b",".join(lines)), has_more
        if isinstance(reply := response[1], PageReply):
            return decode_events(reply.page), reply.page.more
        return [], False

    def _request_events(self, agent_id: str) -> None:
        follow = self._next_agent_id is None
        self._send_request(ReadEvents(agent_id, self._cursor, follow, self._since))

    def _send_request(self, request: Request, delay_s: float = 0) -> None:
        self.pending_request = request  # it identifies the reply if followers share `calls`
        self._calls.send_request(request, delay_s=delay_s)

    def _is_recent_stop_level(self, event: Event) -> bool:
        return event.status == "cancelling" and event.time >= self._start_time

    def _add_pids(self, event: Event, agent: Agent) -> Event:
        if not (self._is_recent_stop_level(event) and event.data):
            return event
        return replace(event, data={"pids": list(agent.pids)} | event.data)

    async def _emit_events(self, events: list[Event]) -> None:
        for event in events:
            self._cursor = event.seq
            if self._is_relevant(event):
                result = self._on_event(event)
                if result is not None and isinstance(result, Awaitable):
                    await result

    async def _emit_wait_status(self, operation: Operation, agent_id: str) -> None:
        """No log has this event: an agent that waits has no session to write one."""
        self._retry_at = operation.retry_at
        event = Event(self._cursor, agent_id, "status", time.time(), status="starting")
        if operation.retry_at:
            text = operation.error.message if operation.error else None
            data = {"retry_at": operation.retry_at, "provider": operation.provider}
            event = replace(event, status="waiting", text=text, data=data)
        if isinstance(result := self._on_event(event), Awaitable):
            await result

    def _is_relevant(self, event: Event) -> bool:
        """Between turns, the agent is starting or stopping: relevant if it is recent."""
        if event.type == "turn_started":
            self._open_turn_key = event.key or ""
            self._has_seen_turn |= event.key == self._key
            self._retry_at = None
        elif event.type == "turn_ended":
            if (event.key or "") == self._open_turn_key:
                self._open_turn_key = None
            return event.key == self._key
        if self._open_turn_key is None:
            return event.type in ("status", "log") and event.time >= self._start_time
        return self._open_turn_key == self._key
