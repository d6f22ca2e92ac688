"""Real agents under `--sandbox`: their own sandboxes inside it, delegation, and `--fork`."""

import json

import pytest

from tests.real_agents.agent_env import write_file
from tests.real_agents.harness import native_agents, select_agents
from tests.real_agents.test_delegation import build_spawn_call
from tests.real_agents.test_native_trust import configure_codex, get_user_directory


@pytest.fixture
def shared_directory(home):
    """corral's sandbox can write to it, and an agent's own sandbox cannot."""
    (path := home.root / "shared").mkdir()
    home.configure({"sandbox.write": [str(path)]})
    return path


@select_agents("codex")
@pytest.mark.parametrize("sandbox_mode", ["workspace-write", None])
def test_codex_has_its_own_sandbox_only_if_configured(agent, shared_directory, sandbox_mode):
    configure_codex(agent, sandbox_mode)
    agent.create(sandbox=True)
    assert not agent.send("RUN touch made").check().denied
    agent.send(f"RUN touch {shared_directory}/made").check()
    assert (agent.cwd / "made").exists()
    assert (shared_directory / "made").exists() is (sandbox_mode is None)
    for prompt in ("RUN touch denied", f"WRITE {agent.cwd}/denied"):
        assert agent.send(prompt, permissions="deny").denied
    assert not (agent.cwd / "denied").exists()


@select_agents("claude", "claude-agent-acp")
def test_claude_keeps_its_own_sandbox(agent, shared_directory):
    settings = {"sandbox": {"enabled": True, "failIfUnavailable": True}}
    write_file(get_user_directory(agent) / ".claude/settings.json", settings)
    agent.env["TMPDIR"] = "/tmp"  # the fixture's is too long for the sockets of Claude's sandbox
    prompt = f"RUN touch made {shared_directory}/made"
    output = agent.run(prompt, sandbox=True).check().text
    assert (agent.cwd / "made").exists(), output
    assert not (shared_directory / "made").exists()


@select_agents("codex-acp")
def test_codex_acp_needs_no_rule_to_leave_its_default_sandbox(agent, home):
    home.configure({})  # removes the fixture's rule
    assert not agent.run("RUN touch made", sandbox=True).check().denied
    assert (agent.cwd / "made").exists()


@select_agents("claude", "codex", "gemini", "opencode")
def test_agent_delegates_to_a_sandboxed_child(agent, client):
    agent.env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"  # or else it starts no MCP server
    prompt = build_spawn_call(agent, {"prompt": "SAY from the child"})
    assert "from the child" in agent.run(prompt, sandbox=True, delegate=True).check().text
    assert [member.sandboxed for member in client.ls(all=True)] == [True, True]


@native_agents
@pytest.mark.parametrize("is_source_sandboxed", [True, False])
def test_sandboxed_fork_has_the_conversation(agent, client, is_source_sandboxed):
    source_id = agent.run("SAY first", sandbox=is_source_sandboxed).check().agent_id
    options = {} if is_source_sandboxed else {"sandbox": True}
    operation = agent.run("HISTORY", fork=source_id, **options).check()
    assert json.dumps(["SAY first"]) in operation.text
    assert agent.show().sandboxed
