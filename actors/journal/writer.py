"""The only actor that writes to the journal. It blocks in each sync, so it has its own thread."""

import sqlite3
from collections.abc import Sequence
from typing import assert_never

from corral.actors.journal import batch_writes, host_usage, merge_queues, workspaces, writes
from corral.actors.journal.database import Database
from corral.actors.journal.schema import convert_error
from corral.actors.runtime.interfaces import IOActor, SendFunction
from corral.protocol.api.errors import ErrorInfo
from corral.protocol.messages.base import (
    JOURNAL,
    Message,
    get_batch_address,
    get_fence_address,
    get_merge_queue_address,
    get_workspace_address,
)
from corral.protocol.messages.batches import FenceTasks, SaveBatch, SaveTasks
from corral.protocol.messages.journal import Failed, Save, Saved, Stale
from corral.protocol.messages.merges import MergeQueueSaved, SaveMergeQueue
from corral.protocol.messages.usage import UsageRequest
from corral.protocol.messages.workspaces import SaveWorkspace, WorkspaceSaved

JOURNAL_WRITER = "journal_writer"

_AnsweredSave = Save | SaveWorkspace | SaveMergeQueue | SaveBatch | FenceTasks
SaveRequest = _AnsweredSave | SaveTasks
Write = SaveRequest | UsageRequest
SaveReply = Saved | Stale | Failed | WorkspaceSaved | MergeQueueSaved
AddressedReply = tuple[str, SaveReply | host_usage.UsageReply | batch_writes.Notification]


class CommitBatch(Message, frozen=True, tag="CommitBatch"):
    """The saves among `writes` are applied in order, and share one transaction and one sync."""

    writes: list[Write]


class BatchCommitted(Message, frozen=True, tag="BatchCommitted"):
    """Each write of the batch is on disk, or its reply says that it was not stored."""

    replies: list[AddressedReply]
    commit_count: int  # since the process started


class JournalWriter(IOActor):
    def __init__(self, send: SendFunction, database: Database) -> None:
        self._send = send
        self._database = database
        self._commit_count = 0
        database.open()

    def handle(self, batch: CommitBatch) -> None:
        self._database.leave_exclusive_mode()
        replies: list[AddressedReply] = []
        for write in batch.writes:  # first, so that an exceeded budget fences the saves
            if isinstance(write, UsageRequest):
                replies += host_usage.handle_request(self._database, write)
        replies += self._store_saves([w for w in batch.writes if isinstance(w, SaveRequest)])
        self._send(JOURNAL, BatchCommitted(replies, self._commit_count))

    def close(self) -> None:
        self._database.close()

    def _store_saves(self, saves: list[SaveRequest]) -> list[AddressedReply]:
        """On a full disk, reject new work and spend the reserve on the other saves."""
        replies: list[AddressedReply] = []
        reserve = self._database.reserve
        other_saves = [save for save in saves if not _is_new_work(save)]
        if len(other_saves) < len(saves) and not reserve.try_acquire():
            replies += self._reject_new_work(saves, sqlite3.OperationalError("the disk is full"))
            saves = other_saves
        try:
            replies += self._commit_saves(saves)
        except sqlite3.Error as first_error:
            reserve.release()
            replies += self._reject_new_work(saves, first_error)
            try:
                replies += self._commit_saves(other_saves)
            except sqlite3.Error as error:
                replies += self._make_failures(other_saves, error)
        self._database.preallocate_wal()
        return replies

    def _commit_saves(self, saves: list[SaveRequest]) -> list[AddressedReply]:
        if not saves:
            return []
        with self._database.begin_write() as db:
            replies = [reply for save in saves for reply in _apply_save(db, save)]
        self._commit_count += 1
        return replies

    def _reject_new_work(
        self, saves: list[SaveRequest], error: sqlite3.Error
    ) -> list[AddressedReply]:
        return self._make_failures([save for save in saves if _is_new_work(save)], error)

    def _make_failures(
        self, saves: list[SaveRequest], error: sqlite3.Error
    ) -> list[AddressedReply]:
        problem = convert_error(error, self._database.path).problem
        return [_make_failure(save, problem) for save in saves if not isinstance(save, SaveTasks)]


def _make_failure(save: _AnsweredSave, problem: ErrorInfo) -> AddressedReply:
    if isinstance(save, Save | SaveBatch | FenceTasks):
        return _get_sender(save), Failed(problem)
    reply_type = WorkspaceSaved if isinstance(save, SaveWorkspace) else MergeQueueSaved
    return _get_sender(save), reply_type(save.record.revision, problem=problem)


def _apply_save(db: sqlite3.Connection, save: SaveRequest) -> Sequence[AddressedReply]:
    match save:
        case Save(record):
            reply = _get_sender(save), writes.save_operation(db, save)
            if record.corrects:
                return [reply, *batch_writes.refresh_corrected_task(db, record.corrects)]
            return [reply, *batch_writes.refresh_task(db, record.key)] if record.parent else [reply]
        case SaveWorkspace():
            return [(_get_sender(save), workspaces.save_workspace(db, save))]
        case SaveMergeQueue():
            return [(_get_sender(save), merge_queues.save_merge_queue(db, save.record))]
        case SaveBatch():
            return batch_writes.save_batch(db, save)
        case FenceTasks():
            return batch_writes.fence_tasks(db, save)
        case SaveTasks(key, states):
            batch_writes.save_states(db, key, states)
            return []
        case _:
            assert_never(save)


def _is_new_work(save: SaveRequest) -> bool:
    if isinstance(save, SaveBatch):
        return save.plan is not None
    return isinstance(save, Save) and save.new_work


def _get_sender(save: _AnsweredSave) -> str:
    if isinstance(save, SaveBatch):
        return get_batch_address(save.record.key)
    if isinstance(save, FenceTasks):
        return get_batch_address(save.key)
    if isinstance(save, Save):
        return get_fence_address(save.record.key)
    if isinstance(save, SaveMergeQueue):
        return get_merge_queue_address(save.record.id)
    return get_workspace_address(save.record.id)
