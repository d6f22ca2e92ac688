"""The counters and queue lengths that `daemon status` shows for a running daemon."""

from msgspec import Struct

from corral.protocol.api.results import Containment


class Counters(Struct, frozen=True):
    operations: int = 0  # this and `agents` are counted in the journal
    agents: int = 0
    calls: int = 0  # this and the following count from `started_at`
    refused: int = 0
    commits: int = 0


class Queues(Struct, frozen=True):
    open_calls: int = 0
    pending: int = 0  # operations
    unknown: int = 0
    running: int = 0  # turns
    queued: int = 0  # requests that wait for a slot, or for their agent
    max_running: int = 0
    waiting: int = 0  # requests that wait for an outage to end


class Metrics(Struct, frozen=True):
    counters: Counters
    queues: Queues
    started_at: float | None = None  # of the core process, in Unix time
    containment: Containment | None = None
