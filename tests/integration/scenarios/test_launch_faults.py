"""Launches under resource limits, suspended keepers, and agents that close their stdin."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.processes import is_alive, wait_until

# An agent that completes the handshake, and closes stdin before or after the prompt is sent.
CLOSES_STDIN = """
import json, os, select, sys, time
for result in ({"protocolVersion": 1}, {"sessionId": "session"}):
    request = json.loads(sys.stdin.readline())
    if "sessionId" in result and sys.argv[1] == "before":
        os.close(0)
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
if sys.argv[1] == "after":
    select.select([0], [], [])
    os.close(0)
time.sleep(300)
"""


def start_daemon(home, shell_setup, *prefix):
    argv = ["sh", "-ec", f'{shell_setup}; exec "$@"', "sh", *prefix, *home.command, "ls"]
    subprocess.run(argv, env=os.environ | {"CORRAL_HOME": str(home.path)}, check=True)


def test_command_and_daemon_do_not_inherit_resource_limits_of_starting_shell(home, client):
    start_daemon(home, "ulimit -Sv 1500000; ulimit -St 100; ulimit -Sf 8; ulimit -Sn 64")
    argv = ["sh", "-c", "ulimit -Sa; ulimit -Ha; head -c 100000 /dev/zero"]
    assert client.exec(argv).check().text == subprocess.check_output(argv, text=True)


def test_launch_above_descriptor_limit_reports_open_files(home, client):
    home.configure({"limits.max_running": 100})
    start_daemon(home, "ulimit -n 128")
    keys = [f"key{index}" for index in range(50)]
    for key in keys:
        client.exec(["sleep", "300"], key=key, wait=False)
    wait_until(lambda: all(agent.status != "starting" for agent in client.ls()), "every launch")
    errors = [error for key in keys if (error := client.inspect(key).error)]
    assert 0 < len(errors) < len(keys)
    assert all("open files" in error.message and "disk" not in error.message for error in errors)
    assert {client.cancel(key).outcome for key in keys} == {"settled"}
    client.exec(["true"]).check()
    assert "Traceback" not in home.read_daemon_log()


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("script", ["exec sleep 300", "while kill -STOP $PPID; do :; done"])
def test_cancel_settles_despite_suspended_keeper(client, force, script):
    client.exec(["sh", "-c", f"trap '' TERM; {script}"], key="key", wait=False)
    agent = wait_until(lambda: (agent := client.show("key")).pids and agent, "the command")
    os.kill(agent.keeper_pid, signal.SIGSTOP)
    client.cancel("key", force=force, wait=False)
    wait_until(lambda: client.inspect("key").outcome == "settled", "the cancel to settle")
    assert client.inspect("key").result == "canceled" and not is_alive(agent.pids[0])


@pytest.mark.parametrize("close_order", ["before", "after"])
def test_agent_that_closes_stdin_fails_without_timeout(home, client, close_order):
    home.add_provider("closing", [sys.executable, "-c", CLOSES_STDIN, close_order])
    operation = client.run("prompt", provider="closing")
    assert operation.result == "failed" and "closed its stdin" in operation.error.message


def test_command_that_closes_its_stdin_succeeds(client):
    argv = ["sh", "-c", "exec <&-; sleep 0.7; echo done"]
    assert client.exec(argv, hold_input=True).check().text == "done\n"
