import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from corral.actors.keeper import build_server_command, process_tree
from corral.protocol.api.errors import ErrorCode
from corral.protocol.messages.keepers import (
    Adopt,
    CloseInput,
    Discard,
    Spawn,
    Spawned,
    Start,
    Terminate,
    TreeExited,
    TreeStatus,
    Write,
)
from corral.protocol.storage.home import Home
from tests.integration.keeper.harness import SHORT_GRACE, KeeperHarness, make_shell_argv


def list_spare_names(harness):
    return [path.name for path in harness.home.keepers.glob(".spare-*")]


def test_command_exit_reports_output_exit_code_and_empty_tree(harness):
    process = harness.start_command(make_shell_argv("echo out; echo err >&2; printf last; exit 7"))
    assert harness.wait_for_exit(process) == TreeExited(
        process, "empty", written=0, exit_code=7, stderr="err\n"
    )
    assert harness.get_output(process) == b"out\nlast"
    assert harness.list_messages(process, TreeStatus)[0].pid > 0
    keeper = harness.keepers[process]
    assert keeper.containment == ("cgroup" if harness.uses_cgroups else "subreaper")
    harness.wait_for_keeper_exit(process)
    assert not (keeper.cgroup and os.path.exists(keeper.cgroup))
    harness.send(Discard(process))
    assert not (harness.home.keepers / process).exists()


def test_repeated_spawn_and_start_run_command_once(harness, tmp_path):
    argv = make_shell_argv("echo ran >> log; cat")
    process = harness.run_command(argv, cwd=tmp_path)
    start = Start(process, None, argv, str(tmp_path), "caller", {}, SHORT_GRACE)
    harness.send(Spawn(process), start)
    assert [m.keeper for m in harness.list_messages(process, Spawned)] == [
        harness.keepers[process]
    ] * 2
    harness.stop_client()
    harness.start_client()
    harness.send(Spawn(process), start, CloseInput(process))
    assert harness.wait_for_message(process, Spawned).keeper == harness.keepers[process]
    harness.wait_for_exit(process)
    assert (tmp_path / "log").read_text() == "ran\n"


def test_variables_override_provider_env_which_overrides_caller(harness, tmp_path):
    harness.home.config.write_text(
        '[providers.p]\ncommand=["env"]\nenv={B="provider",C="provider"}'
    )
    harness.set_caller_environment(
        b"PATH=/usr/bin:/bin\0A=caller\xff\0B=caller\0D=caller\0PWD=/old\0junk\0"
    )
    process = harness.start_command(
        ["-0"], provider="p", cwd=tmp_path, variables={"C": "a=b", "D": None}
    )
    harness.wait_for_exit(process)
    assert set(harness.get_output(process).split(b"\0")[:-1]) == {
        b"PATH=/usr/bin:/bin",
        b"A=caller\xff",
        b"B=provider",
        b"C=a=b",
        b"PWD=%s" % bytes(tmp_path),
        b"CORRAL_HOME=%s" % bytes(harness.home.root),
        b"CORRAL_KEEPER=%s" % bytes(harness.home.keepers / process),
    }


def test_environment_is_not_written_to_disk(harness):
    process = harness.start_command(["true"], variables={"TOKEN": "hunter2"})
    harness.wait_for_exit(process)
    stored = [path.read_bytes() for path in harness.home.keepers.rglob("*") if path.is_file()]
    assert stored
    assert not any(b"hunter2" in content for content in stored)


def test_command_starts_with_default_signals_and_only_stdio_fds(harness, tmp_path):
    harness.set_caller_environment(b"PATH=/usr/bin:/bin", umask=0o027)
    process = harness.run_command(["cat"], cwd=tmp_path)
    harness.send(Write(process, 1, b"up\n"))
    harness.wait_for_output(process, b"up")
    [pid] = harness.list_pids(process)
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = dict(line.split(":\t", 1) for line in lines if ":\t" in line)
    assert status["Umask"] == "0027"
    assert int(status["SigBlk"], 16) == 0
    assert int(status["SigIgn"], 16) & 0x7FFFFFFF == 0  # the C library owns the next two
    assert os.getpgid(pid) == pid and os.getsid(pid) != os.getsid(0)
    assert sorted(os.listdir(f"/proc/{pid}/fd")) == ["0", "1", "2"]
    assert os.readlink(f"/proc/{pid}/cwd") == str(tmp_path)
    assert os.readlink(f"/proc/{harness.keepers[process].pid}/cwd") == "/"


