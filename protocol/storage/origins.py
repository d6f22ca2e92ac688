"""Where a call came from. A batch stores this, to start its tasks under the same restrictions."""

from msgspec import Struct

from corral.protocol.api.requests import Permissions
from corral.protocol.redaction import Unredacted


class RemoteOrigin(Struct, frozen=True):
    """The restrictions on a call that came from a hub's client or, on a host, from the hub."""

    scope: Unredacted[str]  # the caller sees only what was created under keys with this prefix
    as_of: float  # the call's timeout and lease count from this time
    ceiling: Permissions | None = None  # the highest permissions that its work may have
    allow_ceiling: tuple[str, ...] | None = None  # the only `--allow` patterns that it may have
    requires_sandbox: bool = False
