from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from corral import Client, CorralError
from corral.actors.daemon.embedded import run_embedded_daemon
from corral.actors.runtime.clock import load_shared_clock
from corral.actors.session import timers
from corral.protocol.storage.home import Home
from tests.integration.keeper.harness import cgroups_are_writable
from tests.support.clock import JumpingClock
from tests.support.driver import Driver
from tests.support.processes import ProcessHolder

CONTAINMENTS = ["cgroup", "subreaper"] if cgroups_are_writable() else ["subreaper"]


def stop_all_agents(client):
    """Use `force`, because many tests set a long grace period. `home` reports leaked processes."""
    with suppress(CorralError):
        for agent in reversed(client.ls() if client.daemon_status().running else ()):
            if agent.status != "stopped":
                client.stop(agent.id, force=True)


@pytest.fixture
def client(home):
    with Client(home) as client:
        yield client
        stop_all_agents(client)
        with suppress(CorralError):  # faster than the CLI call in the teardown of `home`
            client.daemon_stop()


@pytest.fixture
def driver(client, scripted):
    return Driver(client, scripted)


@pytest.fixture
def agent_id(client):
    """The id of an idle agent, created with the key "create"."""
    return client.create("scripted", key="create").check().agent_id


@pytest.fixture
def run_in_background(client):
    """A function that runs `call(*arguments)` in a thread and returns its Future."""
    with ThreadPoolExecutor(64) as pool:
        yield pool.submit
        stop_all_agents(client)  # unblocks the calls that a failed test left pending


@pytest.fixture(params=CONTAINMENTS)
def containment(request, monkeypatch):
    """Parametrize by containment mode. Request it before any fixture that starts the daemon."""
    if request.param != "cgroup":
        monkeypatch.setenv("CORRAL_CGROUP", "off")
    return request.param


@pytest.fixture
def process_holder(client):
    holds = ProcessHolder()
    yield holds
    holds.release()


@pytest.fixture
def clock(home):
    paths = Home(home)
    paths.create()
    shared_clock = load_shared_clock(paths.run)
    return JumpingClock(shared_clock.boot, shared_clock.offset)


@pytest.fixture
def embedded_daemon(home, client, clock):
    """Run the daemon in this process, with `clock`. Request it before `agent_id`."""
    with run_embedded_daemon(Home(home), clock):
        yield
        stop_all_agents(client)


@pytest.fixture
def advance_clock(client, clock, monkeypatch):
    """A function that advances `clock`, not as a system suspend, and fires the expired timers."""
    monkeypatch.setattr(timers, "exclude_suspension", lambda context: None)

    def advance(seconds):
        clock.jump(seconds)
        for _ in range(2):
            client.ls()

    return advance
