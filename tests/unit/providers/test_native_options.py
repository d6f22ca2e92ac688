"""The handshakes of Claude Code and Codex, with options."""

import json

import pytest

from corral.actors.providers import codex_settings
from corral.actors.providers.adapter import Profile, PromptInput
from corral.actors.providers.events import NotReady, Ready, WriteInput
from corral.actors.providers.mcp_servers import complete_servers
from corral.protocol.api.mcp_servers import McpServer
from tests.unit.providers.replay import Player

WITH_SERVERS = Profile(mcp_transports=("stdio",))
SCHEMA = json.dumps({"type": "object"})


def build_response(**response):
    return {"type": "control_response", "response": {"subtype": "success", "response": response}}


@pytest.mark.parametrize(
    ("effort", "errors", "expected_code"),
    [
        ("low", {}, None),
        (None, {}, "unsupported_option"),
        ("low", {"m": "x"}, "agent_start_failed"),
    ],
)
def test_claude_is_ready_only_with_its_effort_and_servers(effort, errors, expected_code):
    player = Player("claude", effort="low", profile=WITH_SERVERS)
    player.play(build_response(), build_response(applied={"effort": effort}))
    if effort:
        player.play(build_response(errors=errors))
    codes = [event.problem.code for event in player.get_events(NotReady)]
    assert codes == ([expected_code] if expected_code else [])
    assert bool(player.get_events(Ready)) is not bool(expected_code)


def test_claude_restarts_for_another_native_schema():
    adapter = Player("claude", schema=SCHEMA).adapter
    adapter.drop_launch_options()
    schemas = (SCHEMA, None, '{"type": "object", "title": "x"}')
    restarts = [adapter.needs_restart(PromptInput("", schema=schema)) for schema in schemas]
    assert restarts == [False, True, True]
    assert not Player("claude").adapter.needs_restart(PromptInput("", schema='{"type": "array"}'))


@pytest.mark.parametrize("agent", ["claude", "codex"])
@pytest.mark.parametrize("mode", ["agent", "llm"])
def test_configured_servers_are_added_below_given_ones(agent, mode):
    mcp_config = json.dumps({"a": {"command": ["given"]}}) if mode == "agent" else None
    player = Player(agent, mode=mode, profile=WITH_SERVERS, mcp_config=mcp_config)
    if agent == "claude":
        player.play(build_response())
    else:
        methods = ("initialize", *codex_settings.list_queries(player.adapter.setup))
        player.play(*({"id": f"{method} 0", "result": {}} for method in methods))
    writes = [write for write in player.get_events(WriteInput) if write.needs_mcp_servers]
    assert len(writes) == (mode == "agent")
    for write in writes:
        servers = {"a": McpServer(("overridden",)), "b": McpServer(("configured",))}
        data = complete_servers(write.data, servers, {})
        assert (b"given" in data, b"configured" in data, b"overridden" in data) == (1, 1, 0)


def test_codex_refuses_configured_sse_server():
    (event,) = Player("codex", profile=Profile(mcp_transports=("sse",))).events
    assert event.problem.code == "unsupported_option"
