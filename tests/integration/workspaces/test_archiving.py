"""Archive and restore: every byte is restored, even after git has pruned all that it can."""

import os
import random
import shutil
from pathlib import Path

import pytest

from corral import CorralError
from tests.integration.workspaces.repository import (
    Repository,
    commit_files,
    get_checkout_state,
    run_git,
    wrap_git,
    write_files,
)
from tests.support.processes import is_alive


def create_mixed_changes(cwd, tmp_path):
    commit_files(cwd, {"b.txt": "committed\n", "unchanged": "committed too\n"})
    write_files(cwd, {"a.txt": "staged\n", "added": "only in the index"})
    run_git(cwd, "add", "a.txt", "added")
    os.unlink(f"{cwd}/added")
    os.unlink(f"{cwd}/src/c.txt")
    write_files(cwd, {"a.txt": "unstaged\r\n", "new/\udcff\n.bin": bytes(range(256)), "later": "x"})
    run_git(cwd, "add", "--intent-to-add", "later")
    os.chmod(f"{cwd}/b.txt", 0o700)
    os.symlink("nowhere", f"{cwd}/link")
    os.mkdir(f"{cwd}/empty")
    os.mkfifo(f"{cwd}/fifo")
    return lambda: run_git(cwd, "show", ":added") == "only in the index"


def create_detached_commits(cwd, tmp_path):
    run_git(cwd, "switch", "-qd")
    abandoned = commit_files(cwd, {"a.txt": "only in the reflog\n"})
    run_git(cwd, "switch", "-qd", "HEAD~")
    commit_files(cwd, {"a.txt": "detached\n"})
    return lambda: run_git(cwd, "show", f"{abandoned}:a.txt") == "only in the reflog"


def start_rebase(cwd, tmp_path):
    run_git(cwd, "switch", "-qd")
    onto = commit_files(cwd, {"a.txt": "theirs\n"})
    run_git(cwd, "switch", "-qd", "HEAD~")
    commit_files(cwd, {"a.txt": "ours\n"})
    commit_files(cwd, {"still-to-pick": "yes"})
    write_files(cwd, {"b.txt": "autostashed\n"})
    run_git(cwd, "rebase", "--autostash", onto, check=False)
    assert "UU a.txt" in run_git(cwd, "status", "--short")

    def can_finish_rebase():
        run_git(cwd, "add", "a.txt")
        run_git(cwd, "rebase", "--continue")
        texts = [Path(cwd, name).read_text() for name in ("still-to-pick", "b.txt")]
        return texts == ["yes", "autostashed\n"]

    return can_finish_rebase


def create_nested_repositories(cwd, tmp_path):
    run_git(cwd, "submodule", "add", "-q", Repository(tmp_path / "library").path, "lib")
    run_git(cwd, "worktree", "add", "-qd", "inner")
    directories = [f"{cwd}/lib", f"{cwd}/inner"]
    directories += [Repository(Path(cwd, name)).path for name in ("nested", "build/ignored")]
    for directory in directories:
        commit_files(directory, {"a.txt": f"a commit in {directory}\n"})
        write_files(directory, {"b.txt": f"staged in {directory}\n", "untracked": "u"})
        run_git(directory, "add", "b.txt")
    before = list(map(get_checkout_state, directories))
    return lambda: list(map(get_checkout_state, directories)) == before


