"""Comparing a worktree with its target branch: is its work merged, and what would deleting it lose?

It writes nothing into the repository. What it cannot prove to be merged counts as unmerged.
"""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
lazy from concurrent.futures import ThreadPoolExecutor

from corral.actors.workspace.jobs import (
    containment,
    copying,
    diff,
    diff_base,
    filesystem,
    nested_repositories,
    sandboxed,
    staging,
    trust,
    unique_files,
)
from corral.actors.workspace.jobs.archive_format import NO_FETCH, Archive
from corral.actors.workspace.jobs.git import NO_HOOKS, Git, format_paths
from corral.actors.workspace.jobs.interface import (
    FAILED,
    PROJECT_MISSING,
    CompareResult,
    CompareWorktrees,
    JobError,
    JobPaths,
    WorktreeInfo,
    write_result,
)
from corral.protocol.storage.paths import exists
from corral.protocol.storage.trust_files import MARKER_NAME

_STATE_FILES = ("rebase-merge", "rebase-apply", "MERGE_HEAD")
# It prints "TAG MODE OID STAGE\tPATH" for each index entry, again with the tag C if its file has
# changed, and "? PATH" for each untracked file.
_LIST_FILES = ("ls-files", "-zv", "--cached", "--stage", "--modified", "-o", "--exclude-standard")


@dataclasses.dataclass
class Comparison:
    state: str  # a value of `Changes.state`
    target: str
    file_count: int
    added_line_count: int
    deleted_line_count: int
    losses: list[str]  # descriptions of the work that is neither merged nor pushed
    unique_paths: list[str]  # see `list_unique_paths`. It is empty if there are `losses`


def decode_worktree_info(text: str) -> WorktreeInfo:
    return WorktreeInfo(**json.loads(text))


def compare_worktrees(request: CompareWorktrees, paths: JobPaths) -> None:
    """Leave out a worktree that cannot be read, such as one that is being archived."""

    read_links = functools.cache(filesystem.read_worktree_links)  # once for each repository

    def try_compare(worktree: WorktreeInfo) -> CompareResult:
        archive = Archive(Path(paths.archives, Path(worktree.root).name))
        with (
            contextlib.suppress(JobError, OSError),
            archive.hold_lock() if exists(archive.tree) else contextlib.nullcontext(),
        ):
            result = compare_worktree(worktree, paths, read_links(Path(worktree.git_dir)))
            return CompareResult(
                workspace_ids=(archive.directory.name,),
                states=(result.state,),
                targets=(result.target,),
                file_counts=(result.file_count,),
                added_line_counts=(result.added_line_count,),
                deleted_line_counts=(result.deleted_line_count,),
                loss_counts=(len(result.losses),),
                unique_file_counts=(len(result.unique_paths),),
            )
        return CompareResult()

    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        for result in executor.map(try_compare, map(decode_worktree_info, request.worktree_infos)):
            write_result(result)


def compare_worktree(
    worktree: WorktreeInfo, paths: JobPaths, links: dict[str, str] | None = None
) -> Comparison:
    """The caller holds the lock of its archive, if it has one. `links` is for `find_admin_dirs`."""
    if not exists(Path(worktree.git_dir)):
        raise JobError(PROJECT_MISSING, f"The repository {worktree.git_dir} is gone.")
    # Importing `tempfile` would take as long as two git commands.
    scratch = Path(f"{paths.own_scratch}.{os.urandom(8).hex()}")
    scratch.mkdir(mode=0o700)
    try:
        return _Comparer(worktree, paths, scratch, links).compare()
    finally:
        filesystem.delete_path(scratch)


def _is_unchanged_file(entry: str) -> bool:
    """A submodule does not count: it may hold work that its entry does not show."""
    return entry.startswith(("H 100", "H 120"))


