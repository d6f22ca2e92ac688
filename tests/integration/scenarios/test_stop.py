"""Stop escalation, and the absence of processes after a stop."""

import os
import signal
import subprocess

import pytest

from tests.support.driver import get_state
from tests.support.processes import find_processes, is_alive, wait_until

IGNORE_STOP_REQUESTS = "ignore cancel sigterm eof"
SPAWN_CHILDREN = [
    f"spawn {kind}" for kind in ("stubborn", "detached", "stopped", "forker", "stdout")
]


@pytest.mark.parametrize("force", [False, True], ids=["graceful", "forced"])
@pytest.mark.parametrize("action", ["cancel", "stop"])
def test_cancel_or_stop_leaves_no_process(
    containment, home, client, scripted, driver, action, force
):
    home.configure({"stop.interrupt_grace": "50ms"})
    agent_id = driver.run("k", *SPAWN_CHILDREN, IGNORE_STOP_REQUESTS)
    assert client.show(agent_id).containment == containment
    operation = (
        client.cancel("k", force=force)
        if action == "cancel"
        else client.stop(agent_id, force=force)
    )
    assert driver.get_live_pids() == []
    assert not [
        line for line in find_processes(home.root).values() if str(scripted.state_directory) in line
    ]
    assert operation.outcome == "settled"
    assert get_state(client.wait("k")) == ("settled", "canceled")
    assert (client.show(agent_id).status, client.show(agent_id).pids) == ("stopped", ())


def test_unrelated_process_is_never_signalled(containment, client, driver):
    """The process has the agent's CORRAL_AGENT value and is in the caller's process group."""
    agent_id = driver.run("k", *SPAWN_CHILDREN)
    other_agent_id = driver.run("other")
    with subprocess.Popen(
        ["cat"], stdin=subprocess.PIPE, env={"CORRAL_AGENT": agent_id}
    ) as unrelated_process:
        assert client.cancel("k", force=True).outcome == "settled"
    assert unrelated_process.returncode == 0
    assert client.show(other_agent_id).status == "running"
    assert driver.finish("other").result == "succeeded"


def test_successful_run_leaves_no_descendant(containment, home, client, driver):
    home.configure({"stop.interrupt_grace": "50ms"})
    operation = client.run("\n".join([*SPAWN_CHILDREN, "say done"]), "scripted")
    assert (*get_state(operation), operation.text) == ("settled", "succeeded", "done")
    assert driver.get_live_pids() == []


def test_exit_is_detected_while_descendant_holds_stdout(containment, home, client, driver):
    home.configure({"stop.interrupt_grace": "50ms"})
    failed = client.run("spawn stdout\nspawn stubborn\nexit 0", "scripted")
    assert (*get_state(failed), failed.error.code) == ("settled", "failed", "agent_exited")
    assert driver.get_live_pids() == []


def test_descendants_are_killed_when_idle_agent_dies(home, client, scripted, driver):
    home.configure({"stop.interrupt_grace": "50ms"})
    agent_id = client.run("spawn detached", "scripted", keep=True).agent_id
    os.kill(scripted.read_agent_pids()[0], signal.SIGKILL)
    driver.wait_for_status(agent_id, "stopped")
    assert driver.get_live_pids() == []
    assert client.send(agent_id, "say again").text == "again"


def test_stop_of_idle_agent_closes_stdin_first(home, client, scripted, agent_id):
    home.configure({"stop.interrupt_grace": "1h"})
    scripted.set_hook("eof", "sh touch saved")
    client.stop(agent_id).check()
    assert (home.work / "saved").exists()
    assert scripted.read_sigterm_pids() == []


