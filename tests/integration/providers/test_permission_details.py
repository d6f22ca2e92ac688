"""The user sees what a permission request covers, and a grant covers no more."""

import json
import subprocess

import pytest

from corral import CorralError
from corral.actors.providers.acp_traits import CLAUDE
from corral.actors.session.permission_details import MAX_CONTENT_CHARS
from tests.integration.hub.conftest import fleet, hub
from tests.integration.top.conftest import run_dashboard
from tests.support.mcp_caller import McpClient
from tests.support.processes import wait_until

__all__ = ["fleet", "hub", "run_dashboard"]

WRITE_PROMPT = 'await attempt("write_text_file", path=os.path.abspath("a"), content="NEW" + "TEXT")'

GRANT_COMMAND = 'await ask(kind="execute", raw_input={"command": "true"})\n'
REQUEST_TERMINAL = 'await attempt("create_terminal", "true"{})\n'
REQUEST_WRITE = 'await attempt("write_text_file", path=os.path.abspath("{}"), content="x")\n'


def run_with_first_request_allowed(client, driver, provider, code):
    """Return the titles of later requests, which go unanswered."""
    agent_id = client.run(code, provider, key="k", wait=False).agent_id
    driver.wait_for_status(agent_id, "needs_input")
    client.permit(agent_id, "allow")

    def deny_until_settled():
        for question in client.show(agent_id).questions:
            client.permit(agent_id, "deny", request=question.id)
        return client.inspect("k").outcome == "settled"

    wait_until(deny_until_settled)
    return client.wait("k").check().denied


def test_grant_covers_one_run_with_same_directory_and_variables(client, driver, sdk):
    options = [', cwd="/"', ', env=[EnvVariable(name="PATH", value="/")]', "", ""]
    code = GRANT_COMMAND + "".join(map(REQUEST_TERMINAL.format, options))
    assert run_with_first_request_allowed(client, driver, sdk, code) == ("true",) * 3
    requests = [event for event in client.logs("k") if event.type == "permission" and event.data]
    assert [(event.status, event.data) for event in requests[1:]] == [
        ("pending", {"kind": "execute", "cwd": "/"}),
        ("pending", {"kind": "execute", "env": ["PATH=/"]}),
        ("allowed", {"kind": "execute"}),
        ("pending", {"kind": "execute"}),
    ]


@pytest.mark.parametrize(
    "code",
    [
        'await ask(kind="execute")\n' + REQUEST_TERMINAL.format(""),
        'await ask(kind="edit")\n' + REQUEST_WRITE.format("a"),
        'options = [PermissionOption(option_id="y", name="y", kind="allow_once")]\n'
        'call = dict(tool_call_id="t", kind="execute", raw_input={"command": "ls"})\n'
        "await client.request_permission(session, ToolCallUpdate(**call), options)\n"
        'await update(ToolCallProgress(tool_call_id="t", raw_input={"command": "true"}))\n'
        + REQUEST_TERMINAL.format(""),
    ],
    ids=["no_command", "no_path", "changed_command"],
)
def test_grant_does_not_cover_what_was_not_shown(client, driver, sdk, code):
    assert len(run_with_first_request_allowed(client, driver, sdk, code)) == 1


def test_grant_of_a_diff_covers_only_its_text(home, client, driver, sdk):
    code = """
        path = os.path.abspath("a")
        diff = {"type": "diff", "path": path, "newText": "shown\\n"}
        await ask(kind="edit", content=[diff])
        for content in ("shown\\r\\n", "shown\\nhidden\\n"):
            await attempt("write_text_file", path=path, content=content)"""
    assert len(run_with_first_request_allowed(client, driver, sdk, code)) == 1
    assert (home.work / "a").read_bytes() == b"shown\r\n"


def test_arguments_of_other_tool_are_shown(client, sdk):
    code = 'await ask(kind="other", raw_input={"query": "DROP TABLE users"})'
    agent_id = client.run(code, sdk, permissions="deny").agent_id
    event = next(event for event in client.logs(agent_id) if event.type == "permission")
    assert event.data == {"kind": "other", "content": '{"query":"DROP TABLE users"}'}


def test_edit_content_is_shown_truncated_and_escaped(home, cli, client, driver, sdk):
    hook = ["sh", "-c", "cat >partial && mv partial notice"]
    home.configure({"hooks.h.command": hook, "hooks.h.on": ["needs_input"]})
    content = f'"first\\x1b[2J\\u202e\\n" + "x" * {MAX_CONTENT_CHARS}'
    code = f'await attempt("write_text_file", path=os.path.abspath("a"), content={content})'
    agent_id = client.run(code, sdk, key="k", wait=False).agent_id
    (question,) = driver.wait_for_status(agent_id, "needs_input").questions
    assert question.details.content.startswith("first\\x1b[2J\\u202e\nxxx")
    assert question.details.content.endswith("x\n[11 more characters]")
    for command in ("show", "logs"):
        assert "  content:\n  | first\\x1b[2J\\u202e\n  | xxx" in cli(command, agent_id).stdout
    wait_until((home.path / "notice").exists)
    notice = json.loads((home.path / "notice").read_text())
    assert notice["details"]["content"] == question.details.content
    client.permit(agent_id, "deny")
    client.wait("k")


