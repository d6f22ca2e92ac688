"""Deciding whether a commit contains the work of a pull request that was not given `--trust`."""

import os
from collections.abc import Iterable, Iterator

from corral.actors.workspace.jobs.git import NO_HOOKS, Git
from corral.actors.workspace.jobs.interface import AssessTrust, TrustResult, write_result
from corral.protocol.storage.trust_files import MARKER_NAME, get_marker_path, get_registry_path
lazy from corral.actors.workspace.jobs import agent_settings, branches

# These run an installed program that loads no code from its working directory.
_SAFE_DRIVERS = ("filter.lfs.", "filter.git-crypt")
_TEXT_MERGE_DRIVER = "git merge-file %A %O %B"  # an empty driver would fail the whole merge


def register_pull_request(git_dir: str, head_commit: str) -> None:
    os.makedirs(get_registry_path(git_dir), exist_ok=True)
    _write_durably(f"{get_registry_path(git_dir)}/{head_commit}", "")


def mark_worktree(git_dir: str, root: str, commit: str) -> None:
    _write_durably(get_marker_path(git_dir, root), commit)


def disable_drivers(git: Git) -> Git:
    """`.gitattributes` selects filters and merge drivers, which may run the worktree's files."""
    pattern = r"^(filter\..*\.(clean|smudge|process|required)|merge\..*\.driver)$"
    names = (git.try_text("config", "--name-only", "--get-regexp", pattern) or "").splitlines()
    settings = (
        f"{name}={_TEXT_MERGE_DRIVER if name.startswith('merge.') else ''}"
        for name in names
        if not name.startswith(_SAFE_DRIVERS)
    )
    return git.with_options(*settings)


def find_untrusted_commit(
    git_dir: str, archives: str, commit: str, trusted_commits: list[str]
) -> str | None:
    """Return an untrusted ancestor of `commit` that is no ancestor of `trusted_commits`."""
    registry = _list_directory(get_registry_path(git_dir))
    worktrees = list(_list_marked_worktrees(git_dir, archives))
    if not (registry or worktrees):
        return None
    git = Git("/", GIT_DIR=git_dir)
    ancestors = _list_commits(git, [commit], trusted_commits)
    origins = {*registry, *(origin for origin, _ in worktrees)}
    if match := _find_first(ancestors, origins):
        return match
    # A pull request also contains upstream commits that the checkout has not pulled yet.
    unmerged = set(_list_commits(git, origins, trusted_commits))
    suspects = set(_list_commits(git, origins, trusted_commits, "--not", "--remotes"))
    # A rebase or an amend in an untrusted worktree gives the same code new commits.
    heads = [head for origin, head in worktrees if origin in unmerged]
    rewritten = set(_list_commits(git, heads, trusted_commits, "--not", "--remotes"))
    suspects |= rewritten.intersection(_list_commits(git, heads, [], "--no-walk"))
    return _find_first(ancestors, suspects)


def assess_trust(request: AssessTrust, archives: str) -> None:
    """Report whether the worktree is untrusted now, and which agent settings that affects."""
    root, git_dir, base = request.root, request.git_dir, request.base
    git = Git("/", NO_HOOKS, GIT_DIR=git_dir)
    if request.merge_target:
        worktree_git = git.with_options(GIT_DIR=f"{git_dir}/worktrees/{os.path.basename(root)}")
        branches.require_merge_target(worktree_git, request.merge_target, "--merge-into")
    project_head = Git(request.project).resolve_commit("HEAD") or git.resolve_commit("HEAD")
    trusted_commits = list(filter(None, (project_head, request.trusted_commit)))
    head = git.resolve_commit(f"worktrees/{os.path.basename(root)}/HEAD") or base
    marker = get_marker_path(git_dir, root)
    # The marker survives any rewrite of history: only a merge of its commit removes it.
    is_marked = request.was_untrusted or os.path.exists(marker)
    origin = (_read_line(marker) or base) if is_marked else None
    if origin and project_head and git.is_ancestor(origin, project_head):
        origin = None
    origin = origin or find_untrusted_commit(git_dir, archives, head, trusted_commits)
    if not origin:
        if os.path.exists(marker):
            os.unlink(marker)
        return
    if _read_line(marker) != origin:
        mark_worktree(git_dir, root, origin)
    commits = {head, git.resolve_commit(origin) or head}
    settings_paths = agent_settings.list_changed_paths(git, root, commits, trusted_commits)
    write_result(TrustResult(is_untrusted=True, settings_paths=tuple(settings_paths)))


def _list_commits(
    git: Git, included: Iterable[str], excluded: list[str], *options: str
) -> list[str]:
    lines = "".join(f"{name}\n" for name in (*included, *(f"^{name}" for name in excluded)))
    arguments = ("rev-list", "--ignore-missing", "--stdin", *options, "--")
    return git.run_text(*arguments, stdin=os.fsencode(lines)).split()


def _find_first(commits: list[str], candidates: set[str]) -> str | None:
    return next((commit for commit in commits if commit in candidates), None)


def _list_marked_worktrees(git_dir: str, archives: str) -> Iterator[tuple[str, str]]:
    """Yield the untrusted commit and a revision for HEAD of each, archived or not."""
    for name in _list_directory(f"{git_dir}/worktrees"):
        if origin := read_origin(f"{git_dir}/worktrees/{name}"):
            yield origin, f"worktrees/{name}/HEAD"
    for name in _list_directory(archives):
        admin_dir = f"{archives}/{name}/git/{name}"
        if (origin := read_origin(admin_dir)) and _read_line(f"{admin_dir}/commondir") == git_dir:
            yield origin, _read_line(f"{admin_dir}/HEAD").removeprefix("ref: ")


def read_origin(admin_dir: str) -> str | None:
    """An empty marker stands for the worktree's first commit."""
    if not os.path.exists(f"{admin_dir}/{MARKER_NAME}"):
        return None
    first_entry = _read_line(f"{admin_dir}/logs/HEAD").split()
    return _read_line(f"{admin_dir}/{MARKER_NAME}") or (
        first_entry[1]
        if len(first_entry) > 1
        else Git("/", GIT_DIR=admin_dir).resolve_commit("HEAD")
    )


def _list_directory(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


def _read_line(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.readline()).removesuffix("\n")
    except FileNotFoundError:
        return ""


def _write_durably(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())
        os.fsync(file.fileno())
