"""Record the regression traces again, after an intended change to a machine.

Run as `python -m tests.integration.traces.record`. Each trace is the simulator's first seed that
shows its case.
"""

import itertools
import tempfile
from pathlib import Path

from corral.traces import export, reader
from corral.traces.machine_registry import MachineRegistry
from tests.simulation.simulation import Simulation

MAX_BYTES = 120_000
CASES = {
    "cancel-across-a-crash": (b'"reason":"cancel"', b'"Adopt"', b'"rung":"kill"'),
    "parent-and-queued-child": (b'"Sweep"', b'"stage":"queued"', b'"Swept"'),
    "reboot-and-resolve": (b"vanished", b'"absolve"'),
}


def main():
    missing, kinds = dict(CASES), MachineRegistry().kinds
    with tempfile.TemporaryDirectory() as directory:
        raw_path = Path(directory, "raw.jsonl")
        for seed in itertools.takewhile(lambda _: missing, itertools.count()):
            simulation = Simulation(seed, directory)
            simulation.run()
            simulation.write_trace(raw_path)
            text = raw_path.read_bytes()
            for name, markers in list(missing.items()):
                if len(text) < MAX_BYTES and all(marker in text for marker in markers):
                    entries = itertools.islice(reader.read_trace(raw_path), 1, None)
                    lines = export.encode_jsonl(
                        export.finalize_export(entries, kinds, redacted=False)
                    )
                    path = Path(__file__).parents[2] / "fixtures/traces" / f"{name}.jsonl"
                    path.write_bytes(b"".join(lines))
                    del missing[name]


if __name__ == "__main__":
    main()
