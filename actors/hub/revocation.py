"""The state machine that cancels all of a member's work when its membership ends."""

from typing import assert_never

from msgspec import field

from corral.actors.hub.messages import RevokeWork, WorkRevoked, get_revocation_address
from corral.actors.runtime.state_machine import StateMachine
from corral.protocol.api.replies import OperationReply
from corral.protocol.api.requests import Cancel
from corral.protocol.messages.base import JOURNAL, PeerUp, get_fence_address
from corral.protocol.messages.calls import ClientRequest, ClientResponse, ReplyAddress
from corral.protocol.messages.hub import FindKeys, KeysFound
from corral.protocol.redaction import Unredacted

Event = RevokeWork | KeysFound | ClientResponse | PeerUp


class Revocation(StateMachine):
    """Lists the member's keys and cancels each, until a listing has no new key.

    The first listing is never the last: a request in flight may be committed just after it.
    """

    name: Unredacted[str]  # the member's scope
    request: RevokeWork | None = field(default=None, name="recall")
    is_settled_by_key: dict[str, bool] = field(default_factory=dict, name="keys")
    # The keys whose Cancel has no response yet, as an ordered set.
    pending_keys: dict[str, None] = field(default_factory=dict, name="awaited")
    is_relisting: bool = field(default=False, name="looked_twice")

    def handle_event(self, event: Event) -> None:
        match event:
            case RevokeWork():
                self.handle_request(event)
            case _ if self.request is None:  # a late message for a revocation that has ended
                self.stop()
            case KeysFound():
                self.handle_keys_found(event)
            case ClientResponse():
                self.handle_cancel_response(event)
            case PeerUp():
                self.handle_peer_up()
            case _:
                assert_never(event)

    def handle_request(self, request: RevokeWork) -> None:
        if self.request is None:
            self.request = request
            self._list_keys()

    def handle_keys_found(self, event: KeysFound) -> None:
        assert self.request
        for key in event.keys:
            if key not in self.is_settled_by_key:
                self.is_settled_by_key[key], self.pending_keys[key] = False, None
                self._cancel_key(key)
        if self.pending_keys:
            return
        if not self.is_relisting:
            self.is_relisting = True
            return self._list_keys()
        unconfirmed = (key for key, is_settled in self.is_settled_by_key.items() if not is_settled)
        self.send(self.request.requester, WorkRevoked(self.name, tuple(unconfirmed)))
        self.stop()

    def handle_cancel_response(self, response: ClientResponse) -> None:
        key, reply = response.reply_to, response.reply
        if key not in self.pending_keys:
            return
        del self.pending_keys[key]
        self.is_settled_by_key[key] = (
            isinstance(reply, OperationReply) and reply.operation.outcome == "settled"
        )
        self.is_relisting = True
        if not self.pending_keys:
            self._list_keys()

    def handle_peer_up(self) -> None:
        for key in self.pending_keys:
            self._cancel_key(key)
        if not self.pending_keys:
            self._list_keys()

    def _list_keys(self) -> None:
        assert self.request
        self.send(
            JOURNAL,
            FindKeys(get_revocation_address(self.name), self.request.scope, self.request.host),
        )

    def _cancel_key(self, key: str) -> None:
        assert self.request
        reply_to = ReplyAddress(get_revocation_address(self.name), key, "")
        cancel = ClientRequest(reply_to, Cancel(key), self.request.grace_periods)
        self.send(get_fence_address(key), cancel)
