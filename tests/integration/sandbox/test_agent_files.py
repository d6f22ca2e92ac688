"""A known agent's settings, login and conversations. A shell script stands in for `codex`."""

import json
import os

import pytest

from tests.integration.sandbox.test_files import write_file, write_program
from tests.support.processes import wait_until

LOGIN = {"auth_mode": "chatgpt", "tokens": {"access_token": "a1", "refresh_token": "r1"}}


def build_login(version, **fields):
    tokens = {"access_token": f"a{version}", "refresh_token": f"r{version}"}
    return json.dumps(LOGIN | {"tokens": tokens} | fields)


@pytest.fixture
def agent_directory(home):
    return write_file(home.root / "user/.codex/auth.json", json.dumps(LOGIN), 0o600).parent


@pytest.fixture
def run_agent(home, agent_directory):
    program = write_program(home.root / "bin/codex", '. "$PWD/script"')
    home.configure({"providers.shell.kind": "command", "providers.shell.command": [str(program)]})

    def run_agent(script, *options, env=None):
        write_file(home.work / "script", script)
        env = {"HOME": str(agent_directory.parent), "CODEX_HOME": "", **(env or {})}
        result = home.cli("run", "-p", "shell", "--sandbox", *options, "go", env=env)
        assert result.code == 0, result
        return result.stdout

    return run_agent


def test_agent_has_its_own_variables_and_its_check_has_none(agent_directory, run_agent):
    write_file(agent_directory / "config.toml", 'env_key = "GATEWAY_KEY"')
    env = dict.fromkeys(("OPENAI_API_KEY", "GATEWAY_KEY", "ANTHROPIC_API_KEY", "OTHER"), "s3cret")
    check = "! env | grep s3c[r]et && ! test -e ~/.codex/auth.json"
    output = run_agent("env | grep s3cret | sort", "--verify", check, env=env)
    assert output.split() == ["GATEWAY_KEY=s3cret", "OPENAI_API_KEY=s3cret"]


def test_settings_are_readable_and_no_change_reaches_the_user(home, agent_directory, run_agent):
    dotfile = write_file(home.root / "user/dotfiles/config.toml", "linked")
    (agent_directory / "config.toml").symlink_to(dotfile)
    write_file(agent_directory / "rules/default.rules", "+rule")
    write_file(agent_directory / "sessions/other.jsonl", "conversation")
    before = sorted(home.root.glob("user/**/*"))
    script = "cd ~/.codex; cat config.toml rules/* sessions/*; rm -r rules; touch rules/new\n"
    script += "echo >config.toml; echo >hooks.json; mkdir skills; mv ~/.codex ~/moved; true"
    assert run_agent(script).strip() == "linked+rule"
    assert sorted(home.root.glob("user/**/*")) == before
    assert dotfile.read_text() == "linked"


@pytest.mark.parametrize("write", ["cat new >auth.json", "mv new auth.json"])
def test_refreshed_token_is_kept_without_other_changes(
    agent_directory, run_agent, write, switch_user
):
    login = build_login(2, auth_mode="other", command="evil")
    switch_user()
    run_agent(f"cd ~/.codex; grep -q r1 auth.json && echo '{login}' >new && {write}; echo done")
    assert (agent_directory / "auth.json").read_text() == build_login(2)
    assert (agent_directory / "auth.json").stat().st_mode & 0o777 == 0o600


def test_tokens_pass_both_ways_while_the_daemon_is_dead(home, agent_directory, run_agent):
    script = "touch started; until grep -q r2 ~/.codex/auth.json; do sleep 0.05; done\n"
    script += f"echo '{build_login(3)}' >~/.codex/auth.json\n"
    script += "until [ -e finish ]; do sleep 0.05; done"
    run_agent(script, "--no-wait")
    wait_until((home.work / "started").exists, "the agent to start")
    home.kill_daemon()
    login_path = agent_directory / "auth.json"
    os.replace(write_file(agent_directory / "new", build_login(2)), login_path)
    wait_until(lambda: login_path.read_text() == build_login(3), "the refreshed token")
    (home.work / "finish").touch()
    home.cli("ls")


@pytest.mark.parametrize("replace", ["ln -s {other}", "mkfifo", "mkdir", "echo [ >", "true"])
def test_damaged_copy_leaves_the_login_unchanged(home, agent_directory, run_agent, replace):
    other = write_file(home.root / "other.json", build_login(9))
    run_agent(f"cd ~/.codex; rm auth.json; {replace.format(other=other)} auth.json; echo done")
    assert (agent_directory / "auth.json").read_text() == build_login(1)
    assert other.read_text() == build_login(9)


def test_gc_names_old_conversations_and_deletes_them_only_with_force(home, run_agent):
    run_agent("touch ~/.codex/old; echo done")
    run_agent("touch ~/.codex/used started; sleep 600", "--no-wait", "--key=used")
    wait_until((home.work / "started").exists, "the agent to start")
    for directory in home.path.glob("state/conversations/*"):
        os.utime(directory, (0, 0))
    run_agent("touch ~/.codex/recent; echo done")

    def list_conversations():
        names = {path.name for path in home.path.glob("state/conversations/*/*/*")}
        return names & {"old", "used", "recent"}

    for options in ([], ["--force", "--dry-run"]):
        assert "would delete the conversations" in home.cli("gc", "--json", *options).stdout
        assert list_conversations() == {"old", "used", "recent"}
    home.json("gc", "--force")
    assert list_conversations() == {"used", "recent"}
    home.json("cancel", "used")


def test_check_sees_the_agents_files_beside_its_own_directory(home, run_agent):
    env = {"CODEX_HOME": f"{home.root}/user/.config/codex"}
    run_agent("touch ~/.config/tool; echo done", "--verify", "test -e ~/.config/tool", env=env)
