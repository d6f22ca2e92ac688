"""The work that a worktree has copied for `base_from`, which may be merged before its own."""

import os

from corral.actors.workspace.jobs.git import Git
from corral.actors.workspace.jobs.staging import ScratchWorktree, stage_changes

_IDENTITY = ("user.name=corral", "user.email=corral@localhost")


def get_start_ref(root: str) -> str:
    return f"refs/corral/starts/{os.path.basename(root)}"


def pin_start(worktree: ScratchWorktree, project: str, base: str) -> None:
    """Store the files of a new worktree as a commit, which is never merged itself."""
    with worktree.open_git() as git:
        tree = stage_changes(git, worktree.list_copied_paths(git, project, base))
        start, head_tree = git.run_text("rev-parse", "HEAD", "HEAD^{tree}").split()
        if tree != head_tree:
            arguments = ("commit-tree", "--no-gpg-sign", "-p", start, tree)
            start = git.with_options(*_IDENTITY).run_text(*arguments)
        git.run("update-ref", get_start_ref(worktree.root), start)


def find_merged_start(git: Git, root: str, base: str, target: str) -> str | None:
    """Return the pinned start if it follows `base`, and `target` has all its changes."""
    start = git.resolve_commit(get_start_ref(root))
    if not (start and git.is_ancestor(base, start)):
        return None
    tree, conflicts = git.merge_commits(target, start)
    is_merged = conflicts is None and tree == git.run_text("rev-parse", f"{target}^{{tree}}")
    return start if is_merged else None
