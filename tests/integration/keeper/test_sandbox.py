"""A sandboxed command has the pipes, signals and exit code of an unconfined one."""

import os
import signal
from functools import partial

import pytest

from corral.actors.keeper import files, process_tree
from corral.actors.keeper.sandbox_spec import SandboxSpec
from corral.protocol.api.errors import ErrorCode
from corral.protocol.messages.keepers import (
    Adopt,
    Confinement,
    ListProcesses,
    ProcessesListed,
    Terminate,
    TreeStatus,
    Write,
)
from corral.protocol.storage.records import Sandbox
from tests.integration.keeper.harness import LONG_GRACE, SHORT_GRACE, is_running, make_shell_argv

# The child has its own session and no CORRAL_KEEPER, and outlives its parent.
DETACH_CHILD = "(setsid env -i sh -c 'trap \"\" TERM; echo ready; exec sleep 600' &)"


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def start_confined(harness, workspace):
    confinement = Confinement(Sandbox(), "a", str(workspace))
    return partial(harness.start_command, cwd=workspace, confinement=confinement)


@pytest.fixture
def start_ready(harness, start_confined):
    """Start a script, and wait until it has printed "ready"."""

    def start(script, **options):
        process = start_confined(make_shell_argv(script), **options)
        harness.wait_for_output(process, b"ready")
        return process

    return start


@pytest.fixture
def agent(harness, start_confined):
    """A running agent, which exits when it has read a line."""
    harness.home.config.write_text('providers.shell.command = ["sh"]')
    process = start_confined(["-c", "echo ready; read line"], provider="shell")
    harness.wait_for_output(process, b"ready")
    return process


def list_all_pids(harness, process):
    keeper = process_tree.read_process(harness.keepers[process].pid)
    return [member.pid for member in process_tree.walk_tree(keeper)]


@pytest.mark.parametrize(
    ("script", "exit_code"), [("true", 0), ("exit 137", 137), ("kill -KILL $$", -signal.SIGKILL)]
)
def test_exit_code_is_exact_and_needs_no_grace_period(harness, start_confined, script, exit_code):
    process = start_confined(make_shell_argv(script), grace_periods=LONG_GRACE)
    event = harness.wait_for_exit(process)
    assert (event.proof, event.exit_code, event.stderr) == ("empty", exit_code, "")


def test_command_inherits_only_its_pipes(harness, start_confined):
    process = start_confined(make_shell_argv("ls /proc/$$/fd"))
    harness.wait_for_exit(process)
    assert harness.get_output(process).split() == [b"0", b"1", b"2"]


def test_closed_pipes_are_reported(harness, start_confined):
    process = start_confined(make_shell_argv("exec sleep 600 <&- >&-"))
    harness.wait_for_message(process, TreeStatus, output_closed=True, stdin_closed=True)


def test_each_process_has_its_grace_period(harness, start_ready, workspace):
    child = "trap 'until [ -e gate ]; do :; done; echo saved; exit' TERM; echo ready"
    # It starts no process after `ready`, because one that starts after the SIGTERM never gets it.
    process = start_ready(f"({child}; while :; do :; done) & wait", grace_periods=LONG_GRACE)
    harness.send(Terminate(process, "terminate", LONG_GRACE))
    harness.wait_for_message(process, TreeStatus, exit_code=-signal.SIGTERM)
    (workspace / "gate").touch()
    assert harness.wait_for_exit(process).proof == "empty"
    assert harness.get_output(process) == b"ready\nsaved\n"


def test_child_that_ignores_sigterm_is_killed(harness, start_ready):
    process = start_ready(f"{DETACH_CHILD}; read line")
    pids = list_all_pids(harness, process)
    harness.send(Write(process, 1, b"\n"))
    event = harness.wait_for_exit(process)
    assert (event.proof, event.exit_code) == ("empty", 0)
    assert not any(map(is_running, pids))


def test_orphans_are_reaped(harness, start_confined):
    script = "pid=$(true & echo $!); while [ -e /proc/$pid ]; do sleep 0.01; done"
    assert harness.wait_for_exit(start_confined(make_shell_argv(script))).exit_code == 0


