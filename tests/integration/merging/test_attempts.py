"""What a merge does to a worktree afterwards: it hands the work back, or archives it."""

import os
from pathlib import Path

import pytest

from tests.integration.merging.test_committing import create_worktree, list_changes, merge_worktree
from tests.integration.workspaces.repository import (
    commit_files,
    get_checkout_state,
    run_git,
    wrap_git,
    write_files,
)


@pytest.fixture
def conflicting_root(repo, client):
    """A worktree with a commit and an untracked file, whose a.txt conflicts with main's."""
    script = "echo work >a.txt; git commit -qam Own; touch new"
    root = client.run(f"sh {script}", "scripted", branch="work").check().cwd
    commit_files(repo.path, {"a.txt": "main\n", "added": ""})
    return root


def test_agent_resolves_a_conflict_by_editing_files(repo, client, scripted, conflicting_root):
    scripted.queue_turn("sh grep -c '^[<=>]' a.txt >markers; sed -i '/^[<=>]/d' a.txt")
    operation = merge_worktree(client, attempts=2).check()
    assert "a.txt" in scripted.read_prompts()[-1]
    contents = [repo.git("show", f"main:{name}") for name in ("a.txt", "markers", "new", "added")]
    assert contents == ["main\nwork", "3", "", ""]
    assert operation.merged_commit == repo.git("rev-parse", "main")


def test_unresolved_markers_never_land(repo, client, scripted, conflicting_root):
    scripted.queue_turn("say Resolved")
    scripted.queue_turn("say Resolved")
    assert merge_worktree(client, attempts=3).error.code == "merge_conflict"
    assert "markers remain in a.txt" in scripted.read_prompts()[-1]
    assert repo.git("show", "main:a.txt") == "main"
    repo.prune_everything()
    assert "Own" in repo.git("log", "--format=%s", "--glob=refs/corral").split()


def test_agent_can_reproduce_a_failed_check(repo, client, scripted):
    client.run("sh touch left", "scripted", branch="work").check()
    commit_files(repo.path, {"right": ""})
    scripted.queue_turn("sh test -e right && mv left fixed")
    merge_worktree(client, verify="! ls left right", attempts=2).check()
    assert list_changes(repo) == ["A", "fixed", "A", "right"]


@pytest.mark.parametrize("name", ["binary", ".env", "build"])
def test_hand_back_that_would_lose_data_is_refused(repo, client, conflicting_root, name):
    write_files(conflicting_root, {"build/file" if name == "build" else name: b"\0work"})
    write_files(repo.path, {name: b"\0main"})
    repo.git("add", "--force", name)
    repo.git("commit", "-qm", "Add")
    state = get_checkout_state(conflicting_root)
    assert name in merge_worktree(client, attempts=2).error.message
    assert get_checkout_state(conflicting_root) == state


def test_killed_hand_back_is_completed(repo, client, home, scripted, conflicting_root):
    marker = home.root / "killed"
    script = f"""real "$@"; status=$?
        case "$*" in *"read-tree --reset -u"*corral/attempts*) mkdir {marker} && kill -9 $PPID; esac
        exit $status"""
    scripted.queue_turn("sh sed -i '/^[<=>]/d' a.txt")
    merge_worktree(client, attempts=2, env=wrap_git(home.root / "bin", script)).check()
    assert (marker.exists(), repo.git("show", "main:a.txt")) == (True, "main\nwork")


def test_work_that_arrives_during_the_check_keeps_the_worktree(repo, client):
    root = create_worktree(client, {"first": ""})
    operation = merge_worktree(client, verify=f"touch {root}/late").check()
    assert any("late" in note for note in operation.notes)
    assert list_changes(repo) == ["A", "first"]
    merge_worktree(client).check()
    assert (list_changes(repo), os.path.exists(root)) == (["A", "first", "A", "late"], False)


def test_second_merge_takes_only_the_newer_changes(repo, client):
    first = client.run("sh echo 1 >a.txt; touch draft", "scripted", branch="work").check()
    commit_files(repo.path, {"b.txt": "main"})
    merge_worktree(client).check()
    client.send(first.agent_id, "sh echo 2 >a.txt; rm draft", merge_into="main").check()
    assert list_changes(repo) == ["M", "a.txt", "M", "b.txt"]
    assert Path(repo.path, "a.txt").read_text() == "2\n"


