"""scripts/chaos: its file and process checks report violations, and a run cleans up."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime

import msgspec
import pytest
from msgspec.structs import replace

from corral.protocol.api.results import Workspace
from corral.protocol.storage.home import Home
from scripts.chaos_test import environment, processes, repository
from scripts.chaos_test.audit import audit_history
from scripts.chaos_test.history import History
from scripts.chaos_test.records import (
    Fault,
    Request,
    RequestEntry,
    Script,
    open_agent_log,
    open_fault_log,
)
from tests.support.processes import kill_leftovers, wait_until

# Above the sum of a run and one of its own stage timeouts, which names what is stuck.
pytestmark = pytest.mark.timeout(600)

SCRIPT = Script("m", ("one ", "two"))


@pytest.fixture
def checkout(tmp_path):
    """A repository with the active worktree w1, on the branch b1."""
    path = tmp_path / "checkout"
    repository.create_checkout(path, ["true"])
    repository.run_git(path, "worktree", "add", "-b", "b1", "../home/worktrees/w1")
    return path


def run_shell(directory, script):
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("git gc -q", []),
        ("echo more >> modified", ["modified"]),
        ("rm untracked", ["untracked"]),
        ("touch new", ["new"]),
        ("git add untracked", [".git/index"]),
        ("git stash drop", ["refs"]),
        ("git config core.bare true", [".git/config"]),
    ],
)
def test_check_checkout_reports_change_to_main_checkout(checkout, script, expected):
    snapshot = repository.take_snapshot(checkout)
    run_shell(checkout, script)
    findings = list(repository.check_checkout(checkout, snapshot))
    assert findings == [f"checkout: {name} has changed" for name in expected]


def test_check_integrity_reports_missing_git_object(checkout):
    object_id = repository.run_git(checkout, "rev-parse", "HEAD:constant").strip()
    intact_copy = shutil.copytree(checkout, checkout.with_name("copy"))
    assert not list(repository.check_integrity(intact_copy))
    (checkout / ".git/objects" / object_id[:2] / object_id[2:]).unlink()
    assert "integrity: git fsck" in "".join(repository.check_integrity(checkout))


@pytest.mark.parametrize(
    ("script", "status", "expected"),
    [
        ("mkdir -p ../home/archives/w0.recovered", "active", None),
        ("git branch stray", "active", "inventory: unknown branch stray"),
        ("git worktree add --detach ../w2", "active", "inventory: unknown git worktree w2"),
        ("mkdir ../home/worktrees/w2", "active", "inventory: unknown worktree directory w2"),
        ("mkdir -p ../home/archives/w1", "active", "inventory: unknown archive w1"),
        ("git update-ref refs/corral/w2 HEAD", "active", "inventory: unknown ref refs/corral/w2"),
        ("git update-ref -d refs/heads/b1", "active", "inventory: missing branch b1"),
        ("git worktree remove w1", "archived", "inventory: missing archive w1"),
        (
            "git worktree remove w1; git branch -D b1",
            "removing",
            "stuck: the workspace w1 is removing",
        ),
    ],
)
def test_check_inventory_reports_unknown_or_missing_entry(checkout, script, status, expected):
    run_shell(checkout, script)
    workspaces = [Workspace(id="w1", kind="worktree", branch="b1", status=status)]
    findings = repository.check_inventory(checkout, Home(checkout.parent / "home"), workspaces)
    assert list(findings) == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("file_kind", "script"),
    [
        ("untracked", "git clean -f"),
        ("ignored", "git clean -fX"),
        ("staged", "git reset"),
        ("modified", "git checkout ."),
    ],
)
def test_check_files_reports_lost_uncommitted_file(checkout, tmp_path, file_kind, script):
    worktree = tmp_path / "home/worktrees/w1"
    (tmp_path / "locks").mkdir()
    prompt = msgspec.json.encode(replace(SCRIPT, file_kind=file_kind)).decode()
    message = {"id": 0, "method": "session/prompt", "params": {"prompt": [{"text": prompt}]}}
    with subprocess.Popen(
        environment.build_agent_command(tmp_path),
        cwd=worktree,
        env=os.environ | {"CORRAL_AGENT": "a", "CHAOS_KEY": "k"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as agent:
        agent.communicate(json.dumps(message).encode() + b"\n")
    [write] = [
        action for action in open_agent_log(tmp_path).read_new_entries() if action.kind == "wrote"
    ]
    assert not list(repository.check_files([write]))
    run_shell(worktree, script)
    assert list(repository.check_files([write])) == [f"lost_file: {write.path} lacks the line m"]


def test_disk_fill_stays_in_private_tmpfs(tmp_path):
    program = """
