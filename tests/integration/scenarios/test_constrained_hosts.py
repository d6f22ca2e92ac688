"""Guarantees on a constrained machine: no root privileges, a full disk or reused pids."""

import os
import sys

import pytest

from tests.support.namespaces import IS_ROOT, UNUSED_ID, Namespace
from tests.support.processes import find_processes, kill_together, wait_until

IGNORE_STOP_REQUESTS = "ignore cancel sigterm eof"
SPAWN_CHILDREN = "spawn stubborn\nspawn detached\nspawn stopped\nspawn forker"
REUSE_PIDS_SCRIPT = """for pid; do
    while [ -e "/proc/$pid" ]; do :; done
    echo $((pid - 1)) > /proc/sys/kernel/ns_last_pid
    sleep 600 >&- &
    [ $! = "$pid" ]
done"""


def start_gated_run(home, scripted, key, steps=""):
    script = f"{steps}\ngate {key}\nsay done"
    operation = home.json("run", "-p", "scripted", "--key", key, "--detach", script)
    scripted.wait_for_gate(key)
    return operation["agent_id"]


@pytest.fixture
def unprivileged_uid(home):
    """The uid of the non-root user that runs the commands of `home`."""
    if not IS_ROOT:
        yield os.geteuid()
        return
    with Namespace(home) as namespace:
        namespace.drop_root()
        yield UNUSED_ID


def test_unprivileged_user_loses_no_turn_and_leaks_no_process(
    home, scripted, driver, unprivileged_uid
):
    start_gated_run(home, scripted, "kept", "sh id -u")
    start_gated_run(home, scripted, "canceled", f"{SPAWN_CHILDREN}\n{IGNORE_STOP_REQUESTS}")
    home.kill_daemon()
    scripted.open_gate("kept")
    assert home.json("wait", "kept")["text"] == f"{unprivileged_uid}\ndone"
    assert home.json("cancel", "canceled", "--force")["outcome"] == "settled"
    assert driver.get_live_pids() == []
    assert not [
        line for line in find_processes(home.root).values() if str(scripted.state_directory) in line
    ]


def test_killed_keeper_outcome_depends_on_containment_for_unprivileged_user(
    home, scripted, driver, unprivileged_uid
):
    agent = home.json(
        "show", start_gated_run(home, scripted, "k", f"spawn stubborn\n{IGNORE_STOP_REQUESTS}")
    )
    kill_together([agent["keeper_pid"]])
    outcome = home.cli("wait", "k", "--json").json["outcome"]
    assert outcome == {"cgroup": "settled", "subreaper": "unknown"}[agent["containment"]]
    assert driver.get_live_pids() == []


def test_process_with_reused_pid_is_never_signalled(containment, home, scripted):
    with Namespace(home, has_pid_namespace=True) as namespace:
        agent = home.json("show", start_gated_run(home, scripted, "k"))
        # Kill the keeper last: its exit makes the kernel send SIGHUP to a stopped agent.
        pids = [*agent["pids"], agent["keeper_pid"]]
        namespace.run_shell(
            'kill -STOP "$@"; kill -KILL "$@"', *home.get_daemon_pids().values(), *pids
        )
        namespace.run_shell(REUSE_PIDS_SCRIPT, *pids)
        assert home.json("cancel", "k", "--force", code=3)["outcome"] == "unknown"
        home.cli("stop", agent["id"], "--force")
        for pid in pids:
            assert namespace.run_shell('cut -d " " -f 2,3 "/proc/$1/stat"', pid) == "(sleep) S\n"


class SmallDisk:
    def __init__(self, home, namespace):
        self._state_directory, self._run_shell = home.path / "state", namespace.run_shell
        self._run_shell('mkdir "$1"; mount -t tmpfs -o size=8m small "$1"', self._state_directory)

    def fill(self):
        self._run_shell('! cat /dev/zero >> "$1/filler" 2>&-', self._state_directory)

    def exhaust_journal_preallocation(self):
        program = (
            "import contextlib, corral, sys\n"
            "with corral.Client(sys.argv[1]) as client, contextlib.suppress(corral.CorralError):\n"
            "    for number in range(10_000): client.cancel(str(number))"
        )
        self._run_shell('"$1" -c "$2" "$3"', sys.executable, program, self._state_directory.parent)

    def grow_write_ahead_log(self):
        self._run_shell('head -c 1M /dev/zero >> "$1/journal.sqlite3-wal"', self._state_directory)

    def remove_filler(self):
        self._run_shell('rm "$1/filler"', self._state_directory)


