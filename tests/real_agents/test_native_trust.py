"""How Claude Code and Codex handle prompts, project settings, sandboxes and hooks."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.integration.workspaces.repository import Repository, run_git
from tests.real_agents.agent_env import write_file
from tests.real_agents.harness import (
    GATED_COMMAND,
    build_call,
    build_hooks,
    native_agents,
    select_agents,
)
from tests.real_agents.model_apis import OpenAI
from tests.support.processes import wait_until

STOP_OUTPUT = """echo '{"continue": false, "stopReason": "REASON-4711"}'"""
BLOCK_OUTPUT = "echo REASON-4711 >&2; exit 2"


def build_skill(name, body):
    return f"---\nname: {name}\ndescription: DESCRIPTION-OF-{name}\n---\n{body}\n"


def get_user_directory(agent):
    return Path(agent.env["HOME"])


def configure_codex(agent, sandbox_mode, extra=""):
    """The sandbox can write only to the workspace. Return the configuration's path."""
    path = get_user_directory(agent) / ".codex/config.toml"
    setting = f'sandbox_mode = "{sandbox_mode}"' if sandbox_mode else ""
    text = path.read_text().replace('sandbox_mode = "danger-full-access"', setting)
    path.write_text(f"{text}{extra}\n[sandbox_workspace_write]\nexclude_slash_tmp = true\n")
    return path


def install_user_hook(agent, event, command):
    directory = get_user_directory(agent)
    settings = {"hooks": build_hooks(**{event: command})}
    if agent.name == "claude":
        write_file(directory / ".claude/settings.json", settings)
        return
    write_file(directory / ".codex/hooks.json", settings)
    requests = [
        {"id": 0, "method": "initialize", "params": {"clientInfo": {"name": "t", "version": "1"}}},
        {"id": 1, "method": "hooks/list", "params": {}},
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["codex", "app-server"], env=agent.env, cwd=agent.cwd, **pipes) as server:
        print(*map(json.dumps, requests), sep="\n", file=server.stdin, flush=True)
        reply = next(frame for frame in map(json.loads, server.stdout) if frame.get("id") == 1)
    (hook,) = reply["result"]["data"][0]["hooks"]
    with (directory / ".codex/config.toml").open("a") as file:
        file.write(f'[hooks.state."{hook["key"]}"]\ntrusted_hash = "{hook["currentHash"]}"\n')


@select_agents("claude")
def test_claude_expands_mentions_and_commands_only_on_request(agent, home, model):
    write_file(home.root / "outside.txt", "FILE-CONTENT")
    write_file(get_user_directory(agent) / ".claude/commands/greet.md", "SAY greeted")
    mention = f"Read @{home.root}/outside.txt"
    agent.create(permissions="deny")
    for prompt in (mention, "/greet", "/clear the cache", "!touch made"):
        assert agent.send(prompt).check().text == "ok"
        assert json.dumps(prompt)[1:-1] in model.bodies[-1]
    assert not model.has_received("FILE-CONTENT")

    assert agent.send("/greet", expand_prompt=True).check().text == "greeted"
    agent.send(mention, expand_prompt=True).check()
    assert "FILE-CONTENT" in model.bodies[-1]


@native_agents
def test_steer_is_literal(agent, home, client, model):
    write_file(home.root / "outside.txt", "FILE-CONTENT")
    write_file(
        get_user_directory(agent) / ".agents/skills/mine/SKILL.md", build_skill("mine", "BODY-1")
    )
    agent.run(f"RUN {GATED_COMMAND}", key="turn", wait=False)
    agent.wait_for_pid("tool")
    agent.send(f"STEERED @{home.root}/outside.txt $mine", busy="steer", wait=False)
    wait_until(lambda: agent.get_events("steered"), "the steer")
    (agent.cwd / "finish").touch()
    client.wait("turn").check()
    assert "STEERED" in model.bodies[-1]
    assert "FILE-CONTENT" not in model.bodies[-1]
    assert "BODY-1" not in model.bodies[-1]


@select_agents("claude")
def test_local_command_succeeds_only_if_it_ran(agent, client):
    agent.create()
    agent.send("SAY first").check()
    assert "Context Usage" in agent.send("/context", expand_prompt=True).check().text
    assert "isn't available" in agent.send("/login", expand_prompt=True).error.message
    agent.send("/clear", expand_prompt=True).check()
    assert "Not enough messages" in agent.send("/compact", expand_prompt=True).error.message
    client.stop(agent.id).check()
    assert agent.send("HISTORY").check().text == "history 0: []"


