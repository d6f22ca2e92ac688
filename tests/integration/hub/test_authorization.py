"""The permissions of each principal, host grants, and revocation."""

import json
import os
import re
import stat

import pytest

from corral import Client
from corral.protocol.hub import wire
from tests.support.driver import UNKNOWN, expect_error, get_state
from tests.support.processes import is_alive, wait_until

CANCELED = ("settled", "canceled")


def is_logged(machine, pattern):
    lines = machine.home.read_daemon_log().splitlines()
    return any(re.search(pattern, json.loads(line)["message"]) for line in lines)


def test_used_or_expired_invitation_is_rejected(fleet, hub, host, tmp_path):
    other_machine = fleet.add_machine("other")
    assert (
        "only once"
        in other_machine.json("hub", "join", host.token, "--root", ".", code=1)["error"]["message"]
    )
    token = hub.hub_invite("late", client=True, expires=0.05)
    wait_until(lambda: hub.hub_ls()[-1].status == "expired")
    with Client(hub=token, home=tmp_path / "late") as late_client:
        assert "expired" in expect_error(late_client.ls).message
    assert is_logged(fleet.hub, "refused host 'h'.*only once")
    assert is_logged(fleet.hub, "refused client 'late'.*expired")


def test_invitation_key_cannot_list_operations(fleet, hub):
    invitee = fleet.connect_peer(wire.read_token(hub.hub_invite("program", client=True)))
    assert invitee.send_request("list_operations")["error"]["code"] == "forbidden"


def test_join_accepts_wrapped_token_and_rejects_malformed_token(fleet, hub):
    token, host = hub.hub_invite("h"), fleet.add_machine("h")
    for malformed_token in (token[:-30], token[8:], "corral1.", "é", f"{token[:40]}/{token[41:]}"):
        failure = host.cli("hub", "join", malformed_token, "--root", ".")
        assert failure.code == 2
        assert failure.stderr.startswith("corral: The invitation is incomplete.")
    wrapped_token = f"\ufeff {token[:70]}\r\n{token[70:]}\r\n"
    assert host.json("hub", "join", "-", "--root", ".", input=wrapped_token)["connected"]


def test_peer_with_unknown_key_gets_no_reply(fleet, hub):
    token = wire.read_token(hub.hub_invite("program", client=True))
    unknown_peer = fleet.connect_peer(token.with_key(wire.generate_secret_key()))
    unknown_peer.send_frame({"id": "1", "request": {"type": "hello", "protocol": 1}})
    wait_until(lambda: is_logged(fleet.hub, "refused an unknown key from 127.0.0.1"))
    assert fleet.connect_peer(token).send_request("hello", protocol=1)["welcome"]
    assert not unknown_peer.socket.poll(200)


def test_client_cannot_manage_hub_or_access_its_local_agents(fleet, hub, host, scripted):
    client, local_agent = (
        fleet.add_client(),
        hub.create("scripted", key="own", title="own").agent_id,
    )
    for call in (client.hub_ls, client.gc, client.daemon_stop, lambda: client.hub_revoke("h")):
        assert expect_error(call).code == "forbidden"
    assert "names no host" in expect_error(client.run, "say hi", "scripted").message
    for name in (local_agent, "own"):
        assert expect_error(client.send, name, "say hi").code == "agent_not_found"
        assert expect_error(client.logs, name).code == "agent_not_found"
    assert (client.ops(), client.ls(), scripted.read_prompts()) == ([], [], [])
    assert is_logged(fleet.hub, "refused client 'program'.*`revoke`")


def test_reader_can_read_but_not_modify_work_on_hosts(fleet, hub, host):
    reader = fleet.add_client("viewer", read_only=True)
    hub.run("say secret", "scripted", key="local")
    agent = fleet.add_client().run("say hi", "scripted", host="h", key="k", keep=True).agent_id
    [operation] = reader.ops()
    assert reader.inspect(operation.key).text == "hi"
    assert [listed.id for listed in reader.ls()] == [agent]
    assert "hi" in [event.text for event in reader.logs(agent)]
    for call in (reader.cancel, reader.renew, reader.stop, reader.drive):
        assert "read-only" in expect_error(call, operation.key).message
    assert (
        expect_error(reader.inspect, "local").code
        == expect_error(reader.wait, "local").code
        == "forbidden"
    )
    assert reader.show(agent).status == "idle"


