import os
import random
import signal
import time

import pytest
from msgspec.structs import replace

from corral.actors.keeper import cgroup, files, process_tree, wire
from corral.protocol.api.errors import ErrorCode
from corral.protocol.messages.keepers import (
    AckOutput,
    Adopt,
    CloseInput,
    Discard,
    Limit,
    Output,
    Start,
    TreeExited,
    TreeFound,
    TreeStatus,
    Write,
)
from tests.integration.keeper.harness import (
    LONG_GRACE,
    SHORT_GRACE,
    is_running,
    make_python_argv,
    make_shell_argv,
)

ORPHANING_ARGV = make_shell_argv("(setsid sleep 60 &); env -i sleep 60 & echo ready; exec sleep 60")


def adopt_tree(harness, process, offset=0, **changes):
    harness.start_client()
    harness.send(Adopt(process, replace(harness.keepers[process], **changes), offset))


def format_transcript(harness, process):
    """Return the output, with the type of the first message that reports an expiry inserted."""
    transcript = b""
    for message in harness.list_messages(process, Output | TreeStatus | TreeExited):
        if isinstance(message, Output):
            transcript += message.data
        elif message.expired and b"<" not in transcript:
            transcript += b"<%s>" % type(message).__name__.encode()
    return transcript


def test_adopt_resumes_from_offset_and_reports_write_count(harness):
    process = harness.run_command(["cat"])
    harness.send(Write(process, 1, b"one\n"), Write(process, 2, b"two\n"))
    harness.wait_for_output(process, b"two")
    [pid] = harness.list_pids(process)
    harness.stop_client()
    adopt_tree(harness, process, offset=4)
    harness.wait_for_message(process, TreeStatus)
    assert harness.list_messages(process) == [
        TreeFound(process),
        Output(process, b"two\n", 8, 2),
        TreeStatus(process, pid, 2),
    ]
    harness.send(Write(process, 2, b"two\n"), Write(process, 3, b"three\n"), CloseInput(process))
    harness.wait_for_exit(process)
    assert harness.get_output(process) == b"two\nthree\n"


def test_client_finds_only_trees_of_its_owner_kind(harness):
    harness.stop_client()
    for name in ("session-a-1", "workspace-b-1"):
        (harness.home.keepers / name).mkdir()
    harness.start_client("workspace")
    assert harness.context.messages == [TreeFound("workspace-b-1")]
    harness.send(Discard("workspace-b-1"))
    assert not (harness.home.keepers / "workspace-b-1").exists()


def test_tree_that_exits_without_client_is_read_from_exit_record(harness):
    process = harness.run_command(make_shell_argv("read x; seq 300000; echo bye >&2; exit 5"))
    harness.send(Write(process, 1, b"\n"))
    harness.stop_client()
    harness.wait_for_keeper_exit(process)
    adopt_tree(harness, process)
    assert harness.wait_for_exit(process) == TreeExited(
        process, "empty", written=1, exit_code=5, stderr="bye\n"
    )
    assert harness.get_output(process).split() == [b"%d" % n for n in range(1, 300_001)]


def test_adopt_waits_for_start_frame_in_transit(harness):
    process = harness.spawn_keeper()
    harness.signal_keeper(process, signal.SIGSTOP)
    harness.send(
        Start(process, None, ("cat",), "/", "caller", {}, SHORT_GRACE), Write(process, 1, b"in\n")
    )
    harness.stop_client()
    adopt_tree(harness, process)
    for _ in range(5):
        harness.context.run_iteration()
    assert not harness.list_messages(process)
    harness.signal_keeper(process, signal.SIGCONT)
    assert harness.wait_for_message(process, TreeStatus).written == 1


def test_adopt_of_connected_tree_replays_output_once(harness):
    process = harness.run_command(["cat"])
    harness.send(Write(process, 1, b"one\n"))
    harness.wait_for_output(process, b"one")
    adopt_message = Adopt(process, harness.keepers[process], 0)
    harness.send(adopt_message, CloseInput(process), adopt_message)
    harness.wait_for_exit(process)
    assert harness.get_output(process) == b"one\none\n"


