"""The daemon's log file, and daemon start-up failures."""

import json
import os
import signal
import subprocess
import sys

import pytest

from corral import CorralError
from corral.actors.daemon import daemon
from corral.actors.daemon.embedded import run_embedded_daemon
from corral.actors.keeper import build_server_command
from corral.actors.runtime import supervisor
from corral.protocol.storage.home import Home
from tests.support.processes import wait_until


def test_log_records_start_crash_and_exit_as_json(home, client):
    client.daemon_start()
    pids = home.get_daemon_pids()
    os.kill(pids["sessions"], signal.SIGKILL)
    wait_until(lambda: home.get_daemon_pids().get("sessions") not in (None, pids["sessions"]))
    client.daemon_stop()
    records = list(map(json.loads, home.read_daemon_log().splitlines()))
    assert [record["level"] for record in records] == ["info", "warning", "info"]
    assert f"sessions (pid {pids['sessions']})" in records[1]["message"]
    assert {record["pid"] for record in records} == {pids["supervisor"]}


def test_concurrent_writers_rotate_log_and_lose_only_oldest_records(tmp_path):
    path = tmp_path / "log"
    program = f"""
import logging, os, pathlib
from corral.actors.daemon import logs
logs.MAX_BYTES = 5000
logs.install(pathlib.Path({str(path)!r}), False)
for number in range(300):
    logging.warning("%d", number)
"""
    with open(path, "ab", buffering=0) as stderr:
        writers = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(3)]
        assert [writer.wait() for writer in writers] == [0] * 3
        stderr.write(b"from stderr\n")
    files = sorted(tmp_path.glob("log*"), reverse=True)
    assert [file.name for file in files] == ["log.3", "log.2", "log.1", "log"]
    assert all(5000 <= file.stat().st_size < 5200 for file in files[:-1])
    *lines, last_line = b"".join(file.read_bytes() for file in files).splitlines()
    assert last_line == b"from stderr"
    for writer in writers:
        numbers = [
            int(record["message"])
            for record in map(json.loads, lines)
            if record["pid"] == writer.pid
        ]
        assert numbers == list(range(300 - len(numbers), 300))


def test_failing_launcher_fails_daemon_start(home, monkeypatch):
    monkeypatch.setattr(supervisor, "RESTART_DELAY_S", 0.001)
    monkeypatch.setattr(daemon, "build_server_command", lambda *_: ["false"])
    with (
        pytest.raises(CorralError, match="launcher keeps failing"),
        run_embedded_daemon(Home(home)),
    ):
        pass


def test_kernel_without_pidfd_reports_required_version(home, monkeypatch):
    def build_command_without_pidfd(*arguments):
        program = (
            "import sys; from corral.actors.keeper import linux;"
            "from corral.actors.keeper.process import server;"
            "linux._PIDFD_OPEN = 99999; server.serve(*sys.argv[1:3], *map(int, sys.argv[3:]))"
        )
        return [sys.executable, "-c", program, *build_server_command(*arguments)[-4:]]

    monkeypatch.setattr(daemon, "build_server_command", build_command_without_pidfd)
    with (
        pytest.raises(CorralError, match=r"Linux 5\.3") as caught,
        run_embedded_daemon(Home(home)),
    ):
        pass
    assert caught.value.code == "unsupported_platform"
