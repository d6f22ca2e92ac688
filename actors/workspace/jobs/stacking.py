"""Rebasing changesets onto each other. It writes objects, and needs no index and no worktree."""

import os
lazy from collections.abc import Iterable
lazy from pathlib import Path

from corral.actors.workspace.jobs import sandboxed, signing
from corral.actors.workspace.jobs.git import Git, format_paths
from corral.actors.workspace.jobs.interface import (
    FAILED,
    MERGE_CONFLICT,
    JobData,
    JobError,
    JobPaths,
    StackChangesets,
    StackResult,
    write_result,
)

_COMMIT_FIELDS = ("%m", "%H", "%P", "%T", "%an", "%ae", "%ad", "%B")


class _Commit(JobData):
    mark: str = ""  # git's %m
    id: str = ""
    parents: tuple[str, ...] = ()
    tree: str
    author: dict[str, str]  # as environment variables
    message: str


def stack_changesets(request: StackChangesets, paths: JobPaths) -> None:
    # The checkout's .gitattributes select the merge drivers, as they do for `git merge` there.
    directory = request.project if os.path.isdir(request.project) else request.git_dir
    git = Git(directory)
    is_restricted = request.is_sandboxed or request.is_untrusted
    if is_restricted or sandboxed.was_writable(paths.repositories, directory):
        git = sandboxed.restrict_git(git)
    tip = git.resolve_commit(f"refs/heads/{request.target}")
    if tip is None:
        message = f"{directory} has no branch {request.target!r}. Create it, or name another."
        raise JobError(FAILED, message)
    write_result(StackResult(tip=tip))
    stack = _Stack(git, request.target, tip, paths.own_scratch)
    for changeset in zip(request.bases, request.heads, request.squash_messages, strict=True):
        commit = code = message = ""
        try:
            commit = stack.push_changeset(*changeset)
        except JobError as error:
            code, message = error.code, error.message
        write_result(
            StackResult(commits=(commit,), failure_codes=(code,), failure_messages=(message,))
        )


