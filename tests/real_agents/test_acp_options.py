"""Cases of options, steers and presets that only an ACP agent has."""

import sys
import time

from tests.real_agents.agent_env import write_file
from tests.real_agents.harness import MCP_SERVER, build_call, select_agents
from tests.real_agents.test_options import assert_refused

SLOW_SERVER = {"command": sys.executable, "args": ["-c", f"import time; time.sleep(3){MCP_SERVER}"]}


@select_agents("claude-agent-acp", "codex-acp", "gemini", "opencode", "copilot", "qwen")
def test_first_prompt_waits_for_a_slow_mcp_server_and_mode_still_asks(agent, model):
    options = {"mcp_config": {"mcpServers": {"server4711": SLOW_SERVER}}}
    if agent.name == "gemini":
        assert_refused("--mcp-config", agent.run, "SAY no", **options)
        agent.env["GEMINI_CLI_TRUST_WORKSPACE"] = "true"
    assert agent.run(f"WRITE {agent.cwd}/made", "deny", **options).denied
    assert "server4711" in next(body for body in model.bodies if '"tools": [{' in body)
    assert not (agent.cwd / "made").exists()


@select_agents("copilot")
def test_copilot_refuses_a_server_whose_secrets_would_be_on_its_command_line(agent):
    servers = {"server": SLOW_SERVER | {"env": {"TOKEN": "secret"}}}
    assert_refused("MCP server", agent.run, "SAY no", mcp_config={"mcpServers": servers})


@select_agents("copilot")
def test_copilot_asks_despite_its_variable_and_omits_notices_from_the_answer(agent):
    agent.env["COPILOT_ALLOW_ALL"] = "true"
    agent.create()
    assert agent.send("RUN touch made", permissions="deny").error.code == "permission_denied"
    assert not (agent.cwd / "made").exists()
    assert "Info:" not in agent.send(f"WRITE {agent.cwd}/made").check().text
    task = {"name": "n", "description": "d", "agent_type": "general-purpose", "mode": "sync"}
    assert agent.send(build_call("task", prompt="SAY once", **task)).check().text == "once"


@select_agents("codex-acp")
def test_codex_adapter_loads_a_skill_only_for_an_expanded_prompt(agent, model, home):
    skill = "---\nname: deploy\ndescription: d\n---\nSKILL-4711\n"
    write_file(path := agent.cwd / ".agents/skills/deploy/SKILL.md", skill)
    write_file(notes := home.root / "notes.txt", f"$deploy [$deploy]({path})")
    agent.run("Use $deploy\nSAY first", attach=[notes], keep=True).check()
    agent.send("Use $deploy and $other\nSAY literal").check()
    agent.send("SAY expanded", attach=[notes], expand_prompt=True).check()
    assert (model.has_received("SKILL-4711"), model.has_received("and $other")) == (False, True)
    agent.send("Use $deploy\nSAY expanded", expand_prompt=True).check()
    assert model.has_received("SKILL-4711")


@select_agents("codex-acp")
def test_mcp_config_overrides_a_server_of_the_same_name_in_codex(agent, model):
    with open(f"{agent.env['CODEX_HOME']}/config.toml", "a") as config:
        config.write('[mcp_servers.server4711]\ncommand = "true"\n')
    agent.run("SAY a", mcp_config={"mcpServers": {"server4711": SLOW_SERVER}}).check()
    assert model.has_received("server4711")


@select_agents("opencode", "qwen")
def test_fork_in_the_same_directory_has_the_history_and_its_tools(agent):
    source = agent.run("SAY original").check().agent_id
    assert agent.run("HISTORY", fork=source).check().text == 'history 1: ["SAY original"]'
    agent.send("RUN touch made", timeout=120).check()
    assert (agent.cwd / "made").exists()


@select_agents("opencode", "qwen")
def test_conversation_is_adopted_only_in_its_own_directory(agent, home):
    agent.run("SAY original").check()
    options, directory = {"resume_session": agent.show().session_id}, agent.cwd
    agent.cwd = home.root / "other"
    agent.cwd.mkdir()
    assert agent.run("RUN touch made", **options).error.code == "agent_cannot_resume"
    agent.cwd = directory
    assert agent.run("HISTORY", **options).check().text == 'history 1: ["SAY original"]'


@select_agents("qwen")
def test_qwen_starts_no_sub_agent_that_would_outlive_the_turn(agent, model):
    task = {"description": "d", "subagent_type": "general-purpose"}
    agent.run(build_call("agent", prompt="SAY inner", **task))
    assert not model.count("SAY inner")


@select_agents("codex-acp", "opencode")
def test_unknown_effort_is_refused_with_the_levels(agent):
    assert_refused("low, medium, high", agent.run, "SAY no", effort="extreme")


@select_agents("claude-agent-acp", "codex-acp")
def test_steer_at_any_moment_reaches_the_model_once(agent, client, model):
    write_file(agent.cwd / "secret.txt", "SECRET-4711")
    agent.create()
    for index in range(6):
        agent.start_turn(f"SAY turn {index}", key := f"turn-{index}")
        time.sleep(0.04 * index)  # varies the moment; any order must give the same result
        steer = agent.send(f"Read @secret.txt\nSAY steer {index}", busy="steer")
        assert steer.check().text == f"steer {index}"
        client.wait(key).check()
    agent.send("HISTORY").check()
    steers = [directive for directive in model.log[-1].history if "steer" in directive]
    assert steers == [f"SAY steer {index}" for index in range(6)]
    assert not model.has_received("SECRET-4711")
