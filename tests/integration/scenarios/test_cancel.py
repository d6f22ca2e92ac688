"""Cancellation is permanent, in every stage of an operation."""

import pytest

from corral import Client
from tests.support.driver import CANCELED, get_state
from tests.support.processes import is_alive, wait_until


def test_cancel_before_request_fences_key_across_crash(home, client, scripted, driver, agent_id):
    assert get_state(client.cancel("k")) == ("settled", "canceled")
    for _ in range(2):
        with Client(home) as new_client:
            for operation in (
                new_client.run("say late", "scripted", key="k"),
                new_client.create("scripted", key="k"),
                new_client.send(agent_id, "say late", key="k"),
                new_client.stop(agent_id, key="k"),
            ):
                assert (*get_state(operation), operation.error.code) == (
                    "settled",
                    "canceled",
                    CANCELED,
                )
        driver.kill_daemon()
    assert client.send(agent_id, "say other", key="other").text == "other"
    assert (len(scripted.read_agent_pids()), scripted.read_prompts()) == (1, ["say other"])


@pytest.mark.parametrize("stage", ["start", "initialize", "session/new"])
def test_cancel_during_create_leaves_no_agent(client, scripted, driver, run_in_background, stage):
    scripted.set_hook(stage, "ignore sigterm eof", "spawn detached", "gate g")
    waiter = run_in_background(client.create, "scripted", key="k", creation_key="c")
    scripted.wait_for_gate("g")
    client.cancel("k", wait=False)
    assert client.ls(all=True) == []
    scripted.open_gate("g")
    assert (waiter.result().result, waiter.result().error.code) == ("canceled", CANCELED)
    operation = client.inspect("k", creation_key="c")
    assert (*get_state(operation), operation.agent_id) == ("settled", "canceled", None)
    assert client.ls(all=True) == driver.get_live_pids() == []


def test_new_key_reuses_creation_key_of_canceled_create(client, scripted):
    scripted.set_hook("session/new", "gate g")
    client.create("scripted", key="k", creation_key="c", wait=False)
    scripted.wait_for_gate("g")
    client.cancel("k")
    scripted.open_gate("g")
    agent_id = client.create("scripted", key="fresh", creation_key="c").check().agent_id
    assert client.create("scripted", key="further", creation_key="c").agent_id == agent_id
    assert client.create("scripted", key="k", creation_key="c").result == "canceled"
    assert [agent.id for agent in client.ls(all=True)] == [agent_id]
    assert len(scripted.read_agent_pids()) == 2


def test_cancel_terminates_slow_login_shell(home, client, scripted):
    profile = 'sleep 600 & echo $$ $! > pids.new; mv pids.new pids; wait; exec "$@"'
    home.add_provider("login", ["sh", "-c", profile, "sh", *scripted.command])
    client.run("say late", "login", key="k", wait=False)
    wait_until((home.work / "pids").exists)
    assert get_state(client.cancel("k")) == ("settled", "canceled")
    assert not any(is_alive(int(pid)) for pid in (home.work / "pids").read_text().split())
    assert scripted.read_agent_pids() == []


@pytest.mark.parametrize("method_name", ["run", "create"])
def test_cancel_racing_with_launch_leaves_no_process(client, driver, method_name):
    """Each cancel follows its request after `round_trip_count` calls, to vary the timing."""
    for round_trip_count in (0, 1, 2, 4, 8, 16, 32, 64, 128):
        prompt = ["hold"] if method_name == "run" else []
        getattr(client, method_name)(*prompt, "scripted", key=f"k{round_trip_count}", wait=False)
        for _ in range(round_trip_count):
            client.inspect(f"k{round_trip_count}")
        assert client.cancel(f"k{round_trip_count}").outcome == "settled"
        assert driver.get_live_pids() == []
    assert {(agent.status, agent.pids) for agent in client.ls()} <= {("stopped", ())}


def test_cancel_before_prompt_acknowledgement_stays_pending(
    home, client, scripted, driver, agent_id
):
    home.configure({"stop.interrupt_grace": "1h"})
    scripted.set_hook("session/prompt", "ignore cancel", "gate g")
    client.send(agent_id, "say one", key="k", wait=False)
    scripted.wait_for_gate("g")
    assert get_state(client.cancel("k", wait=False)) == ("pending", "canceled")
    wait_until(lambda: scripted.read_messages("session/cancel"))
    assert client.send(agent_id, "say one", key="k", wait=False).outcome == "pending"
    scripted.set_hook("session/prompt")
    scripted.open_gate("g")
    assert get_state(client.wait("k")) == ("settled", "canceled")
    assert driver.get_live_pids() == []
    assert client.send(agent_id, "say one", key="k").error.code == CANCELED
    assert client.send(agent_id, "say two").text == "two"
    assert scripted.read_prompts() == ["say one", "say two"]


def test_cancel_after_completion_keeps_result_and_stops_idle_process(client, driver, agent_id):
    canceled = client.cancel("create")
    assert (*get_state(canceled), canceled.fenced) == ("settled", "succeeded", True)
    assert (client.show(agent_id).status, driver.get_live_pids()) == ("stopped", [])
    assert client.send(agent_id, "say late", key="create").error.code == CANCELED
    assert client.inspect("create").result == "succeeded"
    assert client.send(agent_id, "say one").text == "one"


def test_late_cancel_does_not_stop_process_used_by_another_key(client, scripted, driver, agent_id):
    client.send(agent_id, "say one", key="old")
    driver.send(agent_id, "new")
    assert get_state(client.cancel("old", force=True)) == ("settled", "succeeded")
    assert driver.finish("new").result == "succeeded"
    client.cancel("create")
    assert driver.get_live_pids() == scripted.read_agent_pids() == list(client.show(agent_id).pids)
    assert scripted.read_messages("session/cancel") == []


def test_cancel_of_queued_send_only_dequeues_it(client, scripted, driver, agent_id):
    driver.send(agent_id, "first")
    client.send(agent_id, "say never", key="queued", wait=False)
    client.send(agent_id, "say last", key="last", wait=False)
    canceled = client.cancel("queued")
    assert (*get_state(canceled), canceled.delivered) == ("settled", "canceled", False)
    assert driver.finish("first").result == "succeeded"
    assert client.wait("last").text == "last"
    assert scripted.read_prompts()[1:] == ["say last"]
    assert len(scripted.read_agent_pids()) == 1


def test_cancel_of_key_with_duplicate_message_id_does_not_abort_turn(client, driver, agent_id):
    driver.send(agent_id, "k", message_id="m")
    client.send(agent_id, "gate k\nsay done", key="joiner", message_id="m", wait=False)
    assert get_state(client.cancel("joiner")) == ("settled", "canceled")
    assert driver.finish("k").result == "succeeded"
