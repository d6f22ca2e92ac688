"""Pushing a worktree's branch. A repeat finds the remote up to date, so it is safe after a kill."""

import os

from corral.actors.workspace.jobs import diff_base
from corral.actors.workspace.jobs.create import SourceRepository
from corral.actors.workspace.jobs.git import NO_HOOKS, Git
from corral.actors.workspace.jobs.interface import (
    FAILED,
    NO_CHANGES,
    JobError,
    PushCommit,
    write_note,
)
from corral.actors.workspace.jobs.staging import ScratchWorktree
lazy from corral.actors.workspace.jobs import pull_request


def push_branch(request: PushCommit, repositories: str) -> None:
    worktree = ScratchWorktree(request.root, request.git_dir, repositories, request.is_sandboxed)
    git, head = worktree.get_real_git(), request.head
    branch = (git.try_text("symbolic-ref", "-q", "HEAD") or "").removeprefix("refs/heads/")
    _require_pushable(git, request, branch)
    remotes = git.run_text("remote").split()
    remote = _choose_remote(git, branch, remotes, request.project)
    if request.opens_pull_request:
        pull_request.require_gh()
    repository = SourceRepository(request.project, repositories)
    if worktree.is_restricted or repository.has_sandboxed_hooks():
        _replace_pre_push_hook(request, remote, repository.hooks_directory)
        _push_commit(git, remote, branch, head, "--recurse-submodules=no")
    else:
        hooks = f"core.hooksPath={repository.hooks_directory}"
        _push_commit(Git(request.root, hooks), remote, branch, head)
    write_note(f"Pushed {branch} to {remote}.")
    # `git push --set-upstream` ignores a source that is a commit.
    git.run("config", "--replace-all", f"branch.{branch}.remote", remote)
    git.run("config", "--replace-all", f"branch.{branch}.merge", f"refs/heads/{branch}")
    if request.opens_pull_request:
        url = git.try_text("config", f"remote.{remote}.pushurl")
        if not url and remotes != [remote]:
            url = git.try_text("config", f"remote.{remote}.url") or remote
        pull_request.open_pull_request(request, branch, url)


def _require_pushable(git: Git, request: PushCommit, branch: str) -> None:
    if request.is_untrusted:
        raise JobError(
            FAILED,
            "The worktree has commits of an untrusted pull request, which CI would run with the "
            f"repository's secrets. Review them, and run `git push` in {request.root}.",
        )
    if not branch:
        message = f"HEAD is detached in {request.root}. Run `git switch -c BRANCH` there."
        raise JobError(FAILED, message)
    # With --branch, the first commit may already have work that no other branch has.
    others = (f"refs/heads/{request.target}", f"--exclude=*/{branch}", "--remotes")
    if request.head == request.base and not git.run_text(
        "rev-list", "-1", "--ignore-missing", request.head, "--not", *others, "--"
    ):
        raise JobError(NO_CHANGES, f"The branch {branch} has no changes, so it was not pushed.")


def _choose_remote(git: Git, branch: str, remotes: list[str], project: str) -> str:
    """As `git push` does, except that an upstream of another name is only the branch's base."""
    settings = [f"branch.{branch}.pushRemote", "remote.pushDefault"]
    if git.try_text("config", f"branch.{branch}.merge") == f"refs/heads/{branch}":
        settings.append(f"branch.{branch}.remote")
    configured_remotes = (git.try_text("config", name) for name in settings)
    if remote := next((name for name in configured_remotes if name and name != "."), None):
        return remote
    if "origin" in remotes or len(remotes) == 1:
        return "origin" if "origin" in remotes else remotes[0]
    advice = "Set remote.pushDefault." if remotes else "Add one with `git remote add origin URL`."
    raise JobError(FAILED, f"{project} has no remote named origin to push to. {advice}")


def _replace_pre_push_hook(request: PushCommit, remote: str, hooks_directory: str) -> None:
    """Without the hook, git-lfs would not upload the objects that the commits point to."""
    if os.access(f"{hooks_directory}/pre-push", os.X_OK):
        write_note("The pre-push hook did not run: it could run files from sandboxed work.")
    if os.path.isdir(f"{request.git_dir}/lfs/objects"):
        git = Git(request.git_dir, NO_HOOKS, GIT_DIR=request.git_dir)
        git.run("lfs", "push", "--", remote, request.head)


def _push_commit(git: Git, remote: str, branch: str, head: str, *extra_options: str) -> None:
    ref, options = f"refs/heads/{branch}", ["--porcelain", "--no-follow-tags", *extra_options]
    remote_tip = git.resolve_commit(f"refs/remotes/{remote}/{branch}")
    if remote_tip and _has_rewritten_own_commits(git, remote_tip, head):
        options.append(f"--force-with-lease={ref}:{remote_tip}")
    exit_code, stdout, stderr = git.try_run("push", *options, "--", remote, f"{head}:{ref}")
    if not exit_code:
        return
    output = stdout[-2000:].decode(errors="replace").strip()  # a pre-push hook's too
    if f":{ref}\t[rejected]" in output:
        raise JobError(
            FAILED,
            f"The branch {branch} on {remote} has changed: a push would overwrite commits that "
            f"were not made in this worktree. Run `git pull --rebase {remote} {branch}` in "
            f"{git.directory}, and push again.",
        )
    cause = "\n".join(filter(None, (output, stderr)))
    raise JobError(
        FAILED,
        f"Cannot push {branch} to {remote}: {cause}\nThe work is committed on that branch. "
        "Correct the cause, and push again. git cannot ask for a password here.",
    )


def _has_rewritten_own_commits(git: Git, remote_tip: str, head: str) -> bool:
    """Whether `head` lacks commits of `remote_tip`, and the user made all in this worktree."""
    lines = git.run_text(
        "rev-list", "--no-commit-header", "--format=%H <%ae>", remote_tip, f"^{head}", "--"
    ).splitlines()
    if not lines:
        return False
    identity = git.try_text("var", "GIT_AUTHOR_IDENT") or ""
    created_commits = diff_base.find_created_commits(diff_base.read_reflog(git))
    dropped_commits = (line.split(" ", 1) for line in lines)
    return all(commit in created_commits and email in identity for commit, email in dropped_commits)
