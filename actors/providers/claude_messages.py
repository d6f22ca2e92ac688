"""The parts of Claude Code's stream-json that corral reads. Fields that may vary are `Any`."""

import re
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from corral.actors.providers import attachments
from corral.actors.providers.adapter import PromptInput
from corral.actors.providers.events import PermissionRequested, ToolCall, ToolResult
from corral.actors.providers.json_values import get_field, get_list, get_name, get_string
from corral.protocol.api.requests import Attachment

MAX_ASK_PATTERNS = 100
_BASH_RULE = re.compile(r"Bash\((.*?)(?::\*| \*)?\)", re.DOTALL)
# By tool name: its kind, and the input key that identifies a call.
_TOOLS = {
    "Bash": ("execute", "command"),
    "Monitor": ("execute", "command"),
    "Read": ("read", "file_path"),
    "Edit": ("edit", "file_path"),
    "Write": ("edit", "file_path"),
    "NotebookEdit": ("edit", "notebook_path"),
    "Glob": ("search", "pattern"),
    "Grep": ("search", "pattern"),
    "WebFetch": ("fetch", "url"),
    "WebSearch": ("fetch", "query"),
    "Agent": ("other", "description"),
    "Skill": ("other", "skill"),
    "SandboxNetworkAccess": ("fetch", "host"),
}


class Delta(Struct):
    text: Any = None
    thinking: Any = None


class StreamEvent(Struct):
    type: Any = None
    delta: Delta | None = None
    message: Any = None
    usage: Any = None


class ClaudeFrame(Struct):
    type: Any = None
    subtype: Any = None
    session_id: Any = None
    parent_tool_use_id: Any = None  # set on a sub-agent's frames
    event: StreamEvent | str | None = None
    message: Any = None
    tool_use_result: Any = None
    local_command_outcome: Any = None  # set if a slash command could not run
    # control
    request_id: Any = None
    request: Any = None
    response: Any = None
    # command_lifecycle and system
    command_uuid: Any = None
    state: Any = None
    model: Any = None
    attempt: Any = None
    rate_limit_info: Any = None
    retry_delay_ms: Any = None
    error_status: Any = None
    error: Any = None
    written_at: Any = None
    content: Any = None
    prevent_continuation: Any = None
    stdout: Any = None
    compact_error: Any = None
    # result
    uuid: Any = None
    local_command: Any = None
    is_error: Any = None
    result: Any = None
    structured_output: Any = None
    errors: Any = None
    stop_reason: Any = None
    terminal_reason: Any = None
    api_error_status: Any = None
    user_message_uuids: Any = None
    model_usage_since_last_result: Any = None


def build_content(prompt: PromptInput) -> str | list[object]:
    """The prompt comes last: Claude looks for commands and mentions only in the last block."""
    if not prompt.attachments:
        return prompt.text
    return [*map(_build_block, prompt.attachments), {"type": "text", "text": prompt.text}]


def parse_tool_call(call_id: Any, tool: Any, arguments: Any, blocked_path: Any = None) -> ToolCall:
    name = get_name(tool)
    kind, subject_key = _TOOLS.get(name, ("other", ""))
    subject = get_string(arguments, subject_key)
    title = subject if kind == "execute" else f"{name} {subject}" if subject else name
    paths: list[Any] = []
    if kind in ("read", "edit"):
        paths = [subject, blocked_path]
    elif kind == "search":
        # A Glob's pattern can lead out of the directory too.
        paths = [get_field(arguments, "path"), subject if name == "Glob" else None, blocked_path]
    unique_paths = tuple(dict.fromkeys(filter(None, map(get_string, paths))))
    return ToolCall(get_name(call_id), title or name, kind, arguments, unique_paths, name)


def parse_tool_result(block: Any) -> ToolResult:
    content = get_field(block, "content")
    parts = (get_string(part, "text") for part in get_list(content))
    text = get_string(content) or "\n".join(filter(None, parts)) or None
    call_id = get_name(block, "tool_use_id")
    return ToolResult(call_id, "failed" if get_field(block, "is_error") else "completed", text)


def parse_permission_request(
    token: str, request: dict[str, Any], has_sandbox: bool, ask_patterns: tuple[str, ...]
) -> PermissionRequested:
    tool, arguments = request.get("tool_name"), request.get("input")
    leaves_sandbox = (
        request.get("decision_reason_type") == "sandboxOverride"
        or tool == "SandboxNetworkAccess"
        # An ask rule or a safety check replaces `sandboxOverride` as the reason.
        or (has_sandbox and bool(get_field(arguments, "dangerouslyDisableSandbox")))
    )
    reason = get_string(request, "decision_reason") or get_string(arguments, "description")
    return PermissionRequested(
        token,
        parse_tool_call(request.get("tool_use_id"), tool, arguments, request.get("blocked_path")),
        reason=reason,
        content=_get_edit_content(tool, arguments),
        leaves_sandbox=leaves_sandbox,
        forced=_is_forced(request, ask_patterns),
    )


def get_ask_patterns(rules: list[Any]) -> tuple[str, ...]:
    """Return globs that match every command line with a part that a Bash ask rule matches."""
    texts = (get_string(rule, "rule") for rule in rules if get_field(rule, "behavior") == "ask")
    matches = filter(None, (_BASH_RULE.fullmatch(text or "") for text in texts))
    patterns = tuple(f"*{get_name(match[1]).replace('[', '[[]')}*" for match in matches)
    return patterns if len(patterns) <= MAX_ASK_PATTERNS else ("*",)


def _build_block(attachment: Attachment) -> dict[str, object]:
    if attachments.is_text(attachment):
        return {"type": "text", "text": attachments.format_text_attachment(attachment)}
    data = attachments.encode_base64(attachment)
    source = {"type": "base64", "media_type": attachment.media_type, "data": data}
    return {"type": "image" if attachments.is_image(attachment) else "document", "source": source}


def _is_forced(request: dict[str, Any], ask_patterns: tuple[str, ...]) -> bool:
    reason_type = request.get("decision_reason_type")
    if reason_type in ("rule", "safetyCheck", "hook") or request.get("matched_ask_rule"):
        return True
    if request.get("classifier_approvable") is not None:  # a safety check on a subcommand
        return True
    if reason_type != "subcommandResults":
        return False
    # For `make && git push`, Claude does not report that an ask rule matched a subcommand.
    command = " ".join((get_string(request, "input", "command") or "").split())
    return any(fnmatchcase(command, pattern) for pattern in ask_patterns)


def _get_edit_content(tool: Any, arguments: Any) -> str | None:
    if tool == "Edit":
        header = "@@ every occurrence @@" if get_field(arguments, "replace_all") else "@@"
        diff_lines = [header]
        for sign, name in (("-", "old_string"), ("+", "new_string")):
            text = get_string(arguments, name) or ""
            diff_lines += [sign + text_line for text_line in text.splitlines()]
        return "\n".join(diff_lines)
    if tool in ("Write", "NotebookEdit"):
        return get_string(arguments, "content" if tool == "Write" else "new_source")
    return None
