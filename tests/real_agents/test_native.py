"""Behaviour specific to the native providers for Claude Code and Codex."""

import json
import subprocess
import sys

import pytest

from tests.real_agents.agent_env import write_file
from tests.real_agents.harness import (
    GATED_COMMAND,
    MCP_SERVER,
    build_call,
    native_agents,
    select_agents,
)
from tests.support.processes import is_alive, wait_until


def prepare_sub_agent(agent, prompt):
    """Create an agent, and return a prompt that has it start a sub-agent without waiting for it."""
    if agent.name == "claude":
        agent.create()
        return build_call(
            "Agent", description="help", prompt=prompt, subagent_type="general-purpose"
        )
    agent.create(model="plain")  # models that Codex knows must first search for the tool
    return build_call("multi_agent_v1.spawn_agent", message=prompt)


def run_agent_cli(agent, *argv):
    options = {"env": agent.env, "stdin": subprocess.DEVNULL, "text": True, "timeout": 60}
    return subprocess.check_output([agent.name, *argv], cwd=agent.cwd, **options)


@native_agents
def test_conversation_from_agent_cli_is_adopted(agent):
    if agent.name == "claude":
        output = run_agent_cli(agent, "-p", "--output-format=json", "SAY mine")
        session_id = json.loads(output)["session_id"]
    else:
        output = run_agent_cli(agent, "exec", "--json", "SAY mine")
        session_id = json.loads(output.splitlines()[0])["thread_id"]
    adopted = agent.run("HISTORY", resume_session=session_id).check()
    assert (adopted.text, adopted.usage.output_tokens) == ('history 1: ["SAY mine"]', 20)
    assert agent.show().session_id == session_id


@native_agents
def test_turn_waits_for_sub_agents_and_includes_their_usage(agent, client, model):
    agent.send(
        prepare_sub_agent(agent, f"RUN {GATED_COMMAND}; echo $((6*7))ok"), key="turn", wait=False
    )
    agent.wait_for_pid("tool")
    wait_until(agent.get_text, "the main agent to have answered")
    assert client.inspect("turn").outcome == "pending"
    (agent.cwd / "finish").touch()

    finished = client.wait("turn").check()
    assert "42ok" in "".join(event.text for event in agent.get_events("thought"))
    assert "42ok" not in agent.get_text()
    assert finished.usage.output_tokens == 20 * len(model.log)


@native_agents
def test_interrupt_stops_sub_agents(agent, client):
    agent.send(prepare_sub_agent(agent, f"RUN {GATED_COMMAND}"), key="turn", wait=False)
    tool, agent_pid = agent.wait_for_pid("tool"), agent.show().pids[0]
    wait_until(agent.get_text, "the main agent to have answered")
    client.interrupt(agent.id).check()
    wait_until(lambda: not is_alive(tool), "the sub-agent's tool to end")
    assert agent.send("SAY next").check().text == "next"
    assert agent.show().pids[0] == agent_pid


@native_agents
def test_canceled_turn_reports_usage(agent, client):
    agent.run(f"RUN {GATED_COMMAND}", key="turn", wait=False)
    agent.wait_for_pid("tool")
    usage = client.cancel("turn").usage
    assert usage.output_tokens == 20
    assert usage.cost_usd > 0


@native_agents
def test_usage_stays_per_turn_after_sigkill(agent, client):
    agent.run("SAY first").check()
    before = agent.send("SAY second").check()
    client.stop(agent.id, force=True).check()
    assert agent.send("SAY third").check().usage == before.usage


@native_agents
def test_exceeded_budget_stops_running_turn(agent, home):
    home.configure({"prices.expensive.input": 1e6, "prices.expensive.output": 1e6})
    # Codex reports a model call only once its command has ended or been left running.
    yielding_call = build_call("exec_command", cmd=GATED_COMMAND, yield_time_ms=250)
    operation = agent.run(
        yielding_call if agent.name == "codex" else f"RUN {GATED_COMMAND}",
        model="expensive",
        budget=1,
        timeout=30,
    )
    assert operation.result == "over_budget"
    assert operation.usage.cost_usd > 100


@native_agents
def test_mcp_tools_require_permission_and_are_disabled_in_llm_mode(agent, model):
    run_agent_cli(agent, "mcp", "add", "m", "--", sys.executable, "-c", MCP_SERVER)
    prompt = build_call({"claude": "mcp__m__poke", "codex": "mcp__m.poke"}[agent.name])
    agent.create(model="plain")
    assert agent.send(prompt, permissions="deny").denied == ("mcp__m__poke",)
    assert agent.send(prompt).check().text.endswith("poked")
    agent.run(prompt, model="plain", mode="llm").check()
    assert model.log[-1].tools == []


@select_agents("claude")
def test_claude_asks_despite_default_mode_and_reports_plan_and_cost(agent, home):
    write_file(
        home.root / "user/.claude/settings.json", {"permissions": {"defaultMode": "acceptEdits"}}
    )
    agent.create(permissions="deny")
    denied = agent.send(f"WRITE {agent.cwd}/made")
    assert denied.denied == (f"Write {agent.cwd}/made",)
    assert denied.usage.cost_usd == pytest.approx(2 * 0.0006495)

    agent.send(build_call("TaskCreate", subject="Fix it", description="all of it"))
    agent.send(build_call("TaskUpdate", taskId="1", status="completed"))
    assert [event.data["entries"] for event in agent.get_events("plan")] == [
        [{"content": "Fix it", "status": status}] for status in ("pending", "completed")
    ]


@select_agents("claude")
def test_claude_turn_triggered_by_background_command_is_recorded(agent):
    agent.create()
    agent.send(
        build_call("Bash", command=GATED_COMMAND, run_in_background=True), key="turn"
    ).check()
    (agent.cwd / "finish").touch()
    wait_until(lambda: len(agent.get_events("turn_ended")) == 2, "Claude's own turn")
    assert [event.key for event in agent.get_events("turn_ended")] == ["turn", None]
    after = agent.send("SAY next").check()
    assert (after.text, after.usage.output_tokens) == ("next", 20)


@select_agents("claude")
def test_claude_without_credentials_fails_with_login_refused(agent):
    del agent.env["ANTHROPIC_API_KEY"]
    assert agent.run("SAY hello").error.code == "agent_login_refused"


@select_agents("codex")
def test_codex_interrupt_keeps_processes_of_earlier_turn(agent, client):
    agent.create()
    agent.send(
        build_call("exec_command", cmd="echo $$ >server; sleep 600; true", yield_time_ms=250)
    )
    agent.send(f"RUN {GATED_COMMAND}", wait=False)
    server, tool = agent.wait_for_pid("server"), agent.wait_for_pid("tool")
    client.interrupt(agent.id).check()
    wait_until(lambda: not is_alive(tool), "the tool to end")
    assert is_alive(server)