@pytest.mark.parametrize("is_compacted", [False, True], ids=["whole", "after gc"])
@pytest.mark.parametrize(
    "create_state",
    [create_mixed_changes, create_detached_commits, start_rebase, create_nested_repositories],
)
def test_restore_after_archive_reproduces_checkout_state(
    creation, repo, client, tmp_path, create_state, is_compacted
):
    is_intact = create_state(creation.cwd, tmp_path)
    before = get_checkout_state(creation.cwd)
    client.workspace_archive("work").check()
    assert (os.path.exists(creation.cwd), repo.list_worktrees()) == (False, [])
    repo.prune_everything()
    if is_compacted:
        collected = client.gc(older_than=0, force=True)
        assert ([item.kind for item in collected.freed], collected.notes) == (["archive"], ())
    client.workspace_diff("work")

    client.workspace_restore("work").check()
    assert get_checkout_state(creation.cwd) == before
    assert is_intact()
    assert (repo.list_refs(), repo.list_leftover_files()) == (["main", "work"], [])


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_survive_repeated_archive_and_restore(creation, repo, client, seed):
    rng = random.Random(seed)
    commands = [
        "add -A",
        "commit -qam x",
        "reset -q",
        "switch -qd",
        "stash -u",
        "rm -r --cached src",
    ]
    for _ in range(4):
        for _ in range(6):
            name = rng.choice(["a.txt", "src/c.txt", "src/d e", "-f", "x/y/z"])
            write_files(creation.cwd, {name: rng.randbytes(rng.choice([0, 9, 9000]))})
            run_git(creation.cwd, *rng.choice(commands).split(), check=False)
        before = get_checkout_state(creation.cwd)
        client.workspace_archive(creation.workspace_id).check()
        repo.git("gc", "-q", "--prune=now")
        client.gc(older_than=rng.choice([0, 1000]))
        client.workspace_restore(creation.workspace_id).check()
        assert get_checkout_state(creation.cwd) == before


def test_repeated_archive_key_after_restore_does_not_archive_again(creation, home, client):
    client.workspace_archive("work", key="k").check()
    client.workspace_restore("work").check()
    home.kill_daemon()
    assert client.workspace_archive("work", key="k").check().repeated
    assert client.workspace_inspect("work").status == "active"
    other = client.workspace_create().check()
    with pytest.raises(CorralError, match="different request"):
        client.workspace_archive(other.workspace_id, key="k")


def test_restore_of_active_workspace_only_checks_its_directory(creation, client):
    before = os.stat(creation.cwd)
    client.workspace_restore("work").check()
    assert os.stat(creation.cwd) == before
    shutil.rmtree(creation.cwd)
    assert client.workspace_restore("work").error.code == "workspace_directory_missing"


@pytest.mark.parametrize("command", ["restore", "send"])
def test_timeout_during_restore_returns_worktree_to_archive(repo, client, gate, tmp_path, command):
    run = client.run("sh echo work >a.txt", "scripted", branch="work").check()
    before = get_checkout_state(run.cwd)
    client.workspace_archive("work").check()
    env = wrap_git(
        tmp_path / "bin",
        f'[ -e {run.cwd} ] && mkdir {tmp_path}/once && {{ {gate}; }}; real "$@"',
    )
    options = {"key": "k", "timeout": 2, "env": env, "wait": False}
    if command == "send":
        client.send(run.agent_id, "hi", **options)
    else:
        client.workspace_restore("work", **options)
    gate.wait_until_reached()
    assert repo.list_worktrees() == [run.cwd]

    assert client.wait("k").result == "timed_out"
    assert (os.path.exists(run.cwd), repo.list_worktrees(), client.ls()) == (False, [], [])
    assert client.workspace_inspect("work").status == "archived"
    client.workspace_restore("work").check()
    assert get_checkout_state(run.cwd) == before


def test_send_to_archived_agent_restores_resumes_and_prompts(repo, client):
    run = client.run("sh echo work >new.txt", "scripted", worktree=True, archive=True).check()
    assert (client.ls(), client.workspace_ls(), repo.list_worktrees()) == ([], [], [])
    sent = client.send(run.agent_id, "sh cat new.txt\nhistory").check()
    assert sent.text.startswith("work\n")
    assert "echo work" in sent.text
    assert [item.status for item in (*client.ls(), *client.workspace_ls())] == ["idle", "active"]


