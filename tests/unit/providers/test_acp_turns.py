"""Literal prompts, untrusted projects, answers, outcomes and usage of an ACP turn."""

import random

import pytest

from corral.actors.providers import acp_traits
from corral.actors.providers.adapter import Profile
from corral.actors.providers.events import (
    NewAnswer,
    NotReady,
    PermissionRequested,
    TextChunk,
    TurnEnded,
    UsageReport,
)
from corral.actors.providers.project_settings import check_project_settings
from corral.protocol.config.file import BUILT_IN_PROVIDERS, Provider
from corral.protocol.storage.records import AgentRecord, Distrust
from tests.unit.providers.replay import Player

ONCE = [{"optionId": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
ALWAYS = {"optionId": "always", "kind": "allow_always"}
PROMPT = ("encode_prompt", "Go", "uuid")


def open_session(agent_name="other", **setup):
    player = Player("acp", **setup)
    player.play({"id": 1, "result": {"protocolVersion": 1, "agentInfo": {"name": agent_name}}})
    while player.adapter.pending_method:
        player.play({"id": player.adapter.request_id, "result": {"sessionId": "s"}})
    return player


def build_update(kind, **fields):
    return {"method": "session/update", "params": {"update": {"sessionUpdate": kind, **fields}}}


def build_text(text, **fields):
    return build_update("agent_message_chunk", content={"type": "text", "text": text}, **fields)


def build_cost(amount):
    return build_update("usage_update", cost={"amount": amount, "currency": "USD"})


def build_request(options=ONCE, **call):
    params = {"toolCall": {"toolCallId": "call", **call}, "options": options}
    return {"id": 0, "method": "session/request_permission", "params": params}


def end_turn(player, **result):
    player.play({"id": player.adapter.request_id, "result": {"stopReason": "end_turn", **result}})
    return player.get_events(TurnEnded)[-1]


def get_prompt_blocks(player, text, expand=False):
    player.play(("encode_prompt", text, "uuid", expand))
    return [block["text"] for block in player.get_written_frames()[-1]["params"]["prompt"]]


@pytest.mark.parametrize("text", ["/login fails", "\n /clear", "\ufeff/init", "\u00a0/x"])
def test_leading_slash_is_a_command_only_with_expand(text):
    assert get_prompt_blocks(open_session(), text) == [f"Message:\n{text}"]
    assert get_prompt_blocks(open_session(), text, expand=True) == [text]


@pytest.mark.parametrize("text", ["Fix /login", "$ make fails", " mail me@example.com\n"])
def test_ordinary_prompt_is_unchanged(text):
    assert get_prompt_blocks(open_session(), text) == [text]


def test_mention_is_not_in_expanded_block():
    blocks = get_prompt_blocks(open_session("@zed-industries/claude-code-acp"), "See @file")
    assert ["@file" in block for block in blocks] == [True, False]


@pytest.mark.parametrize(
    ("kind", "provider", "is_refused"),
    [
        *(
            (BUILT_IN_PROVIDERS[name].kind, BUILT_IN_PROVIDERS[name], False)
            for name in ("demo", "claude", "codex", "gemini", "opencode")
        ),
        ("acp", Provider(("/opt/bin/codex-acp",)), False),
        ("acp", Provider(("npx", "-y", "@agentclientprotocol/claude-agent-acp@latest")), False),
        ("acp", Provider(("npx", "@google/gemini-cli", "--acp")), False),
        ("acp", Provider(("ssh", "opencode", "acp")), True),
        ("acp", Provider(("other-agent",)), True),
        ("wrapper", Provider(("opencode",)), True),
        ("command", Provider(("gemini",)), True),
    ],
)
def test_provider_that_cannot_ignore_changed_settings_is_rejected(kind, provider, is_refused):
    def check_settings(distrust):
        agent = AgentRecord("id", "name", kind, "workspace", "/repo", "ask", 0.0, distrust=distrust)
        return check_project_settings(agent, Profile(program=provider.program))

    assert (check_settings(None), check_settings(Distrust())) == (None, None)
    error = check_settings(Distrust((".mcp.json",)))
    assert bool(error) == is_refused
    if error:
        assert error.code == "untrusted_settings"
        assert ".mcp.json" in error.message and "--trust" in error.message


def test_unexpected_agent_name_prevents_untrusted_session():
    setup = {"profile": Profile(program="codex-acp"), "has_untrusted_settings": True}
    player = open_session("codex-acp", untrusted=True, **setup)
    assert [event.problem.code for event in player.get_events(NotReady)] == ["untrusted_settings"]
    assert [frame["method"] for frame in player.get_written_frames()] == ["initialize"]


def test_new_message_id_starts_a_new_answer_and_a_notice_is_logged():
    player = open_session()
    events = player.play(
        PROMPT,
        *(build_text(text, messageId=message_id) for text, message_id in ("a1", "b2", "c2")),
        build_update("notice", severity="warning", title="Slow", description="Try later"),
    )
    expected = [NewAnswer(), TextChunk("text", "a"), NewAnswer(), TextChunk("text", "b")]
    assert events[1:] == [*expected, TextChunk("text", "c"), TextChunk("log", "Slow\nTry later\n")]


@pytest.mark.parametrize(
    ("agent_name", "later_updates", "expected_code"),
    [
        ("other", [], "permission_denied"),
        ("other", [build_text("\n")], "permission_denied"),
        ("other", [build_text("I did without it")], None),
        ("other", [build_update("tool_call", toolCallId="next")], None),
        (acp_traits.OPENCODE, [build_update("tool_call", toolCallId="next")], "permission_denied"),
    ],
)
def test_turn_that_ends_at_a_denial_fails(agent_name, later_updates, expected_code):
    player = open_session(agent_name)
    player.play(PROMPT, build_request(), ("encode_permission_response", "0", False), *later_updates)
    error = end_turn(player).problem
    assert (error and error.code) == expected_code
    player.play(PROMPT)
    assert end_turn(player) == TurnEnded()


@pytest.mark.parametrize(
    ("message", "is_rate_limit"),
    [
        ("You've hit your session limit \u00b7 resets 9am (UTC)", True),
        ("You've hit your limit", True),
        ("You've hit your Opus limit", True),
        ("Claude AI usage limit reached|1760000000", True),
        ("5-hour limit reached", True),
        ("Weekly limit reached", True),
        ("You're out of extra usage", True),
        ("You exceeded your current quota", True),
        ("You have exhausted your daily quota on this model", True),
        ("Too Many Requests", True),
        ("You've hit your context limit", False),
        ("The output token limit was exceeded", False),
        ("Recursion limit reached", False),
        ("Disk quota exceeded", False),
    ],
)
def test_account_limit_is_recognized_by_its_message(message, is_rate_limit):
    player = open_session()
    error = {"code": -32603, "message": f"Internal error: {message}"}
    (_, turn_end) = player.play(PROMPT, {"id": 3, "error": error})
    assert turn_end.problem.code == ("agent_rate_limited" if is_rate_limit else "agent_error")


def test_usage_between_prompts_is_reported_separately():
    player = open_session()
    call = build_update("token_usage", usage={"inputTokens": 7, "outputTokens": 1})
    player.play(PROMPT, call, build_cost(1))
    end_turn(player)
    assert player.play(build_cost(6), call)[-1] == UsageReport(7, 1, 0, 0, 5, None, 7)
    assert player.play(PROMPT, build_cost(8))[-1] == UsageReport(cost_usd=2)


@pytest.mark.parametrize("seed", range(10))
def test_turn_total_is_split_by_matching_context_sizes(seed):
    rng, player = random.Random(seed), open_session(acp_traits.GEMINI)
    sizes = [rng.randint(1000, 400_000) for _ in range(rng.randint(1, 8))]
    player.play(PROMPT, *(build_update("usage_update", used=size + 10) for size in sizes))
    inputs, outputs = sum(sizes), 10 * len(sizes)
    usage = {"inputTokens": inputs, "outputTokens": outputs, "totalTokens": inputs + outputs}
    end_turn(player, usage=usage)
    reports = player.get_events(UsageReport)
    assert [report.call_input_tokens for report in reports] == pytest.approx(sizes, abs=100)
    assert (reports[-1].input_tokens, reports[-1].output_tokens) == (inputs, outputs)


@pytest.mark.parametrize(
    ("agent_name", "mode", "request_frame", "expected"),
    [
        (acp_traits.CODEX, None, build_request(name="request_permissions"), "leaves_sandbox"),
        (acp_traits.CODEX, "workspace-write", build_request(kind="execute"), "leaves_sandbox"),
        (acp_traits.CODEX, "agent-full-access", build_request(kind="execute"), None),
        (acp_traits.CLAUDE, None, build_request(name="SandboxNetworkAccess"), "leaves_sandbox"),
        (acp_traits.CLAUDE, None, build_request(kind="read"), "forced"),
        (acp_traits.CLAUDE, None, build_request([*ONCE, ALWAYS], kind="read"), None),
        (acp_traits.CLAUDE, None, build_request(ONCE[::-1], kind="execute"), "forced"),
        (acp_traits.CLAUDE, None, build_request(kind="execute"), None),
        ("other", None, build_request(kind="edit"), None),
    ],
)
def test_request_flags_follow_agent_conventions(agent_name, mode, request_frame, expected):
    (_, permission) = open_session(agent_name, profile=Profile(mode)).play(PROMPT, request_frame)
    assert permission.leaves_sandbox == (expected == "leaves_sandbox")
    assert permission.forced == (expected == "forced")


def test_request_includes_cwd_of_tool_call():
    player = open_session(acp_traits.OPENCODE)
    call = build_update("tool_call", toolCallId="call", rawInput={"workdir": "docs"})
    player.play(PROMPT, call, build_request(kind="execute", rawInput={"command": "ls"}))
    assert player.get_events(PermissionRequested)[0].cwd == "/home/user/repo/docs"

    content = [{"type": "content", "content": {"type": "text", "text": "[in docs] (Lists)"}}]
    (permission,) = open_session(acp_traits.GEMINI).play(
        build_request(kind="execute", content=content)
    )
    assert (permission.cwd, permission.reason) == ("/home/user/repo/docs", "[in docs] (Lists)")


def test_diff_has_only_the_changed_lines():
    diff = {"type": "diff", "path": "f", "oldText": "a\nb\nc\nd\n", "newText": "a\nX\nY\nc\nd\n"}
    (permission,) = open_session().play(build_request(kind="edit", content=[diff]))
    assert permission.content == "--- f\n+++ f\n-b\n+X\n+Y\n"
