"""Every kind of request, through a hub."""

import asyncio
import json
import subprocess

import pytest

from corral import AsyncClient, Client, CorralError
from tests.support.driver import expect_error
from tests.support.processes import is_alive, wait_until


def create_repository(path):
    path.mkdir()
    (path / "a.txt").write_text("one\n")
    script = "git init -q; git add .; git -c user.name=t -c user.email=t@t.invalid commit -qm one"
    subprocess.run(["sh", "-ec", script], cwd=path, check=True)
    return path


def test_cli_sets_up_hub_and_runs_lists_and_cancels_remote_work(fleet, scripted):
    hub, host = fleet.add_machine("other-hub"), fleet.add_machine("h")
    (host.root / "app").mkdir()
    assert "hub" not in (hub.json("daemon", "start") and hub.home.get_daemon_pids())
    hub.json("hub", "listen", "127.0.0.1:0")
    token = hub.json("hub", "invite", "h")["token"]
    host.json("hub", "join", token, "--root", ".", env={"WHOSE": "host"})
    assert [(row["name"], row["connected"]) for row in hub.json("hub", "ls")] == [("h", True)]

    run = ("run", "env WHOSE\nenv SECRET", "-p", "scripted", "--host", "h", "--cwd", "app")
    operation = hub.json(*run, "--key", "k", env={"WHOSE": "hub", "SECRET": "hub"})
    assert (operation["text"], operation["cwd"], operation["host"]) == (
        "hostunset",
        str(host.root / "app"),
        "h",
    )
    assert hub.json(*run, "--key", "k") == operation | {"repeated": True}
    assert hub.json("run", "x", *run[2:], "--key", "k", code=4)
    assert hub.json("run", *run[1:4], "--key", "k", code=4)

    detached = hub.json("run", "escape", *run[2:], "--key", "held", "--detach")
    wait_until(scripted.read_child_pids)
    assert hub.json("show", detached["agent_id"], "--host", "h")["status"] == "running"
    assert [row["key"] for row in hub.json("ls", "--host", "h")] == ["k", "held"]
    assert [row["key"] for row in hub.json("ops", "--host", "h")] == ["k", "held"]
    canceled = hub.json("cancel", "held", "--host", "h")
    assert (canceled["outcome"], canceled["result"]) == ("settled", "canceled")
    assert not any(map(is_alive, scripted.read_agent_pids() + scripted.read_child_pids()))
    lines = hub.cli("logs", detached["agent_id"], "--host", "h", "--json").stdout.splitlines()
    assert "held" in [json.loads(line).get("key") for line in lines]
    assert "ready" in hub.cli("attach", detached["agent_id"], "--host", "h").stdout
    assert hub.json("run", "x", "-p", "scripted", "--host", "typo", code=2)["error"]["code"] == (
        "host_not_found"
    )


def test_client_with_only_token_runs_streams_and_cancels(fleet, host, scripted, tmp_path):
    token, home = fleet.hub.client.hub_invite("program", client=True), tmp_path / "program"
    with Client(hub=token, home=home) as client:
        events = []
        operation = client.run(
            "say one", "scripted", host="h", key="k" * 512, on_event=events.append
        )
        assert (operation.key, operation.text) == ("k" * 512, "one")
        assert client.run("say two", "scripted", host="h", on_event=events.append).text == "two"
        assert "two" in [event.text for event in events]
        detached = client.run("escape", "scripted", host="h", key="held", wait=False)
        assert any(event.text == "ready" for event in client.events(detached.agent_id, follow=True))

    with Client(hub=token, home=home) as client:
        assert [(agent.host, agent.status) for agent in client.ls()][-1] == ("h", "running")
        assert client.cancel("held").outcome == "settled"
    assert not any(map(is_alive, scripted.read_agent_pids() + scripted.read_child_pids()))
    assert not (home / "state/journal.sqlite3").exists()


def test_asyncio_task_cancel_cancels_work_on_host(fleet, host, scripted, tmp_path):
    token = fleet.hub.client.hub_invite("program", client=True)

    async def run_and_cancel():
        async with AsyncClient(hub=token, home=tmp_path / "program", host="h") as client:
            runs = await asyncio.gather(*(client.run(f"say {n}", "scripted") for n in range(3)))
            assert [run.text for run in runs] == ["0", "1", "2"]
            task = asyncio.create_task(client.run("gate g", "scripted", key="k"))
            await asyncio.to_thread(scripted.wait_for_gate, "g")
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            return await client.inspect("k")

    operation = asyncio.run(run_and_cancel())
    assert (operation.outcome, operation.result) == ("settled", "canceled")
    assert not any(map(is_alive, scripted.read_agent_pids()))


def test_remote_agent_is_resolved_by_name_without_host(fleet, hub, scripted):
    fleet.add_host(max_permissions="allow")
    agent = hub.create("scripted", host="h", title="reviewer", creation_key="c").check().agent_id
    repeat = hub.create("scripted", host="h", title="reviewer", creation_key="c")
    assert (repeat.agent_id, repeat.repeated) == (agent, True)
    assert hub.inspect("unseen", creation_key="c", host="h").agent_id == agent

    hub.send("reviewer", "ask", key="asks", wait=False)
    wait_until(lambda: hub.show(agent[:8]).questions)
    hub.permit(agent, "allow")
    assert hub.wait("asks").text == "allow_once"
    assert hub.send(agent, "ask", key="asks").repeated

    hub.send(agent, "gate g", key="held", wait=False)
    scripted.wait_for_gate("g")
    hub.interrupt("reviewer").check()
    assert hub.wait("held").result == "canceled"
    hub.stop(agent).check()
    assert not any(map(is_alive, scripted.read_agent_pids()))
    assert hub.ls() == []


