"""At-most-once execution: keys, creation keys, message ids and phases."""

import threading

import pytest

from corral import Client
from tests.support.driver import CONFLICT, expect_error, get_state
from tests.support.processes import wait_until


def test_fifty_concurrent_repeats_launch_one_agent(home, client, scripted, run_in_background):
    client.daemon_start()
    barrier = threading.Barrier(50)

    def run_request():
        with Client(home) as thread_client:
            barrier.wait()
            return thread_client.run("gate g\nsay done", "scripted", key="k")

    futures = [run_in_background(run_request) for _ in range(50)]
    scripted.wait_for_gate("g")
    scripted.open_gate("g")
    results = [future.result() for future in futures]
    assert {(*get_state(operation), operation.text) for operation in results} == {
        ("settled", "succeeded", "done")
    }
    assert {operation.agent_id for operation in results} == {agent.id for agent in client.ls()}
    assert sum(not operation.repeated for operation in results) == 1
    assert len(scripted.read_agent_pids()) == len(scripted.read_prompts()) == 1


def test_same_key_with_different_request_is_conflict(home, client, scripted, agent_id):
    request = {"prompt": "say one", "provider": "scripted", "key": "k"}
    client.run(**request).check()
    for _ in range(2):
        for changed_fields in (
            {"prompt": "say two"},
            {"provider": "demo"},
            {"cwd": home.root},
            {"permissions": "allow"},
        ):
            assert expect_error(client.run, **request | changed_fields).code == CONFLICT
        assert expect_error(client.create, "scripted", key="k").code == CONFLICT
        assert expect_error(client.send, agent_id, "say one", key="k").code == CONFLICT
        assert expect_error(client.stop, agent_id, key="k").code == CONFLICT
        client.daemon_restart()
    output = home.json("run", "-p", "scripted", "--key", "k", "say two", code=4)
    assert list(output) == ["error"] and output["error"]["code"] == CONFLICT
    assert scripted.read_prompts() == ["say one"]
    assert client.show(agent_id).status == "idle"


def test_wait_limits_and_inherited_environment_do_not_affect_fingerprint(
    home, client, scripted, monkeypatch
):
    (home.root / "link").symlink_to(home.work)
    first = client.run("say one", "scripted", key="k")
    monkeypatch.setenv("A", "b")
    ignored_options = {"timeout": 0, "wait": False, "cwd": home.root / "link"}
    repeated = client.run("say one", "scripted", key="k", **ignored_options)
    assert (first.repeated, repeated.repeated) == (False, True)
    assert (*get_state(repeated), repeated.text) == ("settled", "succeeded", "one")
    assert len(scripted.read_agent_pids()) == 1


def test_creation_key_creates_one_agent_across_keys(home, client, scripted, run_in_background):
    scripted.set_hook("initialize", "gate g")
    futures = [run_in_background(client.create, "scripted", creation_key="c") for _ in range(5)]
    scripted.wait_for_gate("g")
    wait_until(lambda: len(client.ops()) == 5)
    assert expect_error(client.create, "demo", creation_key="c").code == CONFLICT
    scripted.open_gate("g")
    (agent_id,) = {future.result().check().agent_id for future in futures}
    client.daemon_restart()
    assert client.create("scripted", creation_key="c").agent_id == agent_id
    assert client.inspect("never used", creation_key="c").agent_id == agent_id
    assert expect_error(client.create, "scripted", creation_key="c", cwd=home.root).code == CONFLICT
    assert len(scripted.read_agent_pids()) == len(client.ls()) == 1


def test_message_id_delivers_one_prompt_across_keys(client, scripted, agent_id, run_in_background):
    prompt = "gate g\nsay done"
    futures = [run_in_background(client.send, agent_id, prompt, message_id="m") for _ in range(5)]
    scripted.wait_for_gate("g")
    assert expect_error(client.send, agent_id, "say other", message_id="m").code == CONFLICT
    scripted.open_gate("g")
    assert {future.result().check().text for future in futures} == {"done"}
    client.daemon_restart()
    repeated = client.send(agent_id, prompt, message_id="m")
    assert (repeated.text, repeated.repeated) == ("done", True)
    assert expect_error(client.send, agent_id, "say other", message_id="m").code == CONFLICT
    assert scripted.read_prompts() == [prompt]


def test_message_id_is_scoped_to_agent(client, agent_id):
    other_agent_id = client.create("scripted").agent_id
    assert client.send(agent_id, "say one", message_id="m").text == "one"
    assert client.send(other_agent_id, "say two", message_id="m").text == "two"


@pytest.mark.parametrize("action", ["interrupt", "stop", "archive"])
def test_control_request_runs_once_and_conflicts_on_other_agent(client, driver, agent_id, action):
    send_control_request = getattr(client, action)
    other_agent_id = client.create("scripted").agent_id
    send_control_request(agent_id, key="control").check()
    driver.send(agent_id, "later")
    for _ in range(2):
        assert send_control_request(agent_id, key="control").check().repeated
        assert expect_error(send_control_request, other_agent_id, key="control").code == CONFLICT
        client.daemon_restart()
    assert driver.finish("later").result == "succeeded"
    assert [agent.status for agent in client.ls()] == ["idle", "idle"]


