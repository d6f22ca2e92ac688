"""corral's guarantees, on every real agent. docs/providers.md has the results as a table."""

import importlib
import re
from pathlib import Path

import pytest

from tests.real_agents.agent_env import AGENTS
from tests.real_agents.harness import (
    COVERED_ROWS,
    GATED_COMMAND,
    mark_rows_covered,
    read_conformance_table,
)
from tests.support.processes import is_alive, read_proc_file, wait_until

GATED_TOOL = f"RUN {GATED_COMMAND}; echo $((6 * 7))ok"
DETACH = "setsid sh -c 'echo $$ >detached; exec sleep 600' >/dev/null 2>&1 &"
SKIPS_PERMISSIONS = rb"--dangerously|bypassPermissions|yolo|--full-auto"
OTHER_MODEL = {
    "claude": "claude-haiku-4-5",
    "codex": "gpt-5.4",
    "claude-agent-acp": "claude-haiku-4-5",
    "codex-acp": "gpt-5.5",
    "gemini": "gemini-2.5-flash-lite",
    "opencode": "anthropic/claude-haiku-4-5",
    "copilot": "claude-haiku-4-5",
    "qwen": "claude-haiku-4-5",
}


def count_model_calls(agent, operation):
    """Derive the call count from the usage. Anthropic calls also write 10 cache tokens."""
    tokens_per_call = 140 if agent.name in ("codex", "codex-acp", "gemini") else 150
    calls = operation.usage.output_tokens / 20
    assert operation.usage.input_tokens == calls * tokens_per_call
    return calls


def test_table_has_pinned_versions_and_every_row_is_covered():
    pins = re.findall(r"\[(\S+)\]=\S+@([\d.]+)", Path(__file__).with_name("install").read_text())
    assert read_conformance_table()["version"] == dict(pins)
    assert list(read_conformance_table()["version"]) == list(AGENTS)
    for path in Path(__file__).parent.glob("test_*.py"):  # in case only this file was collected
        importlib.import_module(f"tests.real_agents.{path.stem}")
    assert set(read_conformance_table()) == COVERED_ROWS | {"version"}


@mark_rows_covered("answer, once per key", "`--model`")
def test_repeated_key_calls_selected_model_once(agent, home, model):
    model_name = OTHER_MODEL[agent.name]
    if agent.name == "codex-acp":  # the only model in its list whose tools the server can read
        config = home.root / "user/.codex/config.toml"
        config.write_text(config.read_text().replace(model_name, "gpt-6.2-sol"))
    variables = [f"--env={name}={value}" for name, value in agent.env.items()]
    run = [
        "run",
        "SAY hello there",
        "-p",
        agent.name,
        "--key=turn",
        f"--model={model_name}",
        *variables,
    ]
    first = home.json(*run)
    assert first["text"] == "hello there"
    assert home.json(*run) == first | {"repeated": True}
    (call,) = (entry for entry in model.log if entry.kind == "prompt")
    assert call.model.startswith(model_name.removeprefix("anthropic/"))


@mark_rows_covered("thoughts and tool calls", "allow", "deny", "`edits` policy")
def test_tool_runs_only_with_permission(agent, home, client):
    home.configure({"rules": []})
    agent.create(permissions="ask")
    assert agent.send("THINK deeply").text == "ok"
    assert "deeply" in "".join(event.text for event in agent.get_events("thought"))

    agent.send("RUN touch allowed && echo $((6*7))ok", key="allowed", wait=False)
    (request,) = wait_until(lambda: agent.show().questions, "a permission request")
    assert "touch allowed" in request.title
    assert not (agent.cwd / "allowed").exists()
    assert not any(
        re.search(SKIPS_PERMISSIONS, read_proc_file(pid, "cmdline")) for pid in agent.show().pids
    )
    client.permit(agent.id, "allow")
    assert "42ok" in client.wait("allowed").check().text
    call, result = agent.get_events("tool_call", "tool_result")[-2:]
    assert (call.kind, result.id, result.status) == ("execute", call.id, "completed")

    denied = agent.send("RUN touch denied", permissions="deny")
    assert "touch denied" in " ".join(denied.denied)
    assert not (agent.cwd / "denied").exists()

    agent.send(f"WRITE {agent.cwd}/inside", permissions="edits", permission_timeout=5).check()
    assert (agent.cwd / "inside").read_text() == "written\n"
    for prompt in ("RUN touch ../outside", f"WRITE {agent.cwd.parent}/outside"):
        agent.send(prompt, permissions="edits", key=prompt, wait=False)
        # gemini refuses by itself to write outside the directory.
        wait_until(lambda: agent.show().questions or client.inspect(prompt).result)  # noqa: B023
        client.interrupt(agent.id).check()
        assert not (agent.cwd.parent / "outside").exists()


@mark_rows_covered("interrupt in a tool", "interrupt right after the prompt")
def test_interrupt_keeps_process_for_next_prompt(agent, client):
    agent.create()
    agent_pid = agent.show().pids[0]
    for key in ("first", "second"):  # a process's first turn begins differently
        agent.start_turn("HANG", key)
        client.interrupt(agent.id).check()
        assert client.wait(key).result == "canceled"

    agent.send(GATED_TOOL, key="tool", wait=False)
    tool = agent.wait_for_pid("tool")
    client.interrupt(agent.id).check()
    assert client.wait("tool").result == "canceled"
    wait_until(lambda: not is_alive(tool), "the tool to end")

    assert agent.send("SAY next").check().text == "next"
    assert agent.show().pids[0] == agent_pid


