"""The fence's event queue and dispatch.

A handler is a generator: it yields a query to the journal, admission or the git HEAD reader, and
is resumed with the reply. Other events wait in the backlog meanwhile, so each handler sees only
committed state, however long a commit takes.
"""

from collections import deque
from typing import assert_never

from corral.actors.fence import (
    cancel,
    circuits,
    execution,
    outages,
    reports,
    requests,
    swaps,
    waiters,
)
from corral.actors.fence.context import STORAGE_RETRY_S, FenceContext, Handler, StaleRecordError
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.replies import ErrorReply
from corral.protocol.api.requests import Cancel
from corral.protocol.messages.admission import Admitted, Flushed, Paused, QueueEntered, Resumed
from corral.protocol.messages.base import PeerUp, Tick
from corral.protocol.messages.calls import ClientRequest
from corral.protocol.messages.hub import Relayed
from corral.protocol.messages.instructions import (
    CancelDescendant,
    DescendantSettled,
    Finished,
    Follow,
    Followed,
    IdleTimeoutExpired,
    Progress,
    RequestSwap,
    UsageUpdated,
)
from corral.protocol.messages.journal import BatchChanged, Failed, Loaded, Recover, Saved, Stale
from corral.protocol.messages.usage import StoreBill
from corral.protocol.messages.workspaces import Head

QueryReply = Loaded | Saved | Stale | Failed | QueueEntered | Head
QueueEvent = Admitted | Paused | Resumed
PhaseEvent = Finished | Progress | UsageUpdated | QueueEvent | Flushed  # each has a phase's number
PeerFenceEvent = Follow | Followed | CancelDescendant | DescendantSettled
FenceEvent = (
    ClientRequest
    | PhaseEvent
    | Relayed
    | StoreBill
    | RequestSwap
    | IdleTimeoutExpired
    | PeerFenceEvent
    | BatchChanged
    | Recover
    | PeerUp
    | Tick
)


class Fence(FenceContext):
    def handle_event(self, event: FenceEvent | QueryReply) -> None:
        if isinstance(event, QueueEntered):  # those in the backlog are for an earlier entry
            self.backlog = deque(e for e in self.backlog if not isinstance(e, QueueEvent))
        self.run_handlers(event, isinstance(event, QueryReply))

    def process_event(self, event: FenceEvent) -> Handler[None]:
        try:
            while True:
                try:
                    yield from self._dispatch_event(event)
                    break
                except StaleRecordError:
                    self.is_loaded = False
        except CorralError as error:
            self._handle_error(event, error)
        if self.is_loaded:
            yield from execution.advance_phases(self)
        waiters.send_notifications(self)

    def _dispatch_event(self, event: FenceEvent) -> Handler[None]:
        if not isinstance(event, ClientRequest):  # a request loads the record with its own query
            if not self.is_loaded:
                loaded = yield from self.load_record()
                if isinstance(event, Recover):
                    yield from execution.restore_queue_entry(self, loaded)
            # No fence resends its event, so a failed commit must not drop it.
            if not isinstance(event, PeerFenceEvent):
                yield from cancel.enforce_limits(self)
        phase = self.record.current_phase
        match event:
            case ClientRequest():
                yield from requests.handle_client_request(self, event)
            case Finished() if phase and event.number == phase.number:
                yield from reports.handle_finished(self, phase, event)
            case Progress() if phase and event.number == phase.number:
                reports.handle_progress(self, phase, event)
            case UsageUpdated() if phase and event.number == phase.number:
                yield from reports.handle_usage_updated(self, phase, event)
            case Admitted() if phase and event.number == phase.number:
                self.is_admitted, self.is_probe = True, event.is_probe
            case Paused() | Resumed() if phase and event.number == phase.number:
                yield from circuits.handle_pause_change(self, phase, event)
            case Flushed() if phase and event.number == phase.number:
                yield from reports.handle_flushed(self, phase, event)
            case (
                Finished()
                | Progress()
                | UsageUpdated()
                | Admitted()
                | Paused()
                | Resumed()
                | Flushed()
            ):
                pass  # a duplicate or late event for a phase that is done
            case Relayed():
                yield from reports.handle_relayed(self, event)
            case StoreBill():
                yield from reports.handle_store_bill(self, event)
            case RequestSwap():
                yield from swaps.handle_request_swap(self, event)
            case IdleTimeoutExpired():
                if not phase:
                    yield from cancel.set_fence(self, "idle")
            case Follow():
                self.followers.append(event)
            case Followed():
                self.is_following = False
            case CancelDescendant():
                yield from cancel.handle_cancel_descendant(self, event)
            case DescendantSettled(key, is_unknown, merged_commit):
                if merged_commit:
                    self.descendant_merges[key] = merged_commit
                self.descendants.pop(key, None)
                if is_unknown:
                    self.descendants[key] = "unknown"
            case BatchChanged(has_finished):
                yield from self.load_record()
                self.is_hook_pending |= has_finished
            case Recover() | PeerUp():
                self.send_instruction()
            case Tick():
                if self.is_due(self.retry_at):
                    self.retry_at = None
                    self.send_instruction()  # the worker repeats the report that was not stored
            case _:
                assert_never(event)

    def _handle_error(self, event: FenceEvent, error: CorralError) -> None:
        is_storage_failure = error.code == ErrorCode.STORAGE_FAILED
        if is_storage_failure:
            self.retry_at = self.now + STORAGE_RETRY_S
        if isinstance(event, ClientRequest):
            if is_storage_failure and isinstance(event.request, Cancel):
                error.message += " Nothing is canceled, but `corral stop` still ends an agent."
            self.effects.append(event.reply_to.make_reply(ErrorReply, error.problem))

    def set_timer_or_stop(self) -> None:
        record = self.record
        has_work = record.current_phase or self.has_active_batch or self.has_active_descendants
        if not (has_work or self.inherited_fence or (self.is_waiting_task and self.waiters)):
            self.stop()
            return
        due_times = [self.retry_at, *(waiter.reply_at for waiter in self.waiters)]
        if record.current_phase and not record.fence and self.retry_at is None:
            wait_expires_at = outages.get_expiry_time(record.current_phase)
            due_times += [record.deadline, record.lease_until, wait_expires_at]
        elif self.has_active_batch and not record.fence and self.retry_at is None:
            due_times += [record.deadline, cancel.get_batch_lease_end(self)]
        if due_at := min(filter(None, due_times), default=None):
            self.set_timer(due_at)
