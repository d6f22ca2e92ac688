"""Messages between the core process and the hub process."""

from msgspec import Struct, field

from corral.protocol.api.replies import AnyReply, HasReply
from corral.protocol.api.requests import Call, Permissions, Resolve, Work
from corral.protocol.api.results import Operation
from corral.protocol.messages.base import Message
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.origins import RemoteOrigin
from corral.protocol.storage.records import Completion, GracePeriods, Kind, Reason


class Relay(Message, frozen=True, tag="Relay"):
    """Run this phase on the host. It is derived from the operation's record, and idempotent."""

    key: Unredacted[str]
    number: int
    kind: Kind
    request: Work | Resolve | None  # None for a release, which is only a cancel
    since: float  # the time of the request, which distinguishes hosts that have had one name
    grace_periods: GracePeriods = field(name="graces")
    # The first Relay of this phase, so no host has received it.
    is_first: bool = field(default=False, name="fresh")
    # Its agent is known, so only the final reply is needed.
    is_agent_known: bool = field(default=False, name="placed")
    caller: Unredacted[str | None] = None  # the file that holds its `--env`
    ceiling: Permissions | None = None
    budget_usd: float | None = None
    deadline: float | None = None
    lease_s: float | None = None
    lease_until: float | None = None
    fence: Reason | None = None
    force: bool = False
    allow_ceiling: tuple[str, ...] | None = None


class Relayed(Message, frozen=True, tag="Relayed"):
    """The host's `operation`, or a `completion` decided by the hub. Neither: it is unreachable."""

    host: Unredacted[str]
    number: int
    operation: Operation | None = None
    completion: Completion | None = field(default=None, name="ending")
    refused: bool = False  # the request was never accepted, and `completion` has the error

    @property
    def is_final(self) -> bool:
        return bool(self.completion or (self.operation and self.operation.outcome != "pending"))


class Forget(Message, frozen=True, tag="Forget"):
    """The phase's completion is committed, so no further Relay will be sent for it."""

    number: int


class Peer(Struct, frozen=True):
    """A client that is connected to an I/O actor of the hub process, not to the gateway."""

    actor_address: str = field(name="device")  # that actor's address
    name: str


class Forwarded(Message, frozen=True, tag="Forwarded"):
    """A remote call, sent only to the gateway. The response is a Returned."""

    peer: Peer
    call: Call
    remote_origin: RemoteOrigin = field(name="via")


class Returned(Message, HasReply, frozen=True, tag="Returned"):
    peer: str
    reply: AnyReply


class FindKeys(Message, frozen=True, tag="FindKeys"):
    """To the journal: the keys of a scope, or on a host, that a cancel would still affect."""

    requester: str = field(name="asker")
    scope: str | None = None
    host: str | None = None


class KeysFound(Message, frozen=True, tag="KeysFound"):
    keys: Unredacted[tuple[str, ...]]
