"""A turn's current status, cost and tool call, derived from its events."""

import time

from corral import render
from corral.protocol.api.results import Event


class TurnActivity:
    def __init__(self, started_at: float | None = None) -> None:
        self.cost_usd: float | None = None
        self.started_at = started_at or time.time()
        self._status = "starting"
        self._retry_at: float | None = None
        self._open_titles: dict[str, str] = {}  # of tool calls and permission requests, by id
        self._current_step = ""

    def handle_event(self, event: Event) -> None:
        match event.type:
            case "status":
                self._status = event.status or self._status
                self._retry_at = (event.data or {}).get("retry_at")
            case "turn_started":
                self._status, self._retry_at = "running", None
            case "usage":
                self.cost_usd = (event.data or {}).get("cost_usd")
            case "tool_call" | "tool_result" | "permission":
                entry_id = f"{event.type == 'permission'} {event.id}"
                if event.type == "tool_call" or event.status == "pending":
                    self._open_titles[entry_id] = render.truncate_text(event.title)
                else:
                    self._open_titles.pop(entry_id, None)
                self._current_step = next(reversed(self._open_titles.values()), "")
            case "log" if event.kind in ("setup", "verify", "teardown"):
                self._current_step = event.kind

    def format_cells(self) -> tuple[str, str, str, str]:
        """Return the status, elapsed time, cost and current step. Safe on any thread."""
        elapsed = render.format_seconds(time.time() - self.started_at)
        step = render.format_retry(self._retry_at) or self._current_step
        return self._status, elapsed, render.format_dollars(self.cost_usd), step