def test_discarding_changes_after_a_merge_does_not_revert_it(repo, client):
    first = client.run("sh echo 1 >a.txt; touch first", "scripted", branch="work").check()
    commit_files(repo.path, {"b.txt": "main"})
    merge_worktree(client).check()
    prompt = "sh git restore .; git clean -fq; echo 2 >>a.txt"
    client.send(first.agent_id, prompt, merge_into="main").check()
    assert list_changes(repo) == ["M", "a.txt", "M", "b.txt", "A", "first"]
    assert Path(repo.path, "a.txt").read_text() == "1\n2\n"


def test_merge_after_a_reset_past_the_merged_work_is_refused(repo, client):
    first = client.run("sh touch first", "scripted", branch="work").check()
    merge_worktree(client).check()
    prompt = f"sh git reset -q --hard {repo.first}; git clean -fq; touch second"
    error = client.send(first.agent_id, prompt, merge_into="main").error
    assert "would revert them" in error.message and "first" in error.message
    assert list_changes(repo) == ["A", "first"]


def test_unknown_merge_target_is_refused_before_the_turn(repo, home, client, scripted):
    error = client.run("say one", "scripted", worktree=True, merge_into="mian").error
    assert "no local branch 'mian'" in error.message and "--merge-into" in error.message
    repo.assert_pristine(home)
    agent_id = client.run("say two", "scripted", branch="work").check().agent_id
    assert "'mian'" in client.send(agent_id, "say three", merge_into="mian").error.message
    assert "itself" in client.send(agent_id, "say four", merge_into="work").error.message
    assert scripted.read_prompts() == ["say two"]


def test_commit_that_was_dropped_from_the_target_does_not_return(repo, client):
    commit_files(repo.path, {"mistake": ""})
    create_worktree(client, {"new": ""})
    repo.git("reset", "--hard", repo.first)
    merge_worktree(client).check()
    assert list_changes(repo) == ["A", "new"]


def test_existing_branch_is_merged_with_its_earlier_commits(repo, client):
    commit_files(repo.path, {"earlier": ""})
    repo.git("branch", "work")
    repo.git("reset", "--hard", repo.first)
    create_worktree(client, {"new": ""})
    merge_worktree(client).check()
    assert list_changes(repo) == ["A", "earlier", "A", "new"]


@pytest.mark.parametrize(
    ("base", "target"),
    [
        (None, "main"),
        ("HEAD", "main"),
        ("other", "other"),
        ("origin/other", "other"),
        ("v1", "main"),
    ],
)
def test_default_target_is_the_branch_that_the_worktree_was_made_from(repo, client, base, target):
    for ref in ("heads/other", "remotes/origin/other", "tags/v1"):
        repo.git("update-ref", f"refs/{ref}", "HEAD")
    create_worktree(client, {"new": ""}, base=base)
    repo.git("switch", "-qc", "later")
    merge_worktree(client).check()
    moved_branches = repo.git("branch", "--format=%(refname:short)", "--no-merged", repo.first)
    assert moved_branches.split() == [target, "work"]


def test_fork_is_merged_into_the_checkout_with_the_work_of_its_source(repo, client, scripted):
    scripted.set_hook("start", "advertise fork")
    script = "sh touch own; git add own; git commit -qm Own"
    source = client.run(script, "scripted", branch="source").check()
    client.run("sh touch new", "scripted", fork=source.agent_id, branch="work").check()
    merge_worktree(client).check()
    assert list_changes(repo) == ["A", "new", "A", "own"]


def test_worktree_from_a_detached_head_needs_a_target(repo, client):
    repo.git("switch", "-qd")
    root = create_worktree(client, {"new": ""})
    assert "--into" in merge_worktree(client).error.message
    assert "'absent'" in merge_worktree(client, into="absent").error.message
    assert run_git(root, "status", "--porcelain") == "?? new"
    merge_worktree(client, into="main").check()