class _Stack:
    """A linear history on top of the target."""

    def __init__(self, git: Git, target: str, tip: str, scratch: str) -> None:
        self._git = git
        self._target = target
        self._scratch = scratch
        self._tip = self._top = tip
        self._tree = git.run_text("rev-parse", f"{tip}^{{tree}}")
        self._signs_commits = git.try_text("config", "--type=bool", "commit.gpgSign") == "true"
        if self._signs_commits:
            self._git = signing.disable_prompts(git)

    def push_changeset(self, base: str, head: str, squash_message: str) -> str:
        """Return the new top, or "" if the changeset changes nothing. A failure adds nothing."""
        steps = self._rebase_trees(base, head)
        if not steps or steps[-1][1] == self._tree:
            return ""
        top = self._top
        if squash_message:
            top = self._write_commit(steps[-1][1], top, self._run_message_hook(squash_message), {})
        else:
            for commit, tree in steps:
                is_reusable = (commit.parents, commit.tree) == ((top,), tree)
                if is_reusable and not self._signs_commits:  # a sandbox's commits are unsigned
                    top = commit.id
                else:
                    top = self._write_commit(tree, top, commit.message, commit.author)
        self._top, self._tree = top, steps[-1][1]
        return top

    def _rebase_trees(self, base: str, head: str) -> list[tuple[_Commit, str]]:
        """Return the commits to apply, each with the tree that it has on the stack."""
        commits = self._list_commits(head, f"^{base}", f"^{self._tip}")
        steps = self._replay_commits(commits)
        if steps is None and (copied_ids := self._find_copied_commits(base, head)):
            steps = self._replay_commits([item for item in commits if item.id not in copied_ids])
        if steps is not None and all(len(commit.parents) == 1 for commit in commits):
            return steps
        # A merge commit may have changes of its own, and a later commit may resolve the conflict
        # of an earlier one. So the work as a whole decides.
        boundary = {parent for commit in commits for parent in commit.parents}
        boundary -= {commit.id for commit in commits}
        tree, conflicts = self._merge_tree(self._tree, sorted(boundary), head)
        if conflicts is not None:
            raise JobError(
                MERGE_CONFLICT,
                f"The work conflicts with {self._target} in {format_paths(conflicts)}. Resolve "
                "that in the workspace, or repeat the merge with --attempts 2 for its agent to.",
            )
        if steps and steps[-1][1] == tree:
            return steps
        message = "\n".join(commit.message for commit in commits)
        return [(_Commit(tree=tree, author=commits[-1].author, message=message), tree)]

    def _replay_commits(self, commits: list[_Commit]) -> list[tuple[_Commit, str]] | None:
        """Skip merge commits and those that change nothing. Return None on a conflict."""
        steps, tree = [], self._tree
        for commit in (commit for commit in commits if len(commit.parents) < 2):
            new_tree, conflicts = self._merge_tree(tree, commit.parents, commit.id)
            if conflicts is not None:
                return None
            if new_tree != tree:
                steps.append((commit, tree := new_tree))
        return steps

    def _find_copied_commits(self, base: str, head: str) -> set[str]:
        """Return the commits that the stack already has in rebased form, as after `--fork`.

        git's comparison of patches ignores white space, so author and message must match too.
        """
        ids_by_identity: dict[tuple[str, ...], set[str]] = {}
        for commit in self._list_commits("--cherry-mark", f"{self._top}...{head}", f"^{base}"):
            if commit.mark == "=":
                identity = (commit.message, *commit.author.values())
                ids_by_identity.setdefault(identity, set()).add(commit.id)
        return set().union(*(ids for ids in ids_by_identity.values() if len(ids) > 1))

    def _merge_tree(
        self, tree: str, bases: Iterable[str], commit: str
    ) -> tuple[str, list[str] | None]:
        """Apply the changes from `bases` to `commit` to `tree`. Return it, and any conflicts."""
        # `merge-tree --merge-base` needs git 2.40, so a temporary commit sets the merge base.
        parents = (word for base in bases for word in ("-p", base))
        ours = self._git.run_text("commit-tree", *parents, tree)
        return self._git.merge_commits("--name-only", "--allow-unrelated-histories", ours, commit)

    def _list_commits(self, *revisions: str) -> list[_Commit]:
        """Parents come before their children."""
        options = ("--reverse", "--topo-order", "--no-commit-header", "--date=raw")
        template = "".join(f"{field}%x00" for field in _COMMIT_FIELDS)
        fields = self._git.run_records(
            "rev-list", *options, f"--format={template}", *revisions, "--"
        )
        records = zip(*[iter(fields)] * len(_COMMIT_FIELDS), strict=True)
        return [
            _Commit(
                mark=mark.strip(),
                id=commit_id,
                parents=tuple(parents.split()),
                tree=tree,
                author={
                    "GIT_AUTHOR_NAME": name,
                    "GIT_AUTHOR_EMAIL": email,
                    "GIT_AUTHOR_DATE": f"@{date}",
                },
                message=message,
            )
            for mark, commit_id, parents, tree, name, email, date, message in records
        ]

    def _run_message_hook(self, message: str) -> str:
        """A squashed commit has a new message, which the commit-msg hook may edit or reject."""
        path = Path(self._scratch)
        try:
            path.write_bytes(os.fsencode(f"{message.rstrip()}\n"))
            hook = ("hook", "run", "--ignore-missing", "commit-msg", "--", str(path))
            exit_code, _, output = self._git.try_run(*hook)
            if exit_code:
                advice = "Merge without --squash, or correct the hook."
                raise JobError(FAILED, f"The commit-msg hook failed. {advice}\n{output}".rstrip())
            return os.fsdecode(path.read_bytes())
        finally:
            path.unlink(missing_ok=True)

    def _write_commit(self, tree: str, parent: str, message: str, author: dict[str, str]) -> str:
        option = "--gpg-sign" if self._signs_commits else "--no-gpg-sign"
        return self._git.with_options(**author).run_text(
            "commit-tree", option, "-p", parent, tree, stdin=os.fsencode(message)
        )
