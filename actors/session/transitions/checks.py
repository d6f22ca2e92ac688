"""The checks of a turn: --schema, --require-changes and --verify. The first failure ends it.

They run one at a time, and each pass is checkpointed. A built-in check changes nothing in the
workspace, so after a crash it is requested again. --verify runs under a keeper, at most once.
"""

from msgspec.structs import replace

from corral.actors.providers.adapter import PromptInput, ProviderAdapter
from corral.actors.session import errors
from corral.actors.session.check_messages import CHECKS, BuiltInCheck, CheckFinished, RunCheck
from corral.actors.session.context import SessionContext
from corral.actors.session.messages import ReadAnswer
from corral.actors.session.stages import set_completion
from corral.actors.session.state import ActiveTurn
from corral.actors.session.transitions import auxiliary, billing, stop
from corral.protocol.messages.base import STORE
from corral.protocol.messages.instructions import Turn
from corral.protocol.storage.records import COMPLETION_BY_REASON, SUCCESS, Completion

_SCHEMA_INSTRUCTION = (
    "Your final message must be one JSON value, with no other text, that fits this JSON Schema:"
)


def has_checks(task: Turn) -> bool:
    return task.schema is not None or bool(task.require_changes or task.verify)


def add_schema(prompt: PromptInput, adapter: ProviderAdapter) -> PromptInput:
    """Put the schema in the text of `prompt`, unless the agent's protocol takes it."""
    if prompt.schema is None or adapter.can_enforce_schema(prompt.schema):
        return prompt
    text = f"{prompt.text}\n\n{_SCHEMA_INSTRUCTION}\n{prompt.schema}"
    return replace(prompt, text=text, schema=None)


def ensure_prepared(context: SessionContext, turn: ActiveTurn) -> bool:
    """Before the launch: return whether the schema is known to be valid and the baseline saved."""
    return (
        _ensure_synchronized(context, turn, "import")
        and _has_schema_text(context, turn)
        and _ensure_passed(context, turn, "schema", "baseline")
    )


def advance_checks(context: SessionContext, turn: ActiveTurn) -> None:
    """After the agent has succeeded: run the checks, the cheapest first."""
    process, task = turn.verify_process, turn.task
    if process and process.exit_event:
        auxiliary.finish_verify(context, turn, process, process.exit_event)
    elif process or turn.completion:
        return
    elif task.boot != context.boot:  # --verify may have run, and the agent's files may be lost
        stop.conclude_turn(context, turn, errors.PROCESS_LOST)
    elif context.is_past_deadline(turn):
        stop.conclude_turn(context, turn, COMPLETION_BY_REASON["deadline"])
    elif billing.is_priced(context, turn) and billing.is_cost_missing(turn):
        stop.conclude_turn(context, turn, errors.NO_USAGE, ends_process=not task.keep)
    elif not _ensure_results_checked(context, turn):
        return
    elif task.verify:
        # The command may commit too.
        turn.passed_checks = tuple(check for check in turn.passed_checks if check != "export")
        auxiliary.start_verify(context, turn)
    else:
        stop.conclude_turn(context, turn, SUCCESS, ends_process=not task.keep)


def ensure_exported(context: SessionContext, turn: ActiveTurn) -> bool:
    """Return whether the commits of a sandboxed turn are in the real repository."""
    return not turn.delivered or _ensure_synchronized(context, turn, "export")


def ensure_changes_recorded(context: SessionContext, turn: ActiveTurn) -> bool:
    """After an outage, record the agent's changes, so that those made during the wait do not count.

    It is requested only once, so that a cancel ends it.
    """
    completion = turn.completion
    if not (completion and turn.baseline and (turn.has_model_output or turn.task.baseline)):
        return True
    if not (completion.outage or (completion.result == "failed" and not turn.delivered)):
        return True  # no repeat can continue it
    if "changes" not in turn.passed_checks:
        turn.passed_checks += ("changes",)
        _request_check(context, turn, "changes")
    return context.running_check is None


def handle_check_finished(context: SessionContext, event: CheckFinished) -> None:
    turn, request = context.state.active_turn, context.running_check
    if not (turn and request and request.number == event.number):
        return
    context.running_check, turn.active_at = None, context.now
    turn.notes += tuple(note for note in event.notes if note not in turn.notes)
    if turn.completion:  # see `ensure_exported` and `ensure_changes_recorded`
        if request.check == "export":
            _finish_export(turn, turn.completion, event.failure)
        return
    if event.failure:
        stop.conclude_turn(context, turn, event.failure, ends_process=not turn.task.keep)
    else:
        turn.passed_checks += (request.check,)
        turn.baseline = event.baseline or turn.baseline
        turn.protection_stamp = event.protection_stamp or turn.protection_stamp


def _ensure_results_checked(context: SessionContext, turn: ActiveTurn) -> bool:
    # --require-changes reads the real HEAD, and --verify must not see refs that the agent moved.
    if (turn.task.require_changes or turn.task.verify) and not ensure_exported(context, turn):
        return False
    return _ensure_passed(context, turn, "answer", "changes")


def _finish_export(turn: ActiveTurn, completion: Completion, failure: Completion | None) -> None:
    turn.passed_checks += ("export",)
    if failure and (completion.result == "succeeded" or completion.feedback):
        set_completion(turn, failure, overwrite=True)
    elif failure and failure.error and failure != completion:
        turn.notes += (failure.error.message,)


def _ensure_synchronized(context: SessionContext, turn: ActiveTurn, step: BuiltInCheck) -> bool:
    if turn.task.agent.sandbox is None or step in turn.passed_checks:
        return True
    if context.running_check is None:
        _request_check(context, turn, step)
    return False


def _has_schema_text(context: SessionContext, turn: ActiveTurn) -> bool:
    """It is not checkpointed. After a restart, the fence's repeated instruction brings it."""
    return turn.task.schema is None or context.schema is not None


def _ensure_passed(
    context: SessionContext,
    turn: ActiveTurn,
    schema_check: BuiltInCheck,
    changes_check: BuiltInCheck,
) -> bool:
    """Return whether those that the task needs have passed. If not, CheckFinished will follow."""
    for check, option in (
        (schema_check, turn.task.schema is not None),
        (changes_check, turn.task.require_changes),
    ):
        if option and check not in turn.passed_checks:
            is_ready = check != schema_check or _has_schema_text(context, turn)
            if is_ready and context.running_check is None:
                _request_check(context, turn, check)
            return False
    return True


def _request_check(context: SessionContext, turn: ActiveTurn, check: BuiltInCheck) -> None:
    task, log, answer = turn.task, context.state.log, context.answer.text
    saved_baseline = turn.baseline or task.baseline
    baseline = saved_baseline or f"{context.id}/baseline-{turn.number}-{task.index}"
    number = context.allocate_request_number()
    request = RunCheck(context.id, number, check, task.agent.cwd, context.schema or "", baseline)
    request = replace(
        request,
        is_baseline_saved=bool(saved_baseline),
        has_only_edits=turn.has_only_edits,
        edited_paths=turn.edited_paths,
    )
    if task.agent.sandbox:
        request = replace(request, caller=task.caller, prompted_at=turn.prompted_at)
    context.running_check = request
    if check != "answer":
        context.send(CHECKS, request)
    elif answer is None:
        context.send(
            STORE, ReadAnswer(context.id, log.answer_after or 0, log.answer_until, request)
        )
    else:
        context.send(CHECKS, replace(request, answer=answer))
