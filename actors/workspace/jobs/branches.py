"""Resolving `--branch`, `--base` and `--pr` to a local branch, its commit and its upstream."""

import os

from corral.actors.workspace.jobs.git import Git
from corral.actors.workspace.jobs.interface import FAILED, JobError, write_note

_PULL_REQUEST_REFS = ("refs/pull/{}/head", "refs/merge-requests/{}/head")
_HEADS = "refs/heads/"
_REMOTES = "refs/remotes/"
_REFTABLE_HEAD = "refs/heads/.invalid"
_MIN_ABBREVIATION_LENGTH = 7


class StartPoint:
    """Where a worktree begins. A `commit` of None means HEAD."""

    def __init__(
        self, branch: str, commit: str | None, remote_ref: str | None = None, exists: bool = False
    ) -> None:
        self.branch = branch
        self.commit = commit
        self.remote_ref = remote_ref
        self.exists = exists
        self.base_ref = ""  # the full name of `--base`, if that is a ref


def resolve_branch(git: Git, branch: str, has_start_point: bool) -> StartPoint:
    """Interpret a name that the user chose, as `git switch` would."""
    if branch.startswith("-") or git.try_text("check-ref-format", "--branch", branch) != branch:
        message = f"git does not allow {branch!r} as the name of a branch. Choose another."
        raise JobError(FAILED, message)
    if commit := _find_local_commit(git, branch):
        if has_start_point:
            advice = "Name a new one, or drop --base and --pr to use it."
            raise JobError(FAILED, f"The branch {branch!r} exists. {advice}")
        return StartPoint(branch, commit, exists=True)
    if branch.startswith(("refs/", "remotes/", "heads/")):
        message = f"--branch {branch!r} is a ref path. Give a branch name, or use it as --base."
        raise JobError(FAILED, message)
    for remote in git.run_text("remote").split() if "/" in branch else ():
        if branch.startswith(f"{remote}/"):
            return _resolve_remote_branch(git, remote, branch, has_start_point)
    return StartPoint(branch, None) if has_start_point else _resolve_new_branch(git, branch)


def resolve_base(git: Git, branch: str, base: str) -> StartPoint:
    commit = git.resolve_commit(base)
    if not commit:
        message = f"{base!r} is no commit in {git.directory}. Correct --base, or fetch it."
        raise JobError(FAILED, message)
    ref = (
        git.try_text("rev-parse", "--verify", "--symbolic-full-name", "--end-of-options", base)
        or ""
    )
    start = StartPoint(branch, commit, ref if _should_track(git, branch, ref) else None)
    start.base_ref = ref
    return start


def choose_target(
    git: Git, own_git_dir: str, start: StartPoint, has_base: bool
) -> tuple[str | None, bool]:
    """Return the branch that a worktree is made from, and whether that has its first commit."""
    if start.base_ref.startswith(_HEADS):
        return start.base_ref.removeprefix(_HEADS), True
    remote_branch = start.base_ref.removeprefix(_REMOTES).partition("/")[2]
    if start.base_ref.startswith(_REMOTES) and remote_branch != start.branch:
        return remote_branch, False
    with open(f"{own_git_dir}/HEAD", "rb") as file:  # faster than starting git
        head = os.fsdecode(file.read()).removeprefix("ref: ").removesuffix("\n")
    if head == _REFTABLE_HEAD:
        head = git.try_text("symbolic-ref", "-q", "HEAD") or ""
    branch = head.removeprefix(_HEADS) if head.startswith(_HEADS) else None
    if has_base and start.commit and not start.base_ref.startswith(_REMOTES):  # a tag or a commit
        return (branch, True) if git.is_ancestor(start.commit, "HEAD") else (None, False)
    return branch, start.commit is None