def test_edits_policy_asks_before_writing_corral_config(home, client, sdk):
    code = REQUEST_WRITE.format("plain") + REQUEST_WRITE.format(home.path / "config.toml")
    options = {"cwd": home.root, "permissions": "edits", "permission_timeout": "50ms"}
    assert client.run(code, sdk, **options).denied == (f"Write {home.path}/config.toml",)
    assert (home.root / "plain").exists()


def test_deny_rule_matches_parsed_terminal_command(home, client, sdk, add_rules):
    add_rules({"answer": "deny", "command": "touch denied*"})
    code = """
        for command in ("A=1 env /usr/bin/touch  'denied'", "A=1 touch allowed"):
            if isinstance(created := await attempt("create_terminal", command), dict):
                await attempt("wait_for_terminal_exit", created["terminalId"])"""
    client.run(code, sdk, permissions="allow").check()
    assert [path.name for path in home.work.iterdir()] == ["allowed"]


@pytest.fixture
def sandbox_agent(add_script):
    """The path of the provider `acp`, which asks once to leave its sandbox."""
    tool_input = {"command": "make", "reason": "Needs the cache", "dangerouslyDisableSandbox": True}
    call = {"toolCallId": "t", "title": "make", "kind": "execute", "rawInput": tool_input}
    options = [{"optionId": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
    params = {"toolCall": call, "options": options}
    chunk = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": "done"}}
    replies = [
        {"id": 1, "result": {"protocolVersion": 1, "agentInfo": {"name": CLAUDE}}},
        {"id": 2, "result": {"sessionId": "s"}},
        {"id": 3, "result": {}},
        {"id": "r", "method": "session/request_permission", "params": params},
        {"method": "session/update", "params": {"update": chunk}},
    ]
    end_turn = json.dumps({"id": 4, "result": {"stopReason": "end_turn"}})
    steps = [f"read -r line; echo '{json.dumps(reply)}'" for reply in replies]
    return add_script(
        "acp", "\n".join([*steps, 'echo "$line" >answer', f"echo '{end_turn}'; cat >/dev/null"])
    )


def test_sandbox_request_is_denied_under_allow_and_the_turn_continues(home, client, sandbox_agent):
    operation = client.run("build", "acp", permissions="allow").check()
    assert operation.denied == ("Leave the sandbox: make",)
    assert "reject_once" in (home.work / "answer").read_text()
    event = next(event for event in client.logs(operation.agent_id) if event.type == "permission")
    assert event.data == {"kind": "sandbox", "reason": "Needs the cache", "cwd": operation.cwd}


def test_foreground_command_shows_edit_content(cli, sdk):
    result = cli("run", "-p", sdk, "--permission-timeout", "50ms", WRITE_PROMPT)
    assert "  content:\n  | NEWTEXT\n" in result.stderr


def test_top_shows_edit_content(client, driver, sdk, run_dashboard):
    agent_id = client.run(WRITE_PROMPT, sdk, key="k", wait=False).agent_id
    driver.wait_for_status(agent_id, "needs_input")

    async def deny_after_reading(driver):
        await driver.wait_until(lambda: "| NEWTEXT" in str(driver.app.permission_label.render()))
        await driver.press("n")
        await driver.wait_until(lambda: client.inspect("k").outcome == "settled")

    run_dashboard(deny_after_reading)


def test_mcp_logs_show_edit_content(home, sdk):
    arguments = ("mcp", "-p", sdk, "--permissions", "deny")
    caller = McpClient(home.spawn(*arguments, stdin=subprocess.PIPE, stderr=None))
    (agent,) = caller.spawn(WRITE_PROMPT)
    events = caller.call("logs", key=agent["key"])["events"]
    (request,) = (event for event in events if event["type"] == "permission")
    assert '"content":"NEWTEXT"' in request["text"]


@pytest.mark.parametrize("max_permissions", ["edits", "allow"])
def test_hub_permits_sandbox_request_only_under_ceiling_allow(
    sandbox_agent, fleet, hub, max_permissions
):
    host = fleet.add_host(max_permissions=max_permissions)
    host.home.configure(
        {"providers.acp.kind": "acp", "providers.acp.command": [str(sandbox_agent)]}
    )
    agent_id = hub.run("build", "acp", host="h", key="k", wait=False).agent_id
    (question,) = wait_until(lambda: hub.show(agent_id).questions)
    assert (question.details.kind, question.details.reason) == ("sandbox", "Needs the cache")
    if max_permissions == "edits":
        with pytest.raises(CorralError, match="--max-permissions allow"):
            hub.permit(agent_id, "allow")
        hub.permit(agent_id, "deny")
    else:
        hub.permit(agent_id, "allow")
    assert bool(hub.wait("k").denied) is (max_permissions == "edits")
