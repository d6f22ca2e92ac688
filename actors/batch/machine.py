"""Dispatches each event of a batch to its handler."""

from typing import assert_never

from corral.actors.batch import execution, prefetch, submission
from corral.actors.batch.context import QUERY_PREFIX, STORAGE_RETRY_S, BatchContext
from corral.actors.runtime.coroutine_machine import Handler
from corral.protocol.api.errors import CorralError
from corral.protocol.api.replies import ErrorReply
from corral.protocol.messages.admission import CircuitsChanged
from corral.protocol.messages.base import GATEWAY, PeerUp, SetTimer, Tick
from corral.protocol.messages.batches import (
    BatchLoaded,
    BatchSaved,
    StopBatch,
    TaskLoaded,
    TasksFenced,
    WakeBatch,
)
from corral.protocol.messages.calls import ClientRequest, ClientResponse, DeleteEnvironment
from corral.protocol.messages.journal import Failed
from corral.protocol.messages.spares import SparesReleased

JournalReply = BatchLoaded | TaskLoaded | BatchSaved | TasksFenced | Failed
PrefetchEvent = CircuitsChanged | SparesReleased | PeerUp
BatchEvent = ClientRequest | ClientResponse | WakeBatch | StopBatch | PrefetchEvent | Tick


class BatchMachine(BatchContext):
    def handle_event(self, event: BatchEvent | JournalReply) -> None:
        self.run_handlers(event, isinstance(event, JournalReply) or self._is_awaited(event))

    def process_event(self, event: BatchEvent) -> Handler[None]:
        try:
            yield from self._dispatch_event(event)
            if self.retry_at is None:
                yield from execution.advance_tasks(self)
        except CorralError:  # the journal has failed, and may have lost a task's state
            self.retry_at = self.now + STORAGE_RETRY_S
        self.save_states()

    def set_timer_or_stop(self) -> None:
        has_ended = self.record is None or self.record.stage == "ended"
        due_times = (self.retry_at, self.resume_at, None if has_ended else self.stop_deadline)
        if due_at := min(filter(None, due_times), default=None):
            self.set_timer(due_at)
        elif has_ended:
            self.stop()

    def _is_awaited(self, event: BatchEvent) -> bool:
        if isinstance(event, ClientResponse):
            return event.reply_to.startswith(QUERY_PREFIX)
        return isinstance(event, Tick) and isinstance(self.awaited_effect, SetTimer)

    def _dispatch_event(self, event: BatchEvent) -> Handler[None]:
        match event:
            case ClientRequest(reply_to):
                try:
                    yield from submission.handle_submit(self, event)
                except CorralError as error:
                    self.send(GATEWAY, DeleteEnvironment(reply_to.name))
                    self.effects.append(reply_to.make_reply(ErrorReply, error.problem))
            case ClientResponse():
                yield from execution.handle_response(self, event)
            case WakeBatch():
                yield from execution.reload_tasks(self)
            case StopBatch(deadline):
                self.stop_deadline = deadline
                yield from execution.stop_batch(self)
            case Tick():
                if self.stop_deadline is not None and self.stop_deadline <= self.now:
                    self.stop_deadline = None
                if self.resume_at is not None and self.resume_at <= self.now:
                    execution.resume_delayed_tasks(self)
                if self.retry_at is not None and self.retry_at <= self.now:
                    self.retry_at = None
                    yield from execution.reload_tasks(self)
            case CircuitsChanged(open_circuits, is_serial):
                self.prefetch.open_circuits, self.prefetch.is_serial = open_circuits, is_serial
            case SparesReleased():
                prefetch.handle_released(self)
            case PeerUp():  # all its other messages stay within its own process
                prefetch.resend_requests(self)
            case _:
                assert_never(event)
