"""`--delegate`: the caller is an agent that corral runs."""

import json
import shlex

import pytest

from tests.support.driver import CONFLICT, Driver, expect_error, get_state
from tests.support.processes import wait_until


@pytest.fixture
def driver(client, scripted):
    return Driver(client, scripted)


def test_caller_can_access_only_its_descendants(driver, connect_as_agent, client, scripted):
    parent = connect_as_agent(driver.run("parent", delegate=True))
    driver.run("unrelated")
    task = {"prompt": "gate c", "delegate": True}
    child, sibling = parent.spawn(task, "hold", wait_seconds=0)
    scripted.wait_for_gate("c")
    child_caller = connect_as_agent(child["agent_id"])
    (grandchild,) = child_caller.spawn("hold", wait_seconds=0)
    assert client.inspect(child["key"]).parent == "parent"
    assert client.inspect(grandchild["key"]).parent == child["key"]

    for key in ("unrelated", "parent", child["key"], sibling["key"], "unused"):
        for tool, arguments in [
            ("cancel", {"keys": [grandchild["key"], key]}),
            ("wait", {"keys": [key]}),
            ("status", {"keys": [key]}),
            ("logs", {"key": key}),
            ("send", {"key": key, "prompt": "hi"}),
        ]:
            assert child_caller.call(tool, **arguments)["error"]["code"] == "key_not_found"
    assert [op.fenced for op in client.ops()] == [False] * 5
    assert [agent["key"] for agent in child_caller.call("status")["agents"]] == [grandchild["key"]]
    assert parent.call("cancel", keys=[grandchild["key"]])["agents"][0]["result"] == "canceled"


def test_delegation_beyond_max_depth_is_rejected(driver, connect_as_agent, home, scripted):
    parent = connect_as_agent(driver.run("parent", delegate=True))
    (child,) = parent.spawn({"prompt": "gate c", "delegate": True}, wait_seconds=0)
    scripted.wait_for_gate("c")
    child_caller = connect_as_agent(child["agent_id"])
    assert "max_depth" in child_caller.spawn({"prompt": "hi", "delegate": True})["message"]
    assert child_caller.spawn("say leaf")[0]["text"] == "leaf"
    assert scripted.read_messages("session/new")[-1]["params"]["mcpServers"] == []
    home.configure({"limits.max_depth": 1})
    assert child_caller.spawn("say another")["code"] == "limit_exceeded"


def test_children_belong_to_current_turn_and_inherit_its_permissions(
    driver, connect_as_agent, client, scripted
):
    agent = client.create("scripted", delegate=True, permissions="allow").agent_id
    caller = connect_as_agent(agent)
    driver.send(agent, "first")
    (first,) = caller.spawn("ask")
    driver.finish("first")
    driver.send(agent, "second", permissions="deny")
    (second,) = caller.spawn("ask")
    assert (first["text"], second["text"]) == ("allow_once", "reject_once")
    assert client.inspect(second["key"]).parent == "second"
    assert caller.call("send", key=first["key"], prompt="say on")["agents"][0]["text"] == "on"


def test_parent_cancel_stops_unresponsive_child_and_prevents_new_children(
    driver, connect_as_agent, client, scripted
):
    caller = connect_as_agent(driver.run("parent", delegate=True))
    pending_call = caller.start_call(
        "spawn_agents", tasks=[{"prompt": "hold"}, {"prompt": "unresponsive"}]
    )
    wait_until(lambda: len(scripted.read_prompts()) == 3, "the children")
    assert get_state(client.cancel("parent")) == ("settled", "canceled")
    assert [agent["result"] for agent in caller.wait_for_result(pending_call)["agents"]] == [
        "canceled"
    ] * 2
    assert caller.spawn("say late")[0]["result"] == "canceled"
    assert (len(scripted.read_agent_pids()), driver.get_live_pids()) == (3, [])


def test_server_with_empty_environment_identifies_calling_agent(home, client):
    initialize_params = {"protocolVersion": "2025-06-18", "capabilities": {}}
    initialize_params["clientInfo"] = {"name": "tests", "version": "1"}
    call = {"name": "spawn_agents", "arguments": {"tasks": [{"prompt": "env LOGIN"}]}}
    frames = [{"id": 1, "method": "initialize", "params": initialize_params}]
    frames += [{"method": "notifications/initialized"}]
    frames += [{"id": 2, "method": "tools/call", "params": call}]
    lines = "".join(json.dumps({"jsonrpc": "2.0"} | frame) + "\n" for frame in frames)
    (home.work / "calls").write_text(lines)
    server = shlex.join(["env", "-i", *home.command, "mcp", f"--home={home.path}"])
    input_command = (
        "rm -f out; (cat calls; until grep -qs structuredContent out; do sleep 0.05; done)"
    )

    for key, option, login in [("offered", "--agent=$CORRAL_AGENT", "x"), ("own", "", "unset")]:
        prompt = f"sh {input_command} | {server} {option} >out"
        client.run(prompt, "scripted", key=key, env={"LOGIN": "x"}).check()
        (child,) = (op for op in client.ops() if op.parent == key)
        assert client.wait(child.key).text == login


def test_server_is_offered_with_configured_servers_on_new_and_resumed_session(
    home, client, scripted
):
    home.configure({"providers.scripted.mcp_servers.other.command": ["other"]})
    agent = client.run("say hi", "scripted", key="k", delegate=True).agent_id
    client.send(agent, "say again").check()
    for method in ("session/new", "session/load"):
        (session_request,) = scripted.read_messages(method)
        assert [server["name"] for server in session_request["params"]["mcpServers"]] == [
            "corral",
            "other",
        ]
    assert expect_error(client.run, "say hi", "scripted", key="k").code == CONFLICT


def test_delegate_in_llm_mode_is_rejected(cli, scripted):
    result = cli("run", "hi", "-p", "scripted", "--mode", "llm", "--delegate")
    assert (result.code, "--delegate needs" in result.stderr, scripted.read_agent_pids()) == (
        1,
        True,
        [],
    )


def test_foreground_run_shows_child_permission_request_and_running_children(home, client, scripted):
    prompt = "tool mcp__corral__spawn_agents\ngate g\nsay done"
    run = home.spawn("run", prompt, "-p", "scripted", "--key", "parent")
    scripted.wait_for_gate("g")
    client.run("ask\nhold", "scripted", title="kid", parent="parent", wait=False)
    hint = next(line for line in run.stderr if "To allow" in line)
    assert home.cli(*shlex.split(hint.partition("corral ")[2])).code == 0
    scripted.open_gate("g")
    assert "Children still running: 1. Cancel them with: corral cancel parent" in run.stderr.read()
    assert (run.wait(), run.stdout.read()) == (0, "done\n")


def test_cancel_shows_descendant_that_delays_it(home, driver, client):
    home.configure({"stop.interrupt_grace": "1h"})
    driver.run("parent")
    client.run("say over", "scripted", key="middle", parent="parent")
    driver.run("child", "ignore cancel", title="unresponsive", parent="middle")
    driver.run("unrelated", title="unrelated")
    cancel = home.spawn("cancel", "parent")
    status_line = next(
        line for line in cancel.stderr if "unresponsive" in line and "cancelling" in line
    )
    assert status_line == "[unresponsive] cancelling: asked the agent to stop\n"
    client.cancel("child", force=True)
    assert (cancel.stderr.read().splitlines()[-1], cancel.wait()) == ("[unresponsive] canceled", 0)
    client.cancel("unrelated", force=True)