def test_keys_of_different_principals_do_not_collide(fleet, hub, host):
    principals = {"a": fleet.add_client("a"), "b": fleet.add_client("b"), "hub": hub}
    host.client.cancel("k")
    agents = {}
    for name, principal in principals.items():
        operation = principal.run(
            f"say {name}", "scripted", host="h", key="k", title="t", keep=True
        )
        assert (operation.key, operation.text, operation.repeated) == ("k", name, False)
        agents[name] = operation.agent_id
    client_a, client_b = principals["a"], principals["b"]
    assert [item.key for item in client_a.ops() + client_a.ops(prefix="k") + client_a.ls()] == [
        "k"
    ] * 3
    assert client_a.send("t", "say again").agent_id == agents["a"]
    for host_name in (None, "h"):
        assert expect_error(client_a.stop, agents["b"], host=host_name).code == "agent_not_found"
        assert expect_error(client_a.logs, agents["b"], host=host_name).code == "agent_not_found"
    assert "reserved" in expect_error(client_a.cancel, hub.ops()[1].key).message
    client_a.cancel("k")
    assert client_b.show("t").status == "idle"


def test_hub_cannot_access_work_of_host_owner(fleet, hub, host):
    local_agent = host.client.create("scripted", cwd=host.root, key="own", title="own")
    assert hub.ls(host="h") == hub.workspace_ls(host="h") == []
    assert hub.workspace_inspect(local_agent.workspace_id, host="h").cwd is None
    for call in (hub.show, hub.logs, hub.stop, hub.drive):
        assert expect_error(call, local_agent.agent_id, host="h").code == "agent_not_found"
    assert (
        expect_error(hub.workspace_archive, local_agent.workspace_id, host="h").code
        == "workspace_not_found"
    )
    hub.cancel("own", host="h")
    shared_workspace_id = hub.run("say hi", "scripted", host="h", archive=True).check().workspace_id
    assert shared_workspace_id == local_agent.workspace_id
    assert expect_error(hub.workspace_archive, shared_workspace_id, host="h").code == "forbidden"
    assert host.client.show("own").status == "idle"


def test_cwd_outside_grant_root_is_rejected(fleet, hub, host, scripted):
    (host.root / "out").symlink_to(host.root.parent)
    os.mkdir(non_utf8_path := os.fsencode(host.root) + b"/\xff")
    os.symlink(non_utf8_path, host.root / "odd")
    for cwd in ("..", "/", "out", "out/home", f"{host.root}-sibling"):
        assert "outside" in expect_error(hub.run, "x", "scripted", host="h", cwd=cwd).message
        assert expect_error(hub.workspace_create, host="h", cwd=cwd).code == "forbidden"
    for cwd in ("odd", "d/" * 2047):
        assert expect_error(hub.run, "x", "scripted", host="h", cwd=cwd).code == "invalid_request"
    assert scripted.read_agent_pids() == []
    assert hub.run("x", "scripted", host="h", cwd="out/work").check().cwd == str(host.root)
    assert is_logged(host, "refused the hub at tcp://.*outside")


def test_default_grant_allows_edits_but_not_commands(fleet, hub, host, scripted):
    for options in ({"permissions": "allow"}, {"verify": "true"}, {"env": {"PATH": "."}}):
        assert expect_error(hub.run, "x", "scripted", host="h", **options).code == "forbidden"
    assert "--allow-exec" in expect_error(hub.exec, ["true"], host="h").message
    assert scripted.read_agent_pids() == []

    agent = hub.run("ask read\nask execute", "scripted", host="h", key="k", wait=False).agent_id
    wait_until(lambda: hub.show(agent).questions)
    hub.permit(agent, "allow")
    wait_until(lambda: hub.show(agent).questions)
    assert expect_error(hub.permit, agent, "allow").code == "forbidden"
    hub.permit(agent, "deny")
    hub.wait("k")
    assert [event.text for event in hub.logs(agent) if event.type == "text"] == [
        "allow_once",
        "reject_once",
    ]
    assert expect_error(hub.send, agent, "x", permissions="allow").code == "forbidden"


