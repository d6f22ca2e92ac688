"""The Revocation state machine, stepped directly."""

from corral.actors.hub.messages import RevokeWork, WorkRevoked, get_revocation_address
from corral.actors.hub.revocation import Revocation
from corral.protocol.api.requests import Cancel
from corral.protocol.messages.base import HUB, JOURNAL, PeerUp, Send, StopActor
from corral.protocol.messages.hub import FindKeys, KeysFound
from corral.protocol.storage.records import GracePeriods

SCOPE = "hub:0123456789ab:"
LIST_KEYS = Send(JOURNAL, FindKeys(get_revocation_address(SCOPE), SCOPE))


def start_revocation():
    revocation = Revocation(SCOPE)
    assert revocation.step(RevokeWork(HUB, GracePeriods(), SCOPE), 0) == [LIST_KEYS]
    return revocation


def test_revocation_completes_only_after_second_empty_listing():
    revocation = start_revocation()
    assert revocation.step(KeysFound(()), 0) == [LIST_KEYS]
    assert revocation.step(KeysFound(()), 0) == [Send(HUB, WorkRevoked(SCOPE, ())), StopActor()]


def test_pending_cancel_is_resent_after_peer_restart_but_not_after_another_listing():
    revocation = start_revocation()
    [cancel] = revocation.step(KeysFound(("k",)), 0)
    assert cancel.message.request == Cancel("k")
    assert revocation.step(KeysFound(("k",)), 0) == []
    assert revocation.step(PeerUp(), 0) == [cancel]


def test_listing_without_request_stops_machine():
    assert Revocation(SCOPE).step(KeysFound(("k",)), 0) == [StopActor()]
