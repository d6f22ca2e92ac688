"""Reverting `create_worktree`, before any prompt has been delivered.

The directory is first renamed to `archives/ID.recovered`. Only files that git or the user's
checkout also has are deleted from there, because any other may be a person's only copy.
"""

import contextlib
import filecmp
import os
import shutil
from pathlib import Path

from corral.actors.workspace.jobs import filesystem, sandboxed, spare, trust
from corral.actors.workspace.jobs.create import get_private_ref, make_reflog_marker
from corral.actors.workspace.jobs.git import NO_HOOKS, Git
from corral.actors.workspace.jobs.inherited_work import get_start_ref
from corral.actors.workspace.jobs.interface import (
    RECOVERED_SUFFIX,
    JobError,
    RemoveWorktree,
    write_note,
)
from corral.protocol.storage.paths import exists
from corral.protocol.storage.trust_files import MARKER_NAME


def remove_worktree(request: RemoveWorktree, archives: str, repositories: str) -> None:
    root, branch, source = request.root, request.branch, request.source
    arguments = ("rev-parse", "--path-format=absolute", "--git-common-dir")
    git_dir = request.git_dir or (source and Git(source).try_text(*arguments)) or ""
    recovered = Path(archives, Path(root).name + RECOVERED_SUFFIX)
    # By name too: git may have been killed before it wrote the `gitdir` file.
    own_admin_dir = Path(git_dir, "worktrees", Path(root).name)
    was_sandboxed = sandboxed.was_writable(repositories, root)
    sandboxed.export_commits(repositories, root)
    spare.SpareWorktree(root, git_dir).delete_files(archives)
    if os.path.lexists(root):
        shutil.move(root, recovered)
    if exists(recovered):
        _delete_duplicates(recovered, own_admin_dir if git_dir else None, request, was_sandboxed)
    if git_dir and exists(Path(git_dir)):
        for admin_dir in {own_admin_dir, *filesystem.find_admin_dirs(Path(git_dir), Path(root))}:
            filesystem.delete_admin_dir(admin_dir)
        # With no hook, because one that hangs may be why this was canceled.
        git = Git("/", NO_HOOKS, GIT_DIR=git_dir)
        _remove_branch(git, branch, make_reflog_marker(root))
        for ref in filter(git.resolve_commit, (get_private_ref(root), get_start_ref(root))):
            git.run("update-ref", "-d", ref)
    sandboxed.delete_private_repository(repositories, root)
    if exists(recovered):
        write_note(f"The worktree was removed. Its new and changed files are in {recovered}.")


def _delete_duplicates(
    tree: Path, admin_dir: Path | None, request: RemoveWorktree, was_sandboxed: bool
) -> None:
    unchanged_paths, project = {".git"}, request.project
    with contextlib.suppress(JobError):  # then no file is proven to be unchanged
        if admin_dir and exists(admin_dir):
            unchanged_paths |= _list_unchanged_paths(tree, admin_dir, request.branch, was_sandboxed)

    def is_duplicate(path: str) -> bool:
        return path in unchanged_paths or bool(
            project and _is_copy(tree / path, Path(project, path))
        )

    filesystem.delete_matching_files(tree, is_duplicate)


def _list_unchanged_paths(
    tree: Path, admin_dir: Path, branch: str, was_sandboxed: bool
) -> set[str]:
    git = Git(tree, NO_HOOKS, GIT_DIR=str(admin_dir), GIT_WORK_TREE=str(tree))
    if was_sandboxed or exists(admin_dir / MARKER_NAME):
        git = trust.disable_drivers(git)
    # The commits of a detached HEAD are lost with the worktree.
    ref = git.try_text("symbolic-ref", "-q", "HEAD") or f"refs/heads/{branch}"
    if not exists(admin_dir / "index"):  # the checkout was interrupted
        git = git.with_options(GIT_INDEX_FILE=f"{admin_dir}/index.{os.getpid()}")
        git.run("read-tree", ref)
    # Other tags mark files that git does not compare, such as assume-unchanged ones.
    compared_paths = {entry[2:] for entry in git.run_records("ls-files", "-zv") if entry[0] == "H"}
    options = ("-z", "--name-only", "--no-renames", "--ignore-submodules=dirty")
    return compared_paths.difference(git.run_records("diff", *options, ref, "--"))


def _is_copy(path: Path, original: Path) -> bool:
    if path.is_symlink():
        texts = path.readlink(), original.readlink()
        return texts[0] == texts[1] or path.resolve() == original.resolve()
    return not original.is_symlink() and filecmp.cmp(path, original, shallow=False)


def _remove_branch(git: Git, branch: str, expected_marker: str) -> None:
    ref = f"refs/heads/{branch}"
    reflog = git.try_text(
        "log", "--walk-reflogs", "--no-show-signature", "--format=%H %gs", ref, "--"
    )
    first_commit, _, message = (reflog or "").rpartition("\n")[2].partition(" ")
    if message == expected_marker:
        delete_unused_branch(git, branch, first_commit)


def delete_unused_branch(git: Git, branch: str, expected_commit: str) -> None:
    ref = f"refs/heads/{branch}"
    is_checked_out = f"branch {ref}" in git.run_records("worktree", "list", "--porcelain", "-z")
    if is_checked_out or git.resolve_commit(ref) != expected_commit:
        write_note(f"The branch {branch} has been used since its creation, so it was kept.")
        return
    if git.try_text("config", "--local", f"branch.{branch}.merge"):
        git.run("config", "--local", "--remove-section", f"branch.{branch}")
    git.run("update-ref", "-d", ref, expected_commit)