@pytest.fixture
def disk(home):
    with Namespace(home) as namespace:
        yield SmallDisk(home, namespace)


def test_full_disk_rejects_new_work_and_allows_stop_and_cancel(home, scripted, driver, disk):
    stopped_agent_id = start_gated_run(home, scripted, "stopped", "spawn detached")
    start_gated_run(home, scripted, "canceled", "spawn detached")
    disk.fill()
    rejected = home.json("run", "-p", "scripted", "--key", "new", "say one", code=1)
    assert rejected["error"]["code"] == "storage_failed" and "disk" in rejected["error"]["message"]
    assert home.json("stop", stopped_agent_id)["outcome"] == "settled"
    assert home.json("cancel", "canceled")["outcome"] == "settled"
    assert driver.get_live_pids() == []
    home.kill_daemon()
    assert home.json("inspect", "canceled")["fenced"]
    disk.remove_filler()
    assert home.json("run", "-p", "scripted", "--key", "new", "say one")["text"] == "one"
    assert len(scripted.read_agent_pids()) == 3


def test_full_disk_rejects_new_work_while_journal_has_space(home, disk):
    home.json("exec", "true")
    disk.grow_write_ahead_log()
    disk.fill()
    rejected = home.json("exec", "--key", "new", "true", code=1)
    assert rejected["error"]["code"] == "storage_failed"
    assert home.json("inspect", "new")["phases"] == []


def test_stop_terminates_processes_when_disk_reserve_is_exhausted(home, scripted, driver, disk):
    agent_id = start_gated_run(home, scripted, "k", "spawn detached")
    disk.fill()
    assert home.cli("run", "-p", "scripted", "say never").code == 1
    disk.fill()
    disk.exhaust_journal_preallocation()
    rejected = home.json("cancel", "k", code=1)["error"]
    assert rejected["code"] == "storage_failed" and "corral stop" in rejected["message"]
    assert not home.json("inspect", "k")["fenced"]
    assert home.json("stop", agent_id, code=1)["error"]["code"] == "storage_failed"
    wait_until(lambda: not driver.get_live_pids())
    disk.remove_filler()
    assert home.json("wait", "k", code=130)["outcome"] == "settled"


def test_output_written_on_full_disk_is_not_lost(home, scripted, disk):
    script = "gate full\nstream 200\ngate streamed\nsay done"
    home.json("run", "-p", "scripted", "--key", "k", "--detach", script)
    scripted.wait_for_gate("full")
    disk.fill()
    scripted.open_gate("full")
    scripted.wait_for_gate("streamed")
    assert home.json("inspect", "k")["outcome"] == "pending"
    disk.remove_filler()
    scripted.open_gate("streamed")
    assert home.json("wait", "k")["text"] == "x" * 20_000 + "done"


def test_agent_that_fills_disk_is_canceled_after_restarts(home, disk):
    fill_script = (
        "while :; do head -c 4096 /dev/zero >> $CORRAL_HOME/state/filler; done 2>/dev/null"
    )
    argv = ["sh", "-c", f"touch started; {fill_script}"]
    assert home.cli("exec", "--key", "k", "--detach", "--", *argv).code == 0
    # --detach returns before the launch, and a launch on a full disk fails with storage_failed.
    wait_until((home.work / "started").exists)
    disk.fill()
    for _ in range(3):
        home.json("daemon", "restart")
    canceled = home.json("cancel", "k")
    assert (canceled["outcome"], canceled["result"]) == ("settled", "canceled")
    disk.remove_filler()
    home.json("exec", "true")
    findings = home.cli("doctor", "--json").json["findings"]
    assert [finding["status"] for finding in findings if finding["check"] == "journal"] == ["ok"]
