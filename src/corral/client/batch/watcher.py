"""Follows a batch until it is over, and renews its lease."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from corral.client.batch.reading import get_batch_connection
from corral.client.batch.state import BatchState, is_ended_by_daemon_stop
from corral.client.connection import DaemonConnection
from corral.client.pending_calls import DaemonExitedError, PendingCalls
from corral.protocol.api.replies import BatchReply, OperationReply, Reply, check_reply
from corral.protocol.api.requests import ReadBatch, Renew, Request, Wait
from corral.protocol.api.results import Event, Operation, TaskReport
lazy from corral.client.event_follower import EventFollower


class BatchObserver:
    """Receives a batch's progress. This base class ignores it."""

    def needs_events(self, task: TaskReport) -> bool:
        """Called for a running task after each page, until it returns True."""
        return False

    def on_task_changed(self, task: TaskReport) -> None: ...

    def on_task_event(self, task_id: str, event: Event) -> None: ...


async def watch_batch(
    connection: DaemonConnection,
    state: BatchState,
    observer: BatchObserver,
    lease_s: float | None = None,
) -> None:
    """Update `state` until the batch is over or the daemon is stopped. This cancels nothing."""
    with await get_batch_connection(connection).open_calls(ReadBatch(state.key)) as calls:
        with suppress(DaemonExitedError):
            await _BatchWatcher(calls, state, observer, lease_s).receive_replies()
        state.is_daemon_stopped = not calls.can_start_daemon


class _BatchWatcher:
    def __init__(
        self, calls: PendingCalls, state: BatchState, observer: BatchObserver, lease_s: float | None
    ) -> None:
        self._calls = calls
        self._state = state
        self._observer = observer
        self._renewal_interval_s = lease_s / 3 if lease_s else 0
        self._running_tasks: dict[str, TaskReport] = {}
        self._followers: dict[str, EventFollower] = {}  # by task id

    async def receive_replies(self) -> None:
        state, calls = self._state, self._calls
        self._handle_changes(state.list_tasks())
        if self._is_over():
            return
        # The reply to a Wait reports a `daemon stop` even if that falls between two pages.
        calls.send_request(Wait(state.operation.key))
        if self._renewal_interval_s:
            calls.send_request(Renew(state.operation.key), delay_s=self._renewal_interval_s)
        while not self._is_over():
            page_request = ReadBatch(state.key, state.page.revision, follow=True)
            calls.send_request(page_request)
            while (response := await calls.receive_reply())[0] is not page_request:
                await self._handle_reply(*response)
            state.apply_page(check_reply(response[1], BatchReply).batch)
            self._detect_daemon_stop(state.operation)
            self._handle_changes(state.page.tasks)

    def _is_over(self) -> bool:
        return self._state.operation.outcome != "pending" and not self._state.page.more

    def _handle_changes(self, tasks: Sequence[TaskReport]) -> None:
        for task in tasks:
            earlier = self._running_tasks.pop(task.id, None)
            if task.stage == "running":
                self._running_tasks[task.id] = task
            elif earlier:
                self._detect_daemon_stop(task.operation)
            if task.stage != "running" or (earlier and earlier.operation.key != task.operation.key):
                self._followers.pop(task.id, None)
            self._observer.on_task_changed(task)
        for task in self._running_tasks.values():
            if task.id not in self._followers and self._observer.needs_events(task):
                on_event = partial(self._observer.on_task_event, task.id)
                self._followers[task.id] = EventFollower(self._calls, task.operation.key, on_event)

    async def _handle_reply(self, request: Request, reply: Reply) -> None:
        if isinstance(request, Renew):
            self._calls.send_request(request, delay_s=self._renewal_interval_s)
        elif isinstance(request, Wait) and isinstance(reply, OperationReply):
            self._detect_daemon_stop(reply.operation)
        for follower in self._followers.values():
            if follower.pending_request is request:
                await follower.handle_reply(reply)

    def _detect_daemon_stop(self, operation: Operation) -> None:
        if is_ended_by_daemon_stop(operation):
            self._calls.can_start_daemon = False
