"""The jobs of `gc`."""

import contextlib
import os
import time
from pathlib import Path

from corral.actors.workspace.jobs import compaction, filesystem, ignored_files
from corral.actors.workspace.jobs.archive_format import NO_FETCH, Archive, Manifest
from corral.actors.workspace.jobs.create import get_private_ref
from corral.actors.workspace.jobs.interface import (
    FAILED,
    RECOVERED_SUFFIX,
    CollectGarbage,
    CollectResult,
    JobError,
    JobPaths,
    MeasureResult,
    write_note,
    write_result,
)
from corral.protocol.storage.paths import exists
lazy from corral.actors.keeper.sandbox.git import disposal

_STALE_SCRATCH_AGE_S = 3600
_STALE_SANDBOX_AGE_S = 86400
_MAX_LISTED_PATHS = 1000


def measure_agents(agents_directory: str, event_log_name: str) -> None:
    now = time.time()
    for directory in Path(agents_directory).iterdir():
        with contextlib.suppress(OSError):
            paths = (directory, *directory.glob(event_log_name))
            age_s = now - max(path.stat().st_mtime for path in paths)
            size = filesystem.measure_size(directory)
            write_result(MeasureResult(agent_ids=(directory.name,), ages_s=(age_s,), sizes=(size,)))


def collect_garbage(request: CollectGarbage, paths: JobPaths) -> None:
    now, dry_run, force = time.time(), request.dry_run, request.force
    if not dry_run:
        stale_paths = [
            path
            for path in _list_directory(paths.scratch)
            if _get_age_s(path, now) > _STALE_SCRATCH_AGE_S
        ]
        for path in _list_unused(paths.sandboxes, paths, now, _STALE_SANDBOX_AGE_S):
            with contextlib.suppress(OSError):  # atomic, since a launch may need the name
                path.rename(f"{paths.trash}/sandbox-{path.name}")
        for path in (*_list_directory(paths.trash), *stale_paths):
            with contextlib.suppress(FileNotFoundError):  # a concurrent `gc` has deleted it
                filesystem.delete_path(path)
    if request.older_than_s is None:
        return
    conversations = _list_unused(paths.conversations, paths, now, request.older_than_s)
    _collect_conversations(conversations, paths, dry_run, force)
    for archive in map(Archive, _list_directory(paths.archives)):
        if archive.directory.suffix == RECOVERED_SUFFIX:
            if _get_age_s(archive.directory, now) >= request.older_than_s:
                _collect_only_copy(archive.directory, "what a rollback kept", dry_run, force)
            continue
        # These errors mean that the archive is being restored, or has been.
        with contextlib.suppress(BlockingIOError, FileNotFoundError), archive.hold_lock(wait=False):
            _collect_archive(archive, paths, now - request.older_than_s, dry_run, force)
    for directory in _list_directory(paths.repositories) if paths.repositories else ():
        root = disposal.read_root(directory)
        # In this order, since a restore moves the tree before it deletes the archive.
        is_orphan = root and not (exists(Path(paths.archives, root.name)) or os.path.lexists(root))
        if is_orphan and _get_age_s(directory, now) >= request.older_than_s:
            description = f"the sandbox's repository of {root}, which is gone,"
            _collect_only_copy(directory, description, dry_run, force)


def _list_unused(directory: str, paths: JobPaths, now: float, min_age_s: float) -> list[Path]:
    """Return the entry of each sandbox that has no process, and started none for `min_age_s`."""
    if not directory:
        return []
    process_names = " ".join(os.listdir(paths.keepers))  # each has its agent's or workspace's id
    return [
        path
        for path in _list_directory(directory)
        if path.name not in process_names and _get_age_s(path, now) > min_age_s
    ]


def _collect_conversations(
    directories: list[Path], paths: JobPaths, dry_run: bool, force: bool
) -> None:
    """They exist nowhere else, and a resume needs them."""
    if not directories:
        return
    size = sum(map(filesystem.measure_size, directories))
    is_deleting = force and not dry_run
    for directory in directories if is_deleting else ():
        with contextlib.suppress(FileNotFoundError):  # a concurrent `gc` has deleted it
            filesystem.delete_path(directory)
    write_note(
        f"`corral gc --force` {'has deleted' if is_deleting else 'would delete'} the conversations "
        f"that old sandboxed agents need for a resume: {len(directories)}, with {size:,} bytes, "
        f"in {paths.conversations}."
    )


def _report_freed(directory: Path, size: int) -> None:
    write_result(CollectResult(archive_names=(directory.name,), sizes=(size,)))


