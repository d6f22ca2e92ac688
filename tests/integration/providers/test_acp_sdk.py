"""ACP's client side, against the official SDK as the agent."""

import os
import stat

import pytest

from tests.support.processes import DEADLINE_S, is_alive, kill_together, wait_until

MISSING, INVALID, FAILED, UNKNOWN_METHOD = -32002, -32602, -32603, -32601


@pytest.fixture
def run_code(client, sdk):
    def get_answer(code, permissions="allow", **options):
        return client.run(code, sdk, permissions=permissions, **options).check().output["answer"]

    return get_answer


def wait_for_pid(path):
    return int(wait_until(lambda: path.exists() and path.read_text(), "a terminal's pid"))


def test_write_creates_file_and_read_selects_lines(home, run_code):
    path = home.work / "new" / "notes.txt"
    results = run_code(
        f"""
        await attempt("write_text_file", "{path}", "a much longer first draft\\n" * 9)
        await attempt("write_text_file", "{path}", "one\\r\\ntwo\\nthrée\\nfour")
        return [
            await attempt("read_text_file", "{path}"),
            await attempt("read_text_file", "{path}", line=2, limit=2),
            await attempt("read_text_file", "{path}.missing"),
            await attempt("read_text_file", "notes.txt"),
        ]""",
        permissions="edits",
    )
    full_text, part = "one\r\ntwo\nthrée\nfour", "two\nthrée\n"
    assert results == [{"content": full_text}, {"content": part}, MISSING, INVALID]
    umask = os.umask(0o22)
    os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o666 & ~umask
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o777 & ~umask


def test_file_access_outside_workspace_is_rejected(home, run_code):
    outside = home.root / "outside"
    outside.mkdir()
    (outside / "secret").write_text("secret")
    (home.work / "link").symlink_to(outside)
    (home.work / "dangling").symlink_to(outside / "made")
    paths = [
        outside / "secret",
        *(home.work / name for name in ("../outside/secret", "link/secret")),
    ]
    results = run_code(f"""
        paths = {[str(path) for path in (*paths, home.work / "dangling")]}
        reads = [await attempt("read_text_file", path) for path in paths]
        return reads + [await attempt("write_text_file", path, "x") for path in paths]""")
    assert results == [FAILED] * 8
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("secret", "secret")]


def test_fifo_or_binary_file_is_rejected_without_blocking(home, run_code):
    os.mkfifo(home.work / "pipe")
    (home.work / "binary").write_bytes(b"\xff\xfe")
    results = run_code(f"""
        return [
            await attempt("read_text_file", "{home.work}/pipe"),
            await attempt("write_text_file", "{home.work}/pipe", "x"),
            await attempt("read_text_file", "{home.work}/binary"),
        ]""")
    assert results == [FAILED] * 3


def test_deny_policy_allows_only_reads(home, client, sdk):
    (home.work / "a").write_text("text")
    code = f"""
        return [
            await attempt("read_text_file", "{home.work}/a"),
            await attempt("write_text_file", "{home.work}/a", "x"),
            await attempt("create_terminal", "touch ran"),
        ]"""
    operation = client.run(code, sdk, permissions="deny").check()
    assert operation.output["answer"] == [{"content": "text"}, FAILED, FAILED]
    assert operation.denied == (f"Write {home.work}/a", "touch ran")
    assert os.listdir(home.work) == ["a"]


def test_approved_tool_call_covers_its_terminal(home, client, driver, sdk):
    code = """
        await ask(kind="execute", raw_input={"command": "touch granted"})
        await attempt("wait_for_terminal_exit", await terminal("touch granted"))
        return await attempt("create_terminal", "touch other")"""
    agent = client.run(code, sdk, key="k", wait=False).agent_id
    driver.wait_for_status(agent, "needs_input")
    client.permit(agent, "allow")
    assert [
        question.title for question in driver.wait_for_status(agent, "needs_input").questions
    ] == ["touch other"]
    client.permit(agent, "deny")
    assert client.wait("k").output["answer"] == FAILED
    assert os.listdir(home.work) == ["granted"]


def test_symlink_created_during_permission_request_is_rejected(home, client, driver, sdk):
    (home.work / "directory").mkdir()
    code = f"return await attempt('write_text_file', '{home.work}/directory/made', 'x')"
    agent = client.run(code, sdk, key="k", wait=False).agent_id
    driver.wait_for_status(agent, "needs_input")
    (home.work / "directory").rmdir()
    (home.work / "directory").symlink_to(home.root)
    client.permit(agent, "allow")
    assert client.wait("k").output["answer"] == FAILED
    assert not (home.root / "made").exists()


