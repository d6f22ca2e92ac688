"""The parts of the Codex app server's protocol that corral reads. Varying fields are `Any`."""

import re
import shlex
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct

from corral.actors.providers import attachments
from corral.actors.providers.adapter import PromptInput
from corral.actors.providers.events import Plan, ToolCall, ToolResult
from corral.actors.providers.json_values import (
    get_field,
    get_list,
    get_name,
    get_string,
    join_strings,
)

# Only a system shell is unwrapped. The model can choose any program, which the user must see.
_SYSTEM_SHELL = re.compile(r"(/usr)?/bin/(ba|z)?sh -l?c .{1,20000}", re.DOTALL)
_MENTION_NAME = re.compile(r"\$([\w:-]+)", re.ASCII)
_LINKED_MENTION = re.compile(r"\[[$@][\w:-]+\](?=\s*\()", re.ASCII)


class CodexParams(Struct, rename="camel"):
    thread_id: Any = None
    turn_id: Any = None
    item_id: Any = None
    delta: Any = None
    item: Any = None
    turn: Any = None
    token_usage: Any = None
    plan: Any = None
    error: Any = None
    will_retry: Any = None
    rate_limits: Any = None
    message: Any = None
    summary: Any = None
    to_model: Any = None
    request_id: Any = None
    run: Any = None
    # requests for permission
    kind: Any = None
    approval_id: Any = None
    reason: Any = None
    command: Any = None
    cwd: Any = None
    additional_permissions: Any = None
    grant_root: Any = None
    network_approval_context: Any = None
    permissions: Any = None
    server_name: Any = None
    meta: Any = msgspec.field(name="_meta", default=None)


class CodexFrame(Struct):
    """JSON-RPC without the `jsonrpc` member. A request has a method and an id."""

    id: int | str | None = None
    method: str | None = None
    params: CodexParams | list[Any] | None = None
    result: Any = None
    error: Any = None


def build_input(prompt: PromptInput) -> list[dict[str, str]]:
    items = []
    for attachment in prompt.attachments:
        if attachments.is_text(attachment):
            items += build_literal_input(attachments.format_text_attachment(attachment))
        else:
            url = f"data:{attachment.media_type};base64,{attachments.encode_base64(attachment)}"
            items.append({"type": "image", "url": url})
    if prompt.expand:
        return [*items, {"type": "text", "text": prompt.text}]
    return items + build_literal_input(prompt.text)


def build_literal_input(text: str) -> list[dict[str, str]]:
    """Return a turn's input, in which Codex finds no mention of a skill, an app or a plugin.

    A `skill` item overrides `$name`, and is not sent to the model. A link, as in `[$name](path)`,
    is recognized only within one text item.
    """
    bounds = (0, *(link.end() for link in _LINKED_MENTION.finditer(text)), len(text))
    names = dict.fromkeys(_MENTION_NAME.findall(text))
    return [
        *({"type": "text", "text": text[start:end]} for start, end in pairwise(bounds)),
        *({"type": "skill", "name": name, "path": "/dev/null"} for name in names),
    ]


def parse_tool_call(item: Any) -> ToolCall | None:
    """Return None if `item` is not a tool call."""
    call_id, name = get_name(item, "id"), get_name(item, "type")
    match name:
        case "commandExecution":
            return build_command_call(call_id, get_field(item, "command"), get_field(item, "cwd"))
        case "fileChange":
            changes = get_list(item, "changes")
            paths = tuple(path for change in changes for path in _get_paths(change))
            title = f"Edit {', '.join(paths)}"
            return ToolCall(call_id, title, "edit", {"changes": changes}, paths, name)
        case "mcpToolCall":
            name = format_mcp_name(item.get("server"), item.get("tool"))
            return ToolCall(call_id, name, "other", item.get("arguments"), name=name)
        case "webSearch":
            title = f"Search the web for {get_string(item, 'query') or '...'}"
            return ToolCall(call_id, title, "fetch", name=name)
        case "imageView":
            path = get_string(item, "path") or ""
            return ToolCall(call_id, f"View {path}", "read", None, (path,), name)
        case "collabAgentToolCall" | "dynamicToolCall" | "imageGeneration" | "sleep":
            name = get_name(item, "tool") or name
            prompt = {"prompt": item["prompt"]} if item.get("prompt") else None
            return ToolCall(call_id, name, "other", item.get("arguments") or prompt, name=name)
    return None


def build_command_call(call_id: str, command: Any, cwd: Any) -> ToolCall:
    script = _unwrap_shell_command(get_string(command) or "")
    arguments = {"command": script, "cwd": get_string(cwd)} if script else None
    return ToolCall(call_id, script or None, "execute", arguments, name="commandExecution")


def format_changes(changes: list[Any]) -> str:
    """A change's `diff` is the whole text of a file that is added or deleted."""
    sections = []
    for change in changes:
        names = " -> ".join(_get_paths(change))
        diff = (get_string(change, "diff") or "").removesuffix("\n")
        sections.append(f"{get_name(change, 'kind', 'type')} {names}\n{diff}\n")
    return "".join(sections)


def get_hook_stop_reason(run: Any) -> str | None:
    """Return None unless this run of a hook ends the turn, which Codex calls `completed`."""
    event, status = get_field(run, "eventName"), get_field(run, "status")
    stops = status == "stopped" and event != "postToolUse"  # that only replaces the tool's output
    if not (stops or (status, event) == ("blocked", "userPromptSubmit")):
        return None
    texts = (get_string(entry, "text") for entry in get_list(run, "entries"))
    return join_strings(" ", *texts)


def format_mcp_name(server: Any, tool: Any) -> str:
    return f"mcp__{get_name(server)}__{get_name(tool)}"


def parse_tool_result(item: Any) -> ToolResult:
    parts = (get_field(part, "text") for part in get_list(item, "result", "content"))
    texts = (get_field(item, "aggregatedOutput"), *parts, get_field(item, "error", "message"))
    text = join_strings("\n", *texts) or None
    has_failed = get_field(item, "status") in ("failed", "declined")
    return ToolResult(get_name(item, "id"), "failed" if has_failed else "completed", text)


def parse_plan(steps: Any) -> Plan:
    entries = [
        {
            "content": get_string(step, "step") or "",
            "status": get_name(step, "status").replace("inProgress", "in_progress"),
        }
        for step in get_list(steps)
    ]
    return Plan(entries)


def _get_paths(change: Any) -> list[str]:
    paths = (get_string(change, "path"), get_string(change, "kind", "move_path"))
    return list(filter(None, paths))


def _unwrap_shell_command(command: str) -> str:
    try:
        words = shlex.split(command) if _SYSTEM_SHELL.fullmatch(command) else []
    except ValueError:
        return command
    return words[2] if len(words) == 3 else command
