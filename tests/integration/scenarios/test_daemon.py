"""Daemon stop and restart, and start-up with stale or corrupt files."""

import contextlib
import sqlite3

import pytest

from corral.protocol.storage.home import Home
from tests.support.driver import expect_error, get_state
from tests.support.processes import find_processes, is_alive, wait_until


def test_daemon_stop_cancels_running_and_queued_turns(home, client, scripted, driver, agent_id):
    home.configure({"limits.max_running": 1, "stop.interrupt_grace": "50ms"})
    driver.run("running", "spawn stubborn", "ignore cancel sigterm eof")
    client.run("say never", "scripted", key="queued", wait=False)
    client.send(agent_id, "say never", key="sent", wait=False)
    assert not client.daemon_stop().running
    assert driver.get_live_pids() == []
    wait_until(lambda: not find_processes(home.root), "the keepers to exit")
    for key in ("running", "queued", "sent"):
        assert get_state(client.inspect(key)) == ("settled", "canceled")
    assert len(scripted.read_prompts()) == 1
    assert client.send(agent_id, "say again").text == "again"


def test_agent_that_finishes_starting_during_shutdown_is_never_listed(
    home, client, scripted, driver, run_in_background
):
    home.configure({"stop.terminate_grace": "1h"})
    scripted.set_hook(
        "session/new", "ignore sigterm eof", "gate g", 'end _ {"sessionId": "s"}', "exit 0"
    )
    client.create("scripted", key="k", wait=False)
    scripted.wait_for_gate("g")
    stop_future = run_in_background(client.daemon_stop)
    wait_until(scripted.read_sigterm_pids)
    assert client.ls(all=True) == []
    scripted.open_gate("g")
    assert not stop_future.result().running
    assert driver.get_live_pids() == client.ls(all=True) == []
    assert (client.inspect("k").result, client.inspect("k").agent_id) == ("canceled", None)


def test_daemon_restart_keeps_agents_running(home, client, scripted, driver, agent_id):
    driver.run("k", "say one")
    agents_before, old_pids = client.ls(), driver.get_daemon_pids().values()
    home.json("daemon", "restart")
    assert not any(map(is_alive, old_pids))
    assert client.ls() == agents_before
    assert driver.finish("k").text == "onedone"
    assert client.send(agent_id, "say two").text == "two"
    assert len(scripted.read_agent_pids()) == 2


def test_daemon_starts_despite_stale_sockets_and_locks(home, client, driver):
    client.run("say one", "scripted", key="k")
    driver.kill_daemon()
    paths = Home(home)
    assert list(paths.run.glob("*.sock")) and list(paths.run.glob("*.lock"))
    assert home.json("daemon", "status") == {"running": False, "processes": []}
    assert client.inspect("k").text == "one"
    driver.kill_daemon()
    for stale_path in (*paths.run.glob("*.sock"), *paths.run.glob("*.lock"), paths.processes):
        stale_path.unlink()
        stale_path.write_text("1\n")
    assert client.run("say two", "scripted").text == "two"


def make_sql_mutator(statement):
    def mutate(path):
        with contextlib.closing(sqlite3.connect(path)) as journal:
            journal.execute(statement)

    return mutate


def make_byte_mutator(start, stop):
    def mutate(path):
        content = path.read_bytes()
        path.write_bytes(content[:start] + b"\xff" * (stop - start) + content[stop:])

    return mutate


@pytest.mark.parametrize(
    ("corrupt", "expected_cause"),
    [
        pytest.param(make_byte_mutator(0, 100), "damaged", id="header"),
        pytest.param(make_byte_mutator(4096, 8192), "damaged", id="page"),
        pytest.param(
            lambda path: path.write_bytes(path.read_bytes()[:6000]), "damaged", id="truncated"
        ),
        pytest.param(make_sql_mutator("PRAGMA user_version = 999"), "newer", id="newer"),
        pytest.param(
            make_sql_mutator("PRAGMA application_id = 1"), "another program", id="foreign"
        ),
    ],
)
def test_unusable_journal_is_reported_by_path_and_not_modified(
    home, client, corrupt, expected_cause
):
    client.cancel("k")
    client.daemon_stop()
    journal = Home(home).journal
    original_bytes = journal.read_bytes()
    corrupt(journal)
    corrupt_bytes = journal.read_bytes()
    error = expect_error(client.run, "say never", "scripted", key="k")
    assert error.code == "journal_unusable"
    assert str(journal) in error.message and expected_cause in error.message
    assert journal.read_bytes() == corrupt_bytes
    journal.write_bytes(original_bytes)
    assert client.inspect("k").fenced
