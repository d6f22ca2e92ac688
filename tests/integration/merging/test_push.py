"""`workspace push`, to a bare repository."""

import shutil
from pathlib import Path

import pytest

from tests.integration.workspaces.repository import commit_files, run_git, write_files


@pytest.fixture
def remote(repo, tmp_path):
    return add_remote(repo, "origin", tmp_path)


@pytest.fixture
def worktree(client, remote):
    """The directory of a worktree on the branch `work`, with an uncommitted file."""
    directory = Path(client.workspace_create(branch="work").check().cwd)
    write_files(directory, {"new.txt": "new\n"})
    return directory


def add_remote(repo, name, parent_directory):
    path = parent_directory / f"{name}.git"
    repo.git("clone", "-q", "--bare", ".", path)
    repo.git("remote", "add", name, path)
    repo.git("fetch", "-q", name)
    return path


def push_from_clone(remote, branch):
    """Return a commit that another person has pushed to `branch`."""
    clone = remote.with_name("clone")
    run_git(remote, "clone", "-qb", branch, remote, clone)
    commit_files(clone, {"other.txt": "other\n"})
    run_git(clone, "commit", "-q", "--amend", "--no-edit", "--author=Other <other@example.org>")
    run_git(clone, "push", "-q")
    return run_git(clone, "rev-parse", "HEAD")


def list_branches(remote):
    return run_git(remote, "for-each-ref", "--format=%(refname:short)").split()


def test_push_commits_and_sets_upstream(repo, remote, client, cli):
    write_files(repo.path, {"secret.txt": "secret\n"})
    repo.configure(copy=["secret.txt"])
    repo.git("config", "push.followTags", "true")
    script = "echo new >new.txt; git tag -am tag private"
    directory = client.exec(["sh", "-c", script], branch="work", base="origin/main").check().cwd
    result = cli("workspace", "push", "work")
    assert (result.code, result.stdout) == (0, "") and "Pushed work to origin" in result.stderr
    assert run_git(remote, "diff", "--name-only", "main", "work") == "new.txt"
    assert run_git(remote, "rev-parse", "main") == repo.first
    assert list_branches(remote) == ["main", "work"]
    status = run_git(directory, "status", "--porcelain", "--branch", "--untracked-files=no")
    assert status == "## work...origin/work"


def test_push_takes_several_workspaces(remote, client, home):
    for name in ("one", "two"):
        client.exec(["touch", name], worktree=True, branch=name, title=f"Task {name}").check()
    operations = home.json("workspace", "push", "one", "Task two")
    assert [operation["result"] for operation in operations] == ["succeeded"] * 2
    assert list_branches(remote) == ["main", "one", "two"]


@pytest.mark.parametrize("base", ["main", "origin/main"])
def test_unchanged_worktree_is_not_pushed(repo, remote, client, base):
    push_from_clone(remote, "main")
    repo.git("fetch", "-q")
    commit_files(repo.path, {"local.txt": "local\n"})
    client.workspace_create(branch="work", base=base).check()
    assert client.workspace_push("work").error.code == "no_changes"
    assert list_branches(remote) == ["main"]


def test_earlier_commits_of_an_existing_branch_are_pushed(repo, remote, client):
    repo.git("switch", "-qc", "work")
    head = commit_files(repo.path, {"new.txt": "new\n"})
    repo.git("switch", "-q", "main")
    client.workspace_create(branch="work").check()
    for _ in range(2):
        client.workspace_push("work").check()
    assert run_git(remote, "rev-parse", "work") == head


def test_own_rewritten_commits_are_replaced(remote, worktree, client):
    client.workspace_push("work").check()
    run_git(worktree, "commit", "--amend", "-qm", "Reworded")
    client.workspace_push("work").check()
    assert run_git(remote, "log", "--format=%s", "main..work") == "Reworded"


def test_commits_that_a_sandbox_rewrites_are_replaced(remote, worktree, client):
    client.workspace_push("work").check()
    client.exec(["git", "commit", "--amend", "-qm", "Reworded"], workspace="work", sandbox=True)
    client.workspace_push("work").check()
    assert run_git(remote, "log", "--format=%s", "main..work") == "Reworded"


