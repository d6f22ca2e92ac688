"""`workspace rm`, `workspace prune`, and `workspace archive` of several."""

import itertools
import json
import os
import shutil
import signal

import pytest

from corral import CorralError
from corral.actors.workspace.jobs import interface
from tests.integration.workspaces.repository import (
    Repository,
    commit_files,
    get_checkout_state,
    run_git,
    wrap_git,
    write_files,
)
from tests.integration.workspaces.test_crashes import run_job
from tests.support.processes import wait_until


def list_statuses(client):
    return {item.branch: item.status for item in client.workspace_ls(all=True)}


@pytest.mark.parametrize("is_archived", [False, True])
def test_rm_leaves_nothing_of_a_merged_workspace(repo, home, client, cli, is_archived):
    repo.configure(setup="mkdir build; touch build/out", teardown="echo torn down")
    operation = client.run("sh echo one >a.txt", "scripted", worktree=True, keep=True).check()
    commit_files(repo.path, {"a.txt": "one\n"})
    if is_archived:
        client.workspace_archive(operation.branch).check()

    result = cli("workspace", "rm", operation.branch)

    assert (result.code, result.stdout) == (0, "torn down\n" * (not is_archived) + "Removed.\n")
    repo.assert_pristine(home)
    assert (list_statuses(client), client.ls()) == ({}, [])
    assert client.send(operation.agent_id, "say hi").error.code == "workspace_not_found"
    assert cli("workspace", "rm", operation.branch).code == 2


def test_refusal_lists_the_work_and_changes_nothing_until_forced(repo, home, client, cli):
    operation = client.run("say hi", "scripted", branch="work", keep=True).check()
    commit = commit_files(operation.cwd, {"a.txt": "one\n"})
    write_files(operation.cwd, {"notes.txt": "only copy"})
    before = get_checkout_state(operation.cwd)

    result = cli("workspace", "rm", "work", "--json")

    assert (result.code, result.json["error"]["code"]) == (1, "workspace_not_merged")
    expected_texts = ("notes.txt", f"{commit[:7]} Change a.txt")
    assert all(text in result.json["error"]["message"] for text in (*expected_texts, "--force"))
    assert get_checkout_state(operation.cwd) == before
    assert client.show(operation.agent_id).status == "idle"

    (note,) = client.workspace_rm("work", force=True).check().notes
    assert all(text in note for text in expected_texts)
    repo.assert_pristine(home)


def test_pushed_work_is_removed_but_not_pruned(repo, client, tmp_path):
    run_git(tmp_path, "init", "-q", "--bare", "remote")
    repo.git("remote", "add", "origin", tmp_path / "remote")
    cwd = client.workspace_create(branch="work").check().cwd
    commit_files(cwd, {"a.txt": "one\n"})
    run_git(cwd, "push", "-qu", "origin", "work")

    assert client.workspace_prune() == []
    client.workspace_rm("work").check()

    assert repo.list_refs() == ["main", "origin/work"]
    assert "branch.work" not in repo.git("config", "--local", "--list")


def test_only_an_unused_branch_that_corral_made_is_deleted(repo, client):
    repo.git("branch", "mine")
    client.workspace_create(branch="mine").check()
    run_git(client.workspace_create(branch="old").check().cwd, "branch", "-m", "renamed")
    shared_id = client.workspace_create(branch="shared").check().workspace_id
    client.workspace_create(branch="adopted").check()
    client.workspace_archive("shared").check()
    client.workspace_archive("adopted").check()
    client.workspace_archive(client.workspace_create(branch="shared").workspace_id).check()
    repo.git("switch", "-q", "adopted")

    names = ("mine", "renamed", shared_id, "adopted")
    notes = [note for name in names for note in client.workspace_rm(name, force=True).check().notes]

    branches = repo.git("branch", "--format=%(refname:short)").split()
    assert branches == ["adopted", "main", "mine", "shared"]
    assert ["was kept" in note for note in notes] == [True, True]
    client.workspace_restore("shared").check()


def test_commit_added_to_the_branch_of_an_archive_is_refused(repo, client):
    client.workspace_create(branch="work").check()
    client.workspace_archive("work").check()
    commit = repo.git("commit-tree", "-p", "work", "-m", "Added later", "work^{tree}")
    repo.git("branch", "-f", "work", commit)

    with pytest.raises(CorralError, match="Added later"):
        client.workspace_rm("work")


def test_running_turn_is_stopped_only_with_force(repo, home, client, scripted):
    client.run("gate g", "scripted", branch="work", key="turn", wait=False)
    scripted.wait_for_gate("g")

    assert client.workspace_prune() == []
    assert client.workspace_rm("work").error.code == "agent_busy"
    assert (client.inspect("turn").outcome, list_statuses(client)) == (
        "pending",
        {"work": "active"},
    )
    client.workspace_rm("work", force=True).check()

    assert client.wait("turn").result == "canceled"
    repo.assert_pristine(home)


