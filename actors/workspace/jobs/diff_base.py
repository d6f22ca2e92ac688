"""Choosing the commits that a worktree is compared with, once it contains upstream commits."""

import os
import re

from corral.actors.workspace.jobs.create import make_reflog_marker
from corral.actors.workspace.jobs.git import Git

# Reflog subjects of commands that move HEAD to a commit without creating it.
_MOVE_SUBJECT = re.compile(
    r"$|(checkout|reset|branch):|(rebase|pull)\b.*?\((start|finish|abort|reset)\):"
    r"|(merge|pull|rebase|cherry-pick)\b.*: fast-forward( \(.*\))?$",
    re.IGNORECASE,
)
_REFLOG = ("log", "--walk-reflogs", "--no-show-signature")


def find_base_commits(git: Git, base: str) -> list[str]:
    """Return the latest ancestors of HEAD that are not the worktree's own work."""
    history = git.try_text("rev-list", "--parents", "--topo-order", "HEAD", f"^{base}", "--") or ""
    parents = {words[0]: words[1:] for words in map(str.split, history.splitlines())}
    own_commits = _find_own_commits(git, base, parents) if parents else set()
    if own_commits >= parents.keys():
        return [base]
    reached_commits = {next(iter(parents))}
    for commit, parent_commits in parents.items():
        if commit in reached_commits and commit in own_commits:
            reached_commits.update(parent_commits)
    boundary = sorted(reached_commits - own_commits)
    return git.run_text("merge-base", "--independent", *boundary).split() if boundary else [base]


def merge_commits(git: Git, commits: list[str]) -> str | None:
    """Return a commit that merges `commits`, or None before git 2.38. It writes objects."""
    merged = commits[0]
    git = git.with_options("user.name=corral", "user.email=corral@localhost")
    for commit in commits[1:]:
        exit_code, output, _ = git.try_run("merge-tree", "--write-tree", merged, commit)
        if exit_code not in (0, 1) or not output:  # 1 is a conflict, whose markers the tree holds
            return None
        tree = os.fsdecode(output.split()[0])
        merged = git.run_text("commit-tree", "--no-gpg-sign", "-p", merged, "-p", commit, tree)
    return merged


def read_reflog(git: Git) -> list[tuple[str, str]]:
    """Return the commit and the subject of each entry of HEAD's reflog, latest first."""
    reflog = git.try_text(*_REFLOG, "--format=%H %gs", "HEAD", "--") or ""
    return [line.partition(" ")[::2] for line in reflog.split("\n")]


def find_created_commits(entries: list[tuple[str, str]]) -> set[str]:
    return {commit for commit, subject in entries if not _MOVE_SUBJECT.match(subject)}


def _find_own_commits(git: Git, base: str, parents: dict[str, list[str]]) -> set[str]:
    """Use the reflog, because own commits are on other branches too, once merged or pushed."""
    entries = read_reflog(git)
    if entries[-1][0] != base:  # the reflog has expired, so any commit may be own work
        return set(parents)
    created_commits = find_created_commits(entries)
    if created_commits >= parents.keys():
        return created_commits
    branch = (git.try_text("symbolic-ref", "-q", "HEAD") or "").removeprefix("refs/heads/")
    upstream = _list_upstream_refs(git, branch)
    pushed_refs = [
        ref for ref in upstream if re.fullmatch(f"refs/remotes/[^/]+/{re.escape(branch)}", ref)
    ]
    targets = [commit for commit, subject in entries if "(start): " in subject]
    unshared_commits = _list_commits_outside(git, base, [*upstream, *targets])
    branch_only_commits = _list_commits_outside(git, base, [*upstream.difference(pushed_refs)])
    own_commits: set[str] = set()
    for commit in reversed(parents):
        # Others' commits on top of the pushed branch must not hide the work beneath them.
        extends_own = commit in branch_only_commits and not own_commits.isdisjoint(parents[commit])
        if commit in created_commits or commit in unshared_commits or extends_own:
            own_commits.add(commit)
    return own_commits


def _list_upstream_refs(git: Git, branch: str) -> set[str]:
    """Other workspaces' branches are left out: merging one is work, as in delegation."""
    refs = git.run_text("for-each-ref", "--format=%(refname)", "refs/heads", "refs/remotes")
    selectors = (
        git.try_text(
            *_REFLOG, "--branches", f"--grep-reflog={make_reflog_marker('')}", "--format=%gD"
        )
        or ""
    )
    names = {line.partition("@{")[0].removeprefix("refs/heads/") for line in selectors.split("\n")}
    return set(refs.split("\n")) - {"", *(f"refs/heads/{name}" for name in (branch, *names))}


def _list_commits_outside(git: Git, base: str, revisions: list[str]) -> set[str]:
    excluded = os.fsencode("".join(f"^{name}\n" for name in (base, *revisions)))
    return set(
        git.run_text(
            "rev-list", "--ignore-missing", "--stdin", "HEAD", "--", stdin=excluded
        ).split()
    )
