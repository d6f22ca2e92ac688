"""Committing a worktree's changes as its user would: with their identity, signing and hooks."""

import os
from pathlib import Path

from corral.actors.workspace.jobs.git import Git, format_paths
from corral.actors.workspace.jobs.interface import (
    FAILED,
    MERGE_CONFLICT,
    AssessTrust,
    CommitChanges,
    CommitResult,
    CompareChanges,
    FeedbackResult,
    JobError,
    JobPaths,
    write_note,
    write_result,
)
from corral.actors.workspace.jobs.staging import ScratchWorktree, stage_changes
lazy from corral.actors.workspace.jobs import (
    branches,
    conflict_markers,
    copying,
    create,
    inherited_work,
    nested_repositories,
    project,
    sandboxed,
    signing,
    trust,
)

_COMMIT_HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg")


def commit_changes(request: CommitChanges, paths: JobPaths) -> None:
    root, git_dir = request.root, request.git_dir
    worktree = ScratchWorktree(root, git_dir, paths.repositories, request.is_sandboxed)
    worktree.require_no_command_in_progress()
    _assess_trust(request, paths.archives)  # a turn may have merged a pull request's commits
    real_git = worktree.get_real_git()
    if not request.moves_branch:
        branches.require_merge_target(real_git, request.target, "`corral merge --into`")
        _report_omitted_commits(real_git, request)
        _report_project_check(request.project, paths.repositories)
    with worktree.open_git() as git:
        head = git.run_text("rev-parse", "HEAD")
        listing = git.run_text(
            "for-each-ref", "--format=%(objectname)", _get_attempts_pattern(request)
        )
        base = _find_base(git, request, head, attempts := listing.split())
        copied_paths = worktree.list_copied_paths(git, request.project, base)
        tree = stage_changes(git, copied_paths)
        _require_no_markers(git, base, tree, attempts)
        if base == request.merged_head:
            _require_no_discarded_paths(git, base, head, tree)
        secret_paths = copied_paths  # which no commit of the worktree may have changed
        if sources := copying.hash_named_files(git, request.project, copied_paths):
            _require_no_duplicates(git, base, tree, sources)
            secret_paths = copied_paths.union(_find_duplicates(git, base, head, sources))
        if worktree.is_restricted:
            _require_no_filter(real_git, tree)
        _require_clean_submodules(worktree, git)
        if not request.moves_branch:
            _require_shared_submodules(git, request.project, base, tree)
        head = parent = _choose_parent(git, request, base, head, secret_paths)
        if tree != git.run_text("rev-parse", f"{parent}^{{tree}}"):
            git.run("update-ref", "--no-deref", "HEAD", parent)
            head = _write_commit(worktree, git, request, paths.repositories)
    if request.moves_branch:
        real_git.run("reset", "--quiet", "--no-recurse-submodules")
    _require_no_copied_paths(real_git, parent, head, copied_paths)  # a hook may have staged one
    real_git.run("update-ref", f"refs/corral/changesets/{request.name}", head)
    write_result(CommitResult(base=base, head=head))


def compare_changes(request: CompareChanges, paths: JobPaths) -> None:
    root, git_dir = request.root, request.git_dir
    worktree = ScratchWorktree(root, git_dir, paths.repositories, request.is_sandboxed)
    with worktree.open_git() as git:
        require_unchanged(worktree, git, request.project, request.head)
    # Merged work must not stay uncommitted: the next merge would revert it after a `git restore`.
    real_git = worktree.get_real_git()
    head = real_git.run_text("rev-parse", "HEAD")
    if real_git.is_ancestor(head, request.head):
        real_git.run("update-ref", "-m", "commit: merged by corral", "HEAD", request.head, head)
        real_git.run("reset", "--quiet", "--no-recurse-submodules")


