"""The `corrections` table: the prompts that a batch task's agent got after its attempt failed."""

import sqlite3

import msgspec

from corral.protocol.api.errors import ErrorCode
from corral.protocol.messages.journal import FailedTask
from corral.protocol.storage.batches import TaskPlan
from corral.protocol.storage.records import OperationRecord, Phase

_decode_record = msgspec.json.Decoder(OperationRecord).decode

_SELECT_FAILED_TASK = """
    SELECT record, plan FROM operations INDEXED BY failed_children
    CROSS JOIN batch_tasks ON attempt_key = key
    WHERE failure IS NOT NULL AND parent IS NOT NULL
    AND json_extract(CAST(record AS TEXT), '$.phases[0].agent.id') = ?
"""


def find_failed_task(db: sqlite3.Connection, agent_id: str) -> FailedTask | None:
    """Return the task that a prompt to the agent would correct, if there is one."""
    if not (row := db.execute(_SELECT_FAILED_TASK, (agent_id,)).fetchone()):
        return None
    attempt, task = _decode_record(row[0]), msgspec.json.decode(row[1], type=TaskPlan).task
    phases = [attempt.phases[0], *map(_get_phase, list_corrections(db, attempt.key))]
    if any(phase.merged_commit and _has_passed(phase) for phase in phases[1:]):
        return None
    completions = [phase.completion for phase in phases if phase.completion]
    error_codes = {completion.error.code for completion in completions if completion.error}
    baselines = (completion.baseline for completion in completions if completion.baseline)
    return FailedTask(
        task.id,
        attempt.key,
        attempt.parent,
        task.run.verify,
        task.run.schema,
        task.run.require_changes,
        task.run.commit,
        task.run.merge_into,
        task.run.attempts or 1,
        phases[0].prompt_excerpt,
        env_digest=None if task.environment_index is None else phases[0].env_digest,
        # A turn fails to start if its baseline has been pruned. The next one then takes its own.
        baseline=None if ErrorCode.START_FAILED in error_codes else next(baselines, None),
        has_merge_conflict=ErrorCode.MERGE_CONFLICT in error_codes,
    )


def store_correction(db: sqlite3.Connection, record: OperationRecord) -> None:
    db.execute("REPLACE INTO corrections VALUES (?, ?)", (record.key, record.corrects))


def list_corrections(db: sqlite3.Connection, attempt_key: str) -> list[OperationRecord]:
    """Return them in the order in which the agent ran them."""
    query = "SELECT record FROM corrections JOIN operations USING (key) WHERE attempt_key = ?"
    records = (_decode_record(encoded) for (encoded,) in db.execute(query, (attempt_key,)))
    corrections = [record for record in records if any(p.correction for p in record.phases)]
    return sorted(corrections, key=lambda record: _get_phase(record).number)


def find_passed_correction(db: sqlite3.Connection, attempt_key: str) -> OperationRecord | None:
    """Return the correction that makes the attempt's task stand as succeeded, if there is one.

    It has passed the task's checks, and either its work is merged or no later turn has begun.
    """
    passed = None
    for record in list_corrections(db, attempt_key):
        phase = _get_phase(record)
        if phase.completion and phase.completion.did_nothing:
            continue
        passed = record if _has_passed(phase) else None
        if passed and phase.merged_commit:
            return passed
    if passed is None:
        return None
    # After an outage, a rerun may have continued the attempt behind the correction.
    row = db.execute("SELECT record FROM operations WHERE key = ?", (attempt_key,)).fetchone()
    return passed if _decode_record(row[0]).phases[0].number < _get_phase(passed).number else None


def _get_phase(record: OperationRecord) -> Phase:
    return next(phase for phase in record.phases if phase.correction)


def _has_passed(phase: Phase) -> bool:
    assert phase.correction
    result = phase.completion.result if phase.completion else None
    return result == "succeeded" and phase.correction.has_task_checks
