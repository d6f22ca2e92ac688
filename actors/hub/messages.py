"""Messages between the hub process's state machines and its I/O actors."""

from msgspec import field

from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.requests import Permissions, Request
from corral.protocol.api.results import Operation
from corral.protocol.messages.base import Message
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import GracePeriods


class HostState(Message, frozen=True, tag="Standing"):
    """The membership and link state of the host with this name. Sent for each new connection."""

    connected: bool = False
    first_joined_at: float | None = None  # of all the hosts that have had this name
    joined_at: float = 0
    revoked_at: float | None = None
    clear: bool = False  # it has confirmed that all of the hub's work on it has ended
    link_number: int = field(default=0, name="line")  # increases with each connection


class Transmit(Message, frozen=True, tag="Transmit"):
    """Send a call to the host, if it is connected. The response, if any, is a HostReply."""

    host: str
    # The call is dropped on a later link, where pending cancels must be sent first.
    link_number: int = field(name="line")
    id: str
    request: Request
    as_of: float
    ceiling: Permissions | None = None
    caller: str | None = None
    allow_ceiling: tuple[str, ...] | None = None


class HostReply(Message, frozen=True, tag="Heard"):
    id: Unredacted[str]
    operation: Operation | None = None
    error: ErrorInfo | None = None


class RevokeWork(Message, frozen=True, tag="Recall"):
    """Cancel all the work of `scope`, or on `host`. The response is a WorkRevoked."""

    requester: Unredacted[str] = field(name="asker")
    grace_periods: GracePeriods = field(name="graces")
    scope: Unredacted[str | None] = None
    host: Unredacted[str | None] = None


class WorkRevoked(Message, frozen=True, tag="Recalled"):
    name: str
    unconfirmed: tuple[str, ...]  # keys that are fenced, but not confirmed to have ended


def get_revocation_address(name: str) -> str:
    return f"recall/{name}"
