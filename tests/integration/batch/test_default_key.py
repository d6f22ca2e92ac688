"""Under its default key, a batch gives stored results only for the code that produced them."""

import time

import pytest

from tests.integration.workspaces.repository import IDENTITY, commit_files, run_git
from tests.support.processes import wait_until


@pytest.fixture
def repository(home, monkeypatch):
    for name, value in IDENTITY.items():
        monkeypatch.setenv(name, value)
    return create_repository(home.work)


def create_repository(path):
    path.mkdir(exist_ok=True)
    run_git(path, "init", "-q")
    commit_files(path, {"a.txt": path.name})
    return path


def write_without_key(batch, **tasks):
    batch.write(**tasks)
    batch.path.write_text(batch.path.read_text().removeprefix('key = "b"'))


def assert_conflict(finished):
    assert finished.code == 4 and "--key" in finished.stderr, finished


def test_rerun_from_another_repository_is_conflict(home, batch, repository):
    write_without_key(batch, task="sh pwd")
    batch.json()
    other = create_repository(home.root / "other")
    assert_conflict(batch.cli(cwd=other))
    assert_conflict(batch.cli("--retry", cwd=other))
    assert batch.json("--key", "new", cwd=other)[0]["text"] == f"{other}\n"
    (repository / "subdirectory").mkdir()
    for directory in (repository / "subdirectory", home.root):
        assert batch.json(cwd=directory)[0]["repeated"]


@pytest.mark.parametrize("options", [{}, {"worktree": True}, {"branch": "b", "base": "HEAD"}])
def test_finished_batch_at_another_head_is_conflict(batch, repository, options):
    write_without_key(batch, task={"prompt": "say done", **options})
    batch.json()
    assert batch.json()[0]["repeated"]
    commit_files(repository, {"a.txt": "two"})
    assert_conflict(batch.cli())


def test_moved_head_of_task_directory_is_conflict(home, batch):
    other = create_repository(home.root / "other")
    write_without_key(batch, task={"prompt": "say done", "worktree": True, "cwd": str(other)})
    batch.json()
    commit_files(other, {"a.txt": "two"})
    assert_conflict(batch.cli())


@pytest.mark.parametrize("options", [{"branch": "old"}, {"branch": "new"}, {"base": "old"}])
def test_task_on_a_branch_conflicts_only_once_head_has_moved(home, batch, options):
    other = create_repository(home.root / "other")
    run_git(other, "branch", "old")
    commit_files(other, {"a.txt": "two"})
    write_without_key(batch, task={"prompt": "say done", "cwd": str(other), **options})
    started_at = batch.json()[0]["started_at"]
    assert batch.json()[0]["repeated"]
    wait_until(lambda: int(time.time()) > started_at, "the reflog's next second")
    commit_files(other, {"a.txt": "three"})
    assert_conflict(batch.cli())


def test_commit_by_task_in_the_callers_worktree_is_no_conflict(home, batch, repository):
    worktree = home.json("workspace", "create", "--branch", "work")["cwd"]
    write_without_key(batch, task="sh git commit --allow-empty -m by-task")
    batch.json(cwd=worktree)
    assert batch.json(cwd=worktree)[0]["repeated"]


def test_retry_runs_failed_tasks_at_new_head(batch, repository):
    check = {"prompt": "say done", "worktree": True, "verify": "grep -q two a.txt"}
    write_without_key(batch, check=check, then={"prompt": "say then", "after": ["check"]})
    batch.json(code=1)
    commit_files(repository, {"a.txt": "two"})
    assert_conflict(batch.cli())
    assert {*batch.get_results("--retry").values()} == {"succeeded"}


def test_commit_by_task_itself_is_no_conflict(batch, repository):
    write_without_key(batch, task="sh git commit --allow-empty -m by-task")
    batch.json()
    assert batch.json()[0]["repeated"]


def test_running_batch_is_rejoined_at_another_head(batch, repository, scripted):
    write_without_key(batch, task={"prompt": "gate g\nsay done", "worktree": True})
    first = batch.spawn()
    scripted.wait_for_gate("g")
    commit_files(repository, {"a.txt": "two"})
    assert batch.json("--detach")[0]["outcome"] == "pending"
    scripted.open_gate("g")
    assert first.wait() == 0


def test_explicit_key_keeps_results_at_another_head(batch, repository):
    batch.write(task="say done")
    batch.json()
    commit_files(repository, {"a.txt": "two"})
    assert batch.json()[0]["repeated"]


def test_batch_without_stored_plan_is_checked_and_rejoined(batch, client, repository, scripted):
    """Before journal version 4, a client ran each task as a child of a group."""
    write_without_key(batch, task="say done")
    key = str(batch.path)
    client.group(key, cwd=str(repository))
    client.run("error -32603 broken", "scripted", key=f"{key}/task", parent=key)
    client.run("say done", "scripted", key=f"{key}/task#2", parent=key).check()
    commit_files(repository, {"a.txt": "two"})
    assert_conflict(batch.cli())
    (operation,) = batch.json("--retry")
    assert (operation["key"], operation["repeated"]) == (f"{key}/task#2", True)
    assert len(scripted.read_prompts()) == 2
