"""The hub's key, its endpoint and its members. A change is on disk before it takes effect."""

import contextlib
import hashlib
import hmac

from msgspec import Struct, field
from msgspec.structs import replace
from zmq.utils import z85

from corral.actors.hub.authorization import make_forbidden_error
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import Invite
from corral.protocol.api.results import MemberRole
from corral.protocol.hub import credentials, wire
from corral.protocol.hub.scopes import make_scope
from corral.protocol.storage.home import Home

MAX_MEMBERS = 10_000


class MemberEntry(Struct, frozen=True, omit_defaults=True):
    """A member or an invitation. It is kept after revocation, so the member can be notified."""

    name: str
    role: MemberRole
    scope: str  # its identity, and for a client also the prefix of its keys
    invitation: str  # a public key
    expires_at: float
    public_key: str | None = None
    joined_at: float | None = None
    revoked_at: float | None = None
    is_work_revoked: bool = field(default=False, name="recalled")  # all its work has been fenced
    clear: bool = False  # a host that has confirmed that all of the hub's work has ended
    notified: bool = False  # of its revocation, so its handshakes are rejected


class _Stored(credentials.KeyFile):
    secret_key: str = field(default_factory=wire.generate_secret_key)
    endpoint: str | None = None
    entries: dict[str, MemberEntry] = field(default_factory=dict)  # by scope, oldest first


class Registry:
    def __init__(self, home: Home) -> None:
        self._path = home.hub_members
        self._build_indexes(credentials.read_key_file(self._path, _Stored) or _Stored())

    def set_endpoint(self, endpoint: str | None) -> None:
        self._save_state(replace(self._stored, endpoint=endpoint))

    def create_invitation(self, request: Invite, call_id: str, now: float) -> str:
        """Return the invitation's secret key, which is the same if the call is resent."""
        seed = f"{call_id}\0{request.name}".encode()
        secret_key = z85.encode(
            hmac.digest(self.secret_key.encode(), seed, hashlib.sha256)
        ).decode()
        public_key = wire.derive_public_key(secret_key)
        if public_key in self.by_key:
            return secret_key
        entries, current_entry = dict(self.entries), self.by_name.get(request.name)
        if current_entry and current_entry.public_key is None:
            del entries[current_entry.scope]  # an invitation that was never used
        elif current_entry and current_entry.revoked_at is None:
            message = f"{request.name!r} has already joined. Choose another name, or revoke it."
            raise CorralError(ErrorCode.INVALID_REQUEST, message)
        if sum(entry.revoked_at is None for entry in entries.values()) >= MAX_MEMBERS:
            message = f"The hub is at its limit of {MAX_MEMBERS} members. Revoke some first."
            raise CorralError(ErrorCode.LIMIT_EXCEEDED, message)
        entry = MemberEntry(
            request.name, request.role, make_scope(public_key), public_key, now + request.expires
        )
        self._save_state(replace(self._stored, entries=entries | {entry.scope: entry}))
        return secret_key

    def enroll_member(self, entry: MemberEntry, public_key: str, now: float) -> MemberEntry:
        if entry.revoked_at is not None:
            raise make_forbidden_error("This invitation has been revoked. Ask for a new one.")
        if entry.public_key == public_key:
            return entry  # a retry after a lost reply
        if entry.public_key is not None:
            raise make_forbidden_error(
                "This invitation has been used, and works only once. Ask for a new one."
            )
        if entry.expires_at < now:
            raise make_forbidden_error("This invitation has expired. Ask for a new one.")
        if public_key in self.by_key:
            raise make_forbidden_error("That public key is already in use. Enrol with a new one.")
        return self.update_entry(replace(entry, public_key=public_key, joined_at=now))

    def mark_notified(self, entry: MemberEntry) -> None:
        entry = self.entries[entry.scope]
        if entry.revoked_at is not None and not entry.notified:
            with contextlib.suppress(CorralError):  # retried at the member's next contact
                self.update_entry(replace(entry, notified=True))

    def update_entry(self, entry: MemberEntry) -> MemberEntry:
        self._save_state(replace(self._stored, entries=self.entries | {entry.scope: entry}))
        return entry

    def _save_state(self, stored: _Stored) -> None:
        credentials.write_key_file(self._path, stored)
        self._build_indexes(stored)

    def _build_indexes(self, stored: _Stored) -> None:
        self._stored = stored
        self.secret_key, self.endpoint = stored.secret_key, stored.endpoint
        self.entries = stored.entries
        self.by_name = {entry.name: entry for entry in self.entries.values()}  # the newest wins
        self.hosts = {  # by name: the newest host that has joined
            entry.name: entry
            for entry in self.entries.values()
            if entry.role == "host" and entry.public_key
        }
        self.by_key = {
            key: entry
            for entry in self.entries.values()
            for key in (entry.invitation, entry.public_key)
            if key
        }
