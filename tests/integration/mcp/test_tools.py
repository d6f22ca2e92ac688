"""`corral mcp`, for a caller that corral does not run."""

import asyncio
import json
import signal
import subprocess

from tests.support.driver import CONFLICT, Driver, get_state
from tests.support.processes import wait_until


def get_texts(agents):
    return [agent.get("text") for agent in agents]


def test_official_client_can_call_every_tool(home):
    import mcp

    program, *arguments = home.command
    server = mcp.StdioServerParameters(
        command=program, args=[*arguments, "mcp"], env={"CORRAL_HOME": str(home.path)}
    )

    async def call_every_tool():
        async with mcp.Client(server) as client:

            async def call(tool, **arguments):
                return (await client.call_tool(tool, arguments)).structured_content

            schemas = {tool.name: tool.input_schema for tool in (await client.list_tools()).tools}
            assert set(schemas) == {"spawn_agents", "send", "wait", "status", "logs", "cancel"}
            assert "$ref" not in json.dumps(schemas)
            assert (
                "scripted"
                in (await call("spawn_agents", tasks=[{"prompt": "x"}]))["error"]["message"]
            )

            tasks = [{"prompt": prompt, "provider": "scripted"} for prompt in ("say a", "hold")]
            succeeded, pending = (await call("spawn_agents", tasks=tasks, wait_seconds=0))["agents"]
            assert get_texts((await call("wait", keys=[succeeded["key"]]))["agents"]) == ["a"]
            assert get_texts(
                (await call("send", key=succeeded["key"], prompt="history"))["agents"]
            ) == ['["say a"]']
            assert {"type": "text", "text": "a"} in (await call("logs", key=succeeded["key"]))[
                "events"
            ]
            await call("cancel", keys=[pending["key"]])
            results = [agent["result"] for agent in (await call("status"))["agents"]]
            assert sorted(results) == ["canceled", "succeeded", "succeeded"]

    asyncio.run(call_every_tool())


def test_retry_through_restarted_server_launches_each_task_once(start_server, scripted):
    tasks = [{"prompt": "gate g\nsay same"}] * 2 + [{"prompt": "gate g\nsay other", "name": "o"}]
    first = start_server()
    abandoned_call, _ = (first.start_call("spawn_agents", tasks=tasks) for _ in range(2))
    first.notify("cancelled", requestId=abandoned_call)
    wait_until(lambda: len(scripted.read_prompts()) == 3, "three prompts")
    first.process.kill()

    second = start_server()
    retry = second.start_call("spawn_agents", tasks=tasks)
    assert [agent["status"] for agent in second.call("status")["agents"]] == ["running"] * 3
    scripted.open_gate("g")
    assert get_texts(second.wait_for_result(retry)["agents"]) == ["same", "same", "other"]
    assert all(agent["repeated"] for agent in second.spawn(*tasks))
    assert len(scripted.read_agent_pids()) == len(scripted.read_prompts()) == 3

    key = second.spawn(*tasks)[0]["key"]
    for name in ("", "", "again"):
        assert get_texts(second.call("send", key=key, prompt="say more", name=name)["agents"]) == [
            "more"
        ]
    assert scripted.read_prompts().count("say more") == 2


def test_call_returns_pending_after_max_wait_and_reports_progress(start_server, scripted):
    caller = start_server("--max-wait", "200ms")
    result = caller.call("spawn_agents", tasks=[{"prompt": "gate g\nsay late"}], wait_seconds=600)
    assert (result["agents"][0]["outcome"], "`wait`" in result["note"]) == ("pending", True)
    assert caller.notifications[0]["message"] == "Waiting for 1 of 1"
    assert len(caller.call("wait")["agents"]) == 1
    scripted.open_gate("g")
    keys = [result["agents"][0]["key"]]
    wait_until(
        lambda: get_texts(caller.call("wait", keys=keys)["agents"]) == ["late"], "the answer"
    )


def test_children_survive_server_exit_and_stop_on_group_cancel(start_server, client, scripted):
    caller = start_server("--key", "mine")
    keys = [agent["key"] for agent in caller.spawn("hold", "hold", wait_seconds=0)]
    caller.start_call("wait")
    caller.process.stdin.close()
    assert caller.process.wait(30) == 0
    assert {get_state(client.inspect(key)) for key in keys} == {("pending", None)}
    client.cancel("mine")
    assert {get_state(client.inspect(key)) for key in keys} == {("settled", "canceled")}
    assert Driver(client, scripted).get_live_pids() == []


