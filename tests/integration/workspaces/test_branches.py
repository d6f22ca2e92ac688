"""Which code a worktree gets, what names it, and what its diff is compared with."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.integration.workspaces.repository import (
    commit_files,
    read_tree,
    run_git,
    wrap_git,
    write_files,
)


@pytest.fixture
def origin(repo, tmp_path):
    """The remote of `repo`. Only its branch `feature` has feature.txt."""
    path = tmp_path / "origin"
    run_git(tmp_path, "clone", "-q", repo.path, path)
    run_git(path, "switch", "-qc", "feature")
    commit_files(path, {"feature.txt": "feature\n"})
    run_git(path, "switch", "-qd")
    repo.git("remote", "add", "origin", path)
    repo.git("fetch", "-q", "origin")
    return path


def get_upstream(directory):
    return run_git(directory, "rev-parse", "--abbrev-ref", "@{upstream}", check=False)


def list_diff(client, name="work"):
    return [file.path for file in client.workspace_diff(name).files]


@pytest.mark.parametrize(
    "options",
    [
        {"branch": "feature"},
        {"branch": "origin/feature"},
        {"branch": "feature", "base": "origin/feature"},
    ],
)
def test_remote_branch_becomes_local_branch_with_upstream(origin, repo, client, options):
    created = client.workspace_create(**options).check()
    assert (created.branch, get_upstream(created.cwd)) == ("feature", "origin/feature")
    assert Path(created.cwd, "feature.txt").exists()
    assert repo.git("for-each-ref", "refs/heads/origin") == ""


def test_base_is_upstream_unless_push_would_update_it(origin, repo, client):
    assert get_upstream(client.workspace_create(base="origin/main").check().cwd) == "origin/main"
    repo.git("config", "push.default", "upstream")
    assert get_upstream(client.workspace_create(base="origin/main").check().cwd) == ""


def test_ambiguous_branch_name_is_rejected(origin, repo, client):
    repo.git("branch", "feature")
    repo.git("tag", "v1")
    expected_refs = repo.list_refs()
    for name, cause in [
        ("origin/feature", "differs from origin/feature"),
        ("origin/absent", "has no branch 'absent'"),
        ("refs/remotes/origin/feature", "is a ref path"),
        ("v1", "--base v1"),
        (repo.first[:10], "is a tag or a commit"),
    ]:
        assert cause in client.workspace_create(branch=name).error.message
    assert repo.list_refs() == expected_refs


def test_rollback_removes_upstream_configuration(origin, repo, client):
    repo.configure(setup="false")
    expected_config = (repo.path / ".git/config").read_text()
    assert client.workspace_create(branch="origin/feature").result == "failed"
    assert (repo.path / ".git/config").read_text() == expected_config
    assert "feature" not in repo.list_refs()


def test_workspace_is_found_by_renamed_branch(creation, client):
    run_git(creation.cwd, "branch", "-m", "renamed")
    assert [workspace.branch for workspace in client.workspace_ls()] == ["renamed"]
    for name in ("work", "renamed"):
        assert client.workspace_inspect(name).id == creation.workspace_id
    second = client.workspace_create(branch="work").check()
    assert client.workspace_inspect("work").id == second.workspace_id
    client.workspace_archive("renamed").check()
    assert client.workspace_restore("renamed").check().workspace_id == creation.workspace_id


@pytest.mark.parametrize("command", ["rebase main", "merge main", "pull --rebase . main"])
def test_diff_excludes_upstream_commits(creation, repo, client, command):
    commit_files(creation.cwd, {"own.txt": "own\n"})
    upstream_commit = commit_files(repo.path, {"upstream.txt": "upstream\n"})
    run_git(creation.cwd, *command.split())
    write_files(creation.cwd, {"untracked.txt": "own\n"})
    assert client.workspace_diff("work").base == upstream_commit
    assert list_diff(client) == ["own.txt", "untracked.txt"]
    repo.git("merge", "work")
    client.workspace_archive("work").check()
    assert list_diff(client) == ["own.txt", "untracked.txt"]


def test_diff_excludes_upstream_that_has_diverged_from_base(origin, repo, client):
    commit_files(repo.path, {"unpushed.txt": "the user's\n"})
    cwd = client.workspace_create(branch="work").check().cwd
    run_git(cwd, "merge", "origin/feature")
    write_files(cwd, {"own.txt": "own\n"})
    expected_contents = read_tree(repo.path / ".git")
    assert list_diff(client) == ["own.txt"]
    assert read_tree(repo.path / ".git") == expected_contents


def test_diff_includes_pushed_work_and_merged_workspaces(origin, creation, client):
    commit_files(creation.cwd, {"own.txt": "own\n"})
    run_git(creation.cwd, "push", "-q", "origin", "work")
    run_git(origin, "switch", "-q", "work")
    commit_files(origin, {"review.txt": "on top\n"})
    run_git(creation.cwd, "pull", "-q", "--rebase", "origin", "work")
    commit_files(client.workspace_create(branch="child").check().cwd, {"child.txt": "delegated\n"})
    run_git(creation.cwd, "merge", "child")
    assert list_diff(client) == ["child.txt", "own.txt", "review.txt"]


def test_create_waits_for_unfinished_changes_of_another_git(origin, repo, client, tmp_path):
    """Each obstacle is removed once the git command that it blocks has failed."""
    run_git(origin, "update-ref", "refs/pull/7/head", "feature")
    admin, lock = repo.path / ".git/worktrees/other", repo.path / ".git/config.lock"
    write_files(admin, {"HEAD": "0" * 40, "commondir": "../..", "gitdir": f"{tmp_path}/other/.git"})
    lock.touch()
    cases = f'*" fetch "*) rm -r {admin};; *set-upstream*) rm {lock};;'
    env = wrap_git(tmp_path / "bin", f'real "$@" || {{ case "$*" in {cases} esac; exit 1; }}')
    client.workspace_create(pr=7, env=env).check()
    created = client.workspace_create(branch="feature", env=env).check()
    assert (get_upstream(created.cwd), admin.exists()) == ("origin/feature", False)


def test_concurrent_fetches_and_upstreams_all_succeed(origin, client):
    run_git(origin, "update-ref", "refs/pull/7/head", "feature")
    requests = [{"pr": 7}, {"base": "origin/feature"}] * 6
    with ThreadPoolExecutor(len(requests)) as pool:
        created = pool.map(lambda options: client.workspace_create(**options).check(), requests)
    assert [get_upstream(operation.cwd) for operation in created] == ["", "origin/feature"] * 6