def test_cancel_after_completion_stops_idle_process_on_host(hub, host, scripted):
    hub.run("say done", "scripted", host="h", key="k", keep=True).check()
    assert is_alive(scripted.read_agent_pids()[0])
    operation = hub.cancel("k")
    assert (operation.outcome, operation.result, operation.text) == ("settled", "succeeded", "done")
    assert not is_alive(scripted.read_agent_pids()[0])


def test_send_to_archived_workspace_restores_and_resumes_under_one_key(hub, host, scripted):
    create_repository(host.root / "app")
    first = hub.run("sh echo two >>a.txt", "scripted", host="h", cwd="app", branch="fix").check()
    assert "+two" in hub.workspace_diff("fix").patch
    hub.workspace_archive(first.workspace_id, host="h").check()
    assert hub.workspace_inspect(first.workspace_id).recovery.kind == "recoverable"
    assert [row.status for row in hub.workspace_ls(all=True, host="h")] == ["archived"]

    second = hub.send(first.agent_id, "sh cat a.txt\nhistory", key="k", timeout=60).check()
    assert second.text.startswith("one\ntwo") and "echo two" in second.text
    assert hub.run("sh cat a.txt", "scripted", host="h", workspace="fix").text.startswith(
        "one\ntwo"
    )


def test_send_to_busy_agent_waits_for_earlier_operation(hub, host, scripted):
    agent = hub.run("gate g", "scripted", host="h", key="first", wait=False).agent_id
    scripted.wait_for_gate("g")
    hub.send(agent, "say next", key="second", wait=False)
    assert hub.send(agent, "say no", busy="fail").error.code == "agent_busy"
    assert len(scripted.read_prompts()) == 1
    scripted.open_gate("g")
    assert hub.wait("second").text == "next"


def test_parent_on_hub_limits_and_cancels_children_on_several_hosts(fleet, hub, scripted):
    fleet.add_host("a"), fleet.add_host("b")
    hub.run("hold", "scripted", key="parent", permissions="deny", wait=False)
    denied = hub.run("ask edit", "scripted", host="a", parent="parent", permissions="edits")
    assert denied.denied and denied.parent == "parent"
    for name in "ab":
        hub.run(f"gate {name}", "scripted", host=name, key=name, parent="parent", wait=False)
        scripted.wait_for_gate(name)
    assert hub.cancel("parent").outcome == "settled"
    assert [hub.inspect(name).result for name in "ab"] == ["canceled", "canceled"]
    assert not any(map(is_alive, scripted.read_agent_pids()))


def test_rejected_request_leaves_key_unused(hub, host):
    with pytest.raises(CorralError) as raised:
        hub.run("say hi", "missing", host="h", key="k", wait=False)
    assert raised.value.code == "provider_not_found"
    assert hub.run("say hi", "scripted", host="h", key="k").check().text == "hi"


def test_key_that_failed_before_delivery_runs_again(hub, host, scripted):
    scripted.set_hook("start", "exit 1")
    assert hub.run("say hi", "scripted", host="h", key="k").result == "failed"
    scripted.set_hook("start")
    assert hub.run("say hi", "scripted", host="h", key="k").check().text == "hi"


def test_allow_exec_enables_exec_verify_and_env(fleet, hub, monkeypatch):
    fleet.add_host(allow_exec=True)
    monkeypatch.setenv("SECRET", "of the hub")
    command = ["sh", "-c", "echo $ADDED ${SECRET:-unset}; exit 3"]
    operation = fleet.add_client().exec(command, host="h", env={"ADDED": "yes"})
    assert (operation.text, operation.exit_code) == ("yes unset\n", 3)
    failed = hub.run("say hi", "scripted", host="h", verify="false")
    assert failed.error.code == "verify_failed"
    sent = hub.send(failed.agent_id, "env ADDED\nenv SECRET", env={"ADDED": "too"})
    assert sent.text == "toounset"


def test_usage_on_hosts_is_counted_per_principal(fleet, hub, host):
    client = fleet.add_client()
    prompt = 'end end_turn {"usage": {"inputTokens": 5, "outputTokens": 2, "totalTokens": 7}}'
    assert client.run(prompt, "scripted", host="h").usage.input_tokens == 5
    hub.run(prompt, "scripted", host="h")
    for principal, tokens in ((client, 5), (hub, 10)):
        assert [row.input_tokens for row in principal.usage()] == [tokens]
        assert [row.input_tokens for row in principal.usage(host="h")] == [tokens]


def test_client_controls_only_its_own_agent(fleet, hub, host):
    client, other_client = fleet.add_client(), fleet.add_client("other")
    agent = client.create("scripted", host="h").check().agent_id
    for options in ({}, {"host": "h"}):
        assert expect_error(other_client.stop, agent, **options).code == "agent_not_found"
    client.interrupt(agent).check()
    client.stop(agent, host="h").check()
    assert client.show(agent).status == "stopped"
    client.archive(agent).check()
    assert client.show(agent).status == "archived"


def test_stop_with_host_ignores_local_agent_with_same_title(fleet, hub, host):
    local_agent = hub.create("scripted", title="twin", cwd=fleet.hub.root).check().agent_id
    remote_agent = hub.create("scripted", title="twin", host="h").check().agent_id
    assert expect_error(fleet.add_client().stop, local_agent).code == "agent_not_found"
    assert hub.stop("twin", host="h").check().agent_id == remote_agent
    assert (hub.show(local_agent).status, hub.show(remote_agent).status) == ("idle", "stopped")
