import fcntl
import os
import signal
import subprocess

import pytest

from corral.actors.keeper import process_tree
from corral.protocol.messages.keepers import (
    CloseInput,
    Limit,
    ListProcesses,
    ProcessesListed,
    Terminate,
    TreeStatus,
    Write,
)
from corral.protocol.storage.records import GracePeriods
from tests.integration.keeper.harness import (
    LONG_GRACE,
    SHORT_GRACE,
    is_running,
    make_python_argv,
    make_shell_argv,
)

# Every process of these trees inherits a lock, so a free lock shows that none is left.
HOLD_LOCK = """
import ctypes, fcntl, os, signal, subprocess, threading, time
lock = os.open("lock", os.O_CREAT | os.O_RDWR)
os.set_inheritable(lock, True)
fcntl.flock(lock, fcntl.LOCK_EX)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
deadline = time.time() + 60
"""
EVASIVE_PROGRAMS = {
    "ignores_sigterm": "print('ready')",
    "double_fork_with_scrubbed_environment": """
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        os.execve("/bin/sh", ["sh", "-c", "echo ready; exec sleep 60"], {})
    os._exit(0)
""",
    "stopped_child": """
if (pid := os.fork()) == 0:
    os.kill(os.getpid(), signal.SIGSTOP)
else:
    os.waitpid(pid, os.WUNTRACED)
    print("ready")
""",
    "keeps_forking": """
for count in range(300):
    if os.fork() == 0:
        os.setsid()
        break
    if count == 20:
        print("ready")
""",
    "hops_pids": """
if os.fork() == 0:
    hops = 0
    while time.time() < deadline:
        if os.fork():
            os._exit(0)
        os.setsid()
        if (hops := hops + 1) == 20:
            print("ready")
""",
    "child_of_a_thread": """
command = ["sh", "-c", "echo ready; exec sleep 60"]
threading.Thread(target=lambda: subprocess.run(command, close_fds=False)).start()
""",
    "first_thread_ended": """
threading.Thread(target=lambda: (time.sleep(0.05), print("ready"), time.sleep(60))).start()
ctypes.CDLL(None).pthread_exit(None)
""",
}


def list_stop_levels(harness, process):
    return list(
        dict.fromkeys(report.stop_level for report in harness.list_messages(process, TreeStatus))
    )


