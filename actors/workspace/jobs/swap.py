"""Moving a merge's target by compare-and-swap, and with it the checkout that has it.

`git merge --ff-only` compares nothing: it moves whichever branch is checked out, from wherever it
is. So this job locks the ref at the expected commit, updates the checkout, and then commits the
ref. The checkout has a marker meanwhile, from which a recovery knows that it has changes to revert.
"""

import contextlib
import fcntl
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from corral.actors.workspace.jobs import sandboxed, trust
from corral.actors.workspace.jobs.git import Git, format_paths
from corral.actors.workspace.jobs.interface import (
    FAILED,
    JobError,
    JobPaths,
    SwapResult,
    SwapTarget,
    write_note,
    write_result,
)
from corral.actors.workspace.jobs.target_checkout import TargetCheckout, find_checkout
from corral.protocol.storage.reflogs import MERGE_REFLOG_MESSAGE
lazy from corral.protocol.storage.paths import sync_path


def swap_target(request: SwapTarget, paths: JobPaths) -> None:
    # If a keeper is killed, its job or that job's git may live on. A recovery must wait for them.
    with get_lock_path(paths).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.set_inheritable(lock.fileno(), True)
        checkout = _run_swap(request, paths)
        fcntl.flock(lock, fcntl.LOCK_UN)
    if checkout:
        checkout.finish_update()


def get_lock_path(paths: JobPaths) -> Path:
    return Path(paths.scratch, f"swap-{paths.owner_id}.lock")


def _run_swap(request: SwapTarget, paths: JobPaths) -> TargetCheckout | None:
    """Return the checkout, if one has advanced."""
    git, commit = Git(request.git_dir, GIT_DIR=request.git_dir), request.commits[-1]
    ref = f"refs/heads/{request.target}"
    ref = git.try_text("symbolic-ref", "-q", ref) or ref
    current_commit = git.resolve_commit(ref)
    is_swapped = bool(current_commit) and git.is_ancestor(commit, ref)
    if is_swapped:
        write_result(SwapResult(is_swapped=True))
    if request.is_recovery:
        try:
            checkout = find_checkout(git, ref, request, paths)
            _remove_own_locks(Path(request.git_dir, f"{ref}.lock"), commit, checkout)
            if checkout:
                checkout.recover_update(reverts_files=current_commit == request.tip)
        except JobError as error:  # the outcome is known, so it must be reported
            write_note(f"An interrupted merge may have left changes. {error.message}")
    elif current_commit == request.tip and not is_swapped:
        return _move_target(git, ref, request, paths)
    return None


def _move_target(git: Git, ref: str, request: SwapTarget, paths: JobPaths) -> TargetCheckout | None:
    tip, commit = request.tip, request.commits[-1]
    _sync_objects(git, request)  # first, because it is slow, and the checkout may change meanwhile
    checkout = find_checkout(git, ref, request, paths)
    if checkout and _report_blocked_commits(checkout, request):
        return None
    if request.is_untrusted:  # the rebase gave the pull request's code new commits
        trust.register_pull_request(request.git_dir, commit)
    if checkout:
        git = checkout.git
    elif request.is_sandboxed or request.is_untrusted:
        git = sandboxed.restrict_git(git)
    try:
        with _lock_ref(git, ref, tip, commit):
            if checkout:
                checkout.update_files(ref)
    except JobError:
        current_commit = git.resolve_commit(ref)
        if current_commit != commit:
            if checkout:
                checkout.recover_update(reverts_files=current_commit == tip)
            if current_commit != tip or (checkout and _report_blocked_commits(checkout, request)):
                return None
            raise
    with contextlib.suppress(OSError):  # git syncs the ref's file, but not its renaming
        sync_path(Path(request.git_dir, ref).parent)
    write_result(SwapResult(is_swapped=True))
    return checkout


@contextlib.contextmanager
def _lock_ref(git: Git, ref: str, old_commit: str, new_commit: str) -> Iterator[None]:
    """Lock `ref` at `old_commit`, and move it unless the block raises or this process dies."""
    argv, environ = git.with_options("core.fsync=reference").build_command(
        "update-ref", "-m", MERGE_REFLOG_MESSAGE, "--stdin"
    )
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as stderr,
        subprocess.Popen(
            argv, 0, env=environ, stdin=pipe, stdout=pipe, stderr=stderr, close_fds=False
        ) as process,
    ):

        def send_commands(commands: str, expected_reply: bytes) -> None:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(os.fsencode(commands))
            if expected_reply not in process.stdout:  # reads lines up to that one
                stderr.seek(0)
                cause = stderr.read()[-2000:].decode(errors="replace").strip()
                raise JobError(FAILED, f"Cannot move {ref}: {cause}")

        update = f"update {ref} {new_commit} {old_commit}"
        send_commands(f"start\n{update}\nprepare\n", b"prepare: ok\n")
        yield
        send_commands("commit\n", b"commit: ok\n")


def _remove_own_locks(ref_lock: Path, commit: str, checkout: TargetCheckout | None) -> None:
    """A ref's lock file holds its new value, which proves that the killed job has left it."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if ref_lock.read_bytes().strip() == commit.encode():
            if checkout:  # git locks HEAD together with the branch that it names
                (checkout.admin_dir / "HEAD.lock").unlink(missing_ok=True)
            ref_lock.unlink()


def _report_blocked_commits(checkout: TargetCheckout, request: SwapTarget) -> bool:
    """Report the changesets that uncommitted files are in the way of. Return whether any are."""
    if not (obstacles := checkout.find_obstacles()):
        return False
    for index, commits in enumerate(zip((request.tip, *request.commits), request.commits)):  # noqa: B905
        changed_paths = checkout.list_changed_paths(*commits)
        if blocking_paths := {obstacles[path] for path in changed_paths if path in obstacles}:
            message = (
                f"{request.target} is checked out in {checkout.root}, where the merge would "
                f"overwrite uncommitted changes to {format_paths(sorted(blocking_paths))}. Commit, "
                "stash or move them, and repeat the merge."
            )
            write_result(SwapResult(blocked_indexes=(index,), blocked_messages=(message,)))
    return True


def _sync_objects(git: Git, request: SwapTarget) -> None:
    """git does not sync loose objects, and after a power loss the target must not lack any."""
    options = ("--objects", "--no-object-names", request.commits[-1], f"^{request.tip}", "--")
    for object_id in git.run_text("rev-list", *options).split():
        with contextlib.suppress(FileNotFoundError):  # it is in a pack, which git has synced
            sync_path(Path(request.git_dir, "objects", object_id[:2], object_id[2:]))
