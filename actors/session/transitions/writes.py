"""Tracks what a turn may have written, so that --require-changes can attribute changes."""

from corral.actors.providers.events import ToolResult
from corral.actors.session.context import SessionContext
from corral.actors.session.permissions import EDIT_KINDS
from corral.actors.session.state import ActiveTurn

MAX_EDITED_PATHS = 100  # they are checkpointed
_READ_ONLY_KINDS = ("read", "search", "fetch")


def record_tool_call(turn: ActiveTurn, kind: str | None) -> None:
    if kind not in _READ_ONLY_KINDS:
        turn.is_read_only = False
        turn.has_only_edits &= kind in EDIT_KINDS


def record_tool_result(context: SessionContext, turn: ActiveTurn, result: ToolResult) -> None:
    """Call this before the transcript closes the tool call."""
    tool = context.state.log.tools.get(result.id)
    is_edit = tool is not None and tool.kind in EDIT_KINDS and result.status == "completed"
    if tool and is_edit and turn.task.require_changes:
        paths = tuple(dict.fromkeys((*turn.edited_paths, *tool.paths)))
        turn.edited_paths = paths[-MAX_EDITED_PATHS:]
        turn.has_only_edits &= bool(tool.paths) and len(paths) <= MAX_EDITED_PATHS


def record_open_tools(context: SessionContext, turn: ActiveTurn) -> None:
    """An edit that has no result at the end of the turn may have been applied."""
    if any(tool.kind in EDIT_KINDS for tool in context.state.log.tools.values()):
        turn.has_only_edits = False
