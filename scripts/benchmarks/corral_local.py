"""Measurements of corral with default settings, through the CLI and `Client`."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from corral import Client
from corral.protocol.api.results import Operation
from corral.protocol.storage.records import GracePeriods
from scripts.benchmarks.trial import (
    AGENT_COUNT,
    CHUNK_BYTES,
    CHUNK_COUNT,
    Trial,
    expect_equal,
    read_pss_mib,
)
from tests.support.home import ScratchHome
from tests.support.processes import find_processes, is_alive, wait_until

PROVIDER = "bench"
CHILD_COUNT = 100
# The time before an unresponsive agent receives SIGKILL.
GRACE_PERIODS_MS = (GracePeriods().interrupt_s + GracePeriods().terminate_s) * 1000


@contextmanager
def open_scratch_home(trial: Trial, **limits: float) -> Iterator[ScratchHome]:
    with closing(ScratchHome(trial.root)) as home:
        home.command = [str(Path(sys.executable).with_name("corral"))]
        home.add_provider(PROVIDER, trial.agent_command)
        home.configure({f"limits.{name}": value for name, value in limits.items()})
        yield home


@contextmanager
def open_client(trial: Trial, **limits: float) -> Iterator[Client]:
    with open_scratch_home(trial, **limits) as home, Client(home=home.path) as client:
        home.json("daemon", "start")
        yield client


def get_agent_id(operation: Operation) -> str:
    assert operation.agent_id, operation
    return operation.agent_id


def create_agent(client: Client) -> str:
    return get_agent_id(client.create(provider=PROVIDER).check())


def run_echo_turn(client: Client, agent_id: str, key: str) -> Operation:
    operation = client.send(agent_id, "say hi", key=key).check()
    expect_equal(operation.text, "hi")
    return operation


def read_text(client: Client, agent_id: str, size: int, after: int = 0) -> int:
    """Follow the event log until `size` characters of text have arrived. Return the last seq."""
    for event in client.events(agent_id, after=after, follow=True):
        if event.type == "text" and (size := size - len(event.text or "")) <= 0:
            break
    expect_equal(size, 0)
    return event.seq


def start_turn(client: Client, prompt: str, key: str, parent: str | None = None) -> None:
    """Start a new agent on the prompt `block` or `hang`, and return when it reports "ready"."""
    client.run(prompt, provider=PROVIDER, key=key, parent=parent, wait=False)
    wait_for_ready(client, key)


def wait_for_ready(client: Client, key: str) -> None:
    read_text(client, wait_until(lambda: client.inspect(key).agent_id), len("ready"))


def expect_canceled(trial: Trial, operation: Operation) -> None:
    expect_equal((operation.outcome, operation.result), ("settled", "canceled"))
    expect_equal(list(filter(is_alive, trial.read_agent_pids())), [])


def measure_cli_run(trial: Trial, is_cold: bool = False) -> None:
    with open_scratch_home(trial) as home:
        for _ in trial.scale_range(12):
            with trial.measure():
                result = home.cli("run", "say hi", "-p", PROVIDER, "--key", trial.generate_key())
            expect_equal((result.code, result.stdout.strip()), (0, "hi"))
            if is_cold:
                home.json("daemon", "stop")
    trial.expect_prompts(len(trial.samples))
    trial.drop_warm_up()


def measure_cli_run_cold(trial: Trial) -> None:
    measure_cli_run(trial, is_cold=True)


def measure_cli_ls(trial: Trial) -> None:
    with open_scratch_home(trial) as home:
        home.json("create", "-p", PROVIDER, "--title", "listed")
        for _ in trial.scale_range(12):
            with trial.measure():
                result = home.cli("ls")
            expect_equal((result.code, result.stdout.count("listed")), (0, 1))
    trial.drop_warm_up()


def measure_cli_cancel(trial: Trial) -> None:
    with open_scratch_home(trial) as home, Client(home=home.path) as client:
        for _ in trial.scale_range(12):
            start_turn(client, "block", key := trial.generate_key())
            with trial.measure():
                expect_equal(home.cli("cancel", key).code, 0)
            expect_canceled(trial, client.inspect(key))
    trial.drop_warm_up()


def measure_cli_stream(trial: Trial) -> None:
    """The sample includes the command's start-up, so it streams five times CHUNK_COUNT."""
    chunk_count = 5 * CHUNK_COUNT
    with open_scratch_home(trial) as home:
        home.json("daemon", "start")
        for _ in trial.scale_range(3):
            with trial.measure(chunk_count):
                result = home.cli("run", f"stream {chunk_count}", "-p", PROVIDER)
            expect_equal((result.code, len(result.stdout.strip())), (0, chunk_count * CHUNK_BYTES))


def measure_first_reply(trial: Trial) -> None:
    """Time a whole keyed run, which unlike the baseline includes the agent's exit."""
    with open_client(trial) as client:
        for _ in trial.scale_range(40):
            with trial.measure():
                expect_equal(
                    client.run("say hi", provider=PROVIDER, key=trial.generate_key()).check().text,
                    "hi",
                )
    trial.expect_prompts(len(trial.samples))
    trial.drop_warm_up()


