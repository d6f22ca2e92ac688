"""The state machine that decides which spares to prepare and which to discard.

It stores nothing. After each event it reads all spares from the journal, and instructs their
workspaces. Those are in its own process, so no message to or from them is lost.
"""

from typing import assert_never

from msgspec import field

from corral.actors.runtime.state_machine import StateMachine
from corral.actors.workspace.jobs.interface import MAX_SPARES
from corral.actors.workspace.spare_tasks import build_discard, build_preparation
from corral.protocol.messages.base import (
    GATEWAY,
    JOURNAL,
    PeerUp,
    Send,
    Tick,
    get_batch_address,
    get_workspace_address,
)
from corral.protocol.messages.calls import DeleteEnvironment
from corral.protocol.messages.journal import Recover
from corral.protocol.messages.spares import (
    DiscardSpares,
    KeepSpares,
    LoadSpares,
    ReleaseSpares,
    SparesDiscarded,
    SpareSettled,
    SparesLoaded,
    SparesReleased,
    StoredSpare,
)
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.digests import compute_digest
from corral.protocol.storage.records import Spare

DISCARD_TIMEOUT_S = 60  # `gc` and a batch wait no longer for a `teardown`
_STORAGE_RETRY_S = 1.0

SparePoolsEvent = (
    KeepSpares
    | ReleaseSpares
    | DiscardSpares
    | SpareSettled
    | SparesLoaded
    | Recover
    | PeerUp
    | Tick
)


class SparePools(StateMachine):
    requests: list[KeepSpares] = field(default_factory=list)  # at most one for each pool
    preparations: dict[str, KeepSpares] = field(default_factory=dict)  # by the spare's id
    discarding_ids: Unredacted[list[str]] = field(default_factory=list)
    # Those that have no reply yet, each with the time by which it gets one.
    removals: list[tuple[DiscardSpares | ReleaseSpares, float]] = field(default_factory=list)
    callers: Unredacted[list[str]] = field(default_factory=list)  # environment files to delete
    load_number: int = 0

    def handle_event(self, event: SparePoolsEvent) -> None:
        match event:
            case SparesLoaded():
                return self._handle_loaded(event)
            case KeepSpares():
                self._drop_request(event)
                self.requests.append(event)
                self.callers.append(event.caller)
            case ReleaseSpares(batch_key):
                self.requests = [other for other in self.requests if other.batch_key != batch_key]
                self.removals.append((event, self.now + DISCARD_TIMEOUT_S))
            case DiscardSpares(_, spare_ids):
                self.removals.append((event, self.now + DISCARD_TIMEOUT_S))
                for spare_id in spare_ids:
                    self._discard_spare(spare_id)
                    if request := self.preparations.get(spare_id):
                        self._drop_request(request)  # or the next one would start at once
            case SpareSettled(spare_id, is_ready):
                request = self.preparations.pop(spare_id, None)
                if spare_id in self.discarding_ids and not is_ready:
                    self.discarding_ids.remove(spare_id)
                elif request and request in self.requests and not is_ready:
                    self._drop_request(request)  # so that a failing `setup` does not loop
            case Recover() | PeerUp() | Tick():
                pass
            case _:
                assert_never(event)
        # The time makes it differ from the numbers of this machine's predecessors.
        self.load_number = max(self.load_number + 1, int(self.now * 1e6))
        self.send(JOURNAL, LoadSpares(self.load_number))

    def _handle_loaded(self, event: SparesLoaded) -> None:
        if self.load_number and event.number != self.load_number:
            return
        if event.spares is None:
            return self.set_timer(self.now + _STORAGE_RETRY_S)
        if self.load_number:  # otherwise it is a predecessor's
            self._reconcile_spares(event.spares)
        if not (self.requests or self.preparations or self.discarding_ids or self.removals):
            self.stop()

    def _reconcile_spares(self, spares: tuple[StoredSpare, ...]) -> None:
        unclaimed = [stored for stored in spares if not (stored.is_claimed or stored.is_removing)]
        for stored in filter(self._is_obsolete, unclaimed):
            self._discard_spare(stored.id)
        for spare_id, request in self.preparations.items():  # the journal may not have it yet
            if self._is_released(request.batch_key):
                self._discard_spare(spare_id)
        usable = [stored.spare for stored in unclaimed if stored.id not in self.discarding_ids]
        for request in list(self.requests):
            self._fill_pool(request, sum(_is_same_pool(spare, request) for spare in usable))
        self._answer_removals(spares)
        used_callers = {request.caller for request in (*self.requests, *self.preparations.values())}
        for caller in [caller for caller in self.callers if caller not in used_callers]:
            self.callers.remove(caller)
            self.send(GATEWAY, DeleteEnvironment(caller))

    def _is_obsolete(self, stored: StoredSpare) -> bool:
        is_interrupted = not stored.is_ready and stored.id not in self.preparations  # by a restart
        is_stale = any(
            _is_same_pool(stored.spare, request) and stored.created_at < request.stale_before
            for request in self.requests
        )
        is_released = self._is_released(stored.spare.batch_key)
        return stored.is_abandoned or is_interrupted or is_stale or is_released

    def _is_released(self, batch_key: str) -> bool:
        return any(removal == ReleaseSpares(batch_key) for removal, _ in self.removals)

    def _fill_pool(self, request: KeepSpares, spare_count: int) -> None:
        if any(_is_same_pool(other, request) for other in self.preparations.values()):
            return
        if spare_count < min(request.count, MAX_SPARES):
            spare_id = compute_digest((request.caller, self.load_number))[:16]
            self.preparations[spare_id] = request
            self.send(get_workspace_address(spare_id), build_preparation(request, self.now))
        elif not (request.batch_key and request.count):
            self._drop_request(request)

    def _answer_removals(self, spares: tuple[StoredSpare, ...]) -> None:
        batch_keys = {stored.id: stored.spare.batch_key for stored in spares}
        batch_keys |= {id_: request.batch_key for id_, request in self.preparations.items()}
        for removal, deadline in list(self.removals):
            if isinstance(removal, DiscardSpares):
                is_pending = any(id_ in self.discarding_ids for id_ in removal.ids)
                gone_ids = tuple(id_ for id_ in removal.ids if id_ not in batch_keys)
                reply = Send(removal.requester, SparesDiscarded(gone_ids))
            else:
                is_pending = removal.batch_key in map(batch_keys.get, self.discarding_ids)
                reply = Send(get_batch_address(removal.batch_key), SparesReleased())
            if is_pending and self.now < deadline:
                self.set_timer(deadline)
            else:
                self.removals.remove((removal, deadline))
                self.effects.append(reply)

    def _discard_spare(self, spare_id: str) -> None:
        if spare_id not in self.discarding_ids:
            self.discarding_ids.append(spare_id)
            self.send(get_workspace_address(spare_id), build_discard())

    def _drop_request(self, pool: KeepSpares) -> None:
        self.requests = [other for other in self.requests if not _is_same_pool(other, pool)]


def _is_same_pool(first: Spare | KeepSpares, second: KeepSpares) -> bool:
    return (first.batch_key, first.source) == (second.batch_key, second.source)
