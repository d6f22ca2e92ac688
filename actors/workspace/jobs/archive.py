"""Moving a worktree into its archive and back. Each job can follow an interrupted run of either."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from corral.actors.workspace.jobs import filesystem, interface, pins, sandboxed
from corral.actors.workspace.jobs.archive_format import Archive, Manifest
from corral.actors.workspace.jobs.create import get_private_ref, require_unused_branch
from corral.actors.workspace.jobs.git import NO_HOOKS, Git
from corral.actors.workspace.jobs.interface import (
    InspectArchive,
    JobError,
    JobStatus,
    PackArchive,
    PackResult,
    UnpackArchive,
    write_note,
    write_result,
)
from corral.protocol.storage.paths import exists, sync_path
lazy from corral.actors.workspace.jobs import compaction, ignored_files


def pack_archive(request: PackArchive, archive_directory: str) -> None:
    archive = Archive(archive_directory)
    root, git_dir = Path(request.root), Path(request.git_dir)
    archive.directory.mkdir(mode=0o700, exist_ok=True)
    with archive.hold_lock():
        if not exists(archive.tree):
            with _report_failure_as_unchanged():
                _require_unmoved(root, git_dir)
                with _roll_back_on_error(archive, root, git_dir):
                    if not os.path.lexists(root) or archive.is_placeholder(root):
                        _create_placeholder(archive, request)
                    else:
                        archive.placeholder_marker.unlink(missing_ok=True)
                    _save_git_state(archive, root, git_dir)
                    os.rename(root, archive.tree)
            archive.reserve_space()
            sync_path(archive.directory)
        if (manifest := archive.read_manifest()) and manifest.branch:
            write_result(PackResult(current_branch=manifest.branch))
        for admin_copy in archive.admin_copies.glob("*"):
            filesystem.delete_path(
                filesystem.get_scratch_path(git_dir / "worktrees" / admin_copy.name)
            )
        for admin_dir in list(filesystem.find_admin_dirs(git_dir, root)):
            if exists(archive.admin_copies / admin_dir.name):
                filesystem.delete_admin_dir(admin_dir)


def unpack_archive(request: UnpackArchive, archive_directory: str, repositories: str) -> None:
    archive = Archive(archive_directory)
    root, git_dir = Path(request.root), Path(request.git_dir)
    with archive.hold_lock() if exists(archive.directory) else contextlib.nullcontext():
        with _report_failure_as_unchanged():
            manifest = _require_recoverable(archive, request)
        if manifest and exists(archive.tree):
            with _report_failure_as_unchanged():
                _require_no_conflict(archive, manifest)
            _restore_files(archive, manifest, sandboxed.was_writable(repositories, request.root))
            _restore_admin_dirs(archive, manifest)
            archive.tree.rename(root)
            sync_path(root.parent)
        if manifest:
            # Again, because `git worktree prune` may have run before the rename.
            _restore_admin_dirs(archive, manifest)
            _detach_if_branch_moved(manifest)
            archive.delete_manifest()
        try:
            filesystem.delete_path(archive.directory)
        except OSError as error:  # the restore itself is complete
            write_note(f"Delete what is left of the archive {archive.directory} by hand: {error}.")
    pins.delete_pins(_get_git(git_dir), get_private_ref(request.root))


def inspect_archive(request: InspectArchive, archive_directory: str) -> None:
    _require_recoverable(Archive(archive_directory), request)


@contextlib.contextmanager
def _report_failure_as_unchanged() -> Iterator[None]:
    """Report that an error in this block needs no rollback."""
    try:
        yield
    except JobError, OSError:
        write_result(JobStatus(is_unchanged=True))
        raise


def _get_git(git_dir: Path) -> Git:
    return Git("/", NO_HOOKS, GIT_DIR=str(git_dir))


# Packing


def _require_unmoved(root: Path, git_dir: Path) -> None:
    own_admin_dir = git_dir / "worktrees" / root.name
    if exists(own_admin_dir) and own_admin_dir not in filesystem.find_admin_dirs(git_dir, root):
        message = f"The worktree has been moved. Put it back with `git worktree move`, to {root}."
        raise JobError(interface.FAILED, message)
    pointer = root / ".git"
    if pointer.is_file():
        admin_dir = root / os.fsdecode(pointer.read_bytes()).removeprefix("gitdir: ").rstrip("\n")
        if exists(admin_dir) and admin_dir.resolve() != own_admin_dir.resolve():
            message = f"The repository of {root} has been moved. Put it back, to {git_dir}."
            raise JobError(interface.FAILED, message)


@contextlib.contextmanager
def _roll_back_on_error(archive: Archive, root: Path, git_dir: Path) -> Iterator[None]:
    """After a failure, leave nothing that a later job would read as part of an archive."""
    try:
        yield
    except JobError, OSError:
        archive.delete_manifest()
        if archive.is_placeholder(root):
            filesystem.delete_path(root)
        archive.placeholder_marker.unlink(missing_ok=True)
        with contextlib.suppress(JobError, OSError):  # the first error is the one to report
            filesystem.delete_path(archive.directory)
            pins.delete_pins(_get_git(git_dir), get_private_ref(str(root)))
        raise


def _create_placeholder(archive: Archive, request: PackArchive) -> None:
    """Replace a deleted worktree by an empty one. A restore checks out its index."""
    root, git_dir = Path(request.root), Path(request.git_dir)
    own_admin_dir, git = git_dir / "worktrees" / root.name, _get_git(git_dir)
    archive.placeholder_marker.touch()
    if exists(git_dir) and not exists(own_admin_dir):
        arguments = ["--", str(root), request.branch]
        if not git.resolve_commit(f"refs/heads/{request.branch}"):
            arguments = ["--detach", "--", str(root), request.base]
        git.run("worktree", "add", "--quiet", "--force", "--no-checkout", *arguments)
    root.mkdir(exist_ok=True)
    (root / ".git").write_bytes(b"gitdir: %b\n" % bytes(own_admin_dir))
    if exists(own_admin_dir) and not exists(own_admin_dir / "index"):
        Git(root).run("read-tree", "HEAD")


def _save_git_state(archive: Archive, root: Path, git_dir: Path) -> None:
    """Pin the worktree's objects, copy its admin directories and write the manifest."""
    manifest = Manifest(str(root), str(git_dir), time.time())
    admin_dirs = list(filesystem.find_admin_dirs(git_dir, root))
    if admin_dirs:
        manifest.pin = pins.pin_objects(git_dir, admin_dirs, get_private_ref(str(root)))
    if (own_admin_dir := git_dir / "worktrees" / root.name) in admin_dirs:
        manifest.head = _get_git(own_admin_dir).resolve_commit("HEAD")
        ref = _get_git(own_admin_dir).try_text("symbolic-ref", "-q", "HEAD")
        manifest.branch = ref and ref.removeprefix("refs/heads/")
    archive.delete_manifest()
    filesystem.delete_path(archive.admin_copies)
    for admin_dir in admin_dirs:
        admin_copy = archive.admin_copies / admin_dir.name
        filesystem.copy_atomically(admin_dir, admin_copy, archive.directory / "scratch")
        # The usual relative path would not resolve to the repository from the archive.
        filesystem.write_atomically(admin_copy / "commondir", bytes(git_dir) + b"\n")
    archive.write_manifest(manifest)


