"""Events from the keepers of the session's processes, and their adoption after a restart.

After a crash the checkpoint is exact. After a reboot it may be stale, as it is never synced, so
work that it lists as not started may have run, and is never started.
"""

from functools import partial
from typing import assert_never

from msgspec.structs import replace

from corral.actors.session import errors
from corral.actors.session.context import AgentHandle, SessionContext
from corral.actors.session.messages import Restored
from corral.actors.session.stages import change_stage, set_completion
from corral.actors.session.state import (
    ActiveTurn,
    AgentProcess,
    AuxiliaryProcess,
    decode_state,
    get_unknown_process_name,
)
from corral.actors.session.transitions import (
    agent,
    auxiliary,
    permission_requests,
    resources,
    stop,
    turns,
)
from corral.protocol.messages import keepers
from corral.protocol.storage.records import COMPLETION_BY_REASON, Completion

# Each daemon crash during a launch uses one attempt, so only a lasting fault should reach this.
MAX_LAUNCHES = 10
# A keeper that does not answer, for example after SIGSTOP, must not block a stop forever.
ADOPTION_TIMEOUT_S = 5.0

KeeperEvent = (
    keepers.Output
    | keepers.TreeStatus
    | keepers.Spawned
    | keepers.Pinned
    | keepers.PinnedFilesChecked
    | keepers.Overflow
    | keepers.ProcessesListed
    | keepers.ResourcesMeasured
    | keepers.TreeExited
)


def handle_keeper_event(context: SessionContext, event: KeeperEvent) -> None:
    handle = context.agent_handle
    if handle and event.process == handle.process.name:
        _handle_agent_event(context, handle, event)
    else:
        for process in context.auxiliary_processes:
            if event.process == process.name:
                _handle_auxiliary_event(context, process, event)
    # One of these ends each replay. If it reports an expiry, later output no longer matters.
    if event.process in context.adopting and isinstance(
        event, keepers.TreeStatus | keepers.TreeExited
    ):
        _mark_adopted(context, event.process, event.written or 0)


def handle_found(context: SessionContext, name: str) -> None:
    # A power failure can lose the count, and a full disk keep old files. No name may be reused.
    context.state.process_count = max(context.state.process_count, keepers.get_process_number(name))
    if not context.needs_keeper_files(name):
        context.send_to_keepers(keepers.Discard(name))


def finalize_agent(context: SessionContext, handle: AgentHandle, event: keepers.TreeExited) -> None:
    """Remove the agent's process from the state, once it and its terminals have exited."""
    state, process, turn = context.state, handle.process, context.attached_turn
    if turn:
        permission_requests.cancel_requests(context, turn)
        if turn.stage == "prompted":
            # After a reboot, the keeper's files cannot prove that the prompt was not delivered.
            is_rebooted = turn.task.boot != context.boot
            turn.delivered = is_rebooted or _is_prompt_accepted(process, turn, event)
        if process.adapter.ONE_SHOT and turn.delivered and event.proof == "empty":
            _handle_one_shot_exit(context, handle, turn, event.exit_code)
    agent.end_unprompted_turn(context, process, COMPLETION_BY_REASON["stop"])
    context.transcript.close_tools()
    context.release_process(process)
    for number in list(process.terminals):
        auxiliary.release_terminal(context, process, number)
    state.process, state.total_cost = None, process.adapter.get_total_cost()
    if state.active_turn and state.unaccounted:
        set_completion(state.active_turn, errors.UNACCOUNTED, overwrite=True)
        stop.conclude_turn(context, state.active_turn, errors.UNACCOUNTED)
    if turn:
        if not (turn.completion or turn.verifying):
            _handle_unexpected_exit(context, process, turn, event)
        if turn.completion:
            set_completion(turn, errors.add_stderr(turn.completion, event.stderr), overwrite=True)
        change_stage(turn, "process_exited" if turn.completion or turn.verifying else "launch_lost")
        turn.process_name = None


def load_state(context: SessionContext, event: Restored) -> None:
    """Without its checkpoint the agent is quarantined, and each process that is Found is killed."""
    if event.error:
        context.state.checkpoint_error = event.error
        context.state.unaccounted = get_unknown_process_name(context.id)
    elif event.state:
        context.state = decode_state(event.state)


