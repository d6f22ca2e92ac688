"""The code, the outage and the reset time that each vendor's error results in."""

from datetime import datetime

import pytest

from corral.actors.providers import errors
from corral.actors.providers.events import TurnEnded
from corral.actors.providers.reset_times import (
    parse_codex_reset,
    parse_reset_message,
    parse_timestamp,
)
from corral.protocol.storage.records import Outage
from tests.unit.providers.replay import start_prompted_player

NOW = datetime.fromisoformat(
    "2027-03-27T13:00:30Z"
).timestamp()  # Paris changes its clocks next day
RESET_AT = 1_800_000_000


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Please try again in 20s.", "2027-03-27T13:00:50Z"),
        ("Please try again in 1m30.5s", "2027-03-27T13:02:00.5Z"),
        ("try again in 500ms", "2027-03-27T13:00:30.5Z"),
        ("Try again in 1 day 2 hours and 3 minutes.", "2027-03-28T15:03:30Z"),
        ("Your quota will reset after 2h0m5s.", "2027-03-27T15:00:35Z"),
        ("resets 3pm (Europe/Paris)", "2027-03-27T14:00:00Z"),
        ("resets 9:15am (Europe/Paris)", "2027-03-28T07:15:00Z"),
        ("resets 12am (UTC)", "2027-03-28T00:00:00Z"),
        ("resets 1pm (UTC)", "2027-03-27T13:00:00Z"),  # has just passed
        ("resets Apr 2, 12pm (UTC)", "2027-04-02T12:00:00Z"),
        ("resets Jan 2 at 5pm (Asia/Tokyo)", "2028-01-02T08:00:00Z"),
        ("usage limit reached|1800000000", "2027-01-15T08:00:00Z"),
        ("try again at 11:50 AM", None),
        ("try again in a moment", None),
        ("retry in 3 steps", None),
        ("resets 3pm (Mars/Olympus)", None),
        ("resets 3pm (/etc/passwd)", None),
        ("resets Feb 31, 3pm (UTC)", None),
    ],
)
def test_reset_time_is_read_from_message(message, expected):
    assert parse_reset_message(message, NOW) == parse_timestamp(expected)


@pytest.mark.parametrize("value", [True, -1, 1 << 70, float("nan"), "soon", "2027-01-15T08:00", []])
def test_invalid_timestamp_is_ignored(value):
    assert parse_timestamp(value) is None


@pytest.mark.parametrize(
    ("code", "message", "expected_code", "is_outage"),
    [
        (-32004, "Busy", "agent_overloaded", True),
        (503, "No", "agent_overloaded", True),
        (501, "No", "agent_error", False),
        (-32603, "Internal error: Overloaded", "agent_overloaded", True),
        (-32603, "connect ECONNREFUSED", "agent_overloaded", True),
        (400, "API key not valid.", "agent_login_refused", True),
        (429, "You exceeded your current quota, check your billing", "agent_rate_limited", True),
        (-32003, "Quota exceeded. Check your plan and billing", "agent_billing_limit", False),
        (403, "This API method requires billing", "agent_billing_limit", False),
        (-32603, "Internal error: Prompt is too long", "agent_context_overflow", False),
        (-32603, "Internal error", "agent_error", False),
    ],
)
def test_acp_error_is_classified(code, message, expected_code, is_outage):
    turn_end = errors.parse_acp_failure({"code": code, "message": message}, None, False)
    assert (turn_end.problem.code, bool(turn_end.outage)) == (expected_code, is_outage)


@pytest.mark.parametrize("message", ["Weekly limit", "You've hit your monthly spend limit"])
def test_acp_limit_with_reset_time_is_an_outage(message):
    error = {"code": -32003, "message": message, "data": {"resetsAt": "2027-01-15T08:00:00.000Z"}}
    assert errors.parse_acp_failure(error, None, True).outage == Outage(RESET_AT, True)


def test_refused_connection_in_handshake_is_no_outage():
    error = {"code": -32603, "message": "MCP server: connection refused"}
    assert errors.parse_acp_error(error, "agent_start_failed").code == "agent_start_failed"


@pytest.mark.parametrize(
    ("info", "expected_code"),
    [
        ("serverOverloaded", "agent_overloaded"),
        ("internal_server_error", "agent_overloaded"),
        ({"httpConnectionFailed": {"httpStatusCode": None}}, "agent_overloaded"),
        ({"responseTooManyFailedAttempts": {"httpStatusCode": 429}}, "agent_rate_limited"),
        ({"httpConnectionFailed": {"httpStatusCode": 404}}, "agent_error"),
        ({"activeTurnNotSteerable": {"turnKind": "review"}}, "agent_error"),
        ("projectSpendLimitExceeded", "agent_billing_limit"),
        ("contextWindowExceeded", "agent_context_overflow"),
    ],
)
def test_codex_error_is_classified(info, expected_code):
    assert errors.parse_codex_error({"message": "No", "codexErrorInfo": info}).code == expected_code


def test_codex_reset_is_that_of_the_last_exhausted_window():
    def build_window(used_percent, reset_at):
        return {"usedPercent": used_percent, "resetsAt": reset_at}

    limits = {"primary": build_window(100, 10), "secondary": build_window(99, 20)}
    assert parse_codex_reset(limits) == 10
    assert parse_codex_reset(limits | {"secondary": build_window(100, 20)}) == 20
    assert parse_codex_reset(limits | {"credits": {"hasCredits": True}}) is None


@pytest.mark.parametrize(
    ("info", "kind", "expected"),
    [
        ({"status": "rejected"}, "rate_limit", Outage(RESET_AT, True)),
        ({"status": "rejected"}, "server_error", Outage(None, True)),
        ({"status": "allowed_warning"}, "rate_limit", Outage(None, True)),
        ({"status": "rejected", "isUsingOverage": True}, "rate_limit", Outage(None, True)),
        ({"status": "allowed"}, "billing_error", None),
    ],
)
def test_claude_reset_applies_only_to_a_limit_that_blocks(info, kind, expected):
    player = start_prompted_player("claude")
    player.play(
        {"type": "rate_limit_event", "rate_limit_info": info | {"resetsAt": RESET_AT}},
        {"type": "assistant", "error": kind},
        {"type": "result", "subtype": "success", "is_error": True},
    )
    assert [turn_end.outage for turn_end in player.get_events(TurnEnded)] == [expected]


def test_prompt_that_codex_rejects_is_not_retained():
    player = start_prompted_player("codex")
    player.play({"id": "turn/start 9", "error": {"message": "Server overloaded; retry later."}})
    assert [turn_end.outage for turn_end in player.get_events(TurnEnded)] == [Outage(None, False)]
