"""What the tests of each simulation share: running seeds, and planting bugs."""

import re

import pytest

MAX_SEARCH_SEEDS = 2000


def run_seeds(simulation_type, seeds, directory, *options):
    """`options` are those of `scripts/simulate` that select `simulation_type`."""
    for seed in seeds:
        try:
            simulation_type(seed, directory).run()
        except Exception as error:
            command = " ".join(["scripts/simulate", *options, f"--first {seed} --seeds 1"])
            error.add_note(f"Reproduce it with: {command}")
            raise


def wrap_step(monkeypatch, machine, wrapper):
    """Replace a machine's step with `wrapper(self, event, step)`."""
    step = machine.step
    monkeypatch.setattr(
        machine,
        "step",
        lambda self, event, now: wrapper(self, event, lambda new_event: step(self, new_event, now)),
    )


def assert_bug_is_detected(simulation_type, invariant, directory):
    for seed in range(MAX_SEARCH_SEEDS):
        try:
            simulation_type(seed, directory).run()
        except AssertionError as violation:  # a bug may violate other invariants or assertions too
            if re.match(f"({invariant}):", str(violation)):
                return
    pytest.fail(f"No seed below {MAX_SEARCH_SEEDS} violates {invariant!r}.")
