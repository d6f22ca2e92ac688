"""Child operations, and the `limits.max_running` concurrency limit."""

import json
import shlex

import pytest

from tests.support.driver import expect_error, get_state

CANCELED = ("settled", "canceled")


@pytest.fixture
def build_cli_step(home):
    """A function that builds a script step, which runs `corral ARGUMENTS` and emits its output."""
    return lambda *arguments: "sh " + shlex.join([*home.command, *arguments, "--json"])


def test_cancel_of_parent_cancels_running_and_queued_children(
    home, client, scripted, driver, build_cli_step
):
    home.configure({"limits.max_running": 3, "stop.interrupt_grace": "50ms"})
    driver.run("unrelated")
    driver.run("parent", then=build_cli_step("wait", "running 1"))
    driver.run("running 1", "spawn stubborn", parent="parent")
    driver.run("running 2", parent="parent")
    scripted.open_gate("parent")
    for key in ("queued 1", "queued 2"):
        queued = client.run("say never", "scripted", key=key, parent="parent", wait=False)
        assert client.show(queued.agent_id).status == "queued"
    assert get_state(client.cancel("parent")) == CANCELED
    assert driver.get_live_pids() == scripted.read_agent_pids()[:1]
    assert {get_state(operation) for operation in client.ops() if operation.parent == "parent"} == {
        CANCELED
    }
    client.daemon_restart()
    for parent in ("parent", "running 1", "queued 1"):
        assert get_state(client.run("say never", "scripted", parent=parent)) == CANCELED
    assert driver.finish("unrelated").result == "succeeded"
    assert len(scripted.read_agent_pids()) == 4


def test_cancel_propagates_through_finished_children(client, driver):
    client.run("say one", "scripted", key="parent")
    client.create("scripted", key="child", parent="parent")
    driver.run("grandchild", parent="child")
    assert get_state(client.cancel("parent")) == ("settled", "succeeded")
    assert driver.get_live_pids() == []
    assert get_state(client.inspect("grandchild")) == CANCELED


def test_forced_cancel_kills_every_descendant(home, client, driver):
    home.configure({"stop.interrupt_grace": "1h"})
    for key, parent in ("parent", None), ("child", "parent"), ("grandchild", "child"):
        driver.run(key, "ignore cancel sigterm eof", parent=parent)
    assert client.cancel("parent", wait=False).outcome == "pending"
    assert get_state(client.cancel("parent", force=True)) == CANCELED
    assert driver.get_live_pids() == []


def test_cancel_of_parent_key_without_operation_cancels_children(client, driver):
    driver.run("child", parent="group")
    assert client.cancel("group").outcome == "settled"
    assert (get_state(client.inspect("child")), driver.get_live_pids()) == (CANCELED, [])


def test_successful_parent_leaves_children_running(driver):
    driver.run("parent")
    driver.run("child", parent="parent")
    assert get_state(driver.finish("parent")) == ("settled", "succeeded")
    assert driver.finish("child").result == "succeeded"


@pytest.mark.parametrize("final_step", ["exit 1", "error -32603 broken", "end refusal"])
def test_failed_parent_cancels_children(client, driver, final_step):
    driver.run("parent", then=final_step)
    driver.run("child", parent="parent")
    assert get_state(driver.finish("parent")) == ("settled", "failed")
    assert (get_state(client.inspect("child")), driver.get_live_pids()) == (CANCELED, [])


def test_cancel_of_child_does_not_affect_parent_or_siblings(client, driver):
    driver.run("parent")
    driver.run("child", parent="parent")
    driver.run("sibling", parent="parent")
    assert get_state(client.cancel("child")) == CANCELED
    assert driver.finish("sibling").result == driver.finish("parent").result == "succeeded"


def test_request_from_agent_is_child_of_its_current_operation(
    client, driver, agent_id, build_cli_step
):
    assert client.send(agent_id, "env CORRAL_AGENT").text == agent_id
    step = build_cli_step("run", "-p", "scripted", "--detach", "hold")
    child = client.send(agent_id, step, key="parent").output
    assert child["parent"] == "parent"
    client.cancel("parent")
    assert (get_state(client.inspect(child["key"])), driver.get_live_pids()) == (CANCELED, [])


@pytest.mark.parametrize("inherited_home", ["", "../home"])
def test_child_uses_parent_home_when_inherited_home_is_empty_or_relative(
    home, client, monkeypatch, inherited_home
):
    subdirectory = home.work / "below"
    subdirectory.mkdir()
    with monkeypatch.context() as patch:
        patch.setenv("CORRAL_HOME", inherited_home)
        patch.setenv("XDG_STATE_HOME", str(subdirectory))
        patch.setenv("XDG_DATA_HOME", str(subdirectory))
        argv = [*home.command, "exec", "--json", "--", "true"]
        assert client.exec(argv, key="parent", cwd=subdirectory).output["parent"] == "parent"


