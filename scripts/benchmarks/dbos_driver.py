"""A keyed workflow of one empty step, on SQLite with WAL and full sync. dbos.py runs this."""

# DBOS is not installed where mypy runs.
# mypy: disable-error-code="import-not-found, untyped-decorator"

import json
import os
import sqlite3
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

from dbos import DBOS, SetWorkflowID, error

from scripts.benchmarks.trial import Trial, expect_equal, read_pss_mib

CONCURRENCY = 64
executed_steps: list[None] = []
workflow_started, workflow_released = threading.Semaphore(0), threading.Semaphore(0)


@DBOS.step()
def run_step() -> None:
    executed_steps.append(None)


@DBOS.workflow()
def run_empty_workflow() -> None:
    run_step()


@DBOS.workflow()
def run_blocking_workflow() -> None:
    workflow_started.release()
    workflow_released.acquire()
    run_step()


def run_keyed_workflow(key: str) -> None:
    with SetWorkflowID(key):
        run_empty_workflow()


def measure_operation(trial: Trial) -> None:
    for _ in trial.scale_range(1000):
        with trial.measure():
            run_keyed_workflow(trial.generate_key())
    expect_equal(len(executed_steps), len(trial.samples))
    trial.drop_warm_up(20)


def measure_throughput(trial: Trial) -> None:
    operation_count = trial.measure_throughput(
        range(CONCURRENCY), lambda _: run_keyed_workflow(trial.generate_key()), 8
    )
    expect_equal(len(executed_steps), operation_count)


def measure_repeat(trial: Trial) -> None:
    keys = [trial.generate_key() for _ in trial.scale_range(300)]
    for key in keys:
        run_keyed_workflow(key)
    for key in keys:
        with trial.measure():
            run_keyed_workflow(key)
    expect_equal(len(executed_steps), len(keys))


def measure_cancel(trial: Trial) -> None:
    for _ in trial.scale_range(40):
        with SetWorkflowID(key := trial.generate_key()):
            handle = DBOS.start_workflow(run_blocking_workflow)
        workflow_started.acquire()
        with trial.measure():
            DBOS.cancel_workflow(key)
        workflow_released.release()
        with suppress(error.DBOSAwaitedWorkflowCancelledError):
            handle.get_result()
        expect_equal(handle.get_status().status, "CANCELLED")
    expect_equal(executed_steps, [])


def measure_memory(trial: Trial) -> None:
    for _ in range(20):
        run_keyed_workflow(trial.generate_key())
    trial.samples.append(read_pss_mib([os.getpid()]))


def main(function_name: str, root: str, scale: str) -> None:
    trial = Trial(Path(root), float(scale))
    path = trial.root / "dbos.sqlite"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode=WAL")  # synchronous=FULL is the default
    logging_options = {"log_level": "CRITICAL", "enable_otlp": False}
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}", **logging_options})
    DBOS.launch()
    try:
        globals()[function_name](trial)
    finally:
        DBOS.destroy()
    print(json.dumps(trial.samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
