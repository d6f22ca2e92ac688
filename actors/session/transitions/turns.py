"""A turn as its fence sees it: the instruction, input added by Steer or Drive, and the report."""

from msgspec.structs import replace

from corral.actors.providers import ADAPTERS
from corral.actors.providers.adapter import PromptInput
from corral.actors.session import errors
from corral.actors.session.context import SessionContext
from corral.actors.session.messages import AnswerLoaded, Postponed, ReadAnswer
from corral.actors.session.stages import set_completion
from corral.actors.session.state import ActiveTurn, FinishedTurn, SteerRequest
from corral.actors.session.transitions import (
    agent,
    billing,
    checks,
    permission_requests,
    resources,
    stop,
)
from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.replies import ErrorReply
from corral.protocol.api.requests import Drive, ShowAgent
from corral.protocol.messages import keepers
from corral.protocol.messages.base import GATEWAY, STATUS_INDEX, STORE, get_fence_address
from corral.protocol.messages.calls import DeleteEnvironment, DescribeAgents
from corral.protocol.messages.instructions import (
    Abort,
    ExecuteTask,
    Finished,
    Progress,
    Steer,
    Turn,
)
from corral.protocol.storage.records import COMPLETION_BY_REASON, Completion

MAX_FINISHED_STEERS = 64
MAX_BUFFERED_INPUT_BYTES = 16 << 20
_DRIVE_NUMBER_BASE = 1 << 47  # above the number of any phase, so that turn ids stay unique


def handle_turn(
    context: SessionContext, instruction: ExecuteTask, task: Turn, abort: Abort | None
) -> None:
    """Begin a turn, or answer a repeat. An Abort may arrive before the instruction that it ends."""
    turn, finished_turn = context.state.active_turn, context.state.finished_turn
    position = instruction.number, task.index
    if finished_turn and position <= (finished_turn.number, finished_turn.index):
        if position == (finished_turn.number, finished_turn.index):
            _report_turn(context, finished_turn)
        return
    if turn and position < (turn.number, turn.task.index):
        return
    context.prompt = None
    if task.prompt is not None:
        context.prompt = PromptInput(task.prompt, task.expand_prompt, task.attach, task.schema)
    stdin, schema = task.stdin, task.schema and ""
    task = replace(task, prompt=task.prompt and "", stdin=b"", attach=(), schema=schema)
    if turn and position == (turn.number, turn.task.index):
        _handle_repeat(context, turn, task)
    else:
        if turn:
            _discard_turn(context, turn)
        turn = _begin_turn(context, instruction, task)
        turn.buffered_input = stdin
    if abort:
        turn.grace_periods = instruction.grace_periods
        stop.conclude_turn(context, turn, COMPLETION_BY_REASON[abort.reason], force=abort.force)


def advance_turn(context: SessionContext, turn: ActiveTurn) -> None:
    billing.advance_usage(context, turn)
    if turn.unresolved_requests:
        permission_requests.advance_requests(context, turn)
    if not context.adopting:
        if turn.verifying:
            checks.advance_checks(context, turn)
        elif turn.stage == "starting" and not turn.completion:
            agent.advance_launch(context, turn)
    process = context.state.process if context.attached_turn else None
    if turn.completion is None:
        if process and turn.stage == "prompted" and not process.pending_writes and process.pid:
            drop_caller(context, turn)
            _drop_launch_options(turn)
        if turn.task.is_probe and turn.has_model_output:
            turn.task = replace(turn.task, is_probe=False)
            progress = Progress(turn.number, turn_index=turn.task.index, has_model_output=True)
            context.send(get_fence_address(turn.key), progress)
    elif process is None or turn.stage == "over":
        agent.log_turn_end(context, turn)
        if turn.verify_process or (process and turn.ends_process):
            return
        if not checks.ensure_exported(context, turn):
            return
        if not checks.ensure_changes_recorded(context, turn):
            return
        if billing.is_priced(context, turn):
            _finish_turn(context, turn, turn.completion, left_idle=process is not None)
        elif not turn.is_finalizing:
            turn.is_finalizing = True
            context.send_progress(turn)