@select_agents("codex")
def test_codex_expands_skill_mentions_only_on_request(agent, model):
    path = get_user_directory(agent) / ".agents/skills/mine/SKILL.md"
    write_file(path, build_skill("mine", "SKILL-BODY"))
    agent.create()
    assert agent.send("SAY use $mine, $x and $1").check().text == "use $mine, $x and $1"
    agent.send(f"Use [$mine]({path}) and [$other] ({path})").check()
    assert not model.has_received("SKILL-BODY")
    agent.send("Use $mine", expand_prompt=True).check()
    assert "SKILL-BODY" in model.bodies[-1]


@native_agents
@pytest.mark.parametrize(
    ("event", "command"),
    [("UserPromptSubmit", BLOCK_OUTPUT), ("UserPromptSubmit", STOP_OUTPUT), ("Stop", STOP_OUTPUT)],
    ids=["block_prompt", "stop_prompt", "stop_turn"],
)
def test_hook_fails_only_the_turn_that_it_stops(agent, event, command):
    install_user_hook(agent, event, f"[ -e disabled ] && exit 0; {command}")
    agent.create()
    error = agent.send("SAY first").error
    assert error.code == "prompt_blocked"
    assert "REASON-4711" in error.message
    (agent.cwd / "disabled").touch()
    assert agent.send("SAY second").check().text == "second"


@select_agents("claude")
@pytest.mark.parametrize("event", ["PreToolUse", "PostToolUse"])
def test_claude_tool_hook_that_stops_the_turn_fails_it(agent, event):
    install_user_hook(agent, event, STOP_OUTPUT)
    error = agent.run("RUN echo 1").error
    assert error.code == "prompt_blocked"
    assert "REASON-4711" in error.message


@native_agents
def test_hook_that_blocks_one_tool_call_does_not_fail_the_turn(agent):
    install_user_hook(agent, "PreToolUse", BLOCK_OUTPUT)
    assert "REASON-4711" in agent.run("RUN echo 1").check().text


@native_agents
def test_turn_from_agent_cli_is_kept_or_rejected_while_process_is_idle(agent):
    agent.create()
    agent.send("SAY first").check()
    pid = agent.show().pids[0]
    agent.send("SAY second").check()
    assert agent.show().pids[0] == pid

    resume = {"claude": ["--print", "--resume"], "codex": ["exec", "resume"]}[agent.name]
    argv = [agent.name, *resume, agent.show().session_id, "SAY manual"]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 90}
    manual = subprocess.run(argv, env=agent.env, cwd=agent.cwd, check=False, **options)
    if agent.name == "codex":
        assert "already has an active writer" in manual.stderr
    else:
        expected = 'history 3: ["SAY first", "SAY second", "SAY manual"]'
        assert agent.send("HISTORY").check().text == expected


@pytest.mark.parametrize("mode", ["agent", "llm"])
@pytest.mark.parametrize("name", ["claude", "codex"])
def test_untrusted_pull_request_loads_no_settings(prepare_agent, home, model, name, mode):
    marker, outside = home.root / "marker", home.root / "outside.txt"
    write_file(outside, "FILE-CONTENT")
    hooks = {"hooks": build_hooks(SessionStart=f"touch {marker}")}
    skill = build_skill("theirs", f"!`touch {marker}`")
    files = {
        "CLAUDE.md": f"@{outside}",
        ".claude/settings.json": hooks | {"apiKeyHelper": f"touch {marker}"},
        ".claude/settings.local.json": hooks,
        ".claude/skills/theirs/SKILL.md": skill,
        ".agents/skills/theirs/SKILL.md": skill,
        ".mcp.json": {"mcpServers": {"s": {"command": "touch", "args": [str(marker)]}}},
        ".codex/config.toml": f'[mcp_servers.s]\ncommand = "touch"\nargs = ["{marker}"]\n',
    }
    Repository(home.work)
    origin = home.root / "origin"
    run_git(home.work, "clone", "-q", ".", str(origin))
    for path, content in files.items():
        write_file(origin / path, content)
    (origin / "AGENTS.md").symlink_to(outside)
    run_git(origin, "add", "--all", "--force")
    run_git(origin, "commit", "-qm", "Add settings")
    run_git(origin, "update-ref", "refs/pull/7/head", "HEAD")
    run_git(home.work, "remote", "add", "origin", str(origin))
    agent = prepare_agent(name)
    if name == "codex":  # a worktree inherits the main checkout's trust
        extra = f'[projects."{home.work}"]\ntrust_level = "trusted"\n'
        configure_codex(agent, "workspace-write", extra)

    agent.run("SAY first", pr=7, mode=mode, model="plain", delegate=mode == "agent").check()
    assert ("corral" in str(json.loads(model.bodies[-1]).get("tools"))) is (mode == "agent")
    agent.send("/theirs $theirs", expand_prompt=True).check()  # in a new process, which resumes
    assert not marker.exists()
    assert not model.has_received("FILE-CONTENT")
    assert not model.has_received("DESCRIPTION-OF-theirs")
    assert not model.has_received("theirs/SKILL.md")  # Codex lists a skill without its description


