"""Measures one row: alternates between corral and its peers, and checks the row's target."""

import math
import os
import statistics
import sys
import tempfile
import time
from contextlib import chdir
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from scripts.benchmarks.cases import Measurement, Row
from scripts.benchmarks.trial import Trial


@dataclass(frozen=True)
class Summary:
    n: int
    p50: float
    p99: float


@dataclass(frozen=True)
class Result:
    """The field names are the keys of `scripts/bench --json`."""

    name: str
    title: str
    unit: str
    statistic: str
    peer_statistic: str
    corral: Summary
    peers: dict[str, Summary]
    ratios: dict[str, float]  # corral's value divided by each peer's
    target: float
    of: str | None
    at_least: bool
    met: bool
    load: float


@cache  # rows may share a measurement
def _run_trial(measurement: Measurement, scale: float, round_index: int) -> Trial:
    # /tmp is often a tmpfs, on which fsync costs nothing.
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/var/tmp") as root, chdir(root):
        trial = Trial(Path(root), scale)
        measurement(trial)
    os.sync()  # so that the next measurement does not pay for this one's writeback
    return trial


def _summarize_samples(samples: list[float]) -> Summary:
    p99 = sorted(samples)[math.ceil(len(samples) * 0.99) - 1]
    return Summary(len(samples), statistics.median(samples), p99)


def measure_row(row: Row, scale: float, round_count: int) -> Result:
    print(f"{row.name} ...", file=sys.stderr)
    start_time = time.monotonic()
    peer_samples: dict[str, list[float]] = {peer: [] for peer in row.peers}
    corral_samples: list[float] = []
    for round_index in range(1 if row.is_single_round else round_count):
        for peer, measure in row.peers.items():
            peer_samples[peer] += _run_trial(measure, scale, round_index).samples
        trial = _run_trial(row.measure_corral, scale, round_index)
        corral_samples += trial.series[row.series] if row.series else trial.samples
    corral, peers = (
        _summarize_samples(corral_samples),
        {peer: _summarize_samples(samples) for peer, samples in peer_samples.items()},
    )
    corral_value: float = getattr(corral, row.statistic)
    ratios = {
        peer: corral_value / getattr(summary, row.peer_statistic) for peer, summary in peers.items()
    }
    value = ratios[row.reference_peer] if row.reference_peer else corral_value
    is_met = value >= row.target if row.is_lower_bound else value <= row.target
    print(f"  {value:.3g}, measured in {time.monotonic() - start_time:.0f} s", file=sys.stderr)
    return Result(
        name=row.name,
        title=row.title,
        unit=row.unit,
        statistic=row.statistic,
        peer_statistic=row.peer_statistic,
        corral=corral,
        peers=peers,
        ratios=ratios,
        target=row.target,
        of=row.reference_peer,
        at_least=row.is_lower_bound,
        met=is_met,
        load=os.getloadavg()[0],
    )
