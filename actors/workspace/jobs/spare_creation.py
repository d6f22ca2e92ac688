"""Creating a worktree in two parts: preparing a spare, and claiming it for a request."""

import hashlib
import os

from corral.actors.workspace.jobs import copying
from corral.actors.workspace.jobs.create import Creation, require_unused_branch, run_checkout_hook
from corral.actors.workspace.jobs.git import NO_HOOKS
from corral.actors.workspace.jobs.interface import (
    FAILED,
    CreateResult,
    CreateWorktree,
    JobError,
    JobPaths,
    write_result,
)
from corral.actors.workspace.jobs.spare import SpareWorktree, read_file
from corral.protocol.storage.paths import get_file_stamp

MIN_FREE_BYTES = 1 << 30
_CHECKOUT_SETTINGS = r"^(core\.(autocrlf|eol|symlinks|attributesfile|sparse)|filter\.|hook\.)"
# These identify a shell, a terminal, a service's run or an agent, and configure no tool.
_VOLATILE_VARIABLES = frozenset(
    {
        *("_", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "WINDOWID", "TMUX_PANE", "GPG_TTY"),
        *("TERM_SESSION_ID", "SSH_TTY", "SSH_CLIENT", "SSH_CONNECTION", "XDG_SESSION_ID"),
        *("INVOCATION_ID", "JOURNAL_STREAM", "SYSTEMD_EXEC_PID", "CORRAL_KEEPER", "CORRAL_AGENT"),
    }
)


def prepare_spare(request: CreateWorktree, paths: JobPaths) -> None:
    creation = Creation(request, paths)
    _require_preparable(creation, paths.worktrees)
    spare = SpareWorktree(request.root, creation.repository.git_dir)
    checkout_digest = _compute_checkout_digest(creation)
    creation.start.remote_ref = None
    creation.create_branch(NO_HOOKS)
    creation.add_worktree()
    spare.write_record("commit", creation.commit)
    spare.write_record("checkout", checkout_digest)
    creation.check_out_files()
    if not _can_run_setup(creation, spare, request.defers_setup):
        return write_result(CreateResult(setup="", teardown=""))
    spare.write_record("inputs", _compute_inputs_digest(creation, paths.config))
    git = creation.worktree_git.with_options(GIT_TRACE=spare.trace_path)
    if not run_checkout_hook(git, creation.commit):  # a request gets a note, so leave it to that
        spare.write_record("inputs")
        return write_result(CreateResult(setup="", teardown=""))
    return creation.copy_files()


def claim_spare(request: CreateWorktree, paths: JobPaths) -> None:
    """Keep the results of `setup`, or else the tracked files, or else nothing."""
    assert request.spare_git_dir
    creation, spare = Creation(request, paths), SpareWorktree(request.root, request.spare_git_dir)
    commit, settings, branch = creation.commit, creation.settings, creation.start.branch
    is_intact = (
        creation.suits_spare
        and creation.repository.git_dir == request.spare_git_dir
        and spare.is_intact(_compute_checkout_digest(creation), commit)
    )
    has_setup = bool(spare.read_record("inputs"))
    is_current = (
        is_intact
        and has_setup
        and settings is not None
        and spare.has_inputs(_compute_inputs_digest(creation, paths.config), commit, settings)
    )
    # New spares start at `base` or at the user's HEAD, so they would suit no other commit either.
    if creation.suits_spare and (request.base or commit == creation.user_repository.head):
        write_result(CreateResult(is_spare_stale=not is_intact or (has_setup and not is_current)))
    if is_current and spare.read_record("portable") is not None:
        creation.create_branch(creation.hooks)
        old_commit = spare.attach_branch(creation.worktree_git, branch, commit)
        if creation.start.exists:  # `git worktree add` would have checked it again too
            require_unused_branch(creation.git, branch, request.root)
        if old_commit != commit:
            run_checkout_hook(creation.worktree_git, commit, old_commit)
        write_result(CreateResult(is_setup_done=True))
    elif request.is_teardown_due:
        return write_result(CreateResult(needs_teardown=True))
    else:
        creation.create_branch(creation.hooks)
        is_resettable = is_intact and spare.read_record("resettable") is not None
        if is_resettable and not spare.has_edited_files():
            with spare.keep_tracked_files():
                creation.add_worktree()
        else:
            spare.delete_files(paths.archives)
            if os.path.lexists(request.root):  # it has no records, as in a repository cloned again
                spare.recover_files(paths.archives)
            creation.add_worktree()
        creation.populate_worktree()
    return creation.finish_worktree()


def _require_preparable(creation: Creation, worktrees_directory: str) -> None:
    status = os.statvfs(worktrees_directory)
    if creation.settings and not creation.settings.allows_spares:
        problem = "corral.toml has `spares = 0`"
    elif not creation.suits_spare or creation.is_commit_unshared():
        problem = f"{creation.commit} is untrusted, or neither your HEAD nor a remote has it"
    elif os.path.exists(f"{creation.repository.git_dir}/reftable"):
        problem = "the repository uses reftable"
    elif status.f_bavail * status.f_frsize < MIN_FREE_BYTES:
        problem = f"{worktrees_directory} has less than {MIN_FREE_BYTES >> 30} GiB free"
    else:
        return
    raise JobError(FAILED, f"No spare is prepared, because {problem}.")


def _can_run_setup(creation: Creation, spare: SpareWorktree, is_deferred: bool) -> bool:
    settings, checkout = creation.settings, creation.user_repository.checkout
    if not (settings and settings.setup and checkout):
        return False
    # A `teardown` means that `setup` takes resources, such as a port, which running tasks may need.
    if (is_deferred or settings.teardown) and not settings.spare_count:
        return False
    return not spare.needs_request(settings.setup, checkout)


def _compute_checkout_digest(creation: Creation) -> str:
    """The boot counts, because a spare's files are not synced."""
    repository = creation.repository
    os.umask(umask := os.umask(0))
    paths = (
        "/proc/sys/kernel/random/boot_id",
        f"{repository.git_dir}/info/attributes",
        f"{repository.own_git_dir}/config.worktree",
        f"{repository.own_git_dir}/info/sparse-checkout",
    )
    variables = [item for item in os.environ.items() if item[0].startswith(("GIT_LFS", "GIT_ATTR"))]
    git_settings = creation.git.try_text("config", "--get-regexp", _CHECKOUT_SETTINGS)
    return _compute_digest(umask, sorted(variables), git_settings, *map(read_file, paths))


def _compute_inputs_digest(creation: Creation, config_path: str) -> str:
    settings, repository = creation.settings, creation.user_repository
    assert settings and repository.checkout
    return _compute_digest(
        (settings.copy, settings.setup, settings.setup_inputs, settings.teardown),
        sorted(item for item in os.environ.items() if item[0] not in _VOLATILE_VARIABLES),
        (repository.checkout, repository.hooks_directory),
        sorted(copying.list_source_stamps(settings.copy, repository.checkout)),
        read_file(f"{repository.hooks_directory}/post-checkout"),
        get_file_stamp(f"{repository.git_dir}/refs/tags"),  # for `git describe`
        read_file(config_path),  # for `login_shell`, and the variables of `exec`
    )


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()
