"""Creating worktrees, and rolling that back."""

import os
from concurrent.futures import ThreadPoolExecutor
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
from tests.support.processes import DEADLINE_S, is_alive, wait_until


def test_run_in_worktree_reports_location_and_keeps_checkout_unchanged(repo, cli, client):
    write_files(repo.path, {"a.txt": "stashed\n"})
    repo.git("stash")
    write_files(repo.path, {"a.txt": "mine\n", "new.txt": "staged\n"})
    repo.git("add", "new.txt")
    before = (
        get_checkout_state(repo.path),
        repo.git("stash", "list"),
        (repo.path / ".git/index").read_bytes(),
    )

    finished = cli("run", "sh echo theirs >a.txt", "-p", "scripted", "--worktree", "--key", "k")
    operation = client.inspect("k").check()
    assert f"branch {operation.branch}, in {operation.cwd}" in finished.stderr
    assert Path(operation.cwd, "a.txt").read_text() == "theirs\n"
    assert run_git(operation.cwd, "branch", "--show-current") == operation.branch
    assert client.show(operation.agent_id).cwd == operation.cwd
    client.workspace_diff(operation.workspace_id)
    client.workspace_archive(operation.workspace_id).check()
    client.workspace_restore(operation.workspace_id).check()
    after = (
        get_checkout_state(repo.path),
        repo.git("stash", "list"),
        (repo.path / ".git/index").read_bytes(),
    )
    assert after == before


def test_repeated_key_creates_one_worktree_and_rejects_other_options(repo, client):
    first = client.workspace_create(worktree=True, key="k").check()
    repeat = client.workspace_create(worktree=True, key="k")
    assert (repeat.repeated, repeat.cwd, repo.list_worktrees()) == (True, first.cwd, [first.cwd])
    with pytest.raises(CorralError) as raised:
        client.workspace_create(base="main", key="k")
    assert raised.value.code == "agent_request_key_conflict"


def test_worktree_starts_at_head_base_local_or_remote_branch(repo, client):
    second = commit_files(repo.path, {"a.txt": "second\n"})
    repo.git("branch", "old", repo.first)
    repo.git("update-ref", "refs/remotes/origin/theirs", repo.first)
    for options, start in [
        ({"worktree": True}, second),
        ({"base": "HEAD~1", "branch": "feature/with/slashes"}, repo.first),
        ({"branch": "old"}, repo.first),
        ({"branch": "theirs"}, repo.first),
    ]:
        creation = client.workspace_create(**options).check()
        assert run_git(creation.cwd, "rev-parse", "HEAD") == creation.start_commit == start
        assert run_git(creation.cwd, "branch", "--show-current") == options.get(
            "branch", creation.branch
        )


def test_workspace_is_found_by_id_prefix_branch_or_cwd(creation, client):
    for name in ("work", creation.workspace_id, creation.workspace_id[:6]):
        operation = client.run("sh pwd", "scripted", workspace=name).check()
        assert (operation.text.strip(), operation.branch) == (creation.cwd, "work")
    inside = client.exec(["pwd"], cwd=f"{creation.cwd}/src").check()
    assert (inside.workspace_id, inside.text.strip()) == (
        creation.workspace_id,
        f"{creation.cwd}/src",
    )
    assert [item.id for item in client.workspace_ls()] == [creation.workspace_id]
    with pytest.raises(CorralError, match="no workspace"):
        client.run("hi", "scripted", workspace="elsewhere")


@pytest.mark.parametrize("directory", ["src", "not tracked/at all"])
def test_subdirectory_cwd_maps_to_same_relative_path(repo, client, directory):
    (repo.path / directory).mkdir(parents=True, exist_ok=True)
    operation = client.run("sh pwd", "scripted", cwd=directory, worktree=True).check()
    assert operation.text.strip() == operation.cwd == f"{repo.list_worktrees()[0]}/{directory}"