def test_explicit_corral_home_in_env_is_preserved(client):
    assert client.exec(["printenv", "CORRAL_HOME"], env={"CORRAL_HOME": "own"}).text == "own\n"


def test_agent_cannot_set_parent_outside_its_operation(client, build_cli_step):
    step = build_cli_step("run", "-p", "scripted", "--parent", "elsewhere", "say never")
    assert client.run(step, "scripted").output["error"]["code"] == "invalid_request"


@pytest.mark.parametrize(
    ("parent", "child", "expected_option"),
    [
        ("deny", "allow", "reject_once"),
        ("allow", "deny", "reject_once"),
        ("allow", "allow", "allow_once"),
    ],
)
def test_child_cannot_exceed_parent_permissions(client, parent, child, expected_option):
    client.run("say one", "scripted", key="parent", permissions=parent)
    client.run("say two", "scripted", key="child", parent="parent", permissions="allow")
    assert client.run("ask", "scripted", parent="child", permissions=child).text == expected_option


def test_exec_restricts_children_only_with_explicit_permissions(home, client):
    for options, expected_option in ((), "allow_once"), (("--permissions", "deny"), "reject_once"):
        parent = home.cli("exec", "--json", *options, "--", "true").json["key"]
        assert (
            client.run("ask", "scripted", parent=parent, permissions="allow").text
            == expected_option
        )


def test_agent_gains_no_permission_by_prompting_another_agent(client, build_cli_step):
    trusted_agent_id = client.create("scripted", permissions="allow").agent_id
    operation = client.run(
        build_cli_step("send", trusted_agent_id, "ask"), "scripted", permissions="deny"
    )
    assert operation.output["text"] == "reject_once"


def test_agent_cannot_grant_permission_request(client, driver, build_cli_step):
    """Otherwise any agent with a shell could bypass the default policy, `ask`."""
    driver.run("parent")
    child = client.run("ask", "scripted", parent="parent", wait=False).agent_id
    driver.wait_for_status(child, "needs_input")
    operation = client.run(build_cli_step("permit", child, "allow"), "scripted", parent="parent")
    assert operation.output["error"]["code"] == "invalid_request"
    assert client.show(child).status == "needs_input"


def test_key_cannot_be_its_own_ancestor(client):
    client.run("say one", "scripted", key="a", parent="b")
    for key, parent in ("b", "a"), ("c", "c"):
        assert (
            expect_error(client.run, "say", "scripted", key=key, parent=parent).code
            == "invalid_request"
        )


def test_turns_above_max_running_are_queued_in_order(home, client, scripted, driver):
    home.configure({"limits.max_running": 1})
    driver.run("first")
    for index in range(3):
        client.run(f"say {index}", "scripted", key=f"k{index}", wait=False)
    assert [agent.status for agent in client.ls()] == ["running", "queued", "queued", "queued"]
    assert len(scripted.read_agent_pids()) == 1
    client.cancel("first")
    client.wait("k2").check()
    assert scripted.read_prompts()[1:] == ["say 0", "say 1", "say 2"]


def test_stopped_queued_agent_never_starts(home, client, scripted, driver):
    home.configure({"limits.max_running": 1})
    driver.run("first")
    queued = client.run("say never", "scripted", key="k", wait=False).agent_id
    client.stop(queued).check()
    driver.finish("first")
    assert (get_state(client.wait("k")), len(scripted.read_agent_pids())) == (CANCELED, 1)


def test_idle_agent_does_not_count_toward_max_running(home, client, agent_id):
    home.configure({"limits.max_running": 1})
    client.send(agent_id, "say one")
    assert client.run("say two", "scripted").text == "two"


def test_parents_waiting_for_children_do_not_deadlock(home, client, driver, build_cli_step):
    home.configure({"limits.max_running": 2})
    nested_step = build_cli_step(
        "run", "-p", "scripted", build_cli_step("run", "-p", "scripted", "say deep")
    )
    for key in "ab":
        driver.run(key, then=nested_step)
    client.run("say last", "scripted", key="queued", wait=False)
    for key in "ab":
        assert json.loads(driver.finish(key).output["text"])["text"] == "deep"
    assert client.wait("queued").text == "last"


def test_agent_can_prompt_itself_only_detached(client, agent_id, build_cli_step):
    rejected = client.send(agent_id, build_cli_step("send", agent_id, "say never")).output
    assert rejected["error"]["code"] == "agent_busy"
    queued = client.send(agent_id, build_cli_step("send", agent_id, "say again", "--detach")).output
    assert client.wait(queued["key"]).text == "again"
