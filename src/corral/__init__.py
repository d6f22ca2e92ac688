"""Launch, drive and stop coding agents."""

# Every process of corral imports this package, so it loads nothing until a name is used.
lazy from corral.client.asynchronous import AsyncClient
lazy from corral.client.batch.definition import Batch, Task
lazy from corral.client.blocking import Client
lazy from corral.client.daemon import DaemonStatus
lazy from corral.protocol.api.errors import CorralError
lazy from corral.protocol.api.results import Agent, Event, Operation, Workspace

__all__ = [
    "Agent",
    "AsyncClient",
    "Batch",
    "Client",
    "CorralError",
    "DaemonStatus",
    "Event",
    "Operation",
    "Task",
    "Workspace",
]
