"""Turning a worktree's files into a tree object, with no change to its HEAD or its index."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from corral.actors.workspace.jobs import copying, filesystem, sandboxed
from corral.actors.workspace.jobs.git import NO_HOOKS, Git, format_paths
from corral.actors.workspace.jobs.interface import DIRECTORY_MISSING, FAILED, JobError
from corral.protocol.storage.trust_files import MARKER_NAME
lazy from corral.actors.keeper.sandbox.git import layout

_COMMAND_BY_STATE_FILE = {
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "BISECT_LOG": "bisect",
}
# What git needs of an admin directory: what it changes, and what it only reads.
_COPIED_ENTRIES = ("HEAD", "index", "sharedindex.*", "reftable")
_LINKED_ENTRIES = ("config.worktree", "info", "git-crypt", "modules")


class ScratchWorktree:
    """A worktree's files, under a temporary HEAD and index."""

    def __init__(self, root: str, git_dir: str, repositories: str, is_sandboxed: bool) -> None:
        self.root, self._git_dir, self._repositories = root, git_dir, repositories
        self.admin_dir = Path(git_dir, "worktrees", os.path.basename(root))
        if not (os.path.isdir(root) and self.admin_dir.is_dir()):
            message = f"The worktree {root}, or its repository {git_dir}, is missing. Put it back."
            raise JobError(DIRECTORY_MISSING, message)
        self.is_sandboxed = is_sandboxed or sandboxed.was_writable(repositories, root)
        sandboxed.export_commits(repositories, root)
        # It is in the repository, so that `includeIf "gitdir:..."` selects the same identity.
        self._scratch_dir = self.admin_dir / "corral-scratch"

    @property
    def is_restricted(self) -> bool:
        """Whether the files are from sandboxed work or a pull request, so nothing may run them."""
        return self.is_sandboxed or (self.admin_dir / MARKER_NAME).exists()

    def get_real_git(self) -> Git:
        git = Git(self.root, NO_HOOKS, GIT_DIR=str(self.admin_dir), GIT_WORK_TREE=self.root)
        return sandboxed.restrict_git(git) if self.is_restricted else git

    @contextlib.contextmanager
    def open_git(self) -> Iterator[Git]:
        """Yield a Git with a copy of the index, and a HEAD that is detached at the same commit."""
        scratch_dir, real_git = self._scratch_dir, self.get_real_git()
        head = real_git.resolve_commit("HEAD")
        if head is None:
            raise JobError(FAILED, f"HEAD has no commit in {self.root}. Switch to a branch there.")
        filesystem.delete_path(scratch_dir)
        scratch_dir.mkdir()
        try:
            for path in (path for name in _COPIED_ENTRIES for path in self.admin_dir.glob(name)):
                # git relies on the index's mtime.
                path.copy_into(scratch_dir, preserve_metadata=True)
            for path in (path for name in _LINKED_ENTRIES for path in self.admin_dir.glob(name)):
                (scratch_dir / path.name).symlink_to(path)
            (scratch_dir / "commondir").write_bytes(os.fsencode(f"{self._git_dir}\n"))
            git = real_git.with_options("core.splitIndex=false", GIT_DIR=str(scratch_dir))
            git.run("update-ref", "--no-deref", "HEAD", head)
            yield git
        finally:
            filesystem.delete_path(scratch_dir)

    def require_no_command_in_progress(self) -> None:
        """Midway through a rebase, for example, the files lack a part of the work."""
        directories = [self.admin_dir]
        if self.is_sandboxed and (
            repository := layout.find_repository(Path(self._repositories), Path(self.root))
        ):
            directories.append(repository.private_own_dir)
        for name, command in _COMMAND_BY_STATE_FILE.items():
            if any(os.path.lexists(directory / name) for directory in directories):
                message = f"A `git {command}` is in progress in {self.root}. "
                raise JobError(FAILED, message + "Finish or abort it, and repeat the request.")

    def list_copied_paths(self, git: Git, project: str, base: str) -> set[str]:
        """Return what `copy` brought in, except what the repository tracks at `base`."""
        paths = copying.list_copied_paths(str(self.admin_dir), project)
        if paths:
            paths -= set(git.run_records("ls-tree", "-r", "-z", "--name-only", base))
        return paths


def stage_changes(git: Git, excluded_paths: set[str]) -> str:
    """Make the index match the files, without `excluded_paths`, and return its tree.

    `git add` would store the contents of those, and start git in each submodule.
    """
    listing = git.run_records("diff-files", "-z", "--name-status", "--ignore-submodules=dirty")
    changes = list(zip(listing[::2], listing[1::2], strict=True))
    deleted_paths = {path for status, path in changes if status == "D"}
    _update_index(git, deleted_paths | excluded_paths, "--force-remove")
    paths = {path for _, path in changes} - deleted_paths
    paths.update(git.run_records("ls-files", "-z", "--others", "--exclude-standard"))
    paths -= excluded_paths
    if nested_paths := sorted(path for path in paths if path.endswith("/")):
        raise JobError(
            FAILED,
            f"Cannot commit {format_paths(nested_paths)} in {git.directory}: it is a repository of "
            "its own. Delete its .git, add it as a submodule, or list it in .gitignore.",
        )
    _update_index(git, paths, "--add", "--remove", "--replace")
    return git.run_text("write-tree")


def _update_index(git: Git, paths: Iterable[str], *options: str) -> None:
    if records := "".join(f"{path}\0" for path in sorted(paths)):
        git.run("update-index", *options, "-z", "--stdin", stdin=os.fsencode(records))
