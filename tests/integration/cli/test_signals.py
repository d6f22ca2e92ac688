"""Signals, closed pipes and closed terminals."""

import fcntl
import json
import os
import signal

import pytest

from corral import Operation
from corral.protocol.api.requests import Cancel, Run
from corral.protocol.storage.home import Home
from tests.support.processes import DEADLINE_S, is_alive, read_proc_file, wait_until


def ignore_sigint():
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def read_until(stream, text):
    assert any(text in line for line in stream), f"{text!r} was not printed"


@pytest.mark.parametrize(
    ("signal_number", "preexec_fn"),
    [(signal.SIGINT, None), (signal.SIGTERM, None), (signal.SIGINT, ignore_sigint)],
)
def test_signal_cancels_and_waits_for_confirmation(home, scripted, signal_number, preexec_fn):
    prompt = "spawn stubborn\ngate g"
    run = home.spawn("run", "-p", "scripted", prompt, "--json", preexec_fn=preexec_fn)
    scripted.wait_for_gate("g")
    run.send_signal(signal_number)
    operation = json.loads(run.communicate()[0])
    assert (run.returncode, operation["outcome"], operation["result"]) == (
        130,
        "settled",
        "canceled",
    )
    assert not any(map(is_alive, scripted.read_agent_pids() + scripted.read_child_pids()))


def test_second_signal_forces_stop(home, scripted):
    home.configure({"stop.interrupt_grace": "1h"})
    run = home.spawn("run", "-p", "scripted", "ignore cancel sigterm eof\ngate g")
    scripted.wait_for_gate("g")
    run.send_signal(signal.SIGINT)
    read_until(
        run.stderr, f"asked the agent to stop; processes left: {scripted.read_agent_pids()[0]}"
    )
    assert is_alive(scripted.read_agent_pids()[0])
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert not is_alive(scripted.read_agent_pids()[0])


def test_third_signal_exits_without_confirmation(home, gateway):
    pending = {"operation": Operation(key="k", outcome="pending")}
    gateway.handler = lambda call: None if isinstance(call.request, Run) else pending
    run = home.spawn("run", "-p", "demo", "--key", "k", "hi")
    gateway.wait_for_call(Run)
    for count in (1, 2, 3):
        run.send_signal(signal.SIGINT)
        assert gateway.wait_for_call(Cancel, count).request.force == (count > 1)
    assert run.wait() == 130


def test_signal_during_launch_cancels(home, scripted):
    scripted.set_hook("initialize", "gate g")
    run = home.spawn("run", "-p", "scripted", "say hi")
    scripted.wait_for_gate("g")
    run.terminate()
    assert run.wait() == 130
    assert not is_alive(scripted.read_agent_pids()[0])
    assert not scripted.read_prompts()


@pytest.mark.parametrize("options", [(), ("--detach",)])
def test_signal_during_daemon_start_fences_key(home, client, scripted, options):
    paths = Home(home)
    paths.create()
    with paths.start_lock.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run = home.spawn("run", "-p", "scripted", "--key", "k", "say hi", *options)
        wait_until(
            lambda: b"\nThreads:\t1\n" not in read_proc_file(run.pid, "status"), "its signal thread"
        )
        run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert client.run("say hi", "scripted", key="k").result == "canceled"
    assert not scripted.read_agent_pids()


def test_signal_cancels_when_stderr_reader_also_exits(home, client, scripted):
    run = home.spawn("run", "-p", "scripted", "--key", "k", "flood")
    assert len(run.stderr.read(1000)) == 1000
    run.send_signal(signal.SIGINT)
    run.stderr.close()
    run.wait()
    assert client.wait("k").result == "canceled"


def test_interrupting_wait_cancels_nothing(home, client, scripted):
    client.run("tool looking\ngate g\nsay done", "scripted", key="k", wait=False)
    wait = home.spawn("wait", "k")
    read_until(wait.stderr, "looking")
    wait.send_signal(signal.SIGINT)
    assert wait.wait() == 130
    assert "Traceback" not in wait.stderr.read()
    scripted.open_gate("g")
    assert client.wait("k").text == "done"


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGKILL])
def test_work_continues_after_sighup_or_sigkill(home, client, scripted, signal_number):
    run = home.spawn("run", "-p", "scripted", "--key", "k", "gate g\nsay done")
    scripted.wait_for_gate("g")
    run.send_signal(signal_number)
    assert run.wait() == -signal_number
    scripted.open_gate("g")
    assert client.wait("k").text == "done"


def test_work_continues_after_stderr_pipe_closes(home, client, scripted):
    run = home.spawn("run", "-p", "scripted", "--key", "k", "gate a\nsay one\ngate b\nsay two")
    scripted.wait_for_gate("a")
    run.stderr.close()
    scripted.open_gate("a")
    assert run.wait() == 141
    scripted.open_gate("b")
    assert client.wait("k").text == "onetwo"


def test_logs_to_closed_pipe_exits_141_silently(home, client):
    agent = client.run("say hi", "demo").agent_id
    read_end, write_end = os.pipe()
    os.close(read_end)
    logs = home.spawn("logs", agent, stdout=write_end)
    os.close(write_end)
    assert (logs.communicate()[1], logs.returncode) == ("", 141)


def test_lease_expiry_cancels_work_of_killed_client(home, client, scripted):
    run = home.spawn("run", "-p", "scripted", "--key", "k", "--lease", f"{DEADLINE_S}s", "gate g")
    scripted.wait_for_gate("g")
    run.kill()
    assert client.wait("k").result == "canceled"