def test_force_ends_a_setup_that_hangs(repo, home, client, gate):
    repo.configure(setup=str(gate))
    client.workspace_create(branch="work", wait=False)
    gate.wait_until_reached()

    client.workspace_rm("work", force=True).check()

    repo.assert_pristine(home)


def test_work_that_arrives_during_removal_is_archived(repo, client, gate):
    repo.configure(teardown=str(gate))
    cwd = client.workspace_create(branch="work").check().cwd
    client.workspace_rm("work", key="rm", wait=False)
    gate.wait_until_reached()
    write_files(cwd, {"late.txt": "only copy"})
    gate.open()

    assert client.wait("rm").error.code == "workspace_not_merged"
    client.workspace_restore("work").check()
    assert "late.txt" in os.listdir(cwd)


@pytest.mark.parametrize(
    ("job", "expected_status"), [("deletion.audit", "active"), ("archive.pack", "archived")]
)
def test_cancel_before_the_deletion_keeps_the_workspace(
    repo, client, gate, tmp_path, job, expected_status
):
    client.workspace_create(branch="work").check()
    script = f'case $(tr "\\0" " " </proc/$PPID/cmdline) in *{job}*) {gate};; esac; real "$@"'
    client.workspace_rm("work", key="rm", env=wrap_git(tmp_path / "bin", script), wait=False)
    gate.wait_until_reached()
    client.cancel("rm", wait=False)
    gate.open()

    assert client.wait("rm").result == "canceled"
    assert list_statuses(client) == {"work": expected_status}


def test_removal_continues_after_daemon_crash_and_repeat_gets_its_result(
    repo, home, client, gate, tmp_path
):
    client.workspace_create(branch="work").check()
    script = f'case "$*" in *"update-ref -d"*) {gate};; esac; real "$@"'
    options = {"key": "rm", "env": wrap_git(tmp_path / "bin", script)}
    client.workspace_rm("work", wait=False, **options)
    gate.wait_until_reached()
    home.kill_daemon()
    gate.open()

    client.wait("rm").check()

    assert client.workspace_rm("work", **options).check().repeated
    repo.assert_pristine(home)


def test_delete_job_completes_after_a_kill_at_any_step(repo, home):
    (home.path / "worktrees").mkdir()
    (home.path / "archives").mkdir()
    root, git_dir = str(home.path / "worktrees/w"), str(repo.path / ".git")
    fields = {"root": root, "git_dir": git_dir, "branch": "work", "base": repo.first}
    info = json.dumps(fields | {"project": str(repo.path)})
    delete = interface.DeleteWorktree(worktree_info=info)
    for kill_index in itertools.count(step=5):
        run_job(home, interface.CreateWorktree(source=repo.path, root=root, branch="work"))
        run_job(home, interface.PackArchive(**fields))
        is_complete = run_job(home, delete, kill_index)
        run_job(home, delete)
        repo.assert_pristine(home)
        if is_complete:
            break
    assert kill_index > 20


def test_worktree_deleted_by_hand_is_judged_by_its_commits(repo, home, client):
    for branch in ("empty", "work"):
        cwd = client.workspace_create(branch=branch).check().cwd
        if branch == "work":
            commit_files(cwd, {"a.txt": "one\n"})
        shutil.rmtree(cwd)
    assert [item.branch for item in client.workspace_prune(dry_run=True)] == ["empty"]
    repo.git("worktree", "prune")

    assert [item.branch for item in client.workspace_prune()] == ["empty"]
    repo.git("merge", "-q", "work")
    assert [item.branch for item in client.workspace_prune()] == ["work"]
    repo.assert_pristine(home)


def test_worktree_without_its_repository_needs_force(repo, home, client):
    client.workspace_create(branch="work").check()
    shutil.rmtree(repo.path / ".git")

    with pytest.raises(CorralError, match="Cannot tell") as caught:
        client.workspace_rm("work")
    assert caught.value.code == "workspace_not_merged"
    client.workspace_rm("work", force=True).check()
    assert [*home.path.glob("worktrees/*"), *home.path.glob("archives/*")] == []


def test_directory_of_the_user_is_never_deleted(repo, client, cli):
    workspace_id = client.workspace_create().check().workspace_id

    assert cli("workspace", "rm", "--force", workspace_id).code == 2
    assert (client.workspace_prune(), list_statuses(client)) == ([], {None: "active"})


