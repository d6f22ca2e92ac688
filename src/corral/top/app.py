"""The dashboard's screen, dialogs and key bindings."""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable
from typing import ClassVar, Literal

import msgspec
from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup
from textual.screen import ModalScreen
from textual.widgets import Footer, Input, Static

from corral import render
from corral.client.asynchronous import AsyncClient
from corral.protocol.api.errors import CorralError
from corral.protocol.api.results import Agent, Operation
from corral.render import escape_control_characters, format_one_line
from corral.top.details import AgentDetails
from corral.top.model import DashboardModel
from corral.top.table import AgentTable
from corral.top.tree import TreeRow, is_active

_RETRY_DELAY_S = 1.0
_WIDE_LAYOUT_COLUMNS = 110  # from this width, the diff fits beside the log
_MAX_PERMISSION_TITLE_CHARS = 2000


class ConfirmDialog(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "dismiss(True)"),
        Binding("escape", "dismiss(False)"),
    ]

    def __init__(self, prompt: str) -> None:
        super().__init__()
        self._prompt = prompt

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog"):
            yield Static(format_one_line(self._prompt), markup=False)
            yield Static("Enter confirms, and Escape goes back.", classes="hint")


class InputDialog(ModalScreen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss(None)")]

    def __init__(self, prompt: str) -> None:
        super().__init__()
        self._prompt = prompt

    def compose(self) -> ComposeResult:
        with VerticalGroup(classes="dialog"):
            yield Static(format_one_line(self._prompt), markup=False)
            yield Input()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip())


