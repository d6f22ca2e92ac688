"""The facts that the Claude Code and Codex adapters attach to prompts, requests and usage."""

import json
import random
import tomllib

import pytest

from corral.actors.providers.codex_messages import build_literal_input
from corral.actors.providers.events import TurnEnded, UsageReport
from corral.actors.providers.history_file import HistoryFile
from corral.actors.session.io.history import has_new_messages
from tests.unit.providers.replay import Player, replay_recording, start_prompted_player
from tests.unit.providers.test_claude import build_request, build_result, build_system_frame
from tests.unit.providers.test_codex import (
    THREAD,
    build_notification,
    build_turn_completed,
    build_turn_response,
    build_turn_started,
)

CWD = "/home/user/repo"
WORKSPACE_WRITE = {"type": "workspaceWrite", "writableRoots": ["/data"], "excludeSlashTmp": True}


def start_codex_turn(sandbox):
    player = Player("codex")
    response = {"thread": {"id": THREAD}, "cwd": CWD, "sandbox": sandbox}
    player.play({"id": "thread/start 0", "result": response}, ("encode_prompt", "Go", "uuid"))
    player.play(build_turn_response(), build_turn_started())
    return player


def build_hook_frame(status):
    run = {"id": "permission-request:0:/<flags>:call", "sourcePath": "/<flags>", "status": status}
    run |= {"source": "sessionFlags", "eventName": "permissionRequest"}
    return build_notification("hook/completed", run=run)


def build_message_start(input_tokens):
    message = {"usage": {"input_tokens": input_tokens, "output_tokens": 1}}
    return {"type": "stream_event", "event": {"type": "message_start", "message": message}}


@pytest.mark.parametrize(
    ("members", "forced", "leaves_sandbox"),
    [
        ({}, False, False),
        ({"decision_reason_type": "workingDir"}, False, False),
        ({"decision_reason_type": "rule"}, True, False),
        ({"decision_reason_type": "hook"}, True, False),
        ({"decision_reason_type": "safetyCheck"}, True, False),
        ({"decision_reason_type": "other", "matched_ask_rule": {"source": "user"}}, True, False),
        (
            {"decision_reason_type": "subcommandResults", "classifier_approvable": False},
            True,
            False,
        ),
        ({"decision_reason_type": "sandboxOverride"}, False, True),
        ({"tool_name": "SandboxNetworkAccess"}, False, True),
    ],
)
def test_claude_request_is_classified(members, forced, leaves_sandbox):
    (permission,) = start_prompted_player("claude").play(
        build_request("a", subtype="can_use_tool", **members)
    )
    assert (permission.forced, permission.leaves_sandbox) == (forced, leaves_sandbox)


@pytest.mark.parametrize("has_sandbox", [False, True])
def test_claude_escalation_requires_sandbox(has_sandbox):
    player = Player("claude")
    response = {"subtype": "success", "response": {"sandbox_enabled": has_sandbox}}
    player.play({"type": "control_response", "response": response})
    members = {"input": {"dangerouslyDisableSandbox": True}, "decision_reason_type": "rule"}
    (permission,) = player.play(build_request("a", subtype="can_use_tool", **members))
    assert permission.leaves_sandbox is has_sandbox


@pytest.mark.parametrize(("command", "forced"), [("make && git  push", True), ("make; ls", False)])
def test_claude_ask_rule_is_found_in_a_compound_command(command, forced):
    player = start_prompted_player("claude")
    rules = [
        {"behavior": "ask", "rule": "Bash(git push:*)"},
        {"behavior": "allow", "rule": "Bash(ls)"},
    ]
    player.play({"type": "control_response", "response": {"response": {"state": {"rules": rules}}}})
    members = {"input": {"command": command}, "decision_reason_type": "subcommandResults"}
    assert player.play(build_request("a", subtype="can_use_tool", **members))[0].forced is forced


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("Write", {"content": "new\n"}, "new\n"),
        ("Edit", {"old_string": "a\nb", "new_string": "c"}, "@@\n-a\n-b\n+c"),
        ("Bash", {"content": "x"}, None),
    ],
)
def test_claude_request_has_content_and_reason(tool, arguments, expected):
    members = {"tool_name": tool, "input": arguments, "decision_reason": "Why"}
    (permission,) = start_prompted_player("claude").play(
        build_request("a", subtype="can_use_tool", **members)
    )
    assert (permission.content, permission.reason) == (expected, "Why")


@pytest.mark.parametrize(
    ("members", "code"),
    [
        ({"terminal_reason": "tool_deferred"}, "prompt_blocked"),
        ({"terminal_reason": "max_turns"}, "agent_error"),
        ({"terminal_reason": "a_new_reason"}, "agent_error"),
        ({"terminal_reason": "five_hour_line_reached"}, "agent_rate_limited"),
        ({"terminal_reason": "completed", "stop_reason": "max_tokens"}, "agent_error"),
    ],
)
def test_claude_success_with_unfinished_response_fails(members, code):
    (turn_end,) = start_prompted_player("claude").play(build_result("first", **members))
    assert turn_end.problem.code == code


def test_blocked_prompt_fails_the_turn_although_a_steer_succeeds():
    player = start_prompted_player("claude")
    notice = build_system_frame(
        "informational", prevent_continuation=True, content="No\n\nOriginal prompt: Go"
    )
    player.play(("encode_steer", "More", "second"), notice, build_result("first"))
    (turn_end,) = player.play(build_result("second", terminal_reason="completed"))
    assert turn_end.problem.code == "prompt_blocked"
    assert turn_end.problem.message.endswith(": No. Change the prompt or the hook.")


