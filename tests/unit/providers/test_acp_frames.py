"""The ACP adapter on frames from four real agents, as recorded and corrupted."""

import json
import random

import pytest

from corral.actors.providers.events import (
    PermissionRequested,
    ServiceRequested,
    ToolResult,
    TurnEnded,
    UsageReport,
)
from tests.unit.providers.replay import FRAMES_DIRECTORY, Player
from tests.unit.providers.test_fuzz import corrupt_steps, mutate_value

AGENTS = ["claude-agent-acp", "codex-acp", "gemini", "opencode"]
RECORDINGS = sorted(path.stem for path in (FRAMES_DIRECTORY / "acp").iterdir())
SESSION_METHODS = ("new", "load", "set_config_option", "prompt")
CLIENT_METHODS = ("initialize", *(f"session/{name}" for name in SESSION_METHODS))
ALLOW_OPTION_IDS = ["allow-once", "allow_once", "proceed_once", "once"]
SERVICE_REQUESTS = [
    {"id": 7, "method": method, "params": params}
    for method, params in {
        "fs/read_text_file": {"path": "/missing", "line": 1, "limit": 2},
        "fs/write_text_file": {"path": "/missing", "content": "text"},
        "terminal/create": {"command": "true", "args": ["a"], "env": [{"name": "A", "value": ""}]},
        "terminal/kill": {"terminalId": "terminal-1"},
        "$/cancel_request": {"requestId": 7},
    }.items()
]


def load_acp_steps(name):
    ids = {}
    for record in map(
        json.loads, (FRAMES_DIRECTORY / "acp" / f"{name}.jsonl").read_text().splitlines()
    ):
        frame = record["frame"]
        if record["dir"] == "recv":
            yield frame if "method" in frame else frame | {"id": ids[frame["id"]]}
        elif frame.get("method") in CLIENT_METHODS:
            ids[frame["id"]] = len(ids) + 1
            if frame["method"] == "session/prompt":
                yield "encode_prompt", "Go", "uuid"


def replay_acp_recording(name, **setup):
    player = Player("acp", **setup)
    player.play(*load_acp_steps(name))
    return player


@pytest.mark.parametrize(
    ("agent", "option"),
    [*zip(AGENTS, ALLOW_OPTION_IDS, strict=True)],
)
def test_tool_call_has_one_request_and_allow_selects_agent_option_id(agent, option):
    player = replay_acp_recording(f"{agent}-permission")
    (permission,) = player.get_events(PermissionRequested)
    assert "touch made" in permission.call.title
    player.play(("encode_permission_response", permission.token, True))
    assert player.get_written_frames()[-1]["result"]["outcome"]["optionId"] == option
    assert {result.status for result in player.get_events(ToolResult)} == {"completed"}
    assert player.get_events(TurnEnded) == [TurnEnded()]


def test_usage_is_normalized_across_agents():
    assert replay_acp_recording("gemini-permission").get_events(UsageReport)[-1] == UsageReport(
        280, 40, 80, 0, None, "gemini-2.5-pro", 140
    )
    report = replay_acp_recording("opencode-permission").get_events(UsageReport)[-1]
    assert (report.input_tokens, report.cache_read_tokens, report.cost_usd) == (150, 40, 0.001299)


@pytest.mark.parametrize("agent", AGENTS)
def test_failed_model_call_fails_turn_with_agent_message(agent):
    (turn_end,) = replay_acp_recording(f"{agent}-api-error").get_events(TurnEnded)
    assert turn_end.problem.code == "agent_error"
    assert "scripted" in turn_end.problem.message


@pytest.mark.parametrize(
    ("recording", "code", "detail"),
    [
        ("claude-agent-acp-rate-limit", "agent_rate_limited", "429"),
        ("codex-acp-rate-limit", "agent_rate_limited", "429"),
        ("claude-agent-acp-blocked", "prompt_blocked", "Not today"),
        ("gemini-blocked", "agent_refused", "SAFETY_BLOCKED"),
    ],
)
def test_recorded_failure_has_specific_code_and_no_answer(recording, code, detail):
    player = replay_acp_recording(recording)
    (turn_end,) = player.get_events(TurnEnded)
    assert (turn_end.problem.code, player.get_text()) == (code, "")
    assert detail in turn_end.problem.message


@pytest.mark.parametrize(
    "recording",
    [
        "claude-agent-acp-edit",
        "codex-acp-edit",
        "opencode-denied",
    ],
)
def test_edit_request_includes_diff(recording):
    (permission,) = replay_acp_recording(recording).get_events(PermissionRequested)
    assert permission.content == "--- /home/user/repo/file\n+++ /home/user/repo/file\n+written\n"
    assert (permission.leaves_sandbox, permission.forced) == (False, False)


def test_codex_command_request_leaves_sandbox_and_result_has_output():
    player = replay_acp_recording("codex-acp-permission")
    (permission,) = player.get_events(PermissionRequested)
    assert (permission.leaves_sandbox, permission.cwd) == (True, "/home/user/repo")
    assert player.get_events(ToolResult)[-1].text == "hi\n"
    assert [report.call_input_tokens for report in player.get_events(UsageReport)] == [140, 140]


def test_replayed_history_is_not_emitted_as_text():
    assert replay_acp_recording("gemini-resume", resume="earlier").get_text().startswith("history ")


@pytest.mark.parametrize("seed", range(10))
def test_corrupt_frames_keep_adapter_invariants(seed):
    rng = random.Random(seed)
    scripts = [list(load_acp_steps(name)) for name in RECORDINGS]
    stray_steps = [step for steps in scripts for step in steps] + SERVICE_REQUESTS * 20
    for original in scripts * 4:
        steps = list(corrupt_steps(original, stray_steps, rng))
        player = Player("acp", model=rng.choice([None, "m"]))
        player.play(*steps)
        player.play(
            *[
                ("encode_permission_response", permission.token, True)
                for permission in player.get_events(PermissionRequested)
            ]
        )
        assert all(frame["jsonrpc"] == "2.0" for frame in player.get_written_frames())
        assert len(player.get_events(TurnEnded)) <= sum(isinstance(step, tuple) for step in steps)
        assert not player.adapter.permission_options


@pytest.mark.parametrize("seed", range(5))
def test_request_with_corrupt_params_is_rejected_or_forwarded(seed):
    rng, player = random.Random(seed), replay_acp_recording("gemini-permission")
    frames = [step for step in load_acp_steps("gemini-permission") if "toolCall" in str(step)[:300]]
    requests = [
        *SERVICE_REQUESTS,
        *(request_frame for request_frame in frames if "id" in request_frame),
    ]
    for _ in range(300):
        request = rng.choice(requests)
        (event,) = player.play(request | {"params": mutate_value(request["params"], rng)})
        assert (
            isinstance(event, PermissionRequested | ServiceRequested)
            or json.loads(event.data)["id"] == request["id"]
        )
