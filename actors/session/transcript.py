"""Builds the numbered events of an agent's log, and tracks the turn's answer."""

from typing import Any

from corral.actors.providers.events import TextChunk, ToolCall, ToolResult
from corral.actors.session.answer import MAX_ANSWER_CHARS, Answer
from corral.actors.session.permissions import (
    MAX_COMMAND_CHARS,
    MAX_TITLE_CHARS,
    extract_command,
    is_same_action,
)
from corral.actors.session.state import LogState, Tool
from corral.protocol.api.codec import is_shallow
from corral.protocol.api.command_output import encode_exact_bytes
from corral.protocol.api.results import Event, Status, StopLevel
from corral.protocol.storage.records import Completion

MAX_OPEN_TOOLS = 1000
MAX_PATHS = 1000


class Transcript:
    def __init__(self, agent_id: str, log: LogState, answer: Answer) -> None:
        self.now = 0.0
        self._answer = answer
        self._agent_id = agent_id
        self._log = log
        self._events: list[Event] = []
        self._chunks: list[str] = []  # adjacent chunks, to become one event
        self._chunk_type = ""

    @property
    def next_seq(self) -> int:
        self.flush_text()
        return self._log.seq + 1

    def take_events(self) -> tuple[Event, ...]:
        self.flush_text()
        events, self._events = tuple(self._events), []
        return events

    def add_event(self, type: str, **fields: Any) -> int:
        self.flush_text()
        self._log.seq += 1
        self._events.append(Event(self._log.seq, self._agent_id, type, self.now, **fields))
        return self._log.seq

    def set_status(self, status: Status, stop_level: StopLevel | None) -> None:
        if (status, stop_level) != (self._log.status, self._log.stop_level):
            self._log.status, self._log.stop_level = status, stop_level
            self.add_event(
                "status", status=status, data={"rung": stop_level} if stop_level else None
            )

    def begin_turn(self, key: str, prompt: str) -> None:
        self.add_event("turn_started", key=key, text=prompt)
        self._log.in_turn = self._log.answering = True
        self._begin_answer()

    def begin_unprompted_turn(self) -> None:
        """The text of an unprompted turn is not part of any answer."""
        self.add_event("turn_started")
        self._log.in_turn = True

    def close_answer(self) -> None:
        """Any further text will begin a new answer."""
        self.flush_text()
        self._log.answer_closed = True

    def end_answer(self) -> None:
        self.close_tools()
        if self._log.answering:
            self._log.answer_until = self.next_seq - 1
            self._log.answering = False

    def clear_answer(self) -> None:
        self._log.answer_after = self._log.answer_until = None
        self._answer.clear()

    def end_turn(self, key: str | None, completion: Completion) -> None:
        self.end_answer()
        if self._log.in_turn:
            text = completion.error.message if completion.error else None
            status, kind = completion.result or "unknown", "outage" if completion.outage else None
            self.add_event("turn_ended", key=key, status=status, kind=kind, text=text)
            self._log.in_turn = False

    def close_tools(self) -> None:
        for call_id in list(self._log.tools):
            self.add_tool_result(ToolResult(call_id, "canceled"))

    def add_text(self, chunk: TextChunk) -> None:
        if chunk.type != self._chunk_type or chunk.raw:
            self.flush_text()
            self._chunk_type = chunk.type
        self._chunks.append(chunk.text)
        if chunk.raw:  # an event of its own, whose bytes are those of its text
            self.flush_text(encode_exact_bytes(chunk.raw))

    def add_tool_call(self, call: ToolCall) -> Tool:
        """Log `call` if it is new or has changed. Return it merged with its earlier updates."""
        logged_tool = self._log.tools.get(call.id)
        if logged_tool is None and len(self._log.tools) >= MAX_OPEN_TOOLS:
            self.add_tool_result(ToolResult(next(iter(self._log.tools)), "canceled"))
        previous = logged_tool or Tool()
        title = call.title[:MAX_TITLE_CHARS] if call.title else previous.title
        # A truncated part is replaced by a value that no policy or rule treats as harmless.
        paths = (*call.paths[:MAX_PATHS], "/") if len(call.paths) > MAX_PATHS else call.paths
        command = extract_command(call.input)
        if command and len(command) > MAX_COMMAND_CHARS:
            command = command[:MAX_COMMAND_CHARS] + "; ..."
        tool = Tool(
            title,
            call.kind or previous.kind,
            paths or previous.paths,
            call.name or previous.name,
            command or previous.command,
            cwd=previous.cwd,
            content_hashes=previous.content_hashes,
        )
        tool.allowed = previous.allowed and is_same_action(tool, previous)
        if tool != logged_tool:
            self.close_answer()
            self._log.tools[call.id] = tool
            data = {"input": call.input} if call.input and is_shallow([call.input]) else None
            self.add_event(
                "tool_call", id=call.id, title=title, kind=tool.kind, status="pending", data=data
            )
        return tool

    def add_tool_result(self, result: ToolResult) -> None:
        tool = self._log.tools.pop(result.id, Tool())
        self.add_event(
            "tool_result", id=result.id, title=tool.title, status=result.status, text=result.text
        )

    def flush_text(self, data: dict[str, str] | None = None) -> None:
        if not self._chunks:
            return
        text, self._chunks = "".join(self._chunks), []
        if self._chunk_type in ("stderr", "verify"):
            self.add_event("log", kind=self._chunk_type, text=text)
            return
        if self._chunk_type == "text" and self._log.answering:
            self._extend_answer(text)
        self.add_event(self._chunk_type, text=text, data=data)

    def _begin_answer(self) -> None:
        log = self._log
        log.answer_after = log.answer_mark = log.seq
        log.answer_until, log.answer_closed, log.chars_since_mark = None, False, 0
        self._answer.clear()

    def _extend_answer(self, text: str) -> None:
        log = self._log
        if log.answer_closed:
            self._begin_answer()
        if log.chars_since_mark > MAX_ANSWER_CHARS:
            log.answer_after, log.answer_mark, log.chars_since_mark = log.answer_mark, log.seq, 0
        log.chars_since_mark += len(text)
        self._answer.append(text)
