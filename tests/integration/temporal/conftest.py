"""Tests that need a Temporal server are selected if its CLI, `temporal`, is on PATH."""

import asyncio
import json
import shutil
import socket
import subprocess
import threading
from uuid import uuid4

import pytest

from corral import Client
from tests.conftest import GRACE_PERIODS
from tests.support.home import ScratchHome
from tests.support.processes import wait_until

TIMEOUT_S = 60
TEMPORAL_PATH = shutil.which("temporal")
INSTALL_HINT = (
    "The tests with a Temporal server need `temporal` on PATH. To get it: "
    "`micromamba create -p DIR -c conda-forge temporalio-cli`, and add DIR/bin to PATH."
)


def pytest_collection_modifyitems(config, items):
    if not (TEMPORAL_PATH or config.getoption("--no-skips")):
        server_tests = [item for item in items if "temporal_address" in item.fixturenames]
        config.hook.pytest_deselected(items=server_tests)
        items[:] = [item for item in items if "temporal_address" not in item.fixturenames]


def pytest_terminal_summary(terminalreporter):
    if not TEMPORAL_PATH:
        terminalreporter.write_line(INSTALL_HINT, yellow=True)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="session")
def temporal_address(tmp_path_factory):
    assert TEMPORAL_PATH, INSTALL_HINT
    port = find_free_port()
    argv = [
        TEMPORAL_PATH,
        "server",
        "start-dev",
        "--headless",
        "--ip",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    environ = {"HOME": str(tmp_path_factory.mktemp("temporal"))}
    with subprocess.Popen(argv, env=environ, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any(f":{port}" in line for line in server.stdout), "Temporal did not start."
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


class Temporal:
    """A client and a workflow worker, on a separate event loop, for synchronous tests."""

    def __init__(self, address):
        self.address = address
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        self.run_coroutine(self._start_worker())

    async def _start_worker(self):
        from temporalio.client import Client
        from temporalio.worker import Worker

        from tests.integration.temporal.workflows import WORKFLOWS

        self.client = await Client.connect(self.address)
        self._worker = Worker(self.client, task_queue="tests", workflows=WORKFLOWS)
        await self._worker.__aenter__()

    def run_coroutine(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(TIMEOUT_S)

    def start_workflow(self, workflow, *args):
        start_call = self.client.start_workflow(
            workflow, args=args, id=uuid4().hex, task_queue="tests"
        )
        return self.run_coroutine(start_call)

    def close(self):
        self.run_coroutine(self._worker.shutdown())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()


@pytest.fixture(scope="session")
def temporal(temporal_address):
    temporal = Temporal(temporal_address)
    yield temporal
    temporal.close()


class Fleet:
    def __init__(self, temporal):
        self._temporal = temporal
        self.queue = uuid4().hex

    def start_worker(self, home, *options, **popen):
        """Start a worker, and return its process once it is connected."""
        connection_options = ["--address", self._temporal.address, "--task-queue", self.queue]
        process = home.spawn(
            "worker", "temporal", "--json", *connection_options, *options, stderr=None, **popen
        )
        assert self.queue in json.loads(process.stdout.readline())["task_queues"]
        return process

    def build_job(self, prompt, **options):
        return {"prompt": prompt, "provider": "scripted", "task_queue": self.queue} | options

    def start_agent(self, prompt, **options):
        return self._temporal.start_workflow("SingleAgent", self.build_job(prompt, **options))

    def get_attempt(self, handle):
        """Return the attempt number of the pending activity, or 0 if there is none."""
        pending = self._temporal.run_coroutine(handle.describe()).raw_description.pending_activities
        return pending[0].attempt if pending else 0

    def wait_for_attempt(self, handle, attempt):
        wait_until(lambda: self.get_attempt(handle) >= attempt, f"attempt {attempt}")


@pytest.fixture
def fleet(temporal):
    return Fleet(temporal)


@pytest.fixture
def other_home(tmp_path_factory, scripted):
    """A second host. Its agents are observed through the same `scripted`."""
    other = ScratchHome(tmp_path_factory.mktemp("other"))
    other.configure(GRACE_PERIODS)
    other.add_provider("scripted", scripted.command)
    yield other
    other.close()


@pytest.fixture
def other_client(other_home):
    with Client(other_home) as client:
        yield client