def require_unchanged(worktree: ScratchWorktree, git: Git, checkout: str, head: str) -> None:
    """Stage the files in `git`, and fail unless they are those of `head`."""
    worktree.require_no_command_in_progress()
    tree = stage_changes(git, worktree.list_copied_paths(git, checkout, head))
    if changed_paths := git.run_records("diff-tree", "-r", "-z", "--name-only", head, tree):
        message = (
            f"Since the merge began, {format_paths(changed_paths)} changed in {worktree.root}. "
        )
        raise JobError(FAILED, message + "Merge it again, with a new key.")


def _assess_trust(request: CommitChanges, archives: str) -> None:
    assessment = AssessTrust(
        root=request.root,
        git_dir=request.git_dir,
        project=request.project,
        base=request.base,
        was_untrusted=request.is_untrusted,
        trusted_commit=request.trusted_commit,
    )
    trust.assess_trust(assessment, archives)


def _report_omitted_commits(git: Git, request: CommitChanges) -> None:
    """A merge takes HEAD, which may have left the worktree's branch."""
    ref, head_ref = f"refs/heads/{request.branch}", git.try_text("symbolic-ref", "-q", "HEAD")
    if head_ref == ref:
        return
    excluded = ("HEAD", f"refs/heads/{request.target}", f"--glob={_get_attempts_pattern(request)}")
    if not git.try_text("rev-list", "-1", ref, "--not", *excluded, "--"):
        return
    problem = f"The branch {request.branch} has commits that the worktree's HEAD does not."
    if not head_ref:
        advice = f"Run `git switch` in {request.root} to the branch to merge, and repeat the merge."
        raise JobError(FAILED, f"HEAD is detached. {problem} {advice}")
    write_note(f"{problem} They are not part of this merge.")


def _get_attempts_pattern(request: CommitChanges) -> str:
    """It matches the commits that `hand_back_changes` has pinned for this worktree."""
    return f"refs/corral/attempts/{os.path.basename(request.root)}-*"


def _report_project_check(checkout: str, repositories: str) -> None:
    if os.path.lexists(path := f"{checkout}/corral.toml"):
        sandboxed.require_reviewed(repositories, path)
        check, timeout_s = project.read_merge_check(path), project.read_merge_timeout(path)
        write_result(CommitResult(project_check=check, check_timeout_s=timeout_s))


def _find_base(git: Git, request: CommitChanges, head: str, attempts: list[str]) -> str:
    """Return the latest commit whose changes the target has, or has had."""
    target = f"refs/heads/{request.target}"
    base = git.try_text("merge-base", target, head) if request.target else None
    if base is None:
        if request.moves_branch:
            return request.base
        message = f"The worktree has no history in common with {request.target!r}. "
        raise JobError(FAILED, message + "Name the branch to merge into: `corral merge --into`.")
    # An earlier merge rebased the work, so the target has its changes in other commits.
    merged_head, merged_commit = request.merged_head, request.merged_commit
    is_merged = (
        merged_commit and not request.moves_branch and git.is_ancestor(merged_commit, target)
    )
    if merged_head and is_merged and git.is_ancestor(base, merged_head):
        return merged_head
    # The commits that have been amended or dropped from the target since are not the work's.
    starts = [request.base] if request.is_base_on_target else []
    starts += (git.run_text("rev-parse", f"{commit}^") for commit in attempts)  # the target's tips
    for start in starts:
        if start != base and git.is_ancestor(base, start) and git.is_ancestor(start, head):
            base = start
    if request.moves_branch:
        return base
    return inherited_work.find_merged_start(git, request.root, base, target) or base


def _require_no_discarded_paths(git: Git, merged_head: str, head: str, tree: str) -> None:
    """If `head` lacks `merged_head`, a deliberate revert cannot be told from a `git reset`."""
    common_commit = git.run_text("merge-base", merged_head, head)
    arguments = ("diff-tree", "-r", "-z", "--name-only", common_commit)
    merged_paths = set(git.run_records(*arguments, merged_head))
    if paths := sorted(merged_paths.difference(git.run_records(*arguments, tree))):
        raise JobError(
            FAILED,
            f"The merged changes to {format_paths(paths)} have been discarded in {git.directory}, "
            "so another merge would revert them. Get those files back with `git restore --source "
            f"{merged_head[:12]} FILE`. To revert them, use a new worktree.",
        )