def test_unusual_paths_and_bare_repository_survive_archive(home, client):
    repo = Repository(home.work / "mon dépôt $(x)")
    run_git(home.work, "clone", "-q", "--bare", repo.path, "bare é.git")
    for source in (repo.path, home.work / "bare é.git"):
        creation = client.workspace_create(cwd=source, branch="café").check()
        write_files(creation.cwd, {"née ici.txt": "é"})
        before = get_checkout_state(creation.cwd)
        client.workspace_archive(creation.workspace_id).check()
        client.workspace_restore(creation.workspace_id).check()
        assert get_checkout_state(creation.cwd) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"branch": "main"}, "is checked out in"),
        ({"branch": "-f"}, "does not allow '-f'"),
        ({"branch": "a..b"}, "does not allow"),
        ({"branch": "@{-1}"}, "does not allow"),
        ({"branch": "main/below"}, "'refs/heads/main' exists"),
        ({"branch": "main", "base": "HEAD"}, "exists. Name a new one"),
        ({"base": "--all"}, "'--all' is no commit"),
        ({"pr": 1}, "has no remote"),
    ],
)
def test_invalid_worktree_options_fail_with_cause(repo, home, client, options, cause):
    failed = client.run("hi", "scripted", **options)
    assert (failed.result, failed.agent_id, failed.cwd) == ("failed", None, None)
    assert cause in failed.error.message
    repo.assert_pristine(home)
    assert (client.workspace_ls(all=True), client.ls(all=True)) == ([], [])


def test_error_for_branch_in_use_names_its_workspace(repo, client):
    first = client.workspace_create(branch="work").check()
    second = client.run("hi", "scripted", branch="work")
    assert f"--workspace {first.workspace_id}" in second.error.message


def test_missing_repository_commit_or_git_fails_with_cause(home, client):
    assert client.workspace_create(worktree=True).error.code == "project_not_found"
    run_git(home.work, "init", "-q")
    assert "no commits yet" in client.workspace_create(worktree=True, key="k").error.message
    commit_files(home.work, {"a": "a"})
    without_git = client.workspace_create(worktree=True, env={"PATH": "/nowhere"})
    assert "Install git" in without_git.error.message
    client.workspace_create(worktree=True, key="k").check()


def test_run_in_plain_directory_runs_no_git(repo, client, tmp_path):
    env = wrap_git(tmp_path / "bin", f"touch {tmp_path}/ran")
    operation = client.run("hi", "scripted", env=env).check()
    assert (operation.cwd, operation.branch) == (str(repo.path), None)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("worktree", [False, True])
def test_operation_records_start_and_end_commits(repo, client, worktree):
    repo.git("pack-refs", "--all")
    run = client.run("sh git commit -qm one --allow-empty", "scripted", worktree=worktree).check()
    second = run_git(run.cwd, "rev-parse", "HEAD")
    send = client.send(run.agent_id, "sh git switch -qd; git commit -qm two --allow-empty").check()
    assert (run.start_commit, run.end_commit) == (repo.first, second)
    assert (send.start_commit, send.end_commit) == (second, run_git(run.cwd, "rev-parse", "HEAD"))
    assert len({repo.first, second, send.end_commit}) == 3


def test_create_ignores_git_dir_variable(repo, client, tmp_path):
    other = Repository(tmp_path / "other")
    env = {"GIT_DIR": f"{other.path}/.git", "GIT_INDEX_FILE": f"{other.path}/.git/index"}
    creation = client.workspace_create(worktree=True, env=env).check()
    assert (repo.list_worktrees(), other.list_worktrees()) == ([creation.cwd], [])


def test_concurrent_creates_archives_and_restores_succeed(repo, client):
    def run_lifecycle(number):
        creation = client.workspace_create(branch=f"task-{number}").check()
        client.workspace_archive(creation.workspace_id).check()
        return client.workspace_restore(creation.workspace_id).check().cwd

    with ThreadPoolExecutor(20) as pool:
        assert sorted(pool.map(run_lifecycle, range(20))) == sorted(repo.list_worktrees())
    assert (len(repo.list_worktrees()), repo.list_leftover_files()) == (20, [])


# Rollback


def test_failed_launch_removes_new_worktree_and_branch(repo, home, client, scripted):
    scripted.set_hook("start", "exit 3")
    failed = client.run("hi", "scripted", branch="new", key="k")
    assert (failed.outcome, failed.result, failed.workspace_id) == ("settled", "failed", None)
    repo.assert_pristine(home)
    scripted.set_hook("start")
    client.run("hi", "scripted", branch="new", key="k").check()


def test_failed_launch_keeps_existing_worktree_and_branch(creation, repo, client, scripted):
    repo.git("branch", "mine")
    scripted.set_hook("start", "exit 3")
    assert client.run("hi", "scripted", branch="mine").result == "failed"
    assert client.run("hi", "scripted", workspace="work").result == "failed"
    assert (repo.list_refs(), repo.list_worktrees()) == (["main", "mine", "work"], [creation.cwd])


