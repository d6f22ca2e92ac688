"""Messages about spares: worktrees that are prepared before any request needs them."""

from msgspec import Struct

from corral.protocol.messages.base import Message
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import Spare

SPARE_ENVIRONMENT_PREFIX = "spares-"  # of the names of the gateway's copies


class KeepSpares(Message, frozen=True, tag="KeepSpares"):
    """To the gateway, which passes it to SPARES with `caller` naming a copy of the environment.

    Prepare spares, one at a time, until the pool (`batch_key`, `source`) has `count` unclaimed
    ones. It replaces the pool's earlier request, and a lower `count` discards nothing. A batch's
    request also replaces spares that are claimed later. A failed preparation or a restart ends
    any request. There is no reply.
    """

    source: str  # a directory in the repository
    count: int
    caller: Unredacted[str]  # an environment file: with `batch_key`, that of the submission
    base: str | None = None  # as `Worktree.base`
    batch_key: Unredacted[str] = ""  # empty for `worktree.spares` of corral.toml
    environment_index: int | None = None  # as in StartTask
    stale_before: float = 0  # replace the pool's spares that were created before this time
    worktrees_directory: Unredacted[str] = ""  # the gateway sets it
    defers_setup: bool = False  # as in Spare


class ReleaseSpares(Message, frozen=True, tag="ReleaseSpares"):
    """To the gateway, so that it cannot overtake a KeepSpares: discard the batch's spares."""

    batch_key: Unredacted[str]


class SparesReleased(Message, frozen=True, tag="SparesReleased"):
    """To the batch, once its unclaimed spares are gone, a removal has failed, or time is up."""


class DiscardSpares(Message, frozen=True, tag="DiscardSpares"):
    """To SPARES, from `gc`. SparesDiscarded follows."""

    requester: Unredacted[str]
    ids: Unredacted[tuple[str, ...]]


class SparesDiscarded(Message, frozen=True, tag="SparesDiscarded"):
    ids: Unredacted[tuple[str, ...]]  # those that are gone


class SpareSettled(Message, frozen=True, tag="SpareSettled"):
    """To SPARES: a spare's preparation, removal or claim has ended."""

    id: Unredacted[str]
    is_ready: bool = False


class StoredSpare(Struct, frozen=True):
    """A row of the table `spares`. It exists until the spare is removed or becomes a workspace."""

    id: Unredacted[str]
    spare: Spare
    created_at: float
    is_ready: bool
    is_claimed: bool  # by an operation that is not settled
    is_abandoned: bool  # its batch has ended, or the operation that claimed it never opened it
    is_removing: bool = False


class LoadSpares(Message, frozen=True, tag="LoadSpares"):
    number: int


class SparesLoaded(Message, frozen=True, tag="SparesLoaded"):
    number: int
    spares: tuple[StoredSpare, ...] | None  # None if the journal cannot be read