@mark_rows_covered("cancel right after the prompt")
def test_conversation_resumes_after_immediate_cancel_of_first_prompt(agent, client):
    agent.create()
    pids = agent.show().pids
    agent.start_turn("HANG", "turn")
    canceled = client.cancel("turn")
    assert (canceled.outcome, canceled.result) == ("settled", "canceled")
    assert not list(filter(is_alive, pids))
    next_turn = agent.send("SAY next")
    if agent.has_capability("cancel right after the prompt") or not next_turn.error:
        assert next_turn.check().text == "next"
    else:  # the cancel came before the agent had saved anything
        assert (next_turn.error.code, next_turn.delivered) == ("agent_cannot_resume", False)


@mark_rows_covered("cancel with no survivor")
@pytest.mark.parametrize("cgroup", ["on", "off"])
def test_cancel_during_tool_kills_all_processes_including_detached(agent, home, client, cgroup):
    home.json("daemon", "start", env={"CORRAL_CGROUP": cgroup})
    agent.create()
    agent.send(f"RUN touch x; {DETACH} echo $$ >tool; sleep 600; true", key="turn", wait=False)
    tools = {agent.wait_for_pid("tool"), agent.wait_for_pid("detached")}
    pids = agent.show().pids
    assert tools < set(pids)

    canceled = client.cancel("turn")
    assert (canceled.outcome, canceled.result) == ("settled", "canceled")
    assert not list(filter(is_alive, pids))


@mark_rows_covered("daemon crash in mid-turn")
def test_turn_survives_daemon_sigkill_during_tool(agent, home, model):
    agent.run(GATED_TOOL, key="turn", wait=False)
    agent.wait_for_pid("tool")
    home.kill_daemon()
    (agent.cwd / "finish").touch()

    finished = home.json("wait", "turn")
    assert finished["result"] == "succeeded"
    assert finished["text"].count("42ok") == 1
    assert model.count(GATED_TOOL) == 1


@mark_rows_covered("resume with memory", "`--resume-session`", "tokens per turn", "cost per turn")
def test_resume_preserves_history_and_reports_usage_per_turn(agent, client):
    first = agent.run("RUN touch pelican").check()
    assert not agent.show().pids
    resumed = agent.send("HISTORY").check()
    assert resumed.text == 'history 1: ["RUN touch pelican"]'
    assert agent.get_text() == first.text + resumed.text
    warm = agent.send("SAY warm").check()

    client.stop(agent.id).check()
    adopted = agent.run("HISTORY", resume_session=agent.show().session_id).check()
    assert adopted.text == 'history 3: ["RUN touch pelican", "HISTORY", "SAY warm"]'

    calls = [count_model_calls(agent, turn) for turn in (first, resumed, warm, adopted)]
    assert calls == ([2, 1, 1, 1] if agent.has_capability("tokens per turn") else [1, 1, 1, 1])
    costs = [turn.usage.cost_usd for turn in (first, resumed, warm, adopted)]
    assert min(costs) > 0
    # claude-agent-acp is also billed for a title, in whichever turn that call finishes.
    extra_calls = (0, 1) if agent.name == "claude-agent-acp" else (0,)
    for cost, call_count in zip(costs, [2, 1, 1, 1], strict=True):
        assert round(cost / min(costs), 6) - call_count in extra_calls


@mark_rows_covered("unknown session")
def test_resume_of_unknown_session_fails_without_prompting(agent, model):
    failed = agent.run("SAY hello", resume_session="11111111-1111-4111-8111-111111111111")
    assert (failed.error.code, failed.delivered) == ("agent_cannot_resume", False)
    assert not model.count("SAY hello")


@mark_rows_covered("API error", "refused login", "rate limit", "refusal")
def test_model_failures_map_to_error_codes_and_next_turn_succeeds(agent, client, model):
    agent.create()
    failed = agent.send("STATUS 400")
    assert (failed.result, failed.error.code, failed.text) == ("failed", "agent_error", "")
    assert "scripted failure" in failed.error.message

    for row, prompt, code in [
        ("refused login", "STATUS 401", "agent_login_refused"),
        ("rate limit", "STATUS 429", "agent_rate_limited"),
        ("refusal", "REFUSE", "agent_refused"),
    ]:
        if read_conformance_table()[row][agent.name] == "retries":
            agent.start_turn(prompt, row)
            wait_until(lambda: model.count(prompt) > 1, "a retry")  # noqa: B023
            client.interrupt(agent.id).check()
            assert client.wait(row).result == "canceled"
        else:
            error = agent.send(prompt, timeout=60, outage_timeout=0).error
            codes = {"yes": code, "plain error": "agent_error", "unreported": None}
            assert (error and error.code) == codes[read_conformance_table()[row][agent.name]]
    assert agent.send("SAY next").check().text == "next"


@mark_rows_covered("steer")
def test_steer_joins_running_turn(agent, client):
    agent.create()
    agent.send(GATED_TOOL, key="turn", wait=False)
    agent.wait_for_pid("tool")
    if not agent.has_capability("steer"):
        assert agent.send("SAY steered", busy="steer").error.code == "agent_cannot_be_steered"
        return
    agent.send("SAY steered", busy="steer", key="steer", wait=False)
    wait_until(lambda: agent.get_events("steered"), "the steer")
    (agent.cwd / "finish").touch()
    assert client.wait("turn").check().text == "steered"
    assert client.wait("steer").result == "succeeded"
    assert len(agent.get_events("turn_started")) == 1


@mark_rows_covered("`--mode llm`")
def test_llm_mode_changes_no_file(agent, model):
    agent.run(f"WRITE {agent.cwd}/made", mode="llm")
    assert not (agent.cwd / "made").exists()
    assert any(entry.tools for entry in model.log) is not agent.has_capability("`--mode llm`")
