"""Today's daemons serve repeats and new requests from the state of the release."""

import json

import pytest

from tests.integration.formats import checks, release
from tests.integration.formats.comparison import find_losses, omit_fields, read_json_lines

CALLS = read_json_lines(release.FIXTURES / "calls.jsonl")


def test_members_connect_with_their_stored_credentials(driver, listings):
    expected = [omit_fields(member, "connected") for member in listings["hub"]["members"]]
    assert find_losses(expected, driver.call("hub_ls")) == []
    assert driver.call("run", "say new", "scripted", home="client", host="builder")["text"] == "new"


@pytest.mark.parametrize(
    "key", ["acp", "claude", "codex", "command", "wrapper", "terminal", "permission", "remote"]
)
def test_turn_that_lost_its_processes_is_unknown(driver, key):
    operation = driver.call("wait", key)
    assert (operation["outcome"], operation["delivered"]) == ("unknown", True)


@pytest.mark.parametrize("call", CALLS, ids=checks.get_call_name)
def test_repeat_matches_its_stored_fingerprint(driver, call):
    checks.assert_repeat_matches(driver, call)


@pytest.mark.parametrize("key", ["local-run-env", "remote-run-env"])
def test_different_request_still_conflicts(driver, key):
    (call,) = (call for call in CALLS if call["kwargs"].get("key") == key)
    result = driver.execute(call | {"args": ["say something else", "scripted"]})
    assert result["rejected"] == "agent_request_key_conflict"


def test_claims_match_under_a_new_key(driver):
    for call in CALLS:
        if call["kwargs"].get("key") in ("local-create", "local-send"):
            result = driver.execute(call | {"kwargs": omit_fields(call["kwargs"], "key")})
            names = ("result", "agent_id", "text")
            assert [result.get(name) for name in names] == [call["result"][name] for name in names]
            assert result["repeated"]


def test_stopped_agent_resumes_its_conversation(driver):
    assert json.loads(driver.call("send", "idle", "history")["text"]) == ["say shared key"]


@pytest.mark.parametrize("branch", checks.ARCHIVE_CONTENTS)
def test_archive_restores(driver, branch):
    checks.assert_archive_restores(driver, branch)