def drop_caller(context: SessionContext, turn: ActiveTurn) -> None:
    """No other agent will be launched: delete the caller's environment unless --verify needs it."""
    has_verify_started = turn.verify_process and turn.verify_process.start is None
    if turn.task.has_next_attempt or (turn.task.awaits_outage and not turn.verifying):
        return  # a follow-up may launch one, so the fence deletes it
    if not turn.caller_dropped and (has_verify_started or not turn.task.verify):
        turn.caller_dropped = True
        context.send(GATEWAY, DeleteEnvironment(turn.task.caller))


def handle_steer(
    context: SessionContext, instruction: ExecuteTask, task: Steer, abort: Abort | None
) -> None:
    """A rejection is stored too: the fence then queues the prompt, so a repeat must not steer."""
    state, turn, number = context.state, context.state.active_turn, instruction.number
    request = state.steer_requests.get(number)
    if request is None:
        request = state.steer_requests[number] = SteerRequest(instruction.key)
        request.completion = _check_steer(context, number, task, abort)
        if turn and request.completion is None:
            request.turn_number = turn.number
            _send_steer(context, task.prompt, number, instruction.key, task.expand_prompt)
        _evict_steer_requests(context)
    if request.completion:
        _report_steer(context, number, request, request.completion)
    elif turn and abort:
        stop.conclude_turn(context, turn, COMPLETION_BY_REASON[abort.reason], force=abort.force)
    else:
        context.send(get_fence_address(instruction.key), Progress(number))


def handle_drive(context: SessionContext, query: DescribeAgents, drive: Drive) -> None:
    """Pass a user's typed input to a plain command's stdin, or to an agent as a steer."""
    turn, finished_turn = context.state.active_turn, context.state.finished_turn
    queue_head, reply_to = query.queue_heads.get(context.id), query.reply_to
    finished_number = finished_turn.number if finished_turn else 0
    if turn is None and queue_head and queue_head.number > finished_number:
        return context.send(STATUS_INDEX, Postponed(query))
    if reply_to.call not in context.state.recent_calls:
        turn = turn if turn and turn.task.prompt is not None and not turn.completion else None
        if turn and ADAPTERS[turn.task.agent.kind].PLAIN_INPUT:
            error = _drive_command(context, turn, drive)
        else:
            error = _drive_agent(context, drive.text) if drive.text else None
        if error:
            return context.effects.append(reply_to.make_reply(ErrorReply, error))
        context.record_call(reply_to.call)
        if turn:
            turn.driven = True
    context.send(STATUS_INDEX, replace(query, request=ShowAgent(context.id)))


def handle_answer_loaded(context: SessionContext, event: AnswerLoaded) -> None:
    key, report = context.pending_reports.pop(0)
    if not event.log_intact:
        report = replace(report, completion=_revoke_success(report.completion))
    _send_report(context, key, report, event.text)


def handle_answer_lost(context: SessionContext) -> None:
    turn, finished_turn = context.state.active_turn, context.state.finished_turn
    if turn:
        turn.answer_lost = True
    elif finished_turn and finished_turn.completion.delivered:
        finished_turn.completion = _revoke_success(finished_turn.completion)


def _begin_turn(context: SessionContext, instruction: ExecuteTask, task: Turn) -> ActiveTurn:
    state = context.state
    turn = state.active_turn = ActiveTurn(
        instruction.key, instruction.number, task, instruction.grace_periods, active_at=context.now
    )
    # A plain command reports by its exit status, and a slash command may need no model.
    prompt = context.prompt
    is_slash_command = prompt and prompt.expand and prompt.text.lstrip().startswith("/")
    turn.is_empty = not (ADAPTERS[task.agent.kind].PLAIN_INPUT or is_slash_command)
    # A command or a wrapper reports no tool calls.
    turn.is_read_only = turn.is_empty and not ADAPTERS[task.agent.kind].ONE_SHOT
    turn.has_only_edits = turn.is_read_only
    state.idle_s = state.idle_until = context.profile = context.reserved = None
    context.transcript.clear_answer()
    # A live process may have opened a newer conversation than the one in a repeated key's record.
    if not (state.conversation.has_history or state.process):
        state.conversation = task.agent.conversation
        state.adopted = state.conversation.has_history and not state.conversation.is_fork_source
    is_follow_up = state.finished_turn and state.finished_turn.number == turn.number
    if is_follow_up and state.process:  # whatever ends this turn must end that process too
        turn.process_name = state.process.name
    if task.boot != context.boot:  # the checkpoints of that boot may not have been synced
        turn.delivered = task.prompt is not None
        set_completion(turn, errors.get_reboot_completion(turn.delivered))
    elif state.checkpoint_error:
        is_first_turn = state.finished_turn is None  # only that one can have begun before the loss
        turn.delivered = is_first_turn and task.prompt is not None
        set_completion(turn, errors.build_checkpoint_lost(state.checkpoint_error, is_first_turn))
    elif instruction.number < state.stopped_below:
        set_completion(turn, COMPLETION_BY_REASON["stop"])
    elif instruction.number == state.interrupted_number:
        set_completion(turn, COMPLETION_BY_REASON["interrupt"])
    elif state.unaccounted:
        set_completion(turn, errors.STILL_UNACCOUNTED)
    if turn.completion and turn.process_name:
        stop.conclude_turn(context, turn, turn.completion)
    return turn


