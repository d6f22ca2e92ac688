"""Reads of a batch's tasks: for its machine, and in pages for clients."""

import sqlite3

import msgspec
from msgspec.structs import replace

from corral.actors.journal import batch_status, corrections, reads
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import MAX_BATCH_PAGE_TASKS, ReadBatch
from corral.protocol.api.results import BatchPage, Operation, TaskReport
from corral.protocol.messages.batches import (
    BatchLoaded,
    LoadBatch,
    LoadTask,
    TaskLoaded,
    TaskSummary,
)
from corral.protocol.storage.batch_status import apply_batch_status
from corral.protocol.storage.batches import (
    BatchRecord,
    TaskPlan,
    TaskState,
    get_attempt_key,
    get_task_key,
)
from corral.protocol.storage.operations import build_operation
from corral.protocol.storage.records import OperationRecord

MAX_PAGE_CHARS = 4 << 20  # a page ends with the task whose prompt and answer exceed this

decode_state = msgspec.json.Decoder(TaskState).decode
decode_plan = msgspec.json.Decoder(TaskPlan).decode
_decode_ids = msgspec.json.Decoder(tuple[str, ...]).decode
_INITIAL_STATE = TaskState()
_WAITING_NOTE = "This task is waiting for its batch to start it."


def find_result(db: sqlite3.Connection, attempt_key: str) -> Operation | None:
    """Return the operation that counts for the attempt, or None if its key is unused."""
    record = reads.find_record(db, attempt_key)
    if record is None:
        return None
    return build_operation(corrections.find_passed_correction(db, attempt_key) or record, {})


def find_task_result(
    db: sqlite3.Connection, attempt_key: str, state: TaskState
) -> Operation | None:
    """As `find_result`, but ignore another request that has taken the attempt's key."""
    result = find_result(db, attempt_key)
    has_conflict = state.error is not None and state.error.code == ErrorCode.KEY_CONFLICT
    return None if has_conflict and result and not result.corrects else result


def find_unstarted_task(db: sqlite3.Connection, unused_key: str) -> Operation | None:
    """Return the operation of the task, if any, whose current attempt has `unused_key`."""
    query = """
        SELECT round_key, state FROM batch_tasks CROSS JOIN batches ON key = batch_key
        WHERE attempt_key = ? ORDER BY NOT is_active
    """
    if not (row := db.execute(query, (unused_key,)).fetchone()):
        return None
    operation = _build_unstarted_operation(unused_key, row[0], decode_state(row[1]))
    is_waiting = operation.outcome == "pending"
    return replace(operation, notes=(_WAITING_NOTE,)) if is_waiting else operation


def is_task_waiting(db: sqlite3.Connection, key: str) -> bool:
    task = None if reads.find_record(db, key) else find_unstarted_task(db, key)
    return task is not None and task.outcome == "pending"


def _build_unstarted_operation(key: str, round_key: str, state: TaskState) -> Operation:
    return Operation(
        key=key,
        parent=round_key,
        outcome="settled" if state.stage == "ended" else "pending",
        result="failed" if state.is_rejected else None,
        error=state.error,
    )


def has_succeeded(operation: Operation | None) -> bool:
    return bool(operation and operation.outcome == "settled" and operation.result == "succeeded")


def list_used_keys(db: sqlite3.Connection, batch_key: str) -> set[str]:
    """One range of the index, instead of a query for each task. No UTF-8 text has the byte FF."""
    query = "SELECT key FROM operations WHERE key > :prefix AND key < :prefix || x'FF'"
    return {key for (key,) in db.execute(query, {"prefix": f"{batch_key}/"})}


def get_revision(db: sqlite3.Connection, batch_key: str) -> int:
    query = "SELECT coalesce(max(revision), 0) FROM batch_tasks WHERE batch_key = ?"
    return int(db.execute(query, (batch_key,)).fetchone()[0])


def load_batch(db: sqlite3.Connection, request: LoadBatch) -> BatchLoaded:
    key, batch = request.key, batch_status.find_batch(db, request.key)
    query = """
        SELECT id, state, has_succeeded, after_ids FROM batch_tasks
        WHERE batch_key = ? ORDER BY position
    """
    rows = {task_id: columns for task_id, *columns in db.execute(query, (key,))}
    used_keys, summaries = list_used_keys(db, key), []
    for task_id in rows if request.task_ids is None else request.task_ids:
        row = rows.get(task_id)
        state = stored_state = decode_state(row[0]) if row else _INITIAL_STATE
        while get_task_key(key, task_id, state.attempt + 1) in used_keys:
            state = TaskState(attempt=state.attempt + 1)
        attempt_key = get_task_key(key, task_id, state.attempt)
        if row and request.task_ids is None:
            is_cached = state is stored_state
            is_success = bool(row[1]) if is_cached else has_succeeded(find_result(db, attempt_key))
            summaries.append(TaskSummary(task_id, state, is_success, _decode_ids(row[2])))
        elif attempt_key in used_keys and (record := reads.find_record(db, attempt_key)):
            attempt = _drop_text(build_operation(record, {}))
            has_outage = any(p.completion and p.completion.outage for p in record.phases)
            is_success = has_succeeded(attempt) or has_succeeded(find_result(db, attempt_key))
            summaries.append(TaskSummary(task_id, state, is_success, (), attempt, has_outage))
        else:
            summaries.append(TaskSummary(task_id, state))
    round_number = 1
    while reads.find_record(db, get_attempt_key(key, round_number + 1)):
        round_number += 1
    return BatchLoaded(batch if batch and batch.key == key else None, (*summaries,), round_number)