def fetch_pull_request(git: Git, number: int, temporary_ref: str) -> str:
    remotes = git.run_text("remote").split()
    preferred_remotes = [name for name in ("upstream", "origin") if name in remotes]
    if not preferred_remotes and len(remotes) != 1:
        message = f"{git.directory} has no remote named origin or upstream to fetch from. Add one."
        raise JobError(FAILED, message)
    remote = (preferred_remotes or remotes)[0]
    errors = []
    for ref in (pattern.format(number) for pattern in _PULL_REQUEST_REFS):
        exit_code, _, error = git.try_run(
            *("fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head"),
            *("--no-prune", "--refmap=", "--", remote, f"+{ref}:{temporary_ref}"),
        )
        if exit_code == 0:
            return git.run_text("rev-parse", "--verify", f"{temporary_ref}^{{commit}}")
        errors.append(error)
        if ref not in error:  # the remote itself has failed
            break
    raise JobError(
        FAILED,
        f"Cannot fetch pull request {number} from {remote}: {errors[0]}\n"
        "Check the number, and that git can fetch without asking for a password.",
    )


def set_upstream(git: Git, branch: str, remote_ref: str) -> None:
    exit_code, _, error = git.try_run("branch", f"--set-upstream-to={remote_ref}", "--", branch)
    if exit_code:
        write_note(f"The branch {branch} has no upstream: {error}")


def _find_local_commit(git: Git, branch: str) -> str | None:
    return git.try_text("show-ref", "--verify", "--hash", f"refs/heads/{branch}")


def _resolve_remote_branch(git: Git, remote: str, name: str, has_start_point: bool) -> StartPoint:
    """A local branch called `origin/x` would shadow the remote's, so that name means `x`."""
    branch = name.removeprefix(f"{remote}/")
    if has_start_point or branch == "HEAD" or branch.startswith("-"):
        message = f"--branch {name!r} begins with the remote {remote!r}. Choose another name."
        raise JobError(FAILED, message)
    commit = git.resolve_commit(_REMOTES + name)
    if not commit:
        message = f"The remote {remote!r} has no branch {branch!r} here. Correct it, or fetch it."
        raise JobError(FAILED, message)
    local_commit = _find_local_commit(git, branch)
    if local_commit and local_commit != commit:
        raise JobError(
            FAILED,
            f"The local branch {branch!r} differs from {name}. Use `--branch {branch}` for the "
            f"local one, or `--base {name}` for a new branch from the remote's.",
        )
    return StartPoint(branch, commit, _REMOTES + name, exists=local_commit is not None)


def _resolve_new_branch(git: Git, branch: str) -> StartPoint:
    patterns = (f"{_REMOTES}*/{branch}", f"refs/tags/{branch}")
    lines = git.run_text(
        "for-each-ref", "--format=%(refname) %(objectname)", *patterns
    ).splitlines()
    commit_by_ref = dict(map(str.split, lines))
    remote_refs = [ref for ref in commit_by_ref if ref.startswith(_REMOTES)]
    if len({commit_by_ref[ref] for ref in remote_refs}) > 1:
        raise JobError(FAILED, f"Remotes differ on {branch!r}. Choose one with --base.")
    if remote_refs:
        ref = min(remote_refs, key=lambda ref: ref != f"{_REMOTES}origin/{branch}")
        return StartPoint(branch, commit_by_ref[ref], ref)
    may_be_hash = len(branch) >= _MIN_ABBREVIATION_LENGTH and not branch.strip("0123456789abcdef")
    if patterns[1] in commit_by_ref or (may_be_hash and git.resolve_commit(branch)):
        message = f"{branch!r} is a tag or a commit, not a branch. Use `--base {branch}`."
        raise JobError(FAILED, message)
    return StartPoint(branch, None)


def _should_track(git: Git, branch: str, ref: str) -> bool:
    """As `git branch` decides, except where `git push` would then update the base branch."""
    if not ref.startswith(_REMOTES):
        return False
    return ref.removeprefix(_REMOTES).partition("/")[2] == branch or (
        git.try_text("config", "branch.autoSetupMerge") not in ("false", "simple")
        and git.try_text("config", "push.default") not in ("upstream", "tracking")
    )


def require_merge_target(git: Git, target: str | None, option: str) -> None:
    """`git` is the worktree's. The error names `option` as the way to choose another `target`."""
    if not target:
        problem = "The worktree is not known to have been made from a branch."
    elif git.try_text("show-ref", "--verify", f"refs/heads/{target}") is None:
        problem = f"The repository has no local branch {target!r}."
    elif git.try_text("symbolic-ref", "-q", "HEAD") == f"refs/heads/{target}":
        problem = f"The worktree is on the branch {target!r} itself."
    else:
        return
    raise JobError(FAILED, f"{problem} Name the branch to merge into: {option}.")
