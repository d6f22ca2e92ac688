"""Permission requests that are answered by policies, rules and users."""

import json
import subprocess

import pytest

from corral.actors.providers.codex_sandbox import HOOK_COMMAND
from tests.support.driver import expect_error
from tests.support.processes import wait_until


@pytest.mark.parametrize(
    ("policy", "kind", "expected_option"),
    [
        ("allow", "execute", "allow_once"),
        ("deny", "read", "reject_once"),
        ("edits", "read", "allow_once"),
    ],
)
def test_policy_selects_option_by_kind(client, policy, kind, expected_option):
    assert client.run(f"ask {kind}", "scripted", permissions=policy).text == expected_option


def test_permit_for_unknown_or_closed_request_is_rejected(client, driver):
    agent = client.run("ask\nask", "scripted", key="k", wait=False).agent_id
    (first,) = driver.wait_for_status(agent, "needs_input").questions
    assert expect_error(client.permit, agent, "allow", request="0").code == "nothing_to_permit"
    client.permit(agent, "deny", request=first.id)
    driver.wait_for_status(agent, "needs_input")
    assert expect_error(client.permit, agent, "allow", request=first.id).code == "nothing_to_permit"
    driver.kill_daemon()
    client.permit(agent, "deny")
    assert client.wait("k").denied == ("scripted execute",) * 2


def test_unanswered_request_fails_turn(client):
    failed = client.run("ask", "scripted", permission_timeout="50ms")
    assert (failed.error.code, failed.denied) == ("permission_unanswered", ("scripted execute",))


def test_edits_policy_resolves_symlinks(home, client, driver, sdk):
    (home.work / "link").symlink_to(home.root)
    (home.root / "alias").symlink_to(home.work)
    code = """
        paths = ["{0}/alias/inside", "{0}/work/link/outside"]
        return [await ask(kind="edit", locations=[ToolCallLocation(path=p)]) for p in paths]"""
    agent = client.run(
        code.format(home.root), sdk, key="k", permissions="edits", wait=False
    ).agent_id
    driver.wait_for_status(agent, "needs_input")
    client.permit(agent, "deny")
    assert client.wait("k").output["answer"] == ["allow_once", "reject_once"]


def test_rules_override_policy_and_apply_without_restart(client, add_rules):
    agent = client.create("scripted", permissions="allow").agent_id
    assert client.send(agent, "ask fetch").text == "allow_once"
    add_rules({"answer": "deny", "tool": "fetch"}, {"answer": "allow", "command": "scripted *"})
    assert client.send(agent, "ask fetch").text == "reject_once"
    assert client.send(agent, "ask execute", permissions="ask").text == "allow_once"


def test_invalid_answer_leaves_request_open(cli, client, driver):
    agent = client.run("ask", "scripted", key="k", wait=False).agent_id
    requests = driver.wait_for_status(agent, "needs_input").questions
    assert cli("permit", agent, "maybe").code == 2
    assert client.show(agent).questions == requests
    assert cli("permit", agent, "allow").code == 0
    assert client.wait("k").text == "allow_once"


def test_allow_always_is_never_selected_and_denial_is_reported(client, scripted):
    options = [{"optionId": kind, "kind": kind} for kind in ("allow_always", "reject_always")]
    params = {"toolCall": {"toolCallId": "t", "title": "all"}, "options": options}
    frame = json.dumps({"id": "r", "method": "session/request_permission", "params": params})
    assert client.run(rf"raw {frame}\n", "scripted", permissions="allow").denied == ("all",)
    (answer,) = wait_until(
        lambda: [message for message in scripted.read_messages() if message.get("id") == "r"]
    )
    assert answer["result"]["outcome"]["optionId"] == "reject_always"


@pytest.mark.parametrize(
    ("tool_input", "expected_status"),
    [
        ({"command": "make"}, 0),
        ({"command": 'echo "sandbox_permissions": 1'}, 0),
        ({"command": "make", "sandbox_permissions": "require_escalated"}, 1),
    ],
)
def test_codex_hook_command_fails_for_an_escalation(tool_input, expected_status):
    data = json.dumps({"tool_input": tool_input}).encode()
    hook = subprocess.run(["sh", "-c", HOOK_COMMAND], input=data, check=False)
    assert hook.returncode == expected_status
