"""--max-memory, --max-processes and `resources`."""

import json
import os
import re
import shlex
import shutil
import sys
import uuid
from pathlib import Path

import pytest

from tests.support.processes import find_processes, is_alive, wait_until

MIB = 1 << 20
PYTHON = os.path.realpath(sys.executable)
HOLD = "sleep=20"


@pytest.fixture
def load(home):
    """Returns the argv that runs steps of resource_load.py."""
    path = shutil.copy(Path(__file__).with_name("resource_load.py"), home.work)
    return lambda *steps: [PYTHON, "-I", "-S", path, *steps]


@pytest.fixture(params=["--no-sandbox", "--sandbox"])
def execute(request, home):
    """Runs `corral exec`, with and without a sandbox, and returns the operation as JSON."""
    env = {"PATH": f"{os.path.dirname(PYTHON)}:{os.environ['PATH']}"}
    return lambda *args: home.cli("exec", "--json", request.param, *args, env=env).json


def list_load_pids(home):
    processes = find_processes(home.work)
    return [pid for pid, command in processes.items() if "resource_load.py" in command]


def format_shell_step(argv):
    return f"sh {shlex.join(argv)}"


def format_terminal_step(argv):
    params = {"sessionId": "session", "command": argv[0], "args": argv[1:]}
    frame = {"jsonrpc": "2.0", "id": uuid.uuid4().hex, "method": "terminal/create"}
    return f"raw {json.dumps(frame | {'params': params})}\\n"


def assert_exceeded(operation, option):
    assert (operation.result, operation.error.code) == ("failed", "resource_limit_exceeded")
    assert option in operation.error.message


def test_detached_child_exceeds_max_memory(home, load, execute, switch_user):
    argv = load("detach", "allocate=200", HOLD)
    switch_user()
    operation = execute("--max-memory", "100M", "--", *argv)
    error = operation["error"]
    assert error["code"] == "resource_limit_exceeded"
    match = re.search(r"peak of ([\d.]+)M of memory, above --max-memory 100M", error["message"])
    assert 100 <= float(match[1]) < 230
    assert operation["resources"]["peak_memory_bytes"] > 100 * MIB
    assert not list_load_pids(home)


def test_max_processes_allows_exactly_that_count(home, load, execute, switch_user):
    argv = load("fork=4", "sleep=0.5")
    switch_user()
    assert execute("--max-processes", "5", "--", *argv)["result"] == "succeeded"
    argv = load("fork=4", HOLD)
    error = execute("--max-processes", "4", "--", *argv)["error"]
    assert "peak of 5 processes, above --max-processes 4" in error["message"]
    assert not list_load_pids(home)


@pytest.mark.parametrize("steps", [["fork=3"] * 4, ["leave_zombies=40"]], ids=["forks", "zombies"])
def test_fork_loop_is_killed(home, client, load, steps):
    assert_exceeded(client.exec(load(*steps, HOLD), max_processes=20), "--max-processes 20")
    assert not list_load_pids(home)


@pytest.mark.parametrize(
    "steps",
    [
        ["fork=3", "allocate=40"],
        ["allocate=60", "fork=2", "sleep=0.2", "overwrite"],
    ],
    ids=["own pages", "copied pages"],
)
def test_max_memory_applies_to_the_sum(client, load, steps):
    assert_exceeded(client.exec(load(*steps, HOLD), max_memory="100M"), "--max-memory 100M")


@pytest.mark.parametrize(
    "steps",
    [
        ["allocate=60", "fork=6", "sleep=0.4"],
        ["allocate=60", "spawn_repeatedly=1"],
        ["map_file=150", "sleep=0.3"],
    ],
    ids=["fork", "vfork", "mapped file"],
)
def test_shared_pages_do_not_exceed_max_memory(home, client, load, steps):
    assert client.exec(load(*steps), cwd=home.work, max_memory="100M").result == "succeeded"


@pytest.mark.parametrize(
    ("step", "limit", "option"),
    [
        ("allocate=200", {"max_memory": "100M"}, "--max-memory"),
        ("fork=9", {"max_processes": 5}, "--max-processes"),
    ],
)
def test_limit_holds_without_daemon_and_spares_other_work(
    home, client, scripted, load, step, limit, option
):
    client.run("gate other\nsay done", provider="scripted", key="other", wait=False, **limit)
    client.exec(load("wait_for_gate", step, HOLD), cwd=home.work, key="k", wait=False, **limit)
    scripted.wait_for_gate("other")
    wait_until((home.work / "gate.reached").exists, "the load to start")
    home.kill_daemon()
    (home.work / "gate.open").touch()
    wait_until(lambda: not list_load_pids(home), "the keeper to kill the load")
    scripted.open_gate("other")
    assert_exceeded(client.wait("k"), option)
    assert client.wait("other").text == "done"