def test_key_stores_one_receipt_per_phase_kind(client, scripted, agent_id):
    sent = client.send(agent_id, "say one", key="create")
    assert (sent.phases, sent.result, sent.text) == (("create", "send"), "succeeded", "one")
    assert client.create("scripted", key="create").agent_id == agent_id
    assert client.send(agent_id, "say one", key="create").repeated
    assert expect_error(client.send, agent_id, "say two", key="create").code == CONFLICT
    assert expect_error(client.run, "say one", "scripted", key="create").code == CONFLICT
    assert len(scripted.read_agent_pids()) == len(scripted.read_prompts()) == 1


def test_result_comes_from_first_unsuccessful_phase(client, agent_id):
    client.send(agent_id, "error -32603 broken", key="k")
    created = client.create("scripted", key="k")
    assert (created.phases, created.result) == (("send", "create"), "failed")
    assert "broken" in created.error.message


def test_phases_of_one_key_run_in_order_while_other_keys_proceed(client, scripted):
    scripted.set_hook("session/new", "gate g")
    agent_id = client.create("scripted", key="k", wait=False).agent_id
    scripted.wait_for_gate("g")
    assert client.send(agent_id, "say second", key="k", wait=False).outcome == "pending"
    scripted.set_hook("session/new")
    assert client.run("say other", "scripted").text == "other"
    assert scripted.read_prompts() == ["say other"]
    scripted.open_gate("g")
    operation = client.wait("k")
    assert (operation.phases, operation.result, operation.text) == (
        ("create", "send"),
        "succeeded",
        "second",
    )


def test_repeat_returns_result_after_cwd_is_removed(home, client, scripted):
    directory = home.work / "brief"
    directory.mkdir()
    first = client.run("say one", "scripted", key="k", cwd=directory)
    directory.rmdir()
    arguments = ("run", "-p", "scripted", "--cwd", "brief", "say one", "--key")
    repeated = home.json(*arguments, "k")
    assert (repeated["agent_id"], repeated["text"], repeated["repeated"]) == (
        first.agent_id,
        "one",
        True,
    )
    assert "no directory" in home.json(*arguments, "new", code=2)["error"]["message"]
    assert scripted.read_prompts() == ["say one"]


def test_key_that_failed_before_delivery_runs_again(client, scripted):
    scripted.set_hook("initialize", "exit 3")
    failed = client.run("say one", "scripted", key="k")
    assert (*get_state(failed), failed.delivered, failed.agent_id) == (
        "settled",
        "failed",
        False,
        None,
    )
    assert client.ls(all=True) == []
    scripted.set_hook("initialize")
    retried = client.run("say one", "scripted", key="k")
    assert (retried.result, retried.text, retried.repeated) == ("succeeded", "one", False)
    assert scripted.read_prompts() == ["say one"]


def test_send_that_fails_before_delivery_leaves_no_receipt(client, scripted, agent_id):
    client.stop(agent_id)
    scripted.set_hook("start", "exit 3")
    for key in ("same", "old"):
        failed = client.send(agent_id, f"say {key}", key=key, message_id=f"m-{key}")
        assert (*get_state(failed), failed.delivered) == ("settled", "failed", False)
    scripted.set_hook("start")
    assert client.send(agent_id, "say same", key="same", message_id="m-same").text == "same"
    assert client.send(agent_id, "say old", key="fresh", message_id="m-old").text == "old"
    assert scripted.read_prompts() == ["say same", "say old"]


def test_failure_after_delivery_is_final(home, client, scripted):
    first = client.run("error -32603 broken", "scripted", key="k")
    repeated = home.json("run", "-p", "scripted", "--key", "k", "error -32603 broken", code=1)
    assert (first.result, first.delivered) == ("failed", True)
    assert (repeated["result"], repeated["repeated"]) == ("failed", True)
    assert len(scripted.read_prompts()) == 1


def test_unused_key_is_settled_and_wait_reports_key_not_found(home, client):
    assert get_state(client.inspect("k")) == ("settled", None)
    assert home.json("wait", "k", code=2)["error"]["code"] == "key_not_found"
    assert client.ops() == []
    assert client.run("say one", "scripted", key="k").text == "one"


def test_arbitrary_strings_are_distinct_keys(client):
    keys = [
        "k",
        "K",
        "k ",
        "a/b/../c",
        "'; DROP TABLE x; --",
        "\u00e9",
        "e\u0301",
        "k\0",
        "x" * 512,
    ]
    for key in keys[::2]:
        client.cancel(key)
    assert [client.inspect(key).fenced for key in keys] == [key in keys[::2] for key in keys]
