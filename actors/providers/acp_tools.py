"""Translates ACP tool calls, and the permission requests that refer to them."""

import posixpath
import re
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from corral.actors.providers import delegation
from corral.actors.providers.acp_messages import AcpParams, SessionUpdate
from corral.actors.providers.acp_traits import CLAUDE, CODEX, COPILOT, GEMINI
from corral.actors.providers.adapter import put_bounded
from corral.actors.providers.events import PermissionRequested, ToolCall, ToolResult, hash_content
from corral.actors.providers.json_values import get_field, get_list, get_string, join_strings
from corral.protocol.redaction import Unredacted

MAX_TRACKED_CALLS = 100
MAX_DETAIL_CHARS = 1 << 16
MAX_HASHED_DIFFS = 100
_GEMINI_DIRECTORY = re.compile(r"\[(?:in|current working directory) (.+?)\](?: \(| \[|$)")
_CODEX_MODES_WITHOUT_SANDBOX = ("agent-full-access", "external-sandbox")


class CallDetails(Struct, omit_defaults=True):
    """Fields from a call's earlier updates, which its permission request or result may omit."""

    cwd: Unredacted[str | None] = None
    diff: str | None = None
    content_hashes: tuple[str, ...] = ()
    output: str = ""  # the tail of the output that codex-acp has streamed


class ToolTracker(Struct, omit_defaults=True):
    details: dict[str, CallDetails] = {}

    def parse_update(self, update: SessionUpdate) -> tuple[ToolCall] | tuple[ToolCall, ToolResult]:
        call = _parse_call(update, update.meta)
        has_ended = update.status in ("completed", "failed")
        details = self._merge_details(call.id, update, has_ended)
        if has_ended:
            text = _get_text(update) or details.output or None
            return call, ToolResult(call.id, update.status, text)
        if details != CallDetails():
            put_bounded(self.details, call.id, details, MAX_TRACKED_CALLS)
        return (call,)

    def parse_request(
        self, token: str, params: AcpParams, agent_name: str | None, mode: str | None, cwd: str
    ) -> PermissionRequested:
        if not isinstance(update := params.tool_call, SessionUpdate):
            update = SessionUpdate()
        call = _parse_call(update, params.meta)
        details = self._merge_details(call.id, update, has_ended=False)
        kinds = [get_field(option, "kind") for option in get_list(params.options)]
        text, directory = _get_text(update), details.cwd
        if agent_name == GEMINI and call.kind == "execute":
            match = _GEMINI_DIRECTORY.match(text)
            directory = match[1] if match else None
        if agent_name == COPILOT and call.kind == "execute":  # its title is the model's description
            call = replace(call, title=get_string(call.input, "command") or call.title)
        reasons = (get_field(update.raw_input, "reason"), params.description, text)
        return PermissionRequested(
            token,
            call,
            reason=next(filter(None, map(get_string, reasons)), "")[:MAX_DETAIL_CHARS] or None,
            cwd=posixpath.join(cwd, directory) if directory else None,
            content=details.diff,
            content_hashes=details.content_hashes,
            leaves_sandbox=_is_sandbox_escalation(call, agent_name, mode),
            forced=agent_name == CLAUDE and _is_forced(call, kinds),
        )

    def _merge_details(self, call_id: str, update: SessionUpdate, has_ended: bool) -> CallDetails:
        details = self.details.pop(call_id, None) or CallDetails()
        if output := get_string(update.meta, "terminal_output_delta", "data"):
            details.output = (details.output + output)[-MAX_DETAIL_CHARS:]
        if has_ended:
            return details
        cwd = get_string(update.raw_input, "workdir") or get_string(update.raw_input, "cwd")
        parts = list(filter(_is_diff, get_list(update.content)))
        if parts:
            texts = (get_string(part, "newText") or "" for part in parts[:MAX_HASHED_DIFFS])
            details.content_hashes = tuple(map(hash_content, texts))
        diff = "".join(map(_format_diff, parts))
        if len(diff) > MAX_DETAIL_CHARS:
            diff = f"{diff[:MAX_DETAIL_CHARS]}\n[{len(diff) - MAX_DETAIL_CHARS} more characters]"
        return replace(details, cwd=cwd or details.cwd, diff=diff or details.diff)


def _parse_call(update: SessionUpdate, meta: Any) -> ToolCall:
    parts = (*get_list(update.locations), *get_list(update.content))
    paths = tuple(filter(None, (get_string(part, "path") for part in parts)))
    call_id, title, kind = map(get_string, (update.tool_call_id, update.title, update.kind))
    name = get_string(update.name) or get_string(update.meta, "toolName")  # Qwen Code's
    name = name or delegation.parse_acp_tool_name(title, update.raw_input)
    if get_field(meta, "is_mcp_tool_call") or get_field(meta, "is_mcp_tool_approval"):
        # codex-acp gives these the kind `execute`, which would make their titles commands.
        server, tool = (get_string(update.raw_input, key) for key in ("server", "tool"))
        kind, name = "other", f"mcp__{server}__{tool}" if server and tool else None
    return ToolCall(call_id or "", title, kind, update.raw_input, paths, name)


def _is_sandbox_escalation(call: ToolCall, agent_name: str | None, mode: str | None) -> bool:
    if agent_name == CODEX:
        # codex-acp runs sandboxed commands without a request, and never marks an escalation.
        is_escalation = call.kind == "execute" or call.name == "request_permissions"
        return is_escalation and mode not in _CODEX_MODES_WITHOUT_SANDBOX
    return agent_name == CLAUDE and (
        call.name == "SandboxNetworkAccess"
        or get_field(call.input, "dangerouslyDisableSandbox") is True
    )


def _is_forced(call: ToolCall, option_kinds: list[Any]) -> bool:
    """claude-agent-acp shows this only in the options that it offers.

    A safety check puts the rejection first. A user's `ask` rule removes `allow_always`, which a
    request about a file otherwise has, and a request about a command often lacks.
    """
    is_about_file = call.kind in ("read", "search", "edit")
    return option_kinds[:1] == ["reject_once"] or (
        is_about_file and "allow_always" not in option_kinds
    )


def _get_text(update: SessionUpdate) -> str:
    texts = (get_field(part, "content", "text") for part in get_list(update.content))
    return join_strings("\n", *texts)


def _is_diff(part: Any) -> bool:
    return bool(get_field(part, "type") == "diff")


def _format_diff(part: Any) -> str:
    """One hunk from the first changed line to the last, in linear time, unlike `difflib`."""
    old, new = ((get_string(part, key) or "").splitlines() for key in ("oldText", "newText"))
    for _ in range(2):  # removes the common prefix, then the common suffix
        pairs = enumerate(zip(old, new, strict=False))
        differences = (index for index, (left, right) in pairs if left != right)
        start = next(differences, min(len(old), len(new)))
        old, new = old[start:][::-1], new[start:][::-1]
    path = get_string(part, "path")
    changes = (*(f"-{line}" for line in old), *(f"+{line}" for line in new))
    return "\n".join((f"--- {path}", f"+++ {path}", *changes)) + "\n"
