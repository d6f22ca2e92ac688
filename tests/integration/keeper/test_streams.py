import hashlib
import os
import subprocess
from resource import RLIM_INFINITY, RLIMIT_FSIZE, prlimit

from corral.actors.keeper import files, spool
from corral.protocol.messages.keepers import (
    MAX_LINE_BYTES,
    AckOutput,
    Adopt,
    CloseInput,
    Discard,
    Output,
    Overflow,
    Terminate,
    TreeExited,
    TreeStatus,
    Write,
)
from tests.integration.keeper.harness import SHORT_GRACE, make_python_argv, make_shell_argv


def limit_file_size(harness, process, size):
    """Simulate a full disk for the keeper."""
    prlimit(harness.keepers[process].pid, RLIMIT_FSIZE, (size, RLIM_INFINITY))


def test_out_of_sequence_write_is_ignored(harness):
    process = harness.run_command(["cat"])
    harness.send(*(Write(process, n, b"%d\n" % n) for n in (1, 1, 3, 2, 1)), CloseInput(process))
    harness.send(Write(process, 3, b"after the close\n"))
    assert harness.wait_for_exit(process).written == 2
    assert harness.get_output(process) == b"1\n2\n"
    assert harness.list_messages(process, Output)[-1].written == 2


def test_large_write_arrives_unchanged(harness):
    prompt = os.urandom(5_000_000)
    process = harness.start_command(
        ["sha256sum"], lambda process: Write(process, 1, prompt), CloseInput
    )
    harness.wait_for_exit(process)
    assert harness.get_output(process).split()[0].decode() == hashlib.sha256(prompt).hexdigest()


def test_command_that_does_not_read_stdin_can_be_stopped(harness):
    process = harness.run_command(["sleep", "60"])
    harness.send(Write(process, 1, bytes(5_000_000)), Terminate(process, "terminate", SHORT_GRACE))
    assert harness.wait_for_exit(process).written == 1


def test_closing_stdio_does_not_stop_command(harness):
    process = harness.run_command(make_shell_argv("printf partial; exec sleep 60 <&- >&- 2>&-"))
    assert harness.wait_for_message(process, TreeStatus, output_closed=True).exit_code is None
    assert harness.get_output(process) == b"partial"
    harness.send(Write(process, 1, b"unheard\n"), Terminate(process, "kill", SHORT_GRACE))
    assert harness.wait_for_exit(process).proof == "empty"


def test_large_stderr_does_not_block_and_its_tail_is_reported(harness):
    process = harness.start_command(
        make_shell_argv("head -c 20000000 /dev/zero >&2; printf '\\377end' >&2")
    )
    assert harness.wait_for_exit(process).stderr == "\0" * 8188 + "\ufffdend"


def test_long_line_is_delivered_in_one_message(harness):
    process = harness.start_command(make_python_argv("print('x' * 20_000_000); print('next')"))
    harness.wait_for_exit(process)
    assert harness.get_output(process) == b"x" * 20_000_000 + b"\nnext\n"
    assert all(output.data.endswith(b"\n") for output in harness.list_messages(process, Output))


def test_line_longer_than_spool_is_skipped(harness):
    size = spool.CAPACITY + MAX_LINE_BYTES // 8
    process = harness.start_command(make_shell_argv(f"head -c {size} /dev/zero; echo; echo next"))
    harness.wait_for_exit(process)
    expected = [Overflow(process), Output(process, b"next\n", size + 6, 0)]
    assert harness.list_messages(process, Overflow | Output) == expected
    harness.send(Adopt(process, harness.keepers[process], 0))
    harness.wait_until(lambda: len(harness.list_messages(process, TreeExited)) == 2)
    assert harness.list_messages(process, Overflow | Output) == expected * 2


def test_full_spool_blocks_command_until_output_is_acknowledged(harness):
    lines = spool.CAPACITY // 1000 + 3000
    process = harness.start_command(
        make_python_argv(f"for n in range({lines}): print(f'{{n:999}}', end='\\n')")
    )
    received = hashlib.sha256()

    def drain_output():
        for output in harness.list_messages(process, Output):
            received.update(output.data)
            harness.context.messages.remove(output)
            drain_output.offset = output.offset
        return drain_output.offset

    drain_output.offset = 0
    harness.wait_until(lambda: drain_output() == spool.CAPACITY // 1000 * 1000)
    assert harness.list_pids(process)
    harness.send(AckOutput(process, drain_output.offset))
    harness.wait_for_exit(process)
    drain_output()
    expected = hashlib.sha256()
    for number in range(lines):
        expected.update(b"%999d\n" % number)
    assert received.digest() == expected.digest()


def test_unread_output_is_bounded_while_client_is_connected(harness):
    process = harness.run_command(["yes"])
    harness.wait_for_output(process, b"y")
    read = harness.list_messages(process, Output)[-1].offset
    for _ in range(50):  # the event loop does not run, so the client reads nothing
        subprocess.run(["true"], check=True)
    harness.send(Terminate(process, "kill", SHORT_GRACE))
    harness.wait_for_exit(process)
    assert len(harness.get_output(process)) - read <= 1 << 20
    assert max(len(output.data) for output in harness.list_messages(process, Output)) <= 128 << 10


def test_full_disk_blocks_command_and_loses_no_output(harness):
    process = harness.run_command(make_shell_argv("read x; seq 100000"))
    limit_file_size(harness, process, 20_000)
    harness.send(Write(process, 1, b"\n"))
    harness.wait_for_output(process, b"\n2000\n")
    assert harness.list_pids(process)
    limit_file_size(harness, process, RLIM_INFINITY)
    harness.wait_for_exit(process)
    assert harness.get_output(process).split() == [b"%d" % n for n in range(1, 100_001)]


def test_keeper_on_full_disk_sends_exit_record_to_each_client(harness):
    process = harness.run_command(make_shell_argv("read x; seq 5000; exit 4"))
    limit_file_size(harness, process, 0)
    harness.send(Write(process, 1, b"\n"))
    for _ in range(2):
        assert harness.wait_for_exit(process) == TreeExited(
            process, "empty", written=1, exit_code=4
        )
        assert harness.get_output(process).split() == [b"%d" % n for n in range(1, 5001)]
        assert files.read_exit_record(str(harness.home.keepers / process)) is None
        harness.stop_client()
        harness.start_client()
        harness.send(Adopt(process, harness.keepers[process], 0))
    harness.wait_for_exit(process)
    harness.send(Discard(process))
    harness.wait_for_keeper_exit(process)
    assert not (harness.home.keepers / process).exists()


def test_full_disk_fails_launch(harness):
    harness.stop_client()
    prlimit(harness.server.pid, RLIMIT_FSIZE, (0, RLIM_INFINITY))
    harness.start_client("workspace")
    exited = harness.wait_for_exit(harness.start_command(["true"]))
    assert not exited.started
    assert "File too large" in exited.problem.message
