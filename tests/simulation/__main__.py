"""Run seeds of the simulator. A failing seed is written as a trace that `corral replay` opens."""

import argparse
import functools
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.simulation.workers import SIMULATION_TYPES, run_chunk

CHUNK_SIZE = 250


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=2000, help="how many to run")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path(".cache/simulator"))
    parser.add_argument("--hub", action="store_true", help="make every request through a hub")
    workloads = parser.add_mutually_exclusive_group()
    for name in ("merges", "batches"):
        workloads.add_argument(
            f"--{name}",
            action="store_const",
            const=name,
            dest="workload",
            help=f"run the workload of {name}",
        )
    options = parser.parse_args()
    if (simulation_type := SIMULATION_TYPES.get((options.hub, options.workload))) is None:
        parser.error(f"--hub cannot be combined with --{options.workload}.")
    end_seed, started_at = options.first + options.seeds, time.monotonic()
    chunks = [
        range(start, min(start + CHUNK_SIZE, end_seed))
        for start in range(options.first, end_seed, CHUNK_SIZE)
    ]
    total_steps = failure_count = 0
    with ProcessPoolExecutor(options.jobs) as pool:
        run = functools.partial(
            run_chunk, output_directory=options.out, simulation_type=simulation_type
        )
        for step_count, failures in pool.map(run, chunks):
            total_steps += step_count
            failure_count += len(failures)
            print(*(f"{line}\n" for line in failures), sep="", end="", flush=True)
    elapsed_s = time.monotonic() - started_at
    print(
        f"{options.seeds:,} seeds, {total_steps:,} steps, "
        f"{failure_count} failed, in {elapsed_s:.0f} s"
    )
    if failure_count:
        print(f"Their traces are in {options.out}.")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