def test_terminals_share_their_agents_limit_without_daemon(home, client, scripted, load):
    argv = load("wait_for_gate", "allocate=60", HOLD)
    options = {"cwd": home.work, "permissions": "allow", "resume_session": "session"}
    prompt = f"{format_terminal_step(argv)}\n{format_terminal_step(argv)}\nhold"
    client.run(prompt, provider="scripted", key="k", wait=False, max_memory="120M", **options)
    wait_until(lambda: len(list_load_pids(home)) == 2, "both terminals to start")
    home.kill_daemon()
    (home.work / "gate.open").touch()
    wait_until(lambda: len(list_load_pids(home)) < 2, "a keeper to kill its terminal")
    assert_exceeded(client.wait("k"), "--max-memory 120M")
    assert not list_load_pids(home) and not is_alive(scripted.read_agent_pids()[0])


def test_verify_shares_the_limit_and_gets_no_further_attempt(home, client, scripted, load):
    background = f"{format_shell_step(load('allocate=60', 'mark', HOLD))} >/dev/null 2>&1 &"
    verify = shlex.join(load("allocate=60", HOLD))
    options = {"cwd": home.work, "verify": verify, "attempts": 3, "max_memory": "120M"}
    operation = client.run(background, provider="scripted", **options)
    assert_exceeded(operation, "--max-memory 120M")
    assert len(scripted.read_prompts()) == 1 and not list_load_pids(home)


def test_agent_keeps_its_limit_unless_a_turn_sets_another(client, scripted, load):
    agent_id = client.create("scripted", max_memory="100M").agent_id
    prompt = format_shell_step(load("allocate=150", "sleep=0.5"))
    assert client.send(agent_id, prompt, max_memory="1G").result == "succeeded"
    assert len(scripted.read_agent_pids()) == 1
    assert_exceeded(client.send(agent_id, prompt), "--max-memory 100M")
    assert client.send(agent_id, "say resumed").text == "resumed"


@pytest.mark.parametrize("child_limit", [None, 100])
def test_child_operation_gets_at_most_its_parents_limit(client, scripted, load, child_limit):
    client.run("hold", provider="scripted", key="parent", max_processes=4, wait=False)
    child = client.exec(load("fork=4", HOLD), parent="parent", max_processes=child_limit)
    assert_exceeded(child, "--max-processes 4")
    assert client.cancel("parent").result == "canceled"


def test_limit_holds_between_turns(home, client, scripted, load):
    argv = load("wait_for_gate", "allocate=200", HOLD)
    prompt = f"{format_shell_step(argv)} >/dev/null 2>&1 &"
    operation = client.run(prompt, provider="scripted", cwd=home.work, keep=True, max_memory="100M")
    assert operation.result == "succeeded"
    (home.work / "gate.open").touch()
    wait_until(lambda: client.show(operation.agent_id).status == "stopped", "the agent to stop")
    assert "above --max-memory 100M" in home.cli("logs", operation.agent_id).stdout
    assert not list_load_pids(home)


def test_command_reports_its_resources(home, load, execute):
    script = f"({shlex.join(load('compute=0.3'))} &) | cat; {shlex.join(load('allocate=80'))}"
    resources = execute("--", "sh", "-c", script)["resources"]
    assert 0.3 <= resources["cpu_seconds"] < 4
    assert 80 * MIB < resources["peak_memory_bytes"] < 120 * MIB


def test_each_turn_of_a_kept_agent_reports_only_its_own_resources(home, client, scripted, load):
    agent_id = client.create("scripted", cwd=home.work).agent_id
    heavy = client.send(agent_id, format_shell_step(load("allocate=80", "compute=1"))).resources
    assert heavy.cpu_seconds >= 0.7 and heavy.peak_memory_bytes > 80 * MIB
    background = format_shell_step(load("wait_for_gate", "compute=0.5", "mark"))
    client.send(agent_id, f"{background} >/dev/null 2>&1 &")
    (home.work / "gate.open").touch()
    wait_until((home.work / "marker").exists, "the load between the turns to end")
    for _ in range(2):
        light = client.send(agent_id, "say done").resources
        assert light.cpu_seconds < 0.3 and MIB < light.peak_memory_bytes < 50 * MIB


def test_resources_include_each_attempt_and_survive_a_restart(home, client, scripted, load):
    verify = f"{shlex.join(load('allocate=80', 'compute=0.3'))}; exit 1"
    prompt = f"{format_shell_step(load('compute=0.3'))}\nnext gate g;; say again"
    client.run(prompt, provider="scripted", key="k", verify=verify, attempts=2, wait=False)
    scripted.wait_for_gate("g")
    home.kill_daemon()
    scripted.open_gate("g")
    resources = client.wait("k").resources
    assert 0.85 <= resources.cpu_seconds < 5 and resources.peak_memory_bytes > 80 * MIB
