"""Prints the progress and the result of a foreground command's turn."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
lazy import termios

from corral import render
from corral.cli import exit_codes
from corral.cli.activity import TurnActivity
from corral.cli.console import Console, OutputError, is_in_foreground
from corral.cli.exact_output import ExactOutput, OutputUnavailableError
from corral.client.blocking import Client
from corral.protocol.api.errors import CorralError
from corral.protocol.api.results import Event, Operation
from corral.render import format_one_line
lazy from corral.cli import terminal
lazy from corral.cli.batch.corrections import print_rerun_hint
lazy from corral.cli.descendants import DescendantMonitor

_TAIL_CHARS = 16 << 10
_REPORTED_STATUSES = ("queued", "waiting", "cancelling", "quarantined")
_DELEGATION_MARKERS = ("corral", "spawn_agents")  # in the title of a tool call


class TurnReporter:
    def __init__(
        self,
        console: Console,
        client: Client,
        is_exec: bool | None = None,
        fallbacks: Sequence[str] = (),
    ) -> None:
        """If `is_exec` is None, the agent's provider is looked up when first needed."""
        self._console = console
        self._client = client
        self._fallbacks = fallbacks
        self._has_merged_streams = console.has_merged_streams
        self._is_exact = False if console.json or os.isatty(1) else is_exec
        self._exact_output = ExactOutput(console, client)
        self._key: str | None = None
        self._descendants: DescendantMonitor | None = None
        self._transcript = render.Transcript()
        self._permission_prompt = _PermissionPrompt(console, client)
        self._streamed_tail = ""  # the last text streamed, if stdout and stderr are merged
        self._has_turn_ended = False
        self._agent_id: str | None = None  # of the latest event
        self._failure = ""  # the latest turn's error, until it is printed
        self._activity = TurnActivity()
        console.show_footer(self._format_status_line)

    def on_event(self, event: Event) -> None:
        self._activity.handle_event(event)
        if not self._console.json:
            self._report_follow_up(event)
        if event.type == "text" and self._needs_exact_output(event.agent_id):
            if self._has_merged_streams:
                self._exact_output.write_event(event)
            elif not (event.data or "\0" in (event.text or "")):  # skip binary data
                self._console.print_progress(self._transcript.format_event(event))
        elif event.type == "permission" or (not self._console.json and self._is_progress(event)):
            text = self._transcript.format_event(event)
            self._console.print_progress(text, _get_event_style(event))
        if event.type == "permission":
            self._permission_prompt.handle_event(event)
        elif event.type == "turn_started":
            self._key = event.key
        elif event.type == "tool_call" and self._key and not self._descendants:
            if any(marker in (event.title or "") for marker in _DELEGATION_MARKERS):
                self._descendants = DescendantMonitor(
                    self._console, self._client, self._key, self._handle_child_permission
                )
        elif event.type == "turn_ended":
            self._has_turn_ended, self._failure = True, event.text or ""
        elif event.type == "text" and self._has_merged_streams:
            self._streamed_tail = (self._streamed_tail + (event.text or ""))[-_TAIL_CHARS:]

    def report_result(self, operation: Operation, answer: str | None) -> int:
        """Print `answer` and the outcome of `operation`, and return the exit code."""
        console, exit_code = self._console, exit_codes.get_turn_exit_code(operation)
        active_child_count = self._descendants.close() if self._descendants else 0
        console.remove_footer()
        if console.json:
            console.print_json(operation)
            return exit_code
        console.end_line()
        if operation.repeated:
            console.print_note("This is a repeat: nothing ran, and the result is the stored one.")
        is_complete = self._print_answer(operation, answer)
        for title in operation.denied:
            console.print_note(f"Denied: {format_one_line(title)}")
        for note in (*operation.notes, *render.format_location(operation)):
            console.print_note(note)
        if operation.corrects and operation.result == "succeeded":
            print_rerun_hint(console, self._client, operation.corrects)
        if active_child_count and operation.result == "succeeded":
            cancel_command = render.format_command("cancel", operation.key)
            console.print_note(
                f"Children still running: {active_child_count}. Cancel them with: {cancel_command}"
            )
        if operation.outcome != "settled" or operation.result != "succeeded":
            style = render.STYLES[render.format_state(operation)]
            console.print_note(render.format_outcome(operation), style)
        return exit_code or (exit_codes.SUCCESS if is_complete else exit_codes.FAILED)

    def _report_follow_up(self, event: Event) -> None:
        """Say why the operation continues after a turn, or with another agent."""
        line = self._describe_fallback(event.agent_id) if event.agent_id != self._agent_id else ""
        if event.type == "turn_started" and self._has_turn_ended:
            line = line or f"[follow-up] {render.truncate_text(event.text)}"
        if event.status == "waiting":
            self._failure = ""  # the event has the same error
        if line:
            failure = self._failure and f"[turn failed] {render.truncate_text(self._failure)}"
            self._failure, self._has_turn_ended = "", False
            self._console.print_progress(self._transcript.end_line())
            for text in filter(None, (failure, line)):
                self._console.print_note(format_one_line(text), "yellow")

    def _describe_fallback(self, agent_id: str) -> str:
        """Even the first agent is a fallback's, if the requested provider was already paused."""
        is_first, self._agent_id = self._agent_id is None, agent_id
        if self._fallbacks or not is_first:
            with suppress(CorralError):
                agent = self._client.show(agent_id)
                name = ":".join(filter(None, (agent.provider, agent.model)))
                if name in self._fallbacks or not is_first:
                    return f"[fallback] {name} takes over"
        return ""

    def _print_answer(self, operation: Operation, answer: str | None) -> bool:
        """Return whether all of `answer` has been written to stdout."""
        if answer and operation.agent_id and self._needs_exact_output(operation.agent_id):
            try:
                self._exact_output.write_remainder(operation)
            except (OutputUnavailableError, CorralError) as error:
                self._console.print_note(
                    f"corral: Cannot write the command's exact output: {str(error).rstrip('.')}. "
                    f"`{render.format_command('inspect', operation.key)}` shows the stored text."
                )
                return False
        elif answer and answer[-_TAIL_CHARS // 2 :] not in self._streamed_tail:
            self._console.print(answer, end="" if answer.endswith("\n") else "\n")
        return True

    def _needs_exact_output(self, agent_id: str) -> bool:
        if self._is_exact is None:
            self._is_exact = True  # if the lookup fails, leave the bytes unchanged
            with suppress(CorralError):
                self._is_exact = self._client.show(agent_id).provider == "exec"
        return self._is_exact

    def _handle_child_permission(self, request: Event) -> None:
        """Show a child's permission request here, because no other command displays it."""
        if request.status == "pending":
            self._console.print_note(render.describe_event(request), _get_event_style(request))
        self._permission_prompt.handle_event(request)

    def _format_status_line(self) -> str:
        return terminal.format_status_line("  ".join(filter(None, self._activity.format_cells())))

    def _is_progress(self, event: Event) -> bool:
        if event.type == "status":
            # After its turn, asking an agent to exit is routine.
            is_routine = self._has_turn_ended and (event.data or {}).get("rung") == "ask"
            return event.status in _REPORTED_STATUSES and not is_routine
        if event.type == "tool_result":
            return event.status != "completed"
        return event.type not in ("turn_started", "turn_ended", "usage")


class _PermissionPrompt:
    """Prints the `permit` commands for each request, and reads y or n from a terminal."""

    def __init__(self, console: Console, client: Client) -> None:
        self._console = console
        self._client = client
        self._pending: list[Event] = []
        self._lock = threading.Lock()
        self._reader: threading.Thread | None = None

    def handle_event(self, event: Event) -> None:
        with self._lock:
            previous_head = self._pending[:1]
            request_id = event.agent_id, event.id
            self._pending = [old for old in self._pending if (old.agent_id, old.id) != request_id]
            if event.status == "pending":
                self._pending.append(event)
                self._console.print_note("\n".join(render.format_permit_hints(event)), "dim")
            if self._pending[:1] != previous_head or event.status == "pending":
                self._print_prompt()

    def _print_prompt(self) -> None:
        if self._console.json or not (self._pending and os.isatty(2) and is_in_foreground(0)):
            return
        termios.tcflush(0, termios.TCIFLUSH)  # discard input typed before the prompt
        title = format_one_line(self._pending[0].title or "the request")
        self._console.print_progress(f"Allow {title}? [y/n] ")
        if not self._reader:
            self._reader = threading.Thread(target=self._read_answers, name="permit", daemon=True)
            self._reader.start()

    def _read_answers(self) -> None:
        """Runs on a thread, so that output and lease renewal continue while it blocks."""
        with suppress(OSError, OutputError):
            while line := os.read(0, 1024):
                self._handle_answer(line.strip().lower())

    def _handle_answer(self, answer: bytes) -> None:
        with self._lock:
            if not self._pending or answer not in (b"y", b"yes", b"n", b"no"):
                return self._print_prompt()
            request = self._pending[0]
        try:
            is_allowed = answer.startswith(b"y")
            self._client.permit(
                request.agent_id, "allow" if is_allowed else "deny", request=request.id
            )
        except CorralError as error:
            self._console.print_note(f"corral: {error}")


def _get_event_style(event: Event) -> str:
    """Highlight events that need attention, and dim all others except the agent's output."""
    if event.type == "permission" or event.status in ("failed", "cancelling", "quarantined"):
        return "yellow"
    return "" if event.type in ("text", "log") else "dim"
