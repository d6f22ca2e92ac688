"""The number of calls to the daemon that a tool makes."""

import asyncio

import pytest

from corral.client.pending_calls import PendingCalls
from corral.mcp import tools
from corral.mcp.client import DelegationClient
from corral.mcp.delegation import Delegation, ServerOptions
from corral.mcp.descendants import Descendants
from corral.protocol.config.file import ConfigFile
from corral.protocol.storage.home import Home
from tests.support.driver import Driver


@pytest.mark.parametrize("is_agent", [False, True])
def test_send_makes_two_calls(home, client, scripted, monkeypatch, is_agent):
    agent_id = Driver(client, scripted).run("parent") if is_agent else None
    if agent_id:
        monkeypatch.setenv("CORRAL_AGENT", agent_id)
    request_names = []
    send_request = PendingCalls.send_request

    def record_request(calls, request, *arguments, **options):
        request_names.append(type(request).__name__)
        send_request(calls, request, *arguments, **options)

    async def open_gate(message):
        scripted.open_gate("g")

    async def ignore_progress(message):
        pass

    async def spawn_and_send():
        async with DelegationClient(home.path) as async_client:
            descendants = Descendants(async_client, agent_id, "group")
            options = ServerOptions(str(home.work), "scripted", "deny", 60)
            config = ConfigFile(Home(home.path).config)
            delegation = Delegation(async_client, descendants, config, options)
            spawn = tools.SpawnAgents((tools.DelegatedTask("say first"),))
            (child,) = (await delegation.call_tool(spawn, ignore_progress))["agents"]
            monkeypatch.setattr(PendingCalls, "send_request", record_request)
            send = tools.SendPrompt(child["key"], "gate g\nsay second")
            return await delegation.call_tool(send, open_gate)

    (report,) = asyncio.run(spawn_and_send())["agents"]
    assert request_names == ["ListOperations", "SendPrompt"]
    assert report["text"] == "second"
    assert client.inspect(report["key"]).parent == ("parent" if is_agent else "group")
