"""Shared by all measurements: a scratch directory, sizes, timing and result checks."""

import itertools
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import read_proc_file

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE_DIRECTORY = CHECKOUT / ".cache/bench"
AGENT_COUNT = 16
CHUNK_COUNT = 20_000
CHUNK_BYTES = 100


class UnexpectedResultError(Exception):
    """corral or a peer returned a wrong result, so the measurement is invalid."""


def expect_equal(actual: object, expected: object) -> None:
    if actual != expected:
        raise UnexpectedResultError(f"expected {expected!r:.200}, got {actual!r:.200}")


class Trial:
    """One measurement of corral or of one peer, in its own directory."""

    def __init__(self, root: Path, scale: float) -> None:
        self.root = root
        self.scale = scale
        self.samples: list[float] = []
        self.series: dict[str, list[float]] = {}  # additional samples, by series name
        self.state_directory = root / "agent"
        self.state_directory.mkdir(parents=True, exist_ok=True)
        self._key_counter = itertools.count()
        agent_path = Path(__file__).with_name("agent.py")
        self.agent_command = [sys.executable, "-S", str(agent_path), str(self.state_directory)]

    def scale_range(self, count: int) -> range:
        return range(max(2, round(count * self.scale)))

    def generate_key(self) -> str:
        return f"key-{next(self._key_counter)}"

    @contextmanager
    def measure(self, count: int | None = None, name: str = "") -> Iterator[None]:
        """Sample the block's duration in ms or, if `count` is set, `count` per second."""
        start_time = time.perf_counter()
        yield
        elapsed_s = time.perf_counter() - start_time
        self.add_sample(name, count / elapsed_s if count else elapsed_s * 1000)

    def add_sample(self, name: str, value: float) -> None:
        (self.series.setdefault(name, []) if name else self.samples).append(value)

    def measure_throughput[T](
        self, targets: Sequence[T], step: Callable[[T], object], step_count: int
    ) -> int:
        """Sample calls of `step` per second, with a thread per target. Return the call count."""
        rounds, steps = self.scale_range(3), self.scale_range(step_count)
        with ThreadPoolExecutor(len(targets)) as pool:
            for _ in rounds:
                with self.measure(len(targets) * len(steps)):
                    list(pool.map(lambda target: [step(target) for _ in steps], targets))
        return len(rounds) * len(targets) * len(steps)

    def drop_warm_up(self, count: int = 1) -> None:
        del self.samples[: min(count, len(self.samples) - 1)]

    def expect_prompts(self, count: int) -> None:
        expect_equal(len(self._read_log("prompts.log")), count)

    def read_agent_pids(self) -> list[int]:
        return [int(line) for line in self._read_log("starts.log")]

    def _read_log(self, name: str) -> list[str]:
        path = self.state_directory / name
        return path.read_text().splitlines() if path.exists() else []


def read_pss_mib(pids: Iterable[int]) -> float:
    rollups = b"".join(read_proc_file(pid, "smaps_rollup") for pid in pids)
    return sum(map(int, re.findall(rb"^Pss: +(\d+)", rollups, re.MULTILINE))) / 1024


def read_cpu_time_s(pids: Iterable[int]) -> float:
    threads = ((pid, task) for pid in pids for task in os.listdir(f"/proc/{pid}/task"))
    return (
        sum(int(read_proc_file(pid, f"task/{task}/schedstat").split()[0]) for pid, task in threads)
        / 1e9
    )
