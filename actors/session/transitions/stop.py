"""Ends turns and stops processes. The session starts a stop escalation, and the keeper times it."""

from typing import assert_never

from msgspec.structs import replace

from corral.actors.providers import ADAPTERS
from corral.actors.session import errors
from corral.actors.session.context import AgentHandle, SessionContext
from corral.actors.session.stages import set_completion
from corral.actors.session.state import ActiveTurn, StopRequest, SupervisedProcess
from corral.actors.session.transitions import permission_requests
from corral.protocol.messages import keepers
from corral.protocol.messages.base import get_fence_address
from corral.protocol.messages.instructions import (
    ExecuteTask,
    Finished,
    IdleTimeoutExpired,
    StopTask,
    SuspendAgent,
)
from corral.protocol.messages.workspaces import IdleAgentStopped, StopIdleAgent
from corral.protocol.storage.records import COMPLETION_BY_REASON, SUCCESS, Completion

# Some agents drop an interrupt that directly follows the prompt.
INTERRUPT_RETRY_S = 0.25
MAX_RECENT_INTERRUPTS = 64


def conclude_turn(
    context: SessionContext,
    turn: ActiveTurn,
    completion: Completion,
    ends_process: bool = True,
    force: bool = False,
) -> None:
    """Set the turn's completion and stop its processes. A later call can only escalate the stop."""
    is_first = turn.completion is None
    if completion.feedback and ADAPTERS[turn.task.agent.kind].ONE_SHOT:
        completion = replace(completion, feedback=None)  # there is no conversation to continue
    set_completion(turn, completion)
    handle, verify_process = context.agent_handle, turn.verify_process
    if is_first and completion.feedback and turn.task.has_next_attempt:
        ends_process = False  # some agents cannot resume a conversation in a new process
    elif is_first and completion.outage and turn.task.awaits_outage:
        can_resume = handle is None or handle.process.adapter.can_resume()
        ends_process = ends_process or can_resume or turn.task.has_fallback
    context.stop_check()
    if ends_process and handle and context.attached_turn:
        turn.ends_process = True
        handle.process.grace_periods = turn.grace_periods
        stop_agent(context, handle, force)
    if verify_process and not verify_process.exit_event:
        verify_process.grace_periods = turn.grace_periods
        context.get_handle(verify_process).terminate("kill" if force else "terminate", context.now)
    if is_first and (
        verify_process or (handle and (turn.ends_process or turn.stage == "prompted"))
    ):
        context.send_progress(turn)


def stop_agent(context: SessionContext, handle: AgentHandle, force: bool = False) -> None:
    """Start the stop escalation at the lowest level that can work."""
    process, turn = handle.process, context.attached_turn
    can_ask = process.ready and not process.adapter.ONE_SHOT
    if can_ask and turn and turn.stage == "prompted":
        send_interrupt(context, handle, turn)
    elif not process.adapter.PLAIN_INPUT:  # a plain command would proceed at end of input
        handle.close_input()  # an idle agent can then save its conversation
        if can_ask and not process.adapter.exits_at_end_of_input():
            can_ask = False
            _extend_sigterm_grace(handle, context.now)
    handle.terminate("kill" if force else "ask" if can_ask else "terminate", context.now)


def fail_agent(context: SessionContext, completion: Completion) -> None:
    """Stop a faulty agent process. The turn that uses it, if any, gets `completion`."""
    if turn := context.attached_turn:
        conclude_turn(context, turn, completion)
    elif handle := context.agent_handle:
        stop_agent(context, handle)


def send_interrupt(context: SessionContext, handle: AgentHandle, turn: ActiveTurn) -> None:
    if turn.resend_interrupt_at is None or context.now >= turn.resend_interrupt_at:
        turn.resend_interrupt_at = context.now + INTERRUPT_RETRY_S
        handle.write(context.call_adapter(handle.process.adapter.encode_interrupt))
        permission_requests.cancel_requests(context, turn)


def handle_stop_task(context: SessionContext, instruction: ExecuteTask, task: StopTask) -> None:
    """End work with a lower number than `instruction`, and record what the reply must wait for."""
    state, number = context.state, instruction.number
    turn = state.active_turn if state.active_turn and state.active_turn.number < number else None
    latest_turn = state.active_turn or state.finished_turn
    handle = context.agent_handle if latest_turn is None or latest_turn.number < number else None
    match task.kind:
        case "interrupt":
            turn, handle = _handle_interrupt(context, instruction, task.force, turn, handle), None
        case "release":
            turn = None
            if state.active_turn or (latest_turn and latest_turn.key != instruction.key):
                handle = None
        case "absolve":
            if state.unaccounted:
                context.send_to_keepers(keepers.Discard(state.unaccounted))
                state.unaccounted = state.checkpoint_error = None
            turn = handle = None
        case "stop" | "archive":
            state.stopped_below = max(state.stopped_below, number)
            if turn:
                turn.grace_periods = instruction.grace_periods
                conclude_turn(context, turn, COMPLETION_BY_REASON["stop"], force=task.force)
            elif state.active_turn and not state.active_turn.process_name:
                handle = context.agent_handle  # a later turn is waiting for this process to exit
        case _:
            assert_never(task.kind)
    if handle:
        handle.process.grace_periods = instruction.grace_periods
        stop_agent(context, handle, task.force)
    if all(request.number != number for request in state.stop_requests):
        turn_number, name = turn.number if turn else 0, handle.process.name if handle else None
        state.stop_requests.append(
            StopRequest(instruction.key, number, task.kind, turn_number, name)
        )


