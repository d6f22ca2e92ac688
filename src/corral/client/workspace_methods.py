"""The methods of both clients that manage workspaces and disk space."""

from collections.abc import Callable
from functools import partial
from itertools import batched
from typing import Unpack

from msgspec.structs import replace

from corral.client.arguments import Duration, build_request, convert_duration
from corral.client.connection import DaemonConnection
from corral.protocol.api import replies, requests
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.results import Changes, Collection, Diff, Operation, Workspace
lazy from corral.client import builders, pruning, turns
lazy from corral.client.environment import capture_environment
lazy from corral.client.options import (
    ControlWorkspaceOptions,
    CreateWorkspaceOptions,
    PushWorkspaceOptions,
    RemoveWorkspaceOptions,
)


class WorkspaceMethods:
    """A workspace is named by its id or a unique prefix, its branch, an agent's title or a key."""

    _connection: DaemonConnection

    async def workspace_create(self, **options: Unpack[CreateWorkspaceOptions]) -> Operation:
        """Create a worktree of the repository that contains `cwd`, or else register `cwd`."""
        request = builders.build_create_workspace(options, self._connection.host)
        return await turns.execute_request(self._connection, request, options)

    async def workspace_archive(
        self, workspace: str, **options: Unpack[ControlWorkspaceOptions]
    ) -> Operation:
        """Archive the workspace's agents, and its worktree with all its files."""
        request = builders.build_control_workspace("archive", workspace, options)
        return await turns.execute_request(self._connection, request, options)

    async def workspace_restore(
        self, workspace: str, **options: Unpack[ControlWorkspaceOptions]
    ) -> Operation:
        """Restore an archived workspace. `send` to one of its agents does so too."""
        request = builders.build_control_workspace("restore", workspace, options)
        return await turns.execute_request(self._connection, request, options)

    async def workspace_push(
        self, workspace: str, **options: Unpack[PushWorkspaceOptions]
    ) -> Operation:
        """Commit on a worktree's branch, and push that. With `open_pr`, `text` is the URL."""
        request = builders.build_push_workspace(workspace, options)
        return await turns.execute_request(self._connection, request, options)

    async def workspace_rm(
        self, workspace: str, **options: Unpack[RemoveWorkspaceOptions]
    ) -> Operation:
        """Delete a worktree or its archive, its refs, and a branch that corral made for it.

        Without `force`, raise `workspace_not_merged` if it has work that is not merged or pushed.
        """
        request = builders.build_remove_workspace(workspace, options)
        operation = await turns.execute_request(self._connection, request, options)
        is_refused = operation.error and operation.error.code == ErrorCode.WORKSPACE_NOT_MERGED
        return operation.check() if is_refused else operation

    async def workspace_prune(
        self,
        *,
        dry_run: bool = False,
        host: str | None = None,
        on_note: Callable[[str], object] = lambda note: None,
    ) -> list[Workspace]:
        """Remove every worktree that is merged or unchanged and has no live agent, and return them.

        If a removal fails, the others continue, and a CorralError is raised at the end.
        """
        workspaces = await self.workspace_ls(all=True, changes=True, host=host)
        request = requests.ListAgents(limit=0)
        reply = await self._connection.call(request, replies.AgentListReply, host)
        selected = pruning.select_workspaces(workspaces, reply.agents, on_note)
        if dry_run:
            return selected
        remove_workspace = partial(self.workspace_rm, host=host)
        return await pruning.remove_workspaces(selected, remove_workspace, on_note)

    async def workspace_ls(
        self, *, all: bool = False, changes: bool = False, host: str | None = None
    ) -> list[Workspace]:
        """List the workspaces that are not archived, or all. `changes` runs git in each."""
        request = build_request(requests.ListWorkspaces, all=all)
        reply = await self._connection.call(request, replies.WorkspaceListReply, host)
        workspaces = list(reply.workspaces)
        return await self._add_changes(workspaces, host) if changes else workspaces

    async def _add_changes(self, workspaces: list[Workspace], host: str | None) -> list[Workspace]:
        ids = (workspace.id for workspace in workspaces if workspace.kind == "worktree")
        changes_by_id: dict[str, Changes | None] = {}
        for chunk in batched(ids, requests.MAX_COMPARED_WORKSPACES, strict=False):
            request = requests.CompareWorkspaces(chunk)
            reply = await self._call_with_environment(request, replies.WorkspaceListReply, host)
            changes_by_id |= {workspace.id: workspace.changes for workspace in reply.workspaces}
        return [replace(item, changes=changes_by_id.get(item.id)) for item in workspaces]

    async def workspace_inspect(self, workspace: str, *, host: str | None = None) -> Workspace:
        """Return one workspace. `recovery` says whether it can be restored."""
        request = build_request(requests.InspectWorkspace, workspace=workspace)
        return (await self._call_with_environment(request, replies.WorkspaceReply, host)).workspace

    async def workspace_diff(
        self, workspace: str, *, name_only: bool = False, host: str | None = None
    ) -> Diff:
        """Return the changes since the base, whether committed, staged, changed or untracked."""
        request = build_request(requests.DiffWorkspace, workspace=workspace, name_only=name_only)
        return (await self._call_with_environment(request, replies.DiffReply, host)).diff

    async def gc(
        self,
        *,
        older_than: Duration | None = None,
        max_log_mib: int | None = None,
        dry_run: bool = False,
        force: bool = False,
    ) -> Collection:
        """Compact old archives and delete old event logs. Only `force` deletes ignored files."""
        request = build_request(
            requests.Collect,
            older_than=convert_duration("older_than", older_than),
            max_log_bytes=None if max_log_mib is None else max_log_mib * (1 << 20),
            dry_run=dry_run,
            force=force,
        )
        return (await self._call_with_environment(request, replies.CollectionReply)).collection

    async def _call_with_environment[R: replies.Reply](
        self, request: requests.WorkspaceQuery, reply_type: type[R], host: str | None = None
    ) -> R:
        """A workspace query runs git, in the caller's environment."""
        return await self._connection.call(request, reply_type, host, capture_environment())
