"""`--fork` copies a conversation and, into a new worktree, the files as they stand."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest

from tests.integration.workspaces.repository import (
    Repository,
    commit_files,
    get_checkout_state,
    read_tree,
    run_git,
    write_files,
)
from tests.support.driver import Driver, expect_error


@pytest.fixture(autouse=True)
def _offer_fork(scripted):
    scripted.set_hook("start", "advertise fork")


@pytest.fixture
def repo(home):
    return Repository(home.work)


def test_fork_has_the_conversation_provider_and_directory_of_its_source(home, client):
    (directory := home.work / "sub").mkdir()
    source = client.run("say one", "scripted", cwd=directory, title="source", keep=True).check()
    fork = home.json("run", "--fork", "source", "--key", "k", "history")
    assert (json.loads(fork["text"]), fork["cwd"]) == (["say one"], str(directory))
    assert client.run("history", fork=source.agent_id, key="k").repeated
    assert json.loads(client.send("source", "history").text) == ["say one"]
    assert json.loads(client.send(fork["agent_id"], "history").text) == ["say one", "history"]
    assert client.run("say hi", fork="source", cwd=".").check().cwd == str(home.work)


def test_source_that_cannot_be_forked_is_refused(client, scripted):
    assert expect_error(client.run, "hi", fork="nobody").code == "agent_not_found"
    unprompted = client.create("scripted").agent_id
    assert "conversation" in expect_error(client.run, "hi", fork=unprompted).message
    driver = Driver(client, scripted)
    source = driver.run("k")
    assert expect_error(client.run, "hi", fork=source).code == "agent_busy"
    driver.finish("k")
    assert expect_error(client.run, "hi", "demo", fork=source).code == "invalid_request"


def test_worktree_gets_the_commits_index_and_files_of_the_source(client, repo):
    repo.configure(copy=[".env"])
    source = client.run("say one", "scripted", worktree=True).check()
    root = Path(source.cwd)
    head = commit_files(root, {"committed.txt": "c", "linked/file": "f", "replaced": "r"})
    write_files(root, {"a.txt": "staged", "intended.txt": "i"})
    run_git(root, "add", "a.txt")
    run_git(root, "add", "-N", "intended.txt")
    run_git(root, "update-index", "--split-index")
    for name in ("b.txt", "replaced"):
        (root / name).unlink()
    shutil.rmtree(root / "linked")
    (root / "linked").symlink_to("src")
    files = {"a.txt": "unstaged", ".env": "own", "replaced/x": "x", "src/file": "s"}
    write_files(root, files | {os.fsdecode(b"new/\xff\n"): b"\0"})
    (root / "src/c.txt").chmod(0o755)
    expected_files = read_tree(root) | {".git": ANY}
    write_files(root, {"build/ignored": "i"})
    state = get_checkout_state(root)

    fork = client.run("say two", fork=source.agent_id, worktree=True).check()
    assert (fork.start_commit, read_tree(fork.cwd)) == (head, expected_files)
    assert fork.branch != source.branch
    for command in (("status", "--porcelain"), ("diff", "--cached"), ("diff",)):
        assert run_git(fork.cwd, *command) == run_git(root, *command)
    assert get_checkout_state(root) == state

    from_base = client.run("say three", fork=source.agent_id, base="main").check()
    assert Path(from_base.cwd, "a.txt").read_text() == "a\n"


def test_failed_fork_is_rolled_back_and_keeps_the_source(home, client, repo, scripted):
    source = client.run("sh echo new >new.txt", "scripted").check()
    state = get_checkout_state(repo.path)
    scripted.set_hook("start", "exit 1")
    assert client.run("hi", fork=source.agent_id, worktree=True).result == "failed"
    assert (os.listdir(home.path / "worktrees"), repo.git("branch")) == ([], "* main")
    assert get_checkout_state(repo.path) == state


def test_archived_source_is_restored_only_to_work_in_it(client, repo):
    source = client.run("sh echo new >new.txt", "scripted", worktree=True, archive=True).check()
    failure = client.run("hi", fork=source.agent_id, worktree=True).error
    assert "corral workspace restore" in failure.message
    assert client.run("sh cat new.txt", fork=source.agent_id).check().text.strip() == "new"


def test_distrust_follows_the_copy(home, client, repo):
    run_git(home.root, "clone", "-q", repo.path, origin := home.root / "origin")
    run_git(origin, "update-ref", "refs/pull/7/head", commit_files(origin, {"new.txt": "new"}))
    repo.git("remote", "add", "origin", origin)
    repo.configure(setup="touch setup-ran")
    source = client.run("say one", "scripted", pr=7).check()
    run_git(source.cwd, "reset", "--soft", "main")  # only uncommitted files are the pull request's
    fork = client.run("say two", fork=source.agent_id, worktree=True).check()
    assert Path(fork.cwd, "new.txt").exists()
    assert not Path(fork.cwd, "setup-ran").exists()


def test_task_of_a_batch_forks_an_earlier_task(home, client, repo):
    (path := home.root / "b.toml").write_text(
        '[defaults]\nworktree = true\n[[task]]\nid = "b"\nfork = "a"\nprompt = "sh cat plan"\n'
        '[[task]]\nid = "a"\nprovider = "scripted"\nprompt = "sh echo planned >plan"'
    )
    fork, source = client.batch(path)
    assert (fork.check().text.strip(), fork.cwd != source.cwd) == ("planned", True)
    assert [operation.repeated for operation in client.batch(path)] == [True, True]
