"""Starting, stopping and replacing the real daemon."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from corral import Client, CorralError
from corral.client import launch, pending_calls
from corral.protocol.storage.home import Home
from tests.support.home import ScratchHome
from tests.support.processes import find_processes, is_alive, read_proc_file, wait_until


def get_pids(status):
    return {process.pid for process in status.processes}


def test_concurrent_starts_create_one_daemon(home):
    processes = [home.spawn("daemon", "start", "--json") for _ in range(20)]
    outputs = {process.communicate() for process in processes}
    assert [process.returncode for process in processes] == [0] * 20
    assert len(outputs) == 1
    daemons = {pid for pid, line in find_processes(home.root).items() if "--ready-fd" in line}
    assert {os.getsid(pid) for pid in daemons} <= set(home.get_daemon_pids().values())


def test_daemon_inherits_no_secrets_descriptors_or_signals(home):
    def ignore_sigint():
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    read_end, write_end = os.pipe()
    options = {"env": {"API_KEY": "hunter2"}, "pass_fds": [write_end], "preexec_fn": ignore_sigint}
    operation = home.json("run", "-p", "scripted", "sh grep ^Sig[BI] /proc/self/status", **options)
    os.close(write_end)
    with open(read_end) as pipe:
        assert pipe.read() == ""
    masks = [int(line.split()[1], 16) for line in operation["text"].splitlines()]
    cancel_signals = 1 << signal.SIGINT - 1 | 1 << signal.SIGTERM - 1
    assert [mask & cancel_signals for mask in masks] == [0, 0]
    for pid in home.get_daemon_pids().values():
        assert b"hunter2" not in read_proc_file(pid, "environ")
        assert os.readlink(f"/proc/{pid}/cwd") == "/"
        assert os.getsid(pid) != os.getsid(0)
    assert stat.S_IMODE(Home(home).log.stat().st_mode) == 0o600


def test_daemon_starts_despite_blocked_signals_and_closed_stdio(home):
    def alter_signals_and_stdio():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        os.closerange(0, 3)

    program = f"import corral; corral.Client({str(home.path)!r}).daemon_start()"
    subprocess.run(
        [sys.executable, "-c", program], preexec_fn=alter_signals_and_stdio, check=True, timeout=60
    )
    daemon = home.get_daemon_pids()
    status = dict(
        line.split(b":", 1) for line in read_proc_file(daemon["supervisor"], "status").splitlines()
    )
    assert not int(status[b"SigIgn"], 16) & 1 << signal.SIGCHLD - 1
    os.kill(daemon["supervisor"], signal.SIGTERM)
    wait_until(lambda: not any(map(is_alive, daemon.values())), "the daemon to exit")


def test_stopped_daemon_is_reaped_by_client(client):
    daemon_pids = get_pids(client.daemon_start())
    client.daemon_stop()
    assert daemon_pids and not any(map(is_alive, daemon_pids))

    def is_our_child(pid):
        return read_proc_file(pid, "stat").rpartition(b") ")[2].split()[1:2] == [
            b"%d" % os.getpid()
        ]

    wait_until(lambda: not any(map(is_our_child, daemon_pids)), "the daemon to be reaped")


def test_status_and_stop_start_no_daemon(home, client):
    assert not client.daemon_status().running
    assert not client.daemon_stop().running
    assert not Home(home).state.exists()


def test_client_reconnects_after_daemon_crash(home, client):
    first = client.run("say one", provider="demo", key="k")
    home.kill_daemon()
    assert client.inspect("k").text == first.text == "one"


def test_waiting_call_restarts_daemon_and_gets_one_result(home, client, scripted):
    texts = []
    with ThreadPoolExecutor() as pool:
        future = pool.submit(
            client.run,
            "say one\ngate g\nsay two",
            provider="scripted",
            on_event=lambda event: texts.append(event.text if event.type == "text" else ""),
        )
        scripted.wait_for_gate("g")
        home.kill_daemon()
        scripted.open_gate("g")
        assert future.result().text == "".join(texts) == "onetwo"
    assert len(scripted.read_prompts()) == 1


def test_restart_replaces_all_processes_while_client_waits(home, client, scripted):
    waiter = home.spawn("run", "-p", "scripted", "gate g\nsay done")
    scripted.wait_for_gate("g")
    for _ in range(3):
        old_pids = get_pids(client.daemon_status())
        new_pids = get_pids(client.daemon_restart())
        assert (
            old_pids and new_pids and not old_pids & new_pids and not any(map(is_alive, old_pids))
        )
    scripted.open_gate("g")
    assert waiter.communicate()[0] == "done\n"


def test_stop_restarts_crashed_daemon_to_end_agents(home, client, scripted):
    client.run("gate g", provider="scripted", wait=False)
    scripted.wait_for_gate("g")
    home.kill_daemon()
    assert not client.daemon_stop().running
    assert not is_alive(scripted.read_agent_pids()[0])


def test_waiting_command_does_not_restart_stopped_daemon(home, client, scripted):
    waiter = home.spawn("run", "-p", "scripted", "gate g")
    scripted.wait_for_gate("g")
    client.daemon_stop()
    assert waiter.wait() == 130
    assert not client.daemon_status().running


def test_client_inside_agent_waits_and_never_starts_daemon(home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CORRAL_KEEPER", str(Home(home).keepers / "k1"))
        agent_client = Client(home)
    Home(home).create()
    with monkeypatch.context() as patch, pytest.raises(CorralError, match="outside the agent"):
        patch.setattr(pending_calls, "DOWNTIME_TIMEOUT_S", 0.3)
        agent_client.ls()
    with pytest.raises(CorralError, match="outside the agent"):
        agent_client.daemon_restart()
    assert not agent_client.daemon_status().running
    with agent_client, ThreadPoolExecutor() as pool:
        listing = pool.submit(agent_client.ls)
        home.json("daemon", "start")
        assert listing.result() == []


def test_corrupt_journal_is_reported_by_command(home):
    paths = Home(home)
    paths.create()
    paths.journal.write_bytes(b"not a database" * 100)
    assert home.json("ls", code=1)["error"]["code"] == "journal_unusable"
    log_text = home.read_daemon_log()
    assert str(paths.journal) in log_text and "Traceback" not in log_text


def test_repeated_start_failure_names_daemon_log(home, client, monkeypatch):
    failing_command = [sys.executable, "-c", "raise SystemExit('fatal error')"]
    monkeypatch.setattr(launch, "build_command", lambda *options: failing_command)
    with pytest.raises(CorralError, match=r"daemon\.log"):
        client.ls()
    assert home.read_daemon_log().count("fatal error") == launch.MAX_ATTEMPTS


def test_long_non_ascii_home_path_works(tmp_path):
    home = ScratchHome(tmp_path, "a long home é " * 12 + "end")
    try:
        assert home.json("run", "-p", "demo", "say hi")["text"] == "hi"
    finally:
        home.close()


def test_daemon_run_stays_in_foreground(home):
    foreground = home.spawn("daemon", "run")
    wait_until(lambda: foreground.pid in home.get_daemon_pids().values(), "the daemon")
    assert home.json("ls") == []
    home.json("daemon", "stop")
    assert foreground.wait() == 0
