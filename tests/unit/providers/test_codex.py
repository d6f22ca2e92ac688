import pytest

from corral.actors.providers.events import (
    NewAnswer,
    PermissionRequested,
    PermissionWithdrawn,
    Plan,
    Retrying,
    TextChunk,
    ToolCall,
    ToolResult,
    TurnEnded,
    TurnStarted,
    UsageReport,
    WriteInput,
)
from tests.unit.providers.replay import Player, replay_recording, start_prompted_player

THREAD = "01a2e2b5-2bbd-74a2-a6c5-68abe3c140d6"


def build_notification(method, **params):
    return {"method": method, "params": {"threadId": THREAD, "turnId": "t", **params}}


def build_turn_response(turn="t"):
    return {"id": "turn/start 0", "result": {"turn": {"id": turn}}}


def build_turn_started(turn="t"):
    return build_notification("turn/started", turn={"id": turn})


def build_turn_completed(turn="t", status="completed", **members):
    return build_notification("turn/completed", turn={"id": turn, "status": status, **members})


def start_running_player(**setup):
    player = start_prompted_player("codex", **setup)
    player.play(build_turn_response(), build_turn_started())
    return player


def test_turn_with_command_emits_each_event_once():
    player = replay_recording("codex", "permission")
    (permission,) = player.get_events(PermissionRequested)
    assert (permission.call.kind, permission.call.title) == ("execute", "touch made && echo done")
    assert player.get_events(ToolResult) == [ToolResult(permission.call.id, "completed", "done\n")]
    assert player.get_events(PermissionWithdrawn) == [PermissionWithdrawn(permission.token)]
    assert player.get_text().count("Output:\ndone") == 1
    assert player.get_events(UsageReport) == [
        UsageReport(140 * n, 20 * n, 40 * n, model="gpt-5.5", call_input_tokens=140) for n in (1, 2)
    ]
    assert player.get_events(TurnEnded) == [TurnEnded()]


def test_edit_paths_are_emitted_before_permission_request():
    player = replay_recording("codex", "edit")
    call, (permission,) = player.get_events(ToolCall)[0], player.get_events(PermissionRequested)
    assert (call.id, call.kind, call.paths) == (
        permission.call.id,
        "edit",
        ("/home/user/repo/made",),
    )


def test_move_includes_source_and_destination_paths():
    change = {"path": "a", "kind": {"type": "update", "move_path": "/etc/b"}}
    (call,) = start_running_player().play(
        build_notification("item/started", item={"type": "fileChange", "changes": [change]})
    )
    assert call.paths == ("a", "/etc/b")


def test_non_system_shell_stays_in_request_title():
    command = "./bash -lc 'git status'"
    request = build_notification("item/commandExecution/requestApproval", command=command) | {
        "id": 0
    }
    assert start_running_player().play(request)[0].call.title == command


def test_resumed_thread_totals_are_not_charged_again():
    player = replay_recording("codex", "resume", resume="earlier")
    assert player.get_events(UsageReport) == [
        UsageReport(140, 20, 40, model="gpt-5.5", call_input_tokens=140)
    ]


def test_interrupt_is_deferred_until_turn_started():
    player = start_prompted_player("codex")
    assert player.play(("encode_interrupt",), build_turn_response(), ("encode_interrupt",)) == []
    player.play(build_turn_started())
    assert player.get_written_frames()[-1]["params"] == {"threadId": THREAD, "turnId": "t"}
    player.play(build_turn_completed(status="interrupted"), ("encode_prompt", "Next", "uuid"))
    assert player.play(build_turn_response("next"), build_turn_started("next")) == []


def test_interrupted_turn_ends_after_its_commands_are_terminated():
    player = replay_recording("codex", "interrupt")
    assert not player.get_events(TurnEnded)
    terminals = [
        {"itemId": "earlier", "processId": "1"},
        {"itemId": player.get_events(ToolCall)[0].id, "processId": "2"},
    ]
    (write,) = player.play(
        {"id": player.get_written_frames()[-1]["id"], "result": {"data": terminals}}
    )
    assert b'"processId":"2"' in write.data
    (turn_end,) = player.play({"id": player.get_written_frames()[-1]["id"], "result": {}})
    assert turn_end.interrupted