def start_adoption(context: SessionContext) -> None:
    """Reconnect to the checkpoint's keepers. One that never sent Spawned ran nothing and exited."""
    process, turn = context.state.process, context.state.active_turn
    context.adopting_until = context.now + ADOPTION_TIMEOUT_S
    if turn and turn.task.boot != context.boot:
        for other in context.auxiliary_processes:
            other.launch_count = MAX_LAUNCHES
        if turn.stage == "starting":
            turn.delivered = turn.task.prompt is not None
            set_completion(turn, errors.get_reboot_completion(turn.delivered))
    if process and process.keeper and not process.exit_event:
        context.adopting.append(process.name)
        is_raw = process.adapter.ONE_SHOT
        context.send_to_keepers(keepers.Adopt(process.name, process.keeper, process.offset, is_raw))
    elif process and not process.exit_event:
        context.state.process = None
        if turn:
            turn.process_name = None
    for other in context.auxiliary_processes:
        if other.keeper:
            context.adopting.append(other.name)
            context.send_to_keepers(keepers.Adopt(other.name, other.keeper, other.offset, raw=True))
        else:
            _handle_auxiliary_exit(context, other, keepers.TreeExited(other.name, "empty", False))


def finish_adoption(context: SessionContext) -> None:
    """The state is up to date now, so deferred requests can be handled."""
    context.adopting.clear()
    agent_process, turn = context.state.process, context.state.active_turn
    if turn:
        turn.active_at = context.now  # the agent may have been waiting for the daemon
    task = turn.task if turn and (context.attached_turn or turn.verify_process) else None
    for process in context.processes:
        if process.keeper and not process.exit_event:
            context.get_handle(process).resend_commands(task)
    if agent_process and turn and turn.stage == "counting":
        context.send_to_keepers(keepers.ListProcesses(agent_process.name, turn.prompted_at))


def _mark_adopted(context: SessionContext, name: str, write_count: int) -> None:
    context.adopting.remove(name)
    for process in context.processes:
        if process.name == name:  # on a full disk, writes are sent without a checkpoint
            process.write_count = max(process.write_count, write_count)
    if not context.adopting:
        finish_adoption(context)


def _handle_agent_event(context: SessionContext, handle: AgentHandle, event: KeeperEvent) -> None:
    process, turn = handle.process, context.attached_turn
    match event:
        case keepers.Output():
            process.offset = event.offset
            handle.confirm_writes(event.written)
            parse_output = partial(process.adapter.parse_output, event.data)
            agent.handle_provider_events(context, handle, parse_output)
            context.send_to_keepers(keepers.AckOutput(process.name, event.offset))
        case keepers.TreeStatus():
            _handle_agent_status(context, handle, turn, event)
        case keepers.Spawned():
            process.keeper = event.keeper
            if turn and not process.stop_level:
                agent.start_agent(context, handle, turn)
        case keepers.Pinned():
            process.pinned = event
        case keepers.PinnedFilesChecked():
            agent.handle_rechecked(context, handle, event)
        case keepers.ResourcesMeasured():
            resources.handle_measured(context, process, event.resources)
        case keepers.Overflow():
            if turn and not turn.verifying:
                stop.conclude_turn(context, turn, errors.LINE_TOO_LONG)
        case keepers.ProcessesListed():
            if turn and turn.stage == "counting":
                terminal_pids = [
                    terminal.pid
                    for terminal in process.terminals.values()
                    if terminal.opened_at >= turn.prompted_at and not terminal.exit_event
                ]
                turn.left_running = (*event.pids, *filter(None, terminal_pids))
                change_stage(turn, "processes_listed")
        case keepers.TreeExited():
            process.exit_event, process.input_closed = event, True
            process.exited = process.exited or (event.exit_code is not None and not event.expired)
            handle.raise_stop_level("terminate", context.now)  # its terminals follow this level
        case _:
            assert_never(event)


def _handle_agent_status(
    context: SessionContext, handle: AgentHandle, turn: ActiveTurn | None, event: keepers.TreeStatus
) -> None:
    process, is_one_shot = handle.process, handle.process.adapter.ONE_SHOT
    process.pid = event.pid
    handle.confirm_writes(event.written)
    if event.exceeded:
        resources.handle_exceeded(context, event.exceeded)
    if turn and turn.launched:
        turns.drop_caller(context, turn)
    if turn and (turn.verifying or (is_one_shot and process.exited)):
        turn = None  # the agent finished in time, so this event cannot fail the turn
    if event.stop_level:
        is_external = not (process.stop_level or event.expired or event.exit_code is not None)
        handle.raise_stop_level(event.stop_level, context.now)
        if turn and is_external:
            stop.conclude_turn(context, turn, errors.KEEPER_SIGNALED)
    process.exited = process.exited or (event.exit_code is not None and not event.expired)
    if turn and event.expired:
        stop.conclude_turn(context, turn, COMPLETION_BY_REASON[event.expired])
    elif event.output_closed and not is_one_shot:
        handle.close_input()
        handle.terminate("ask", context.now)
    elif event.stdin_closed and not (is_one_shot or process.exited):
        if turn and not process.stop_level:
            stop.conclude_turn(context, turn, errors.STDIN_CLOSED)
        handle.terminate("terminate", context.now)  # the level "ask" needs stdin


