"""Signals, closed terminals and pipes, and a daemon that exits."""

import fcntl
import json
import signal

import pytest

from corral.protocol.storage.home import Home
from tests.support.processes import DEADLINE_S, is_alive, read_proc_file, wait_until


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_cancels_all_tasks_and_waits_for_exit(batch, scripted, signal_number):
    batch.write("jobs = 1", a="spawn stubborn\ngate g", b="hi", c={"prompt": "hi", "after": "a"})
    process = batch.spawn("--json")
    scripted.wait_for_gate("g")
    process.send_signal(signal_number)
    operations = json.loads(process.communicate()[0])
    assert process.returncode == 130
    assert [(operation["outcome"], operation["result"]) for operation in operations] == [
        ("settled", "canceled")
    ] * 3
    assert not any(map(is_alive, scripted.read_agent_pids() + scripted.read_child_pids()))
    assert len(scripted.read_agent_pids()) == 1


def test_second_signal_forces_cancel(batch, home, client, scripted):
    home.configure({"stop.interrupt_grace": "1h"})
    batch.write(a="ignore cancel sigterm eof\ngate g")
    process = batch.spawn()
    scripted.wait_for_gate("g")
    process.send_signal(signal.SIGINT)
    wait_until(lambda: client.show("a").status == "cancelling")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert not is_alive(scripted.read_agent_pids()[0])


@pytest.mark.parametrize("options", [(), ("--detach",), ("--retry",)])
def test_signal_during_daemon_start_starts_no_task(batch, home, scripted, options):
    batch.write(a="say a")
    paths = Home(home)
    paths.create()
    with paths.start_lock.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = batch.spawn(*options)
        wait_until(
            lambda: b"\nThreads:\t1\n" not in read_proc_file(process.pid, "status"), "its thread"
        )
        process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert list(batch.get_results(code=1).values()) == ["canceled"]
    assert not scripted.read_agent_pids()


def test_rerun_rejoins_tasks_of_killed_client(batch, scripted):
    batch.write("jobs = 1", b={"prompt": "say b", "after": "a"}, a="gate g")
    first = batch.spawn()
    scripted.wait_for_gate("g")
    first.kill()
    second = batch.spawn()
    next(line for line in second.stderr if line == "a: rejoined\n")
    scripted.open_gate("g")
    assert second.wait() == 0
    assert scripted.read_prompts() == ["gate g", "say b"]


def test_batch_continues_after_sighup(batch, client, scripted):
    batch.write("jobs = 1", a="gate g", b="say b")
    process = batch.spawn()
    scripted.wait_for_gate("g")
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 129
    scripted.open_gate("g")
    assert client.wait("b").result == "succeeded"
    assert scripted.read_prompts() == ["gate g", "say b"]


def test_batch_continues_after_pipe_closes(batch, client, scripted):
    batch.write("jobs = 1", a="gate g", b="say b")
    process = batch.spawn()
    scripted.wait_for_gate("g")
    process.stderr.close()
    scripted.open_gate("g")
    assert process.wait() == 141
    assert client.wait("b").result == "succeeded"


def test_detached_batch_continues_until_canceled(batch, client, scripted):
    batch.write("jobs = 1", a="gate first", b="gate g", c="say c")
    assert [operation["outcome"] for operation in batch.json("--detach")] == ["pending"] * 3
    scripted.open_gate("first")
    scripted.wait_for_gate("g")
    client.cancel("b")
    assert list(batch.get_results(code=1).values()) == ["succeeded", "canceled", "canceled"]


def test_leased_batch_ends_when_client_exits(batch, client, scripted):
    batch.write("jobs = 1", a="gate g", b="say b")
    assert "lease" in batch.json("--lease", "1h", "--detach", code=2)["error"]["message"]
    process = batch.spawn("--lease", "1h")
    scripted.wait_for_gate("g")
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 129
    assert client.wait("b").result == client.inspect("b/a").result == "canceled"
    assert scripted.read_prompts() == ["gate g"]


def test_lease_expires_after_client_is_killed(batch, client, scripted):
    batch.write("jobs = 1", a="gate g", b="say b")
    process = batch.spawn("--lease", f"{DEADLINE_S}s")
    scripted.wait_for_gate("g")
    process.kill()
    assert client.wait("b").result == "canceled"
    assert scripted.read_prompts() == ["gate g"]


def test_batch_continues_after_daemon_crash(batch, home, scripted):
    batch.write("jobs = 1", a="gate g", b="say b")
    process = batch.spawn()
    scripted.wait_for_gate("g")
    home.kill_daemon()
    scripted.open_gate("g")
    assert process.wait() == 0
    assert scripted.read_prompts() == ["gate g", "say b"]


def test_daemon_stop_starts_no_further_task(batch, client, scripted):
    batch.write("jobs = 1", a="ask", b="say b")
    process = batch.spawn()
    next(line for line in process.stderr if "To deny" in line)
    client.daemon_stop()
    assert process.wait() == 1
    assert not client.daemon_status().running
    assert list(batch.get_results(code=1).values()) == ["canceled", "succeeded"]
