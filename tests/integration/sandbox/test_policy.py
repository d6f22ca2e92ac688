"""Which sandbox and which permissions work gets: from options, config.toml, a parent or a batch."""

from pathlib import Path

import pytest

from tests.integration.workspaces.repository import Repository
from tests.support.driver import CONFLICT, expect_error


@pytest.fixture
def read_marker(home, scripted):
    """A step that outputs "visible", or in a sandbox "hidden"."""
    return expose_scripted_agent(home, scripted)


def expose_scripted_agent(home, scripted):
    settings = {"sandbox.read": [scripted.command[3]], "sandbox.write": [scripted.command[4]]}
    home.configure(settings)
    (marker := home.root / "marker").write_text("visible")
    return f"sh cat {marker} 2>/dev/null || printf hidden"


def is_permitted(call, *arguments, **options):
    return not call(*arguments, unanswered="deny", **options).check().denied


def test_option_overrides_the_default_of_config_toml(home, cli, read_marker):
    def run_probe(*options):
        return home.json("run", "-p", "scripted", *options, read_marker)["text"]

    assert (run_probe(), run_probe("--sandbox")) == ("visible", "hidden")
    home.configure({"sandbox.default": True})
    assert (run_probe(), run_probe("--no-sandbox")) == ("hidden", "visible")
    assert cli("exec", "--", "sh", "-c", read_marker.removeprefix("sh ")).stdout == "hidden"


def test_permissions_default_to_allow_in_a_sandbox_only(home, client, read_marker):
    assert not is_permitted(client.run, "ask", "scripted")
    assert is_permitted(client.run, "ask", "scripted", sandbox=True)
    assert not is_permitted(client.run, "ask", "scripted", sandbox=True, permissions="ask")
    home.configure({"sandbox.default": True})
    assert is_permitted(client.run, "ask", "scripted")
    assert not is_permitted(client.run, "ask", "scripted", permissions="ask")
    assert not is_permitted(client.run, "ask", "scripted", sandbox=False)


def test_agent_keeps_its_sandbox_and_a_repeat_its_result(home, client, read_marker):
    home.configure({"sandbox.default": True})
    agent = client.run(read_marker, "scripted", key="first").check().agent_id
    home.configure({"sandbox.default": False})
    client.daemon_restart()
    assert client.run(read_marker, "scripted", key="first").repeated
    assert client.send(agent, read_marker).text == "hidden"
    assert is_permitted(client.send, agent, "ask")
    assert client.show(agent).sandboxed
    client.run("say hi", "scripted", key="unconfined").check()
    error = expect_error(client.run, "say hi", "scripted", key="unconfined", sandbox=True)
    assert error.code == CONFLICT


def test_allow_host_without_a_sandbox_is_a_usage_error(home):
    for options in ([], ["--no-sandbox"]):
        error = home.json("run", "-p", "demo", "--allow-host", "a.example", *options, "hi", code=2)
        assert "--allow-host applies to a sandbox only" in error["error"]["message"]
    assert home.json("ls", "--all") == []


def test_descendants_inherit_the_sandbox_but_not_higher_permissions(client, read_marker):
    client.create("scripted", key="parent", sandbox=True, permissions="edits").check()
    client.group("group", parent="parent")
    for parent in ("parent", "group"):
        assert client.run(read_marker, "scripted", parent=parent).text == "hidden"
        assert not is_permitted(client.run, "ask", "scripted", parent=parent)