import os, pathlib, sys
from scripts.chaos_test import disk
disk.enter_mount_namespace()
tmpfs = disk.Tmpfs(directory := pathlib.Path(sys.argv[1]), 1 << 20)
(directory / "file").write_text("kept")
tmpfs.fill()
print(os.statvfs(directory).f_bavail, flush=True)
sys.stdin.read()
tmpfs.free()
print(os.statvfs(directory).f_bavail > 0)
tmpfs.unmount(keep_files=True)
"""
    directory = tmp_path / "home"
    directory.mkdir()
    argv = [sys.executable, "-c", program, directory]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, cwd=environment.CHECKOUT, **pipes) as process:
        assert process.stdout.readline() == b"0\n"
        assert not directory.is_mount() and not list(directory.iterdir())
        assert process.communicate()[0] == b"True\n"
    assert [path.read_text() for path in directory.iterdir()] == ["kept"]


@pytest.mark.parametrize(
    ("mode", "agent_ids", "keys"),
    [([], "aa", ("first", "second")), (["exclusive"], "ab", ("second", "second"))],
    ids=["one agent", "fallback"],
)
def test_audit_reports_overlapping_processes(tmp_path, mode, agent_ids, keys):
    (tmp_path / "locks").mkdir()
    argv = [sys.executable, environment.CHECKOUT / "scripts/chaos_test/agent.py", tmp_path, *mode]

    def start(agent_id, key):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        agent = subprocess.Popen(argv, env={"CORRAL_AGENT": agent_id, "CHAOS_KEY": key}, **pipes)
        agent.stdin.write(b'{"id": 0, "method": "initialize"}\n')
        assert agent.stdout.readline()
        return agent

    with start(agent_ids[0], keys[0]), start(agent_ids[1], keys[1]):
        actions = open_agent_log(tmp_path).read_new_entries()
        assert all(processes.is_running(action.process) for action in actions)
    assert not any(processes.is_running(action.process) for action in actions)
    requests = [RequestEntry(key, 0, Request("create", key), True) for key in ("first", "second")]
    assert "overlap: second" in "".join(audit_history(History(requests, actions)))


@pytest.mark.parametrize(
    ("outage", "expected"),
    [("before_output", ["outage", "orphaned"]), ("after_output", ["outage", "followed_up"])],
)
def test_agent_continues_only_a_task_that_it_has_acted_on(tmp_path, outage, expected):
    (tmp_path / "locks").mkdir()
    for text in (msgspec.json.encode(replace(SCRIPT, outages=(outage,))).decode(), "Continue."):
        message = {"id": 0, "method": "session/prompt", "params": {"prompt": [{"text": text}]}}
        subprocess.run(
            environment.build_agent_command(tmp_path),
            cwd=tmp_path,
            env={"CORRAL_AGENT": "a", "CHAOS_KEY": "k"},
            input=json.dumps(message).encode() + b"\n",
            capture_output=True,
            check=False,
        )
    kinds = [action.kind for action in open_agent_log(tmp_path).read_new_entries()]
    assert [kind for kind in kinds if kind not in ("started", "prompted", "answered")] == expected


@pytest.mark.parametrize(
    "leftover_path", ["home/state/keepers/x", "home/state/callers/x", "cg/corral-1-1"]
)
def test_leftover_keeper_environment_or_cgroup_is_reported(tmp_path, leftover_path):
    (tmp_path / leftover_path).mkdir(parents=True)
    assert list(environment.check_leftover_files(tmp_path, tmp_path / "cg")) == [
        f"leftover: {tmp_path / leftover_path}"
    ]


def test_leftover_orphan_is_reported_and_killed(tmp_path):
    program = """
