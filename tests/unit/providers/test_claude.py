import pytest

from corral.actors.providers.events import (
    NotReady,
    PermissionRequested,
    PermissionWithdrawn,
    Plan,
    Ready,
    Retrying,
    ToolCall,
    ToolResult,
    TurnEnded,
    TurnStarted,
    UsageReport,
)
from tests.unit.providers.replay import Player, load_steps, replay_recording, start_prompted_player

CALL_USD = 0.0006495


def build_result(*uuids, **members):
    return {"type": "result", "subtype": "success", "user_message_uuids": uuids, **members}


def build_system_frame(subtype, **members):
    return {"type": "system", "subtype": subtype, **members}


def build_request(request_id, **members):
    return {"type": "control_request", "request_id": request_id, "request": members}


def test_turn_with_tool_call_emits_each_event_once():
    player = replay_recording("claude", "permission")
    (call,), (permission,) = player.get_events(ToolCall), player.get_events(PermissionRequested)
    assert (call.name, call.kind, call.title) == ("Bash", "execute", "touch made && echo done")
    assert permission.call == call
    assert player.get_events(ToolResult) == [ToolResult(call.id, "completed", "done")]
    assert player.get_text() == "done"
    assert player.get_events(TurnEnded) == [TurnEnded()]
    assert [ready.session_id[:8] for ready in player.get_events(Ready)] == ["", "ad09b2d8"]


def test_usage_is_streamed_and_final_report_has_cost():
    reports = replay_recording("claude", "permission").get_events(UsageReport)
    assert [report.output_tokens for report in reports] == [1, 20, 21, 40, 40]
    assert [report.cost_usd for report in reports[:-1]] == [None] * 4
    assert reports[-1] == UsageReport(300, 40, 80, 20, 2 * CALL_USD, "claude-sonnet-4-5")


@pytest.mark.parametrize("name", ["interrupt", "early-interrupt"])
def test_interrupted_turn_ends_without_result_frame(name):
    (turn_end,) = replay_recording("claude", name).get_events(TurnEnded)
    assert turn_end.interrupted


def test_api_error_fails_turn_and_is_not_answer_text():
    player = replay_recording("claude", "api-error")
    (turn_end,) = player.get_events(TurnEnded)
    assert turn_end.problem.code == "agent_error"
    assert "scripted error 400" in turn_end.problem.message
    assert player.get_text() == ""


def test_retries_are_reported():
    retries = replay_recording("claude", "login").get_events(Retrying)
    assert [retry.problem.code for retry in retries] == ["agent_login_refused"] * 2


def test_turn_includes_sub_agent_usage_but_not_text():
    player = replay_recording("claude", "sub-agent")
    assert player.get_events(TurnEnded) == [player.events[-1]] == [TurnEnded()]
    assert player.get_text("thought") == "inner"
    assert "inner" not in player.get_text()
    assert player.get_events(UsageReport)[-1].cost_usd == pytest.approx(5 * CALL_USD)


def test_unprompted_turn_ends_with_separate_usage():
    player = replay_recording("claude", "background")
    assert len(player.get_events(TurnStarted)) == 1
    assert player.get_events(TurnEnded) == [TurnEnded(), TurnEnded(unprompted=True)]
    assert player.get_events(UsageReport)[-1].output_tokens == 20


def test_result_of_unprompted_turn_does_not_end_joined_prompt():
    player = Player("claude")
    steps = iter(load_steps("claude", "background"))
    while not player.get_events(TurnStarted):
        player.play(next(steps))
    player.play(("encode_prompt", "Go", "mine"), *steps)
    assert player.get_events(TurnEnded) == [TurnEnded(), TurnEnded(unprompted=True)]
    assert player.play(build_result("mine")) == [TurnEnded()]


def test_steer_extends_turn_with_or_without_separate_result():
    assert replay_recording("claude", "steer").get_events(TurnEnded) == [TurnEnded()]
    player = start_prompted_player("claude")
    player.play(("encode_steer", "More", "second"))
    assert player.play(build_result("first")) == []
    assert player.play(build_result("second")) == [TurnEnded()]


def test_unknown_session_reports_cannot_resume():
    player = Player("claude", resume="-gone")
    assert "--resume=-gone" in player.adapter.build_arguments()
    (event,) = player.play(build_result(is_error=True, errors=["No conversation found"]))
    assert isinstance(event, NotReady)
    assert event.problem.code == "agent_cannot_resume"


def test_control_request_is_answered_or_withdrawn():
    player = start_prompted_player("claude")
    player.play(build_request("a", subtype="hook_callback"))
    assert player.get_written_frames()[-1]["response"]["subtype"] == "error"
    (permission,) = player.play(build_request("b", subtype="can_use_tool", tool_name="Bash"))
    assert player.play({"type": "control_cancel_request", "request_id": "b"}) == [
        PermissionWithdrawn(permission.token)
    ]
    player.play(
        *[("encode_permission_response", permission.token, allow) for allow in (True, False, None)]
    )
    answers = [frame["response"] for frame in player.get_written_frames()[-3:]]
    assert [answer["request_id"] for answer in answers] == ["b"] * 3
    assert [answer["response"]["behavior"] for answer in answers] == ["allow", "deny", "deny"]


@pytest.mark.parametrize(
    ("tool", "arguments", "kind", "paths"),
    [
        ("Edit", {"file_path": "/a"}, "edit", ("/a",)),
        ("NotebookEdit", {"notebook_path": "/a"}, "edit", ("/a",)),
        ("Glob", {"pattern": "/etc/*"}, "search", ("/etc/*",)),
        ("Grep", {"pattern": "x", "path": "/etc"}, "search", ("/etc",)),
        ("mcp__s__write", {"file_path": "/a"}, "other", ()),
    ],
)
def test_permission_request_includes_kind_and_paths(tool, arguments, kind, paths):
    frame = build_request("a", subtype="can_use_tool", tool_name=tool, input=arguments)
    (permission,) = start_prompted_player("claude").play(frame)
    assert (permission.call.name, permission.call.kind, permission.call.paths) == (
        tool,
        kind,
        paths,
    )


def test_estimated_price_is_not_reported_as_cost():
    model_usage = {"m": {"inputTokens": 5, "costUSD": 0.5, "costBasis": "unknown"}}
    report, _ = start_prompted_player("claude").play(
        build_result("first", model_usage_since_last_result=model_usage)
    )
    assert (report.input_tokens, report.cost_usd) == (5, None)


@pytest.mark.parametrize("count", [-1, 1.5, "7"])
def test_invalid_token_count_fails_turn(count):
    model_usage = {"m": {"inputTokens": count}}
    (turn_end,) = start_prompted_player("claude").play(
        build_result("first", model_usage_since_last_result=model_usage)
    )
    assert "token counts" in turn_end.problem.message


def test_todo_list_emits_plan():
    todos = [{"content": "Fix it", "status": "pending"}]
    frame = {"type": "user", "tool_use_result": {"newTodos": todos}}
    assert start_prompted_player("claude").play(frame) == [Plan(todos)]