def test_rejoin_with_narrower_grant_applies_to_existing_agents(hub, fleet):
    host = fleet.add_host(max_permissions="allow")
    agent = hub.run("ask", "scripted", host="h", permissions="allow").check().agent_id
    host.client.hub_join(host.token, root=host.root, providers=["demo"], max_permissions="deny")
    failure = expect_error(hub.run, "x", "scripted", host="h", permissions="deny")
    assert "only demo" in failure.message
    assert hub.send(agent, "ask").denied


@pytest.mark.parametrize("action", ["revoke the client", "revoke the host", "leave"])
def test_revoke_or_leave_cancels_work_of_member(fleet, hub, host, scripted, action):
    client = fleet.add_client()
    local_agent = host.client.create("scripted", cwd=host.root).agent_id
    client.create("scripted", host="h", key="idle").check()
    client.run("escape", "scripted", host="h", key="running", wait=False)
    wait_until(scripted.read_child_pids)
    scripted.set_hook("session/new", "gate g")
    client.create("scripted", host="h", key="pending", wait=False)
    scripted.wait_for_gate("g")

    if action == "leave":
        assert host.json("hub", "leave")["status"] == "left"
    else:
        name = "program" if "client" in action else "h"
        assert fleet.hub.json("hub", "revoke", name)["unconfirmed"] == []
        assert is_logged(fleet.hub, f"revoked the (client|host) '{name}'")
    keys = [operation.key for operation in hub.ops() if not operation.key.endswith("idle")]
    assert [get_state(hub.wait(key)) for key in keys] == [CANCELED] * 2
    wait_until(
        lambda: list(filter(is_alive, scripted.read_agent_pids())) == scripted.read_agent_pids()[:1]
    )
    assert host.client.show(local_agent).status == "idle" and not any(
        map(is_alive, scripted.read_child_pids())
    )
    failure = expect_error(client.run, "x", "scripted", host="h")
    assert failure.code == ("forbidden" if "client" in action else "host_not_found")
    assert len(hub.hub_ls()) == 1


def test_work_on_unreachable_revoked_host_has_unknown_outcome(fleet, hub, host, scripted):
    hub.run("escape", "scripted", host="h", key="k", wait=False)
    wait_until(scripted.read_child_pids)
    host.proxy.disconnect()
    assert hub.hub_revoke("h").unconfirmed == ("k",)
    assert fleet.hub.json("wait", "k", code=3)["error"]["code"] == UNKNOWN
    host.proxy.restore()
    fleet.wait_for_process_exit()

    wait_until(lambda: is_logged(host, "left the hub"))
    host.client.hub_join(hub.hub_invite("h"), root=host.root)
    assert hub.run("escape", "scripted", host="h", key="k").outcome == "unknown"
    assert get_state(hub.resolve("k", "failed")) == ("settled", "failed")
    assert len(scripted.read_agent_pids()) == 1
    hub.run("say hi", "scripted", host="h").check()


def test_secrets_appear_only_in_private_key_files(fleet, hub, tmp_path):
    host, captured_bytes = fleet.add_host(allow_exec=True), bytearray()
    host.proxy.listeners.append(captured_bytes.extend)
    fleet.add_client().run("say canary", "scripted", host="h", env={"A": "hush-hush"}).check()
    hub.hub_revoke("program")
    assert captured_bytes and b"canary" not in captured_bytes

    files = list(tmp_path.glob("**/state/hub/*"))
    assert len(files) == 4
    for path in (*files, *(path.parent for path in files)):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077
    secrets = {host.token[8:], "hush-hush"}
    for path in files:
        secrets |= set(re.findall(r'"secret_key":"(.{40})"', path.read_text()))
    assert len(secrets) == 5
    for machine in (fleet.hub, host):
        machine.client.daemon_stop()
        for name, options in (("plain", ()), ("redacted", ("--redact",))):
            machine.json("trace", "export", "-o", machine.home.path / name, *options)
            assert machine.json("replay", machine.home.path / name)["diverged"] is False
        assert b"canary" not in (machine.home.path / "redacted").read_bytes()
        for path in machine.home.path.rglob("*"):
            if path.is_file() and path not in files:
                assert not [secret for secret in secrets if secret.encode() in path.read_bytes()], (
                    path
                )