def measure_turn(trial: Trial) -> None:
    with open_client(trial) as client:
        agent_id = create_agent(client)
        for _ in trial.scale_range(1000):
            with trial.measure():
                run_echo_turn(client, agent_id, trial.generate_key())
    trial.expect_prompts(len(trial.samples))
    trial.drop_warm_up(20)


def measure_throughput(trial: Trial) -> None:
    with open_client(trial) as client:
        agent_ids = [create_agent(client) for _ in range(AGENT_COUNT)]
        turn_count = trial.measure_throughput(
            agent_ids, lambda agent_id: run_echo_turn(client, agent_id, trial.generate_key()), 100
        )
    trial.expect_prompts(turn_count)


def measure_repeat(trial: Trial) -> None:
    with open_client(trial) as client:
        agent_id = create_agent(client)
        keys = [
            run_echo_turn(client, agent_id, trial.generate_key()).key
            for _ in trial.scale_range(300)
        ]
        for key in keys:
            with trial.measure():
                expect_equal(run_echo_turn(client, agent_id, key).repeated, True)
    trial.expect_prompts(len(keys))


def measure_cancel(trial: Trial) -> None:
    with open_client(trial) as client:
        for _ in trial.scale_range(40):
            start_turn(client, "block", key := trial.generate_key())
            with trial.measure():
                expect_equal(client.cancel(key, wait=False).fenced, True)
            expect_canceled(trial, client.wait(key))


def measure_interrupt(trial: Trial) -> None:
    with open_client(trial) as client:
        agent_id, cursor = create_agent(client), 0
        for _ in trial.scale_range(100):
            client.send(agent_id, "block", key=(key := trial.generate_key()), wait=False)
            cursor = read_text(client, agent_id, len("ready"), cursor)
            with trial.measure():
                client.interrupt(agent_id).check()
            expect_equal(client.wait(key).result, "canceled")
    expect_equal(len(trial.read_agent_pids()), 1)


def measure_stream(trial: Trial) -> None:
    with open_client(trial) as client:
        agent_id, cursor = create_agent(client), 0
        for _ in trial.scale_range(5):
            with trial.measure(CHUNK_COUNT):
                key = client.send(
                    agent_id, f"stream {CHUNK_COUNT}", key=trial.generate_key(), wait=False
                ).key
                cursor = read_text(client, agent_id, CHUNK_COUNT * CHUNK_BYTES, cursor)
            expect_equal(len(client.wait(key).check().text or ""), CHUNK_COUNT * CHUNK_BYTES)


def _sample_memory_mib(trial: Trial, *agent_counts: int) -> list[float]:
    """Return the PSS of the daemon and all keepers, for each number of idle agents."""
    sizes_mib = []
    with open_scratch_home(trial) as home, Client(home=home.path) as client:
        agent_ids: list[str] = []
        for count in agent_counts:
            while len(agent_ids) < count:
                agent_ids.append(
                    get_agent_id(run_echo_turn(client, create_agent(client), trial.generate_key()))
                )
            keeper_pids = {client.show(agent_id).keeper_pid for agent_id in agent_ids}
            expect_equal(len(keeper_pids - {None}), count)
            time.sleep(0.5)  # wait for the spare keeper to be replaced
            corral_pids = {*find_processes(trial.root)} - {*trial.read_agent_pids()}
            expect_equal({*keeper_pids, *home.get_daemon_pids().values()} < corral_pids, True)
            sizes_mib.append(read_pss_mib(corral_pids))
    return sizes_mib


def measure_memory(trial: Trial) -> None:
    trial.samples = _sample_memory_mib(trial, AGENT_COUNT)


def measure_memory_per_agent(trial: Trial) -> None:
    base_mib, doubled_mib = _sample_memory_mib(trial, AGENT_COUNT, 2 * AGENT_COUNT)
    trial.samples = [(doubled_mib - base_mib) / AGENT_COUNT]


def measure_unresponsive_stop(trial: Trial, force: bool = False) -> None:
    with open_client(trial) as client:
        for _ in trial.scale_range(30 if force else 3):
            start_turn(client, "hang", key := trial.generate_key())
            with trial.measure():
                operation = client.cancel(key, force=force)
            expect_canceled(trial, operation)


def measure_forced_stop(trial: Trial) -> None:
    measure_unresponsive_stop(trial, force=True)


def measure_tree_stop(trial: Trial) -> None:
    with open_client(trial, max_running=CHILD_COUNT + 1) as client:
        for _ in trial.scale_range(3):
            start_turn(client, "hang", parent := trial.generate_key())
            for _ in range(CHILD_COUNT):
                start_turn(client, "hang", trial.generate_key(), parent)
            with trial.measure():
                operation = client.cancel(parent, force=True)
            expect_canceled(trial, operation)
    trial.expect_prompts(len(trial.samples) * (CHILD_COUNT + 1))
