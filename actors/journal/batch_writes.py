"""Writes of batches and their tasks. The caller owns the transaction."""

import sqlite3
from collections.abc import Iterator, Mapping

import msgspec

from corral.actors.journal import batch_reads, batch_status, reads, writes
from corral.protocol.messages.base import get_batch_address, get_fence_address
from corral.protocol.messages.batches import (
    BatchSaved,
    FenceTasks,
    SaveBatch,
    TasksFenced,
    WakeBatch,
)
from corral.protocol.messages.hooks import HOOKS, Ended
from corral.protocol.messages.journal import BatchChanged, Save
from corral.protocol.storage.batches import TaskPlan, TaskState, get_task_key
from corral.protocol.storage.operations import build_operation
from corral.protocol.storage.records import OperationRecord

Notification = BatchSaved | BatchChanged | WakeBatch | TasksFenced | Ended

_encode = msgspec.json.Encoder().encode

_UPSERT = """
    INSERT INTO batches VALUES (:key, :round_key, :is_active, coalesce(:task_count, 0), :record)
    ON CONFLICT (key) DO UPDATE SET round_key = :round_key, is_active = :is_active,
        task_count = coalesce(:task_count, task_count), record = :record
"""


def save_batch(db: sqlite3.Connection, save: SaveBatch) -> list[tuple[str, Notification]]:
    batch, previous = save.record, batch_status.find_batch(db, save.record.key)
    row = {
        "key": batch.key,
        "round_key": batch.round_key,
        "is_active": batch.stage != "ended",
        "task_count": None if save.plan is None else len(save.plan),
        "record": _encode(batch),
    }
    db.execute(_UPSERT, row)
    if save.plan is None:
        save_states(db, batch.key, save.states)
    else:
        _replace_plan(db, batch.key, save.plan, save.states)
    # A rerun that only repeats stored results must not run the hooks again.
    query = "SELECT 1 FROM batch_tasks WHERE batch_key = ? AND ended_at >= ?"
    has_finished = batch.stage == "ended" and bool(previous and previous.stage != "ended")
    if has_finished and batch.is_rerun:
        has_finished = bool(
            db.execute(query, (batch.key, batch.submission.submitted_at)).fetchone()
        )
    notifications: list[tuple[str, Notification]] = []
    for key in dict.fromkeys((batch.round_key, (previous or batch).round_key, batch.key)):
        _update_group_state(db, key)
        change = BatchChanged(has_finished and key == batch.key)
        notifications.append((get_fence_address(key), change))
    return [*notifications, (get_batch_address(batch.key), BatchSaved())]


def _update_group_state(db: sqlite3.Connection, key: str) -> None:
    """The group is unsettled while its batch is active, or its record lacks an inherited fence."""
    if record := reads.find_record(db, key):
        statement = """
            UPDATE operations SET state = iif(? OR fence IS NOT ?, 'open', ?) WHERE key = ?
        """
        is_active = batch_status.is_batch_active(db, key)
        db.execute(statement, (is_active, record.fence, record.state, key))


def _replace_plan(
    db: sqlite3.Connection, key: str, plan: tuple[TaskPlan, ...], states: Mapping[str, TaskState]
) -> None:
    revision, used_keys = batch_reads.get_revision(db, key), batch_reads.list_used_keys(db, key)

    def generate_rows() -> Iterator[tuple[object, ...]]:
        for position, task_plan in enumerate(plan):
            task, state = task_plan.task, states[task_plan.task.id]
            attempt_key = get_task_key(key, task.id, state.attempt)
            is_used = attempt_key in used_keys
            result = _read_result(db, attempt_key, state) if is_used else (False, None)
            encoded = map(_encode, (state, task.after, task_plan))
            yield key, task.id, position, revision + position + 1, attempt_key, *result, *encoded

    db.execute("DELETE FROM batch_tasks WHERE batch_key = ?", (key,))
    db.executemany("INSERT INTO batch_tasks VALUES (?,?,?,?,?,?,?,?,?,?)", generate_rows())


def save_states(db: sqlite3.Connection, key: str, states: Mapping[str, TaskState]) -> None:
    statement = """
        UPDATE batch_tasks
        SET revision = ?, attempt_key = ?, state = ?, has_succeeded = ?, ended_at = ?
        WHERE batch_key = ? AND id = ?
    """
    first_revision = batch_reads.get_revision(db, key) + 1
    for revision, (task_id, state) in enumerate(states.items(), first_revision):
        attempt_key = get_task_key(key, task_id, state.attempt)
        result = _read_result(db, attempt_key, state)
        db.execute(statement, (revision, attempt_key, _encode(state), *result, key, task_id))


def fence_tasks(db: sqlite3.Connection, request: FenceTasks) -> list[tuple[str, Notification]]:
    group, fenced_keys = reads.find_record(db, request.round_key), []
    notifications: list[tuple[str, Notification]] = []
    for number, key in enumerate(request.task_keys, request.first_number):
        if group and group.fence and not reads.find_record(db, key):
            reason = group.child_abort_reason
            record = OperationRecord(key, number, group.key, reason, started_at=request.now)
            writes.save_operation(db, Save(record))
            fenced_keys.append(key)
            notifications.append((HOOKS, Ended(build_operation(record, {}))))
    return [*notifications, (get_batch_address(request.key), TasksFenced(tuple(fenced_keys)))]


def refresh_task(db: sqlite3.Connection, attempt_key: str) -> list[tuple[str, Notification]]:
    """Give a new revision to the task, if any, whose attempt or a correction of it was saved."""
    query = "SELECT rowid, batch_key, has_succeeded, state FROM batch_tasks WHERE attempt_key = ?"
    statement = """
        UPDATE batch_tasks SET revision = ?, has_succeeded = ?, ended_at = ? WHERE rowid = ?
    """
    notifications: list[tuple[str, Notification]] = []
    for row_id, key, had_succeeded, encoded_state in db.execute(query, (attempt_key,)).fetchall():
        state = batch_reads.decode_state(encoded_state)
        has_succeeded, ended_at = _read_result(db, attempt_key, state)
        revision = batch_reads.get_revision(db, key) + 1
        db.execute(statement, (revision, has_succeeded, ended_at, row_id))
        # The machine gets the result of a running task from its fence.
        if has_succeeded != had_succeeded and state.stage != "running":
            notifications.append((get_batch_address(key), WakeBatch()))
    return notifications


def refresh_corrected_task(
    db: sqlite3.Connection, attempt_key: str
) -> list[tuple[str, Notification]]:
    """A correction of a superseded attempt still changes the history and the usage of its task."""
    first_key, _, number = attempt_key.rpartition("#")
    query = """
        SELECT attempt_key FROM batch_tasks
        WHERE attempt_key > :key || '#' AND attempt_key < :key || '#:'
    """
    rows = db.execute(query, {"key": first_key if number.isdecimal() else attempt_key})
    keys = dict.fromkeys((attempt_key, *(key for (key,) in rows)))
    return [notification for key in keys for notification in refresh_task(db, key)]


def _read_result(
    db: sqlite3.Connection, attempt_key: str, state: TaskState
) -> tuple[bool, float | None]:
    """Return the columns `has_succeeded` and `ended_at`."""
    operation = batch_reads.find_task_result(db, attempt_key, state)
    return batch_reads.has_succeeded(operation), operation.ended_at if operation else None
