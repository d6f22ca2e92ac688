"""Lists the operations that are recent enough to concern a batch."""

from corral.client.connection import DaemonConnection
from corral.protocol.api.replies import OperationListReply
from corral.protocol.api.requests import ListOperations
from corral.protocol.api.results import Operation

MAX_LISTED_OPERATIONS = 100_000


async def list_operations_since(
    connection: DaemonConnection, since: float | None
) -> tuple[list[Operation], bool]:
    """Return the operations that began after `since` and some earlier ones, and whether the list
    is complete, which it is unless MAX_LISTED_OPERATIONS has cut it."""
    for limit in (1000, 10_000, MAX_LISTED_OPERATIONS):
        operations = (await connection.call(ListOperations(limit), OperationListReply)).operations
        settled = (item for item in operations if item.outcome == "settled")
        end_times = (item.ended_at for item in settled if item.ended_at)
        if len(operations) < limit or any(ended_at < (since or 0) for ended_at in end_times):
            return list(operations), True
    return list(operations), False
