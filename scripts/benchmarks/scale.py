"""Measurements at a large size and at ten times that size: agents, keys, output and operations."""

import os
import re
import statistics
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from corral import Client
from scripts.benchmarks import corral_local
from scripts.benchmarks.journal_copies import copy_rows
from scripts.benchmarks.trial import (
    AGENT_COUNT,
    CHUNK_BYTES,
    Trial,
    expect_equal,
    read_cpu_time_s,
    read_pss_mib,
)
from tests.support.processes import find_processes, is_alive, read_proc_file, wait_until

IDLE_DURATION_S = 10
SUBMIT_ALLOWANCE_S = 0.02  # for each operation that must be submitted before a limit resets
TURN_BYTES = 10_000_000


def _sum_status_field(pids: Iterable[int], name: str) -> int:
    """Return the sum over `pids` of the field `name` in /proc/PID/status."""
    text = b"".join(read_proc_file(pid, "status") for pid in pids)
    return sum(map(int, re.findall(rb"^%b:\s+(\d+)" % name.encode(), text, re.MULTILINE)))


def _count_descriptors(pids: Iterable[int]) -> int:
    return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)


def _get_daemon_pids(client: Client) -> list[int]:
    return [process.pid for process in client.daemon_status().processes]


def measure_idle_agents(trial: Trial, count: int) -> None:
    with corral_local.open_client(trial) as client:
        agents = [corral_local.create_agent(client) for _ in trial.scale_range(count)]
        for agent in agents:
            with trial.measure():
                corral_local.run_echo_turn(client, agent, trial.generate_key())
        daemon_pids = _get_daemon_pids(client)
        keeper_pids = [agent.keeper_pid for agent in client.ls() if agent.keeper_pid]
        expect_equal(len(keeper_pids), len(agents))
        start_cpu_s = read_cpu_time_s([*daemon_pids, *keeper_pids])
        time.sleep(IDLE_DURATION_S)
        trial.add_sample(
            "idle",
            (read_cpu_time_s([*daemon_pids, *keeper_pids]) - start_cpu_s) / IDLE_DURATION_S * 100,
        )
        trial.add_sample("threads", _sum_status_field(daemon_pids, "Threads"))
        trial.add_sample("descriptors", _count_descriptors(daemon_pids))
        for agent in agents:  # stopping all at once may exceed the timeout of `daemon stop`
            client.stop(agent).check()


def measure_waiting_operations(trial: Trial) -> None:
    """One operation meets a rate limit, and the others wait behind it."""
    keys = [trial.generate_key() for _ in trial.scale_range(1000)]
    with corral_local.open_client(trial) as client:
        client.run("say hi", provider=corral_local.PROVIDER, archive=True).check()
        time.sleep(1)  # for the spare keepers to start
        idle_process_count = len(find_processes(trial.root))
        client.group("outage")
        run = partial(client.run, provider=corral_local.PROVIDER, parent="outage", wait=False)
        reset_at = time.time() + 5 + len(keys) * SUBMIT_ALLOWANCE_S + IDLE_DURATION_S
        run(f"limit {reset_at}", key=keys[0])
        wait_until(lambda: client.inspect(keys[0]).retry_at)
        for key in keys[1:]:
            run("say hi", key=key)
        wait_until(lambda: all(operation.retry_at for operation in client.ops(limit=0)))
        daemon_pids = _get_daemon_pids(client)
        start_cpu_s = read_cpu_time_s(daemon_pids)
        time.sleep(IDLE_DURATION_S)
        cpu_s = read_cpu_time_s(daemon_pids) - start_cpu_s
        trial.add_sample("idle", cpu_s / IDLE_DURATION_S * 100)
        trial.add_sample("processes", len(find_processes(trial.root)) - idle_process_count)
        expect_equal([agent.status for agent in client.ls()], ["waiting"] * len(keys))
        prompted_at = float(client.wait(keys[0]).check().text or "")
        trial.add_sample("resume", (prompted_at - reset_at) * 1000)
        client.cancel("outage")


def measure_many_keys(trial: Trial, count: int) -> None:
    """Interleave turns on a journal with `count` keys and on an empty journal."""
    empty_trial = Trial(trial.root / "empty", trial.scale)
    with (
        corral_local.open_client(trial) as client,
        corral_local.open_client(empty_trial) as empty_client,
    ):
        agent, empty_agent = (
            corral_local.create_agent(client),
            corral_local.create_agent(empty_client),
        )
        corral_local.run_echo_turn(client, agent, "template")
        client.daemon_stop()
        tables = dict.fromkeys(("operations", "claims"), "key = :key")
        copy_rows(trial, {"key": "template"}, tables, len(trial.scale_range(count)))
        client.daemon_start()
        for _ in range(1000):
            with trial.measure():
                corral_local.run_echo_turn(client, agent, os.urandom(10).hex())
            with empty_trial.measure():
                corral_local.run_echo_turn(empty_client, empty_agent, os.urandom(10).hex())
        trial.add_sample(
            "slowdown", statistics.median(trial.samples) / statistics.median(empty_trial.samples)
        )
        for _ in range(5):
            with trial.measure(name="restart"):
                client.daemon_restart()
                expect_equal(client.inspect("template").text, "hi")


