"""`corral worker temporal`, against a real server."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.integration.temporal.conftest import find_free_port
from tests.support.driver import CANCELED, UNKNOWN, Driver, get_state
from tests.support.processes import DEADLINE_S, is_alive, wait_until

EXAMPLE = Path(__file__).parents[3] / "config/fleet_workflow.py"


def get_root_failure(temporal, handle):
    """Return the innermost cause of the workflow's failure."""
    from temporalio.client import WorkflowFailureError

    with pytest.raises(WorkflowFailureError) as caught:
        temporal.run_coroutine(handle.result())
    error = caught.value
    while error.cause:
        error = error.cause
    return error


def get_workflow_status(temporal, handle):
    return temporal.run_coroutine(handle.describe()).status.name


def test_example_runs_on_each_host(temporal, fleet, home, other_home):
    fleet.queue = "corral"
    fleet.start_worker(home, "--name", "a")
    fleet.start_worker(other_home, "--name", "b")
    argv = [sys.executable, EXAMPLE, "scripted", "sh printf %s $PWD", "a", "b"]
    environ = os.environ | {"TEMPORAL_ADDRESS": temporal.address}
    output = subprocess.check_output(argv, env=environ, text=True, timeout=60)
    assert output.splitlines() == [f"a: {home.work}", f"b: {other_home.work}"]


def test_retry_after_worker_kill_joins_turn_and_skips_host_with_same_name(
    temporal, fleet, home, client, other_home, other_client, scripted
):
    first = fleet.start_worker(home, "--name", "same")
    handle = fleet.start_agent("gate g\nsay done", lease=24)
    scripted.wait_for_gate("g")
    first.kill()
    fleet.start_worker(other_home, "--name", "same")
    second = home.spawn(*first.args[len(home.command) :], stderr=None)
    second.send_signal(signal.SIGSTOP)
    fleet.wait_for_attempt(handle, 2)
    time.sleep(1.2)  # the retry's delay: after it, only the other home's worker is polling
    second.send_signal(signal.SIGCONT)
    scripted.open_gate("g")

    result = temporal.run_coroutine(handle.result())
    assert (result["text"], len(scripted.read_prompts()), len(scripted.read_agent_pids())) == (
        "done",
        1,
        1,
    )
    assert result["key"].startswith(f"temporal/{handle.result_run_id}/")
    assert [operation.key for operation in client.ops()] == [result["key"]]
    assert other_client.ops() == []


def test_next_worker_joins_turn_after_shutdown(temporal, fleet, home, client, scripted):
    first = fleet.start_worker(home)
    handle = fleet.start_agent("gate g\nsay done")
    scripted.wait_for_gate("g")
    first.terminate()
    assert first.wait(30) == 0
    assert [(op.outcome, op.fenced) for op in client.ops()] == [("pending", False)]
    fleet.start_worker(home)
    fleet.wait_for_attempt(handle, 2)
    scripted.open_gate("g")
    assert temporal.run_coroutine(handle.result())["text"] == "done"
    assert len(scripted.read_prompts()) == 1


def test_worker_with_other_name_and_root_joins_turn(temporal, fleet, home, scripted):
    (home.work / "sub").mkdir()
    first = fleet.start_worker(home, "--name", "before")
    handle = fleet.start_agent("gate g\nsay done", cwd="sub", permissions="edits")
    scripted.wait_for_gate("g")
    first.terminate()
    fleet.wait_for_attempt(handle, 2)
    fleet.start_worker(home, "--name", "after", "--root", home.root, "--max-permissions", "ask")
    scripted.open_gate("g")
    assert temporal.run_coroutine(handle.result())["text"] == "done"
    assert len(scripted.read_prompts()) == 1


