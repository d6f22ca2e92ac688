"""Finding work in a worktree's submodules, whose repositories are deleted with it."""

import os
from collections.abc import Iterator
from pathlib import Path

from corral.actors.workspace.jobs import sandboxed
from corral.actors.workspace.jobs.archive_format import NO_FETCH
from corral.actors.workspace.jobs.git import NO_HOOKS, Git

_SUBMODULE_MODE = "160000"


def list_submodules_with_work(
    git: Git, git_dir: Path, was_sandboxed: bool, counts_commits: bool = True
) -> Iterator[str]:
    """Yield the path of each with changed files or, if `counts_commits`, commits on no remote."""
    for path, module_dir in _list_submodules(git, git_dir):
        tree = Path(git.directory, path)
        if module_dir is None or _has_work(tree, module_dir, was_sandboxed, counts_commits):
            yield path


def list_ignored_paths(git: Git, git_dir: Path, was_sandboxed: bool) -> Iterator[str]:
    """Yield the ignored files, those of submodules too. A nested repository has a final `/`."""
    yield from git.run_records("ls-files", "-z", "--others", "--ignored", "--exclude-standard")
    has_submodules = os.path.exists(f"{git.directory}/.gitmodules")
    for path, module_dir in _list_submodules(git, git_dir) if has_submodules else ():
        if module_dir:
            module_git = _get_module_git(Path(git.directory, path), module_dir, was_sandboxed)
            names = list_ignored_paths(module_git, module_dir, was_sandboxed)
            yield from (f"{path}/{name}" for name in names)


def _list_submodules(git: Git, git_dir: Path) -> Iterator[tuple[str, Path | None]]:
    """Yield the path and the git directory of each that is checked out."""
    for entry in git.run_records("ls-files", "-z", "--stage"):
        path = entry.partition("\t")[2]
        tree = Path(git.directory, path)
        if entry.startswith(_SUBMODULE_MODE) and tree.is_dir() and any(tree.iterdir()):
            yield path, _find_module_dir(tree, git_dir)


def find_moved_submodules(git: Git, old_tree: str, new_tree: str) -> dict[str, str]:
    """Return, by path, the commit in `new_tree` of each changed submodule that is checked out."""
    records = git.run_records(
        "diff-tree", "-r", "-z", "--ignore-submodules=none", old_tree, new_tree
    )
    entries = zip(map(str.split, records[::2]), records[1::2], strict=True)
    return {
        path: commit
        for (_, mode, _, commit, _), path in entries
        if mode == _SUBMODULE_MODE and os.path.lexists(Path(git.directory, path, ".git"))
    }


def is_commit_shared(commit: str, submodule: Path, user_submodule: Path) -> bool:
    """Whether a remote of `submodule`, or the repository of `user_submodule`, has `commit`."""
    git = Git("/", **NO_FETCH)  # so it starts no program that the configuration there names
    arguments = ("rev-list", "-1", commit, "--not", "--remotes", "--tags", "--")
    if git.with_options(GIT_DIR=f"{submodule}/.git").try_text(*arguments) == "":
        return True
    return git.with_options(GIT_DIR=f"{user_submodule}/.git").resolve_commit(commit) is not None


def _find_module_dir(tree: Path, git_dir: Path) -> Path | None:
    """In an archive the `.git` link is broken, so only its end is used."""
    if not (tree / ".git").is_file():
        return None
    link = os.fsdecode((tree / ".git").read_bytes()).rstrip("\n")
    module_dir = git_dir / "modules" / link.rpartition(f"/{git_dir.name}/modules/")[2]
    is_inside = module_dir.resolve().is_relative_to(git_dir.resolve() / "modules")
    return module_dir if is_inside and module_dir.is_dir() else None


def _get_module_git(tree: Path, module_dir: Path, was_sandboxed: bool) -> Git:
    git = Git(tree, NO_HOOKS, GIT_DIR=str(module_dir), GIT_WORK_TREE=str(tree))
    return sandboxed.restrict_git(git) if was_sandboxed else git


def _has_work(tree: Path, module_dir: Path, was_sandboxed: bool, counts_commits: bool) -> bool:
    git = _get_module_git(tree, module_dir, was_sandboxed)
    options = ("--porcelain", "--untracked-files=normal", "--ignore-submodules=all")
    return bool(
        git.run("status", *options)
        or (
            counts_commits
            and git.run("rev-list", "-1", "--all", "--not", "--remotes", "--tags", "--")
        )
        or any(list_submodules_with_work(git, module_dir, was_sandboxed, counts_commits))
    )