@pytest.mark.parametrize("keeper_has_exited", [True, False])
def test_expiry_without_client_is_reported_at_its_output_offset(harness, keeper_has_exited):
    source = f"""
import signal, sys, time
def handle_sigterm(*_):
    print("late")
    if {keeper_has_exited}:
        sys.exit()
signal.signal(signal.SIGTERM, handle_sigterm)
print("early")
time.sleep(60)
"""
    process = harness.run_command(make_python_argv(source))
    harness.wait_for_output(process, b"early\n")
    # So that the client disconnects before the deadline.
    harness.signal_keeper(process, signal.SIGSTOP)
    harness.send(Limit(process, harness.clock.now() + 0.3, None, LONG_GRACE))
    harness.stop_client()
    harness.signal_keeper(process, signal.SIGCONT)
    harness.wait_until(
        lambda: harness.read_stored_status(process).end_offset == len("early\nlate\n")
    )
    if keeper_has_exited:
        harness.wait_for_keeper_exit(process)
    adopt_tree(harness, process)
    harness.wait_for_output(process, b"late")
    assert format_transcript(harness, process) == b"early\n<TreeStatus>late\n"


def test_output_in_pipe_at_deadline_precedes_expiry(harness, tmp_path):
    process = harness.run_command(
        make_shell_argv("while [ ! -e go ]; do sleep 0.01; done; echo done; touch printed; cat"),
        cwd=tmp_path,
    )
    harness.signal_keeper(process, signal.SIGSTOP)
    (tmp_path / "go").touch()
    harness.wait_until((tmp_path / "printed").exists)
    harness.send(Limit(process, harness.clock.now(), None, SHORT_GRACE))
    harness.signal_keeper(process, signal.SIGCONT)
    harness.wait_for_exit(process)
    assert format_transcript(harness, process) == b"done\n<TreeStatus>"


@pytest.mark.parametrize("is_connected", [True, False])
def test_orphans_of_killed_keeper_are_killed(harness, is_connected):
    process = harness.run_command(ORPHANING_ARGV)
    harness.wait_for_output(process, b"ready")
    pids = harness.list_pids(process)
    assert len(pids) == 3
    if not is_connected:
        harness.stop_client()
    harness.signal_keeper(process, signal.SIGKILL)
    if not is_connected:
        adopt_tree(harness, process)
    expected = TreeExited(process, "swept" if harness.uses_cgroups else "lost")
    assert harness.wait_for_exit(process) == expected
    assert harness.get_output(process) == b"ready\n"
    harness.wait_until(lambda: not any(map(is_running, pids)))
    assert not os.path.exists(harness.keepers[process].cgroup or "/no/cgroup")
    harness.stop_client()
    adopt_tree(harness, process)
    assert harness.wait_for_exit(process) == expected


def test_unobserved_death_of_keeper_and_tree_is_reported_lost(harness):
    process = harness.run_command(["sleep", "60"])
    command = process_tree.read_process(harness.list_pids(process)[0])
    harness.stop_client()
    harness.signal_keeper(process, signal.SIGKILL)
    harness.wait_for_keeper_exit(process)
    command.send_signals(signal.SIGKILL)
    harness.wait_until(lambda: not is_running(command.pid))
    harness.wait_until(
        lambda: not cgroup.is_populated(harness.keepers[process].cgroup or "/no/cgroup")
    )
    adopt_tree(harness, process)
    assert harness.wait_for_exit(process) == TreeExited(process, "lost")


def test_adopt_after_reboot_sends_no_signal(harness):
    process = harness.run_command(["cat"])
    harness.stop_client()
    adopt_tree(harness, process, boot="an earlier boot")
    assert harness.wait_for_exit(process) == TreeExited(process, "lost")
    assert harness.list_pids(process)


