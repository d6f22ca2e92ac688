"""Encodes a workspace's record for the jobs that compare it with its target branch."""

import msgspec

from corral.actors.workspace.jobs.interface import WorktreeInfo
from corral.protocol.messages.workspaces import WorkspaceRecord


def encode_worktree_info(record: WorkspaceRecord) -> str:
    checkout = record.checkout
    assert checkout
    info = WorktreeInfo(
        root=checkout.root,
        git_dir=checkout.git_dir or "",
        project=checkout.project or "",
        branch=checkout.branch,
        base=checkout.base or "",
        target=checkout.target,
        merged_head=checkout.merged_head,
        merged_commit=checkout.merged_commit,
        setup_ended_at=checkout.setup_ended_at,
    )
    return msgspec.json.encode(vars(info)).decode()
