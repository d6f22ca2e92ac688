"""Workers on a hub, each offering one joined host."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from temporalio.client import WorkflowFailureError

from tests.integration.hub import harness
from tests.support.processes import DEADLINE_S, wait_until

EXAMPLE = Path(__file__).parents[3] / "config/fleet_workflow.py"


@pytest.fixture
def hub_fleet(tmp_path, scripted):
    with contextlib.ExitStack() as resources:
        yield harness.Fleet(tmp_path, scripted, resources)


def test_example_runs_on_each_joined_host(temporal, fleet, hub_fleet):
    fleet.queue = "corral"
    hosts = {name: hub_fleet.add_host(name) for name in ("a", "b")}
    for name in hosts:
        fleet.start_worker(hub_fleet.hub.home, "--host", name)
    argv = [sys.executable, EXAMPLE, "scripted", "sh printf %s $PWD", *hosts]
    environ = os.environ | {"TEMPORAL_ADDRESS": temporal.address}
    output = subprocess.check_output(argv, env=environ, text=True, timeout=60)
    assert output.splitlines() == [f"{name}: {host.root}" for name, host in hosts.items()]


def test_retry_stays_on_host_after_worker_kill_and_disconnect(temporal, fleet, hub_fleet, scripted):
    a, b = hub_fleet.add_host("a"), hub_fleet.add_host("b")
    first = fleet.start_worker(hub_fleet.hub.home, "--host", "a")
    handle = fleet.start_agent("gate g\nsay done", lease=40)
    scripted.wait_for_gate("g")
    fleet.start_worker(hub_fleet.hub.home, "--host", "b")
    first.kill()
    a.proxy.disconnect()
    fleet.wait_for_attempt(handle, 2)
    fleet.start_worker(hub_fleet.hub.home, "--host", "a")
    a.proxy.restore()
    scripted.open_gate("g")
    assert temporal.run_coroutine(handle.result())["text"] == "done"
    assert len(scripted.read_agent_pids()) == 1 and b.client.ops() == []


def test_hub_does_not_renew_lease_of_killed_worker(fleet, hub_fleet, scripted):
    hub_fleet.add_host()
    worker = fleet.start_worker(hub_fleet.hub.home, "--host", "h")
    fleet.start_agent("gate g", lease=DEADLINE_S)
    scripted.wait_for_gate("g")
    worker.kill()
    hub_fleet.wait_for_process_exit()


def test_canceled_workflow_ends_after_host_confirms_stop(temporal, fleet, hub_fleet, scripted):
    hub_fleet.add_host()
    fleet.start_worker(hub_fleet.hub.home, "--host", "h")
    handle = fleet.start_agent("escape")
    wait_until(scripted.read_child_pids)
    temporal.run_coroutine(handle.cancel())
    with pytest.raises(WorkflowFailureError):
        temporal.run_coroutine(handle.result())
    assert not hub_fleet.has_live_processes()


def test_unknown_host_is_rejected_at_worker_start(temporal, hub_fleet):
    hub_fleet.add_host("a")
    command = ["worker", "temporal", "--address", temporal.address, "--host", "nope"]
    result = hub_fleet.hub.home.cli(*command, "--json")
    assert result.json["error"]["code"] == "host_not_found"
