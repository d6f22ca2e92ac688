"""The implementation of `batch` in both clients."""

import os
from collections.abc import Iterator
from typing import Any

from corral.client.arguments import PathLike, resolve_directory
from corral.client.batch.definition import Batch, ObjectSource
from corral.client.batch.file import load_batch
from corral.client.batch.parsed import ParsedBatch
from corral.client.batch.reading import get_batch_connection
from corral.client.batch.submission import reject_detached_lease, submit_batch
from corral.client.batch.toml_source import BatchSource
from corral.client.batch.watcher import BatchObserver, watch_batch
from corral.client.builders import reject_unknown_options
from corral.client.connection import DaemonConnection
from corral.client.options import BatchOptions
from corral.client.turns import cancel_after_interrupt
from corral.protocol.api.requests import ANY_HOST
from corral.protocol.api.results import Operation


async def run_batch(
    connection: DaemonConnection,
    file: PathLike | Batch,
    retry: bool,
    wait: bool,
    options: BatchOptions,
) -> list[Operation]:
    reject_unknown_options(options, BatchOptions)
    host = None if connection.host == ANY_HOST else connection.host
    overrides: dict[str, Any] = {"host": host, **options}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    is_remote = connection.daemon.is_remote
    if "cwd" in overrides and not (is_remote or "host" in overrides):
        overrides["cwd"] = resolve_directory(overrides["cwd"])  # or it is relative to the file
    source = ObjectSource(file) if isinstance(file, Batch) else BatchSource(os.fspath(file))
    batch = load_batch(
        source, connection.daemon.home, overrides, _find_hostless_tasks if is_remote else None
    )
    if not wait:
        reject_detached_lease(batch)
    connection, key = get_batch_connection(connection), batch.key
    try:
        state = await submit_batch(connection, batch, retry)
        key = state.operation.key
        if wait:
            await watch_batch(connection, state, BatchObserver(), batch.lease_s)
    except connection.transport.interrupt_type as interrupt:
        await cancel_after_interrupt(connection, key, interrupt)
        raise
    return state.list_operations()


def _find_hostless_tasks(batch: ParsedBatch) -> Iterator[tuple[str, str, str]]:
    for task in batch.tasks.values():
        if task.run and not task.options.keys() & {"host", "workspace", "fork"}:
            yield task.id, "host", "A hub runs nothing on its own machine. Set `host`."
