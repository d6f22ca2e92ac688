"""Reset connections, half-open connections and restarts."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from corral.protocol.hub.wire import LINK_TIMEOUT_S
from tests.support.driver import UNKNOWN, expect_error, get_state
from tests.support.processes import DEADLINE_S, is_alive, kill_together, wait_until

CANCELED = ("settled", "canceled")


def test_cancel_stops_create_in_flight_and_fences_repeat_after_restart(fleet, host, scripted):
    client = fleet.add_client()
    scripted.set_hook("session/new", "gate g")
    client.create("scripted", host="h", key="k", wait=False)
    scripted.wait_for_gate("g")
    assert get_state(client.cancel("k")) == CANCELED
    assert not fleet.has_live_processes()
    host.kill_and_restart(), fleet.hub.kill_and_restart()
    assert get_state(client.create("scripted", host="h", key="k")) == CANCELED
    assert len(scripted.read_agent_pids()) == 1


def test_timeout_stops_create_in_flight_during_partition(fleet, hub, host, scripted):
    scripted.set_hook("session/new", "gate g")
    hub.create("scripted", host="h", key="k", timeout=DEADLINE_S, wait=False)
    scripted.wait_for_gate("g")
    host.proxy.disconnect()
    fleet.wait_for_process_exit()
    assert hub.inspect("k").outcome == "pending"
    host.proxy.restore()
    wait_until(lambda: hub.wait("k").outcome == "settled")
    assert hub.create("scripted", host="h", key="k").result == "timed_out"
    late_operation = hub.create("scripted", host="h", deadline="2020-01-01T00:00:00Z")
    assert (late_operation.result, len(scripted.read_agent_pids())) == ("timed_out", 1)


@pytest.mark.parametrize("fault", ["disconnect", "freeze"])
def test_pending_cancel_survives_restart_and_precedes_new_work(fleet, hub, host, scripted, fault):
    agent = hub.run("escape", "scripted", host="h", key="old", wait=False).agent_id
    wait_until(scripted.read_child_pids)
    getattr(host.proxy, fault)()
    hub.run("say new", "scripted", host="h", key="new", wait=False)
    assert fleet.hub.json("cancel", "old", code=5)["outcome"] == "pending"
    fleet.hub.kill_and_restart()
    assert (hub.inspect("old").outcome, hub.inspect("old").fenced) == ("pending", True)
    assert fleet.has_live_processes()

    host.proxy.disconnect(), host.proxy.restore()
    assert hub.wait("new").text == "new"
    assert get_state(hub.wait("old")) == CANCELED
    assert not fleet.has_live_processes() and hub.show(agent).status == "stopped"
    trace = host.home.root / "trace"
    host.json("trace", "export", "-o", trace)
    request_lines = [
        line for line in trace.read_text().splitlines() if '"event":{"type":"Asked"' in line
    ]
    assert next(
        index for index, line in enumerate(request_lines) if '"type":"cancel"' in line
    ) < next(index for index, line in enumerate(request_lines) if "say new" in line)


def test_cancel_of_unsent_work_settles_immediately(fleet, hub, host, scripted):
    host.proxy.disconnect()
    fleet.wait_for_link(connected=False)
    assert hub.run("say no", "scripted", host="h", key="k", wait=False).outcome == "pending"
    assert get_state(hub.cancel("k")) == CANCELED
    assert expect_error(hub.ls, host="h").code == "host_unreachable"
    host.proxy.restore()
    hub.run("say yes", "scripted", host="h").check()
    assert scripted.read_prompts() == ["say yes"]


@pytest.mark.parametrize("fault", ["hub", "host", "hub process", "cut", "client link"])
def test_work_is_reattached_and_events_resume_from_cursor_after_fault(fleet, host, scripted, fault):
    client_proxy = fleet.create_proxy()
    client, events = fleet.add_client(endpoint=client_proxy.endpoint), []
    prompt = "say one\ngate g\nstream 500\nsay two"
    with ThreadPoolExecutor() as pool:
        future = pool.submit(client.run, prompt, "scripted", host="h", on_event=events.append)
        wait_until(lambda: any(event.text == "one" for event in events))
        match fault:
            case "hub":
                fleet.hub.kill_and_restart()
            case "host":
                host.kill_and_restart()
            case "hub process":
                kill_together(
                    [machine.home.get_daemon_pids()["hub"] for machine in (host, fleet.hub)]
                )
            case _:
                (host.proxy if fault == "cut" else client_proxy).disconnect()
        scripted.open_gate("g")
        fleet.wait_for_process_exit()
        host.proxy.restore(), client_proxy.restore()
        operation = future.result().check()
    assert "".join(event.text for event in events if event.type == "text") == operation.text
    assert operation.text.startswith("one") and operation.text.endswith("two")
    numbers = [event.seq for event in client.logs(operation.agent_id)]
    assert numbers == list(range(1, len(numbers) + 1))
    assert len(scripted.read_agent_pids()) == len(scripted.read_prompts()) == 1


def test_link_timeout_is_detected_and_work_without_lease_continues(fleet, hub, host, scripted):
    hub.run("gate g\nsay done", "scripted", host="h", key="k", wait=False)
    scripted.wait_for_gate("g")
    host.proxy.freeze()
    fleet.wait_for_link(connected=False)
    wait_until(lambda: "lost contact" in host.home.read_daemon_log())
    assert is_alive(scripted.read_agent_pids()[0])
    host.proxy.restore()
    fleet.wait_for_link()
    scripted.open_gate("g")
    assert hub.wait("k").text == "done"


def test_request_sent_on_half_open_link_runs_once(fleet, hub, host, scripted):
    host.proxy.freeze()
    hub.run("say once", "scripted", host="h", key="k", wait=False)
    time.sleep(LINK_TIMEOUT_S)  # the host reconnects while the old connection buffers the call
    host.proxy.restore()
    assert (hub.wait("k").text, scripted.read_prompts()) == ("once", ["say once"])


def test_send_after_unknown_outcome_is_rejected_until_resolve(hub, host, scripted):
    agent = hub.run("gate g", "scripted", host="h", key="k", wait=False).agent_id
    scripted.wait_for_gate("g")
    details = hub.show(agent)
    kill_together([*host.home.get_daemon_pids().values(), details.keeper_pid, *details.pids])
    host.client.daemon_start()
    assert hub.wait("k").outcome == "unknown"
    assert hub.send(agent, "say no").error.code == UNKNOWN
    assert get_state(hub.resolve("k", "failed")) == ("settled", "failed")
    assert hub.send(agent, "say yes").check().text == "yes"
