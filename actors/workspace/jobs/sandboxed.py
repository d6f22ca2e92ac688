"""git outside the sandbox, in a checkout that sandboxed work has written.

Its real git directory is intact, but every file is the agent's: `.git` links and repositories below
the root, `.gitattributes`, and any script that a hook or a driver of the user's would run.
"""

import os
import time
lazy from pathlib import Path

from corral.actors.workspace.jobs.git import NO_HOOKS, Git
from corral.actors.workspace.jobs.interface import FAILED, PROJECT_NOT_FOUND, JobError, write_note
lazy from corral.actors.keeper.sandbox.git import commands, layout, transfer
lazy from corral.actors.workspace.jobs import filesystem, trust

# With these, git starts no other git in a submodule, whose configuration may be the agent's.
_NO_SUBMODULES = ("submodule.recurse=false", "diff.submodule=short", "diff.ignoreSubmodules=dirty")


def was_writable(repositories: str, directory: str) -> bool:
    """It imports nothing unless a sandbox has been used."""
    return os.path.isdir(repositories) and layout.was_writable(Path(repositories), directory)


def restrict_git(git: Git) -> Git:
    """Return a Git that runs no hook or driver. Give `diff` and `status` --ignore-submodules."""
    return trust.disable_drivers(git.with_options(NO_HOOKS, *_NO_SUBMODULES))


def pin_repository(repositories: str, directory: str) -> Git:
    """Return a Git that does not search for its repository, since it could find the agent's."""
    root = Path(layout.find_root(directory))
    try:
        repository = layout.find_repository(Path(repositories), root)
        if repository is None and os.path.lexists(root / ".git"):
            layout.require_reviewed(Path(repositories), root / ".git")
    except PermissionError as error:
        raise JobError(FAILED, f"{error}.") from None
    if repository is None:
        raise JobError(PROJECT_NOT_FOUND, f"{directory} is not in a git repository.")
    return Git(directory, GIT_DIR=str(repository.own_dir), GIT_WORK_TREE=str(root))


def require_reviewed(repositories: str, path: str) -> None:
    if os.path.isdir(repositories):
        layout.require_reviewed(Path(repositories), Path(path).parent.resolve() / Path(path).name)


def export_commits(repositories: str, directory: str, is_final: bool = False) -> None:
    """Bring out those made during a turn or since one. If that fails, the sandbox keeps them."""
    if os.path.isdir(directory) and was_writable(repositories, directory):
        started_at = time.time()
        try:
            current = transfer.synchronize(Path(repositories), directory)
            for note in transfer.list_events(current, started_at):
                write_note(note)
            if is_final:  # an import changes the stamp, by which `gc` knows that nothing is left
                transfer.synchronize(Path(repositories), directory)
        except OSError as error:
            write_note(f"Cannot bring git's changes out of the sandbox. {error}.")


def create_private_repository(repositories: str, root: str, source: str) -> None:
    transfer.synchronize(Path(repositories), root, os.environ)
    layout.record_source(Path(repositories), Path(root).resolve(), source)


def read_kept_refs(git: Git, repositories: str, root: str) -> dict[str, str]:
    """Return, by ref, the commits that have left the sandbox without reaching the branch."""
    prefix = layout.get_ref_prefix(layout.get_directory(Path(repositories), Path(root).resolve()))
    lines = git.run_text("for-each-ref", "--format=%(refname) %(objectname)", prefix).splitlines()
    return dict(map(str.split, lines))


def list_private_refs(git: Git, repositories: str, root: str, git_dir: str) -> list[str]:
    """Return the sandbox's refs, such as its stash, whose objects `git` does not have."""
    directory = layout.get_directory(Path(repositories), Path(root).resolve())
    # Not as a linked worktree, since an archived one has no admin directory to mount.
    repository = layout.Repository(Path(root), Path(git_dir), Path(git_dir), directory)
    if not repository.private_common_dir.exists():
        return []
    listing = commands.make_private_git(repository).run(
        "for-each-ref", "--format=%(objectname) %(refname)"
    )
    entries = [line.partition(" ") for line in listing.split("\n") if line]
    oids = os.fsencode("".join(f"{oid}\n" for oid, _, _ in entries))
    results = git.run_text("cat-file", "--batch-check", stdin=oids).split("\n")
    pairs = zip(entries, results, strict=False)
    return [ref for (_, _, ref), result in pairs if result.endswith(" missing")]


def delete_private_repository(repositories: str, root: str) -> None:
    if os.path.isdir(repositories):
        filesystem.delete_path(layout.get_directory(Path(repositories), Path(root).resolve()))
