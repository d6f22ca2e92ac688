"""`corral open`, with an agent whose interactive mode prints how it was started."""

import shlex
from pathlib import Path

import pytest

from tests.integration.workspaces.repository import Repository, commit_files, run_git
from tests.support.processes import is_alive


@pytest.fixture(autouse=True)
def program(home, scripted):
    path = home.root / "opencode"
    path.write_text(
        f'#!/bin/sh\n[ "$2" = acp ] && exec {shlex.join(scripted.command)}\n'
        'echo "$*"; pwd; echo "$COLOR,$CORRAL_KEEPER,$OPENCODE_DISABLE_PROJECT_CONFIG"; exit 7\n'
    )
    path.chmod(0o755)
    home.add_provider("own", [str(path), "--own", "acp"], {"COLOR": "red"})
    return path


def test_open_stops_the_agent_and_runs_its_program(home, client, cli, scripted):
    (directory := home.work / "sub").mkdir()
    agent = client.run("hold", "own", cwd=directory, key="k", wait=False).agent_id
    next(event for event in client.events(agent, follow=True) if event.text == "ready")
    result = cli("open", agent)
    session_id = client.show(agent).session_id
    assert result.stdout.splitlines() == [f"--own --session={session_id}", str(directory), "red,,"]
    assert result.code == 7
    assert not any(map(is_alive, scripted.read_agent_pids()))
    assert client.inspect("k").result == "canceled"
    assert "hold" in client.send(agent, "history").check().text


def test_open_restores_an_untrusted_worktree_and_disables_its_settings(home, client, cli):
    repository = Repository(home.work)
    run_git(home.root, "clone", "-q", home.work, origin := home.root / "origin")
    run_git(origin, "update-ref", "refs/pull/7/head", commit_files(origin, {"new.txt": "new"}))
    repository.git("remote", "add", "origin", origin)
    operation = client.run("say hi", "own", pr=7, archive=True).check()
    assert not Path(operation.cwd).exists()
    assert cli("open", operation.agent_id).stdout.splitlines()[1:] == [operation.cwd, "red,,1"]
    assert Path(operation.cwd, "new.txt").exists()


def test_agent_is_not_opened_on_settings_that_sandboxed_work_wrote(home, client, cli):
    agent = client.create("own").check().agent_id
    client.send(agent, "say hi").check()
    assert cli("exec", "--sandbox", "--", "touch", "opencode.json").code == 0
    error = home.json("open", agent, code=1)["error"]
    assert error["code"] == "untrusted_settings"
    assert f"{home.work}/opencode.json," in error["message"]
    assert client.show(agent).status == "idle"
    Path(error["message"].rpartition("delete ")[2]).unlink()
    assert cli("open", agent).code == 7


def test_claude_is_not_opened_on_nested_skills_that_sandboxed_work_wrote(home, client, cli):
    agent = client.create("own").check().agent_id
    client.send(agent, "say hi").check()
    home.configure({"providers.own.kind": "claude", "providers.own.command": ["echo"]})
    for name in ("existing", "sub/new"):
        (home.work / name / ".claude/skills").mkdir(parents=True)
    (home.work / "existing/.claude/skills/SKILL.md").touch()
    assert cli("exec", "--sandbox", "--", "touch", "existing/AGENTS.md").code == 0
    assert cli("open", agent).stdout.startswith("--resume=")
    name = "sub/new/.claude/skills/SKILL.md"
    assert cli("exec", "--sandbox", "--", "touch", name).code == 0
    error = home.json("open", agent, code=1)["error"]
    assert error["code"] == "untrusted_settings"
    assert f"{home.work}/{name}," in error["message"]


def test_agent_that_cannot_be_opened_is_left_running(home, client, program):
    agent = client.create("scripted").check().agent_id
    assert home.json("open", agent, code=2)["error"]["code"] == "unsupported_option"
    assert client.show(agent).status == "idle"
    agent = client.create("own").check().agent_id
    program.unlink()
    assert home.json("open", agent, code=1)["error"]["code"] == "command_not_found"
    assert client.show(agent).status == "idle"


def test_agent_without_a_conversation_is_not_opened(home, client):
    agent = client.create("own").check().agent_id
    assert "no conversation" in home.json("open", agent, code=1)["error"]["message"]
