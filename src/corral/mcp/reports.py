"""Formats results for a model: short, within its token limit, and with the next step."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec

from corral.protocol.api.results import Agent, Event, Operation

Json = dict[str, Any]
MAX_CHARS = 40_000  # of text in one result. Claude Code accepts 25,000 tokens
MAX_TOOL_CHARS = 1000
_OPERATION_FIELDS = ("key", "outcome", "result", "error", "agent_id", "cwd", "branch", "denied")
_STREAMED_EVENT_TYPES = ("text", "log")
_REPORTED_EVENT_TYPES = (
    *_STREAMED_EVENT_TYPES,
    "turn_started",
    "turn_ended",
    "tool_call",
    "tool_result",
    "permission",
)
_REPEAT_NOTE = "This is the result of an earlier call. To run it again, give it a new `name`."


def build_operation_report(operation: Operation, agent: Agent | None, max_chars: int) -> Json:
    """`agent` is set only while the operation is pending."""
    report = {name: getattr(operation, name) for name in _OPERATION_FIELDS}
    report["cost_usd"] = operation.usage.cost_usd
    if max_chars and operation.text:
        report["text"] = _truncate_text(operation.text, max_chars, "`logs` has the rest")
    if agent:
        report |= {"status": agent.status, "rung": agent.rung, "retry_at": agent.retry_at}
        report["waits_for_a_person_to_allow"] = tuple(request.title for request in agent.questions)
    if operation.repeated:
        report |= {"repeated": True, "note": _REPEAT_NOTE}
    return _drop_empty_fields(report)


async def build_log_page(events: AsyncIterator[Event], after: int) -> Json:
    """Join the chunks of each message, and omit the events that only a display needs."""
    entries: list[Json] = []
    remaining_chars = MAX_CHARS
    async for event in events:
        if event.type in _REPORTED_EVENT_TYPES:
            max_chars = MAX_CHARS if event.type == "text" else MAX_TOOL_CHARS
            has_details = event.type == "permission" and event.data
            text = msgspec.json.encode(event.data).decode() if has_details else event.text or ""
            text = _truncate_text(text, max_chars, "the user can read them with `corral logs`")
            title = (event.title or "")[:MAX_TOOL_CHARS]
            continues_entry = (
                event.type in _STREAMED_EVENT_TYPES
                and entries
                and entries[-1]["type"] == event.type
            )
            remaining_chars -= len(text) + (0 if continues_entry else len(title) + 50)
            if remaining_chars < 0 and entries:
                return {"events": entries, "next": after, "more": True}
            if continues_entry:
                entries[-1]["text"] = entries[-1].get("text", "") + text
            else:
                entry = {"type": event.type, "title": title, "status": event.status, "text": text}
                entries.append(_drop_empty_fields(entry))
        after = event.seq
    return {"events": entries, "next": after, "more": False}


def _truncate_text(text: str, max_chars: int, advice: str) -> str:
    if len(text) <= max_chars:
        return text
    return f"{text[:max_chars]}\n[{len(text) - max_chars} characters are omitted: {advice}.]"


def _drop_empty_fields(fields: Json) -> Json:
    converted: Json = msgspec.to_builtins(
        {name: value for name, value in fields.items() if value not in (None, "", ())}
    )
    return converted
