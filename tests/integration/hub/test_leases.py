"""Leases and timeouts, across a link and between skewed clocks."""

import time

import pytest

from tests.support.driver import get_state
from tests.support.processes import DEADLINE_S, is_alive, wait_until

LEASE_S = DEADLINE_S


def assert_agent_outlives_lease(scripted):
    scripted.wait_for_gate("g")
    time.sleep(1.5 * LEASE_S)
    assert is_alive(scripted.read_agent_pids()[0])


def test_hub_renews_detached_lease_until_partition(fleet, hub, host, scripted):
    arguments = ("run", "spawn detached\ngate g", "-p", "scripted", "--host", "h", "--key", "k")
    fleet.hub.json(*arguments, "--lease", LEASE_S, "--detach")
    assert_agent_outlives_lease(scripted)
    host.proxy.freeze()  # the proxy buffers the renewals, and delivers them late
    fleet.wait_for_process_exit()
    host.proxy.restore()
    operation = hub.wait("k")
    assert get_state(operation) == ("settled", "canceled") and "lease" in operation.error.message
    assert operation.fenced
    assert get_state(hub.renew("k")) == ("settled", "canceled")
    assert len(scripted.read_agent_pids()) == 1


def test_waiting_client_renews_lease_until_it_is_killed(fleet, hub, host, scripted):
    arguments = ("run", "gate g", "-p", "scripted", "--host", "h", "--key", "k", "--lease", LEASE_S)
    process = fleet.hub.home.spawn(*arguments)
    assert_agent_outlives_lease(scripted)
    process.kill()
    fleet.wait_for_process_exit()
    assert get_state(hub.wait("k")) == ("settled", "canceled")


def test_turn_that_completes_after_lease_expiry_is_canceled(hub, host, scripted):
    prompt = "ignore cancel sigterm\ngate g\nsay late"
    host.home.configure({"stop.interrupt_grace": "20s"})
    hub.run(prompt, "scripted", host="h", key="k", lease=LEASE_S, wait=False)
    scripted.wait_for_gate("g")
    host.proxy.disconnect()
    wait_until(lambda: scripted.read_messages("session/cancel"))
    scripted.open_gate("g")
    host.proxy.restore()
    wait_until(lambda: hub.wait("k").outcome == "settled")
    assert hub.inspect("k").result == "canceled"


def test_lease_expired_in_transit_prevents_launch(hub, host, scripted):
    host.proxy.freeze()
    hub.run("say no", "scripted", host="h", key="k", lease=1, wait=False, renew=False)
    host.proxy.restore()
    wait_until(lambda: hub.wait("k").outcome == "settled")
    assert (hub.inspect("k").result, scripted.read_agent_pids()) == ("canceled", [])


@pytest.mark.parametrize("skew_s", [-600, 600])
def test_clock_skew_does_not_change_timeout_or_lease(fleet, hub, scripted, skew_s):
    host = fleet.add_host(skew_s=skew_s)
    events = []
    hub.run("say hi", "scripted", host="h", timeout=60, lease=60, on_event=events.append).check()
    assert [round(event.time - time.time(), -2) for event in events if event.text == "hi"] == [
        skew_s
    ]

    hub.run("gate a", "scripted", host="h", key="timed", timeout=DEADLINE_S, wait=False)
    hub.run("gate b", "scripted", host="h", key="leased", lease=LEASE_S, wait=False)
    scripted.wait_for_gate("a"), scripted.wait_for_gate("b")
    host.proxy.disconnect()
    fleet.wait_for_process_exit()
    host.proxy.restore()
    fleet.wait_for_link()
    assert [hub.wait(key).result for key in ("timed", "leased")] == ["timed_out", "canceled"]
