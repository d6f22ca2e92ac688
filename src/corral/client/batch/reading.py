"""Reads the stored state of a batch."""

import os
from operator import attrgetter

from msgspec.structs import replace

from corral.client.arguments import build_request
from corral.client.connection import DaemonConnection
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.replies import BatchReply
from corral.protocol.api.requests import ReadBatch
from corral.protocol.api.results import BatchPage, TaskReport


def get_batch_connection(connection: DaemonConnection) -> DaemonConnection:
    """A batch is stored in the daemon that the client talks to, whatever its tasks' hosts."""
    if connection.host is None or connection.daemon.is_remote:
        return connection
    return DaemonConnection(connection.transport, connection.daemon)


async def read_batch(connection: DaemonConnection, key: str, with_plan: bool = False) -> BatchPage:
    return (await find_batch(connection, key, with_plan))[1]


async def find_batch(
    connection: DaemonConnection, key: str, with_plan: bool = False
) -> tuple[str, BatchPage]:
    """Return a batch's key and state. `key` may be the path of a file that has the default key."""
    try:
        return key, await read_all_pages(connection, key, with_plan)
    except CorralError as error:
        if error.code != ErrorCode.KEY_NOT_FOUND or not os.path.isfile(key):
            raise
    key = os.path.realpath(key)
    return key, await read_all_pages(connection, key, with_plan)


async def read_all_pages(
    connection: DaemonConnection, key: str, with_plan: bool = False
) -> BatchPage:
    """Return the last page, with the latest state of every task in the plan's order."""
    connection = get_batch_connection(connection)
    tasks: dict[str, TaskReport] = {}
    request = build_request(ReadBatch, key=key, with_plan=with_plan)
    while True:
        page = (await connection.call(request, BatchReply)).batch
        tasks |= {task.id: task for task in page.tasks}
        if not page.more:
            return replace(page, tasks=tuple(sorted(tasks.values(), key=attrgetter("index"))))
        request = replace(request, after=page.revision)
