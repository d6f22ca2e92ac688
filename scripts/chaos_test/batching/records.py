"""What a client logs about each of its batches. Times are CLOCK_MONOTONIC."""

from pathlib import Path

from msgspec import Struct

from corral.protocol.api.results import BatchPage
from scripts.chaos_test.records import Log


class BatchRun(Struct):
    key: str  # a task's script is named KEY.ID, and its corrections KEY.ID.N
    jobs: int
    dependencies: dict[str, list[str]]  # by task id
    retry_count: int = 0
    # Each lasts from a reply that calls the batch settled until its next submission.
    ended_intervals: list[tuple[float, float]] = []
    page: BatchPage | None = None  # its final state


def open_batch_log(root: Path) -> Log[BatchRun]:
    return Log(root / "batches.jsonl", BatchRun)
