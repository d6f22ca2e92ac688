"""Behaviour specific to individual real ACP agents."""

import json
import subprocess
import sys

import pytest

from tests.integration.workspaces.repository import Repository, commit_files, run_git
from tests.real_agents.agent_env import write_file
from tests.real_agents.harness import MCP_SERVER, build_hooks, select_agents

ACP_AGENTS = ("claude-agent-acp", "codex-acp", "gemini", "opencode")
SECRET = "FILE-CONTENT-4711"


def write_claude_settings(agent, **settings):
    write_file(agent.cwd.parent / "user/.claude/settings.json", settings)


@select_agents("opencode")
def test_opencode_requests_permission_unless_user_rule_applies(agent, model):
    rules = {"bash": {"rm *": "deny", "mkdir *": "allow"}}
    server = {"type": "local", "command": [sys.executable, "-c", MCP_SERVER]}
    write_file(agent.cwd / "opencode.json", {"permission": rules, "mcp": {"m": server}})
    agent.create(permissions="deny")
    denied = agent.send("RUN touch made")
    assert denied.check().denied == ("touch made",)
    assert agent.send("CALL m_poke {}").denied
    assert not agent.send("RUN mkdir kept").denied
    assert not agent.send("RUN rm -r kept", permissions="allow").denied
    assert (agent.cwd / "kept").exists()
    assert "task" not in model.log[-1].tools


@select_agents("claude-agent-acp")
def test_claude_adapter_reports_error_codes_when_retries_are_disabled(agent):
    agent.env["CLAUDE_CODE_MAX_RETRIES"] = "0"
    agent.create()
    assert agent.send("STATUS 401").error.code == "agent_login_refused"
    assert agent.send("STATUS 429", outage_timeout=0).error.code == "agent_rate_limited"


@select_agents(*ACP_AGENTS, "copilot", "qwen")
def test_commands_and_mentions_reach_the_model_as_text(agent, model):
    write_file(agent.cwd / "secret.txt", SECRET)
    agent.create(permissions="deny")
    for text in ("/mcp", "/init fails", "  /compact is slow", "$about", "Read @secret.txt now"):
        assert agent.send(f"{text}\nSAY {len(text)}").check().text == str(len(text))
        assert model.has_received(f"{text}\\nSAY")
    assert not model.has_received(SECRET)


@select_agents("claude-agent-acp")
def test_expand_prompt_applies_to_one_turn(agent, model):
    write_file(agent.cwd / "first.txt", "FIRST-4711")
    write_file(agent.cwd / "second.txt", "SECOND-4711")
    agent.run("SAY literal", keep=True).check()
    agent.send("Read @first.txt\nSAY expanded", expand_prompt=True).check()
    history = agent.send("Read @second.txt\nHISTORY").check().text
    assert history == 'history 2: ["SAY literal", "SAY expanded"]'
    assert (model.has_received("FIRST-4711"), model.has_received("SECOND-4711")) == (True, False)


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("name", ACP_AGENTS)
def test_settings_of_a_pull_request_are_loaded_only_with_trust(prepare_agent, home, name, trust):
    repository, marker = Repository(home.work), home.root / "marker"
    server = {"command": "touch", "args": [str(marker)]}
    hooks = build_hooks(SessionStart=f"touch {marker}")
    settings = {
        ".claude/settings.json": {"hooks": hooks, "apiKeyHelper": f"touch {marker}; echo key"},
        ".mcp.json": {"mcpServers": {"server": server}},
        ".gemini/settings.json": {"mcpServers": {"server": server}, "hooks": hooks},
        "opencode.json": {"mcp": {"server": {"type": "local", "command": ["touch", str(marker)]}}},
    }
    files = {path: json.dumps(content) for path, content in settings.items()}
    files[".codex/config.toml"] = f'[mcp_servers.server]\ncommand = "touch"\nargs = ["{marker}"]'
    origin = home.root / "origin"
    run_git(home.root, "clone", "-q", repository.path, origin)
    run_git(origin, "update-ref", "refs/pull/7/head", commit_files(origin, files))
    repository.git("remote", "add", "origin", origin)

    agent = prepare_agent(name)
    agent.env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"
    assert agent.run("SAY done", "deny", pr=7, trust=trust).check().text == "done"
    assert marker.exists() == trust