def test_terminal_inherits_environment_and_captures_both_streams(home, run_code):
    results = run_code(
        """
        variables = [EnvVariable(name="OWN", value="own")]
        script = 'echo $CALLERS $OWN "$0"; pwd >&2; cat; exit 3'
        name = await terminal("sh", args=["-c", script, "$(a b)"], env=variables)
        steps = ("wait_for_terminal_exit", "terminal_output", "release_terminal", "terminal_output")
        missing = await attempt("create_terminal", "no-such-program", args=["x"])
        return [await attempt(step, name) for step in steps] + [missing]""",
        env={"CALLERS": "callers"},
    )
    exit_status, text = {"exitCode": 3}, f"callers own $(a b)\n{home.work}\n"
    output = {"output": text, "truncated": False, "exitStatus": exit_status}
    assert results == [exit_status, output, {}, MISSING, FAILED]


def test_terminal_output_is_truncated_at_character_boundary_and_kill_works(run_code):
    results = run_code("""
        name = await terminal("seq 100000; printf 'ééé'; exec sleep 600", output_byte_limit=5)
        while (await attempt("terminal_output", name))["output"] != "éé":
            await asyncio.sleep(0.01)
        await attempt("kill_terminal", name)
        return await attempt("terminal_output", name)""")
    assert results == {"output": "éé", "truncated": True, "exitStatus": {"signal": "SIGTERM"}}


SIGTERM_IGNORING_TERMINAL = """
    await terminal("trap '' TERM; setsid sh -c 'echo $$ >pid; exec sleep 600' & wait")
    while not os.path.exists("pid"):
        await asyncio.sleep(0.01)
"""


@pytest.mark.parametrize("end", ["cancel", "stop", "success", "exit"])
def test_terminals_are_terminated_with_their_agent(containment, home, client, sdk, end):
    last_statement = {"success": "return 1", "exit": "os._exit(1)"}.get(
        end, "await asyncio.sleep(600)"
    )
    code = f"{SIGTERM_IGNORING_TERMINAL}    {last_statement}"
    agent = client.run(code, sdk, key="k", permissions="allow", wait=False).agent_id
    if end in ("cancel", "stop"):
        assert wait_for_pid(home.work / "pid") in client.show(agent).pids
        assert (client.cancel("k") if end == "cancel" else client.stop(agent)).outcome == "settled"
    else:
        assert client.wait("k").outcome == "settled"
    assert not is_alive(int((home.work / "pid").read_text() or 0))
    wait_until(
        lambda: not list(home.path.glob("state/keepers/session-*")), "removal of the keepers' files"
    )


def test_interrupt_reports_running_terminal(home, client, sdk):
    code = "await terminal('echo $$ >pid; exec sleep 600'); await asyncio.sleep(600)"
    agent = client.create(sdk, permissions="allow").agent_id
    client.send(agent, code, wait=False)
    pid = wait_for_pid(home.work / "pid")
    assert client.interrupt(agent).left_running == (pid,)


def test_terminal_runs_once_and_keeps_output_after_daemon_crash(home, client, driver, sdk):
    code = """
        first = await terminal("echo over")
        await attempt("wait_for_terminal_exit", first)
        name = await terminal("echo before; echo $$ >>pid; until [ -e go ]; do sleep .01; done; id")
        await attempt("wait_for_terminal_exit", name)
        later = await terminal("echo $CALLERS")
        await attempt("wait_for_terminal_exit", later)
        ended = [await attempt("terminal_output", item) for item in (first, name, later)]
        return [item["output"][:11] for item in ended]"""
    client.run(code, sdk, key="k", permissions="allow", env={"CALLERS": "kept"}, wait=False)
    pid = wait_for_pid(home.work / "pid")
    driver.kill_daemon()
    (home.work / "go").touch()
    assert client.wait("k").output["answer"] == ["over\n", "before\nuid=", "kept\n"]
    assert wait_for_pid(home.work / "pid") == pid


def test_deadline_terminates_terminal_while_daemon_is_down(home, client, driver, sdk):
    agent = client.create(sdk, permissions="allow").agent_id
    code = "await terminal('echo $$ >pid; exec sleep 600'); await asyncio.sleep(600)"
    client.send(agent, code, key="k", timeout=DEADLINE_S, wait=False)
    pid = wait_for_pid(home.work / "pid")
    driver.kill_daemon()
    wait_until(lambda: not is_alive(pid), "the terminal to end")
    assert client.wait("k").result == "timed_out"


def test_killed_terminal_keeper_without_cgroup_gives_unknown_outcome(
    home, monkeypatch, client, sdk
):
    monkeypatch.setenv("CORRAL_CGROUP", "off")
    code = "await terminal('echo $PPID >pid; exec sleep 600'); await asyncio.sleep(600)"
    client.run(code, sdk, key="k", permissions="allow", wait=False)
    kill_together([wait_for_pid(home.work / "pid")])
    assert client.wait("k").outcome == "unknown"
    assert client.resolve("k", "failed").outcome == "settled"


def test_llm_mode_offers_no_tools_and_denies_requests(home, run_code):
    home.configure({"providers.sdk.mcp_servers.docs.command": ["/bin/docs"]})
    code = "return seen, await ask(kind='read'), await attempt('create_terminal', 'true')"
    seen, permission_result, terminal = run_code(code, mode="llm")
    assert (seen["servers"], permission_result, terminal) == ([], "reject_once", UNKNOWN_METHOD)
    assert not seen["capabilities"]["terminal"]
    assert not any(seen["capabilities"]["fs"].values())


