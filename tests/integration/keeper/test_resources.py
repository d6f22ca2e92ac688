"""Resource limits, niceness, and shortages of descriptors or processes."""

import errno
import os
import resource
import select

import pytest

from corral.actors.keeper.client import pool
from corral.actors.keeper.process import server
from corral.protocol.messages.keepers import Spawn, Start
from tests.integration.keeper.harness import SHORT_GRACE, make_shell_argv

PATH = b"PATH=" + os.environb[b"PATH"]
PRINT_SETTINGS = make_shell_argv("echo $(ulimit -Sn) $(ulimit -Hn) $(nice)")
HARD_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
NICENESS = os.getpriority(os.PRIO_PROCESS, 0)


@pytest.mark.parametrize(
    ("hard", "niceness"), [(HARD_LIMIT, NICENESS), (200, NICENESS), (HARD_LIMIT, 19)]
)
def test_command_inherits_caller_limits_and_keeper_limits_are_unchanged(harness, hard, niceness):
    rlimits = ((resource.RLIMIT_NOFILE, 100, hard), (resource.RLIMIT_CPU, -1, -1), (99, 0, 0))
    harness.set_caller_environment(PATH, rlimits=rlimits, niceness=niceness)
    process = harness.run_command(["cat"])
    terminal = harness.spawn_keeper()
    harness.send(
        Start(terminal, None, PRINT_SETTINGS, "/", "", {}, SHORT_GRACE, environment_source=process)
    )
    harness.wait_for_exit(terminal)
    assert harness.get_output(terminal) == b"100 %d %d\n" % (hard, niceness)
    keeper_pid = harness.keepers[process].pid
    own_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert resource.prlimit(keeper_pid, resource.RLIMIT_NOFILE) == own_limits
    assert os.getpriority(os.PRIO_PROCESS, keeper_pid) == NICENESS


def test_failed_exec_is_reported_under_lower_hard_limit(harness, tmp_path):
    (tmp_path / "program").touch()
    harness.set_caller_environment(PATH, rlimits=((resource.RLIMIT_NOFILE, 100, 100),))
    exited = harness.wait_for_exit(harness.start_command([str(tmp_path / "program")]))
    assert not exited.started and "Make it executable" in exited.problem.message


def raise_os_error(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_persistent_descriptor_shortage_fails_launch(harness, monkeypatch):
    harness.stop_client()
    monkeypatch.setattr(pool, "Channel", raise_os_error(errno.EMFILE))
    monkeypatch.setattr(pool, "_SHORTAGE_TIMEOUT_S", 0.05)
    harness.start_client()
    harness.send(Spawn("session-a-1"))
    exited = harness.wait_for_exit("session-a-1")
    assert not exited.started and "Too many open files" in exited.problem.message


def test_persistent_fork_failure_fails_launch(harness, monkeypatch):
    monkeypatch.setattr(pool, "_SHORTAGE_TIMEOUT_S", 0)
    harness.stop_client()
    harness.kill_server()
    while select.select([harness.listener], [], [], 0)[0]:
        harness.listener.accept()[0].close()
    harness.start_client()
    harness.send(Spawn("session-a-1"))
    with monkeypatch.context() as patch, harness.listener.accept()[0] as stream:
        patch.setattr(os, "fork", raise_os_error(errno.EAGAIN))
        assert not server._fork_keeper(stream)
    assert "ulimit -u" in harness.wait_for_exit("session-a-1").problem.message
    harness.start_server()