@pytest.mark.parametrize("damage", [None, "record", "spool", "directory"])
def test_adopt_after_reboot_reports_corrupt_files_as_lost(harness, damage):
    process = harness.start_command(["echo", "answer"])
    harness.wait_for_exit(process)
    harness.stop_client()
    directory = harness.home.keepers / process
    if damage == "record":
        (directory / "exit").write_bytes((directory / "exit").read_bytes()[:-1])
    elif damage == "spool":
        (directory / "spool").write_bytes(
            (directory / "spool").read_bytes().replace(b"sw", b"\0\0")
        )
    elif damage == "directory":
        files.remove_directory(str(directory))
    adopt_tree(harness, process, boot="an earlier boot")
    exited = harness.wait_for_exit(process)
    assert (exited.proof, exited.started) == ("lost" if damage else "empty", True)


def test_keeper_of_unknown_version_is_stopped(harness, monkeypatch):
    process = harness.run_command(["sleep", "60"])
    harness.stop_client()
    monkeypatch.setattr(wire, "KNOWN_VERSIONS", (0,))
    adopt_tree(harness, process)
    exited = harness.wait_for_exit(process)
    assert (exited.proof, exited.problem.code) == ("lost", ErrorCode.VERSION_MISMATCH)
    harness.wait_for_keeper_exit(process)


def test_running_tree_with_deleted_files_is_stopped_and_reported_lost(harness):
    process = harness.run_command(["sleep", "60"])
    [pid] = harness.list_pids(process)
    harness.stop_client()
    files.remove_directory(str(harness.home.keepers / process))
    adopt_tree(harness, process)
    assert harness.wait_for_exit(process) == TreeExited(process, "lost")
    harness.wait_until(lambda: not is_running(pid))


def test_discard_of_running_tree_kills_it_first(harness):
    process = harness.run_command(ORPHANING_ARGV)
    harness.wait_for_output(process, b"ready")
    pids = harness.list_pids(process)
    harness.stop_client()
    harness.start_client()
    harness.send(Discard(process), Discard(process))
    harness.wait_until(lambda: not (harness.home.keepers / process).exists())
    assert not any(map(is_running, pids))
    assert harness.list_messages(process) == [TreeFound(process)]


@pytest.mark.parametrize("seed", range(3))
def test_repeated_client_restarts_deliver_each_line_once(harness, seed):
    rng = random.Random(seed)
    lines = [b"%d %s\n" % (n, b"x" * rng.choice([1, 100, 300_000])) for n in range(30)]
    process = harness.run_command(["cat"])
    received = b""
    while len(received) < sum(map(len, lines)):
        harness.stop_client()
        adopt_tree(harness, process, offset=len(received))
        written = harness.wait_for_message(process, TreeStatus).written
        for number in range(max(1, written), min(written + rng.randint(1, 6), len(lines)) + 1):
            harness.send(Write(process, number, lines[number - 1]))
        for _ in range(rng.randint(0, 12)):
            harness.context.run_iteration(0.001)
        if outputs := harness.list_messages(process, Output):
            received += b"".join(o.data for o in outputs[: rng.randint(1, len(outputs))])
            harness.send(AckOutput(process, len(received)))
    assert received == b"".join(lines)


def test_keeper_killed_during_launch_never_reports_started_command_as_unstarted(harness, tmp_path):
    rng = random.Random(0)
    unstarted_attempts = []
    for attempt in range(30):
        process = harness.start_command(["touch", str(attempt)], cwd=tmp_path)
        time.sleep(rng.choice([0, rng.uniform(0, 0.002)]))
        harness.signal_keeper(process, signal.SIGKILL)
        exited = harness.wait_for_exit(process)
        assert exited.started == (harness.home.keepers / process).exists()
        assert exited.proof != "lost" or not harness.uses_cgroups
        unstarted_attempts += [attempt] * (not exited.started)
        harness.wait_for_keeper_exit(process)
        harness.send(Discard(process))
    assert not any((tmp_path / str(attempt)).exists() for attempt in unstarted_attempts)
