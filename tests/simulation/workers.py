"""The task of a worker process, which cannot import it from `__main__`."""

import tempfile
import traceback
from pathlib import Path

from tests.simulation.batching.simulation import BatchSimulation
from tests.simulation.hub_simulation import HubSimulation
from tests.simulation.merging.simulation import HubMergeSimulation, MergeSimulation
from tests.simulation.simulation import Simulation
from tests.simulation.violations import InvariantViolation

# By the option --hub, and the workload.
SIMULATION_TYPES = {
    (False, None): Simulation,
    (True, None): HubSimulation,
    (False, "merges"): MergeSimulation,
    (True, "merges"): HubMergeSimulation,
    (False, "batches"): BatchSimulation,
}


def run_chunk(seeds: range, output_directory: Path, simulation_type: type) -> tuple[int, list[str]]:
    step_count, failures = 0, []
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        for seed in seeds:
            simulation = simulation_type(seed, directory)
            try:
                simulation.run()
            except Exception as error:  # noqa: BLE001 - an exception in a machine is a failure too
                output_directory.mkdir(parents=True, exist_ok=True)
                simulation.write_trace(output_directory / f"seed-{seed}.jsonl")
                cause = (
                    error
                    if isinstance(error, InvariantViolation)
                    else traceback.format_exc(limit=-2)
                )
                failures.append(f"seed {seed}: {cause}")
            step_count += len(simulation.cluster.trace_lines)
    return step_count, failures
