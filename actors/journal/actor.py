"""The journal's address: it answers reads at once, and passes writes to the writer in batches."""

import contextlib
import sqlite3
from typing import assert_never

from msgspec import Struct, field
from msgspec.structs import replace

from corral.actors.journal import (
    batch_reads,
    batch_status,
    merge_queues,
    ownership,
    queries,
    reads,
    spares,
    workspaces,
)
from corral.actors.journal.database import Database
from corral.actors.journal.schema import convert_error
from corral.actors.journal.writer import JOURNAL_WRITER, BatchCommitted, CommitBatch, Write
from corral.actors.runtime.interfaces import IOActor, SendFunction
from corral.protocol.api.errors import CorralError
from corral.protocol.api.replies import BatchReply, ErrorReply
from corral.protocol.api.requests import ReadBatch
from corral.protocol.messages.base import (
    GATEWAY,
    SPARES,
    Send,
    get_batch_address,
    get_fence_address,
    get_merge_queue_address,
    get_workspace_address,
)
from corral.protocol.messages.batches import (
    FenceTasks,
    LoadBatch,
    LoadTask,
    SaveBatch,
    SaveTasks,
    WakeBatch,
)
from corral.protocol.messages.calls import ClientRequest, ClientResponse, RetainEnvironments
from corral.protocol.messages.hub import FindKeys
from corral.protocol.messages.journal import BatchChanged, Failed, Load, Recover
from corral.protocol.messages.merges import LoadMergeQueue, MergeQueueLoaded
from corral.protocol.messages.spares import LoadSpares, SparesLoaded
from corral.protocol.messages.workspaces import LoadWorkspace, WorkspaceLoaded

Read = (
    Load
    | LoadWorkspace
    | LoadSpares
    | LoadMergeQueue
    | LoadBatch
    | LoadTask
    | FindKeys
    | ClientRequest
)
_BatchWrite = SaveBatch | SaveTasks | FenceTasks


class _Batch(Struct):
    writes: list[Write] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)  # answered once `writes` are committed


