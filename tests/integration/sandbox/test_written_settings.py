"""An agent without a sandbox does not start on settings that sandboxed work has written."""

# ruff: noqa: F811 - the fixtures are imported

from pathlib import Path

import pytest

from tests.integration.sandbox.test_files import (  # noqa: F401
    create_repository,
    run_shell,
    user_home,
    write_file,
)

COMMIT = "git -c user.name=t -c user.email=t@example.com commit -qm settings"


def run_agent(client, cwd, **options):
    return client.run("say hi", "scripted", cwd=cwd, **options)


def get_marker(operation, expected_path):
    """Return the file that the refusal tells the user to delete."""
    assert (operation.error.code, operation.delivered) == ("untrusted_settings", False)
    assert f"{expected_path}," in operation.error.message
    return Path(operation.error.message.rpartition("delete ")[2])


@pytest.mark.parametrize(
    "name",
    ["opencode.json", "sub/.mcp.json", "sub/.claude/settings.json", "sub/.github/skills/SKILL.md"],
)
def test_agent_is_refused_until_the_settings_are_reviewed(home, client, scripted, run_shell, name):
    write_file(home.work / "sub/.claude/settings.json")
    create_repository(home.work)
    run_shell(f"mkdir -p {Path(name).parent}; echo {{}} >{name}; touch -d 2001-01-01 {name}")
    run_shell("true")  # this sandbox mounts an existing opencode.json read-only
    marker = get_marker(run_agent(client, home.work / "sub"), home.work / name)
    assert not scripted.read_agent_pids()
    marker.unlink()
    run_agent(client, home.work / "sub").check()


def test_settings_that_the_sandbox_did_not_write_are_loaded(home, client, scripted, run_shell):
    for name in ("opencode.json", "sub/.claude/settings.json"):
        write_file(home.work / name)
    create_repository(home.work)
    run_shell(f"mkdir other; touch sub/new other/opencode.json; git add .; {COMMIT}")
    for name in ("opencode.json", ".claude/settings.local.json"):  # read-only in the sandbox
        write_file(home.work / name, "edited by the user")
    run_agent(client, home.work / "sub").check()
    run_agent(client, home.work / "sub", worktree=True).check()


def test_settings_of_an_added_directory_are_checked(home, client, scripted, run_shell):
    name = "sub/.claude/skills/new/SKILL.md"
    run_shell(f"mkdir -p {Path(name).parent}; touch {name}")
    get_marker(run_agent(client, home.work, add_dir=[home.work / "sub"]), home.work / name)
    run_agent(client, home.work).check()


def test_stopped_agent_is_not_resumed(home, client, scripted, run_shell):
    agent_id = run_agent(client, home.work).check().agent_id
    run_shell("touch opencode.json")
    get_marker(client.send(agent_id, "say hi"), home.work / "opencode.json")
    (home.work / "opencode.json").unlink()
    client.send(agent_id, "say hi").check()


def test_committed_settings_do_not_reach_a_worktree(home, client, scripted, run_shell):
    create_repository(home.work)
    run_shell(f"touch opencode.json; git add .; {COMMIT}; git rm -q opencode.json")
    get_marker(run_agent(client, home.work, worktree=True), home.work / "opencode.json")