def test_restore_and_send_can_share_key(repo, client):
    run = client.run("hi", "scripted", branch="work", archive=True).check()
    client.workspace_restore("work", key="k", wait=False)
    assert client.send(run.agent_id, "hi", key="k").check().phases == ("restore", "send")


def test_send_during_archive_waits_and_then_restores(repo, client, gate):
    repo.configure(teardown=str(gate))
    run = client.run("sh touch work", "scripted", branch="work").check()
    client.workspace_archive("work", key="archive", wait=False)
    gate.wait_until_reached()
    client.send(run.agent_id, "sh ls work", key="send", wait=False)
    gate.open()
    client.wait("archive").check()
    assert client.wait("send").check().text.strip() == "work"


def test_archive_stops_agents_of_workspace_only(creation, client, scripted):
    idle = client.create("scripted", workspace="work").check().agent_id
    client.run(
        "spawn stubborn\ngate g", "scripted", cwd=f"{creation.cwd}/src", key="busy", wait=False
    )
    scripted.wait_for_gate("g")
    unrelated_agent_id = client.create("scripted").check().agent_id
    pids = [*client.show(idle).pids, *scripted.read_agent_pids()[:2], *scripted.read_child_pids()]

    client.workspace_archive("work").check()
    assert not any(map(is_alive, pids))
    assert client.wait("busy").result == "canceled"
    assert [(agent.id, agent.status) for agent in client.ls()] == [(unrelated_agent_id, "idle")]


def test_archive_interrupts_setup_and_restore_reruns_it(repo, client, scripted, gate):
    repo.configure(setup=f"{gate}; touch ready")
    run = client.run("hi", "scripted", branch="work", key="k", wait=False)
    script = gate.wait_until_reached()
    client.workspace_archive("work").check()
    assert (is_alive(script), client.wait("k").result, scripted.read_agent_pids()) == (
        False,
        "canceled",
        [],
    )
    gate.open()
    client.workspace_restore("work").check()
    assert Path(run.cwd, "ready").exists()


def test_cancel_during_teardown_keeps_worktree_active(repo, client, gate):
    repo.configure(teardown=str(gate))
    creation = client.workspace_create(branch="work").check()
    client.workspace_archive("work", key="k", wait=False)
    script = gate.wait_until_reached()
    assert (client.cancel("k").result, is_alive(script)) == ("canceled", False)
    assert (client.workspace_inspect("work").status, repo.list_worktrees()) == (
        "active",
        [creation.cwd],
    )


def test_run_with_archive_keeps_worktree_of_busy_agent(creation, client, scripted):
    client.run("gate g", "scripted", workspace="work", key="other", wait=False)
    scripted.wait_for_gate("g")
    run = client.run("hi", "scripted", workspace="work", archive=True).check()
    assert (run.worktree_archived, client.show(run.agent_id).status) == (False, "archived")
    scripted.open_gate("g")
    client.wait("other").check()


def test_archive_and_gc_keep_plain_directory(repo, client):
    before = get_checkout_state(repo.path)
    idle = client.create("scripted").check()
    client.run("hi", "scripted", archive=True).check()
    assert [agent.id for agent in client.ls()] == [idle.agent_id]
    client.workspace_archive(idle.workspace_id).check()
    client.gc(older_than=0)
    assert (get_checkout_state(repo.path), client.ls(), client.workspace_ls()) == (before, [], [])
    client.send(idle.agent_id, "hi").check()
    assert client.workspace_inspect(idle.workspace_id).status == "active"