import pathlib, subprocess, sys
from scripts.chaos_test import environment
environment.EXIT_TIMEOUT_S = 0
with environment.isolate_environment(pathlib.Path(sys.argv[1])):
    subprocess.run("sleep 600 >/dev/null &", shell=True)
    print(*environment.check_leftover_processes())
"""
    argv = [sys.executable, "-c", program, tmp_path]
    assert subprocess.check_output(argv, cwd=environment.CHECKOUT).startswith(b"leftover: process")
    assert kill_leftovers(tmp_path, 0) == {}


def test_traceback_in_log_is_reported(tmp_path):
    (tmp_path / "daemon.log").write_text("Traceback (most recent call last):\n")
    assert list(environment.check_tracebacks(tmp_path)) == [
        f"traceback: 1 in {tmp_path}/daemon.log"
    ]


@pytest.mark.parametrize(("removal_age_s", "expected_count"), [(0, 0), (60, 1)])
def test_failed_bind_requires_recent_removal(tmp_path, removal_age_s, expected_count):
    fault = Fault("runtime_file_removal", "home", time.monotonic() - removal_age_s, "run")
    exception = "Traceback (most recent call last): No such file or directory for ipc path"
    entry = {"time": datetime.now(UTC).isoformat(), "exception": exception}
    open_fault_log(tmp_path).append(fault)
    (tmp_path / "daemon.log").write_text(json.dumps(entry))
    assert len(list(environment.check_tracebacks(tmp_path))) == expected_count


def test_open_descendant_pidfd_yields_none_for_parent():
    with processes.open_descendant_pidfd(os.getppid()) as pidfd:
        assert pidfd is None


@pytest.fixture
def start_chaos(tmp_path):
    started_processes = []

    def start(*options):
        argv = [sys.executable, "-m", "scripts.chaos_test", "--seed", "1", "--json", *options]
        env = os.environ | {"TMPDIR": str(tmp_path)}
        started_processes.append(
            subprocess.Popen(argv, cwd=environment.CHECKOUT, env=env, stdout=subprocess.PIPE)
        )
        return started_processes[-1]

    yield start
    for process in started_processes:
        with process:
            process.terminate()
    assert kill_leftovers(tmp_path, 0) == {}
    assert not list(tmp_path.iterdir())


def test_short_run_has_no_violations(start_chaos):
    process = start_chaos("--operations", "200", "--kills", "10")
    report = json.loads(process.communicate()[0])
    assert (report["findings"], report["violations"], process.returncode) == ([], 0, 0)
    assert report["operations"] >= 200
    assert report["kills"] >= 10
    assert report["prompts"] > 0
    assert all(report[name] for name in ("keeper_kills", "disk_fills", "runtime_file_removals"))


def test_short_run_through_hub_has_no_violations(start_chaos):
    process = start_chaos("--hub", "--seed", "2", "--operations", "150", "--kills", "10")
    report = json.loads(process.communicate()[0])
    assert (report["findings"], process.returncode) == ([], 0)
    assert report["partitions"] > 0 and report["prompts"] > 0


def test_short_run_of_merges_has_no_violations(start_chaos):
    process = start_chaos("--merges", "--operations", "25", "--kills", "10")
    report = json.loads(process.communicate()[0])
    assert (report["findings"], process.returncode) == ([], 0)
    assert report["merges"]["succeeded"] > 0


def test_short_run_of_batches_has_no_violations(start_chaos):
    process = start_chaos("--batches", "--operations", "15", "--kills", "10")
    report = json.loads(process.communicate()[0])
    assert (report["findings"], process.returncode) == ([], 0)
    assert report["batch_tasks"]["succeeded"] > 0


def test_sigint_leaves_no_process_or_file(start_chaos, tmp_path):
    process = start_chaos()
    glob_logs = tmp_path.glob
    wait_until(lambda: any(b"prompted" in log.read_bytes() for log in glob_logs("*/agents.jsonl")))
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
