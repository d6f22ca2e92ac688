"""Deciding whether a target branch contains some work, also after a rebase or a squash."""

import functools
import os
import re

from corral.actors.workspace.jobs import trust
from corral.actors.workspace.jobs.create import make_reflog_marker
from corral.actors.workspace.jobs.git import Git
from corral.actors.workspace.jobs.interface import JobError, WorktreeInfo

_MAX_SEARCHED_COMMITS = 20
_MAX_LISTED_COMMITS = 5
_IDENTITY = ("user.name=corral", "user.email=corral@localhost", "user.useConfigOnly=false")
_DEFAULT_BRANCH_NAME = re.compile(r"refs/heads/corral-(?:.*-)?([0-9a-f]{8})")

type _Branches = dict[str, tuple[str, str]]  # by ref: its commit, and its upstream's ref or ""


def count_lines(git: Git, base: str, commit: str) -> list[tuple[int, int]]:
    """Return the added and the deleted lines of each changed file. A binary file has none."""
    rows = git.run_records("diff-tree", "-r", "-z", "--numstat", "--no-renames", base, commit, "--")
    counts = (row.replace("-", "0").split("\t") for row in rows)
    return [(int(added), int(deleted)) for added, deleted, *_ in counts]


def is_made_for(git: Git, ref: str, root: str) -> bool:
    """Whether corral made the branch for the worktree at `root` or, if that is empty, for any."""
    match = _DEFAULT_BRANCH_NAME.fullmatch(ref)  # the name outlasts the reflog, which expires
    if match and match[1].startswith(os.path.basename(root)[:8]):
        return True
    reflog = git.try_text("log", "--walk-reflogs", "--no-show-signature", "--format=%gs", ref, "--")
    return (reflog or "").rpartition("\n")[2].startswith(make_reflog_marker(root))


def read_own_branches(git: Git, worktree: WorktreeInfo, current_ref: str) -> dict[str, str]:
    """Return the commit of the branch that corral made, by its ref. It may have been renamed."""
    try:
        branches = _read_branches(git, f"refs/heads/{worktree.branch}", current_ref)
    except JobError:  # the repository is gone or damaged
        return {}
    return _select_own_branches(git, worktree, current_ref, branches)


def _select_own_branches(
    git: Git, worktree: WorktreeInfo, current_ref: str, branches: _Branches
) -> dict[str, str]:
    ref = f"refs/heads/{worktree.branch}"
    ref = ref if ref in branches else current_ref
    is_own = ref in branches and is_made_for(git, ref, worktree.root)
    return {ref: branches[ref][0]} if is_own else {}


def _read_branches(git: Git, *refs: str) -> _Branches:
    """Read those of `refs` that are existing branches, with one process."""
    patterns = [ref for ref in refs if ref.startswith("refs/heads/")]
    options = ("--format=%(refname) %(objectname) %(upstream)", "--end-of-options")
    listing = git.run_text("for-each-ref", *options, *patterns) if patterns else ""
    rows = (line.split(" ") for line in listing.split("\n") if line)
    return {ref: (commit, upstream) for ref, commit, upstream in rows if ref in patterns}


