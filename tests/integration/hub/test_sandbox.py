"""Sandboxes through a hub: those that it requests, and those that a host requires."""

import pytest

from tests.integration.sandbox.test_policy import expose_scripted_agent, is_permitted
from tests.integration.workspaces.repository import Repository, commit_files
from tests.support.driver import expect_error


@pytest.fixture
def read_marker(host, scripted):
    return expose_scripted_agent(host.home, scripted)


def test_requested_sandbox_gets_the_highest_permissions_granted(hub, host, read_marker):
    assert hub.run(read_marker, "scripted", host="h").text == "visible"
    operation = hub.run(read_marker, "scripted", host="h", sandbox=True)
    assert (operation.text, hub.show(operation.agent_id).sandboxed) == ("hidden", True)
    assert is_permitted(hub.run, "ask read", "scripted", host="h", sandbox=True)
    assert not is_permitted(hub.run, "ask", "scripted", host="h", sandbox=True)
    host.client.hub_join(host.token, root=host.root, max_permissions="allow")
    assert is_permitted(hub.run, "ask", "scripted", host="h", sandbox=True)
    assert not is_permitted(hub.run, "ask", "scripted", host="h", key="unconfined")
    options = {"host": "h", "sandbox": True, "parent": "unconfined"}
    assert not is_permitted(hub.run, "ask", "scripted", **options)


@pytest.mark.parametrize("required_by", ["grant", "config"])
def test_hub_cannot_widen_the_sandbox_that_a_host_requires(
    fleet, hub, host, read_marker, required_by
):
    earlier_agent = hub.create("scripted", host="h").check().agent_id
    host.home.configure(
        {"sandbox.allow_hosts": ["*.a.example"], "sandbox.default": required_by == "config"}
    )
    grant = ["--root", host.root, "--max-permissions", "allow", "--allow-exec"]
    host.json("hub", "join", host.token, *grant, *["--sandbox"] * (required_by == "grant"))
    member = fleet.add_client()
    assert member.run(read_marker, "scripted", host="h", allow_host="x.a.example").text == "hidden"
    assert member.exec(["sh", "-c", read_marker.removeprefix("sh ")], host="h").text == "hidden"
    assert is_permitted(member.run, "ask", "scripted", host="h")
    assert not is_permitted(member.run, "ask", "scripted", host="h", permissions="ask")
    for options, expected_text in [
        ({"sandbox": False}, "without a sandbox"),
        ({"allow_host": "b.example"}, "b.example"),
        ({"env": {"A": "b"}}, "--env"),
        ({"agent_arg": "-v"}, "--agent-arg"),
        ({"mcp_config": {"mcpServers": {"s": {"command": "true"}}}}, "--mcp-config"),
        ({"resume_session": "s"}, "--resume-session"),
    ]:
        error = expect_error(member.run, "say hi", "scripted", host="h", **options)
        assert (error.code, expected_text in error.message) == ("forbidden", True), error
    assert expect_error(hub.send, earlier_agent, "say hi").code == "forbidden"


def test_setup_of_an_agents_commit_runs_in_the_sandbox_that_a_host_requires(hub, host, read_marker):
    Repository(host.root)
    script = read_marker.removeprefix("sh ")
    commit_files(host.root, {"corral.toml": f'[worktree]\nsetup = "{script}"\n'})
    operation = hub.workspace_create(host="h", worktree=True).check()
    assert operation.text == "visible"
    base = commit_files(operation.cwd, {"script": "as if an agent had written it"})
    host.client.hub_join(host.token, root=host.root, sandbox=True)
    assert hub.workspace_create(host="h", base=base).check().text == "hidden"


def test_required_sandbox_writes_no_git_directory_and_nothing_above_the_root(hub, host):
    Repository(host.root)
    host.client.hub_join(host.token, root=host.root, sandbox=True)
    for options in ({"cwd": ".git"}, {"add_dir": ".git/refs"}):
        assert "read-only" in expect_error(hub.run, "say hi", "demo", host="h", **options).message
    hub.run("say hi", "demo", host="h", cwd="src").check()
    host.client.hub_join(host.token, root=host.root / "src", sandbox=True)
    assert "that --root" in expect_error(hub.run, "say hi", "demo", host="h").message


def test_child_of_sandboxed_work_does_not_cross_machines(fleet, hub, host, read_marker):
    hub.exec(["true"], key="local", sandbox=True, cwd=fleet.hub.root).check()
    hub.run("say hi", "scripted", key="remote", host="h", sandbox=True).check()
    for options in ({"parent": "local", "host": "h"}, {"parent": "remote", "cwd": fleet.hub.root}):
        assert expect_error(hub.run, "say hi", "scripted", **options).code == "forbidden"


def test_older_host_gets_no_sandboxed_work_and_no_new_field(fleet, hub):
    old_host = fleet.add_raw_member("old")

    hub.run("say hi", "scripted", host="old", key="confined", sandbox=True, wait=False)
    assert old_host.answer_next_call()["type"] == "inspect"
    assert "cannot take --sandbox" in hub.wait("confined").error.message
    hub.run("say hi", "scripted", host="old", wait=False)
    request = old_host.answer_next_call(result="succeeded", phases=["run"])
    assert request.keys() - {"limits", "wait"} == {"type", "key", "prompt", "provider", "cwd"}
