"""The embedded daemon, which runs the actors in threads of the calling process."""

import os
import threading

from corral.actors.daemon.embedded import run_embedded_daemon
from corral.protocol.storage.home import Home
from tests.support.clock import HOUR, JumpingClock
from tests.support.driver import expect_error, get_state
from tests.support.processes import find_processes, wait_until


def test_cli_connects_to_embedded_daemon(embedded_daemon, home):
    assert home.json("run", "-p", "scripted", "say one")["text"] == "one"
    assert not [line for line in find_processes(home.root).values() if "actors.daemon" in line]


def test_stopping_embedded_daemon_does_not_terminate_calling_process(home, client):
    with run_embedded_daemon(Home(home)):
        assert os.getpid() not in {process.pid for process in client.daemon_status().processes}
        assert not client.daemon_stop().running


def test_context_exit_releases_every_thread_and_descriptor(home, scripted):
    def get_resources():
        return set(threading.enumerate()), set(os.listdir("/proc/self/fd"))

    threads, descriptors = get_resources()
    with run_embedded_daemon(Home(home)):
        home.json("run", "-p", "scripted", "say one")
    wait_until(lambda: get_resources()[0] <= threads and get_resources()[1] <= descriptors)


def test_standalone_daemon_adopts_turn_from_embedded_daemon(home, client, driver):
    with run_embedded_daemon(Home(home)):
        driver.run("k")
    assert not client.daemon_status().running
    assert driver.finish("k").check().text == "done"


def test_embedded_daemon_fails_when_another_daemon_runs(home, client):
    client.daemon_start()
    assert expect_error(run_embedded_daemon(Home(home)).__enter__).code == "daemon_unavailable"
    assert client.run("say one", "scripted").text == "one"


def test_turn_completed_before_deadline_keeps_result_after_late_recovery(
    home, client, scripted, driver, clock
):
    """The daemon is down when the turn ends, and reads the result after the deadline."""
    with run_embedded_daemon(Home(home), clock):
        driver.run("k", then="say done\nend\ngate answered", timeout="10m")
    scripted.open_gate("k")
    scripted.wait_for_gate("answered")
    clock.jump(HOUR)
    with run_embedded_daemon(Home(home), clock):
        operation = client.wait("k")
    assert (*get_state(operation), operation.text) == ("settled", "succeeded", "done")


def test_reboot_makes_only_active_turn_unknown(containment, home, client, driver, clock):
    idle_agent_id = client.run("say one", "scripted", keep=True).agent_id
    running_agent_id = driver.run("k")
    driver.reboot(idle_agent_id, running_agent_id)
    with run_embedded_daemon(Home(home), JumpingClock("the next boot", clock.offset)):
        assert client.wait("k").outcome == "unknown"
        assert client.send(idle_agent_id, "history").check().text == '["say one"]'
