"""SIGKILL at every step of create, archive and restore: each is finished or undone."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from corral.actors.workspace.jobs import build_job_argv, interface
from tests.integration.workspaces.repository import (
    Gate,
    commit_files,
    get_checkout_state,
    make_job_paths,
    run_git,
    wrap_git,
    write_files,
)
from tests.support.processes import DEADLINE_S, is_alive, kill_together, read_proc_file, wait_until

# Runs a job, and kills it just before its Nth change to the file system or run of git.
KILL_SCRIPT = """
import os, runpy, sys
remaining_count = int(sys.argv[1])
def count_event(event, arguments):
    global remaining_count
    if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.posix_spawn"):
        remaining_count -= 1
        if remaining_count < 0:
            os.kill(os.getpid(), 9)
sys.argv = sys.argv[2:]
sys.addaudithook(count_event)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_job(home, request, kill_index=1 << 30):
    """Run a job of the workspace `w`, and return whether it ran to completion."""
    options = dict((*request.encode(), *make_job_paths(home, "w").encode()))
    argv = build_job_argv(request.NAME, options)
    script_argv = itertools.dropwhile(lambda word: not word.endswith(".py"), argv)
    command = [sys.executable, "-I", "-S", "-c", KILL_SCRIPT, str(kill_index), *script_argv]
    process = subprocess.run(command, capture_output=True, check=False)
    status = interface.JobStatus.decode(interface.parse_output(process.stdout)[0])
    assert process.returncode in (0, -signal.SIGKILL), process.stderr
    assert not status.error_code, (request.NAME, kill_index, status.error_message)
    return process.returncode == 0


def create_changes(cwd):
    run_git(cwd, "switch", "-qd")
    commit_files(cwd, {"b.txt": "detached\n"})
    write_files(cwd, {"a.txt": "staged\n"})
    run_git(cwd, "add", "a.txt")
    write_files(cwd, {"a.txt": "unstaged\n", "new": "untracked"})
    return get_checkout_state(cwd)


@pytest.mark.parametrize("copies_files", [False, True])
def test_remove_reverts_create_killed_at_any_step(repo, home, copies_files):
    (home.path / "worktrees").mkdir()
    (home.path / "archives").mkdir()
    write_files(repo.path, {".env": "1"})
    repo.configure(copy=[".env"])
    fields = {"source": repo.path, "root": home.path / "worktrees/w", "branch": "new"}
    create = interface.CreateWorktree(**fields, copies_files=copies_files)
    remove = interface.RemoveWorktree(**fields, project=repo.path)
    for kill_index in itertools.count():
        is_complete = run_job(home, create, kill_index)
        run_job(home, remove, kill_index)
        run_job(home, remove)
        repo.assert_pristine(home)
        if is_complete:
            break
    assert kill_index > 3


@pytest.mark.parametrize("next_job", ["pack", "unpack"])
@pytest.mark.parametrize("killed_job", ["pack", "unpack", "sweep"])
def test_pack_or_unpack_completes_job_killed_at_any_step(
    repo, home, tmp_path, killed_job, next_job
):
    root, archives = tmp_path / "w", home.path / "archives"
    archives.mkdir()
    repo.git("worktree", "add", "-qb", "work", root)
    before = create_changes(root)
    fields = {"root": root, "git_dir": repo.path / ".git"}
    requests = {
        "pack": interface.PackArchive(**fields, branch="work", base=repo.first),
        "unpack": interface.UnpackArchive(**fields, project=repo.path),
        "sweep": interface.CollectGarbage(older_than_s=0),
    }
    for kill_index in itertools.count():
        if killed_job != "pack":
            run_job(home, requests["pack"])
        is_complete = run_job(home, requests[killed_job], kill_index)
        repo.git("worktree", "prune")
        run_job(home, requests[next_job])
        if next_job == "pack":
            assert (root.exists(), repo.list_worktrees()) == (False, [])
            run_job(home, requests["unpack"])
        assert get_checkout_state(root) == before, kill_index
        assert (os.listdir(archives), repo.list_refs(), repo.list_leftover_files()) == (
            [],
            ["main", "work"],
            [],
        ), kill_index
        if is_complete:
            break
    assert kill_index > 5


def find_keeper_pid(pid):
    while read_proc_file(pid, "comm") != b"corral-keeper\n":
        pid = int(read_proc_file(pid, "stat").rpartition(b") ")[2].split()[1])
    return pid