def advance_stop_requests(context: SessionContext) -> None:
    """Reply to each StopTask whose turn has finished and whose process has exited."""
    state = context.state
    turn, process = state.active_turn, state.process
    for request in list(state.stop_requests):
        awaits_turn = turn and turn.number == request.turn_number
        if not (awaits_turn or (process and process.name == request.process_name)):
            state.stop_requests.remove(request)
            completion = _build_stop_completion(context, request)
            if idle_stop := request.idle_stop:
                reply = IdleAgentStopped(context.id, idle_stop.revision, error=completion.error)
                context.send(idle_stop.requester, reply)
            else:
                report = Finished(request.number, "halt", completion)
                context.send(get_fence_address(request.key), report)


def handle_stop_idle_agent(context: SessionContext, request: StopIdleAgent) -> None:
    state, handle = context.state, context.agent_handle
    if state.active_turn or (handle and handle.process.unprompted_turn):
        reply = IdleAgentStopped(context.id, request.revision, is_busy=True)
        return context.send(request.requester, reply)
    if handle:
        stop_agent(context, handle)
    stop_request = StopRequest("", 0, "stop", 0, handle.process.name if handle else None, request)
    if stop_request not in state.stop_requests:
        state.stop_requests.append(stop_request)


def handle_suspend_agent(context: SessionContext, request: SuspendAgent) -> None:
    state, handle = context.state, context.agent_handle
    if handle is None or state.active_turn or handle.process.unprompted_turn:
        return
    is_outdated = state.finished_turn and state.finished_turn.number >= request.number
    if not is_outdated and handle.process.adapter.can_resume():
        stop_agent(context, handle)


def handle_idle_timeout(context: SessionContext, handle: AgentHandle) -> None:
    state = context.state
    assert state.finished_turn
    state.idle_s = state.idle_until = None
    stop_agent(context, handle)
    context.send(get_fence_address(state.finished_turn.key), IdleTimeoutExpired())


def handle_interrupt_timeout(
    context: SessionContext, handle: AgentHandle, turn: ActiveTurn
) -> None:
    turn.ends_process = True
    handle.terminate("terminate", context.now)


def handle_permission_timeout(context: SessionContext, turn: ActiveTurn, request_id: str) -> None:
    title, timeout_s = turn.pending_requests[request_id].title, turn.task.limits.permission_timeout
    permission_requests.answer_request(context, turn, request_id, False)
    conclude_turn(context, turn, errors.build_permission_timeout(title, timeout_s))


def quarantine_process(context: SessionContext, process: SupervisedProcess) -> None:
    """The stop escalation has run out, and `process` has not exited."""
    process.quarantined = True
    turn = context.state.active_turn
    if turn and (context.attached_turn or turn.verify_process):
        context.send_progress(turn)


def _handle_interrupt(
    context: SessionContext,
    instruction: ExecuteTask,
    force: bool,
    turn: ActiveTurn | None,
    handle: AgentHandle | None,
) -> ActiveTurn | None:
    """Return the turn that must finish before the interrupt is answered."""
    state, number = context.state, instruction.number
    if number not in state.recent_interrupts:
        state.recent_interrupts = (*state.recent_interrupts[1 - MAX_RECENT_INTERRUPTS :], number)
        latest_turn = state.active_turn or state.finished_turn
        if latest_turn and latest_turn.number < number:
            state.interrupted_number = latest_turn.number
    elif not (force and turn and any(r.turn_number == turn.number for r in state.stop_requests)):
        return None  # a repeat must not interrupt the next turn
    if turn and force:
        conclude_turn(context, turn, COMPLETION_BY_REASON["interrupt"], force=True)
    elif turn:
        if not turn.completion:
            completion = COMPLETION_BY_REASON["interrupt"]
            interrupt_turn(context, turn, completion, instruction.grace_periods.interrupt_s)
    elif handle and handle.process.unprompted_turn:
        handle.write(context.call_adapter(handle.process.adapter.encode_interrupt))
    return turn


def interrupt_turn(
    context: SessionContext, turn: ActiveTurn, completion: Completion, grace_s: float
) -> None:
    """End `turn` with `completion`, and keep the agent's process if its task allows that."""
    handle = context.agent_handle
    keeps_process = handle is not None and turn.task.keep and not handle.process.adapter.ONE_SHOT
    if turn.verifying:
        conclude_turn(context, turn, completion, ends_process=not keeps_process)
    elif handle and keeps_process and turn.stage == "prompted":
        # The session times this level itself: a keeper's escalation could not be called off.
        turn.interrupt_until = context.now + grace_s
        conclude_turn(context, turn, completion, ends_process=False)
        send_interrupt(context, handle, turn)
    else:
        conclude_turn(context, turn, completion)


def _extend_sigterm_grace(handle: AgentHandle, now: float) -> None:
    """This agent saves its conversation on SIGTERM, which so gets the grace period of "ask" too."""
    process, grace_periods = handle.process, handle.process.grace_periods
    handle.raise_stop_level("ask", now)
    remaining_s = (process.quarantine_at or now) - now - grace_periods.kill_s
    terminate_s = max(remaining_s, grace_periods.terminate_s)
    process.grace_periods = replace(grace_periods, terminate_s=terminate_s)


def _build_stop_completion(context: SessionContext, request: StopRequest) -> Completion:
    state, is_archive = context.state, request.kind == "archive"
    # `corral resolve` could not carry out an archive, so that fails, and runs again when repeated.
    if state.checkpoint_error and request.kind != "interrupt":
        return errors.build_checkpoint_lost(state.checkpoint_error, is_unknown=not is_archive)
    if state.unaccounted and request.kind != "interrupt":
        return errors.STILL_UNACCOUNTED if is_archive else errors.UNACCOUNTED
    if state.finished_turn and state.finished_turn.number == request.turn_number:
        return Completion("succeeded", left_running=state.finished_turn.completion.left_running)
    return SUCCESS