def test_inspect_reports_recovery_action_or_reason(home, client):
    def get_recovery(name):
        recovery = home.json("workspace", "inspect", name)["recovery"]
        assert recovery["kind"] == ("recoverable" if "action" in recovery else "unavailable")
        if recovery.get("reason") not in (None, "workspace_not_found", "workspace_not_archived"):
            assert client.workspace_restore(name).error.code == recovery["reason"]
        return recovery.get("action") or recovery["reason"]

    repo = Repository(home.work / "repo")
    plain = client.workspace_create(cwd=repo.path).check().workspace_id
    client.workspace_create(cwd=repo.path, branch="work").check()
    assert (get_recovery("nothing"), get_recovery("work")) == (
        "workspace_not_found",
        "workspace_not_archived",
    )
    for name in (plain, "work"):
        client.workspace_archive(name).check()
    assert (get_recovery(plain), get_recovery("work")) == ("unarchive", "restore")
    repo.git("branch", "-D", "work")
    assert get_recovery("work") == "worktree_branch_missing"
    repo.git("branch", "work")
    repo.path.rename(home.work / "moved")
    assert get_recovery(plain) == "workspace_directory_missing"
    assert get_recovery("work") == "project_directory_missing"
    Repository(repo.path)
    assert get_recovery("work") == "project_not_found"
    shutil.rmtree(repo.path)
    (home.work / "moved").rename(repo.path)
    client.workspace_restore("work").check()


def test_restore_after_branch_moved_detaches_head(creation, repo, client):
    write_files(creation.cwd, {"a.txt": "work\n"})
    client.workspace_archive("work").check()
    repo.git("switch", "-q", "work")
    later = commit_files(repo.path, {"b.txt": "later\n"})
    assert "is checked out in" in client.workspace_restore("work").error.message
    repo.git("switch", "-q", "main")
    assert "has moved" in client.workspace_restore("work").check().notes[0]
    assert (run_git(creation.cwd, "status", "--short"), repo.git("rev-parse", "work")) == (
        "M a.txt",
        later,
    )


def test_restore_of_unreadable_archive_fails_and_keeps_it(creation, home, client):
    write_files(creation.cwd, {"work": "work"})
    client.workspace_archive("work").check()
    tree = home.path / "archives" / creation.workspace_id / "tree"
    moved_tree = tree.rename(tree.with_name("aside"))
    tree.symlink_to(tree)  # an error that root gets too, as from a failing disk
    os.mkdir(creation.cwd)
    assert client.workspace_restore("work").result == "failed"
    tree.unlink()
    moved_tree.rename(tree)
    client.workspace_restore("work").check()
    assert Path(creation.cwd, "work").read_text() == "work"


def test_restore_onto_occupied_path_fails_without_overwriting(creation, client):
    client.workspace_archive("work").check()
    write_files(creation.cwd, {"other": "other"})
    assert "Something else" in client.workspace_restore("work").error.message
    assert os.listdir(creation.cwd) == ["other"]


@pytest.mark.parametrize("is_pruned", [False, True])
def test_manually_deleted_worktree_is_restored_from_index(creation, repo, client, is_pruned):
    commit_files(creation.cwd, {"a.txt": "committed\n"})
    if not is_pruned:
        write_files(creation.cwd, {"b.txt": "staged\n"})
        run_git(creation.cwd, "add", "b.txt")
    before = get_checkout_state(creation.cwd)
    shutil.rmtree(creation.cwd)
    if is_pruned:
        repo.git("worktree", "prune")
    client.workspace_archive("work").check()
    client.workspace_restore("work").check()
    assert get_checkout_state(creation.cwd) == before


def test_archive_of_manually_moved_worktree_fails(creation, repo, client, tmp_path):
    repo.git("worktree", "move", creation.cwd, tmp_path / "moved")
    assert "has been moved" in client.workspace_archive("work").error.message
    assert repo.list_worktrees() == [str(tmp_path / "moved")]


def test_archive_keeps_files_if_repository_is_deleted(home, client):
    repo = Repository(home.work / "repo")
    creation = client.workspace_create(cwd=repo.path, branch="work").check()
    shutil.rmtree(repo.path)
    client.workspace_archive("work").check()
    assert "left as it is" in client.gc(older_than=0).notes[0]
    tree = home.path / "archives" / creation.workspace_id / "tree"
    assert str(tree) in client.workspace_restore("work").error.message
    assert (tree / "a.txt").read_text() == "a\n"
