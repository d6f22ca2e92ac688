"""`daemon status`: counters and queue depths, and the output for an unresponsive daemon."""

import os
import signal

import pytest

from corral import CorralError
from corral.client import connection
from corral.protocol.api.metrics import Queues
from corral.protocol.api.version import RELEASE
from tests.support.processes import wait_until


@pytest.fixture
def long_status_timeout(monkeypatch):
    monkeypatch.setattr(connection, "STATUS_TIMEOUT_S", 30)


def test_status_counts_running_queued_and_rejected_requests(
    home, client, scripted, long_status_timeout
):
    home.configure({"limits.max_running": 1})
    client.run("gate g", "scripted", key="first", wait=False)
    scripted.wait_for_gate("g")
    for key in ("second", "third"):
        client.run("say hi", "scripted", key=key, wait=False)
    with pytest.raises(CorralError):
        client.show("missing")
    busy_status = client.daemon_status()
    assert (busy_status.release, busy_status.containment) == (RELEASE, client.ls()[0].containment)
    assert busy_status.queues == Queues(pending=3, running=1, queued=2, max_running=1)
    assert (busy_status.counters.operations, busy_status.counters.refused) == (3, 1)

    scripted.open_gate("g")
    client.wait("third")
    wait_until(lambda: client.daemon_status().queues == Queues(max_running=1))
    final_counters = client.daemon_status().counters
    assert final_counters.agents == 3
    assert (
        final_counters.calls > busy_status.counters.calls
        and final_counters.commits > busy_status.counters.commits
    )
    wait_until(lambda: "max running  1\n" in home.cli("daemon", "status").stdout)


def test_status_counts_process_restarts(home, client):
    client.daemon_start()
    os.kill(home.get_daemon_pids()["workspaces"], signal.SIGKILL)
    restarted = wait_until(
        lambda: [process for process in client.daemon_status().processes if process.restarts]
    )
    assert [(process.role, process.restarts) for process in restarted] == [("workspaces", 1)]


def test_status_lists_processes_of_unresponsive_daemon(home, client):
    client.daemon_start()
    core_pid = home.get_daemon_pids()["core"]
    os.kill(core_pid, signal.SIGSTOP)
    try:
        output = home.cli("daemon", "status").stdout
    finally:
        os.kill(core_pid, signal.SIGCONT)
    assert str(core_pid) in output and "does not answer" in output