def _handle_repeat(context: SessionContext, turn: ActiveTurn, task: Turn) -> None:
    if task.is_probe:  # its Progress may have been lost
        turn.task = replace(turn.task, is_probe=True)
    if (task.lease_until or 0) > (turn.task.lease_until or 0):
        turn.task = task
        if context.attached_turn or turn.verify_process:
            context.set_limits(task)
    billing.send_usage(context, turn)
    context.send_progress(turn)


def _drop_launch_options(turn: ActiveTurn) -> None:
    """No other process will be launched, so keep these large values out of every checkpoint."""
    agent = turn.task.agent
    if agent.system_prompt or agent.mcp_config or agent.agent_arg:
        agent = replace(agent, system_prompt=None, mcp_config=None, agent_arg=())
        turn.task = replace(turn.task, agent=agent)


def _discard_turn(context: SessionContext, turn: ActiveTurn) -> None:
    """The journal has the completion of `turn`, but the checkpoint that finished it was lost."""
    if handle := context.agent_handle:
        handle.terminate("kill", context.now)
    if turn.verify_process:
        context.send_to_keepers(keepers.Discard(turn.verify_process.name))
    _finish_steer_requests(context, errors.STEER_UNKNOWN)


def _finish_turn(
    context: SessionContext, turn: ActiveTurn, completion: Completion, left_idle: bool
) -> None:
    state = context.state
    if turn.delivered:
        if not completion.outage or completion.outage.is_prompt_retained:
            state.conversation = replace(state.conversation, has_history=True)
        if turn.answer_lost:
            completion = _revoke_success(completion)
    # If the model has done nothing, a later turn takes a new baseline: others may edit meanwhile.
    has_acted = turn.delivered and (turn.has_model_output or not completion.outage)
    completion = replace(
        completion,
        exit_code=turn.exit_code,
        usage=turn.usage,
        resources=resources.get_total(context, turn),
        model=turn.model,
        delivered=turn.delivered,
        denied=turn.denied,
        left_running=turn.left_running,
        human_intervention=turn.driven,
        baseline=turn.baseline if has_acted else None,
    )
    state.finished_turn = FinishedTurn(
        turn.key, turn.number, completion, left_idle, turn.task.index, turn.notes
    )
    state.write_access = state.find_write_access(context.now) or state.write_access
    state.active_turn = context.prompt = None
    if left_idle and not (completion.feedback and turn.task.has_next_attempt):
        context.set_limits(None)
        idle_s, timeout_s = turn.task.limits.idle_timeout, turn.task.limits.timeout
        state.idle_s = idle_s and min(idle_s, timeout_s or idle_s)
        state.idle_until = state.idle_s and context.now + state.idle_s
    _report_turn(context, state.finished_turn)
    _finish_steer_requests(context, completion)


def _report_turn(context: SessionContext, turn: FinishedTurn) -> None:
    conversation = context.state.conversation
    report = Finished(
        turn.number,
        "turn",
        turn.completion,
        conversation,
        turn.left_idle,
        notes=turn.notes,
        turn_index=turn.index,
    )
    if turn.completion.delivered:
        _report_with_answer(context, turn.key, report)
    else:
        context.send(get_fence_address(turn.key), report)


