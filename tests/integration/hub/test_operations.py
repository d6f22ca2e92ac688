"""Closing a hub, the findings of `doctor` for the link, and the commands in hints."""

import shlex
import socket

from tests.support.driver import expect_error
from tests.support.processes import wait_until


def get_hub_findings(machine, code=0):
    findings = machine.json("doctor", code=code)["findings"]
    return [
        (finding["status"], finding["subject"]) for finding in findings if finding["check"] == "hub"
    ]


def test_closed_hub_stays_closed_after_restart_and_hosts_reconnect_on_listen(fleet, hub, host):
    port = int(fleet.endpoint.rpartition(":")[2])
    assert fleet.hub.json("hub", "close") == {"endpoint": fleet.endpoint}
    wait_until(lambda: get_hub_findings(host) == [("warning", "h")])
    fleet.hub.kill_and_restart()
    assert expect_error(hub.ls, host="h").code == "host_unreachable"
    assert hub.hub_close() is None
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", port)) != 0
    hub.hub_listen(fleet.endpoint)
    hub.run("say hi", "scripted", host="h").check()


def test_doctor_reports_link_state(fleet, hub, host):
    assert get_hub_findings(fleet.add_machine("plain")) == []
    assert get_hub_findings(fleet.hub) == [("ok", fleet.endpoint)]
    assert get_hub_findings(host) == [("ok", "h")]
    host.client.daemon_stop()
    assert get_hub_findings(host) == [("warning", None)]
    assert not host.client.daemon_status().running
    fleet.wait_for_link(connected=False)
    assert get_hub_findings(fleet.hub) == [("ok", fleet.endpoint), ("warning", "h")]

    hub.daemon_stop()
    with socket.create_server(("127.0.0.1", int(fleet.endpoint.rpartition(":")[2]))):
        hub.daemon_start()
        assert get_hub_findings(fleet.hub, code=1) == [("failure", fleet.endpoint)]


def test_printed_hint_runs_and_key_resolves_to_remote_agent(fleet, hub, host):
    started = fleet.hub.cli("run", "say hi", "-p", "scripted", "--host", "h", "--key=k", "--detach")
    assert fleet.hub.json(*shlex.split(started.stderr.partition("corral ")[2]))["text"] == "hi"
    client, agent = fleet.add_client(), hub.inspect("k").agent_id
    assert expect_error(client.show, "k", host="h").code == "agent_not_found"
    client_agent = client.run("say mine", "scripted", host="h", key="k").agent_id
    assert (hub.show("k").id, hub.show("k", host="h").id) == (agent, agent)
    assert client.show("k").id == client_agent
    assert "hi" in fleet.hub.cli("logs", "k").stdout
    assert hub.send("k", "say more").check().agent_id == agent
