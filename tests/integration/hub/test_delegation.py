"""How the hub lists, limits and cancels the children of an agent on a host."""

import signal

from tests.support.driver import expect_error, get_state
from tests.support.mcp_caller import start_offered_server
from tests.support.processes import wait_until


def test_delegate_is_rejected_when_grant_restricts_providers(fleet, hub, scripted):
    fleet.add_host(providers=["scripted"])
    error = expect_error(hub.run, "say hi", "scripted", host="h", delegate=True)
    assert "--delegate" in error.message and scripted.read_agent_pids() == []


def test_hub_answers_child_permission_request_and_sigint_cancels_descendants(
    fleet, hub, host, scripted
):
    process = fleet.hub.home.spawn("run", "gate g", "-p", "scripted", "--host", "h", "--delegate")
    scripted.wait_for_gate("g")
    (parent,) = hub.ls(host="h")
    caller = start_offered_server(parent.id, host.home, scripted)
    (child_operation,) = caller.spawn(
        {"prompt": "ask\ngate answered", "name": "kid"}, wait_seconds=0
    )
    wait_until(
        lambda: hub.show(child_operation["agent_id"], host="h").questions, "a permission request"
    )
    assert [agent.title for agent in hub.ls(host="h")] == [None, "kid"]
    hub.permit("kid", "deny", host="h")
    scripted.wait_for_gate("answered")
    assert [child["key"] for child in caller.call("status")["agents"]] == [child_operation["key"]]

    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert [get_state(operation) for operation in host.client.ops()] == [
        ("settled", "canceled")
    ] * 2
