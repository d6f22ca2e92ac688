"""Converts a stored OperationRecord to the Operation that clients see."""

import contextlib
from collections.abc import Mapping
from functools import reduce
from typing import Any

import msgspec
from msgspec.structs import replace

from corral.protocol.api.codec import is_shallow
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.results import Operation, Outcome, Resources, Usage
from corral.protocol.storage.records import (
    COMPLETION_BY_REASON,
    Completion,
    OperationRecord,
    Phase,
    State,
    add_resources,
)
lazy from corral.protocol.api.json_schema import parse_answer

_INTERNAL_KINDS = ("release", "absolve")
# They follow --schema.
_LATER_CHECK_CODES = (ErrorCode.NO_CHANGES, ErrorCode.VERIFY_FAILED, ErrorCode.MERGE_CONFLICT)
_NO_USAGE = Usage()
_UNDECIDED = Completion(None)


def build_operation(
    record: OperationRecord,
    descendants: Mapping[str, State],
    expected_completion: Completion | None = None,
) -> Operation:
    """`descendants` are the unsettled keys that must end with this one.

    `expected_completion` is how the current phase will end once its processes have exited.
    """
    phases = [phase for phase in record.phases if phase.kind not in _INTERNAL_KINDS]
    completions = [
        phase.completion or _predict_completion(phase, expected_completion) for phase in phases
    ] or [COMPLETION_BY_REASON[record.fence] if record.fence else _UNDECIDED]
    unsuccessful = (completion for completion in completions if completion.result != "succeeded")
    decisive = next(unsuccessful, completions[-1])
    turn = next((completion for completion in completions if completion.delivered), decisive)
    outcome, unknown_cause = _get_outcome(record, descendants)
    resources = reduce(add_resources, [completion.resources for completion in completions])
    last = phases[-1] if phases else None
    target = last.target if last and not last.agent_removed else None
    is_worktree_removed = last and last.agent_removed and last.makes_worktree
    return Operation(
        key=record.key,
        outcome=outcome,
        result=decisive.result,
        error=unknown_cause or decisive.error,
        agent_id=(last.agent_id or None) if last and target else None,
        workspace_id=(target.workspace_id or None) if target else None,
        cwd=(last.target.cwd or None) if last and not is_worktree_removed else record.cwd,
        branch=target.branch if target else None,
        parent=record.parent,
        text=turn.text,
        output=_parse_output(turn, phases),
        exit_code=turn.exit_code,
        usage=turn.usage or _NO_USAGE,
        delivered=turn.delivered or _is_prompt_in_flight(record.current_phase),
        denied=turn.denied,
        human_intervention=turn.human_intervention,
        phases=tuple(phase.kind for phase in phases),
        fenced=record.fence is not None,
        started_at=record.started_at,
        ended_at=None if outcome == "pending" else record.ended_at,
        start_commit=next(
            (phase.start_commit for phase in phases if phase.start_commit), record.start_commit
        ),
        end_commit=last.end_commit if last else None,
        worktree_archived=bool(last and last.worktree_archived),
        notes=tuple(note for phase in phases for note in phase.notes),
        left_running=turn.left_running,
        host=last.host if last else None,
        attempt_count=max(map(_count_attempts, phases), default=0),
        provider=(last.agent.provider or None) if last and last.agent else None,
        resources=resources or Resources(),
        merged_commit=record.merged_commit,
        corrects=record.corrects,
        retry_at=record.current_phase.retry_at if record.current_phase else None,
    )


def get_failure(record: OperationRecord) -> str | None:
    """The result of a `record` whose requests are done: None for a success, and "" for none."""
    has_request = False
    for phase in record.phases:
        if phase.kind not in _INTERNAL_KINDS:
            if phase.completion is None or phase.completion.result != "succeeded":
                return phase.completion.result if phase.completion else None
            has_request = True
    if has_request:
        return None
    return COMPLETION_BY_REASON[record.fence].result if record.fence else ""


def _count_attempts(phase: Phase) -> int:
    if phase.kind not in ("run", "send", "merge"):
        return 0
    if _is_prompt_in_flight(phase):
        return phase.follow_up.failed_check_count + 1
    completion = phase.completion or phase.deferred_completion or phase.follow_up.completion
    return max(completion.attempt_count, int(completion.delivered)) if completion else 0


def _predict_completion(phase: Phase, expected_completion: Completion | None) -> Completion:
    """Return what is already certain about a phase that is not done."""
    if deferred := phase.deferred_completion:
        # A success is not shown before its `--archive` has finished.
        return replace(deferred, result=None) if phase.steps == ("shelve",) else deferred
    completion = expected_completion or _UNDECIDED
    if phase.abort_reason:
        completion = COMPLETION_BY_REASON[phase.abort_reason]
    elif phase.outage_wait and phase.retry_at:
        completion = Completion(None, phase.outage_wait.error)
    if earlier := phase.follow_up.completion:
        return replace(
            completion,
            usage=earlier.usage,
            delivered=earlier.delivered,
            resources=earlier.resources,
        )
    return completion


def _get_outcome(
    record: OperationRecord, descendants: Mapping[str, State]
) -> tuple[Outcome, ErrorInfo | None]:
    states = {record.state, *descendants.values()}
    if "working" in states or "open" in states:
        return "pending", None
    for phase in record.phases:
        if phase.completion and phase.completion.result is None:
            return "unknown", phase.completion.error
    for key in descendants:
        message = f"The outcome of its child {key!r} is unknown. Check that, then resolve it."
        return "unknown", ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, message)
    return "settled", None


def _is_prompt_in_flight(phase: Phase | None) -> bool:
    if phase is None or phase.kind == "create" or phase.stage != "working":
        return False
    return phase.steps[:1] in (("turn",), ("steer",))


def _parse_output(turn: Completion, phases: list[Phase]) -> Any:
    """Under a schema, only an answer that has passed its check is an output."""
    if not any(phase.has_schema for phase in phases):
        return _parse_json_object(turn.text)
    if turn.result == "succeeded" or (turn.error and turn.error.code in _LATER_CHECK_CODES):
        with contextlib.suppress(ValueError):
            return parse_answer(turn.text or "")
    return None


def _parse_json_object(text: str | None) -> dict[str, Any] | None:
    if not text or not text.lstrip().startswith("{"):
        return None
    try:
        value: dict[str, Any] = msgspec.json.decode(text)
    except msgspec.DecodeError, RecursionError:
        return None
    return value if is_shallow(value) else None
