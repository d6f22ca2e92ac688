"""Fast-forwarding the index and files of the checkout that has a merge's target."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from corral.actors.workspace.jobs import sandboxed
from corral.actors.workspace.jobs.git import Git
from corral.actors.workspace.jobs.interface import (
    FAILED,
    JobError,
    JobPaths,
    SwapTarget,
    write_note,
)
from corral.protocol.storage.trust_files import MARKER_NAME

# By the file that shows it: a command that has yet to make a commit on the branch.
_COMMAND_BY_STATE_FILE = {
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "rebase-apply/applying": "am",
}
_NAME_OPTIONS = ("-z", "--name-only", "--no-renames")


def find_checkout(
    git: Git, ref: str, request: SwapTarget, paths: JobPaths
) -> TargetCheckout | None:
    """Return the checkout that has `ref`, if any."""
    for pattern in ("rebase-*/head-name", "worktrees/*/rebase-*/head-name"):
        for path in Path(request.git_dir).glob(pattern):
            if path.read_bytes().strip() == os.fsencode(ref):  # its --abort would undo the merge
                message = f"{request.target} is being rebased ({path.parent}). "
                raise JobError(FAILED, message + "Finish or abort that, and repeat the merge.")
    directory = ""
    for line in git.run_records("worktree", "list", "--porcelain", "-z"):
        if line.startswith("worktree "):
            directory = line.removeprefix("worktree ")
        elif line == f"branch {ref}":
            # git lists a git directory that is separate from its checkout in that checkout's place.
            if directory == request.git_dir:
                directory = request.project
            if not os.path.lexists(f"{directory}/.git"):
                message = f"{request.target} is checked out in {directory}, which is missing. "
                raise JobError(FAILED, message + "Restore it, or run `git worktree prune`.")
            return TargetCheckout(directory, request, paths)
    return None


class TargetCheckout:
    def __init__(self, root: str, request: SwapTarget, paths: JobPaths) -> None:
        was_sandboxed = sandboxed.was_writable(paths.repositories, root)
        git = sandboxed.pin_repository(paths.repositories, root) if was_sandboxed else Git(root)
        self.root = root
        self.admin_dir = Path(git.run_text("rev-parse", "--absolute-git-dir"))
        is_untrusted = request.is_untrusted or (self.admin_dir / MARKER_NAME).exists()
        # A hook or a filter may run a file of the checkout, which the merge is about to replace.
        is_restricted = was_sandboxed or request.is_sandboxed or is_untrusted
        self.git = sandboxed.restrict_git(git) if is_restricted else git
        self._old_commit, self._new_commit = request.tip, request.commits[-1]
        self._changed_paths = self.list_changed_paths(self._old_commit, self._new_commit)
        self._marker = self.admin_dir / "corral-swap"
        self._scratch_index = paths.own_scratch

    def list_changed_paths(self, old_commit: str, new_commit: str) -> list[str]:
        options = ("-r", *_NAME_OPTIONS, "--ignore-submodules=none")
        return self.git.run_records("diff-tree", *options, old_commit, new_commit)

    def find_obstacles(self) -> dict[str, str]:
        """Map each path that cannot be updated to an uncommitted file that is in its way.

        Ignored files count too, although git would overwrite them.
        """
        git = self.git
        git.try_run("update-index", "--ignore-submodules", "--refresh")
        dirty_paths = {
            *git.run_records("diff-files", *_NAME_OPTIONS, "--ignore-submodules"),
            *git.run_records("diff-index", "--cached", *_NAME_OPTIONS, self._old_commit, "--"),
        }
        tags = {entry[2:]: entry[0] for entry in git.run_records("ls-files", "-z", "-v")}
        tracked_paths = set(tags)
        obstacles = {}
        for path in self._changed_paths:
            if path in dirty_paths or (tags.get(path, "H") != "H" and self._has_hidden_edit(path)):
                obstacles[path] = path
            elif path not in tracked_paths or self._replaces_submodule(path):
                for occupant in self._list_occupants(path):
                    if occupant in dirty_paths or occupant not in tracked_paths:
                        obstacles[path] = occupant
                        break
        return obstacles

    def _has_hidden_edit(self, path: str) -> bool:
        """`diff-files` does not compare a file that is marked assume-unchanged or skip-worktree."""
        if not Path(self.root, path).is_file(follow_symlinks=False):
            return False
        actual_id = self.git.run_text("hash-object", "--", path)
        return actual_id != self.git.try_text("rev-parse", f"{self._old_commit}:{path}")

    def _replaces_submodule(self, path: str) -> bool:
        """To write a file at a submodule's path, git deletes it with any uncommitted changes."""
        if not Path(self.root, path).is_dir(follow_symlinks=False):
            return False
        return self.git.try_text("cat-file", "-t", f"{self._new_commit}:{path}") == "blob"

    def _list_occupants(self, path: str) -> Iterator[str]:
        """Yield the files that a new file at `path` would replace, also in a submodule."""
        for prefix in map(str, reversed((PurePath(path), *PurePath(path).parents[:-1]))):
            location = Path(self.root, prefix)
            if not location.is_dir(follow_symlinks=False):
                if os.path.lexists(location):
                    yield prefix
                return
        for directory, _, names in Path(self.root, path).walk():
            yield from (str((directory / name).relative_to(self.root)) for name in names)

    def update_files(self, ref: str) -> None:
        """Call it while `ref` and HEAD are locked."""
        if self.git.try_text("symbolic-ref", "-q", "HEAD") != ref:
            raise JobError(FAILED, f"{self.root} has just left {ref}. Repeat the merge.")
        for name, command in _COMMAND_BY_STATE_FILE.items():
            if (self.admin_dir / name).exists():
                message = f"`git {command}` is in progress in {self.root}, which has {ref}. "
                raise JobError(FAILED, message + "Finish or abort that, and repeat the merge.")
        self._switch_files(self._old_commit, self._new_commit, "--dry-run")
        self._marker.write_text(self._new_commit)
        self._switch_files(self._old_commit, self._new_commit)

    def finish_update(self) -> None:
        """Do what `git merge` does once the branch has moved."""
        self._marker.unlink(missing_ok=True)
        self.git.try_run("update-ref", "--no-deref", "ORIG_HEAD", self._old_commit)
        hook = ("hook", "run", "--ignore-missing", "post-merge", "--", "0")
        exit_code, _, output = self.git.try_run(*hook)
        if exit_code:
            write_note(f"The post-merge hook exited with status {exit_code}. {output}".rstrip())

    def recover_update(self, reverts_files: bool) -> None:
        """Clean up after `update_files`, wherever it ended. Later edits by a person are kept."""
        if not (self._marker.exists() and self._marker.read_text() == self._new_commit):
            return
        try:
            if reverts_files:
                self._revert_files()
        finally:
            self._marker.unlink()

    def _revert_files(self) -> None:
        # The index is written last, so it may not know of the files that have been updated.
        options = ("--add", "--remove", "--replace", "-z", "--stdin")
        self.git.run("update-index", *options, stdin=_join_paths(self._list_updated_paths()))
        self._switch_files(self._new_commit, self._old_commit)
        # git deletes a file before it writes the new version.
        missing_paths = set(self.git.run_records("ls-files", "-z", "--deleted"))
        stdin = _join_paths(missing_paths.intersection(self._changed_paths))
        self.git.run("checkout-index", "--index", "-z", "--stdin", stdin=stdin)

    def _list_updated_paths(self) -> list[str]:
        git = self.git.with_options("core.splitIndex=false", GIT_INDEX_FILE=self._scratch_index)
        try:
            git.run("read-tree", self._new_commit)
            git.try_run("update-index", "-q", "--ignore-submodules", "--refresh")
            new_paths = set(git.run_records("ls-files", "-z"))
            other_paths = set(git.run_records("diff-files", *_NAME_OPTIONS, "--ignore-submodules"))
        finally:
            Path(self._scratch_index).unlink(missing_ok=True)
        return sorted((new_paths - other_paths).intersection(self._changed_paths))

    def _switch_files(self, old_commit: str, new_commit: str, *options: str) -> None:
        self.git.run(
            "read-tree", "-m", "-u", "--no-recurse-submodules", *options, old_commit, new_commit
        )


def _join_paths(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))
