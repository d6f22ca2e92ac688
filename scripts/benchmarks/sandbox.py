"""What `--sandbox` adds, and what Anthropic's sandbox-runtime adds to a command."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from corral import Client
from corral.actors.keeper import process_tree
from scripts.benchmarks import npm
from scripts.benchmarks.corral_local import PROVIDER, get_agent_id, open_scratch_home, read_text
from scripts.benchmarks.trial import (
    AGENT_COUNT,
    CHUNK_BYTES,
    CHUNK_COUNT,
    Trial,
    expect_equal,
    read_pss_mib,
)


@contextmanager
def _open_client(trial: Trial) -> Iterator[Client]:
    """Commands run in a git repository, whose confinement is part of the cost."""
    with open_scratch_home(trial) as home, Client(home=home.path) as client:
        home.configure({"sandbox.write": [str(trial.state_directory)]})
        _create_repository(trial)
        home.json("daemon", "start")
        yield client


def _create_repository(trial: Trial) -> None:
    git = ["git", "-C", str(trial.root / "work"), "-c", "user.name=a", "-c", "user.email=a@a.test"]
    (trial.root / "work").mkdir(exist_ok=True)
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)


def _create_agent(trial: Trial, client: Client, is_sandboxed: bool) -> str:
    operation = client.create(provider=PROVIDER, cwd=trial.root / "work", sandbox=is_sandboxed)
    agent_id = get_agent_id(operation.check())
    expect_equal(client.show(agent_id).sandboxed, is_sandboxed)
    return agent_id


def _list_tree(pid: int) -> list[int]:
    root = process_tree.read_process(pid)
    assert root
    return [pid, *(process.pid for process in process_tree.walk_tree(root))]


def measure_start(trial: Trial) -> None:
    """Sample the difference between two whole runs."""

    def time_run_ms(is_sandboxed: bool) -> float:
        start_time = time.perf_counter()
        operation = client.run("say hi", PROVIDER, cwd=trial.root / "work", sandbox=is_sandboxed)
        expect_equal(operation.check().text, "hi")
        return (time.perf_counter() - start_time) * 1000

    with _open_client(trial) as client:
        trial.samples = [time_run_ms(True) - time_run_ms(False) for _ in trial.scale_range(30)]
    trial.expect_prompts(2 * len(trial.samples))
    trial.drop_warm_up()


def measure_stream_loss(trial: Trial) -> None:
    def time_stream_s(agent_id: str) -> float:
        start_time = time.perf_counter()
        key = client.send(agent_id, f"stream {CHUNK_COUNT}", wait=False).key
        cursors[agent_id] = read_text(client, agent_id, byte_count, cursors[agent_id])
        elapsed_s = time.perf_counter() - start_time
        expect_equal(len(client.wait(key).check().text or ""), byte_count)
        return elapsed_s

    byte_count = CHUNK_COUNT * CHUNK_BYTES
    with _open_client(trial) as client:
        cursors = {_create_agent(trial, client, is_sandboxed): 0 for is_sandboxed in (False, True)}
        for _ in trial.scale_range(10):
            unconfined_s, sandboxed_s = map(time_stream_s, cursors)
            trial.samples.append(100 * (1 - unconfined_s / sandboxed_s))


def measure_memory(trial: Trial) -> None:
    """Each sandboxed agent has sent a request, so its keeper has loaded the HTTP parser."""

    def read_overhead_mib(agent_id: str) -> float:
        agent = client.show(agent_id)
        assert agent.keeper_pid
        return read_pss_mib({*_list_tree(agent.keeper_pid)} - {*agent.pids})

    with _open_client(trial) as client:
        unconfined_ids = [_create_agent(trial, client, False) for _ in range(AGENT_COUNT)]
        sandboxed_ids = [_create_agent(trial, client, True) for _ in range(AGENT_COUNT)]
        for agent_id in unconfined_ids:
            expect_equal(client.send(agent_id, "say hi").check().text, "hi")
        for agent_id in sandboxed_ids:
            expect_equal(client.send(agent_id, "connect blocked.test:443").check().text, "403")
        for sandboxed_id, unconfined_id in zip(sandboxed_ids, unconfined_ids, strict=True):
            trial.samples.append(read_overhead_mib(sandboxed_id) - read_overhead_mib(unconfined_id))


def _prepare_runtime(trial: Trial) -> list[str]:
    """Return the prefix of a command that may write its repository, and reach no host."""
    if not all(map(shutil.which, ("bwrap", "socat", "rg"))):
        sys.exit("sandbox-runtime needs bubblewrap, socat and ripgrep. Install them.")
    settings = {
        "network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []},
    }
    (trial.root / "srt.json").write_text(json.dumps(settings))
    _create_repository(trial)
    command = npm.install_cli("@anthropic-ai/sandbox-runtime", "0.0.84")
    return [*command, "--settings", str(trial.root / "srt.json")]


@contextmanager
def _run_idle_command(trial: Trial, prefix: list[str]) -> Iterator[int]:
    """Yield the pid once the command is running. It exits with the block."""
    with subprocess.Popen(
        [*prefix, "sh", "-c", "echo ready; read line"],
        cwd=trial.root / "work",
        env={"PATH": os.environ["PATH"], "HOME": str(trial.root)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        assert process.stdout
        expect_equal(process.stdout.readline(), b"ready\n")
        yield process.pid
        process.communicate(b"\n")
    expect_equal(process.returncode, 0)


def measure_runtime_start(trial: Trial) -> None:
    def time_command_ms(prefix: list[str]) -> float:
        start_time = time.perf_counter()
        with _run_idle_command(trial, prefix):
            pass
        return (time.perf_counter() - start_time) * 1000

    prefix = _prepare_runtime(trial)
    trial.samples = [time_command_ms(prefix) - time_command_ms([]) for _ in trial.scale_range(10)]
    trial.drop_warm_up()


def measure_runtime_memory(trial: Trial) -> None:
    prefix = _prepare_runtime(trial)
    with ExitStack() as stack:
        pids = [stack.enter_context(_run_idle_command(trial, prefix)) for _ in range(AGENT_COUNT)]
        trial.samples = [read_pss_mib(_list_tree(pid)) for pid in pids]