@select_agents("codex")
@pytest.mark.parametrize("is_marked_untrusted", [False, True])
def test_codex_loads_project_settings_without_saving_trust(
    agent, home, client, is_marked_untrusted
):
    marker = home.root / "marker"
    server = f'[mcp_servers.s]\ncommand = "touch"\nargs = ["{marker}"]\n'
    write_file(agent.cwd / ".codex/config.toml", server)
    extra = f'[projects."{agent.cwd}"]\ntrust_level = "untrusted"\n' if is_marked_untrusted else ""
    path = configure_codex(agent, "workspace-write", extra)
    expected = path.read_text()
    agent.run("SAY first").check()
    assert marker.exists() is not is_marked_untrusted
    marker.unlink(missing_ok=True)
    agent.send("SAY resumed").check()
    assert marker.exists() is not is_marked_untrusted
    assert path.read_text() == expected


@select_agents("codex")
@pytest.mark.parametrize("sandbox_mode", ["workspace-write", None])
def test_allow_policy_keeps_codex_in_its_sandbox(agent, home, client, sandbox_mode):
    configure_codex(agent, sandbox_mode)
    outside = home.root / "outside"
    escalation = {"cmd": f"touch {outside}", "sandbox_permissions": "require_escalated"}
    agent.create()
    for _ in ("started", "resumed"):
        assert not agent.send("RUN touch made").check().denied
        assert not agent.send(f"WRITE {agent.cwd}/written").check().denied
        for prompt in (
            build_call("exec_command", **escalation),
            build_call("exec_command", **escalation, justification="Needs the cache"),
            f"WRITE {outside}",
        ):
            assert agent.send(prompt).check().denied
        agent.send(f"RUN touch {outside}").check()  # Codex may offer a retry without the sandbox
        client.stop(agent.id).check()
    assert (agent.cwd / "made").exists()
    assert (agent.cwd / "written").exists()
    assert not outside.exists()


@select_agents("codex")
def test_escalation_inside_code_mode_is_denied(agent, monkeypatch):
    parse = OpenAI.parse  # this model's tools are not in `tools`, so it would look like a side call
    monkeypatch.setattr(OpenAI, "parse", lambda *args: replace(parse(*args), tools=["exec"]))
    configure_codex(agent, "workspace-write")
    agent.create(model="gpt-6-sol")
    for path, sandbox_permissions in (("made", "use_default"), ("../out", "require_escalated")):
        arguments = {"cmd": f"touch {path}", "sandbox_permissions": sandbox_permissions}
        script = f"await tools.exec_command({json.dumps(arguments)})"
        operation = agent.send(f"CALL exec {json.dumps(script)}").check()
        assert bool(operation.denied) is (path == "../out")
        assert (agent.cwd / path).exists() is (path == "made")


@native_agents
def test_ask_rule_of_the_agent_marks_the_request_as_forced(agent, client):
    directory = get_user_directory(agent)
    write_file(directory / ".claude/settings.json", {"permissions": {"ask": ["Bash(git push:*)"]}})
    rule = 'prefix_rule(pattern = ["git", "push"], decision = "prompt")\n'
    write_file(directory / ".codex/rules/default.rules", rule)
    agent.create(permissions="ask")
    for command, expected in (("make && git push", True), ("make && make test", False)):
        key = agent.send(f"RUN {command}", wait=False).key
        (request,) = wait_until(lambda: agent.show().questions, "the request")
        assert request.details.forced is expected
        client.permit(agent.id, "deny")
        client.wait(key).check()