def _require_no_markers(git: Git, base: str, tree: str, attempts: list[str]) -> None:
    paths = conflict_markers.find_paths(git, base, tree)
    for commit in attempts:
        paths = paths or conflict_markers.find_separator_paths(git, commit, tree)
    if paths:
        problem = f"Conflict markers remain in {format_paths(paths)}."
        write_result(FeedbackResult(feedback=f"{problem} Resolve each conflict, and remove them."))
        raise JobError(
            MERGE_CONFLICT,
            f"{problem} Resolve them in {git.directory}. If a file is meant to have such lines, "
            "give it another conflict-marker-size in .gitattributes.",
        )


def _find_duplicates(git: Git, base: str, revision: str, sources: dict[str, str]) -> dict[str, str]:
    """Map each path that has had the contents of one of `sources` since `base` to that source."""
    listing = git.run_text(
        "rev-list", "--objects", revision, "--not", base, f"{base}^{{tree}}", "--"
    )
    entries = (line.partition(" ") for line in listing.split("\n"))
    return {path: sources[object_id] for object_id, _, path in entries if object_id in sources}


def _require_no_duplicates(git: Git, base: str, tree: str, sources: dict[str, str]) -> None:
    for path, source in _find_duplicates(git, base, tree, sources).items():
        raise JobError(
            FAILED,
            f"{format_paths([path])} in {git.directory} has the contents of {source}, which `copy` "
            "in corral.toml brought in. Delete it, or change it, and try again.",
        )


def _require_no_filter(real_git: Git, tree: str) -> None:
    """A filter that is disabled may be one that encrypts, so only the user can stage its files."""
    pattern = r"^filter\..*\.(clean|process)$"
    keys = real_git.try_text("config", "--name-only", "--get-regexp", pattern, "^$") or ""
    names = {key.removeprefix("filter.").rpartition(".")[0] for key in keys.splitlines()}
    if not names:
        return
    options = ("--cached", "-z", "--name-only", "--diff-filter=a")
    unstaged_paths = real_git.run("diff-index", *options, tree, "--")
    output = real_git.run_text("check-attr", "-z", "--stdin", "filter", stdin=unstaged_paths)
    fields = output.split("\0")  # a path, the attribute and its value
    if paths := [
        path for path, name in zip(fields[::3], fields[2::3], strict=False) if name in names
    ]:
        raise JobError(
            FAILED,
            f"{format_paths(paths)} needs a git filter, which corral does not run on sandboxed or "
            f"untrusted work. Review {real_git.directory}, run `git add` there, and try again.",
        )


def _require_clean_submodules(worktree: ScratchWorktree, git: Git) -> None:
    """After staging, only submodules differ from the index. Finding out runs git in them."""
    if not os.path.exists(f"{git.directory}/.gitmodules"):
        return
    if worktree.is_restricted:  # that git would run with the submodule's hooks and filters
        paths = list(
            nested_repositories.list_submodules_with_work(
                git, worktree.admin_dir, was_sandboxed=True, counts_commits=False
            )
        )
    else:
        paths = git.run_records("diff-files", "-z", "--name-only", "--ignore-submodules=none")
    if paths:
        message = (
            f"The submodule {format_paths(paths)} in {git.directory} has uncommitted changes. "
        )
        raise JobError(FAILED, message + "Commit or discard them there, and repeat the request.")


