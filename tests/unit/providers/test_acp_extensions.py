"""The options, attachments and steers of an ACP agent, and Copilot's events."""

import pytest

from corral.actors.providers import acp_traits
from corral.actors.providers.acp import MAX_DENIAL_PROMPTS
from corral.actors.providers.acp_options import find_unsupported_option
from corral.actors.providers.adapter import Profile, PromptInput
from corral.actors.providers.events import NotReady, Ready, TurnEnded, UsageReport
from corral.protocol.api.requests import Attachment
from tests.unit.providers.replay import Player
from tests.unit.providers.test_acp_turns import PROMPT, build_text, end_turn, open_session

STEER = ("encode_steer", "More", "uuid")
USAGE = {"usage": {"inputTokens": 10, "outputTokens": 2}}


def initialize(capabilities=None, result=None, **setup):
    player = Player("acp", **setup)
    result = {"protocolVersion": 1, "agentCapabilities": capabilities, **(result or {})}
    player.play({"id": 1, "result": result})
    return player


def respond(player, **result):
    return player.play({"id": player.adapter.request_id, "result": result})


def get_params(player, method):
    return [frame["params"] for frame in player.get_written_frames() if frame["method"] == method]


def build_effort_option(*levels):
    group = {"group": "all", "options": [{"value": level} for level in levels]}
    return {"id": "thinking", "category": "thought_level", "options": [group]}


@pytest.mark.parametrize(
    ("name", "setup"),
    [
        ("--system-prompt", {"system_prompt": "Be brief"}),
        ("--add-dir", {"add_dir": ("/other",)}),
        ("--fork", {"fork": True, "resume": "source"}),
        ("--mcp-config", {"mcp_config": '{"web": {"url": "http://127.0.0.1:1"}}'}),
    ],
)
def test_option_without_capability_is_refused_before_a_session_opens(name, setup):
    player = initialize({"loadSession": True}, **setup)
    error = player.get_events(NotReady)[0].problem
    assert (error.code, name in error.message) == ("unsupported_option", True)
    assert len(player.get_written_frames()) == 1


def test_effort_is_checked_against_the_levels_of_the_selected_model():
    model_option = {"id": "model", "category": "model", "currentValue": "small"}
    for effort, expected_type in (("max", Ready), ("low", NotReady)):
        player = initialize(model="large", effort=effort)
        respond(player, sessionId="s", configOptions=[model_option, build_effort_option("low")])
        respond(player, configOptions=[build_effort_option("high", "max")])
        if expected_type is Ready:
            assert get_params(player, "session/set_config_option")[-1]["value"] == "max"
            respond(player)
        assert isinstance(player.events[-1], expected_type)
    assert "high, max" in player.events[-1].problem.message


def test_fork_reports_the_id_of_the_copy():
    player = initialize({"sessionCapabilities": {"fork": {}}}, resume="source", fork=True)
    assert get_params(player, "session/fork")[0]["sessionId"] == "source"
    assert respond(player, sessionId="copy") == [Ready("copy")]


def test_fork_without_a_new_id_does_not_continue_the_source():
    player = initialize({"sessionCapabilities": {"fork": {}}}, resume="source", fork=True)
    assert isinstance(respond(player)[-1], NotReady)


@pytest.mark.parametrize("is_listed", [False, True])
def test_opencode_forks_only_a_session_of_its_directory(is_listed):
    result = {"agentInfo": {"name": acp_traits.OPENCODE}}
    player = initialize({"sessionCapabilities": {"fork": {}}}, result, resume="source", fork=True)
    respond(player, sessions=[{"sessionId": "other"}], nextCursor="2")
    assert get_params(player, "session/list")[-1]["cursor"] == "2"
    respond(player, sessions=[{"sessionId": "source"}] * is_listed)
    assert bool(get_params(player, "session/fork")) == is_listed
    assert bool(player.get_events(NotReady)) != is_listed


def test_option_with_a_flag_is_not_sent_in_the_protocol():
    setup = {"system_prompt": "--yolo", "add_dir": ("/a", "/b"), "agent_arg": ("--debug",)}
    player = initialize(profile=Profile(program="qwen"), **setup)
    assert player.adapter.build_arguments()[-4:] == (
        "--append-system-prompt=--yolo",
        "--include-directories=/a",
        "--include-directories=/b",
        "--debug",
    )
    assert set(get_params(player, "session/new")[0]) == {"cwd", "mcpServers"}


def test_options_that_a_known_program_would_misread_are_refused():
    assert "--agent-arg" in find_unsupported_option("codex-acp", ["--verbose"], [])
    assert "comma" in find_unsupported_option("gemini", [], ["/a,/etc"])
    assert not find_unsupported_option("other", ["--verbose"], ["/a,b"])


