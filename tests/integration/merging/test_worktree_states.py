"""Merging a worktree that is archived, has left its branch, or has submodules."""

import os
from pathlib import Path

import pytest

from tests.integration.merging.test_committing import (
    MARKERS,
    create_worktree,
    list_changes,
    merge_worktree,
)
from tests.integration.workspaces.repository import (
    Repository,
    commit_files,
    get_checkout_state,
    run_git,
    write_files,
)


@pytest.fixture
def library(repo, home):
    """The origin of the submodule `sub`."""
    library = Repository(home.root / "library")
    repo.git("submodule", "add", library.path, "sub")
    repo.git("commit", "-m", "Add a submodule")
    return library


@pytest.mark.parametrize("cause", ["conflict", "check", "target", "cancel"])
def test_archived_worktree_stays_archived_if_its_merge_fails(repo, client, home, gate, cause):
    repo.configure(teardown=f"echo ran >>{home.root}/teardown")
    task = client.run("sh echo work >a.txt", "scripted", branch="work").check()
    state = get_checkout_state(task.cwd)
    client.workspace_archive("work").check()
    if cause == "conflict":
        commit_files(repo.path, {"a.txt": "main\n"})
    into = "missing" if cause == "target" else "main"
    check = str(gate) if cause == "cancel" else "false"
    merge = merge_worktree(client, into=into, verify=check, attempts=1, wait=False)
    if cause == "cancel":
        gate.wait_until_reached()
        client.cancel(merge.key)
    merge = client.wait(merge.key)
    assert merge.result == ("canceled" if cause == "cancel" else "failed")
    assert (merge.worktree_archived, os.path.exists(task.cwd)) == (True, False)
    assert "corral workspace restore" in merge.notes[-1]
    if cause in ("conflict", "target"):  # the check's worktree has a teardown too
        assert (home.root / "teardown").read_text() == "ran\n"
    client.send(task.agent_id, "say resumed").check()
    assert get_checkout_state(task.cwd) == state


def test_worktree_that_a_user_restores_during_its_merge_stays_active(repo, client, gate):
    root = create_worktree(client, {"new": ""})
    client.workspace_archive("work").check()
    merge = merge_worktree(client, verify=f"{gate}; false", wait=False)
    gate.wait_until_reached()
    client.workspace_restore("work").check()
    gate.open()
    assert client.wait(merge.key).error.code == "verify_failed"
    assert Path(root, "new").exists()


def test_archived_worktree_gets_its_attempt(repo, client, scripted):
    client.run("sh touch new", "scripted", branch="work", archive=True).check()
    scripted.queue_turn("sh touch fixed")
    assert merge_worktree(client, verify="test -e fixed", attempts=2).check().worktree_archived


def test_detached_head_is_refused_unless_it_has_the_commits_of_its_branch(repo, client):
    root = create_worktree(client)
    commit_files(root, {"first": ""})
    run_git(root, "switch", "--detach", "main")
    assert "HEAD is detached" in merge_worktree(client).error.message
    run_git(root, "switch", "--detach", "work")
    commit_files(root, {"second": ""})
    merge_worktree(client).check()
    assert list_changes(repo) == ["A", "first", "A", "second"]


def test_merge_of_another_branch_notes_the_omitted_commits(repo, client):
    root = create_worktree(client)
    commit_files(root, {"first": ""})
    run_git(root, "switch", "-c", "other", "main")
    notes = merge_worktree(client, os.path.basename(root)).check().notes
    assert "The branch work has commits" in notes[0]


def test_commit_that_the_target_drops_after_a_hand_back_does_not_return(repo, client, scripted):
    client.run("sh touch new", "scripted", branch="work").check()
    commit_files(repo.path, {"dropped": ""})
    scripted.queue_turn("say unchanged")
    assert merge_worktree(client, verify="false", attempts=2).error.code == "verify_failed"
    repo.git("reset", "--hard", repo.first)
    merge_worktree(client).check()
    assert list_changes(repo) == ["A", "new"]


def test_conflict_markers_in_a_file_without_diffs_are_refused(repo, client):
    commit_files(repo.path, {".gitattributes": "*.lock -diff\n", "src/old.lock": MARKERS})
    create_worktree(client, {"src/new.lock": MARKERS, "src/old.lock": "resolved\n"})
    assert "remain in src/new.lock. " in merge_worktree(client).error.message


@pytest.mark.parametrize(("deleted_markers", "expected"), [("<>", "failed"), ("<=>", "succeeded")])
def test_separator_of_a_conflict_does_not_land(repo, client, scripted, deleted_markers, expected):
    client.run("sh echo work >a.txt", "scripted", branch="work").check()
    commit_files(repo.path, {"a.txt": "main\n"})
    heading = "(echo Heading; echo =======) >README.rst"
    scripted.queue_turn(f"sh sed -i '/^[{deleted_markers}]/d' a.txt; {heading}")
    assert merge_worktree(client, attempts=2).result == expected
    assert "=======" not in repo.git("show", "main:a.txt")


def test_nested_repository_that_an_agent_has_committed_is_refused(repo, client):
    root = create_worktree(client)
    Repository(Path(root, "app"))
    run_git(root, "add", "--all")
    run_git(root, "commit", "-m", "Add an application")
    assert "is a repository of its own" in merge_worktree(client).error.message


@pytest.mark.parametrize("destination", ["origin", "checkout"])
def test_submodule_commit_must_exist_outside_the_worktree(repo, client, library, destination):
    root = create_worktree(client)
    run_git(root, "submodule", "update", "--init")
    commit = commit_files(f"{root}/sub", {"new": ""})
    assert f"sub is at the commit {commit[:12]}" in merge_worktree(client).error.message
    if destination == "origin":
        run_git(f"{root}/sub", "push", "origin", "HEAD:refs/heads/new")
    else:
        run_git(repo.path / "sub", "fetch", f"{root}/sub")
    merge_worktree(client).check()
    repo.git("submodule", "update")
    assert (repo.path / "sub/new").exists()


def test_sandboxed_changes_in_a_submodule_are_not_omitted(repo, client, library):
    repo.configure(setup="git -c protocol.file.allow=always submodule update --init")
    script = "touch new; echo work >sub/a.txt"
    root = client.exec(["sh", "-c", script], branch="work", sandbox=True).check().cwd
    assert "has uncommitted changes" in merge_worktree(client).error.message
    write_files(root, {"sub/a.txt": "a\n"})
    merge_worktree(client).check()


def test_attempt_never_reverts_the_targets_submodule_update(repo, client, scripted, library):
    root = client.run("sh touch new", "scripted", branch="work").check().cwd
    run_git(root, "submodule", "update", "--init")
    run_git(
        repo.path / "sub", "fetch", library.path, commit := commit_files(library.path, {"2": ""})
    )
    run_git(repo.path / "sub", "switch", "--detach", commit)
    repo.git("commit", "-am", "Update the submodule")
    scripted.queue_turn("sh touch fixed")
    merge = merge_worktree(client, verify="test -e fixed", attempts=2)
    assert repo.git("rev-parse", "main:sub") == commit
    assert "git submodule update" in merge.error.message


@pytest.mark.parametrize("path", ["sub", "sub/a.txt"])
def test_files_in_the_users_submodule_are_not_replaced(repo, client, library, path):
    write_files(repo.path, {"sub/a.txt": "uncommitted"})
    root = create_worktree(client)
    run_git(root, "rm", "sub")
    write_files(root, {path: "replacement"})
    state = get_checkout_state(repo.path)
    assert "uncommitted changes to sub/" in merge_worktree(client).error.message
    assert get_checkout_state(repo.path) == state