class DashboardApp(App[None]):
    TITLE = "corral top"
    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (_WIDE_LAYOUT_COLUMNS, "wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "permit('allow')", "Allow"),
        Binding("n", "permit('deny')", "Deny"),
        Binding("w", "next_waiting", "Next waiting"),
        Binding("m", "send", "Send"),
        Binding("i", "interrupt", "Interrupt"),
        Binding("s", "stop", "Stop"),
        Binding("c", "cancel", "Cancel"),
        Binding("M", "merge", "Merge"),
        Binding("X", "discard", "Discard"),
        Binding("d", "toggle_diff", "Diff"),
        Binding("a", "toggle_ended", "Active/all"),
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, client: AsyncClient) -> None:
        # Under NO_COLOR, Textual renders in greys unless ansi_color is set.
        super().__init__(ansi_color=bool(os.environ.get("NO_COLOR")))
        self.table = AgentTable()
        self.details = AgentDetails(client)
        self.summary = Static(id="summary", markup=False)
        self.permission_label = Static(id="permission", markup=False)
        self._client = client
        self._rows: list[TreeRow] = []
        self._hides_ended = False
        self._action_states: tuple[bool | None, ...] = ()

    def compose(self) -> ComposeResult:
        yield from (self.summary, self.table, self.permission_label, self.details)
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self.details.set_class(self.size.width >= _WIDE_LAYOUT_COLUMNS, "with-diff")
        self._watch_agents()

    @work
    async def _watch_agents(self) -> None:
        model = DashboardModel(self._client)
        while True:
            try:
                async for rows in model.watch_rows():
                    if rows != self._rows:
                        self._show_rows(rows)
                    _update_label(self.summary, _format_summary(rows))
            except CorralError as error:
                _update_label(self.summary, Text(format_one_line(error.message), "bold red"))
                await asyncio.sleep(_RETRY_DELAY_S)

    def _show_rows(self, rows: list[TreeRow]) -> None:
        self._rows = rows
        self.table.set_rows([row for row in rows if row.active_count or not self._hides_ended])

    def on_agent_table_changed(self) -> None:
        row, agent = self.table.selected, self._selected_agent
        self.details.follow_agent(agent, row.operation.branch if row else None)
        self.permission_label.display = bool(agent and agent.questions)
        if agent and agent.questions:
            title = render.truncate_text(agent.questions[0].title, _MAX_PERMISSION_TITLE_CHARS)
            details = msgspec.to_builtins(agent.questions[0].details)
            lines = [
                f"Allow {format_one_line(title)}? [y/n]",
                *render.format_permission_details(details),
            ]
            _update_label(self.permission_label, Text("\n".join(lines)))
        actions = ("permit", "next_waiting", "send", "interrupt", "stop", "cancel", "merge")
        action_states = tuple(self.check_action(action, ()) for action in actions)
        if action_states != self._action_states:  # this rebuilds the footer, which is slow
            self._action_states = action_states
            self.refresh_bindings()

    @property
    def _selected_agent(self) -> Agent | None:
        return self.table.selected.agent if self.table.selected else None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        """False hides a key, and None dims it."""
        row, agent = self.table.selected, self._selected_agent
        match action:
            case "permit":
                return bool(agent and agent.questions)
            case "next_waiting":
                return any(map(_is_waiting, self.table.rows))
            case "send":
                return bool(agent) or None
            case "interrupt" | "stop":
                return bool(agent and is_active(agent)) or None
            case "cancel":
                return bool(row and row.active_count) or None
            case "merge" | "discard":
                return bool(agent and row and row.operation.branch)
        return True

    def action_permit(self, answer: Literal["allow", "deny"]) -> None:
        if (agent := self._selected_agent) and agent.questions:
            self._run_request(self._client.permit(agent.id, answer, request=agent.questions[0].id))

    def action_next_waiting(self) -> None:
        rows, cursor = self.table.rows, self.table.cursor
        indexes = [index for index, row in enumerate(rows) if _is_waiting(row)] or [cursor]
        self.table.select_row(next((index for index in indexes if index > cursor), indexes[0]))

    @work
    async def action_send(self) -> None:
        if (row := self.table.selected) and row.agent:
            prompt = f"Send to {row.name}. It steers a running turn, or else is the next prompt."
            if text := await self.push_screen_wait(InputDialog(prompt)):
                self._run_request(self._client.drive(row.id, f"{text}\n"), f"Sent to {row.name}.")

    def action_interrupt(self) -> None:
        if row := self.table.selected:
            self._run_request(self._client.interrupt(row.id), f"Interrupted {row.name}.")

    @work
    async def action_stop(self) -> None:
        if (row := self.table.selected) and await self._request_confirmation(f"Stop {row.name}?"):
            self._run_request(self._client.stop(row.id), f"Stopped {row.name}.")

    @work
    async def action_cancel(self) -> None:
        if row := self.table.selected:
            key = row.operation.key
            if await self._request_confirmation(f"Cancel {key} and its children permanently?"):
                self._run_request(self._client.cancel(key), f"Canceled {row.name}.")

    @work
    async def action_merge(self) -> None:
        if (row := self.table.selected) and row.agent:
            prompt = f"Check {row.operation.branch}, and merge it into the branch it was made from?"
            if await self._request_confirmation(prompt):
                self.notify(format_one_line(f"Merging {row.name}."), markup=False)
                self._run_request(self._merge_worktree(row.agent), f"Merged {row.name}.")

    async def _merge_worktree(self, agent: Agent) -> Operation:
        (operation,) = await self._client.merge(agent.workspace_id, wait=False)
        return await self._wait_for_success(operation)

    @work
    async def action_discard(self) -> None:
        if (row := self.table.selected) and row.agent:
            prompt = (
                f"Delete the worktree of {row.operation.branch} permanently, with any unmerged "
                "work? Its agents are stopped."
            )
            if await self._request_confirmation(prompt):
                self._run_request(self._remove_worktree(row.agent), f"Discarded {row.name}.")

    async def _remove_worktree(self, agent: Agent) -> Operation:
        operation = await self._client.workspace_rm(
            agent.workspace_id or "", force=True, wait=False
        )
        return await self._wait_for_success(operation)

    async def _wait_for_success(self, operation: Operation) -> Operation:
        """Submitting and waiting are separate calls, so that quitting cancels nothing."""
        if operation.outcome == "pending":
            operation = await self._client.wait(operation.key)
        for note in operation.notes:
            self.notify(escape_control_characters(note), markup=False)
        return operation.check()

    async def _request_confirmation(self, prompt: str) -> bool:
        return await self.push_screen_wait(ConfirmDialog(prompt))

    def action_toggle_diff(self) -> None:
        self.details.toggle_diff()

    def action_toggle_ended(self) -> None:
        self._hides_ended = not self._hides_ended
        self._show_rows(self._rows)

    @work
    async def _run_request(
        self, call: Awaitable[Operation | Agent], success_message: str = ""
    ) -> None:
        try:
            result = await call
        except CorralError as error:
            message = escape_control_characters(error.message)
            return self.notify(message, severity="error", markup=False)
        if isinstance(result, Operation) and result.outcome != "settled":
            message = escape_control_characters(render.format_outcome(result))
            self.notify(message, severity="warning", markup=False)
        elif success_message:
            self.notify(format_one_line(success_message), markup=False)


def _is_waiting(row: TreeRow) -> bool:
    return bool(row.agent and row.agent.questions)


def _update_label(label: Static, text: Text) -> None:
    if label.content != text:
        label.update(text)


def _format_summary(rows: list[TreeRow]) -> Text:
    counts = Counter(row.status for row in rows if row.agent)
    parts = [Text("corral", "bold")]
    parts += [
        Text(f"{counts[state]} {state}", style)
        for state, style in render.STYLES.items()
        if counts[state]
    ]
    cost = render.format_dollars(*(row.cost_usd for row in rows if not row.tree_prefix))
    return Text("  ").join([*parts, Text(cost)])
