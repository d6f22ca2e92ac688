"""Prints the status of a key's descendant operations while a command waits for that key."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import to_builtins
from msgspec.structs import replace

from corral import render
from corral.cli.console import Console, OutputError
from corral.client.blocking import Client
from corral.protocol.api.errors import CorralError
from corral.protocol.api.results import Agent, Event, Operation
from corral.render import format_one_line

_POLL_INTERVAL_S = 0.25  # work that ends sooner is never polled
_SETTLED_LIMIT = 32  # finds operations that started and ended between two polls


class DescendantMonitor:
    def __init__(
        self,
        console: Console,
        client: Client,
        key: str,
        on_permission: Callable[[Event], None] = lambda event: None,
        *,
        include_root: bool = False,
    ) -> None:
        self._console = console
        self._client = client
        self._key = key
        self._on_permission = on_permission
        self._include_root = include_root
        self._started_at = time.time()
        self._in_subtree: dict[str | None, bool] = {key: True, None: False}
        self._active_agents: dict[str, Agent] = {}  # by operation key, as last printed
        self._reported_keys = {key}
        self._has_polled = False
        self._closed = threading.Event()
        self._poll_lock = threading.Lock()
        threading.Thread(target=self._poll_until_closed, name="descendants", daemon=True).start()

    def close(self) -> int:
        """Print the final results, and return the number of descendants that are still active."""
        self._closed.set()
        with self._poll_lock, suppress(CorralError):
            return self._poll_operations() if self._has_polled else 0
        return 0

    def _poll_until_closed(self) -> None:
        with suppress(CorralError, OutputError):
            while not self._closed.wait(_POLL_INTERVAL_S):
                with self._poll_lock:
                    if not self._closed.is_set():
                        self._poll_operations()

    def _poll_operations(self) -> int:
        if not self._client.daemon_status().running:
            return 0  # a request would restart the daemon after `daemon stop`
        self._has_polled = True
        recent = self._client.ops(limit=_SETTLED_LIMIT)
        operations = {operation.key: operation for operation in filter(self._is_watched, recent)}
        for key in [key for key in self._active_agents if key not in operations]:
            operations[key] = self._client.inspect(key)
        for operation in operations.values():
            if operation.outcome != "pending":
                self._handle_ended(operation)
            elif operation.agent_id:
                self._handle_pending(operation.key, self._client.show(operation.agent_id))
        return len(self._active_agents)

    def _is_watched(self, operation: Operation) -> bool:
        if self._has_ended_before_watch(operation):
            return False
        if operation.key == self._key:
            return self._include_root
        return self._is_in_subtree(operation.parent)

    def _has_ended_before_watch(self, operation: Operation) -> bool:
        """A cancel makes an ended operation `pending` again until its children have stopped."""
        return bool(operation.ended_at and operation.ended_at < self._started_at)

    def _is_in_subtree(self, key: str | None) -> bool:
        if key is not None and key not in self._in_subtree:
            self._in_subtree[key] = self._is_in_subtree(self._client.inspect(key).parent)
        return self._in_subtree[key]

    def _handle_pending(self, key: str, agent: Agent) -> None:
        previous, self._active_agents[key] = self._active_agents.get(key), agent
        text = _format_status(agent)
        if text and not (previous and _format_status(previous) == text):
            self._print_status(_get_display_name(agent), text, agent.status)
        self._forward_permission_changes(previous, agent)

    def _handle_ended(self, operation: Operation) -> None:
        agent = self._active_agents.pop(operation.key, None)
        self._forward_permission_changes(agent, None)
        is_reported = operation.key in self._reported_keys
        if is_reported or not operation.phases or self._has_ended_before_watch(operation):
            return
        self._reported_keys.add(operation.key)
        if operation.agent_id:
            agent = agent or self._client.show(operation.agent_id)
        text = state = render.format_state(operation)
        if operation.error and state in ("failed", "unknown"):
            text += f": {render.truncate_text(operation.error.message)}"
        elif operation.branch and state == "succeeded":
            text += f". Show the changes with: corral workspace diff {operation.workspace_id}"
        self._print_status(_get_display_name(agent) if agent else operation.key, text, state)

    def _print_status(self, name: str, text: str, state: str) -> None:
        if not self._console.json:
            self._console.print_note(format_one_line(f"[{name}] {text}"), render.STYLES[state])

    def _forward_permission_changes(self, previous: Agent | None, current: Agent | None) -> None:
        previous_requests = _build_permission_events(previous) if previous else []
        current_requests = _build_permission_events(current) if current else []
        for request in previous_requests:
            if request not in current_requests:
                self._on_permission(replace(request, status="canceled"))
        for request in current_requests:
            if request not in previous_requests:
                self._on_permission(request)


def _build_permission_events(agent: Agent) -> list[Event]:
    template = Event(0, agent.id, "permission", 0, status="pending")
    prefix = f"{_get_display_name(agent)}: "
    return [
        replace(
            template, id=request.id, title=prefix + request.title, data=to_builtins(request.details)
        )
        for request in agent.questions
    ]


def _get_display_name(agent: Agent) -> str:
    return agent.title or f"{agent.provider} {agent.id[:8]}"


def _format_status(agent: Agent) -> str:
    """Return "" for a status that the operation's result is about to replace."""
    if agent.rung and agent.status in ("cancelling", "quarantined"):
        return f"{agent.status}: {render.STOP_LEVEL_DESCRIPTIONS[agent.rung]}"
    return agent.status if agent.status in ("queued", "waiting", "running", "quarantined") else ""