@pytest.mark.parametrize("stop_level", ["ask", "kill"])
@pytest.mark.parametrize("program_name", EVASIVE_PROGRAMS)
def test_terminate_kills_every_process_of_evasive_tree(harness, tmp_path, program_name, stop_level):
    source = HOLD_LOCK + EVASIVE_PROGRAMS[program_name] + "\ntime.sleep(60)"
    process = harness.run_command(make_python_argv(source), cwd=tmp_path)
    harness.wait_for_output(process, b"ready")
    harness.send(Terminate(process, stop_level, SHORT_GRACE))
    exited = harness.wait_for_exit(process)
    assert (exited.proof, exited.exit_code) == ("empty", -signal.SIGKILL)
    with open(tmp_path / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_stop_level_rises_on_request_and_never_falls(harness):
    process = harness.run_command(
        make_shell_argv("trap 'echo term' TERM; echo ready; while :; do read x; done")
    )
    harness.wait_for_output(process, b"ready")
    harness.send(Terminate(process, "ask", LONG_GRACE))
    harness.wait_for_message(process, TreeStatus, stop_level="ask")
    harness.send(Terminate(process, "terminate", LONG_GRACE), Terminate(process, "ask", LONG_GRACE))
    harness.wait_for_output(process, b"term")
    harness.send(Terminate(process, "kill", LONG_GRACE))
    assert harness.wait_for_exit(process).exit_code == -signal.SIGKILL
    assert list_stop_levels(harness, process) == [None, "ask", "terminate", "kill"]


def test_exit_during_ask_level_skips_remaining_grace_period(harness):
    process = harness.run_command(["cat"])
    harness.send(Terminate(process, "ask", LONG_GRACE), CloseInput(process))
    assert harness.wait_for_exit(process).exit_code == 0


def test_sigterm_reaches_suspended_child_of_thread(harness):
    source = """
import signal, subprocess, threading
signal.signal(signal.SIGTERM, lambda *_: None)
script = "trap 'echo bye; exit' TERM; kill -STOP $$"
threading.Thread(target=lambda: subprocess.run(["sh", "-c", script])).start()
"""
    process = harness.run_command(make_python_argv(source))
    harness.wait_until(
        lambda: any(
            b") T " in process_tree.read_proc(pid, "stat") for pid in harness.list_pids(process)
        )
    )
    harness.send(Terminate(process, "terminate", LONG_GRACE))
    assert harness.wait_for_exit(process).exit_code == 0
    assert harness.get_output(process) == b"bye\n"


def test_command_exit_stops_descendant_that_holds_stdout(harness):
    process = harness.start_command(
        make_shell_argv("setsid sleep 60 & echo $!; exit 3"), grace_periods=LONG_GRACE
    )
    assert harness.wait_for_exit(process).exit_code == 3
    assert not is_running(int(harness.get_output(process)))


def test_command_exit_is_reported_while_descendant_ignores_sigterm(harness):
    process = harness.start_command(
        make_shell_argv("trap '' TERM; sleep 60 & echo last; exit 3"), grace_periods=LONG_GRACE
    )
    assert harness.wait_for_message(process, TreeStatus, exit_code=3).stop_level == "terminate"
    assert harness.get_output(process) == b"last\n"
    assert len(harness.list_pids(process)) == 1


def test_stop_escalation_continues_without_client(harness):
    process = harness.run_command(make_shell_argv("trap '' TERM; echo ready; sleep 60"))
    harness.wait_for_output(process, b"ready")
    harness.send(Terminate(process, "ask", SHORT_GRACE))
    harness.stop_client()
    harness.wait_for_keeper_exit(process)
    assert harness.read_stored_status(process).exit_code == -signal.SIGKILL


def test_sigterm_to_keeper_stops_its_tree(harness):
    process = harness.run_command(["sleep", "60"])
    harness.signal_keeper(process, signal.SIGTERM)
    exited = harness.wait_for_exit(process)
    assert (exited.proof, exited.exit_code) == ("empty", -signal.SIGTERM)


def test_suspended_keeper_does_not_block_other_trees(harness):
    suspended, other = harness.run_command(["cat"]), harness.run_command(["cat"])
    harness.signal_keeper(suspended, signal.SIGSTOP)
    harness.send(Write(suspended, 1, bytes(5_000_000)))
    harness.send(Terminate(other, "kill", SHORT_GRACE))
    harness.wait_for_exit(other)
    assert harness.list_pids(suspended)
    harness.signal_keeper(suspended, signal.SIGCONT)
    harness.send(Terminate(suspended, "kill", SHORT_GRACE))
    assert harness.wait_for_exit(suspended).written == 1


def test_reused_pid_is_not_signalled():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unrelated_process:
        stale_process = process_tree.read_process(unrelated_process.pid)
        stale_process.start_ticks -= 1
        stale_process.send_signals(signal.SIGKILL)
    assert unrelated_process.returncode == 0
    assert process_tree.list_descendants(os.getpid(), 0) == []


@pytest.mark.parametrize("child_lists", [True, False])
def test_list_descendants_returns_command_first(harness, monkeypatch, child_lists):
    monkeypatch.setattr(
        process_tree, "_HAS_CHILD_LISTS", child_lists and process_tree._HAS_CHILD_LISTS
    )
    process = harness.run_command(
        make_shell_argv("(sleep 60 & echo $!); sleep 60 & echo $!; echo ready; exec cat")
    )
    harness.wait_for_output(process, b"ready")
    first, *rest = harness.list_pids(process)
    assert first == harness.list_messages(process, TreeStatus)[0].pid
    assert set(rest) == set(map(int, harness.get_output(process).split()[:2]))


def test_list_processes_excludes_those_started_before_since(harness):
    process = harness.run_command(
        make_shell_argv("sleep 60 & echo ready; read x; sleep 60 & echo $! new; read x")
    )
    harness.wait_for_output(process, b"ready")
    since = harness.clock.now() + 2 / process_tree.TICKS_PER_S
    harness.wait_until(lambda: harness.clock.now() > since)
    harness.send(Write(process, 1, b"\n"))
    harness.wait_for_output(process, b"new")
    harness.send(ListProcesses(process, since))
    assert harness.wait_for_message(process, ProcessesListed).pids == (
        int(harness.get_output(process).split()[1]),
    )


def test_deadline_with_connected_client_starts_at_ask_level(harness):
    process = harness.run_command(["cat"])
    harness.send(Limit(process, harness.clock.now() + 0.02, harness.clock.now() + 60, LONG_GRACE))
    assert harness.wait_for_message(process, TreeStatus, expired="deadline").stop_level == "ask"
    harness.send(
        Limit(process, None, None, SHORT_GRACE), Write(process, 1, b"turn\n", begins_turn=True)
    )
    harness.send(Write(process, 1, b"interrupt\n"), CloseInput(process))
    exited = harness.wait_for_exit(process)
    assert (exited.expired, exited.exit_code) == ("deadline", 0)
    assert harness.get_output(process) == b"interrupt\n"


def test_expired_limit_rejects_write_that_begins_turn(harness):
    process = harness.start_command(
        ["cat"],
        lambda process: Limit(process, None, harness.clock.now() - 1, GracePeriods(0, 0, 0)),
        lambda process: Write(process, 1, b"turn\n", begins_turn=True),
    )
    exited = harness.wait_for_exit(process)
    assert (exited.expired, exited.written) == ("lease", 0)


def test_limit_removed_before_deadline_does_not_expire(harness):
    process = harness.run_command(["cat"])
    deadline = harness.clock.now() + 0.3
    harness.send(
        Limit(process, deadline, None, SHORT_GRACE), Limit(process, None, None, SHORT_GRACE)
    )
    harness.wait_until(lambda: harness.clock.now() > deadline + 0.05)
    harness.send(CloseInput(process))
    assert harness.wait_for_exit(process).expired is None


def test_lease_renewal_after_expiry_is_ignored(harness):
    process = harness.run_command(["cat"])
    lease = harness.clock.now() + 0.2
    harness.send(Limit(process, None, lease, SHORT_GRACE), Write(process, 1, b"set\n"))
    harness.wait_for_output(process, b"set")
    harness.signal_keeper(process, signal.SIGSTOP)
    harness.wait_until(lambda: harness.clock.now() > lease)
    harness.send(Limit(process, None, lease + 3600, SHORT_GRACE))
    harness.signal_keeper(process, signal.SIGCONT)
    assert harness.wait_for_exit(process).expired == "lease"