def _is_prompt_accepted(process: AgentProcess, turn: ActiveTurn, event: keepers.TreeExited) -> bool:
    may_be_written = event.written is None or event.written >= turn.prompt_write_number
    return event.started and (may_be_written or process.adapter.PLAIN_INPUT)


def _handle_one_shot_exit(
    context: SessionContext, handle: AgentHandle, turn: ActiveTurn, exit_code: int | None
) -> None:
    """Pass `exit_code` to a one-shot adapter, which derives the turn's result from it."""
    turn.exit_code = exit_code
    if exit_code is not None:
        handle_exit = partial(handle.process.adapter.handle_exit, exit_code)
        agent.handle_provider_events(context, handle, handle_exit)
        if context.adapter_failure:
            set_completion(turn, context.adapter_failure)
            context.adapter_failure = None


def _handle_unexpected_exit(
    context: SessionContext, process: AgentProcess, turn: ActiveTurn, event: keepers.TreeExited
) -> None:
    """Set the completion of `turn`, unless nothing has run and another launch may be tried."""
    is_one_shot = process.adapter.ONE_SHOT
    has_exit_record = is_one_shot and event.proof == "empty" and event.started
    has_run = turn.delivered or (turn.launched and event.started)
    completion: Completion
    if turn.task.boot != context.boot and not has_exit_record:
        completion = errors.PROCESS_LOST
    elif (
        event.expired and (turn.launched or turn.delivered) and not (is_one_shot and process.exited)
    ):
        completion = COMPLETION_BY_REASON[event.expired]
    elif turn.delivered and event.proof != "empty":
        completion = errors.PROCESS_LOST if event.proof == "lost" else errors.KEEPER_KILLED
    elif has_run or event.problem or turn.launch_count >= MAX_LAUNCHES:
        turn.exit_code = event.exit_code
        completion = errors.build_exit_failure(event, turn.delivered, is_one_shot)
    else:
        return
    set_completion(turn, completion)


def _handle_auxiliary_event(
    context: SessionContext, process: AuxiliaryProcess, event: KeeperEvent
) -> None:
    """After adoption, a keeper repeats the events of a terminal that has already exited."""
    handle, turn = context.get_handle(process), context.state.active_turn
    match event:
        case keepers.Output():
            auxiliary.handle_output(context, process, event)
        case keepers.Spawned():
            if not process.exit_event:
                process.keeper = event.keeper
                if process.start and not process.stop_level:
                    context.send_to_keepers(process.start)
                    peers = [other for other in context.processes if other is not process]
                    handle.share_limits(turn.task if turn else None, peers)
                    handle.close_input()
        case keepers.TreeStatus():
            if not process.exit_event:
                process.pid, process.start = event.pid, None
                if event.exceeded:
                    resources.handle_exceeded(context, event.exceeded)
                if event.stop_level:
                    handle.raise_stop_level(event.stop_level, context.now)
                if event.stop_level == "ask":  # a limit has expired, and a command cannot be asked
                    handle.terminate("terminate", context.now)
            if turn and process is turn.verify_process:
                turns.drop_caller(context, turn)
        case keepers.ResourcesMeasured():
            resources.handle_measured(context, process, event.resources)
        case keepers.TreeExited():
            _handle_auxiliary_exit(context, process, event)
        case (
            keepers.Pinned()
            | keepers.PinnedFilesChecked()
            | keepers.Overflow()
            | keepers.ProcessesListed()
        ):
            pass  # these concern only the agent's process
        case _:
            assert_never(event)


def _handle_auxiliary_exit(
    context: SessionContext, process: AuxiliaryProcess, event: keepers.TreeExited
) -> None:
    """Record the exit or, if the command has certainly not run, launch it again."""
    if process.exit_event:
        return
    if event.started or event.problem or process.stop_level or process.launch_count >= MAX_LAUNCHES:
        process.exit_event, process.start = replace(event, stderr=""), None
        process.quarantined, process.quarantine_at = False, None
        return
    assert process.start
    context.send_to_keepers(keepers.Discard(process.name))
    process.name, process.keeper = context.allocate_process_name(), None
    process.start = replace(process.start, process=process.name)
    process.input_closed = process.has_limits = False
    process.launch_count += 1
    context.send_to_keepers(keepers.Spawn(process.name, raw=True))