# Unpacking


def _require_recoverable(
    archive: Archive, request: UnpackArchive | InspectArchive
) -> Manifest | None:
    """Return the manifest, or None if the restore is complete already."""
    root, git_dir, project = Path(request.root), Path(request.git_dir), request.project
    manifest = archive.read_manifest()
    if not exists(archive.tree):
        if root.is_dir():
            return manifest
        message = f"The archive {archive.directory} is gone. Make a new worktree from the branch."
        raise JobError(interface.DIRECTORY_MISSING, message)
    hint = f"The files are in {archive.tree}."
    if manifest is None:
        raise JobError(interface.DIRECTORY_MISSING, f"The archive has no manifest. {hint}")
    if manifest.dropped:
        hint += " `corral gc` has deleted those that any clone of the repository has."
    if not exists(git_dir) and not os.path.exists(project):
        raise JobError(interface.PROJECT_MISSING, f"{project} is gone. Put it back first. {hint}")
    git = _get_git(git_dir)
    if not exists(git_dir) or (manifest.pin and not git.resolve_commit(manifest.pin)):
        message = f"{project} is no longer the repository that this worktree belongs to. {hint}"
        raise JobError(interface.PROJECT_NOT_FOUND, message)
    branch = manifest.branch
    if manifest.head and branch and not git.resolve_commit(f"refs/heads/{branch}"):
        raise JobError(
            interface.BRANCH_MISSING,
            f"The branch {branch!r} has been deleted. "
            f"Make it again at {manifest.head} with `git branch`, and repeat the request.",
        )
    return manifest


