"""The selected agent's log and diff."""

import asyncio
from contextlib import suppress
from time import monotonic

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.content import Content
from textual.timer import Timer

from corral import render
from corral.client.asynchronous import AsyncClient
from corral.protocol.api.errors import CorralError
from corral.protocol.api.results import Agent, Event
from corral.render import format_one_line
from corral.top.pager import MAX_CHARS, Pager
from corral.top.tree import is_active

_DEBOUNCE_S = 0.05  # a held arrow key must not send a request for each agent
_FRAME_INTERVAL_S = 0.1
_DIFF_INTERVAL_S = 1.0
_IDLE_RATIO = 4  # in a large repository, git runs for a fifth of the time at most
_LOG_STYLES = {"[permission": "yellow", "[tool failed": "red", "[turn ": "cyan", "[": "dim"}
_DIFF_STYLES = {
    "diff ": "bold",
    "+++ ": "dim",
    "--- ": "dim",
    "+": "green",
    "-": "red",
    "@@": "cyan",
}


class AgentDetails(Horizontal):
    def __init__(self, client: AsyncClient) -> None:
        super().__init__()
        self.log_pane = Pager(_LOG_STYLES, "log", follows_end=True)
        self.diff_pane = Pager(_DIFF_STYLES, "diff")
        self._client = client
        self._agent: Agent | None = None
        self._pending_text = ""
        self._next_frame: Timer | None = None
        self._may_have_events = asyncio.Event()
        self._may_have_changes = asyncio.Event()

    def compose(self) -> ComposeResult:
        yield self.log_pane
        yield self.diff_pane

    def follow_agent(self, agent: Agent | None, branch: str | None) -> None:
        previous, self._agent = self._agent, agent
        location = agent and format_one_line(branch or agent.cwd)
        self.diff_pane.border_title = Content(f"Diff of {location}" if agent else "Diff")
        if (previous and previous.id) != (agent and agent.id):
            self.workers.cancel_node(self)
            self._pending_text = ""
            self.log_pane.set_text("")
            self.diff_pane.set_text("")
            self.log_pane.border_title = Content(f"Log of {agent.id}" if agent else "Log")
            if agent:
                self.run_worker(self._follow_log(agent.id))
                self.run_worker(self._follow_diff(agent.workspace_id or ""))
        if agent and (agent != previous or is_active(agent)):
            self._may_have_events.set()
        if _is_working(agent) != _is_working(previous):
            self._may_have_changes.set()

    def toggle_diff(self) -> None:
        self.toggle_class("with-diff")
        self._may_have_changes.set()

    async def _follow_log(self, agent_id: str) -> None:
        await asyncio.sleep(_DEBOUNCE_S)
        transcript, after = render.Transcript(), 0
        while True:
            self._may_have_events.clear()
            with suppress(CorralError):  # the summary line reports an unavailable daemon
                async for events in self._client.event_batches(agent_id, after, follow=True):
                    after = events[-1].seq
                    if any(event.type in ("tool_result", "turn_ended") for event in events):
                        self._may_have_changes.set()
                    text = "".join(map(transcript.format_event, filter(_is_displayed, events)))
                    self._pending_text = (self._pending_text + text)[-MAX_CHARS:]
                    if not self._next_frame:
                        self._next_frame = self.set_timer(_FRAME_INTERVAL_S, self._flush_log)
                    if len(text) < MAX_CHARS:  # caught up: let events accumulate
                        await asyncio.sleep(_FRAME_INTERVAL_S)
            await self._may_have_events.wait()

    def _flush_log(self) -> None:
        self.log_pane.append_text(self._pending_text)
        self._pending_text, self._next_frame = "", None

    async def _follow_diff(self, workspace_id: str) -> None:
        await asyncio.sleep(4 * _DEBOUNCE_S)
        while True:
            self._may_have_changes.clear()
            if self.has_class("with-diff"):
                started_at, was_working = monotonic(), _is_working(self._agent)
                text = await self._fetch_diff(workspace_id)
                if text != self.diff_pane.text:
                    self.diff_pane.set_text(text)
                await asyncio.sleep(max(_DIFF_INTERVAL_S, _IDLE_RATIO * (monotonic() - started_at)))
                if was_working:  # no event reports what a tool call or a command writes meanwhile
                    continue
            await self._may_have_changes.wait()

    async def _fetch_diff(self, workspace_id: str) -> str:
        try:
            patch = (await self._client.workspace_diff(workspace_id)).patch
        except CorralError as error:
            return error.message
        if len(patch) > MAX_CHARS:
            return f"{patch[:MAX_CHARS]}\n\nSee the rest with: corral workspace diff {workspace_id}"
        return patch or "No changes."


def _is_working(agent: Agent | None) -> bool:
    return agent is not None and agent.status in ("running", "needs_input", "cancelling")


def _is_displayed(event: Event) -> bool:
    is_routine = event.type == "tool_result" and event.status == "completed"
    return not is_routine and event.type not in ("status", "usage")
