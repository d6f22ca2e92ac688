"""Putting a worktree's work on top of its target's tip, as uncommitted changes.

The result is computed and pinned before any file changes, so a job that follows a killed one only
writes it again.
"""

import os
from pathlib import PurePath

from corral.actors.workspace.jobs.commit import require_unchanged
from corral.actors.workspace.jobs.git import Git, format_paths
from corral.actors.workspace.jobs.interface import (
    FAILED,
    MERGE_CONFLICT,
    FeedbackResult,
    HandBackChanges,
    JobError,
    JobPaths,
    write_note,
    write_result,
)
from corral.actors.workspace.jobs.nested_repositories import find_moved_submodules
from corral.actors.workspace.jobs.staging import ScratchWorktree

_IDENTITY = ("user.name=corral", "user.email=corral@localhost")
_FILE_MODES = ("100644", "100755")


def hand_back_changes(request: HandBackChanges, paths: JobPaths) -> None:
    root, git_dir = request.root, request.git_dir
    worktree = ScratchWorktree(root, git_dir, paths.repositories, request.is_sandboxed)
    # Its tree is the result, its message is the feedback, and its parents are the tip and the
    # earlier state.
    plan = f"refs/corral/attempts/{request.name}"
    with worktree.open_git() as git:
        if git.resolve_commit(plan):
            git.run("read-tree", request.head)
        else:
            require_unchanged(worktree, git, request.project, request.head)
            tip = git.run_text("rev-parse", "--verify", f"refs/heads/{request.target}")
            if git.is_ancestor(tip, request.head):
                return
            git.run("update-ref", plan, _compute_result(git, request, tip))
        git.run("read-tree", "--reset", "-u", "--no-recurse-submodules", plan)
    real_git = worktree.get_real_git()
    tip = real_git.run_text("rev-parse", f"{plan}^")
    real_git.run("reset", "--quiet", "--no-recurse-submodules", "--mixed", tip, "--")
    message = real_git.run_text("rev-list", "-1", "--no-commit-header", "--format=%B", plan, "--")
    write_result(FeedbackResult(feedback=message.strip() or None))
    write_note(
        f"The work was moved onto {request.target} for another attempt. Its earlier state is "
        f"{request.head[:12]}."
    )


def _compute_result(git: Git, request: HandBackChanges, tip: str) -> str:
    # `merge-tree --merge-base` needs git 2.40, so two temporary commits set the merge base. Their
    # names are the labels of the conflict markers.
    for name, commit in (("TARGET_HEAD", tip), ("WORK_HEAD", request.head)):
        git.run("update-ref", name, _write_commit(git, f"{commit}^{{tree}}", [request.base]))
    tree, records = git.merge_commits("TARGET_HEAD", "WORK_HEAD")
    entries = records or []
    conflicts = sorted({entry.partition("\t")[2] for entry in entries})
    _require_text_files(git, request, entries)
    _require_free_paths(git, request, tree)
    _require_same_submodules(git, request, tree)
    parents = [tip, request.head, git.run_text("rev-parse", "HEAD")]
    feedback = _describe_conflicts(request.target, conflicts) if conflicts else ""
    return _write_commit(git, tree, parents, feedback)


def _write_commit(git: Git, tree: str, parents: list[str], message: str = "") -> str:
    options = (word for parent in parents for word in ("-p", parent))
    return git.with_options(*_IDENTITY).run_text(
        "commit-tree", "--no-gpg-sign", *options, tree, stdin=os.fsencode(message)
    )


def _require_text_files(git: Git, request: HandBackChanges, entries: list[str]) -> None:
    """Other files get no markers, so the next commit would drop one side's change unnoticed."""
    if not entries:
        return
    statistics = git.run_records("diff-tree", "-r", "-z", "--numstat", "TARGET_HEAD", "WORK_HEAD")
    binary_paths = {line.removeprefix("-\t-\t") for line in statistics if line.startswith("-")}
    mode_path_pairs = ((entry.partition(" ")[0], entry.partition("\t")[2]) for entry in entries)
    paths = {
        path for mode, path in mode_path_pairs if mode not in _FILE_MODES or path in binary_paths
    }
    if paths:
        raise JobError(
            MERGE_CONFLICT,
            f"The work conflicts with {request.target} in {format_paths(sorted(paths))}, which is "
            f"no text that an agent could merge. Rebase it in {request.root}, and merge again.",
        )


def _require_free_paths(git: Git, request: HandBackChanges, tree: str) -> None:
    """git would overwrite an ignored file, or one from `copy`, that the target has added."""
    options = ("-r", "-z", "--name-only", "--diff-filter=A")
    added_paths = set(map(PurePath, git.run_records("diff-tree", *options, request.head, tree)))
    needed_paths = added_paths.union(*(path.parents for path in added_paths))
    blocking_paths = [
        path
        for path in (git.run_records("ls-files", "-z", "--others") if added_paths else ())
        if PurePath(path) in needed_paths or not added_paths.isdisjoint(PurePath(path).parents)
    ]
    if blocking_paths:
        raise JobError(
            FAILED,
            f"The files of {request.target} would overwrite the untracked "
            f"{format_paths(blocking_paths)} in {request.root}. Move that away, and merge again.",
        )


def _require_same_submodules(git: Git, request: HandBackChanges, tree: str) -> None:
    """A submodule would stay at its old commit, so the next commit would revert its update."""
    if paths := sorted(find_moved_submodules(git, request.head, tree)):
        raise JobError(
            FAILED,
            f"The work needs another attempt, but {request.target} has changed the submodule "
            f"{format_paths(paths)}. Rebase it in {request.root}, run `git submodule update` "
            "there, and merge again.",
        )


def _describe_conflicts(target: str, paths: list[str]) -> str:
    return (
        f"Your changes are now on top of {target}, uncommitted. They conflict with it in "
        f"{format_paths(paths)}. In each conflict, the lines after `<<<<<<< TARGET_HEAD` are from "
        f"{target}, and those before `>>>>>>> WORK_HEAD` are yours. Edit the files so that both "
        "changes hold and no marker remains. A file with no marker was deleted or renamed by one "
        "side: decide whether it stays. You need not run git."
    )
