"""The daemon under a service manager: `daemon run`, and the units in config/."""

import configparser
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from corral.protocol.storage.home import Home
from tests.support.processes import is_alive, wait_until

UNIT_PATH = Path(__file__).parents[3] / "config/corral.service"
NIGHTLY_UNIT_NAMES = ("corral-nightly.service", "corral-nightly.timer")


def read_service_section():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(UNIT_PATH)
    return unit["Service"]


def start_service(home):
    service_process = home.spawn(*read_service_section()["ExecStart"].split()[1:])
    wait_until(
        lambda: home.get_daemon_pids().get("supervisor") == service_process.pid,
        "the service's daemon",
    )
    return service_process


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_units_pass_systemd_analyze_verify(tmp_path):
    program = Path(read_service_section()["ExecStart"].split()[0].replace("%h", str(tmp_path)))
    program.parent.mkdir(parents=True)
    program.touch(0o755)
    units = [UNIT_PATH, *map(UNIT_PATH.with_name, NIGHTLY_UNIT_NAMES)]
    result = subprocess.run(
        ["systemd-analyze", "--user", "--man=no", "--generators=no", "verify", *units],
        env={"PATH": os.environ["PATH"], "HOME": tmp_path, "XDG_RUNTIME_DIR": tmp_path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result
    for unit in units:
        assert unit.name not in result.stderr  # a misspelt setting is only a warning


def test_service_replaces_daemon_and_restarts_during_turn(home, client, scripted):
    run_process = home.spawn("run", "-p", "scripted", "gate g\nsay done")
    scripted.wait_for_gate("g")
    [agent] = client.ls()
    service_process = start_service(home)

    assert read_service_section()["KillMode"] == "process"
    service_process.terminate()
    assert service_process.wait() == 0
    assert all(map(is_alive, (agent.keeper_pid, *agent.pids)))
    service_process = start_service(home)  # run_process may have started a daemon

    scripted.open_gate("g")
    assert run_process.communicate()[0] == "done\n"
    assert (len(scripted.read_agent_pids()), service_process.poll()) == (1, None)


def test_foreground_daemon_prints_exit_state_as_json(home, client):
    foreground = home.spawn("daemon", "run", "--json")
    wait_until(home.get_daemon_pids, "the daemon")
    client.ls()
    assert "--replace" in home.json("daemon", "run", code=1)["error"]["message"]
    client.daemon_stop()
    assert json.loads(foreground.communicate()[0]) == {"running": False, "processes": []}

    Home(home).journal.write_bytes(b"not a database" * 100)
    assert home.json("daemon", "run", code=1)["error"]["code"] == "journal_unusable"
