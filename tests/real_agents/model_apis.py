"""The wire formats of the scripted model: Anthropic Messages, OpenAI Responses and Gemini."""

import json
import re
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

Json = dict[str, Any]

FRESH_INPUT_TOKENS = 100
CACHE_READ_TOKENS = 40
CACHE_WRITE_TOKENS = 10
OUTPUT_TOKENS = 20

DIRECTIVE_LINE = re.compile(
    r"^(?:(?:SAY|THINK|RUN|WRITE|CALL) .+|STATUS [45]\d\d|HANG|HISTORY|REFUSE|BLOCK)$", re.MULTILINE
)
# Context that agents add to user messages automatically.
INJECTED_CONTEXT = re.compile(
    r"<(system-reminder|environment_context|session_context|turn_aborted)>.*?</\1>", re.DOTALL
)
# Replies that Claude Code and gemini invent for an interrupted turn when they resume.
PLACEHOLDER_REPLIES = (
    "No response requested.",
    "[The previous response was interrupted before it completed.]",
)
# Claude Code puts a prompt that arrives during a tool call inside the tool's result.
STEER_MESSAGE = re.compile(r"The user sent a new message while you were working:\n(.*)")


@dataclass
class Conversation:
    """The parts of a request that determine the reply, independent of the API."""

    tools: list[str] = field(default_factory=list)
    directives: list[str] = field(default_factory=list)
    directive: str | None = None  # the one in the latest prompt
    tool_output: str | None = None  # set when a tool result follows that prompt
    is_answered: bool = False  # the model has replied with text since that prompt

    def add_user_text(self, text: str) -> None:
        text = INJECTED_CONTEXT.sub("", text).strip()
        directives = DIRECTIVE_LINE.findall(text)
        if directives or (text and self.is_answered):
            self.directives += directives
            self.directive = directives[-1] if directives else None
            self.tool_output = None
            self.is_answered = False

    def add_model_text(self, text: str | None) -> None:
        """`text` is None for a tool call."""
        if text not in PLACEHOLDER_REPLIES:
            self.is_answered = text is not None


@dataclass(frozen=True)
class Reply:
    """Text or one tool call. With `hang`, the stream stops after the first text."""

    text: str = ""
    tool: str | None = None
    arguments: Json | str = ""  # a string is the input of one of OpenAI's freeform tools
    thought: str = ""
    hang: bool = False
    refused: bool = False


class Api(Protocol):
    """One vendor's wire format."""

    name: str

    def parse(self, body: Json) -> Conversation: ...
    def stream_events(self, reply: Reply, model: str) -> Iterator[Json]: ...
    def build_response(self, reply: Reply, model: str) -> Json: ...
    def build_error(self, status: int, message: str) -> Json: ...


def generate_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:16]}"