def test_steer_that_starts_new_native_turn_extends_turn():
    player = start_running_player()
    player.play(("encode_steer", "More", "uuid"))
    assert (
        player.play(build_turn_completed(), build_turn_response("next"), build_turn_started("next"))
        == []
    )
    assert player.play(build_turn_completed("next")) == [TurnEnded()]


def test_steer_response_after_turn_completed_ends_turn():
    player = start_running_player()
    player.play(("encode_steer", "More", "uuid"), build_turn_completed())
    assert player.play(build_turn_response()) == [TurnEnded()]


def test_turn_includes_sub_agent_usage_but_not_text():
    player = replay_recording("codex", "sub-agent")
    assert player.get_events(TurnEnded) == [TurnEnded()]
    assert "inner" in player.get_text("thought")
    assert "inner" not in player.get_text()
    assert player.get_events(UsageReport)[-1].output_tokens == 80


def test_last_message_without_deltas_becomes_answer():
    player = start_running_player()
    player.play(build_notification("item/agentMessage/delta", itemId="a", delta="Let me see."))
    final = build_notification(
        "item/completed", item={"type": "agentMessage", "id": "b", "text": "42"}
    )
    assert player.play(final)[-2:] == [NewAnswer(), TextChunk("text", "42")]


def test_unprompted_turn_emits_start_and_end():
    player = start_running_player()
    player.play(build_turn_completed())
    assert player.play(build_turn_started("own"), build_turn_completed("own")) == [
        TurnStarted(),
        TurnEnded(unprompted=True),
    ]


def test_failed_model_call_fails_turn():
    (turn_end,) = replay_recording("codex", "api-error").get_events(TurnEnded)
    assert (turn_end.problem.code, turn_end.interrupted) == ("agent_error", False)


def test_retries_are_reported():
    retries = replay_recording("codex", "login").get_events(Retrying)
    assert [retry.problem.code for retry in retries] == ["agent_login_refused"] * 2


def test_rejected_prompt_ends_turn():
    (turn_end,) = start_prompted_player("codex").play(
        {"id": "turn/start 0", "error": {"message": "too long"}}
    )
    assert "too long" in turn_end.problem.message


def test_unknown_thread_reports_cannot_resume():
    player = Player("codex", resume="gone")
    for method in ("initialize", "hooks/list", "config/read"):
        player.play({"id": f"{method} 0", "result": {}})
    (event,) = player.play(
        {"id": player.get_written_frames()[-1]["id"], "error": {"message": "no rollout"}}
    )
    assert event.problem.code == "agent_cannot_resume"


@pytest.mark.parametrize(
    ("method", "params", "approval", "denial"),
    [
        ("item/fileChange/requestApproval", {}, {"decision": "accept"}, {"decision": "decline"}),
        (
            "item/permissions/requestApproval",
            {"permissions": {"network": {"enabled": True}}},
            {"permissions": {"network": {"enabled": True}}},
            {"permissions": {}},
        ),
        (
            "mcpServer/elicitation/request",
            {"_meta": {"codex_approval_kind": "mcp_tool_call"}},
            {"action": "accept", "content": {}},
            {"action": "decline"},
        ),
    ],
)
def test_permission_response_format_matches_request_method(method, params, approval, denial):
    player = start_running_player()
    for allow, reply in ((True, approval), (False, denial), (None, denial)):
        (permission,) = player.play(build_notification(method, **params) | {"id": 0})
        player.play(("encode_permission_response", permission.token, allow))
        assert player.get_written_frames()[-1] == {"id": 0, "result": reply}


@pytest.mark.parametrize(
    "method", ["mcpServer/elicitation/request", "item/tool/requestUserInput", "brand/new"]
)
def test_unsupported_request_is_answered_immediately(method):
    player = start_running_player()
    (event,) = player.play(build_notification(method) | {"id": "theirs"})
    assert isinstance(event, WriteInput)
    assert player.get_written_frames()[-1]["id"] == "theirs"


def test_plan_status_is_normalized():
    frame = build_notification(
        "turn/plan/updated", plan=[{"step": "Fix it", "status": "inProgress"}]
    )
    assert start_running_player().play(frame) == [
        Plan([{"content": "Fix it", "status": "in_progress"}])
    ]
