"""Builds the details of a permission request that are shown to the user."""

import re

import msgspec
from msgspec.structs import replace

from corral.actors.providers.events import PermissionRequested
from corral.actors.session.messages import PermissionFacts
from corral.actors.session.permissions import SANDBOX_KIND
from corral.actors.session.state import PermissionRequest, Tool
from corral.protocol.api.codec import is_shallow
from corral.protocol.api.results import PermissionDetails

MAX_CONTENT_CHARS = 32_000
MAX_REASON_CHARS = 2000


def build_details(tool: Tool, reason: str | None, content: str | None) -> PermissionDetails:
    return PermissionDetails(
        kind=SANDBOX_KIND if tool.leaves_sandbox else tool.kind and escape_controls(tool.kind),
        reason=_truncate_text(reason, MAX_REASON_CHARS),
        forced=tool.forced,
        command=escape_controls(tool.command)
        if tool.command and tool.command != tool.title
        else None,
        content=_truncate_text(content, MAX_CONTENT_CHARS),
    )


def get_content(tool: Tool, event: PermissionRequested) -> str | None:
    """The title of an MCP tool's call is only its name, so the arguments are the content."""
    arguments = event.call.input
    if event.content or tool.kind not in (None, "other") or not arguments:
        return event.content
    return msgspec.json.encode(arguments).decode() if is_shallow([arguments]) else None


def complete_details(
    request: PermissionRequest, facts: PermissionFacts, is_pending: bool
) -> PermissionDetails:
    """Add resolved paths. Variables may hold secrets, so only a pending request has them."""
    tool, details = request.tool, request.details or PermissionDetails()
    cwd = facts.command_cwd or (facts.cwd if tool.leaves_sandbox else None)
    title_words = {word.removesuffix(",") for word in request.title.split()}
    paths = (path for path in dict.fromkeys(facts.paths) if path not in title_words)
    variables = tool.variables if is_pending else ()
    return replace(
        details,
        cwd=cwd and escape_controls(cwd),
        env=tuple(escape_controls(f"{name}={value}") for name, value in variables),
        paths=tuple(map(escape_controls, paths)),
    )


def escape_controls(text: str) -> str:
    """Escape what a terminal would interpret, hide or reorder. Tabs and newlines stay."""
    return re.sub(r"[^\t\n -~]", _escape_character, text)


def _escape_character(match: re.Match[str]) -> str:
    return match[0] if match[0].isprintable() else ascii(match[0])[1:-1]


def _truncate_text(text: str | None, max_chars: int) -> str | None:
    if not text:
        return None
    suffix = f"\n[{len(text) - max_chars} more characters]" if len(text) > max_chars else ""
    return escape_controls(text[:max_chars]) + suffix
