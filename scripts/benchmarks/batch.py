"""Batches with one new agent per task: through `corral batch`, and directly over pipes."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from corral import Client
from scripts.benchmarks import baseline
from scripts.benchmarks.corral_local import PROVIDER, open_client, open_scratch_home
from scripts.benchmarks.trial import Trial, expect_equal, read_pss_mib

CONCURRENCY = 8
MAX_TASK_COUNT = 10_000


def _write_batch_file(trial: Trial, task_count: int, prompt: str = "say hi") -> Path:
    path = trial.root / f"batch-{task_count}.toml"
    tables = (f'[[task]]\nid = "{index}"\nprompt = "{prompt}"\n' for index in range(task_count))
    path.write_text("".join(tables))
    return path


def _measure_corral(trial: Trial, task_count: int, sample_count: int) -> None:
    batch_file = _write_batch_file(trial, task_count)
    with open_scratch_home(trial) as home:
        for _ in trial.scale_range(sample_count):
            with trial.measure():
                operations = home.json(
                    "batch",
                    batch_file,
                    "-p",
                    PROVIDER,
                    "-j",
                    CONCURRENCY,
                    "--key",
                    trial.generate_key(),
                )
            expect_equal([operation["text"] for operation in operations], ["hi"] * task_count)
    trial.expect_prompts(task_count * len(trial.samples))
    trial.drop_warm_up()


def _measure_pipes(trial: Trial, task_count: int, sample_count: int) -> None:
    def run_task(_: int) -> None:
        with baseline.start_agent(trial) as agent:
            agent.run_echo_turn()

    for _ in trial.scale_range(sample_count):
        with trial.measure(), ThreadPoolExecutor(CONCURRENCY) as pool:
            list(pool.map(run_task, range(task_count)))
    trial.expect_prompts(task_count * len(trial.samples))
    trial.drop_warm_up()


def measure_acceptance(trial: Trial) -> None:
    """Sample the time from a file to a stored plan, and the longest delay of another client."""

    def submit_batch(path: Path, key: str) -> float:
        start_time = time.perf_counter()
        command = home.spawn("batch", path, "-p", PROVIDER, "-j", 1, "--key", key, "--detach")
        delays_s = []
        while command.poll() is None:
            request_time = time.perf_counter()
            client.inspect("unused")
            delays_s.append(time.perf_counter() - request_time)
            time.sleep(0.005)
        duration_s = time.perf_counter() - start_time
        expect_equal((command.returncode, client.inspect(key).outcome), (0, "pending"))
        if path == large_file:
            trial.add_sample("delay", max(delays_s) * 1000)
        return duration_s

    small_file = _write_batch_file(trial, MAX_TASK_COUNT // 10, "block")
    large_file = _write_batch_file(trial, MAX_TASK_COUNT, "block")
    with open_scratch_home(trial) as home, Client(home=home.path) as client:
        submit_batch(small_file, "warm-up")
        for _ in trial.scale_range(3):
            small_s = submit_batch(small_file, trial.generate_key())
            trial.add_sample("time", submit_batch(large_file, trial.generate_key()) / small_s)


def measure_memory(trial: Trial) -> None:
    """Sample the growth of the daemon's memory from 10% to 95% of a batch's tasks."""

    def read_memory_after(task_index: int) -> float:
        while client.inspect(f"b/{task_index}").result is None:
            time.sleep(0.2)
        return read_pss_mib(process.pid for process in client.daemon_status().processes)

    task_count = min(len(trial.scale_range(MAX_TASK_COUNT)), MAX_TASK_COUNT)
    batch_file = _write_batch_file(trial, task_count)
    with open_client(trial) as client:
        client.batch(batch_file, provider=PROVIDER, jobs=CONCURRENCY, key="b", wait=False)
        initial_mib = read_memory_after(task_count // 10)
        trial.add_sample("memory", read_memory_after(task_count * 95 // 100) - initial_mib)
        client.wait("b").check()
    trial.expect_prompts(task_count)


measure_corral_small = partial(_measure_corral, task_count=100, sample_count=4)
measure_corral_large = partial(_measure_corral, task_count=1000, sample_count=2)
measure_pipes_small = partial(_measure_pipes, task_count=100, sample_count=4)
measure_pipes_large = partial(_measure_pipes, task_count=1000, sample_count=2)
