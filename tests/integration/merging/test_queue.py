"""The merge queue in a real daemon: how it runs a check, and how it goes on after a crash."""

import os
import signal

import pytest

from tests.integration.workspaces.repository import commit_files, write_files
from tests.support.processes import DEADLINE_S, is_alive


@pytest.fixture
def create_work(repo, client):
    def create(name):
        write_files(client.workspace_create(branch=name).check().cwd, {name: name})
        return name

    return create


def test_a_check_outlives_the_daemon_and_runs_once(home, repo, gate, create_work):
    process = home.spawn("merge", create_work("one"), "--verify", gate, "--key", "k")
    gate.wait_until_reached()
    home.kill_daemon()
    gate.open()
    assert process.wait(60) == 0
    assert repo.git("show", "main:one") == "one"
    assert len(gate.list_pids()) == 1
    assert repo.list_worktrees() == []


def test_a_cancel_ends_the_check_and_leaves_the_target(home, repo, gate, create_work):
    process = home.spawn("merge", create_work("one"), "--verify", gate, "--key", "k")
    pid = gate.wait_until_reached()
    home.json("cancel", "k")
    assert not is_alive(pid)
    assert process.wait(60) != 0
    assert repo.git("rev-parse", "main") == repo.first
    assert len(repo.list_worktrees()) == 1


def test_a_commit_during_the_check_is_kept_and_checked(home, repo, gate, create_work):
    process = home.spawn("merge", create_work("one"), "--verify", gate)
    gate.wait_until_reached()
    other_commit = commit_files(repo.path, {"other": "other"})
    gate.open()
    assert process.wait(60) == 0
    assert repo.git("rev-parse", "main~") == other_commit
    assert len(gate.list_pids()) == 2


def test_a_swap_that_is_killed_after_it_moved_the_target_merges_once(home, repo, gate, create_work):
    name = create_work("one")
    repo.install_hook("post-merge", f'echo $PPID >"{home.root}/job.pid"; {gate}')
    process = home.spawn("merge", name, "--verify", "true")
    gate.wait_until_reached()
    os.kill(int((home.root / "job.pid").read_text()), signal.SIGKILL)
    gate.open()
    assert process.wait(60) == 0
    assert repo.git("rev-parse", "main~") == repo.first
    assert repo.git("status", "--porcelain") == ""


@pytest.mark.parametrize("options", [(), ("--redact",)])
def test_the_trace_of_a_bisection_replays(home, client, create_work, options):
    names = [create_work("good"), create_work("bad")]
    merges = client.merge(names, verify="test ! -e bad # secret", key="k")
    assert [merge.result for merge in merges] == ["succeeded", "failed"]
    home.json("daemon", "stop")
    path = home.root / "trace.jsonl"
    assert home.cli("trace", "export", "--key", "k", "-o", path, *options).code == 0
    assert home.cli("replay", path).code == 0
    text = path.read_text()
    assert '"merged_commit"' in text
    assert '"effects":null' not in text
    assert ("secret" in text) == (not options)


def test_a_tasks_own_check_runs_in_its_directory(repo, client):
    options = {"worktree": True, "cwd": str(repo.path / "src"), "verify": "test -f c.txt"}
    task = client.exec(["touch", "new.txt"], **options).check()
    [merge] = client.merge(task.workspace_id)
    assert merge.check().merged_commit == repo.git("rev-parse", "main")


@pytest.mark.parametrize(
    ("check", "expected"),
    [("echo why; exit 3", "status 3"), ("no-such-program", "not found"), ("if", "cannot be run")],
)
def test_a_failure_names_the_check_and_its_cause(repo, client, create_work, check, expected):
    [merge] = client.merge(create_work("one"), verify=check)
    assert merge.error.code == "verify_failed"
    assert f"`{check}`" in merge.error.message
    assert expected in merge.error.message


def test_a_check_that_hangs_fails_only_its_own_change(repo, client, create_work):
    write_files(repo.path, {"corral.toml": f'[merge]\ntimeout = "{DEADLINE_S}s"\n'})
    check = "trap 'exit 0' TERM; while test -e hangs; do sleep 0.1; done"
    failed, merged = client.merge([create_work("hangs"), create_work("good")], verify=check)
    assert f"did not finish in {DEADLINE_S} s" in failed.error.message
    assert merged.check().merged_commit == repo.git("rev-parse", "main")
    assert repo.git("diff", "--name-only", repo.first, "main") == "good"


def test_a_hook_that_hangs_does_not_block_the_queue(repo, client, gate, create_work):
    name = create_work("one")
    write_files(repo.path, {"corral.toml": '[merge]\ntimeout = "1s"\n'})
    repo.install_hook("post-checkout", str(gate))
    [merge] = client.merge(name, verify="true")
    assert "git did not finish in 1 s" in merge.error.message


def test_the_check_has_the_resource_limits_of_its_run(home, repo):
    write_files(
        repo.path,
        {"corral.toml": '[merge]\nverify = "for i in $(seq 40); do sleep 60 & done; wait"\n'},
    )
    options = ("--worktree", "--merge-into", "main", "--max-processes", "20")
    operation = home.cli("exec", "--json", *options, "--", "touch", "new.txt").json
    assert operation["error"]["code"] == "resource_limit_exceeded"
    assert repo.git("rev-parse", "main") == repo.first


def test_a_sandboxed_check_names_the_host_that_was_blocked(home, repo):
    check = "git ls-remote http://packages.test/repo"
    write_files(repo.path, {"corral.toml": f'[merge]\nverify = "{check}"\n'})
    options = ("--worktree", "--merge-into", "main", "--sandbox")
    operation = home.cli("exec", "--json", *options, "--", "touch", "new.txt").json
    assert "--allow-host packages.test" in operation["error"]["message"]
    assert "Traceback" not in home.read_daemon_log()