def test_claude_reports_input_tokens_per_call():
    reports = replay_recording("claude", "permission").get_events(UsageReport)
    assert [report.call_input_tokens for report in reports] == [150, 150, 150, 150, None]


def test_claude_joined_prompt_excludes_unprompted_usage():
    player = start_prompted_player("claude")
    player.play(build_result("first"), build_system_frame("init"))
    assert player.play(build_message_start(299))[-1].input_tokens == 299
    player.play(("encode_prompt", "Go", "second"))
    assert player.play(build_message_start(99))[-1].input_tokens == 99
    model_usage = {"m": {"inputTokens": 398, "outputTokens": 2, "costUSD": 4.0}}
    report, turn_end = player.play(
        build_result("second", model_usage_since_last_result=model_usage)
    )
    assert (report.input_tokens, report.output_tokens, report.cost_usd) == (99, 1, 1.0)
    assert turn_end == TurnEnded()


def test_codex_joined_prompt_excludes_unprompted_usage():
    def build_usage(total, last):
        usage = {"total": {"inputTokens": total}, "last": {"inputTokens": last}}
        return build_notification("thread/tokenUsage/updated", tokenUsage=usage)

    player = start_codex_turn(WORKSPACE_WRITE)
    player.play(
        build_turn_completed(),
        build_turn_started(),
        build_usage(300, 300),
        ("encode_prompt", "Go", "uuid"),
    )
    player.play(build_usage(400, 100), build_usage(450, 20))
    reports = [
        (report.input_tokens, report.call_input_tokens) for report in player.get_events(UsageReport)
    ]
    assert reports == [(300, 300), (100, 100), (150, None)]


@pytest.mark.parametrize(
    ("sandbox", "hook_status", "params", "expected"),
    [
        (WORKSPACE_WRITE, "completed", {}, False),
        (WORKSPACE_WRITE, "failed", {}, True),
        (WORKSPACE_WRITE, None, {}, True),
        (WORKSPACE_WRITE, "completed", {"approvalId": "sandbox-retry:1"}, True),
        (WORKSPACE_WRITE, "completed", {"additionalPermissions": {"network": {}}}, True),
        (WORKSPACE_WRITE, "completed", {"networkApprovalContext": {"host": "a.example"}}, True),
        ({"type": "dangerFullAccess"}, "failed", {}, False),
    ],
)
def test_codex_command_leaves_sandbox_unless_hook_confirms_confinement(
    sandbox, hook_status, params, expected
):
    player = start_codex_turn(sandbox)
    if hook_status:
        player.play(build_hook_frame(hook_status))
    params |= {"itemId": "call", "command": "make", "cwd": "/other", "reason": "Why"}
    (permission,) = player.play(
        build_notification("item/commandExecution/requestApproval", **params) | {"id": 0}
    )
    assert (permission.leaves_sandbox, permission.cwd, permission.forced) == (
        expected,
        "/other",
        False,
    )
    assert permission.reason.endswith("Why")


@pytest.mark.parametrize(
    ("sandbox", "path", "expected"),
    [
        (WORKSPACE_WRITE, f"{CWD}/a", False),
        (WORKSPACE_WRITE, "/data/a", False),
        (WORKSPACE_WRITE, "/tmp/a", True),
        (WORKSPACE_WRITE, f"{CWD}/../a", True),
        (WORKSPACE_WRITE, f"{CWD}/.git/config", True),
        ({"type": "readOnly"}, f"{CWD}/a", True),
        ({"type": "dangerFullAccess"}, "/etc/a", False),
    ],
)
def test_codex_patch_has_content_and_is_compared_with_writable_roots(sandbox, path, expected):
    player = start_codex_turn(sandbox)
    changes = [{"path": path, "kind": {"type": "add"}, "diff": "text\n"}]
    player.play(
        build_notification(
            "item/started", item={"type": "fileChange", "id": "p", "changes": changes}
        )
    )
    (permission,) = player.play(
        build_notification("item/fileChange/requestApproval", itemId="p") | {"id": 0}
    )
    assert (permission.leaves_sandbox, permission.content) == (expected, f"add {path}\ntext\n")


def test_literal_input_keeps_every_character():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["$", "[$a]", "[@b]", "(", ")", " ", "\n", "é", "x"], k=12))
        parts = [item["text"] for item in build_literal_input(text) if item["type"] == "text"]
        assert "".join(parts) == text
        assert not any("](" in part for part in parts)


def test_untrusted_directory_name_is_quoted_for_codex():
    adapter = Player("codex", untrusted=True).adapter
    cwd = '/a.b/"c\\ é\x7f\n'
    adapter.setup = type(adapter.setup)(cwd, untrusted=True)
    projects = tomllib.loads(adapter.build_arguments()[-1])["projects"]
    assert projects == {path: {"trust_level": "untrusted"} for path in (cwd, "/a.b", "/")}


@pytest.mark.parametrize("seed", range(20))
def test_history_check_uses_last_message_timestamp(tmp_path, seed):
    rng = random.Random(seed)
    entries = [
        {"type": kind, "timestamp": timestamp, "text": "x" * rng.choice([0, 16_300, 100_000])}
        for kind, timestamp in [("user", "1"), ("user", "3"), *[("note", "9")] * rng.randrange(4)]
    ]
    path = tmp_path / "history.jsonl"
    path.write_text("\n".join(map(json.dumps, entries)) + rng.choice(["", "\n", '\n{"type": "us']))
    assert has_new_messages(HistoryFile(str(tmp_path / "*.jsonl"), ("user",), "2"))
    assert not has_new_messages(HistoryFile(str(path), ("user",), "3"))
    assert not has_new_messages(HistoryFile(str(tmp_path / "missing"), ("user",), ""))