def measure_large_output(trial: Trial, size_mb: int) -> None:
    """Grow one event log by 10 MB per turn, then compare reads of its end with a 10 MB log."""

    def append_output(agent: str, cursor: int) -> int:
        key = client.send(agent, f"stream {TURN_BYTES // CHUNK_BYTES}", wait=False).key
        cursor = corral_local.read_text(client, agent, TURN_BYTES, cursor)
        expect_equal(len(client.wait(key).check().text or ""), TURN_BYTES)
        return cursor

    with corral_local.open_client(trial) as client:
        short_agent, long_agent = (
            corral_local.create_agent(client),
            corral_local.create_agent(client),
        )
        daemon_pids = _get_daemon_pids(client)
        cursors, peaks_mib = {short_agent: append_output(short_agent, 0), long_agent: 0}, []
        for _ in trial.scale_range(size_mb * 1_000_000 // TURN_BYTES):
            cursors[long_agent] = append_output(long_agent, cursors[long_agent])
            peaks_mib.append(_sum_status_field(daemon_pids, "VmHWM") / 1024)
        trial.add_sample("growth", peaks_mib[-1] - peaks_mib[0])
        for agent, cursor in [*cursors.items()] * 200:
            with trial.measure(name=agent):
                expect_equal(client.logs(agent, after=cursor)[0].seq, cursor + 1)
        medians = {agent: statistics.median(trial.series[agent]) for agent in cursors}
        trial.add_sample("tail", medians[long_agent] / medians[short_agent])


def _read_bytes_written(pid: int) -> int:
    return int(read_proc_file(pid, "io").split(b"wchar:")[1].split()[0])


def measure_cancel_under_load(trial: Trial) -> None:
    with corral_local.open_client(trial) as client:
        streaming_keys = [trial.generate_key() for _ in range(AGENT_COUNT)]
        for key in streaming_keys:
            client.run(f"stream {1 << 40}", provider=corral_local.PROVIDER, key=key, wait=False)
        wait_until(
            lambda: (
                sum(_read_bytes_written(pid) > 1 << 20 for pid in trial.read_agent_pids())
                == AGENT_COUNT
            )
        )
        initial_byte_counts = {pid: _read_bytes_written(pid) for pid in trial.read_agent_pids()}
        for _ in trial.scale_range(100):
            corral_local.start_turn(client, "hang", key := trial.generate_key())
            with trial.measure():
                operation = client.cancel(key, force=True)
            expect_equal((operation.outcome, operation.result), ("settled", "canceled"))
            expect_equal(set(filter(is_alive, trial.read_agent_pids())), set(initial_byte_counts))
        expect_equal(
            [
                pid
                for pid, byte_count in initial_byte_counts.items()
                if _read_bytes_written(pid) == byte_count
            ],
            [],
        )
        for key in streaming_keys:
            expect_equal(client.cancel(key, force=True).result, "canceled")


def measure_leaks(trial: Trial) -> None:
    """Sample the growth of the daemon's resources between 10,000 and 100,000 operations."""

    def run_operations(agent: str) -> None:
        for index in trial.scale_range(10_000 // AGENT_COUNT):
            if index % 100 == 0:
                client.run("say hi", provider=corral_local.PROVIDER).check()
            elif index % 10 == 0:
                client.cancel(trial.generate_key())
            else:
                corral_local.run_echo_turn(client, agent, trial.generate_key())

    with corral_local.open_client(trial) as client, ThreadPoolExecutor(AGENT_COUNT) as pool:
        agents, daemon_pids = (
            [corral_local.create_agent(client) for _ in range(AGENT_COUNT)],
            _get_daemon_pids(client),
        )
        snapshots = []
        for _ in range(10):
            list(pool.map(run_operations, agents))
            time.sleep(0.5)  # wait for the spare keeper to be replaced
            resource_count = _sum_status_field(daemon_pids, "Threads") + _count_descriptors(
                daemon_pids
            )
            snapshots.append(
                (read_pss_mib(daemon_pids), resource_count + len(find_processes(trial.root)))
            )
        trial.add_sample("memory", snapshots[-1][0] - snapshots[0][0])
        trial.add_sample("things", snapshots[-1][1] - snapshots[0][1])