def get_blocks(content: Any) -> list[Json]:
    """Message content as a list of blocks; the APIs also allow a bare string."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def extract_text(content: Any) -> str:
    return "\n".join(block["text"] for block in get_blocks(content) if "text" in block)


def split_text(text: str) -> list[str]:
    """Split text in two, so that every reply exercises the joining of deltas."""
    middle = len(text) // 2
    return [part for part in (text[:middle], text[middle:]) if part]


class Anthropic:
    name = "anthropic"
    usage: ClassVar[Json] = {
        "input_tokens": FRESH_INPUT_TOKENS,
        "cache_read_input_tokens": CACHE_READ_TOKENS,
        "cache_creation_input_tokens": CACHE_WRITE_TOKENS,
        "output_tokens": OUTPUT_TOKENS,
    }

    def parse(self, body: Json) -> Conversation:
        conversation = Conversation([tool.get("name", "") for tool in body.get("tools") or []])
        for message in body["messages"]:
            for block in get_blocks(message["content"]):
                if block["type"] == "tool_result":
                    conversation.tool_output = extract_text(block.get("content"))
                    for steer in STEER_MESSAGE.findall(conversation.tool_output):
                        conversation.add_user_text(steer)
                elif block["type"] == "text" and message["role"] == "user":
                    conversation.add_user_text(block["text"])
                elif message["role"] == "assistant":
                    conversation.add_model_text(block.get("text"))
        return conversation

    def build_response(self, reply: Reply, model: str) -> Json:
        block: Json = {"type": "text", "text": reply.text}
        if reply.tool:
            block = {"type": "tool_use", "id": generate_id("toolu"), "name": reply.tool}
            block["input"] = reply.arguments
        return {
            "id": generate_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [block],
            "stop_reason": "refusal" if reply.refused else "tool_use" if reply.tool else "end_turn",
            "stop_sequence": None,
            "usage": self.usage,
        }

    def stream_events(self, reply: Reply, model: str) -> Iterator[Json]:
        message = self.build_response(reply, model)
        block = message["content"][0]
        if reply.tool:
            block = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}]
        else:
            block = block | {"text": ""}
            deltas = [{"type": "text_delta", "text": part} for part in split_text(reply.text)]
        usage = self.usage | {"output_tokens": 1}
        initial_fields: Json = {"content": [], "stop_reason": None, "usage": usage}
        yield {"type": "message_start", "message": message | initial_fields}
        parts = [(block, deltas)]
        if reply.thought:
            thinking = [{"type": "thinking_delta", "thinking": reply.thought}]
            thinking.append({"type": "signature_delta", "signature": "scripted"})
            parts.insert(0, ({"type": "thinking", "thinking": "", "signature": ""}, thinking))
        for index, (block, deltas) in enumerate(parts):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            if reply.hang:
                return
            yield {"type": "content_block_stop", "index": index}
        completion = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": completion, "usage": self.usage}
        yield {"type": "message_stop"}

    def build_error(self, status: int, message: str) -> Json:
        kind = {
            401: "authentication_error",
            403: "permission_error",
            404: "not_found_error",
            429: "rate_limit_error",
            529: "overloaded_error",
        }.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


class OpenAI:
    name = "openai"
    usage: ClassVar[Json] = {
        "input_tokens": FRESH_INPUT_TOKENS + CACHE_READ_TOKENS,
        "input_tokens_details": {"cached_tokens": CACHE_READ_TOKENS},
        "output_tokens": OUTPUT_TOKENS,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": FRESH_INPUT_TOKENS + CACHE_READ_TOKENS + OUTPUT_TOKENS,
    }

    def parse(self, body: Json) -> Conversation:
        conversation = Conversation(
            [tool.get("name", tool["type"]) for tool in body.get("tools") or []]
        )
        items = body["input"]
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            if item.get("type") in ("function_call_output", "custom_tool_call_output"):
                conversation.tool_output = extract_text(item["output"])
            elif item.get("role") == "user":
                conversation.add_user_text(extract_text(item["content"]))
            elif item.get("role") == "assistant":
                conversation.is_answered = True
        return conversation

    def build_response(self, reply: Reply, model: str) -> Json:
        item: Json
        if reply.tool and isinstance(reply.arguments, str):
            item = {
                "type": "custom_tool_call",
                "id": generate_id("ctc"),
                "call_id": generate_id("call"),
            }
            item |= {"name": reply.tool, "input": reply.arguments}
        elif reply.tool:
            item = {
                "type": "function_call",
                "id": generate_id("fc"),
                "call_id": generate_id("call"),
            }
            namespace, _, name = reply.tool.rpartition(".")
            item |= {"name": name, "arguments": json.dumps(reply.arguments)}
            item |= {"namespace": namespace} if namespace else {}
        else:
            item = {"type": "message", "id": generate_id("msg"), "role": "assistant"}
            item["content"] = [{"type": "output_text", "text": reply.text, "annotations": []}]
        return {
            "id": generate_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "completed",
            "output": [item | {"status": "completed"}],
            "usage": self.usage,
        }

    def stream_events(self, reply: Reply, model: str) -> Iterator[Json]:
        response = self.build_response(reply, model)
        item = response["output"][0]
        pending = {"status": "in_progress"}
        empty: Json = {"arguments": ""} if reply.tool else {"content": []}
        initial_fields: Json = response | pending | {"output": [], "usage": None}
        added = item | pending | empty
        yield {"type": "response.created", "response": initial_fields}
        if reply.refused:
            error = {"code": "cyber_policy", "message": "scripted refusal"}
            yield {"type": "response.failed", "response": initial_fields | {"error": error}}
            return
        if reply.thought:
            yield from self.stream_reasoning(reply.thought)
        yield {"type": "response.output_item.added", "output_index": 0, "item": added}
        position = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        for part in split_text(reply.text):
            yield {"type": "response.output_text.delta", "delta": part, **position}
        if reply.hang:
            return
        yield {"type": "response.output_item.done", "output_index": 0, "item": item}
        yield {"type": "response.completed", "response": response}

    def stream_reasoning(self, thought: str) -> Iterator[Json]:
        item: Json = {"type": "reasoning", "id": generate_id("rs"), "summary": []}
        position = {"item_id": item["id"], "summary_index": 0}
        yield {"type": "response.output_item.added", "item": item}
        yield {"type": "response.reasoning_summary_text.delta", "delta": thought, **position}
        yield {"type": "response.reasoning_summary_text.done", "text": thought, **position}
        summary = [{"type": "summary_text", "text": thought}]
        yield {"type": "response.output_item.done", "item": item | {"summary": summary}}

    def build_error(self, status: int, message: str) -> Json:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}


class Gemini:
    name = "gemini"
    usage: ClassVar[Json] = {
        "promptTokenCount": FRESH_INPUT_TOKENS + CACHE_READ_TOKENS,
        "cachedContentTokenCount": CACHE_READ_TOKENS,
        "candidatesTokenCount": OUTPUT_TOKENS,
        "totalTokenCount": FRESH_INPUT_TOKENS + CACHE_READ_TOKENS + OUTPUT_TOKENS,
    }

    def parse(self, body: Json) -> Conversation:
        conversation = Conversation()
        for group in body.get("tools") or []:
            conversation.tools += [tool["name"] for tool in group.get("functionDeclarations", [])]
        for content in body["contents"]:
            for part in content.get("parts", []):
                if "functionResponse" in part:
                    response = part["functionResponse"]["response"]
                    conversation.tool_output = str(response.get("output", json.dumps(response)))
                elif content.get("role") == "model":
                    conversation.add_model_text(part.get("text"))
                elif "text" in part:
                    conversation.add_user_text(part["text"])
        return conversation

    def build_response(self, reply: Reply, model: str) -> Json:
        call = {"functionCall": {"name": reply.tool, "args": reply.arguments}}
        content = {"role": "model", "parts": [call if reply.tool else {"text": reply.text}]}
        reason = "SAFETY" if reply.refused else "STOP"
        return {
            "candidates": [{"index": 0, "content": content, "finishReason": reason}],
            "usageMetadata": self.usage,
            "modelVersion": model,
        }

    def stream_events(self, reply: Reply, model: str) -> Iterator[Json]:
        parts: list[Json] = [{"text": part} for part in split_text(reply.text)]
        if reply.thought:
            parts.insert(0, {"text": reply.thought, "thought": True})
        if parts and not reply.hang:
            reply = Reply(parts.pop()["text"], refused=reply.refused)
        for part in parts:
            content = {"role": "model", "parts": [part]}
            yield {"candidates": [{"index": 0, "content": content}], "modelVersion": model}
        if not reply.hang:
            yield self.build_response(reply, model)

    def build_error(self, status: int, message: str) -> Json:
        kind = {
            401: "UNAUTHENTICATED",
            403: "PERMISSION_DENIED",
            404: "NOT_FOUND",
            429: "RESOURCE_EXHAUSTED",
        }.get(status, "INTERNAL" if status >= 500 else "INVALID_ARGUMENT")
        return {"error": {"code": status, "message": message, "status": kind}}
