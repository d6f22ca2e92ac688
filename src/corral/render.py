"""Formats results and events as plain text, for the command line and the dashboard."""

import re
import time
from collections.abc import Mapping
from typing import Any
lazy import shlex

from msgspec.structs import replace

from corral.protocol.api.results import Event, Operation

# Patterns are compiled on first use: most text is printable, and never needs them.
_CONTROLS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
_CONTROLS_AND_LAYOUT = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
_UNITS = (("d", 86400), ("h", 3600), ("m", 60))
STOP_LEVEL_DESCRIPTIONS = {
    "ask": "asked the agent to stop",
    "terminate": "sent SIGTERM",
    "kill": "sent SIGKILL",
}
_RESULT_PHRASES = {
    "succeeded": "succeeded",
    "failed": "failed",
    "canceled": "was canceled",
    "timed_out": "timed out",
    "over_budget": "exceeded its budget",
    None: "ran no work",
}
_STATES_BY_STYLE = {
    "green": ("succeeded", "running", "merged"),
    "red": ("failed", "timed_out", "over_budget", "quarantined", "unknown", "conflicting"),
    "yellow": ("needs_input", "waiting", "cancelling", "canceled", "pending"),
    "cyan": ("starting", "idle"),
    "dim": ("queued", "stopped", "archived", "not started"),
}
UNBLOCKED_TASK_ADVICE = (
    "The tasks before it have since succeeded. To start it, run `corral batch` again, "
    "with --retry after a cancel or a limit."
)
STYLES = {state: style for style, states in _STATES_BY_STYLE.items() for state in states}


def escape_control_characters(text: str) -> str:
    """Escape the characters that a terminal would interpret, except tabs and newlines."""
    return (
        text if text.isprintable() else re.sub(_CONTROLS, _escape_match, text.replace("\r\n", "\n"))
    )


def format_one_line(text: str) -> str:
    """Escape control characters, including tabs, line separators and bidirectional overrides."""
    return text if text.isprintable() else re.sub(_CONTROLS_AND_LAYOUT, _escape_match, text)


def _escape_match(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def format_age(since: float) -> str:
    seconds = max(int(time.time() - since), 0)
    unit, unit_seconds = next((entry for entry in _UNITS if seconds >= entry[1]), ("s", 1))
    return f"{seconds // unit_seconds}{unit}"


def format_time(unix_time: float | None) -> str:
    """Format `unix_time` in local time. Return "" if it is not set."""
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(unix_time)) if unix_time else ""