@pytest.mark.parametrize(("program", "path"), [("tool", "plain:bin"), ("bin/tool", "/nowhere")])
def test_program_is_resolved_with_command_path_and_cwd(harness, tmp_path, program, path):
    for directory, mode in (("plain", 0o644), ("bin", 0o755)):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "tool").write_text(f"#!/bin/sh\necho {directory}")
        (tmp_path / directory / "tool").chmod(mode)
    process = harness.start_command([program], cwd=tmp_path, variables={"PATH": path})
    harness.wait_for_exit(process)
    assert harness.get_output(process) == b"bin\n"


@pytest.mark.parametrize(
    ("argv", "options", "code", "expected_text"),
    [
        (["no-such-tool"], {}, ErrorCode.COMMAND_NOT_FOUND, "'no-such-tool' is not on PATH"),
        (["./absent"], {}, ErrorCode.COMMAND_NOT_FOUND, "does not exist"),
        ([""], {}, ErrorCode.COMMAND_NOT_FOUND, "not on PATH"),
        (
            ["true"],
            {"cwd": "/no/such/directory"},
            ErrorCode.DIRECTORY_MISSING,
            "/no/such/directory",
        ),
        (["./unexecutable"], {}, ErrorCode.START_FAILED, "Make it executable"),
        (["./no-interpreter"], {}, ErrorCode.START_FAILED, "interpreter"),
        (["./no-shebang"], {}, ErrorCode.START_FAILED, "#!"),
        (["true", "a\0b"], {}, ErrorCode.START_FAILED, "NUL"),
        (["true", "x" * 3_000_000], {}, ErrorCode.START_FAILED, "Shorten"),
        ([], {}, ErrorCode.START_FAILED, "empty"),
        ([], {"provider": "nobody"}, ErrorCode.PROVIDER_NOT_FOUND, "nobody"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_launch_failure_reports_error_code_and_cause(
    harness, tmp_path, argv, options, code, expected_text
):
    (tmp_path / "unexecutable").touch()
    for name, text in (("no-interpreter", "#!/no/such/shell\n"), ("no-shebang", "words\n")):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    process = harness.start_command(argv, **{"cwd": tmp_path} | options)
    exited = harness.wait_for_exit(process)
    assert (exited.proof, exited.started, exited.problem.code) == ("empty", False, code)
    assert expected_text in exited.problem.message
    assert not harness.list_messages(process, TreeStatus)
    harness.wait_for_keeper_exit(process)


def test_missing_caller_environment_fails_with_retry_advice(harness):
    (harness.home.callers / "caller").unlink()
    exited = harness.wait_for_exit(harness.start_command(["true"]))
    assert (exited.started, exited.problem.code) == (False, ErrorCode.START_FAILED)
    assert "Repeat the request" in exited.problem.message


def test_terminate_before_start_runs_nothing(harness, tmp_path):
    process = harness.spawn_keeper()
    start = Start(process, None, ("touch", "ran"), str(tmp_path), "caller", {}, SHORT_GRACE)
    harness.send(Terminate(process, "ask", SHORT_GRACE), start)
    assert harness.list_messages(process, TreeExited) == [
        TreeExited(process, "empty", started=False, written=0)
    ]
    harness.wait_for_keeper_exit(process)
    assert not (tmp_path / "ran").exists()


def test_terminate_before_spawned_reports_unstarted_exit(harness):
    harness.kill_server()
    process = "session-early-1"
    harness.send(Spawn(process), Terminate(process, "kill", SHORT_GRACE))
    harness.start_server()
    harness.wait_for_exit(harness.start_command(["true"]))
    assert harness.list_messages(process) == [
        TreeExited(process, "empty", started=False, written=0)
    ]


def test_client_disconnect_before_start_leaves_no_files(harness):
    process = harness.spawn_keeper()
    keeper = harness.keepers[process]
    harness.stop_client()
    harness.start_client("workspace")
    harness.send(Adopt(process, keeper, 0))
    assert harness.wait_for_exit(process) == TreeExited(process, "empty", started=False, written=0)
    harness.wait_until(lambda: not os.listdir(harness.home.keepers))
    assert not (keeper.cgroup and os.path.exists(keeper.cgroup))


def test_keeper_killed_before_start_reports_unstarted_exit(harness):
    process = harness.spawn_keeper()
    keeper = harness.keepers[process]
    harness.signal_keeper(process, signal.SIGKILL)
    exited = harness.wait_for_exit(process)
    assert (exited.proof, exited.started, exited.problem.code) == (
        "empty",
        False,
        ErrorCode.START_FAILED,
    )
    assert f".spare-{keeper.pid}-{keeper.start_ticks}" not in list_spare_names(harness)
    assert not (keeper.cgroup and os.path.exists(keeper.cgroup))


def test_killed_spare_is_removed_and_replaced(harness):
    [socket] = harness.wait_until(lambda: list(harness.home.keepers.glob(".spare-*/keeper.sock")))
    pid, start_ticks = map(int, socket.parent.name.split("-")[1:])
    process_tree.find_process(pid, start_ticks).send_signals(signal.SIGKILL)
    harness.wait_until(lambda: not socket.parent.exists())
    assert harness.wait_for_exit(harness.start_command(["true"])).exit_code == 0


def test_fork_server_restart_does_not_affect_running_tree(harness):
    running = harness.run_command(["cat"])
    harness.kill_server()
    waiting = [f"session-b-{number}" for number in range(3)]
    harness.send(*map(Spawn, waiting), Write(running, 1, b"still here\n"))
    harness.wait_for_output(running, b"still here")
    harness.start_server()
    assert len({harness.wait_for_message(process, Spawned).keeper for process in waiting}) == 3


def test_fork_server_exits_at_control_eof_and_keepers_do_not_inherit_lock(harness):
    harness.stop_client()
    harness.kill_server()
    with open(harness.home.daemon_lock, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        harness.start_server(stderr=lock, extra_fds=[lock.fileno()])
    harness.start_client("workspace")
    process = harness.run_command(["cat"])
    with open(os.devnull) as null:
        os.dup2(null.fileno(), harness.control_peer_fd, inheritable=False)
    assert harness.server.wait(30) == 0
    with open(harness.home.daemon_lock) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert harness.is_keeper_alive(process)


def test_adopt_works_with_long_home_path_containing_spaces(tmp_path):
    harness = KeeperHarness(tmp_path / ("é long name " * 12) / "home", uses_cgroups=False)
    try:
        process = harness.run_command(["cat"])
        harness.stop_client()
        harness.start_client()
        harness.send(Adopt(process, harness.keepers[process], 0), Write(process, 1, b"found\n"))
        harness.wait_for_output(process, b"found")
    finally:
        harness.close()


def test_fork_server_imports_only_standard_library(tmp_path):
    python, *arguments = build_server_command(Home(tmp_path), -1, -1)
    log = subprocess.run(
        [python, "-X", "importtime", *arguments], check=False, capture_output=True, text=True
    )
    # A traceback follows, because the fds are invalid.
    imports = log.stderr.partition("keeper.process.server\n")[0]
    names = {line.split("|")[-1].strip() for line in imports.splitlines()[1:-1]}
    project_modules = {name for name in names if name.split(".")[0] not in sys.stdlib_module_names}
    shared = {"corral.protocol", "corral.protocol.api", "corral.protocol.api.os_errors"}
    assert "corral.actors.keeper.process.loop" in project_modules
    assert all(name.startswith("corral.actors.keeper") for name in project_modules - shared)