@pytest.mark.parametrize("target", ["core", "workspaces", "daemon", "everything"])
def test_crash_in_each_stage_keeps_work_and_runs_scripts_once(
    repo, home, client, scripted, tmp_path, target
):
    stages = ("create", "setup", "teardown", "pack", "unpack", "remove")
    gates = {stage: Gate(tmp_path / stage) for stage in stages}
    repo.configure(setup=f"echo one; {gates['setup']}; echo two", teardown=str(gates["teardown"]))
    cases = "".join(f"*.{job}*) {gates[job]};; " for job in ("create", "pack", "unpack"))
    env = wrap_git(
        tmp_path / "bin", f'case $(tr "\\0" " " </proc/$PPID/cmdline) in {cases} esac; real "$@"'
    )

    def crash_at(stage):
        blocked_pid, pids = gates[stage].wait_until_reached(), home.get_daemon_pids()
        target_pids = [pids[target]] if target in pids else [*pids.values()]
        if target == "everything" and stage not in ("create", "setup", "teardown"):
            target_pids.append(find_keeper_pid(blocked_pid))
        kill_together(target_pids)
        client.daemon_start()
        gates[stage].open()

    client.run("say done", "scripted", branch="work", key="run", env=env, wait=False)
    crash_at("create")
    crash_at("setup")
    run = client.wait("run").check()
    logged = [event.text for event in client.logs(run.agent_id) if event.kind == "setup"]
    assert ("".join(logged), len(scripted.read_prompts())) == ("one\ntwo\n", 1)
    before = create_changes(run.cwd)

    client.workspace_archive("work", key="archive", env=env, wait=False)
    crash_at("teardown")
    crash_at("pack")
    client.wait("archive").check()
    assert (repo.list_worktrees(), client.ls()) == ([], [])

    client.send(run.agent_id, "say again", key="send", env=env, wait=False)
    crash_at("unpack")
    assert client.wait("send").check().text == "again"
    assert get_checkout_state(run.cwd) == before
    assert [len(gates[script].list_pids()) for script in ("setup", "teardown")] == [1, 1]
    wait_until(lambda: not list(home.path.glob("state/keepers/jobs-*")), "keepers' files to go")


def test_killed_create_job_is_rolled_back_and_key_can_retry(repo, home, client, gate):
    repo.install_hook("post-checkout", gate)
    client.workspace_create(branch="work", key="k", wait=False)
    keeper = find_keeper_pid(gate.wait_until_reached())
    kill_together([*home.get_daemon_pids().values(), keeper])
    assert client.wait("k").result == "failed"
    repo.assert_pristine(home)
    gate.open()
    client.workspace_create(branch="work", key="k").check()


def test_restore_survives_several_kills_of_its_job(creation, client, tmp_path):
    kill_log = tmp_path / "kills"
    kill_log.touch()
    kill_job = f"echo >> {kill_log}; kill -9 $PPID"
    script = f'if [ $(wc -l < {kill_log}) -lt 4 ]; then {kill_job}; else real "$@"; fi'
    client.workspace_archive("work").check()
    client.workspace_restore("work", env=wrap_git(tmp_path / "bin", script)).check()
    assert kill_log.read_text() == "\n" * 4


def test_rollback_completes_after_daemon_crash(repo, home, client, scripted, gate):
    repo.configure(teardown=str(gate))
    scripted.set_hook("start", "exit 1")
    client.run("hi", "scripted", worktree=True, key="k", wait=False)
    gate.wait_until_reached()
    assert (client.inspect("k").outcome, client.ls()) == ("pending", [])
    home.kill_daemon()
    gate.open()
    assert client.wait("k").result == "failed"
    repo.assert_pristine(home)


def test_deadline_terminates_setup_while_daemon_is_down(repo, home, client, gate):
    repo.configure(setup=str(gate))
    client.workspace_create(worktree=True, key="k", timeout=DEADLINE_S, wait=False)
    script = gate.wait_until_reached()
    home.kill_daemon()
    wait_until(lambda: not is_alive(script))
    assert client.wait("k").result == "timed_out"
    repo.assert_pristine(home)


def test_lost_setup_keeper_gives_unknown_outcome_and_keeps_worktree(repo, home, gate):
    repo.configure(setup=str(gate))
    create = ["workspace", "create", "--worktree", "--key", "k", "--detach"]
    cwd = home.json(*create, env={"CORRAL_CGROUP": "off"})["cwd"]
    kill_together([find_keeper_pid(gate.wait_until_reached())])
    assert home.json("wait", "k", code=3)["error"]["code"] == "keeper_lost"
    assert Path(cwd, "a.txt").exists()
    assert home.json("resolve", "k", "--as", "failed")["outcome"] == "settled"