def _require_no_conflict(archive: Archive, manifest: Manifest) -> None:
    root, git_dir = Path(manifest.root), Path(manifest.git_dir)
    if root.is_dir() and not any(root.iterdir()):
        root.rmdir()
    if os.path.lexists(root):
        raise JobError(
            interface.FAILED, f"Something else is at {root}. Move it away, and try again."
        )
    own_admin_dirs = set(filesystem.find_admin_dirs(git_dir, root))
    for admin_copy in archive.admin_copies.glob("*"):
        admin_dir = git_dir / "worktrees" / admin_copy.name
        if exists(admin_dir) and admin_dir not in own_admin_dirs:
            message = f"Another worktree has taken the name {admin_dir}. Remove it, and try again."
            raise JobError(interface.FAILED, message)
    if manifest.branch:
        require_unused_branch(_get_git(git_dir), manifest.branch, worktree_root=manifest.root)


def _restore_files(archive: Archive, manifest: Manifest, was_sandboxed: bool) -> None:
    if archive.is_placeholder(archive.tree):
        archive.placeholder_marker.rename(archive.checkout_marker)
    if exists(archive.checkout_marker) and manifest.head:
        git = sandboxed.restrict_git(archive.get_git()) if was_sandboxed else archive.get_git()
        git.run("checkout-index", "--all", "--quiet")
    archive.checkout_marker.unlink(missing_ok=True)
    ignored_files.roll_back_discard(archive)
    compaction.restore_dropped_files(archive, manifest)
    for admin_copy in archive.admin_copies.glob("*"):
        pins.repair_cache_tree(admin_copy, archive.directory / "draft")
    if archive.has_lost_ignored_files():
        write_note("`corral gc` had deleted its ignored files. Make them again if they are needed.")


def _restore_admin_dirs(archive: Archive, manifest: Manifest) -> None:
    for admin_copy in archive.admin_copies.glob("*"):
        admin_dir = Path(manifest.git_dir, "worktrees", admin_copy.name)
        if not exists(admin_dir):
            filesystem.copy_atomically(
                admin_copy, admin_dir, filesystem.get_scratch_path(admin_dir)
            )
        filesystem.write_atomically(admin_dir / "commondir", b"../..\n")


def _detach_if_branch_moved(manifest: Manifest) -> None:
    """On a branch that has moved, the old files would appear to revert its new commits."""
    git = _get_git(Path(manifest.git_dir, "worktrees", Path(manifest.root).name))
    branch = manifest.branch
    if branch and manifest.head and git.resolve_commit(f"refs/heads/{branch}") != manifest.head:
        git.run("update-ref", "--no-deref", "HEAD", manifest.head)
        write_note(
            f"The branch {branch} has moved since the worktree was archived, so HEAD is "
            f"detached at {manifest.head[:12]}. `git switch` there takes the changes to the branch."
        )
