"""Replays a long trace on several cores. State machines share no state, so any partition works."""

import contextlib
import multiprocessing
import signal
from multiprocessing.connection import Connection
from pathlib import Path

from msgspec.structs import replace

from corral.protocol.api.errors import CorralError
from corral.traces.reader import ProgressCallback, read_trace
from corral.traces.replay import ReplayResult, replay_entries


class _Shard:
    """One part of a partition of all actors. A forked child has its parent's hash seed."""

    def __init__(self, index: int, shard_count: int) -> None:
        self._index = index
        self._shard_count = shard_count

    def __contains__(self, actor: object) -> bool:
        return hash(actor) % self._shard_count == self._index


def replay_in_parallel(
    path: Path, shard_count: int, on_progress: ProgressCallback | None = None
) -> ReplayResult:
    """Replay one shard per process. After any divergence, a sequential pass finds the first."""
    own_shard, *other_shards = (_Shard(index, shard_count) for index in range(shard_count))
    with contextlib.ExitStack() as children, contextlib.suppress(EOFError):
        readers = [_fork_worker(children, path, shard) for shard in other_shards]
        result = replay_entries(read_trace(path, on_progress), actors=own_shard)
        if not result.diverged:
            return replace(result, steps=result.steps + sum(pipe.recv() for pipe in readers))
    return replay_entries(read_trace(path))


def _fork_worker(children: contextlib.ExitStack, path: Path, shard: _Shard) -> Connection:
    """Return a pipe that yields the child's step count, or EOF if its shard diverges."""
    reader, writer = multiprocessing.Pipe(duplex=False)

    def replay_shard() -> None:
        with contextlib.suppress(CorralError, BrokenPipeError):
            result = replay_entries(read_trace(path), actors=shard)
            if not result.diverged:
                writer.send(result.steps)

    child = multiprocessing.get_context("fork").Process(target=replay_shard)
    # Python loses a SIGINT during a fork. It stays blocked in the child, which the parent kills.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        with writer:
            child.start()
        children.callback(child.join)
        children.callback(child.kill)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    return children.enter_context(reader)
