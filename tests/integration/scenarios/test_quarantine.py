"""An agent whose kill is unconfirmed is quarantined, and never reported as stopped."""

import pytest

from tests.support.driver import get_state
from tests.support.processes import is_alive


@pytest.fixture(autouse=True)
def _short_grace_periods(home):
    home.configure({f"stop.{level}_grace": "20ms" for level in ("interrupt", "terminate", "kill")})


@pytest.mark.parametrize("action", ["cancel", "interrupt", "stop"])
def test_unkillable_agent_is_quarantined_until_it_exits(
    client, scripted, driver, agent_id, process_holder, action
):
    driver.send(agent_id, "k", "ignore cancel")
    (pid,) = scripted.read_agent_pids()
    process_holder.make_unkillable(pid)
    key = getattr(client, action)("k" if action == "cancel" else agent_id, wait=False).key
    assert driver.wait_for_status(agent_id, "quarantined").pids == (pid,)
    rejected = client.send(agent_id, "say next", key="next")
    assert (rejected.error.code, rejected.delivered) == ("agent_quarantined", False)
    assert client.inspect("k").outcome == client.inspect(key).outcome == "pending"
    assert scripted.read_agent_pids() == driver.get_live_pids() == [pid]
    process_holder.release()
    assert get_state(driver.wait_until_settled("k")) == ("settled", "canceled")
    assert driver.wait_until_settled(key).outcome == "settled"
    assert client.show(agent_id).status == "stopped"
    assert client.send(agent_id, "say next", key="next").text == "next"


def test_unkillable_descendant_does_not_block_callers(
    containment, home, client, scripted, driver, run_in_background, process_holder
):
    waiter = run_in_background(client.run, "spawn detached\ngate g", "scripted", key="k")
    scripted.wait_for_gate("g")
    process_holder.make_unkillable(scripted.read_child_pids()[0])
    assert home.json("cancel", "k", code=5)["outcome"] == "pending"
    assert get_state(waiter.result()) == ("pending", "canceled")
    assert client.run("say other", "scripted").text == "other"
    process_holder.release()
    assert get_state(driver.wait_until_settled("k")) == ("settled", "canceled")
    assert driver.get_live_pids() == []


def test_quarantine_survives_crash(client, scripted, driver, agent_id, process_holder):
    process_holder.make_unkillable(scripted.read_agent_pids()[0])
    client.stop(agent_id, key="stop", wait=False)
    driver.wait_for_status(agent_id, "quarantined")
    driver.kill_daemon()
    assert client.send(agent_id, "say next").error.code == "agent_quarantined"
    assert client.show(agent_id).status == "quarantined"
    assert len(scripted.read_agent_pids()) == 1
    process_holder.release()
    driver.wait_until_settled("stop").check()
    assert client.send(agent_id, "say next").text == "next"


def test_daemon_stop_fails_while_process_exit_is_unconfirmed(
    home, client, scripted, driver, process_holder
):
    driver.run("k")
    process_holder.make_unkillable(scripted.read_agent_pids()[0])
    status = home.json("daemon", "stop", code=5)
    assert status["running"] and "k" in status["unconfirmed"]
    assert is_alive(scripted.read_agent_pids()[0])
    assert client.run("say other", "scripted").text == "other"
    process_holder.release()
    driver.wait_until_settled("k")
    assert not client.daemon_stop().running