def _collect_only_copy(directory: Path, description: str, dry_run: bool, force: bool) -> None:
    """The files in `directory` may exist nowhere else."""
    if not force:
        return write_note(f"`corral gc --force` would delete {description} in {directory}.")
    size = filesystem.measure_size(directory)
    try:
        if not dry_run:
            filesystem.delete_path(directory)
    except OSError as error:
        size -= filesystem.measure_size(directory)
        write_note(f"`gc` stopped partway in {directory}: {error}.")
    _report_freed(directory, size)


def _collect_archive(
    archive: Archive, job_paths: JobPaths, archived_before: float, dry_run: bool, force: bool
) -> None:
    sizes: dict[Path, int] = {}  # of all that is to be deleted
    ignored_paths: list[str] = []
    try:
        manifest = archive.read_manifest()
        if not (manifest and exists(archive.tree)) or manifest.archived_at > archived_before:
            return
        head = _require_repository(archive, manifest)
        if not dry_run:  # an earlier `gc` may have been killed
            ignored_files.roll_back_discard(archive)
            ignored_files.delete_discarded(archive, manifest)
        redundant_files = dict(compaction.find_redundant_files(archive, head))
        ignored_paths = ignored_files.list_ignored_paths(archive) if force or dry_run else []
        paths = (
            archive.tree / name for name in (*redundant_files, *(ignored_paths if force else ()))
        )
        sizes = {path: filesystem.measure_size(path) for path in paths}
        if sizes and not dry_run:
            _delete_files(archive, manifest, redundant_files, ignored_paths)
        for path in _list_private_repository(job_paths.repositories, manifest):
            sizes[path] = filesystem.measure_size(path)
            if not dry_run:
                filesystem.delete_path(path)
    except (JobError, OSError) as error:
        _report_failure(
            archive, sizes, error.message if isinstance(error, JobError) else str(error)
        )
        return
    if sizes:
        _report_freed(archive.directory, sum(sizes.values()))
    if ignored_paths:
        action = "would delete" if dry_run else "has deleted"
        listing = ", ".join(ignored_paths[:_MAX_LISTED_PATHS])
        if len(ignored_paths) > _MAX_LISTED_PATHS:
            listing += f" and {len(ignored_paths) - _MAX_LISTED_PATHS} more"
        write_note(f"`corral gc --force` {action} the ignored files in {archive.tree}: {listing}")


def _list_private_repository(repositories: str, manifest: Manifest) -> list[Path]:
    if not os.path.isdir(repositories):
        return []
    root = Path(manifest.root).resolve()
    return disposal.list_redundant_paths(Path(repositories), root, Path(manifest.git_dir).resolve())


def _require_repository(archive: Archive, manifest: Manifest) -> str:
    """Return HEAD. Only while the repository has the pin can a restore get files from it."""
    pin = archive.get_git().with_options(**NO_FETCH).resolve_commit(get_private_ref(manifest.root))
    if not manifest.head or pin != manifest.pin:
        raise JobError(FAILED, "its repository is gone.")
    return manifest.head


def _delete_files(
    archive: Archive,
    manifest: Manifest,
    redundant_files: dict[str, tuple[str, int]],
    ignored_paths: list[str],
) -> None:
    with archive.use_reserve():
        manifest.dropped |= redundant_files
        archive.write_manifest(
            manifest
        )  # first, so that it lists each file that a restore finds missing
        if ignored_paths:
            ignored_files.discard_paths(archive, ignored_paths)
            ignored_files.delete_discarded(archive, manifest)
        for name in redundant_files:
            (archive.tree / name).unlink()


def _report_failure(archive: Archive, sizes: dict[Path, int], cause: str) -> None:
    deleted_sizes = [size for path, size in sizes.items() if not os.path.lexists(path)]
    if not (deleted_sizes or os.path.lexists(archive.discarded)):
        return write_note(f"The archive {archive.directory} was left as it is: {cause}")
    remaining_bytes = filesystem.measure_size(archive.discard_staging) + filesystem.measure_size(
        archive.discarded
    )
    _report_freed(archive.directory, max(sum(deleted_sizes) - remaining_bytes, 0))
    has_lost_files = archive.has_lost_ignored_files()
    outcome = "all but its ignored files" if has_lost_files else "all its files"
    write_note(
        f"`gc` stopped partway in {archive.directory}: {cause}. A restore gives back {outcome}."
    )


def _list_directory(directory: str) -> list[Path]:
    """On a full disk `directory` may not have been created."""
    return sorted(Path(directory).iterdir()) if exists(Path(directory)) else []


def _get_age_s(path: Path, now: float) -> float:
    with contextlib.suppress(OSError):
        return now - os.lstat(path).st_mtime
    return 0