def test_pids_are_those_of_the_host_without_bubblewrap(harness, start_ready):
    process = start_ready(f"{DETACH_CHILD}; read line")
    harness.wait_until(lambda: len(harness.list_pids(process)) == 2)
    command_pid, child_pid = harness.list_pids(process)
    assert command_pid == harness.wait_for_message(process, TreeStatus).pid
    harness.wait_until(lambda: process_tree.read_proc(child_pid, "comm") == b"sleep\n")
    harness.send(ListProcesses(process, 0))
    assert harness.wait_for_message(process, ProcessesListed).pids == (child_pid,)


@pytest.mark.parametrize("is_connected", [True, False])
def test_killed_keeper_leaves_no_survivor(harness, start_ready, is_connected):
    process = start_ready(f"{DETACH_CHILD}; exec sleep 600")
    pids = harness.list_pids(process)
    if not is_connected:
        harness.stop_client()
    harness.signal_keeper(process, signal.SIGKILL)
    if not is_connected:
        harness.wait_until(lambda: not any(map(is_running, pids)))
        harness.start_client()
        harness.send(Adopt(process, harness.keepers[process], 0))
    event = harness.wait_for_exit(process)
    assert (event.proof, event.started) == ("swept", True)
    assert len(pids) >= 2 and not any(map(is_running, pids))


def test_keeper_killed_at_any_time_is_proven(harness, start_confined, workspace):
    """The kills are spread over the start of bubblewrap and of the command."""
    for index in range(25):
        process = start_confined(make_shell_argv(f"touch {index}; exec sleep 600"))
        harness.wait_until((harness.home.keepers / process).exists)
        for _ in range(index):
            harness.context.run_iteration(0.002)
        harness.signal_keeper(process, signal.SIGKILL)
        event = harness.wait_for_exit(process)
        assert event.proof == ("swept" if event.started else "empty")
        assert event.started or not (workspace / str(index)).exists()


def test_terminal_shares_only_the_network_of_its_source(harness, start_ready, agent):
    terminal = start_ready(f"{DETACH_CHILD}; exec sleep 600", environment_source=agent)
    other = start_ready("echo ready; exec sleep 600")

    def count_namespaces(kind, *processes):
        pids = [harness.list_pids(process)[0] for process in processes]
        return len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in (os.getpid(), *pids)})

    assert count_namespaces("net", agent, terminal) == 2
    assert count_namespaces("net", agent, other) == count_namespaces("pid", agent, terminal) == 3
    pids = list_all_pids(harness, terminal)
    harness.send(Terminate(terminal, "terminate", SHORT_GRACE))
    assert harness.wait_for_exit(terminal).proof == "empty"
    assert not any(map(is_running, pids)) and harness.list_pids(agent)


def test_terminal_of_an_exited_source_does_not_run(harness, start_confined, agent):
    harness.send(Write(agent, 1, b"\n"))
    harness.wait_for_exit(agent)
    event = harness.wait_for_exit(start_confined(["true"], environment_source=agent))
    assert (event.started, event.problem.code) == (False, ErrorCode.START_FAILED)


def test_variables_do_not_reach_bubblewrap(harness, start_ready):
    process = start_ready("echo ready $MARKER; exec sleep 600", variables={"MARKER": "set"})
    assert harness.get_output(process) == b"ready set\n"
    assert process_tree.read_proc(list_all_pids(harness, process)[0], "environ") == b""


def test_missing_program_is_reported(harness, start_confined):
    event = harness.wait_for_exit(start_confined(["no-such-program"]))
    assert (event.started, event.problem.code) == (False, ErrorCode.COMMAND_NOT_FOUND)


def test_failed_mount_runs_nothing(harness, start_confined, workspace, monkeypatch):
    pack = SandboxSpec.pack

    def pack_with_missing_source(spec):
        spec.mount_arguments += ["--bind", f"{workspace}/missing", "/mnt"]
        return pack(spec)

    monkeypatch.setattr(SandboxSpec, "pack", pack_with_missing_source)
    process = start_confined(["touch", "marker"])
    event = harness.wait_for_exit(process)
    assert (event.started, event.problem.code) == (False, ErrorCode.SANDBOX_UNAVAILABLE)
    assert f"{workspace}/missing" in event.problem.message
    assert not (workspace / "marker").exists()
    assert files.read_exit_record(str(harness.home.keepers / process)).failure