class Journal(IOActor):
    """One batch is with the writer at a time. Writes that arrive meanwhile share the next sync.

    It must share a thread with the fences and admission: a fence then enters the queue in the order
    of `Loaded.number`, and all recovered fences do so before the first request is read.
    """

    def __init__(self, send: SendFunction, database: Database) -> None:
        self._send = send
        self._database = database
        self._next_batch = _Batch()
        self._committing_batch: _Batch | None = None
        self._commit_count = 0
        # Each ReadBatch that waits for its batch to end, by the name of its reply address.
        self._followers: dict[str, ClientRequest] = {}
        self._watched_task_keys: set[str] = set()  # see `Load.watches_task`
        caller_names: set[str] = set()
        with database.begin_read() as db:
            self._sequence_number = reads.get_last_number(db)
            for record in reads.list_unsettled(db):
                send(get_fence_address(record.key), Recover())
                caller_names.update(name for phase in record.phases for name in phase.callers)
            for batch in batch_status.list_active_batches(db):
                send(get_batch_address(batch.key), WakeBatch())
                caller_names.add(batch.submission.environment)
        send(GATEWAY, RetainEnvironments(frozenset(caller_names)))

    def handle(self, message: Read | Write | BatchCommitted) -> None:
        if isinstance(message, BatchCommitted):
            self._complete_batch(message)
        elif isinstance(message, FenceTasks):
            self._next_batch.writes.append(replace(message, first_number=self._sequence_number + 1))
            self._sequence_number += len(message.task_keys)
        elif isinstance(message, Write):
            self._next_batch.writes.append(message)
        elif _needs_earlier_writes(message) and (batch := self._get_last_batch()):
            batch.reads.append(message)
        else:
            self._answer_read(message)

    def flush(self) -> None:
        if self._next_batch.writes and self._committing_batch is None:
            self._committing_batch, self._next_batch = self._next_batch, _Batch()
            self._send(JOURNAL_WRITER, CommitBatch(self._committing_batch.writes))

    def handle_peer_up(self) -> None:
        """A restart loses the retry timer of a failed removal, and no fence repeats that task."""
        with contextlib.suppress(sqlite3.Error), self._database.begin_read() as db:
            for workspace_id in workspaces.list_removing_ids(db):
                self._send(get_workspace_address(workspace_id), Recover())
            if spares.list_spares(db):
                self._send(SPARES, Recover())

    def _get_last_batch(self) -> _Batch | None:
        return self._next_batch if self._next_batch.writes else self._committing_batch

    def _complete_batch(self, committed: BatchCommitted) -> None:
        batch, self._committing_batch = self._committing_batch, None
        assert batch
        self._commit_count = committed.commit_count
        for to, reply in committed.replies:
            self._send(to, reply)
        for read in batch.reads:
            self._answer_read(read)
        if self._followers and any(isinstance(r, BatchChanged) for _, r in committed.replies):
            for read in list(self._followers.values()):
                self._answer_read(read)
        if self._watched_task_keys and any(isinstance(w, _BatchWrite) for w in batch.writes):
            self._notify_watched_tasks()

    def _notify_watched_tasks(self) -> None:
        with contextlib.suppress(sqlite3.Error), self._database.begin_read() as db:
            for key in sorted(self._watched_task_keys):
                if not batch_reads.is_task_waiting(db, key):
                    self._watched_task_keys.remove(key)
                    self._send(get_fence_address(key), BatchChanged())

    def _answer_read(self, read: Read) -> None:
        try:
            with self._database.begin_read() as db:
                reply = self._run_read(db, read)
        except CorralError as error:
            reply = _make_error_reply(read, error)
        except sqlite3.Error as error:
            reply = _make_error_reply(read, convert_error(error, self._database.path))
        if isinstance(read, ClientRequest) and isinstance(read.request, ReadBatch):
            self._followers.pop(read.reply_to.name, None)
            if read.request.follow and _is_pending_page(reply):
                self._followers[read.reply_to.name] = read
                return
        self._send(reply.to, reply.message)

    def _run_read(self, db: sqlite3.Connection, read: Read) -> Send:
        match read:
            case Load():
                self._sequence_number += 1
                loaded = reads.load_key(db, read, self._sequence_number)
                if loaded.record.number and not loaded.record.phases:  # it may be a group
                    status = batch_status.find_status(db, read.key, read.with_usage)
                    loaded = replace(loaded, batch=status)
                if loaded.record.started_at is None and "/" in read.key:
                    task = batch_reads.find_unstarted_task(db, read.key)
                    loaded = replace(loaded, unstarted_task=task)
                    if read.watches_task:
                        self._watched_task_keys.add(read.key)
                return Send(get_fence_address(read.key), loaded)
            case LoadBatch():
                return Send(get_batch_address(read.key), batch_reads.load_batch(db, read))
            case LoadTask():
                return Send(get_batch_address(read.key), batch_reads.load_task(db, read))
            case LoadWorkspace():
                record = workspaces.load_workspace(db, read.id)
                return Send(
                    get_workspace_address(read.id), WorkspaceLoaded(read.requested_at, record)
                )
            case LoadSpares(number):
                return Send(SPARES, SparesLoaded(number, spares.list_spares(db)))
            case LoadMergeQueue():
                queue = merge_queues.load_merge_queue(db, read.id)
                return Send(
                    get_merge_queue_address(read.id), MergeQueueLoaded(read.requested_at, queue)
                )
            case FindKeys():
                return Send(read.requester, ownership.find_keys(db, read))
            case ClientRequest():
                return queries.answer_query(db, read, self._commit_count)
            case _:
                assert_never(read)


def _needs_earlier_writes(read: Read) -> bool:
    """A shutdown or a revocation must find all accepted work, and a restarted workspace or merge
    queue its last save. A fence needs no such wait: if its `Load` missed a write, its `Save` is
    `Stale`."""
    if isinstance(read, ClientRequest):
        return read.shutting_down
    return not isinstance(read, Load | LoadTask)


def _is_pending_page(reply: Send) -> bool:
    match reply.message:
        case ClientResponse(reply=BatchReply(batch=page)):
            return page.operation.outcome == "pending" and not page.more
    return False


def _make_error_reply(read: Read, error: CorralError) -> Send:
    match read:
        case Load():
            return Send(get_fence_address(read.key), Failed(error.problem))
        case LoadBatch() | LoadTask():
            return Send(get_batch_address(read.key), Failed(error.problem))
        case LoadWorkspace():
            failure = WorkspaceLoaded(read.requested_at, None, error.problem)
            return Send(get_workspace_address(read.id), failure)
        case LoadSpares(number):
            return Send(SPARES, SparesLoaded(number, None))
        case LoadMergeQueue():
            queue_failure = MergeQueueLoaded(read.requested_at, None, error.problem)
            return Send(get_merge_queue_address(read.id), queue_failure)
        case FindKeys():
            raise error  # an empty list would count as a completed revocation
        case ClientRequest():
            return read.reply_to.make_reply(ErrorReply, error.problem)
        case _:
            assert_never(read)
