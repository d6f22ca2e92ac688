"""`--delegate`, with real agents."""

import json
import re
import time

from tests.real_agents.harness import select_agents
from tests.support.driver import get_state
from tests.support.processes import is_alive, wait_until

TOOL_PREFIXES = {
    "codex": "mcp__corral.",
    "codex-acp": "mcp__corral.",
    "gemini": "mcp_corral_",
    "opencode": "corral_",
    "copilot": "corral-",
}


def build_spawn_call(agent, *tasks):
    tool = TOOL_PREFIXES.get(agent.name, "mcp__corral__") + "spawn_agents"
    return f"CALL {tool} {json.dumps({'tasks': tasks})}"


def test_child_inherits_credentials_and_returns_answer(agent, model, client):
    prompt = build_spawn_call(agent, {"prompt": "SAY from the child"})
    permissions = "allow" if agent.name in ("gemini", "copilot") else "ask"
    agent.env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"  # or else it starts no MCP server
    parent = agent.run(prompt, permissions, delegate=True, permission_timeout=1).check()
    assert "from the child" in parent.text
    assert model.count("SAY from the child") == 1
    assert [operation.parent for operation in client.ops()] == [None, parent.key]


@select_agents("claude", "codex")
def test_resumed_agent_keeps_history_and_delegation_tools(agent):
    agent.run("SAY hello", delegate=True).check()
    assert "SAY hello" in agent.send("HISTORY").text
    assert (
        "child-answer" in agent.send(build_spawn_call(agent, {"prompt": "SAY child-answer"})).text
    )


@select_agents("claude", "codex", "claude-agent-acp")
def test_cancel_of_waiting_parent_stops_all_children(agent, home, client, scripted, model):
    grace_periods = {"interrupt_grace": 2, "terminate_grace": 0.2, "kill_grace": 10}
    home.configure({f"stop.{name}": seconds for name, seconds in grace_periods.items()})
    tasks = [{"prompt": "HANG", "name": "cooperative"}, {"prompt": "hold", "provider": "scripted"}]
    tasks += [
        {"prompt": "spawn stubborn\nunresponsive", "provider": "scripted", "name": "unresponsive"}
    ]
    agent.run(build_spawn_call(agent, *tasks), delegate=True, key="parent", wait=False)
    wait_until(lambda: model.count("HANG") and len(scripted.read_prompts()) == 2, "three children")
    wait_until(
        lambda: any(event.text == "ready" for event in client.logs("unresponsive")),
        "the child to ignore interrupts",
    )
    agents = client.ls()
    pids = [pid for member in agents for pid in client.show(member.id).pids]
    assert [member.status for member in agents] == ["running"] * 4
    unrelated = client.run("gate g\nsay unaffected", "scripted", wait=False)

    started_at = time.monotonic()
    canceled = home.cli("cancel", "parent")
    print(f"The cancel took {time.monotonic() - started_at:.2f} s:\n{canceled.stderr}")
    # The exit code would be 5 if the grace periods had expired.
    assert (canceled.code, list(filter(is_alive, pids))) == (0, [])
    assert re.search(r"unresponsive.*cancelling", canceled.stderr)
    assert {get_state(client.inspect(member.key)) for member in agents} == {("settled", "canceled")}
    scripted.open_gate("g")
    assert client.wait(unrelated.key).text == "unaffected"
