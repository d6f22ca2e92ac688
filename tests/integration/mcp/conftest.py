"""Fixtures that call `corral mcp` as an external client, or as an agent that corral runs."""

import subprocess

import pytest

from tests.support.mcp_caller import McpClient, start_offered_server


@pytest.fixture
def start_server(home):
    return lambda *options: McpClient(
        home.spawn("mcp", "-p", "scripted", *options, stdin=subprocess.PIPE, stderr=None)
    )


@pytest.fixture
def connect_as_agent(home, scripted):
    return lambda agent_id: start_offered_server(agent_id, home, scripted)