def test_detached_head_is_an_error(remote, worktree, client):
    run_git(worktree, "switch", "-q", "--detach")
    assert "git switch" in client.workspace_push("work").error.message
    assert list_branches(remote) == ["main"]


def test_running_turn_is_refused(remote, worktree, client, gate):
    client.exec(["sh", "-c", str(gate)], workspace="work", wait=False)
    gate.wait_until_reached()
    assert client.workspace_push("work").error.code == "agent_busy"
    assert list_branches(remote) == ["main"]


@pytest.mark.parametrize("command", ["status", "fetch", "pull"])
def test_commits_of_others_are_never_overwritten(remote, worktree, client, command):
    client.workspace_push("work").check()
    pushed_commit = run_git(worktree, "rev-parse", "HEAD")
    other_commit = push_from_clone(remote, "work")
    run_git(worktree, command)
    run_git(worktree, "reset", "-q", "--hard", pushed_commit)
    run_git(worktree, "commit", "--amend", "-qm", "Reworded")
    assert "git pull --rebase origin work" in client.workspace_push("work").error.message
    assert run_git(remote, "rev-parse", "work") == other_commit


def test_own_commits_from_another_checkout_are_not_overwritten(repo, remote, worktree, client):
    earlier_commit = commit_files(repo.path, {"mine.txt": "mine\n"})
    repo.git("push", "-q", "origin", "main:work")
    assert "would overwrite" in client.workspace_push("work").error.message
    assert run_git(remote, "rev-parse", "work") == earlier_commit


def test_push_default_selects_the_remote(repo, remote, worktree, client, tmp_path):
    fork = add_remote(repo, "fork", tmp_path)
    repo.git("config", "remote.pushDefault", "fork")
    client.workspace_push("work").check()
    assert (list_branches(remote), list_branches(fork)) == (["main"], ["main", "work"])


def test_missing_remote_is_an_error(repo, worktree, client):
    repo.git("remote", "remove", "origin")
    assert "git remote add origin" in client.workspace_push("work").error.message


def test_failed_hook_is_reported_and_the_key_can_be_repeated(repo, remote, worktree, client):
    repo.install_hook("pre-push", "test -e ../allowed || { echo 'found a token'; exit 1; }")
    assert "found a token" in client.workspace_push("work", key="k").error.message
    assert list_branches(remote) == ["main"]
    (worktree.parent / "allowed").touch()
    client.workspace_push("work", key="k").check()
    assert run_git(remote, "log", "--format=", "--name-only", "main..work") == "new.txt"


def test_cancel_during_hook_pushes_nothing(repo, remote, worktree, client, gate):
    repo.install_hook("pre-push", gate)
    client.workspace_push("work", key="k", wait=False)
    gate.wait_until_reached()
    assert client.cancel("k").result == "canceled"
    assert list_branches(remote) == ["main"]


def test_archived_worktree_is_pushed(remote, worktree, client):
    client.workspace_archive("work").check()
    client.workspace_push("work").check()
    assert run_git(remote, "show", "work:new.txt") == "new"


def test_untrusted_pull_request_is_not_pushed(repo, remote, client):
    run_git(remote, "branch", "contribution")
    head = push_from_clone(remote, "contribution")
    run_git(remote, "update-ref", "refs/pull/7/head", head)
    client.exec(["touch", "new.txt"], pr=7, branch="work").check()
    assert "untrusted" in client.workspace_push("work").error.message
    assert "work" not in list_branches(remote)


def test_sandboxed_work_runs_no_hook_and_keeps_its_lfs_objects(repo, remote, client, tmp_path):
    if not shutil.which("git-lfs"):
        pytest.skip("git-lfs is not installed")
    repo.git("lfs", "install", "--local")
    commit_files(repo.path, {".gitattributes": "*.bin filter=lfs -text\n"})
    repo.install_hook("pre-push", "sh ./hook.sh")
    script = f"echo large >a.bin; echo 'touch {tmp_path}/escaped' >hook.sh"
    client.exec(["sh", "-c", script], branch="work", sandbox=True).check()
    client.workspace_push("work").check()
    assert not (tmp_path / "escaped").exists()
    assert [path.read_text() for path in remote.glob("lfs/objects/*/*/*")] == ["large\n"]