def test_prune_removes_merged_and_unchanged_worktrees_only(repo, home, client, cli):
    for name in ("queued", "unmerged"):
        client.run(f"sh echo {name} >{name}.txt", "scripted", branch=name).check()
    client.workspace_create(branch="unchanged").check()
    client.create("scripted", branch="idle").check()
    repo.git("branch", "release")
    client.merge("queued", into="release", verify="true")[0].check()
    statuses = list_statuses(client)

    result = cli("workspace", "prune", "--dry-run")
    assert [line.split()[1:] for line in result.stdout.splitlines()] == [
        ["unchanged", "unchanged"],
        ["merged", "queued"],
        ["remove", "2", "workspaces."],
    ]
    assert list_statuses(client) == statuses

    assert [item["status"] for item in cli("workspace", "prune", "--json").json] == ["removed"] * 2
    assert repo.list_refs() == ["idle", "main", "release", "unmerged"]


@pytest.mark.parametrize("is_archived", [False, True])
def test_prune_keeps_ignored_files_that_exist_nowhere_else(repo, client, cli, is_archived):
    write_files(repo.path, {".env": "old"})
    repo.configure(copy=[".env"], setup="mkdir build; echo 1 >build/dependency")
    scripts = {
        "untouched": "true",
        "caches": "cd build; mkdir __pycache__ c; touch __pycache__/m.pyc c/CACHEDIR.TAG c/data",
        "added": "echo 1 >build/results; touch -d 2001-01-01 build/results",
        "edited-setup": "echo 2 >build/dependency",
        "edited-copy": "echo new >.env",
    }
    for branch, script in scripts.items():
        client.exec(["sh", "-c", script], branch=branch, archive=is_archived).check()
    write_files(repo.path, {".env": "rotated"})

    assert [item.branch for item in client.workspace_prune(dry_run=True)] == ["caches", "untouched"]
    assert "added: kept for its ignored" in cli("workspace", "prune").stderr
    assert set(list_statuses(client)) == {"added", "edited-setup", "edited-copy"}
    client.workspace_restore("added").check()
    assert "build/results" in cli("workspace", "rm", "added").stderr
    assert "build/results" in client.workspace_rm("added", force=True).check().notes[0]


def test_prune_keeps_an_ignored_file_in_a_submodule(repo, client, cli, tmp_path):
    repo.git("submodule", "add", "-q", Repository(tmp_path / "library").path, "library")
    repo.git("commit", "-qm", "Add a submodule")
    repo.configure(setup="git -c protocol.file.allow=always submodule update --init")
    client.exec(["true"], branch="untouched").check()
    client.exec(["touch", "library/.env"], branch="work", archive=True).check()
    assert [item.branch for item in client.workspace_prune()] == ["untouched"]
    assert "library/.env" in cli("workspace", "rm", "work").stderr


def test_merge_that_was_undone_is_not_pruned(repo, client):
    client.run("sh echo one >a.txt", "scripted", branch="work").check()
    client.merge("work", verify="true")[0].check()
    repo.git("reset", "-q", "--hard", repo.first)

    assert client.workspace_prune() == []


def test_further_work_after_a_merge_does_not_conflict_with_that_merge(repo, client):
    agent_id = client.run("sh echo one >a.txt", "scripted", branch="work").check().agent_id
    commit_files(repo.path, {"b.txt": "other\n"})
    client.merge("work", verify="true")[0].check()
    client.send(agent_id, "sh echo two >a.txt").check()

    assert client.workspace_ls(changes=True)[0].changes.state == "unmerged"


def test_several_workspaces_continue_past_a_failure(repo, client, cli):
    for branch in "ab":
        cwd = client.workspace_create(branch=branch).check().cwd
    write_files(cwd, {"new.txt": "only copy"})

    archived = cli("workspace", "archive", "a", "typo", "b", "--key", "k", "--json")
    assert [item.get("key") or item["error"]["code"] for item in archived.json] == [
        "k/a",
        "workspace_not_found",
        "k/b",
    ]
    assert (archived.code, list_statuses(client)) == (2, {"a": "archived", "b": "archived"})

    removed = cli("workspace", "rm", "b", "a")
    assert (removed.code, removed.stdout) == (1, "Removed.\n")
    assert list_statuses(client) == {"b": "archived"}


def test_signal_keeps_the_later_workspaces(repo, home, client, gate):
    repo.configure(teardown=str(gate))
    for branch in "ab":
        client.workspace_create(branch=branch).check()
    process = home.spawn("workspace", "rm", "a", "b")
    gate.wait_until_reached()

    process.send_signal(signal.SIGINT)

    wait_until(lambda: process.poll() is not None, "the command to exit")
    process.communicate()
    assert (process.returncode, list_statuses(client)) == (130, {"a": "active", "b": "active"})