def test_child_cannot_be_wider_than_its_parent(home, client, scripted, read_marker):
    inside, outside, extra = home.work / "inside", home.root / "work-sibling", home.root / "extra"
    Repository(home.work)
    for directory in (inside, outside, extra, home.work / ".claude", home.work / ".git/hooks"):
        directory.mkdir(exist_ok=True)
    scripted.set_hook("start", "advertise additionalDirectories")
    (home.work / "link").symlink_to(outside)
    workspace = client.workspace_create(cwd=outside).check().workspace_id
    options = {"sandbox": True, "allow_host": "*.a.example:443", "add_dir": extra}
    client.create("scripted", key="parent", **options).check()
    for options, expected_text in [
        ({"sandbox": False}, "without a sandbox"),
        ({"allow_host": "b.example"}, "reach the host b.example"),
        ({"allow_host": "x.a.example"}, "reach the host x.a.example"),
        ({"cwd": outside}, "outside"),
        ({"cwd": "link"}, "outside"),
        ({"cwd": outside, "worktree": True}, "outside"),
        ({"workspace": workspace}, "outside"),
        ({"cwd": extra}, "outside"),
        ({"cwd": ".claude"}, "read-only"),
        ({"add_dir": outside}, f"write {outside}"),
        ({"add_dir": ".git/hooks"}, "write"),
    ]:
        error = expect_error(client.run, "say hi", "scripted", parent="parent", **options)
        assert (error.code, expected_text in error.message) == ("forbidden", True), error
    assert expect_error(client.workspace_create, parent="parent").code == "forbidden"
    assert len(client.ls()) == 1
    options = {"parent": "parent", "cwd": inside, "add_dir": extra, "allow_host": "x.a.example:443"}
    assert client.run(read_marker, "scripted", **options).text == "hidden"


def test_child_prompts_only_agents_inside_its_parents_sandbox(home, client, read_marker):
    Repository(home.work)
    options = {"sandbox": True, "worktree": True}
    parent = client.create("scripted", key="parent", **options).check()
    for wider_options in (
        {"workspace": parent.workspace_id},
        {"workspace": parent.workspace_id, "sandbox": True, "allow_host": "a.example"},
        options,
    ):
        agent = client.create("scripted", **wider_options).check().agent_id
        assert expect_error(client.send, agent, "say hi", parent="parent").code == "forbidden"
    assert expect_error(client.create, "scripted", parent="parent").code == "forbidden"
    child = client.create("scripted", parent="parent", worktree=True).check()
    assert Path(child.cwd) not in (home.work, Path(parent.cwd))
    assert client.send(child.agent_id, read_marker, parent="parent").text == "hidden"


def test_key_does_not_follow_a_creation_that_has_another_sandbox(client, scripted, read_marker):
    client.run("say hi", "scripted", key="parent", sandbox=True).check()
    scripted.set_hook("initialize", "gate launch")
    client.create("scripted", key="holder", creation_key="shared", wait=False)
    scripted.wait_for_gate("launch")
    error = expect_error(client.create, "scripted", creation_key="shared", parent="parent")
    assert error.code == CONFLICT


def test_fork_and_fallback_keep_the_sandbox(home, client, scripted, read_marker):
    scripted.set_hook("start", "advertise fork")
    source = client.run("say hi", "scripted", sandbox=True).check().agent_id
    assert client.run(read_marker, fork=source).check().text == "hidden"
    operation = client.run("outage never 600", "scripted", sandbox=True, fallback="demo").check()
    assert (operation.provider, client.show(operation.agent_id).sandboxed) == ("demo", True)


def test_batch_file_cannot_override_the_commands_sandbox(home, cli, read_marker):
    (home.root / "tasks.toml").write_text(
        f'[defaults]\nprovider = "scripted"\nprompt = "{read_marker}"\n'
        'sandbox = true\nallow-host = "a.example"\nmax_memory = "1G"\n'
        '[[task]]\nid = "confined"\n[[task]]\nid = "unconfined"\nsandbox = false\n'
    )
    result = cli("batch", "../tasks.toml", "--sandbox")
    assert (result.code, "tasks.toml:11" in result.stderr) == (2, True), result
    assert [task["text"] for task in home.json("batch", "../tasks.toml")] == ["hidden", "visible"]


def test_batch_with_allow_host_and_no_sandbox_starts_no_task(home, cli):
    tasks = '[[task]]\nid = "a"\n[[task]]\nid = "b"\nallow_host = "a.example"\n'
    (home.work / "tasks.toml").write_text(f'[defaults]\nprovider = "demo"\nprompt = "hi"\n{tasks}')
    result = cli("batch", "tasks.toml")
    assert (result.code, "Add `sandbox = true`" in result.stderr) == (2, True), result
    assert home.json("ls", "--all") == []