def _require_shared_submodules(git: Git, checkout: str, base: str, tree: str) -> None:
    """A submodule's repository is private to its worktree, so no other could check `tree` out."""
    for path, commit in nested_repositories.find_moved_submodules(git, base, tree).items():
        options = (f"--blob={tree}:.gitmodules", "--fixed-value", "--get-regexp")
        if git.try_text("config", *options, r"^submodule\..*\.path$", path) is None:
            raise JobError(
                FAILED,
                f"{format_paths([path])} in {git.directory} is a repository of its own, so its "
                "files would not be merged. Run `git rm --cached` on it, and then delete its .git "
                "or add it as a submodule.",
            )
        submodule = Path(git.directory, path)
        if not nested_repositories.is_commit_shared(commit, submodule, Path(checkout, path)):
            raise JobError(
                FAILED,
                f"The submodule {format_paths([path])} is at the commit {commit[:12]}, which only "
                f"{git.directory} has. Push it, or fetch it into your checkout's submodule, and "
                "repeat the merge.",
            )


def _choose_parent(
    git: Git, request: CommitChanges, base: str, head: str, copied_paths: set[str]
) -> str:
    """Return `head`, or `base` if one new commit must replace the worktree's own commits."""
    if request.moves_branch:
        _require_no_copied_paths(git, base, head, copied_paths)
        return head
    if head == base or not git.is_ancestor(base, head):
        return base
    if committed_paths := _find_committed_paths(git, base, head, copied_paths):
        cause = f"{format_paths(committed_paths)}, which `copy` brought in"
    elif conflict_markers.is_in_history(git, base, head):
        cause = "conflict markers"
    else:
        return head
    write_note(f"The worktree's commits were squashed, to leave out {cause}.")
    return base


def _find_committed_paths(git: Git, base: str, head: str, paths: set[str]) -> list[str]:
    if not paths:
        return []
    options = ("-z", "--format=", "--name-only", "--no-renames", "--no-show-signature", "-c")
    return sorted(paths.intersection(git.run_records("log", *options, f"{base}..{head}", "--")))


def _require_no_copied_paths(git: Git, base: str, head: str, copied_paths: set[str]) -> None:
    if paths := _find_committed_paths(git, base, head, copied_paths):
        raise JobError(
            FAILED,
            f"A commit in {git.directory} adds {format_paths(paths)}, which `copy` in corral.toml "
            "brought in. Take it out of the commits, list it in .gitignore, and try again.",
        )


def _write_commit(
    worktree: ScratchWorktree, git: Git, request: CommitChanges, repositories: str
) -> str:
    # A relative core.hooksPath would name the worktree's files, not the user's.
    checkout = request.project if os.path.isdir(request.project) else request.git_dir
    repository = create.SourceRepository(checkout, repositories)
    hooks = repository.hooks_directory
    committer = signing.disable_prompts(git)
    if request.moves_branch:
        index = git.run_text("rev-parse", "--path-format=absolute", "--git-path", "index")
        committer = committer.with_options(GIT_DIR=str(worktree.admin_dir), GIT_INDEX_FILE=index)
    if not (worktree.is_restricted or repository.has_sandboxed_hooks()):
        committer = committer.with_options(f"core.hooksPath={hooks}")
    elif names := [name for name in _COMMIT_HOOKS if os.access(f"{hooks}/{name}", os.X_OK)]:
        write_note(
            f"git's hooks ({', '.join(names)}) did not run: they could run files that sandboxed "
            "work or an untrusted pull request has written."
        )
    arguments = ("commit", "--quiet", "--allow-empty", "--cleanup=whitespace", "--file=-")
    exit_code, _, output = committer.try_run(*arguments, stdin=os.fsencode(request.message))
    if exit_code:
        raise JobError(
            FAILED,
            f"`git commit` failed in {worktree.root}, which still has all its changes. If a hook "
            "refused, correct the files. If signing failed, unlock the key: corral never prompts."
            f"\n{output}".rstrip(),
        )
    return committer.run_text("rev-parse", "HEAD")