def test_invalid_call_reports_cause_and_starts_nothing(start_server, home, scripted):
    home.configure({"limits.max_children": 2})
    (home.work / "outside-link").symlink_to(home.root)
    caller = start_server()
    for task, cause in [
        ({"cwd": ".."}, "outside"),
        ({"cwd": "outside-link"}, "outside"),
        ({"provider": "nobody"}, "no provider 'nobody'"),
        ({"timeout": "soon"}, "timeout"),
        ({"permissions": "allow"}, "unknown field `permissions`"),
        ({"prompt": ""}, "tasks[1].prompt"),
        ({"name": "first"}, "two tasks"),
    ]:
        error = caller.spawn({"prompt": "hi", "name": "first"}, {"prompt": "hi"} | task)
        assert cause in error["message"]
    assert caller.spawn("a", "b", "c")["code"] == "limit_exceeded"
    assert (
        "spawn_agents" in caller.wait_for_response(caller.start_call("spawn"))["error"]["message"]
    )
    assert scripted.read_agent_pids() == []
    caller.process.send_signal(signal.SIGTERM)
    assert caller.process.wait(30) == -signal.SIGTERM


def test_max_children_counts_only_pending_children_across_concurrent_calls(
    start_server, home, scripted
):
    home.configure({"limits.max_children": 2})
    caller = start_server()
    caller.spawn("say 1", "say 2")
    calls = [
        caller.start_call("spawn_agents", tasks=[{"prompt": f"hold\n{index}"}], wait_seconds=0)
        for index in range(5)
    ]
    assert (
        sorted("error" in caller.wait_for_result(call) for call in calls)
        == [False] * 2 + [True] * 3
    )
    assert get_texts(caller.spawn("say 1", "say 2")) == ["1", "2"]


def test_rejected_task_does_not_hide_other_results(start_server):
    caller = start_server()
    caller.spawn({"prompt": "say one", "name": "n"})
    rejected, succeeded = caller.spawn({"prompt": "say two", "name": "n"}, "say three")
    assert (rejected["error"]["code"], succeeded["text"]) == (CONFLICT, "three")


def test_long_answer_is_truncated_and_complete_in_logs(start_server, client):
    caller = start_server()
    (agent,) = caller.spawn("stream 1000")
    assert len(agent["text"]) < 41_000
    assert "`logs`" in agent["text"][-50:]
    page, text = {"more": True, "next": 0}, ""
    while page["more"]:
        page = caller.call("logs", key=agent["key"], after=page["next"])
        assert len(json.dumps(page)) < 45_000
        text += "".join(event["text"] for event in page["events"] if event["type"] == "text")
    assert text == client.wait(agent["key"]).text


def test_child_runs_in_requested_worktree(start_server, home):
    git = ["git", "-C", home.work, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-qm", "first", "--allow-empty"], check=True)
    (agent,) = start_server().spawn({"prompt": "sh git branch --show-current", "worktree": True})
    assert agent["text"].strip() == agent["branch"]
    assert agent["cwd"] != str(home.work)


def test_task_takes_checks_but_no_path_or_permission(start_server, home):
    server = start_server()
    schema = json.dumps({"type": "array"})
    (report,) = server.spawn({"prompt": "next say []\nsay no", "schema": schema, "attempts": 2})
    assert (report["result"], report["text"]) == ("succeeded", "[]")
    (path := home.work / "schema.json").write_text(schema)
    for option in ({"schema": str(path)}, {"allow": ["*"]}, {"verify": "true"}, {"attempts": 2}):
        result = server.call("spawn_agents", tasks=[{"prompt": "say hi", **option}])
        assert result["error"]["code"] == "invalid_request"


def test_send_survives_its_timeout_an_abandoned_call_and_server_exit(
    start_server, client, scripted
):
    caller = start_server("--key", "mine")
    send = {"key": caller.spawn("say first")[0]["key"], "prompt": "gate g\nsay late"}
    (pending,) = caller.call("send", **send, wait_seconds=0.05)["agents"]
    assert (pending["outcome"], "repeated" in pending) == ("pending", False)
    abandoned_call = caller.start_call("send", **send, name="abandoned")
    wait_until(lambda: len(client.ops(limit=0)) == 2, "two pending operations")
    caller.notify("cancelled", requestId=abandoned_call)
    caller.process.stdin.close()
    assert caller.process.wait(30) == 0
    scripted.open_gate("g")
    keys = [pending["key"], pending["key"].rpartition("/")[0] + "/abandoned"]
    assert [client.wait(key).text for key in keys] == ["late", "late"]
    assert len(scripted.read_prompts()) == 3


def test_max_children_counts_sends_that_still_wait(start_server, home, scripted):
    home.configure({"limits.max_children": 2})
    caller = start_server()
    key = caller.spawn("say first")[0]["key"]
    calls = [
        caller.start_call("send", key=key, prompt="gate g", name=str(index)) for index in range(5)
    ]
    for call in calls[2:]:
        assert caller.wait_for_result(call)["error"]["code"] == "limit_exceeded"
    scripted.open_gate("g")
    for call in calls[:2]:
        assert caller.wait_for_result(call)["agents"][0]["result"] == "succeeded"