def format_seconds(seconds: float) -> str:
    minutes, remainder = divmod(max(int(seconds), 0), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{remainder:02}s" if minutes else f"{remainder}s"


def format_duration(operation: Operation) -> str:
    """Format the run time of `operation`, up to now if it is pending."""
    end = time.time() if operation.outcome == "pending" else operation.ended_at
    return format_seconds(end - operation.started_at) if end and operation.started_at else ""


def format_retry(retry_at: float | None) -> str:
    """Describe when a wait for an outage ends, in local time. Return "" if there is no wait."""
    if retry_at is None:
        return ""
    if (delay_s := retry_at - time.time()) <= 0:
        return "retrying now"
    time_format = "%H:%M:%S" if delay_s < 12 * 3600 else "%Y-%m-%d %H:%M"
    local_time = time.strftime(time_format, time.localtime(retry_at))
    return f"retry in {format_seconds(delay_s + 0.5)}, at {local_time}"


def describe_wait(provider: str | None, retry_at: float, cause: str | None) -> str:
    return f"{provider} is paused: {format_retry(retry_at)}. {truncate_text(cause)}".rstrip()


def format_dollars(*costs: float | None) -> str:
    """Format the sum of `costs`, or return "" if all are unknown."""
    known_costs = [cost for cost in costs if cost is not None]
    return f"${sum(known_costs):.{4 if 0 < sum(known_costs) < 0.1 else 2}f}" if known_costs else ""


def format_permit_hints(request: Event) -> list[str]:
    request_option = f"--request={request.id}"
    return [
        f"  To {answer}: {format_command('permit', request.agent_id, answer, request_option)}"
        for answer in ("allow", "deny")
    ]


def format_permission_details(details: Mapping[str, Any] | None) -> list[str]:
    """Format a PermissionDetails. Every line is indented, so that none can imitate an event."""
    lines = []
    for name, value in (details or {}).items():
        if name == "forced":
            lines.append("  The agent's own rule or safety check requires this request.")
        elif name != "kind":
            for text in value if isinstance(value, list | tuple) else [value]:
                rows = [
                    format_one_line(row.expandtabs(4)) for row in str(text).rstrip("\n").split("\n")
                ]
                if name == "content" or len(rows) > 1:
                    lines += [f"  {name}:", *(f"  | {row}" for row in rows)]
                else:
                    lines.append(f"  {name}: {rows[0]}")
    return lines


def format_command(subcommand: str, name: str | None, *options: str) -> str:
    """Format a corral command that is safe to paste into a shell, for any `name`."""
    parts = list(options)
    if name is not None:
        parts = [*parts, "--", name] if name.startswith("-") else [name, *parts]
    return format_one_line(shlex.join(["corral", *subcommand.split(), *parts]))


def format_fields(values: dict[str, object]) -> list[tuple[str, str]]:
    """Return a (name, text) row for each value that is not None, False or empty."""
    return [(name, text) for name, value in values.items() if (text := _format_field(name, value))]


def _format_field(name: str, value: object) -> str:
    if name.endswith("_at") and isinstance(value, int | float):
        return format_time(value)
    return _format_value(value)


def _format_value(value: object) -> str:
    match value:
        case None | False:
            return ""
        case True:
            return "yes"
        case dict():
            return ", ".join(
                f"{name}: {text}" for name, text in format_fields(value) if text != "0"
            )
        case list() | tuple():
            return "; ".join(map(_format_value, value))
        case _:
            return str(value)


def format_state(operation: Operation) -> str:
    """Return the result of a settled `operation`, and otherwise its outcome."""
    if operation.outcome != "settled":
        return operation.outcome
    return operation.result or "not started"


def format_outcome(operation: Operation) -> str:
    """Describe the outcome of `operation`, and the next step if there is one.

    An error's message is a complete sentence that implies the result, so it gets no prefix.
    """
    key = operation.key
    message = operation.error.message if operation.error else ""
    subject = f"Operation {key!r}"
    if operation.outcome == "unknown":
        resolve = format_command("resolve", key, "--as", "succeeded")
        summary = f"{subject} has an unknown outcome. {message}".rstrip()
        return f"{summary}\nIf the work was done: {resolve} (or: --as failed)"
    if operation.outcome == "pending":
        wait = format_command("wait", key)
        summary = f"{subject} is not confirmed to have ended. Follow it with: {wait}"
        return f"{message}\n{summary}" if message else summary
    return message or f"{subject} {_RESULT_PHRASES[operation.result]}."


def format_merge(operation: Operation) -> list[str]:
    commit = operation.merged_commit
    return [f"The work is merged: the target moved to {commit[:12]}."] if commit else []


def format_location(operation: Operation) -> list[str]:
    """Return lines that name the branch and directory of a turn that ran in a worktree."""
    if operation.merged_commit:
        return format_merge(operation)
    if not (operation.branch and operation.workspace_id and operation.delivered):
        return []
    workspace_id = operation.workspace_id
    location = "and archived" if operation.worktree_archived else f"in {operation.cwd}"
    lines = [
        format_one_line(f"The work is on the branch {operation.branch}, {location}"),
        f"Show the changes with: corral workspace diff {workspace_id}",
        f"Merge them with: corral merge {workspace_id}",
    ]
    if operation.worktree_archived:
        lines.append(f"Restore it with: corral workspace restore {workspace_id}")
    return lines


def describe_event(event: Event) -> str:
    """Format a non-streamed `event` as one line, followed by any permission details."""
    data = event.data or {}
    match event.type:
        case "status" if "rung" in data:
            pids = data.get("pids") or ()
            pid_list = join_truncated(" ", list(map(str, pids)))
            level = STOP_LEVEL_DESCRIPTIONS.get(data["rung"], data["rung"])
            line = f"[{event.status}] {level}" + (f"; processes left: {pid_list}" if pids else "")
        case "status" if "retry_at" in data:
            line = f"[waiting] {describe_wait(data['provider'], data['retry_at'], event.text)}"
        case "status":
            line = f"[{event.status}]"
        case "turn_started":
            line = f"[turn {event.key}] {truncate_text(event.text)}"
        case "turn_ended":
            line = f"[turn {event.status}] {event.text or ''}"
        case "tool_call":
            line = f"[tool] {truncate_text(event.title)}"
        case "tool_result":
            line = f"[tool {event.status}] {truncate_text(event.title)}"
        case "permission":
            line = f"[permission {event.status}] {event.title or ''}"
            details = format_permission_details(data if event.status != "allowed" else None)
            return "\n".join([format_one_line(line.rstrip()), *details])
        case "usage":
            line = f"[usage] {_format_value(data)}"
        case "plan":
            entries = data.get("entries") or ()
            steps = (step.get("content") if isinstance(step, dict) else step for step in entries)
            line = f"[plan] {'; '.join(map(str, steps))}"
        case _:
            line = f"[{event.type}] {event.text or event.title or ''}"
    return format_one_line(line.rstrip())


def join_truncated(separator: str, items: list[str], limit: int = 8) -> str:
    suffix = f" and {len(items) - limit} more" if len(items) > limit else ""
    return separator.join(items[:limit]) + suffix


def group_messages(messages: list[tuple[str, str]]) -> list[str]:
    """Return a line for each distinct message in (name, message) pairs, after its names."""
    names_by_message: dict[str, list[str]] = {}
    for name, message in messages:
        names_by_message.setdefault(message, []).append(name)
    return [
        f"{join_truncated(', ', names)}: {message}".replace("\n", "\n    ")
        for message, names in names_by_message.items()
    ]


def truncate_text(text: str | None, limit: int = 200) -> str:
    text = text or ""
    return " ".join(text[:limit].split()) + ("..." if len(text) > limit else "")


class Transcript:
    """Formats a sequence of events: streamed text is concatenated, and others get a line each.

    A turn's usage is printed once, at its end. So is the output of its check, as it was streamed.
    """

    def __init__(self) -> None:
        self._previous_type: str | None = None
        self._is_mid_line = False
        self._has_pending_return = False
        self._pending_usage: Event | None = None
        self._failed_key: str | None = None  # of the latest turn, if it failed
        self._has_check_output = False

    def format_event(self, event: Event) -> str:
        if event.type == "usage":  # each has the turn's totals so far
            self._pending_usage = event
            return ""
        if event.type in ("turn_started", "turn_ended"):
            return self.flush() + self._append_event(self._omit_check_output(event))
        self._has_check_output |= event.type == "log" and event.kind == "verify"
        return self._append_event(event)

    def flush(self) -> str:
        """End the current line, and return any usage that has been held back."""
        usage, self._pending_usage = self._pending_usage, None
        return self._append_event(usage) if usage else self.end_line()

    def _omit_check_output(self, event: Event) -> Event:
        """The error of a failed check quotes its output, and so does the next attempt's prompt."""
        text = event.text or ""
        if event.type == "turn_ended" and self._has_check_output:
            text = text.partition(" Its output ends:")[0]
        elif event.type == "turn_started" and event.key and event.key == self._failed_key:
            text = text.partition("\n\nCommand:")[0]
        self._failed_key = event.key if event.status == "failed" else None
        self._has_check_output = False
        return replace(event, text=text)

    def _append_event(self, event: Event) -> str:
        is_command_output = event.type == "log" and event.kind is not None
        is_streamed = is_command_output or event.type in ("text", "thought")
        if not is_streamed:
            text = describe_event(event) + "\n"
        else:
            # Hold back a trailing CR: it may be the first half of a CRLF split between events.
            text = "\r" * self._has_pending_return + (event.text or "")
            self._has_pending_return = text.endswith("\r")
            text = text.removesuffix("\r")
        if not is_streamed or event.type != self._previous_type:
            text = self.end_line() + "[thinking] " * (event.type == "thought") + text
        self._previous_type = event.type
        self._is_mid_line = not text.endswith("\n") if text else self._is_mid_line
        return text

    def end_line(self) -> str:
        was_mid_line, self._is_mid_line = self._is_mid_line, False
        return "\n" * was_mid_line
