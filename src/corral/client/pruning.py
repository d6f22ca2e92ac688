"""Removes the worktrees whose work is merged, or that have none."""

from collections.abc import Awaitable, Callable, Iterable

from msgspec.structs import replace

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.results import Agent, Operation, Workspace

# These mean that the worktree has changed since it was listed, so it is no longer due.
_SKIPPED_CODES = (
    ErrorCode.WORKSPACE_NOT_MERGED,
    ErrorCode.WORKSPACE_NOT_FOUND,
    ErrorCode.AGENT_BUSY,
)


def select_workspaces(
    workspaces: list[Workspace], agents: Iterable[Agent], on_note: Callable[[str], object]
) -> list[Workspace]:
    """Newest first, so that a worktree is removed before the one that it was merged into."""
    used_ids = {agent.workspace_id for agent in agents if agent.status != "stopped"}
    selected = []
    for workspace in reversed(workspaces):
        changes = workspace.changes
        if not changes or changes.state not in ("merged", "unchanged") or workspace.id in used_ids:
            continue
        if changes.unique_file_count:
            on_note(
                f"{workspace.branch}: kept for its ignored files, which exist nowhere else. "
                f"`corral workspace rm {workspace.id}` lists them, and --force deletes them."
            )
        else:
            selected.append(workspace)
    return selected


async def remove_workspaces(
    selected: list[Workspace],
    remove_workspace: Callable[[str], Awaitable[Operation]],
    on_note: Callable[[str], object],
) -> list[Workspace]:
    """One at a time, because two worktrees may each count as merged by the other's branch."""
    removed: list[Workspace] = []
    failures: list[str] = []
    for workspace in selected:
        try:
            operation = (await remove_workspace(workspace.id)).check()
        except CorralError as error:
            if error.code == ErrorCode.CANCELED:  # as by `daemon stop`, which the next would undo
                raise
            report = on_note if error.code in _SKIPPED_CODES else failures.append
            report(f"{workspace.branch}: {error.message}")
        else:
            removed.append(replace(workspace, status="removed"))
            for note in operation.notes:
                on_note(f"{workspace.branch}: {note}")
    if failures:
        summary = f"Removed {len(removed)} of {len(selected)} workspaces."
        raise CorralError(ErrorCode.WORKSPACE_FAILED, "\n".join((summary, *failures)))
    return removed
