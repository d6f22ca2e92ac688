"""The job that reports all changes since a commit. It writes nothing into the repository."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from corral.actors.workspace.jobs import diff_base, filesystem, interface, sandboxed, trust
from corral.actors.workspace.jobs.archive_format import NO_FETCH, Archive
from corral.actors.workspace.jobs.git import NO_HOOKS, Git
from corral.actors.workspace.jobs.interface import (
    DiffResult,
    DiffWorktree,
    JobError,
    JobPaths,
    write_patch,
    write_result,
)
from corral.protocol.storage.paths import exists
from corral.protocol.storage.trust_files import MARKER_NAME

MAX_PATCH_BYTES = 32 << 20
_CHUNK_BYTES = 1 << 20
_PLAIN_FORMAT = (
    "--no-color",
    "--no-ext-diff",
    "--no-textconv",
    "--src-prefix=a/",
    "--dst-prefix=b/",
)


def diff_worktree(request: DiffWorktree, paths: JobPaths) -> None:
    if request.base and request.head:
        return _diff_commits(request.directory, request.base, request.head, request.omit_patch)
    directory, base, scratch = request.directory, request.base, paths.own_scratch
    was_sandboxed = sandboxed.was_writable(paths.repositories, directory)
    archive = Archive(paths.own_archive) if exists(Archive(paths.own_archive).tree) else None
    with archive.hold_lock() if archive else contextlib.nullcontext():
        git = archive.get_git() if archive else Git(directory)
        if was_sandboxed:
            git = git if archive else sandboxed.pin_repository(paths.repositories, directory)
            git = sandboxed.restrict_git(git)
        own_index = git.try_text("rev-parse", "--path-format=absolute", "--git-path", "index")
        if own_index is None:
            message = f"{directory} is not in a git repository, so there is nothing to compare."
            raise JobError(interface.PROJECT_NOT_FOUND, message)
        Path(scratch).mkdir()
        try:
            with contextlib.suppress(FileNotFoundError):
                shutil.copy2(own_index, f"{scratch}/index")  # git relies on the index's mtime
            git = git.with_options(
                "core.splitIndex=false", NO_HOOKS, GIT_INDEX_FILE=f"{scratch}/index"
            )
            if exists(Path(own_index).with_name(MARKER_NAME)):
                git = trust.disable_drivers(git)
            commits = diff_base.find_base_commits(git, base) if base else []
            base_commit = reported_base = commits[0] if commits else git.resolve_commit("HEAD")
            if len(commits) > 1:
                git = redirect_objects(git, f"{scratch}/objects")
                base_commit, reported_base = diff_base.merge_commits(git, commits) or base, base
            write_result(DiffResult(base=reported_base))
            submodules = "--ignore-submodules=dirty" if was_sandboxed else "--submodule=diff"
            base_commit = base_commit or git.get_empty_tree()
            _write_diff(git, base_commit, archive, submodules, request.omit_patch)
        finally:
            filesystem.delete_path(Path(scratch))


def _diff_commits(git_dir: str, base: str, head: str, omit_patch: bool) -> None:
    git = Git("/", GIT_DIR=git_dir, **NO_FETCH)
    if not (git.resolve_commit(base) and git.resolve_commit(head)):
        message = f"The worktree has been removed, and git no longer has its commit {head[:12]}."
        raise JobError(interface.FAILED, message)
    write_result(DiffResult(base=base))
    _write_changes(git, (base, head, "--"), omit_patch)


def redirect_objects(git: Git, directory: str, objects: str | None = None) -> Git:
    """Return a Git that reads the repository's objects, and writes new ones to `directory`."""
    objects = objects or git.run_text(
        "rev-parse", "--path-format=absolute", "--git-path", "objects"
    )
    os.makedirs(f"{directory}/info")
    Path(directory, "info/alternates").write_bytes(os.fsencode(objects))
    return git.with_options(GIT_OBJECT_DIRECTORY=directory)


def _write_diff(
    git: Git, base_commit: str, archive: Archive | None, submodules: str, omit_patch: bool
) -> None:
    # An entry with no timestamps makes git read the file, whatever blob it names.
    empty_blob = git.run_text("hash-object", "--stdin")
    prefix = git.run_text("rev-parse", "--show-prefix")
    entries = "".join(
        f"100644 {empty_blob}\t{prefix}{name}\0" for name in _list_untracked_files(git)
    )
    git.run("update-index", "-z", "--index-info", stdin=os.fsencode(entries))
    if archive and (manifest := archive.read_manifest()):
        dropped = (f"{name}\0" for name in manifest.dropped)
        git.run(
            "update-index",
            "-z",
            "--assume-unchanged",
            "--stdin",
            stdin=os.fsencode("".join(dropped)),
        )
    git.run("update-index", "-q", "--unmerged", "--ignore-submodules", "--refresh")

    # In an archive, a submodule's link to its repository is broken.
    submodules = "--ignore-submodules=all" if archive else submodules
    _write_changes(git, (submodules, base_commit, "--", "."), omit_patch)


def _write_changes(git: Git, arguments: tuple[str, ...], omit_patch: bool) -> None:
    options = ("--no-renames", "--no-relative", *arguments)
    listing = git.run_records("diff", "-z", "--name-status", *options)
    statuses = tuple(status[0] for status in listing[::2])
    write_result(DiffResult(statuses=statuses, paths=tuple(listing[1::2])))
    # `git apply` refuses a patch without context, which a user's diff.context may ask for.
    patch = b"" if omit_patch else git.run("diff", "--binary", "-U3", *_PLAIN_FORMAT, *options)
    if len(patch) > MAX_PATCH_BYTES:
        message = f"The patch is larger than {MAX_PATCH_BYTES >> 20} MiB. List it with --name-only."
        raise JobError(interface.LIMIT_EXCEEDED, message)
    for start in range(0, len(patch), _CHUNK_BYTES):
        write_patch(patch[start : start + _CHUNK_BYTES])


def _list_untracked_files(git: Git) -> Iterator[str]:
    for name in git.run_records("ls-files", "-z", "--others", "--exclude-standard"):
        if name.endswith("/"):
            yield from (
                name + nested_name for nested_name in _list_nested_files(f"{git.directory}/{name}")
            )
        else:
            yield name


def _list_nested_files(directory: str) -> Iterator[str]:
    listing = (
        Git(directory)
        .with_options(**NO_FETCH)
        .try_text("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    )
    for name in {name.rstrip("/") for name in (listing or "").split("\0")} - {""}:
        path = os.path.join(directory, name)
        if os.path.islink(path) or os.path.isfile(path):
            yield name
        elif os.path.lexists(f"{path}/.git"):
            yield from (f"{name}/{nested_name}" for nested_name in _list_nested_files(path))