def _report_with_answer(context: SessionContext, key: str, report: Finished) -> None:
    if (text := context.answer.text) is not None:
        return _send_report(context, key, report, text)
    context.pending_reports.append((key, report))
    # Without `is_finalizing`, the fence's waiters could time out while a long answer is read.
    progress = Progress(
        report.number, report.completion, is_finalizing=True, turn_index=report.turn_index
    )
    context.send(get_fence_address(key), progress)
    log = context.state.log
    context.send(STORE, ReadAnswer(context.id, log.answer_after or 0, log.answer_until))


def _send_report(context: SessionContext, key: str, report: Finished, text: str) -> None:
    completion = replace(report.completion, text=text)
    context.send(get_fence_address(key), replace(report, completion=completion))


def _revoke_success(completion: Completion) -> Completion:
    """A success must not be reported with only a part of its text."""
    if completion.result != "succeeded":
        return completion
    return replace(completion, result=None, error=errors.PROCESS_LOST.error)


def _check_steer(
    context: SessionContext, number: int, task: Steer, abort: Abort | None
) -> Completion | None:
    """Return the completion of a Steer that must not reach the agent."""
    state, process = context.state, context.state.process
    if task.boot != context.boot or number <= state.max_evicted_steer or state.checkpoint_error:
        return replace(errors.STEER_UNKNOWN, delivered=True)
    if abort:
        return COMPLETION_BY_REASON[abort.reason]
    if number < state.stopped_below:
        return COMPLETION_BY_REASON["stop"]
    if process is None or not context.running_turn or process.stop_level:
        return errors.NO_TURN_TO_STEER
    return None if process.adapter.can_steer() else errors.NOT_STEERABLE


def _send_steer(
    context: SessionContext, text: str, number: int, key: str | None, expand: bool = False
) -> None:
    handle, turn, turn_id = context.agent_handle, context.running_turn, context.make_turn_id(number)
    assert handle and turn
    handle.write(context.call_adapter(handle.process.adapter.encode_steer, text, turn_id, expand))
    context.transcript.add_event("steered", key=key, text=text)
    turn.active_at = context.now


def _finish_steer_requests(context: SessionContext, completion: Completion) -> None:
    # A Steer gets no follow-up, and uses nothing of its own.
    completion = replace(completion, outage=None, feedback=None, resources=None)
    for number, request in context.state.steer_requests.items():
        if request.completion is None:
            request.completion = replace(completion, usage=None, model=None, delivered=True)
            _report_steer(context, number, request, request.completion)


def _evict_steer_requests(context: SessionContext) -> None:
    state = context.state
    numbers = sorted(n for n, request in state.steer_requests.items() if request.completion)
    for number in numbers[:-MAX_FINISHED_STEERS]:
        del state.steer_requests[number]
        state.max_evicted_steer = max(state.max_evicted_steer, number)


def _report_steer(
    context: SessionContext, number: int, request: SteerRequest, completion: Completion
) -> None:
    turn, report = context.state.finished_turn, Finished(number, "steer", completion)
    if turn and turn.number == request.turn_number and not context.state.active_turn:
        _report_with_answer(context, request.key, report)
    else:
        context.send(get_fence_address(request.key), report)


def _drive_agent(context: SessionContext, text: str) -> ErrorInfo | None:
    process = context.state.process
    if not (process and context.running_turn and process.adapter.can_steer()) or process.stop_level:
        return errors.NOT_DRIVABLE
    _send_steer(context, text, _DRIVE_NUMBER_BASE + context.allocate_request_number(), None)
    return None


def _drive_command(context: SessionContext, turn: ActiveTurn, drive: Drive) -> ErrorInfo | None:
    handle, data = context.agent_handle, drive.text.encode()
    if turn.stage == "starting":
        if len(turn.buffered_input) > MAX_BUFFERED_INPUT_BYTES:
            return errors.INPUT_BUFFER_FULL
        turn.buffered_input += data
    elif handle is None or handle.process.input_closed or turn.stage != "prompted":
        return errors.INPUT_CLOSED if data else None
    else:
        handle.write(data)
    if data:
        context.transcript.add_event("steered", text=drive.text)
    turn.close_input_at = context.now if drive.end_input else None
    turn.active_at = context.now
    return None
