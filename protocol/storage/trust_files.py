"""The files in a git directory that record untrusted commits. Jobs import this: keep it fast."""

import os

# In the common directory: one empty file for each untrusted pull request, named by its head commit.
_REGISTRY = "info/corral-untrusted"
# In an untrusted worktree's own git directory. It holds the commit that caused that, or is empty.
MARKER_NAME = "corral-untrusted"


def get_registry_path(git_dir: str) -> str:
    return f"{git_dir}/{_REGISTRY}"


def get_marker_path(git_dir: str, root: str) -> str:
    return f"{git_dir}/worktrees/{os.path.basename(root)}/{MARKER_NAME}"
