"""Deadlines, leases and timeouts, on a clock that the test advances."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.clock import HOUR, MINUTE
from tests.support.driver import CANCELED, get_state
from tests.support.processes import wait_until

pytestmark = pytest.mark.usefixtures("embedded_daemon")
TIMED_OUT = ("settled", "timed_out")
LONG_TIMEOUTS = {"start_timeout": "1000h", "stall_timeout": "1000h"}


@pytest.mark.parametrize("limit", [{"deadline": "2001-01-01T00:00Z"}, {"timeout": 0}])
def test_past_deadline_prevents_launch(client, scripted, limit):
    expired = client.run("say late", "scripted", key="k", **limit)
    assert (*get_state(expired), expired.error.code) == (*TIMED_OUT, CANCELED)
    assert get_state(client.run("say late", "scripted", key="k")) == TIMED_OUT
    assert scripted.read_agent_pids() == client.ls(all=True) == []


def test_deadline_stops_hung_turn_and_fences_key(home, client, scripted, driver, advance_clock):
    driver.run("k", "spawn detached", timeout="10m")
    advance_clock(9 * MINUTE)
    assert get_state(client.inspect("k")) == ("pending", None)
    advance_clock(MINUTE)
    operation = client.wait("k")
    assert (*get_state(operation), operation.error.code, operation.fenced) == (
        *TIMED_OUT,
        CANCELED,
        True,
    )
    assert driver.get_live_pids() == []
    repeat = home.json("run", "-p", "scripted", "--key", "k", scripted.read_prompts()[0], code=124)
    assert repeat["repeated"] and len(scripted.read_agent_pids()) == 1


def test_deadline_expiring_during_suspend_fires_without_message(clock, driver):
    driver.run("k", timeout="10m")
    clock.jump(10 * MINUTE)
    wait_until(lambda: not driver.get_live_pids())


def test_deadline_applies_while_queued(home, client, scripted, driver, advance_clock):
    home.configure({"limits.max_running": 1})
    agent_id = driver.run("first")
    client.run("say never", "scripted", key="run", timeout="10m", wait=False)
    client.send(agent_id, "say never", key="send", timeout="10m", wait=False)
    advance_clock(10 * MINUTE)
    assert get_state(client.wait("run")) == get_state(client.wait("send")) == TIMED_OUT
    assert driver.finish("first").result == "succeeded"
    assert len(scripted.read_prompts()) == len(client.ls(all=True)) == 1


def test_deadline_during_startup_removes_agent_before_retry(
    client, scripted, driver, advance_clock
):
    scripted.set_hook("session/new", "gate g")
    client.create("scripted", key="k", creation_key="c", timeout=30, wait=False)
    scripted.wait_for_gate("g")
    scripted.set_hook("session/new")
    advance_clock(30)
    retry = client.create("scripted", creation_key="c").check()
    assert [agent.id for agent in client.ls(all=True)] == [retry.agent_id]
    assert driver.get_live_pids() == scripted.read_agent_pids()[1:]
    assert (*get_state(client.wait("k")), client.wait("k").agent_id) == (*TIMED_OUT, None)


def test_deadline_applies_during_resume(client, scripted, driver, advance_clock):
    agent_id = client.run("say one", "scripted").agent_id
    scripted.set_hook("session/load", "gate g")
    client.send(agent_id, "say never", key="k", timeout=30, wait=False)
    scripted.wait_for_gate("g")
    advance_clock(30)
    assert (*get_state(client.wait("k")), client.wait("k").delivered) == (*TIMED_OUT, False)
    assert (client.show(agent_id).status, driver.get_live_pids()) == ("stopped", [])


def test_activity_and_repeat_do_not_extend_deadline(client, scripted, driver, advance_clock):
    agent_id = driver.run("k", then="hold", timeout="10m")
    advance_clock(6 * MINUTE)
    scripted.open_gate("k")
    wait_until(lambda: driver.read_text(agent_id))
    client.run(scripted.read_prompts()[0], "scripted", key="k", timeout="10h", wait=False)
    advance_clock(4 * MINUTE)
    assert get_state(client.wait("k")) == TIMED_OUT


def test_retry_and_later_phase_do_not_extend_deadline(client, scripted, advance_clock):
    agent_id = client.create("scripted", key="phases", timeout="10m").agent_id
    scripted.set_hook("start", "exit 3")
    assert client.run("say never", "scripted", key="retry", timeout="10m").result == "failed"
    scripted.set_hook("start")
    advance_clock(10 * MINUTE)
    assert get_state(client.run("say never", "scripted", key="retry", timeout="10m")) == TIMED_OUT
    assert get_state(client.send(agent_id, "say never", key="phases", timeout="10m")) == TIMED_OUT
    assert scripted.read_prompts() == []


def test_deadline_of_finished_turn_does_not_apply_to_next_turn(
    client, driver, agent_id, advance_clock
):
    client.send(agent_id, "say one", key="first", timeout="10m")
    driver.send(agent_id, "second")
    advance_clock(20 * MINUTE)
    assert driver.finish("second").result == client.inspect("first").result == "succeeded"


@pytest.mark.parametrize("step_s", [-24 * HOUR, 24 * HOUR])
def test_wall_clock_step_does_not_move_deadline(client, driver, advance_clock, monkeypatch, step_s):
    driver.run("timeout", timeout="10m")
    driver.run("deadline", deadline=datetime.now(UTC) + timedelta(minutes=10))
    get_real_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_real_time() + step_s)
    driver.run("set after", deadline=datetime.fromtimestamp(time.time() + 10 * MINUTE, UTC))
    advance_clock(9 * MINUTE)
    assert {get_state(operation) for operation in client.ops()} == {("pending", None)}
    advance_clock(MINUTE)
    assert {get_state(client.wait(operation.key)) for operation in client.ops()} == {TIMED_OUT}


def test_maximum_time_limits_are_accepted(client):
    maximum_limits = dict.fromkeys(
        ["lease", "idle_timeout", "start_timeout", "stall_timeout"], "87600h"
    )
    assert (
        client.run("say one", "scripted", deadline="9999-12-30T00:00Z", **maximum_limits).text
        == "one"
    )


def test_expired_lease_cancels_operation(
    client, scripted, driver, advance_clock, run_in_background
):
    waiter = run_in_background(client.run, "spawn detached\ngate g", "scripted", lease="10m")
    scripted.wait_for_gate("g")
    advance_clock(10 * MINUTE)
    operation = waiter.result()
    assert (*get_state(operation), operation.error.code) == ("settled", "canceled", CANCELED)
    assert "lease" in operation.error.message
    assert driver.get_live_pids() == []


def test_start_timeout_defaults_to_one_minute(client, scripted, driver, advance_clock):
    scripted.set_hook("initialize", "gate g")
    client.run("say one", "scripted", key="k", wait=False)
    scripted.wait_for_gate("g")
    advance_clock(30)
    assert get_state(client.inspect("k")) == ("pending", None)
    advance_clock(30)
    failed = client.wait("k")
    assert (failed.error.code, failed.delivered) == ("agent_start_timeout", False)
    assert driver.get_live_pids() == client.ls(all=True) == []


def test_queue_time_does_not_count_toward_start_or_idle_timeout(
    home, client, driver, advance_clock
):
    home.configure({"limits.max_running": 1})
    driver.run("first", **LONG_TIMEOUTS)
    client.run("say one", "scripted", key="k", idle_timeout="1m", wait=False)
    advance_clock(HOUR)
    driver.finish("first").check()
    assert client.wait("k").check().text == "one"


def test_stall_timeout_defaults_to_thirty_minutes(client, scripted, driver, advance_clock):
    agent_id = driver.run("k", then="hold")
    advance_clock(29 * MINUTE)
    scripted.open_gate("k")
    wait_until(lambda: driver.read_text(agent_id))
    advance_clock(29 * MINUTE)
    assert client.show(agent_id).status == "running"
    advance_clock(MINUTE)
    operation = client.wait("k")
    assert (*get_state(operation), operation.error.code) == (*TIMED_OUT, "agent_stalled")
    assert driver.get_live_pids() == []


def test_unanswered_permission_request_is_denied_and_fails_turn(client, driver, advance_clock):
    agent_id = client.run("ask\nhold", "scripted", key="k", stall_timeout="1m", wait=False).agent_id
    driver.wait_for_status(agent_id, "needs_input")
    advance_clock(4 * MINUTE)
    assert client.show(agent_id).status == "needs_input"
    advance_clock(MINUTE)
    failed = client.wait("k")
    assert (*get_state(failed), failed.error.code) == ("settled", "failed", "permission_unanswered")
    assert failed.denied == ("scripted execute",)
    assert driver.read_text(agent_id).startswith("reject_once")


def test_idle_timeout_runs_only_while_agent_is_idle(client, scripted, driver, advance_clock):
    scripted.set_hook("initialize", "gate start")
    limits = {"idle_timeout": "10m", **LONG_TIMEOUTS}
    agent_id = client.run("gate k", "scripted", key="k", keep=True, wait=False, **limits).agent_id
    for gate in ("start", "k"):
        scripted.wait_for_gate(gate)
        advance_clock(HOUR)
        scripted.open_gate(gate)
    client.wait("k").check()
    advance_clock(9 * MINUTE)
    assert client.show(agent_id).status == "idle"
    advance_clock(MINUTE)
    driver.wait_for_status(agent_id, "stopped")
    assert driver.get_live_pids() == []
    assert (*get_state(driver.wait_until_settled("k")), client.wait("k").fenced) == (
        "settled",
        "succeeded",
        True,
    )


def test_output_resets_idle_timeout_and_ping_does_not(client, scripted, driver, advance_clock):
    ping = json.dumps({"jsonrpc": "2.0", "id": "ping", "method": "ping"})
    script = f"end\ngate talk\nsay output\ngate ping\nraw {ping}\\n"
    agent_id = client.run(script, "scripted", keep=True, idle_timeout="10m").agent_id
    advance_clock(6 * MINUTE)
    scripted.open_gate("talk")
    wait_until(lambda: driver.read_text(agent_id) == "output")
    advance_clock(6 * MINUTE)
    assert client.show(agent_id).status == "idle"
    scripted.open_gate("ping")
    wait_until(lambda: scripted.read_messages()[-1].get("error"))
    advance_clock(4 * MINUTE)
    assert client.show(agent_id).status in ("cancelling", "stopped")


def test_idle_timeout_is_capped_by_timeout(client, advance_clock):
    agent_id = client.create("scripted", idle_timeout="1h", timeout="10m").agent_id
    advance_clock(10 * MINUTE)
    assert client.show(agent_id).status in ("cancelling", "stopped")


def test_child_inherits_deadline_of_successful_parent(client, driver, advance_clock):
    driver.run("parent", timeout="10m")
    driver.run("child", parent="parent", timeout="10h")
    driver.finish("parent").check()
    advance_clock(9 * MINUTE)
    assert get_state(client.inspect("child")) == ("pending", None)
    advance_clock(MINUTE)
    assert get_state(client.wait("child")) == TIMED_OUT
    assert get_state(client.run("say never", "scripted", parent="parent")) == TIMED_OUT
    assert client.inspect("parent").result == "succeeded"
