"""Interrupting a turn, and the agent's state for the next prompt."""

import json

import pytest

from tests.support.driver import CANCELED, get_state
from tests.support.processes import is_alive, wait_until


@pytest.fixture
def long_interrupt_grace(home):
    home.configure({"stop.interrupt_grace": "1h"})


def test_agent_that_honors_interrupt_keeps_its_process(
    long_interrupt_grace, client, scripted, driver, agent_id
):
    driver.send(agent_id, "k", "spawn detached")
    assert list(client.interrupt(agent_id).check().left_running) == scripted.read_child_pids()
    assert get_state(client.wait("k")) == ("settled", "canceled")
    assert client.show(agent_id).status == "idle"
    assert client.send(agent_id, "say next").text == "next"
    assert len(scripted.read_agent_pids()) == 1


def test_agent_that_ignores_interrupt_is_killed_and_resumed(
    home, client, scripted, driver, agent_id
):
    home.configure({"stop.interrupt_grace": "50ms"})
    client.send(agent_id, "say one")
    driver.send(agent_id, "k", "open-tool build", "spawn stubborn", "ignore cancel sigterm eof")
    client.interrupt(agent_id).check()
    assert driver.get_live_pids() == []
    assert get_state(client.wait("k")) == ("settled", "canceled")
    history = client.send(agent_id, "history").text
    assert json.loads(history) == scripted.read_prompts()[:2]
    assert len(scripted.read_agent_pids()) == 2
    assert driver.read_text(agent_id) == "one" + history
    tool_results = [event for event in client.logs(agent_id) if event.type == "tool_result"]
    assert [(event.title, event.status) for event in tool_results] == [("build", "canceled")]


def test_acknowledged_interrupt_stays_pending_until_turn_ends(
    long_interrupt_grace, client, scripted, driver, agent_id
):
    scripted.set_hook("session/cancel", "say stopping now")
    driver.send(agent_id, "k", "ignore cancel")
    client.interrupt(agent_id, key="interrupt", wait=False)
    wait_until(lambda: "stopping now" in driver.read_text(agent_id))
    assert client.show(agent_id).status == "cancelling"
    assert client.inspect("interrupt").outcome == client.inspect("k").outcome == "pending"
    assert get_state(driver.finish("k")) == ("settled", "canceled")
    client.wait("interrupt").check()


def test_interrupt_reported_as_error_is_still_canceled(
    long_interrupt_grace, client, scripted, driver, agent_id
):
    driver.send(agent_id, "k", "ignore cancel", then="error -32603 The request was aborted")
    client.interrupt(agent_id, wait=False)
    wait_until(lambda: scripted.read_messages("session/cancel"))
    operation = driver.finish("k")
    assert (*get_state(operation), operation.error.code) == ("settled", "canceled", CANCELED)


def test_forced_interrupt_starts_at_sigkill(long_interrupt_grace, client, driver, agent_id):
    driver.send(agent_id, "k", "ignore cancel sigterm eof")
    client.interrupt(agent_id, force=True, key="interrupt", wait=False)
    driver.wait_until_settled("interrupt").check()
    assert driver.get_live_pids() == []


def test_late_response_to_old_turn_does_not_end_newer_turn(client, scripted, driver, agent_id):
    client.send(agent_id, "say one")
    old_request_id = scripted.read_messages("session/prompt")[0]["id"]
    late_response = json.dumps(
        {"jsonrpc": "2.0", "id": old_request_id, "result": {"stopReason": "cancelled"}}
    )
    operation = client.send(agent_id, f"raw {late_response}\\n\nsay two")
    assert (operation.result, operation.text) == ("succeeded", "two")


def test_failed_resume_reports_agent_cannot_resume(client, scripted, driver):
    agent_id = client.run("say one", "scripted").agent_id
    for stage, step in ("start", "forget"), ("session/load", "error -32002 No such session"):
        scripted.set_hook(stage, step)
        failed = client.send(agent_id, "say two")
        assert (failed.error.code, failed.delivered) == ("agent_cannot_resume", False)
        scripted.set_hook(stage)
    assert len(scripted.read_messages("session/new")) == len(scripted.read_prompts()) == 1
    assert driver.get_live_pids() == []
    assert client.send(agent_id, "history").text == '["say one"]'


def test_busy_agent_queues_prompts_in_order(client, scripted, driver, agent_id):
    driver.send(agent_id, "k")
    for index in range(5):
        assert not client.send(agent_id, f"say {index}", key=f"k{index}", wait=False).delivered
    assert len(scripted.read_prompts()) == 1
    scripted.open_gate("k")
    assert [client.wait(f"k{index}").text for index in range(5)] == list("01234")
    assert driver.read_text(agent_id) == "done01234"


def test_busy_fail_rejects_send_and_allows_retry(home, client, driver, agent_id):
    driver.send(agent_id, "k")
    busy = home.json("send", agent_id, "say next", "--busy", "fail", "--key", "next", code=1)
    assert (busy["error"]["code"], busy["delivered"]) == ("agent_busy", False)
    assert driver.finish("k").result == "succeeded"
    assert client.send(agent_id, "say next", busy="fail", key="next").text == "next"


@pytest.mark.parametrize(("steps", "process_count"), [([], 1), (["ignore cancel"], 2)])
def test_busy_interrupt_cancels_active_turn(
    client, scripted, driver, agent_id, steps, process_count
):
    driver.send(agent_id, "k", *steps)
    assert client.send(agent_id, "say next", busy="interrupt").text == "next"
    assert get_state(client.inspect("k")) == ("settled", "canceled")
    assert [is_alive(pid) for pid in scripted.read_agent_pids()] == [False, True][-process_count:]


def test_interrupt_keeps_queued_prompts_and_stop_cancels_them(client, scripted, driver, agent_id):
    driver.send(agent_id, "first")
    client.send(agent_id, "gate second", key="second", wait=False)
    client.send(agent_id, "say never", key="third", wait=False)
    client.interrupt(agent_id).check()
    scripted.wait_for_gate("second")
    client.stop(agent_id).check()
    assert [client.wait(key).result for key in ("first", "second", "third")] == ["canceled"] * 3
    assert (len(scripted.read_prompts()), driver.get_live_pids()) == (2, [])