def test_cancel_reports_stop_level_and_force_escalates_it(
    home, client, scripted, driver, run_in_background
):
    home.configure({"stop.interrupt_grace": "1h"})
    agent_id = driver.run(
        "k", "spawn stubborn", IGNORE_STOP_REQUESTS, then="say final output\ngate never"
    )
    graceful_cancel = run_in_background(client.cancel, "k")
    agent = driver.wait_for_status(agent_id, "cancelling")
    assert (agent.rung, list(agent.pids)) == ("ask", driver.get_live_pids())
    scripted.open_gate("k")
    wait_until(lambda: driver.read_text(agent_id) == "final output")
    assert get_state(client.inspect("k")) == ("pending", "canceled")
    assert get_state(client.cancel("k", force=True)) == ("settled", "canceled")
    assert get_state(graceful_cancel.result()) == ("settled", "canceled")
    assert scripted.read_sigterm_pids() == driver.get_live_pids() == []


def test_second_stop_level_sends_sigterm_and_force_escalates_it(home, client, scripted, driver):
    home.configure({"stop.interrupt_grace": 0, "stop.terminate_grace": "1h"})
    agent_id = driver.run("k", "spawn detached", IGNORE_STOP_REQUESTS)
    client.stop(agent_id, key="graceful", wait=False)
    wait_until(lambda: scripted.read_sigterm_pids() and not is_alive(scripted.read_child_pids()[0]))
    wait_until(lambda: client.show(agent_id).rung == "terminate")
    assert list(client.show(agent_id).pids) == scripted.read_agent_pids()
    client.stop(agent_id, force=True).check()
    client.wait("graceful").check()
    assert driver.get_live_pids() == []


def test_stop_does_not_wait_for_grace_period_after_exit(home, client, scripted, driver):
    home.configure({"stop.interrupt_grace": "1h", "stop.terminate_grace": "1h"})
    driver.run("k")
    assert get_state(client.cancel("k")) == ("settled", "canceled")
    assert scripted.read_sigterm_pids() == []


@pytest.mark.parametrize("action", ["interrupt", "stop"])
def test_stop_or_interrupt_cancels_pending_permission_request(
    home, client, driver, agent_id, action
):
    home.configure({"stop.interrupt_grace": "1h"})
    client.send(agent_id, "ask", key="k", wait=False)
    driver.wait_for_status(agent_id, "needs_input")
    getattr(client, action)(agent_id).check()
    assert get_state(client.wait("k")) == ("settled", "canceled")
    assert driver.read_text(agent_id) == "cancelled"
    assert client.show(agent_id).questions == ()


def test_cancel_is_not_blocked_by_agents_that_flood_stdout_or_ignore_stdin(
    client, scripted, driver, agent_id
):
    client.send(agent_id, "ignore stdin")
    client.send(agent_id, "x" * 5_000_000, key="unread", wait=False)
    driver.run("flood", then="flood")
    driver.run("k")
    scripted.open_gate("flood")
    assert get_state(client.cancel("k")) == ("settled", "canceled")
    for key in ("flood", "unread"):
        assert client.inspect(key).outcome == "pending"
        client.cancel(key, force=True)
        assert get_state(driver.wait_until_settled(key)) == ("settled", "canceled")
    assert driver.get_live_pids() == []


def test_reading_stopped_agent_starts_no_process(client, scripted):
    agent_id = client.run("say one", "scripted", key="k").agent_id
    client.daemon_restart()
    assert client.show(agent_id).status == client.ls()[0].status == "stopped"
    assert list(client.events(agent_id, follow=True)) == client.logs(agent_id) != []
    assert client.inspect("k").text == client.wait("k").text == "one"
    client.interrupt(agent_id).check()
    client.stop(agent_id).check()
    assert len(scripted.read_agent_pids()) == 1


def test_archive_stops_and_hides_agent_until_next_send(client, driver, agent_id):
    driver.send(agent_id, "k", "spawn detached")
    client.archive(agent_id).check()
    assert driver.get_live_pids() == client.ls() == []
    assert get_state(client.wait("k")) == ("settled", "canceled")
    client.daemon_restart()
    assert [agent.status for agent in client.ls(all=True)] == ["archived"]
    assert "gate k" in client.send(agent_id, "history").text
    assert [agent.status for agent in client.ls()] == ["idle"]