def test_rollback_keeps_worktree_used_by_another_agent(repo, client, scripted):
    scripted.set_hook("start", "gate g")
    client.create("scripted", branch="new", key="k", wait=False)
    scripted.wait_for_gate("g")
    other = client.exec(["touch", "work"], workspace="new").check()
    assert client.cancel("k").outcome == "settled"
    assert Path(other.cwd, "work").exists()


def test_rollback_keeps_branch_with_new_commit(repo, client):
    repo.configure(setup="git commit -qm kept --allow-empty; exit 1")
    failed = client.workspace_create(branch="new")
    assert "was kept" in failed.notes[0]
    assert (repo.git("log", "-1", "--format=%s", "new"), repo.list_worktrees()) == ("kept", [])


@pytest.mark.parametrize("last_action", ["exit 1", "hold"])
def test_failure_or_cancel_after_delivery_keeps_worktree(repo, client, scripted, last_action):
    prompt = f"sh touch work\ngate g\n{last_action}"
    client.run(prompt, "scripted", worktree=True, archive=True, key="k", wait=False)
    scripted.wait_for_gate("g")
    scripted.open_gate("g")
    operation = client.cancel("k") if last_action == "hold" else client.wait("k")
    assert operation.result in ("failed", "canceled")
    assert Path(operation.cwd, "work").exists()


def test_timeout_after_registration_removes_agent_and_worktree(repo, home, client, scripted, gate):
    scripted.set_hook("session/new", "gate g")
    options = {"branch": "new", "creation_key": "c"}
    client.create("scripted", key="first", timeout=DEADLINE_S, wait=False, **options)
    scripted.wait_for_gate("g")
    assert (len(client.ls()), len(repo.list_worktrees())) == (1, 1)
    expired = client.wait("first")
    assert (expired.outcome, expired.result, expired.agent_id) == ("settled", "timed_out", None)
    repo.assert_pristine(home)
    assert client.ls(all=True) == []
    scripted.set_hook("session/new")
    assert (
        repo.list_worktrees() == [] and client.create("scripted", **options).check().branch == "new"
    )


def test_canceled_git_leaves_no_lock_and_blocks_no_other_workspace(repo, home, client, gate):
    # git holds the branch's lock while this hook runs.
    repo.install_hook(
        "reference-transaction", f'[ "$1" = prepared ] && grep -q slow && {{ {gate}; }}; true'
    )
    client.workspace_create(branch="slow", key="k", wait=False)
    hook = gate.wait_until_reached()
    assert repo.list_leftover_files()
    client.run("hi", "scripted", branch="quick", archive=True).check()

    canceled = client.cancel("k", force=True)
    assert (canceled.outcome, canceled.result) == ("settled", "canceled")
    assert (is_alive(hook), repo.list_leftover_files(), "slow" in repo.list_refs()) == (
        False,
        [],
        False,
    )


def test_timeout_during_checkout_rolls_back(repo, home, client, scripted, gate):
    repo.install_hook("post-checkout", gate)
    assert client.run("hi", "scripted", worktree=True, timeout=1).result == "timed_out"
    repo.assert_pristine(home)
    assert scripted.read_agent_pids() == []


def test_foreign_git_locks_are_kept(creation, repo, client):
    locks = [repo.path / ".git/refs/heads/new.lock", repo.path / ".git/index.lock"]
    locks.append(repo.path / ".git/worktrees" / creation.workspace_id / "index.lock")
    for lock in locks:
        lock.touch()
    assert "new.lock" in client.workspace_create(branch="new").error.message
    write_files(creation.cwd, {"new.txt": "new"})
    assert [file.path for file in client.workspace_diff("work").files] == ["new.txt"]
    client.workspace_archive("work").check()
    client.workspace_restore("work").check()
    assert sorted(repo.list_leftover_files()) == sorted(locks)


def test_stop_during_setup_terminates_script(repo, home, client, scripted, gate):
    repo.configure(setup=str(gate))
    agent = client.run("hi", "scripted", worktree=True, key="k", wait=False).agent_id
    script = gate.wait_until_reached()
    client.stop(agent).check()
    wait_until(lambda: not is_alive(script))
    assert client.wait("k").result == "canceled"
    assert (scripted.read_agent_pids(), os.listdir(home.path / "worktrees")) == ([], [])