def test_command_with_attachment_is_refused_unless_literal():
    adapter, attachments = open_session().adapter, (Attachment("a", "text/plain", b"text"),)
    assert adapter.check_prompt(PromptInput("/review", True, attachments))
    assert not adapter.check_prompt(PromptInput("/review", False, attachments))


def start_steered_turn():
    player = initialize(result={"_meta": {"steering": {"supported": True}}})
    respond(player, sessionId="s")
    player.play(PROMPT, STEER)
    return player


def answer_steer(player, **response):
    return player.play({"id": "steer-1", **response})


@pytest.mark.parametrize("is_turn_first", [False, True])
@pytest.mark.parametrize(
    ("response", "prompt_count", "is_error"),
    [
        ({"result": {"outcome": "injected"}}, 1, False),
        ({"result": {"outcome": "promptRequired"}}, 2, False),
        ({"error": {"code": -32601, "message": "No such method"}}, 2, False),
        ({"result": {"outcome": "startedNewTurn"}}, 1, True),
        ({"error": {"code": -32603, "message": "Internal error"}}, 1, True),
    ],
)
def test_steer_is_delivered_once_or_fails_the_turn(is_turn_first, response, prompt_count, is_error):
    player = start_steered_turn()
    if not is_turn_first:
        answer_steer(player, **response)
    respond(player, stopReason="end_turn", **USAGE)
    if is_turn_first:
        assert not player.get_events(TurnEnded)
        answer_steer(player, **response)
    answer_steer(player, **response)  # a duplicate changes nothing
    prompts = [params["prompt"][0]["text"] for params in get_params(player, "session/prompt")]
    assert prompts == ["Go", "More"][:prompt_count]
    if prompt_count == 2:
        assert not player.get_events(TurnEnded)
        respond(player, stopReason="end_turn", **USAGE)
    (turn_end,) = player.get_events(TurnEnded)
    assert bool(turn_end.problem) == is_error
    assert player.get_events(UsageReport)[-1].input_tokens == 10 * prompt_count


def test_late_steer_starts_no_prompt_after_an_interrupt_or_in_the_next_turn():
    player = start_steered_turn()
    respond(player, stopReason="end_turn")
    player.play(("encode_interrupt",))
    assert answer_steer(player, result={"outcome": "promptRequired"})[-1].interrupted
    player.play(PROMPT)
    assert end_turn(player) == TurnEnded()
    assert len(get_params(player, "session/prompt")) == 2


@pytest.mark.parametrize("agent_name", [acp_traits.COPILOT, acp_traits.QWEN])
def test_agent_that_trusts_every_project_is_refused_in_a_pull_request(agent_name):
    player = initialize(result={"agentInfo": {"name": agent_name}}, untrusted=True)
    assert player.get_events(NotReady)[0].problem.code == "untrusted_settings"


def build_copilot_event(event_type, agent_id=None, **data):
    params = {"type": event_type, "data": data, "agentId": agent_id}
    return {"method": "github.com/copilot/sessionEvent", "params": params}


COPILOT_CALL = build_copilot_event("assistant.usage", inputTokens=10, outputTokens=2)
COPILOT_ERROR = {"message": "Slow down", "statusCode": 429}


@pytest.mark.parametrize(
    ("frames", "expected_code"),
    [
        ([build_copilot_event("session.error", **COPILOT_ERROR)], "agent_rate_limited"),
        ([COPILOT_CALL, build_text("Error: its event was dropped")], "agent_error"),
        ([build_text("Error: the model's own text"), COPILOT_CALL], None),
        ([build_copilot_event("session.error", "sub-agent", **COPILOT_ERROR)], None),
        ([build_copilot_event("assistant.usage", finishReason="length")], "agent_error"),
    ],
)
def test_copilot_events_determine_the_result(frames, expected_code):
    player = open_session(acp_traits.COPILOT)
    player.play(PROMPT, *frames)
    error = end_turn(player).problem
    assert (error and error.code) == expected_code


def end_turn_at_denial(player):
    player.adapter.encode_permission_response("7", False)
    respond(player, stopReason="cancelled")


@pytest.mark.parametrize("continues_after_denial", [False, True])
def test_turn_continues_after_a_limited_number_of_denials(continues_after_denial):
    player = open_session()
    player.adapter.encode_prompt(PromptInput("Go", False, (), None, continues_after_denial), "id")
    for _ in range(MAX_DENIAL_PROMPTS * continues_after_denial):
        end_turn_at_denial(player)
    assert not player.get_events(TurnEnded)
    end_turn_at_denial(player)
    assert player.get_events(TurnEnded)[0].problem


def test_interrupted_turn_does_not_continue_after_a_denial():
    player = open_session()
    player.adapter.encode_prompt(PromptInput("Go", continues_after_denial=True), "id")
    player.adapter.encode_interrupt()
    end_turn_at_denial(player)
    assert player.get_events(TurnEnded)[0].interrupted
