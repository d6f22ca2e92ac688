"""Deleting a workspace for good. It has been archived first, so nothing writes it meanwhile.

Renaming the archive to `archives/ID.deleting` is the commit point. Before it nothing has changed,
and after it a repeat of the job deletes the rest.
"""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from corral.actors.workspace.jobs import (
    comparison,
    containment,
    filesystem,
    remove,
    sandboxed,
    trust,
)
from corral.actors.workspace.jobs.archive_format import Archive
from corral.actors.workspace.jobs.git import NO_HOOKS, Git, format_paths
from corral.actors.workspace.jobs.interface import (
    FAILED,
    NOT_MERGED,
    AuditWorktree,
    DeleteResult,
    DeleteWorktree,
    JobError,
    JobPaths,
    WorktreeInfo,
    write_note,
    write_result,
)
from corral.protocol.storage.paths import exists, sync_path

_BRANCHES_FILE_NAME = "branches.json"  # the commit of each branch to delete, by its ref


def audit_worktree(request: AuditWorktree, paths: JobPaths) -> None:
    worktree = comparison.decode_worktree_info(request.worktree_info)
    sandboxed.export_commits(paths.repositories, worktree.root)
    _require_no_loss(worktree, paths, "Nothing was changed.")


def delete_worktree(request: DeleteWorktree, paths: JobPaths) -> None:
    worktree = comparison.decode_worktree_info(request.worktree_info)
    archive = Archive(paths.own_archive)
    remains = Archive(f"{paths.own_archive}.deleting")
    git = Git("/", NO_HOOKS, GIT_DIR=worktree.git_dir)
    if exists(archive.tree):
        with archive.hold_lock():
            # Read before the comparison, so that a branch that gains a commit meanwhile is kept.
            branches = _read_branches(git, worktree, archive)
            if request.force:
                _report_losses(worktree, paths)
            else:
                _require_no_loss(worktree, paths, "The workspace is in the archive.")
            _keep_distrust(git, worktree, archive, branches)
            plan = json.dumps(branches).encode()
            filesystem.write_atomically(archive.directory / _BRANCHES_FILE_NAME, plan)
            archive.directory.rename(remains.directory)
            sync_path(remains.directory.parent)
    write_result(DeleteResult(is_committed=True))
    remains.delete_manifest()  # so that `gc` ignores it
    steps: tuple[Callable[[], None], ...] = (
        lambda: _delete_branches(git, remains.directory / _BRANCHES_FILE_NAME, paths.archives),
        lambda: _delete_refs(git, worktree, paths.repositories),
        lambda: sandboxed.delete_private_repository(paths.repositories, worktree.root),
        lambda: filesystem.delete_path(remains.directory),
    )
    errors = []
    for run_step in steps:
        try:
            run_step()
        except JobError as error:
            errors.append(error.message)
        except OSError as error:
            errors.append(f"{error}. What is left is in {remains.directory}.")
    if errors:
        message = "The workspace is removed, but not all that belonged to it. Delete that by hand."
        raise JobError(FAILED, "\n".join((message, *errors)))


def _require_no_loss(worktree: WorktreeInfo, paths: JobPaths, consequence: str) -> None:
    advice = "To delete it anyway, add --force."
    try:
        result = comparison.compare_worktree(worktree, paths)
    except (JobError, OSError) as error:
        cause = error.message if isinstance(error, JobError) else f"{error}."
        message = f"Cannot tell whether the work on {worktree.branch} is merged. {cause}"
        raise JobError(NOT_MERGED, f"{message}\n{consequence} {advice}") from None
    if losses := result.losses:
        raise JobError(
            NOT_MERGED,
            f"The workspace on {worktree.branch} has work that is neither merged nor pushed:"
            f"{_format_losses(losses)}\n{consequence} Keep the work with `corral merge` or "
            f"`corral workspace push`. {advice}",
        )
    if result.unique_paths:
        raise JobError(
            NOT_MERGED,
            f"The workspace on {worktree.branch} has ignored or copied files that exist nowhere "
            f"else: {format_paths(result.unique_paths)}.\n{consequence} {advice}",
        )


def _report_losses(worktree: WorktreeInfo, paths: JobPaths) -> None:
    with contextlib.suppress(JobError, OSError):
        result = comparison.compare_worktree(worktree, paths)
        if result.losses:
            write_note(f"This work was neither merged nor pushed:{_format_losses(result.losses)}")
        if result.unique_paths:
            write_note(f"These files existed nowhere else: {format_paths(result.unique_paths)}.")


def _format_losses(losses: list[str]) -> str:
    return "".join(f"\n  {loss}" for loss in losses)


def _read_branches(git: Git, worktree: WorktreeInfo, archive: Archive) -> dict[str, str]:
    manifest = archive.read_manifest()
    current_ref = f"refs/heads/{manifest.branch}" if manifest and manifest.branch else ""
    return containment.read_own_branches(git, worktree, current_ref)


def _keep_distrust(
    git: Git, worktree: WorktreeInfo, archive: Archive, deleted_branches: dict[str, str]
) -> None:
    """Only the worktree's marker says that the commits which it has rewritten are untrusted."""
    manifest = archive.read_manifest()
    admin_dir = archive.admin_copies / archive.directory.name
    if manifest and manifest.head and trust.read_origin(str(admin_dir)):
        options = ("--format=%(refname)", "--contains", manifest.head)
        refs = git.try_text("for-each-ref", *options, "refs/heads", "refs/remotes") or ""
        if set(refs.split()) - deleted_branches.keys():
            trust.register_pull_request(worktree.git_dir, manifest.head)


def _delete_branches(git: Git, plan_path: Path, archives: str) -> None:
    commit_by_ref = json.loads(plan_path.read_bytes()) if exists(plan_path) else {}
    for ref, commit in commit_by_ref.items():
        branch = ref.removeprefix("refs/heads/")
        if _is_in_archive(git, ref, archives):
            write_note(f"The branch {branch} was kept: an archived workspace is on it.")
        elif git.resolve_commit(ref):
            remove.delete_unused_branch(git, branch, commit)


def _is_in_archive(git: Git, ref: str, archives: str) -> bool:
    common_dir = git.run_text("rev-parse", "--path-format=absolute", "--git-common-dir")
    for directory in Path(archives).iterdir():
        with contextlib.suppress(OSError):
            admin_dir = directory / "git" / directory.name
            texts = [os.fsdecode((admin_dir / name).read_bytes()) for name in ("HEAD", "commondir")]
            if texts == [f"ref: {ref}\n", f"{common_dir}\n"]:
                return True
    return False


def _delete_refs(git: Git, worktree: WorktreeInfo, repositories: str) -> None:
    """Each ref that corral makes for a workspace has the workspace's id in its name."""
    if not exists(Path(worktree.git_dir)):
        return
    refs = git.run_text("for-each-ref", "--format=%(refname)", "refs/corral").split()
    own_refs = [ref for ref in refs if Path(worktree.root).name in ref]
    if os.path.isdir(repositories):  # or else no sandbox has been used
        own_refs += sandboxed.read_kept_refs(git, repositories, worktree.root)
    git.run("update-ref", "--stdin", stdin="".join(f"delete {ref}\n" for ref in own_refs).encode())