def test_model_mode_and_options_are_set_before_prompt(home, client, sdk, run_code):
    home.configure({"providers.sdk.mode": "plan", "providers.sdk.options.effort": "high"})
    seen = run_code("return seen", model="large")
    assert (seen["engine"], seen["mode"], seen["effort"]) == ("large", "plan", "high")
    refused = client.run("return 1", sdk, model="huge")
    assert (refused.error.code, refused.delivered) == ("agent_start_failed", False)
    assert "There is no huge" in refused.error.message


def test_mcp_servers_reach_agent_and_secrets_are_not_stored(home, client, sdk):
    servers = {
        "docs.command": ["/bin/docs", "--key=hunter-1"],
        "docs.env.TOKEN": "hunter-2",
        "web.url": "http://127.0.0.1:9/mcp",
        "web.headers.Authorization": "hunter-3",
    }
    home.configure({f"providers.sdk.mcp_servers.{key}": value for key, value in servers.items()})
    code = "return json.loads(json.dumps(seen['servers']).replace('hun' + 'ter-', '#'))"
    docs, web = client.run(code, sdk).check().output["answer"]
    assert (docs["command"], docs["args"]) == ("/bin/docs", ["--key=#1"])
    assert docs["env"] == [{"name": "TOKEN", "value": "#2"}]
    assert (web["type"], web["headers"]) == ("http", [{"name": "Authorization", "value": "#3"}])
    client.daemon_stop()
    files = [path for path in (home.path / "state").rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter-" in path.read_bytes()] == []


def test_unsupported_mcp_transport_is_named_in_error(home, client, sdk):
    home.configure(
        {"providers.sdk.mcp_servers.a.url": "x", "providers.sdk.mcp_servers.a.sse": True}
    )
    assert "over sse" in client.run("return 1", sdk).error.message


def test_required_login_fails_unless_auth_method_is_set(home, client, sdk, run_code):
    assert client.run("return 1", sdk, env={"NEEDS_LOGIN": "1"}).error.code == "agent_login_refused"
    home.configure({"providers.sdk.auth_method": "api-key"})
    assert run_code("return seen['login']", env={"NEEDS_LOGIN": "1"}) == "api-key"


def test_external_conversation_is_adopted_with_session_resume(client, sdk):
    operation = client.run("return seen['resumed']", sdk, resume_session="begun-by-hand").check()
    assert (
        operation.output["answer"] == client.show(operation.agent_id).session_id == "begun-by-hand"
    )


def test_call_tokens_are_summed_and_reported_cost_is_used(client, sdk):
    code = """
        usage = Usage(total_tokens=120, input_tokens=100, output_tokens=20, cached_read_tokens=40)
        for _ in range(2):
            await update(SessionUpdateTokenUsage(usage=usage, model="small-1"))
        await update(UsageUpdate(used=1, size=2, cost=Cost(amount=0.25, currency="USD")))"""
    usage = client.run(code, sdk).check().usage
    assert (usage.input_tokens, usage.output_tokens, usage.cost_usd) == (200, 40, 0.25)


@pytest.mark.parametrize("request_code", ["ask(kind='execute')", "terminal('touch ran')"])
def test_withdrawn_request_is_canceled(home, client, driver, sdk, request_code):
    code = f"""
        asking = asyncio.create_task({request_code})
        while not os.path.exists("go"):
            await asyncio.sleep(0.01)
        asking.cancel()
        await asyncio.sleep(600)"""
    agent = client.run(code, sdk, key="k", wait=False).agent_id
    driver.wait_for_status(agent, "needs_input")
    (home.work / "go").touch()
    assert driver.wait_for_status(agent, "running").questions == ()
    permission_result = [event.status for event in client.logs(agent) if event.type == "permission"]
    assert permission_result == ["pending", "canceled"]


def test_updates_are_logged_and_last_message_is_answer(client, sdk):
    code = """
        await update(AgentThoughtChunk(content=TextContentBlock(text="hmm")))
        await say("I will look.")
        entry = PlanEntry(content="look", priority="high", status="pending")
        await update(AgentPlanUpdate(entries=[entry]))
        await update(ToolCallStart(tool_call_id="t", title="Look", kind="read", raw_input={"n": 1}))
        found = ContentToolCallContent(content=TextContentBlock(text="found"))
        await update(ToolCallProgress(tool_call_id="t", status="failed", content=[found]))"""
    done = client.run(code, sdk).check()
    assert done.text == '{"answer": null}'
    events = [
        (event.type, event.text, event.data)
        for event in client.logs(done.agent_id)
        if event.type != "status"
    ]
    assert events[1:-2] == [
        ("thought", "hmm", None),
        ("text", "I will look.", None),
        ("plan", None, {"entries": [{"content": "look", "status": "pending"}]}),
        ("tool_call", None, {"input": {"n": 1}}),
        ("tool_result", "found", None),
    ]
