"""Fixtures for tests that run corral as its users do. docs/testing.md introduces them."""

import os

import pytest

from tests.support.home import ScratchHome
from tests.support.scripted import ScriptedAgents

# A grace period ends when the agent exits, so only a test of an unresponsive agent waits for these.
GRACE_PERIODS = {
    "stop.interrupt_grace": "3s",
    "stop.terminate_grace": "100ms",
    "stop.kill_grace": "10s",
}
# Plain `scripts/test` omits these paths, to finish within five minutes on two cores.
SLOW_PATH_PREFIXES = (
    "tests/integration/batch/test_default_key.py",
    "tests/integration/batch/test_interruption.py",
    "tests/integration/batch/test_review.py",
    "tests/integration/cli/test_exact_output.py",
    "tests/integration/cli/test_help.py",
    "tests/integration/cli/test_output.py",
    "tests/integration/hub/",
    "tests/integration/mcp/test_delegation.py",
    "tests/integration/merging/",
    "tests/integration/operations/test_doctor.py",
    "tests/integration/providers/test_acp_sdk.py",
    "tests/integration/providers/test_agent_io.py",
    "tests/integration/providers/test_one_shot.py",
    "tests/integration/providers/test_permission_details.py",
    "tests/integration/report/test_batches.py",
    "tests/integration/report/test_operations.py",
    "tests/integration/sandbox/",
    "tests/integration/scenarios/test_constrained_hosts.py",
    "tests/integration/temporal/",
    "tests/integration/test_chaos.py",
    "tests/integration/traces/",
    "tests/integration/unattended/test_outages.py",
    "tests/integration/workspaces/",
    "tests/simulation/",
)


def pytest_addoption(parser):
    parser.addoption("--agents", metavar="DIR", help="select tests/real_agents, installed in DIR")
    parser.addoption("--no-skips", action="store_true", help="fail the run if a test is skipped")


def pytest_itemcollected(item):
    if item.nodeid.startswith(SLOW_PATH_PREFIXES):
        item.add_marker("slow")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nA test was skipped, and --no-skips forbids that.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path):
    """No test reaches the developer's own daemon, even when an agent of that daemon runs it."""
    for name in [name for name in os.environ if name.startswith("CORRAL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("CORRAL_HOME", str(tmp_path / "home"))


@pytest.fixture
def scripted(tmp_path):
    """Controls and observes the agents of the `scripted` provider."""
    return ScriptedAgents(tmp_path / "scripted")


@pytest.fixture
def home(tmp_path, scripted, monkeypatch):
    """A scratch CORRAL_HOME. The test runs in `home.work`, and fails if it leaves a process."""
    home = ScratchHome(tmp_path)
    home.configure(GRACE_PERIODS)
    home.add_provider("scripted", scripted.command)
    monkeypatch.chdir(home.work)
    yield home
    try:
        home.close()
    finally:
        print(home.read_daemon_log(), end="")  # pytest shows it if the test has failed


@pytest.fixture
def client(home):
    from corral import Client

    with Client(home=home.path) as client:
        yield client


@pytest.fixture
def cli(home):
    """`cli("ls", "--json")` has `.code`, `.stdout`, `.stderr` and `.json`."""
    return home.cli
