"""The options of unattended turns through a hub: grants, visibility and older hosts."""

from pathlib import Path

from tests.integration.workspaces.repository import Repository
from tests.support.driver import expect_error


def test_grant_covers_each_item_of_a_repeatable_option(fleet, hub, scripted):
    host = fleet.add_host(providers=["scripted", "demo"])
    scripted.set_hook("start", "advertise additionalDirectories")
    (host.root / "inside").mkdir()
    (host.root / "link").symlink_to(host.root.parent)
    workspace = hub.workspace_create(host="h").check().workspace_id
    for options, expected_text in [
        ({"add_dir": ["inside", ".."]}, "outside"),
        ({"add_dir": "link", "workspace": workspace}, "outside"),
        ({"fallback": ["demo:m", "claude:demo"]}, "the provider 'claude'"),
        ({"allow": "ls"}, "--allow-exec"),
        ({"agent_arg": "-v"}, "--allow-exec"),
        ({"mcp_config": {"mcpServers": {"s": {"command": "sh"}}}}, "--allow-exec"),
    ]:
        error = expect_error(hub.run, "say hi", "scripted", host="h", **options)
        assert (error.code, expected_text in error.message) == ("forbidden", True), error
    assert scripted.read_agent_pids() == []
    hub.run("say hi", "scripted", host="h", add_dir="inside", fallback="demo:m").check()
    (message,) = scripted.read_messages("session/new")
    assert str(host.root / "inside") in str(message)


def test_member_forks_only_its_own_agents(fleet, hub, host, scripted):
    scripted.set_hook("start", "advertise fork")
    Repository(host.root)
    member, other_member = fleet.add_client(), fleet.add_client("other")
    source = member.run("sh echo new >new.txt", "scripted", host="h", worktree=True).check()
    fork = member.run("history", fork=source.agent_id, worktree=True).check()
    assert "echo new" in fork.text
    assert Path(fork.cwd, "new.txt").exists()
    assert "corral open" in fleet.hub.json("open", source.agent_id, code=2)["error"]["message"]

    peer = fleet.add_raw_member(client=True)  # the Client would look the source up first
    owners_agent = host.client.run("say private", "scripted", cwd=host.root).agent_id
    for agent in (source.agent_id, owners_agent):
        assert expect_error(other_member.run, "hi", fork=agent, host="h").code == "agent_not_found"
        request = {"type": "run", "key": agent, "prompt": "hi", "provider": "scripted", "cwd": "."}
        peer.send_frame({"id": agent, "host": "h", "request": request | {"fork": agent}})
        assert peer.receive_frame()["error"]["code"] == "agent_not_found"


def test_fork_makes_no_worktree_of_a_repository_that_contains_the_root(fleet, hub, host):
    Repository(host.root)
    host.client.hub_join(host.token, root=host.root / "src")
    source = hub.run("say hi", "scripted", host="h").check()
    assert expect_error(hub.run, "hi", fork=source.agent_id, worktree=True).code == "forbidden"


def test_older_host_gets_no_field_that_it_cannot_decode(fleet, hub):
    old_host = fleet.add_raw_member("old")

    hub.run("say hi", "scripted", host="old", key="effort", effort="low", wait=False)
    assert old_host.answer_next_call()["type"] == "inspect"
    assert "cannot take --effort" in hub.wait("effort").error.message
    hub.run("say hi", "scripted", host="old", outage_timeout="6h", waits_for_login=True, wait=False)
    request = old_host.answer_next_call(result="succeeded", phases=["run"])
    assert (request["type"], request.get("limits", {})) == ("run", {})


def test_checks_and_attempts_run_on_the_host(fleet, hub, host):
    Repository(host.root)
    options = {"host": "h", "attempts": 2}
    prompt, schema = 'next say [1]\nsay ["one"]', {"items": {"type": "integer"}}
    operation = hub.run(prompt, "scripted", schema=schema, **options).check()
    assert (operation.output, operation.attempt_count) == ([1], 2)
    assert hub.run("say {}", "scripted", schema={"type": "array"}, host="h").output is None
    operation = hub.run("next say no\nsay no", "scripted", require_changes=True, **options)
    assert (operation.error.code, operation.attempt_count) == ("no_changes", 2)


def test_parent_and_grant_filter_the_allow_patterns_of_a_remote_agent(fleet, hub):
    host = fleet.add_host(allow_exec=True)
    options = {"permissions": "edits", "unanswered": "deny"}
    agent_id = hub.create("scripted", host="h", allow="scripted *", **options).check().agent_id
    for key, pattern in (("narrow", "make*"), ("wide", "scripted *")):
        hub.run("hold", "scripted", host="h", key=key, allow=pattern, wait=False, **options)
    assert not hub.send(agent_id, "ask").check().denied
    assert not hub.send(agent_id, "ask", parent="wide").check().denied
    assert hub.send(agent_id, "ask", parent="narrow").denied
    for key in ("narrow", "wide"):
        hub.cancel(key)
    host.client.hub_join(host.token, root=host.root)
    assert hub.send(agent_id, "ask").denied