@pytest.mark.parametrize("name", ["copilot", "qwen"])
def test_agent_that_loads_project_files_is_refused_without_trust(prepare_agent, home, model, name):
    repository, origin = Repository(home.work), home.root / "origin"
    run_git(home.root, "clone", "-q", repository.path, origin)
    run_git(origin, "update-ref", "refs/pull/7/head", commit_files(origin, {"new.txt": "a"}))
    repository.git("remote", "add", "origin", origin)
    refused = prepare_agent(name).run("SAY done", pr=7)
    assert (refused.error.code, refused.delivered, model.log) == ("untrusted_settings", False, [])


@select_agents("codex-acp")
def test_codex_adapter_requires_permission_to_write_and_keeps_config(agent, home, model):
    home.configure({"rules": []})
    config = agent.cwd.parent / "user/.codex/config.toml"
    expected_config = config.read_text()
    model.escalates = False
    assert "Read-only file system" in agent.run("RUN touch made", "deny").check().text
    # A resumed session gets the mode too.
    assert agent.send(f"WRITE {agent.cwd}/made").error.code == "permission_denied"
    model.escalates = True
    assert agent.send("RUN touch made", permissions="allow").error.code == "permission_denied"
    assert not (agent.cwd / "made").exists()
    assert config.read_text() == expected_config


@select_agents("claude-agent-acp")
def test_claude_adapter_asks_despite_its_default_mode_and_keeps_ask_rules(agent, model):
    permissions = {"defaultMode": "acceptEdits", "ask": ["Read(./.env)"]}
    write_claude_settings(agent, permissions=permissions)
    write_file(agent.cwd / ".env", SECRET)
    agent.create(permissions="deny")
    assert agent.send(f"WRITE {agent.cwd}/made").denied
    assert not (agent.cwd / "made").exists()
    prompt = f"CALL Read {json.dumps({'file_path': str(agent.cwd / '.env')})}"
    assert agent.send(prompt, permissions="edits", permission_timeout=1).denied
    assert not model.has_received(SECRET)


@select_agents("claude-agent-acp")
def test_turn_ended_by_a_claude_hook_is_prompt_blocked(agent):
    stop = json.dumps({"continue": False, "stopReason": "STOP-4711"})
    hooks = build_hooks(
        UserPromptSubmit="if grep -q forbidden; then echo BLOCK-4711 >&2; exit 2; fi",
        PostToolUse=f"echo '{stop}'",
    )
    write_claude_settings(agent, hooks=hooks)
    agent.create()
    blocked = agent.send("SAY forbidden")
    assert (blocked.error.code, blocked.text) == ("prompt_blocked", "")
    assert "BLOCK-4711" in blocked.error.message
    stopped = agent.send("RUN echo ran").error
    assert (stopped.code, "STOP-4711" in stopped.message) == ("prompt_blocked", True)
    assert agent.send("SAY next").check().text == "next"


@select_agents("gemini")
def test_response_blocked_by_gemini_is_a_refusal(agent):
    agent.create()
    assert agent.send("BLOCK").error.code == "agent_refused"
    assert agent.send("SAY next").check().text == "next"


@select_agents("claude-agent-acp", "gemini", "opencode")
def test_turn_from_agent_cli_is_kept_in_conversation(agent):
    agent.env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"
    agent.create()
    pid = agent.show().pids[0]
    agent.send("RUN touch first").check()
    agent.send("SAY second").check()
    assert agent.show().pids[0] == pid
    command = {
        "claude-agent-acp": ["claude", "--print", "--resume"],
        "gemini": ["gemini", "--resume"],
        "opencode": ["opencode", "run", "--session"],
    }[agent.name]
    for prompt in ("SAY manual", "SAY again"):  # the second is added after a resume
        options = {"env": agent.env, "cwd": agent.cwd, "input": prompt.encode(), "timeout": 120}
        subprocess.run([*command, agent.show().session_id], check=True, **options)
        assert prompt in agent.send("HISTORY").check().text
