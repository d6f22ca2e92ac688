"""Messages that carry usage to a journal, separately from the running phase."""

from typing import Annotated

from msgspec import Meta, Struct

from corral.protocol.api.requests import Key, Name
from corral.protocol.api.results import Usage
from corral.protocol.messages.base import Message
from corral.protocol.redaction import Unredacted

MAX_REPORT_ROWS = 200

RowRevision = Annotated[int, Meta(ge=0, le=1 << 62)]


class StoreBill(Message, frozen=True, tag="StoreBill"):
    """To a fence: the running total of a turn that the agent started by itself."""

    agent_id: Unredacted[str]
    number: int  # of the phase that is charged, which may have completed
    index: int
    usage: Usage
    model: Unredacted[str | None]


class BillStored(Message, frozen=True, tag="BillStored"):
    index: int
    usage: Usage
    is_over_budget: bool


class UsageRow(Struct, frozen=True):
    """The running total of one turn on a host. It replaces the row of that `key` and `part`."""

    key: Key  # the hub's operation that the turn belongs to, or descends from
    part: Annotated[str, Meta(max_length=64)]  # empty for that operation's own turn
    agent_id: Name
    provider: Name
    model: Name | None
    usage: Usage


class UsageChanged(Message, frozen=True, tag="UsageChanged"):
    """To UPLINK: the journal has a row that the hub has not acknowledged."""


class ReadUnreportedUsage(Message, frozen=True, tag="ReadUnreportedUsage"):
    """To a host's journal. The response is UnreportedUsage."""

    scope: str
    acknowledged_revision: int


class UnreportedUsage(Message, frozen=True, tag="UnreportedUsage"):
    scope: str
    revision: int  # of the last row
    rows: tuple[UsageRow, ...]


class StoreHostUsage(Message, frozen=True, tag="StoreHostUsage"):
    """To a hub's journal. The response is HostUsageStored."""

    host: str
    revision: int
    rows: tuple[UsageRow, ...]
    at: float


class HostUsageStored(Message, frozen=True, tag="HostUsageStored"):
    host: str
    revision: int | None  # None if the write failed


UsageRequest = ReadUnreportedUsage | StoreHostUsage
UsageMessage = (
    StoreBill | BillStored | UsageChanged | UsageRequest | UnreportedUsage | HostUsageStored
)