class Target:
    """The branch that a worktree is to be merged into. The work is what comes after `bases`."""

    def __init__(self, git: Git, worktree: WorktreeInfo, own_ref: str, bases: list[str]) -> None:
        self._git, self._worktree, self._bases = git, worktree, bases
        target_ref = f"refs/heads/{worktree.target}" if worktree.target else ""
        branches = _read_branches(git, f"refs/heads/{worktree.branch}", own_ref, target_ref)
        self.own_branches = _select_own_branches(git, worktree, own_ref, branches)
        self._own_refs = {own_ref, *self.own_branches}
        self.get_state = functools.cache(self._compute_state)
        self.name = ""
        self._tips: list[str] = []  # of the branch, and of its upstream
        if not self._select_branch(target_ref, branches):
            ref = Git(worktree.project).try_text("symbolic-ref", "-q", "HEAD") or ""
            self._select_branch(ref, _read_branches(git, ref))

    def _select_branch(self, ref: str, branches: _Branches) -> bool:
        if ref not in branches or ref in self.own_branches:
            return False
        self.name = ref.removeprefix("refs/heads/")
        tip, upstream_ref = branches[ref]
        upstream = upstream_ref and self._git.resolve_commit(upstream_ref)
        self._tips = list(dict.fromkeys([tip, upstream or tip]))
        return True

    def _compute_state(self, commit: str) -> str:
        """Return "merged", "conflicting" or "unmerged"."""
        git = self._git
        if commit in self._tips or any(git.is_ancestor(commit, tip) for tip in self._tips):
            return "merged"
        if self._is_merged_by_queue(commit) or self._is_on_user_branch(commit):
            return "merged"
        paths = self._list_changed_paths(commit)
        if not paths:  # its steps cancel out, so every commit would appear to contain it
            return "unmerged"
        states = [self._merge(commit, tip) for tip in self._tips]
        if "merged" in states:
            return "merged"
        # The target may have changed the same lines again since it took the work.
        for candidate in self._list_candidates(commit, paths)[:_MAX_SEARCHED_COMMITS]:
            if self._merge(commit, candidate) == "merged":
                return "merged"
        return states[0] if states else "unmerged"

    def is_preserved(self, commit: str) -> bool:
        """Whether `commit` is pushed or merged."""
        is_pushed = bool(self._list_containing_refs(commit, "refs/remotes"))
        return is_pushed or self.get_state(commit) == "merged"

    def describe_commits(self, commit: str) -> str:
        arguments = ("--no-commit-header", "--format=%h %s", commit, "--not", *self._bases)
        lines = self._git.run_text("rev-list", *arguments, *self._tips, "--").split("\n")
        omitted_count = len(lines) - _MAX_LISTED_COMMITS
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        listing = ", ".join(repr(line[:80]) for line in lines[:_MAX_LISTED_COMMITS])
        return f"the commit{'s' * (len(lines) > 1)} {listing}{suffix}"

    def _is_on_user_branch(self, commit: str) -> bool:
        """Another worktree's branch does not count: it may be a fork, with a copy of the work."""
        refs = set(self._list_containing_refs(commit, "refs/heads")) - self._own_refs
        return any(not is_made_for(self._git, ref, "") for ref in refs)

    def _list_containing_refs(self, commit: str, *prefixes: str) -> list[str]:
        options = ("--format=%(refname)", "--contains", commit)
        return (self._git.try_text("for-each-ref", *options, *prefixes) or "").split()

    def _list_changed_paths(self, commit: str) -> set[str]:
        arguments = ("diff-tree", "-r", "-z", "--name-only", "--no-renames")
        listings = (self._git.run_records(*arguments, base, commit, "--") for base in self._bases)
        return set.intersection(*map(set, listings))

    @functools.cached_property
    def _merged_head(self) -> str | None:
        """The work that the queue has merged, unless that merge has been undone."""
        merged_head, merged_commit = self._worktree.merged_head, self._worktree.merged_commit
        prefixes = ("refs/heads", "refs/remotes")
        refs = self._list_containing_refs(merged_commit, *prefixes) if merged_commit else ()
        is_merged = merged_head and set(refs) - self._own_refs
        return self._git.resolve_commit(str(merged_head)) if is_merged else None

    def _is_merged_by_queue(self, commit: str) -> bool:
        git, merged_head = self._git, self._merged_head
        return merged_head is not None and (
            _get_tree(git, commit) == _get_tree(git, merged_head)
            or git.is_ancestor(commit, merged_head)
        )

    def _list_candidates(self, commit: str, paths: set[str]) -> list[str]:
        """Return the target's commits that change `paths`, from when each has been changed."""
        if not self._tips:
            return []
        commits = self._git.run("rev-list", "--reverse", "--topo-order", *self._tips, f"^{commit}")
        options = ("--stdin", "-r", "-z", "--raw", "--no-renames")
        records = iter(os.fsdecode(self._git.run("diff-tree", *options, stdin=commits)).split("\0"))
        unchanged_paths, current = set(paths), ""
        candidates: dict[str, None] = {}
        for record in records:
            if not record.startswith(":"):
                current = record
            elif (path := next(records)) in paths:
                unchanged_paths.discard(path)
                if not unchanged_paths:
                    candidates[current] = None
        return list(candidates)

    @functools.cached_property
    def _merging_git(self) -> Git:
        """A driver such as `ours` would make unmerged work appear to be merged."""
        return trust.disable_drivers(self._git)

    def _merge(self, commit: str, other: str) -> str:
        """The work is in `other` if merging it changes nothing. Before git 2.38 this is unknown."""
        git, bases, merged_head = self._merging_git, self._bases, self._merged_head
        if merged_head and all(git.is_ancestor(base, merged_head) for base in bases):
            bases = [merged_head]
            commit = commit_tree(git, _get_tree(git, commit), commit, merged_head)
        # With `bases` as further parents, only the work is merged, and not what it began from.
        tree = _get_tree(git, other)
        other = commit_tree(git, tree, other, *bases)
        exit_code, output, _ = git.try_run("merge-tree", "--write-tree", other, commit)
        if exit_code == 1 and output:
            return "conflicting"
        return "merged" if output.decode(errors="replace").strip() == tree else "unmerged"


def _get_tree(git: Git, commit: str) -> str:
    return git.run_text("rev-parse", "--verify", f"{commit}^{{tree}}")


def commit_tree(git: Git, tree: str, *parents: str) -> str:
    options = (word for parent in dict.fromkeys(parents) for word in ("-p", parent))
    return git.with_options(*_IDENTITY).run_text("commit-tree", "--no-gpg-sign", *options, tree)