class TcpRelay:
    """A loopback relay to the server, which a test can disconnect."""

    def __init__(self, address):
        self._target = ("127.0.0.1", int(address.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                sockets = [self._listener.accept()[0], socket.create_connection(self._target)]
                self._sockets += sockets
                for pair in (sockets, sockets[::-1]):
                    threading.Thread(target=self._copy_bytes, args=pair, daemon=True).start()

    def _copy_bytes(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def disconnect(self):
        for connection in self._sockets:
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def test_only_acknowledged_heartbeats_renew_lease(temporal, fleet, home, client, scripted):
    relay = TcpRelay(temporal.address)
    worker = fleet.start_worker(home, "--address", relay.address)
    handle = fleet.start_agent(f"sleep {DEADLINE_S + 1}\ngate g", lease=DEADLINE_S)
    scripted.wait_for_gate("g")
    (operation,) = client.ops()
    assert not operation.fenced

    relay.disconnect()
    result = client.wait(operation.key)
    assert get_state(result) == ("settled", "canceled")
    assert "lease" in result.error.message
    assert worker.poll() is None

    fleet.start_worker(home)
    assert get_root_failure(temporal, handle).type == CANCELED
    assert len(scripted.read_agent_pids()) == 1


@pytest.mark.parametrize("caller", ["run_agent", "by name"])
def test_canceled_workflow_ends_only_after_confirmed_stop(
    temporal, fleet, home, client, scripted, caller
):
    home.configure({"stop.interrupt_grace": "1h"})
    fleet.start_worker(home)
    prompt = "ignore cancel sigterm eof\nspawn stubborn\ngate g"
    if caller == "run_agent":
        handle = fleet.start_agent(prompt)
    else:
        handle = temporal.start_workflow(
            "RawActivities", fleet.queue, {"prompt": prompt, "provider": "scripted"}, True
        )
    scripted.wait_for_gate("g")
    (operation,) = client.ops()

    temporal.run_coroutine(handle.cancel())
    Driver(client, scripted).wait_for_status(operation.agent_id, "cancelling")
    assert get_workflow_status(temporal, handle) == "RUNNING"
    client.cancel(operation.key, force=True, wait=False)
    get_root_failure(temporal, handle)
    assert not list(filter(is_alive, scripted.read_agent_pids() + scripted.read_child_pids()))
    assert get_workflow_status(temporal, handle) == "CANCELED"


def test_cancel_between_attempts_reaches_host(temporal, fleet, home, client, scripted):
    first = fleet.start_worker(home)
    handle = fleet.start_agent("gate g", lease="1h")
    scripted.wait_for_gate("g")
    first.terminate()
    fleet.wait_for_attempt(handle, 2)
    temporal.run_coroutine(handle.cancel())
    wait_until(lambda: fleet.get_attempt(handle) == 1, "the activity that cancels")

    fleet.start_worker(home)
    get_root_failure(temporal, handle)
    assert get_workflow_status(temporal, handle) == "CANCELED"
    assert [get_state(operation) for operation in client.ops()] == [("settled", "canceled")]


def test_second_cancel_does_not_abort_first(temporal, fleet, home, client, scripted):
    first = fleet.start_worker(home)
    handle = temporal.start_workflow("CancelOnSignal", fleet.build_job("gate g", lease="1h"))
    scripted.wait_for_gate("g")
    first.terminate()
    fleet.wait_for_attempt(handle, 2)
    temporal.run_coroutine(handle.signal("cancel"))
    wait_until(lambda: fleet.get_attempt(handle) == 1, "the activity that cancels")
    temporal.run_coroutine(handle.signal("cancel"))

    fleet.start_worker(home)
    temporal.run_coroutine(handle.result())
    assert [get_state(operation) for operation in client.ops()] == [("settled", "canceled")]


def test_arguments_are_converted_to_json_or_rejected(temporal, fleet, home, client):
    fleet.start_worker(home)

    def start_with_arguments(kind):
        return temporal.start_workflow("NonJsonArguments", fleet.build_job("gate g"), kind)

    assert (
        get_root_failure(temporal, start_with_arguments("timedelta")).details[0]["result"]
        == "timed_out"
    )
    for kind, cause in [("object", "JSON"), ("long", "payload limit")]:
        error = get_root_failure(temporal, start_with_arguments(kind))
        assert (error.type, cause in error.message) == ("invalid_request", True), error


def test_unknown_outcome_is_not_retried(temporal, fleet, home, client, scripted):
    fleet.start_worker(home)
    handle = fleet.start_agent("gate g")
    scripted.wait_for_gate("g")
    (operation,) = client.ops()
    Driver(client, scripted).reboot(operation.agent_id)

    error = get_root_failure(temporal, handle)
    assert (error.type, error.non_retryable) == (UNKNOWN, True)
    assert error.details[0]["outcome"] == "unknown"
    assert len(scripted.read_agent_pids()) == 1
    client.resolve(operation.key, "failed")


def test_only_failure_before_delivery_is_retried(temporal, fleet, home, scripted):
    fleet.start_worker(home)
    assert get_root_failure(temporal, fleet.start_agent("exit 7")).type == "agent_exited"
    assert len(scripted.read_agent_pids()) == 1

    scripted.set_hook("start", "gate launch", "exit 1")
    handle = fleet.start_agent("say second time")
    scripted.wait_for_gate("launch")
    scripted.set_hook("start")
    scripted.open_gate("launch")
    assert temporal.run_coroutine(handle.result())["text"] == "second time"
    assert len(scripted.read_agent_pids()) == 3


def test_job_beyond_worker_limits_is_rejected(temporal, fleet, home, scripted):
    fleet.start_worker(home, env={"TEMPORAL_NAMESPACE": "default"})
    (home.work / "outside-link").symlink_to(home.root)
    (home.work / "inside").mkdir()
    for options, cause in [
        ({"cwd": ".."}, "outside"),
        ({"cwd": "outside-link"}, "outside"),
        ({"permissions": "allow"}, "--max-permissions"),
        ({"verify": "true"}, "--allow-exec"),
        ({"allow": "*"}, "--allow-exec"),
        ({"agent_arg": ["-v"]}, "--allow-exec"),
        ({"add_dir": [".."]}, "Invalid add_dir"),
        ({"schema": str(home.path / "config.toml")}, "schema"),
        ({"input": str(home.path / "config.toml")}, "input"),
        ({"env": {"A": "b"}}, "env"),
        ({"lease": "soon"}, "lease"),
        ({"provider": "exec"}, "exec"),
    ]:
        error = get_root_failure(temporal, fleet.start_agent("say hi", **options))
        assert (error.type, cause in error.message) == ("invalid_request", True), error
    misrouted = temporal.start_workflow(
        "RawActivities", fleet.queue, {"prompt": "hi", "provider": "scripted"}, False
    )
    assert "corral.place" in get_root_failure(temporal, misrouted).message
    assert scripted.read_agent_pids() == []

    result = temporal.run_coroutine(
        fleet.start_agent("env TEMPORAL_NAMESPACE", cwd="inside").result()
    )
    assert (result["text"], result["cwd"]) == ("unset", str(home.work / "inside"))


def test_oversized_answer_is_truncated_with_command_for_full_text(temporal, fleet, home, client):
    fleet.start_worker(home)
    result = temporal.run_coroutine(fleet.start_agent("stream 25000").result())
    assert f"corral wait {result['key']}" in result["text"][-200:]
    assert len(client.wait(result["key"]).text) == 2_500_000


def test_unknown_namespace_is_named_in_error(temporal, cli):
    result = cli("worker", "temporal", "--address", temporal.address, "--namespace", "nowhere")
    assert (result.code, "Traceback" in result.stderr) == (1, False)
    assert "nowhere" in result.stderr


def test_unreachable_server_is_named_in_error(cli):
    address = f"127.0.0.1:{find_free_port()}"
    result = cli("worker", "temporal", "--address", address, "--json")
    assert (result.code, result.json["error"]["code"]) == (1, "temporal_unavailable")
    assert address in result.json["error"]["message"]


def test_missing_extra_prints_install_command(home):
    script = "import sys; sys.modules['temporalio'] = None; from corral.cli import main; main()"
    home.command, original_command = [sys.executable, "-c", script], home.command
    result = home.cli("worker", "temporal")
    home.command = original_command
    assert result.code == 2
    assert "[temporal]" in result.stderr
