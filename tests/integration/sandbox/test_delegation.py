"""`--delegate` under `--sandbox`: the tools are served from outside, and widen nothing."""

import json
import os
import signal
import subprocess
import sys

import pytest

from corral.actors.keeper.process_tree import read_process
from tests.integration.sandbox.agent_steps import (
    PROVIDER,
    add_provider,
    build_spawn_step,
    build_tool_step,
    parse_child_results,
    run_steps,
)
from tests.support.processes import is_alive, wait_until

OPTIONS = ["--sandbox", "--delegate"]


@pytest.fixture(autouse=True)
def _add_provider(home):
    add_provider(home)


@pytest.fixture
def secret_path(home):
    (home.root / "outside").mkdir()
    (path := home.root / "outside/secret").write_text("marker")
    return path


def find_server_pids(client, agent_id):
    def read_command(pid):
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return file.read()

    return [pid for pid in client.show(agent_id).pids if b"--sandboxed-root" in read_command(pid)]


@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_child_has_the_sandbox_of_its_parent(home, switch_user, secret_path, is_sandboxed):
    switch_user()
    probe = ("sh", f"cat {secret_path} 2>/dev/null; echo $SECRET $ADDED $(umask)")
    options = ["--delegate", "--env", "ADDED=added"] + ["--sandbox"] * is_sandboxed
    _, (result,) = run_steps(
        home, options, build_spawn_step(probe), env={"SECRET": "-variable"}, umask=0o027
    )
    expected = "added 0027\n" if is_sandboxed else "marker-variable added 0027\n"
    assert parse_child_results(result) == [expected]


def test_grandchild_in_a_worktree_is_sandboxed(home, secret_path):
    identity = "-c user.name=test -c user.email=test@example.com"
    commit = f"git {identity} commit --quiet --allow-empty -m"
    subprocess.run(f"git init --quiet && {commit} first", shell=True, check=True)
    probe = ("sh", f"cat {secret_path} 2>/dev/null; {commit} second; echo $ADDED")
    step = build_spawn_step(build_spawn_step(probe, worktree=True), delegate=True)
    _, (result,) = run_steps(home, [*OPTIONS, "--worktree", "--env", "ADDED=added"], step)
    (child_result,) = parse_child_results(result)
    assert parse_child_results(child_result) == ["added\n"]
    argv = ["git", "log", "--format=%s", child_result["agents"][0]["branch"]]
    assert subprocess.check_output(argv, text=True) == "second\nfirst\n"


def test_child_cannot_have_the_login_of_another_provider(home):
    add_provider(home, "other")
    steps = build_spawn_step(provider="other"), build_spawn_step(fallback=["other"])
    for result in run_steps(home, OPTIONS, *steps)[1]:
        assert result["error"]["code"] == "forbidden"
        assert "login and API of other" in result["error"]["message"]
    results = run_steps(home, [*OPTIONS, "--fallback", "other"], *steps)[1]
    assert list(map(parse_child_results, results)) == [[], []]


def test_tools_reach_only_descendants(home, client):
    client.run("hold", "scripted", key="unrelated", wait=False)
    _, (cancel, logs, status) = run_steps(
        home,
        OPTIONS,
        build_tool_step("cancel", keys=["unrelated"]),
        build_tool_step("logs", key="unrelated"),
        build_tool_step("status"),
    )
    assert cancel["error"]["code"] == logs["error"]["code"] == "key_not_found"
    assert status == {"agents": []}
    assert not client.inspect("unrelated").fenced


def test_symlink_does_not_move_a_child_out_of_the_workspace(home, client, secret_path):
    (home.work / "child").mkdir()
    read_secret = ("sh", f"cat secret {secret_path}")
    agent_id = client.create(PROVIDER, sandbox=True, delegate=True).check().agent_id
    prompt = json.dumps([build_spawn_step(cwd="child")])
    (spawned,) = json.loads(client.send(agent_id, prompt).check().text)
    steps = [
        ("sh", f"rmdir child && ln -s {secret_path.parent} child"),
        build_spawn_step(read_secret, cwd="child"),
        build_tool_step("send", key=spawned["agents"][0]["key"], prompt=json.dumps([read_secret])),
    ]
    output, refused, resumed = json.loads(client.send(agent_id, json.dumps(steps)).check().text)
    assert (output, refused["error"]["code"]) == ("", "invalid_request")
    assert resumed["agents"][0]["result"] == "failed"
    assert "marker" not in json.dumps(resumed)


def test_server_imports_nothing_from_the_workspace(home, secret_path):
    home.json("daemon", "start")
    marker_path = secret_path.with_name("imported")
    source = f"open({str(marker_path)!r}, 'w')"
    write_module = (
        "fs/write_text_file",
        {"path": f"{home.work}/sitecustomize.py", "content": source},
    )
    steps = (write_module, build_tool_step("status"))
    run_steps(home, [*OPTIONS, "--env", f"PYTHONPATH={home.work}"], *steps)
    assert not marker_path.exists()
    run_steps(
        home, ["--delegate", "--env", f"PYTHONPATH={home.work}"], ("sh", f"{sys.executable} -c ''")
    )
    assert marker_path.exists()


def test_server_survives_the_daemon_and_dies_with_its_keeper(home, client):
    agent_id = client.create(PROVIDER, sandbox=True, delegate=True).check().agent_id
    client.send(agent_id, json.dumps([build_tool_step("status")])).check()
    (server_pid,) = find_server_pids(client, agent_id)
    home.kill_daemon()
    operation = client.send(agent_id, json.dumps([build_spawn_step(("sh", "echo child"))])).check()
    assert parse_child_results(json.loads(operation.text)[0]) == ["child\n"]
    assert find_server_pids(client, agent_id) == [server_pid]

    os.kill(server_pid, signal.SIGSTOP)  # so that it cannot exit at the end of its input
    os.kill(read_process(server_pid).parent_pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(server_pid), "the server to die")
