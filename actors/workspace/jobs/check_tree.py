"""The worktree in which a merge queue runs its checks. It holds no work, so any of it may go."""

import contextlib
import os
from pathlib import Path

from corral.actors.workspace.jobs import create, filesystem, sandboxed, trust
from corral.actors.workspace.jobs.git import NO_HOOKS, Git
from corral.actors.workspace.jobs.interface import (
    CleanUpQueue,
    JobError,
    JobPaths,
    PrepareCheck,
    PrepareResult,
    write_result,
)
lazy from corral.actors.workspace.jobs import copying, project, swap


def prepare_check(request: PrepareCheck, paths: JobPaths) -> None:
    git_dir, commit, root = request.git_dir, request.commit, _get_root(paths)
    directory = request.project if os.path.isdir(request.project) else git_dir
    repository = create.SourceRepository(directory, paths.repositories)
    # The target itself may have commits of a pull request that the user's HEAD does not.
    trusted_commits = [repository.head] if repository.head else []
    is_untrusted = request.is_untrusted or bool(
        trust.find_untrusted_commit(git_dir, paths.archives, commit, trusted_commits)
    )
    is_restricted = is_untrusted or request.is_sandboxed
    git = Git(root, NO_HOOKS, GIT_DIR=str(_get_admin_dir(git_dir, root)), GIT_WORK_TREE=str(root))
    # Only the changed files are written, unless a sandbox could have left what git does not see.
    if is_restricted or sandboxed.was_writable(paths.repositories, str(root)):
        is_reused = False
    else:
        is_reused = root.exists() and _try_reset(git, commit)
    if not is_reused:
        _delete_worktree(git_dir, paths)
        options = ("--quiet", "--no-checkout", "--detach")
        repository.git.with_options(NO_HOOKS).run("worktree", "add", *options, str(root), commit)
        create.share_git_crypt_keys(repository, str(root))
        _check_out(trust.disable_drivers(git) if is_restricted else git, commit)
    if not (is_restricted or repository.has_sandboxed_hooks()):
        hooks = f"core.hooksPath={repository.hooks_directory}"
        create.run_checkout_hook(Git(root, hooks), commit)
    setup = teardown = ""
    settings_path = f"{repository.checkout}/corral.toml"
    if repository.checkout and os.path.lexists(settings_path) and not is_untrusted:
        sandboxed.require_reviewed(paths.repositories, settings_path)
        settings = project.read_settings(settings_path)
        setup, teardown = settings.setup, settings.teardown
        if patterns := settings.copy:
            copying.copy_files(patterns, repository.checkout, str(root), repository.was_sandboxed)
    if is_restricted:
        sandboxed.create_private_repository(paths.repositories, str(root), directory)
    write_result(
        PrepareResult(root=str(root), setup=setup, teardown=teardown, is_untrusted=is_untrusted)
    )


def clean_up_queue(request: CleanUpQueue, paths: JobPaths) -> None:
    # Results wait for this job, and a large tree is slow to delete, so the routine `gc` does that.
    # The rename fails if the queue's previous tree is still there, which bounds the disk usage.
    with contextlib.suppress(OSError):
        (root := _get_root(paths)).rename(Path(paths.trash, root.name))
    _delete_worktree(request.git_dir, paths)
    swap.get_lock_path(paths).unlink(missing_ok=True)


def _get_root(paths: JobPaths) -> Path:
    return Path(paths.worktrees, f"merge-{paths.owner_id}").resolve()


def _get_admin_dir(git_dir: str, root: Path) -> Path:
    return Path(git_dir, "worktrees", root.name)


def _try_reset(git: Git, commit: str) -> bool:
    """Return False if the previous check, or a killed job, has left what a reset cannot undo."""
    with contextlib.suppress(JobError):
        admin_dir = Path(git.run_text("rev-parse", "--absolute-git-dir"))
        if any(admin_dir.glob("*.lock")) or not Path(git.directory, ".git").is_file():
            return False
        if git.is_resettable():
            _check_out(git, commit)
            git.run("clean", "-ffdxq")
            return True
    return False


def _check_out(git: Git, commit: str) -> None:
    # Detach first: a check may have switched to a branch, which the reset would move.
    git.run("update-ref", "--no-deref", "HEAD", commit)
    create.check_out_head(git)


def _delete_worktree(git_dir: str, paths: JobPaths) -> None:
    root = _get_root(paths)
    filesystem.delete_path(root)
    admin_dirs = {_get_admin_dir(git_dir, root), *filesystem.find_admin_dirs(Path(git_dir), root)}
    for admin_dir in admin_dirs:
        filesystem.delete_admin_dir(admin_dir)
    sandboxed.delete_private_repository(paths.repositories, str(root))
    filesystem.delete_path(Path(paths.sandboxes, paths.owner_id))