class _Comparer:
    def __init__(
        self, worktree: WorktreeInfo, paths: JobPaths, scratch: Path, links: dict[str, str] | None
    ) -> None:
        self._worktree, self._repositories, self._links = worktree, paths.repositories, links
        root = Path(worktree.root)
        archive = Archive(Path(paths.archives, root.name))
        self._archive = archive if exists(archive.tree) else None
        self._manifest = archive.read_manifest() if self._archive else None
        self._tree = archive.tree if self._archive else root
        parent = archive.admin_copies if self._archive else Path(worktree.git_dir, "worktrees")
        self._admin_dir = parent / root.name
        # A worktree that was deleted by hand has at most HEAD and an index.
        self._has_files = exists(self._tree) and not archive.is_placeholder(self._tree)
        self._has_head = exists(self._admin_dir)
        if self._has_files and not self._has_head:
            raise JobError(FAILED, f"git no longer lists {root} as a worktree.")
        directory = str(self._tree if self._has_files else scratch)
        git = Git(
            directory,
            NO_HOOKS,
            "core.splitIndex=false",
            GIT_DIR=str(self._admin_dir if self._has_head else worktree.git_dir),
            GIT_WORK_TREE=directory,
            GIT_INDEX_FILE=str(scratch / "index"),
            **NO_FETCH,
        )
        self._was_sandboxed = sandboxed.was_writable(paths.repositories, worktree.root)
        if self._was_sandboxed:
            git = sandboxed.restrict_git(git)
        elif exists(self._admin_dir / MARKER_NAME):
            git = trust.disable_drivers(git)
        self._git = diff.redirect_objects(git, f"{scratch}/objects", f"{worktree.git_dir}/objects")
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(self._admin_dir / "index", scratch)  # git relies on the index's mtime
        self._has_index = exists(scratch / "index")

    def compare(self) -> Comparison:
        git, worktree = self._git, self._worktree
        branch = self._has_head and git.try_text("symbolic-ref", "-q", "HEAD")
        name = "HEAD" if self._has_head else f"refs/heads/{worktree.branch}"
        tip = git.resolve_commit(name)
        # The branch may have been moved or deleted since the archive was made.
        head = (self._manifest and self._manifest.head) or tip or worktree.base
        bases = [worktree.base]
        if self._has_head and head == tip != worktree.base:
            bases = diff_base.find_base_commits(git, worktree.base)
        if not self._has_index:
            git.run("read-tree", head)
        copied_paths = copying.list_copied_paths(str(self._admin_dir), worktree.project)
        if copied_paths:
            copied_paths -= set(git.run_records("ls-tree", "-r", "-z", "--name-only", bases[0]))
        paths = set(git.run_records("diff-index", "-z", "--cached", "--name-only", head, "--"))
        entries = git.run_records(*_LIST_FILES) if self._has_files else []
        tree, repositories = None, list[str]()
        if paths or not all(map(_is_unchanged_file, entries)):  # or else the tree is HEAD's
            if self._has_files:
                tree, repositories = self._stage_files(entries, copied_paths)
            else:
                tree = git.run_text("write-tree")
            paths.update(git.run_records("diff-tree", "-r", "-z", "--name-only", head, tree, "--"))
        uncommitted_paths = sorted(paths - copied_paths)
        commit = containment.commit_tree(git, tree, head) if tree and uncommitted_paths else head

        base = diff_base.merge_commits(git, bases) or worktree.base
        rows = [] if commit == base else containment.count_lines(git, base, commit)
        target = containment.Target(git, worktree, branch or name, bases)
        state = "unchanged" if commit in bases else target.get_state(commit)
        losses = []
        if state not in ("unchanged", "merged"):
            if uncommitted_paths:
                losses.append(f"uncommitted changes to {format_paths(uncommitted_paths)}")
            if head not in bases and not target.is_preserved(head):
                losses.append(target.describe_commits(head))
        other_losses = [
            *(f"the repository {path!r}" for path in repositories),
            *self._list_other_losses(target, head),
        ]
        if other_losses and state != "conflicting":
            state = "unmerged"
        added, deleted = (sum(row[index] for row in rows) for index in (0, 1))
        losses += other_losses
        unique_paths = []
        if self._has_files and not losses:
            admin_dir = self._admin_dir
            ignored_paths = nested_repositories.list_ignored_paths(
                git, admin_dir, self._was_sandboxed
            )
            unique_paths = unique_files.list_unique_paths(
                self._tree, copied_paths.union(ignored_paths), worktree, admin_dir
            )
        return Comparison(state, target.name, len(rows), added, deleted, losses, unique_paths)

    def _stage_files(self, entries: list[str], copied_paths: set[str]) -> tuple[str, list[str]]:
        """Return the tree that a merge would commit, and the nested repositories with work."""
        git, manifest = self._git, self._manifest
        # git does not compare files with these flags, so an edit to one would go unseen.
        flagged = (entry.partition("\t")[2] for entry in entries if entry[0] in "Shms")
        hidden = [path for path in flagged if exists(self._tree / path)]
        for flag in ("--no-assume-unchanged", "--no-skip-worktree") if hidden else ():
            self._update_index(hidden, flag)
        if manifest and manifest.dropped:
            self._update_index(list(manifest.dropped), "--assume-unchanged")
        repositories = [entry[2:] for entry in entries if entry[0] == "?" and entry.endswith("/")]
        tree = staging.stage_changes(git, copied_paths.union(repositories))
        repositories += nested_repositories.list_submodules_with_work(
            git, self._admin_dir, self._was_sandboxed
        )
        return tree, repositories

    def _update_index(self, paths: list[str], *options: str) -> None:
        stdin = os.fsencode("".join(f"{path}\0" for path in paths))
        self._git.run("update-index", "-z", *options, "--stdin", stdin=stdin)

    def _list_other_losses(self, target: containment.Target, head: str) -> Iterator[str]:
        """Yield the work that is neither in the files nor in `head`."""
        git, worktree = self._git, self._worktree
        if any(exists(self._admin_dir / name) for name in _STATE_FILES):
            yield "a rebase or a merge in progress"
        if self._archive:
            admin_dirs = list(self._archive.admin_copies.glob("*"))
        else:
            git_dir = Path(worktree.git_dir)
            admin_dirs = list(filesystem.find_admin_dirs(git_dir, self._tree, self._links))
        yield from (f"the worktree {d.name!r} in it" for d in admin_dirs if d != self._admin_dir)
        commit_by_ref = dict(target.own_branches)
        if self._was_sandboxed:
            commit_by_ref |= sandboxed.read_kept_refs(git, self._repositories, worktree.root)
            names = sandboxed.list_private_refs(
                git, self._repositories, worktree.root, worktree.git_dir
            )
            yield from (f"{name}, which only the sandbox has" for name in names)
        for ref, commit in commit_by_ref.items():
            is_in_head = commit in (head, worktree.base) or git.is_ancestor(commit, head)
            if not (is_in_head or target.is_preserved(commit)):
                yield f"{ref.removeprefix('refs/heads/')}: {target.describe_commits(commit)}"