def load_task(db: sqlite3.Connection, request: LoadTask) -> TaskLoaded:
    key, plan = request.key, request.plan
    if plan is None:
        query = "SELECT plan FROM batch_tasks WHERE batch_key = ? AND id = ?"
        if not (row := db.execute(query, (key, request.task_id)).fetchone()):
            message = f"The batch {key!r} has no task {request.task_id!r}. Submit it again."
            raise CorralError(ErrorCode.KEY_NOT_FOUND, message)
        plan = decode_plan(row[0])
    task, results = plan.task, {}
    for source_id in filter(None, (task.base_from, task.fork_from, *plan.branch_from)):
        results[source_id] = _drop_text(_get_latest_result(db, key, source_id))
    for source_id in task.input_from:
        results[source_id] = _get_latest_result(db, key, source_id)
    earlier_keys = _list_earlier_keys(key, request.task_id, request.attempt)
    return TaskLoaded(plan, results, _list_summaries(db, earlier_keys))


def _get_latest_result(db: sqlite3.Connection, batch_key: str, task_id: str) -> Operation:
    query = "SELECT state FROM batch_tasks WHERE batch_key = ? AND id = ?"
    row = db.execute(query, (batch_key, task_id)).fetchone()
    attempt = decode_state(row[0]).attempt if row else 1
    while reads.find_record(db, get_task_key(batch_key, task_id, attempt + 1)):
        attempt += 1
    attempt_key = get_task_key(batch_key, task_id, attempt)
    return find_result(db, attempt_key) or Operation(key=attempt_key)


def read_page(db: sqlite3.Connection, request: ReadBatch) -> BatchPage:
    batch = batch_status.find_batch(db, request.key)
    if batch is None:
        message = f"There is no batch {request.key!r}. See `corral ops`."
        raise CorralError(ErrorCode.KEY_NOT_FOUND, message)
    query = """
        SELECT revision, id, position, state, after_ids, iif(:with_plan, plan, NULL)
        FROM batch_tasks WHERE batch_key = :key AND revision > :after ORDER BY revision LIMIT :limit
    """
    parameters = {"key": batch.key, "after": request.after, "with_plan": request.with_plan}
    rows = db.execute(query, parameters | {"limit": MAX_BATCH_PAGE_TASKS})
    reports: list[TaskReport] = []
    revision, char_count = request.after, 0
    for revision, *columns in rows:  # noqa: B007 - the last one is the cursor
        reports.append(report := _build_report(db, batch, *columns))
        char_count += len(report.prompt or "") + len(report.operation.text or "")
        if char_count > MAX_PAGE_CHARS:
            break
    rows.close()
    group = reads.find_record(db, batch.round_key) or OperationRecord(batch.round_key)
    status = batch_status.build_status(db, batch, with_usage=not request.follow)
    has_descendants = group.ends_children and not status.is_active
    descendants = reads.list_unsettled_descendants(db, group.key) if has_descendants else {}
    operation = apply_batch_status(build_operation(group, descendants), status)
    query = "SELECT task_count FROM batches WHERE key = ?"
    return BatchPage(
        operation=replace(operation, repeated=batch.is_rerun),
        task_count=db.execute(query, (batch.key,)).fetchone()[0],
        jobs=batch.jobs,
        revision=revision,
        more=revision < get_revision(db, batch.key),
        tasks=tuple(reports),
        budget_usd=group.budget_usd,
        deadline=group.deadline,
    )


def _build_report(
    db: sqlite3.Connection,
    batch: BatchRecord,
    task_id: str,
    position: int,
    encoded_state: bytes,
    after_ids: bytes,
    encoded_plan: bytes | None,
) -> TaskReport:
    state = decode_state(encoded_state)
    key = get_task_key(batch.key, task_id, state.attempt)
    result = find_task_result(db, key, state)
    if result and (not state.error or has_succeeded(result)):
        operation = replace(result, repeated=state.is_repeated)
    else:
        operation = _build_unstarted_operation(key, batch.round_key, state)
    keys = []
    for attempt_key in _list_earlier_keys(batch.key, task_id, state.attempt + bool(result)):
        keys += [attempt_key, *(r.key for r in corrections.list_corrections(db, attempt_key))]
    task = decode_plan(encoded_plan).task if encoded_plan else None
    return TaskReport(
        id=task_id,
        index=position,
        stage=state.stage,
        operation=operation,
        history=_list_summaries(db, [other for other in keys if other != operation.key]),
        after=_decode_ids(after_ids),
        is_edited=state.is_edited,
        prompt=task.run.prompt if task else None,
        verify=task.run.verify if task else None,
        base_from=task.base_from if task else None,
    )


def _list_earlier_keys(batch_key: str, task_id: str, attempt: int) -> list[str]:
    return [get_task_key(batch_key, task_id, number) for number in range(1, attempt)]


def _list_summaries(db: sqlite3.Connection, keys: list[str]) -> tuple[Operation, ...]:
    """Return the operations of those of `keys` that are used, without their text."""
    records = filter(None, (reads.find_record(db, key) for key in keys))
    return tuple(_drop_text(build_operation(record, {})) for record in records)


def _drop_text(operation: Operation) -> Operation:
    return replace(operation, text=None, output=None)
