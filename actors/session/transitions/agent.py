"""The protocol with the agent's process: launch, handshake, prompt and provider events."""

from collections.abc import Callable, Iterable, Iterator
from typing import assert_never
lazy from datetime import UTC, datetime

from msgspec.structs import replace

from corral.actors.providers import ADAPTERS, delegation, events, services
from corral.actors.providers.adapter import Profile, PromptInput, Setup
from corral.actors.providers.errors import build_outage
from corral.actors.providers.events import ProviderEvent, TextChunk
from corral.actors.providers.project_settings import check_project_settings
from corral.actors.session import errors
from corral.actors.session.context import AgentHandle, SessionContext
from corral.actors.session.messages import (
    SETTINGS,
    WORKSPACE_FILES,
    CheckHistory,
    ConversationReserved,
    GetProfile,
    HistoryChecked,
    ProfileLoaded,
    ReserveConversation,
)
from corral.actors.session.stages import change_stage, set_completion
from corral.actors.session.state import ActiveTurn, AgentProcess, Tool
from corral.actors.session.transitions import (
    auxiliary,
    billing,
    checks,
    outages,
    permission_requests,
    resources,
    stop,
    writes,
)
from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.mcp_servers import list_required_variables
from corral.protocol.messages import keepers
from corral.protocol.messages.base import KEEPERS, STATUS_INDEX
from corral.protocol.storage.records import (
    COMPLETION_BY_REASON,
    QUARANTINED,
    SUCCESS,
    Completion,
    Conversation,
)
lazy from corral.actors.providers.options import check_options

# If the protocol does not mark the end of an unprompted turn, this much inactivity ends it.
UNPROMPTED_TURN_TIMEOUT_S = 1.0
# A pipe cannot be reopened, so a Drive request gets this long before an `exec` reads end of file.
DRIVE_WAIT_S = 0.1


def advance_launch(context: SessionContext, turn: ActiveTurn) -> None:
    """Take the next step of the stage "starting"."""
    handle = context.agent_handle
    needs_settings = (handle is None or turn.task.budgeted) and not turn.process_name
    if context.is_past_deadline(turn):
        stop.conclude_turn(context, turn, COMPLETION_BY_REASON["deadline"])
    elif not checks.ensure_prepared(context, turn) or (
        needs_settings and not _ensure_settings(context, turn)
    ):
        return
    elif handle is None:
        assert context.profile
        _spawn_agent(context, turn, context.profile)
    elif handle.process.quarantined and not turn.process_name:
        set_completion(turn, Completion("failed", QUARANTINED))
    elif handle.process.ready and not handle.process.stop_level:
        _use_ready_process(context, handle, turn)


def handle_profile_loaded(context: SessionContext, event: ProfileLoaded) -> None:
    context.clear_pending("profile")
    context.profile = event.profile


def handle_reserved(context: SessionContext, event: ConversationReserved) -> None:
    context.clear_pending("conversation")
    context.reserved = event


def handle_rechecked(
    context: SessionContext, handle: AgentHandle, event: keepers.PinnedFilesChecked
) -> None:
    context.clear_pending(f"recheck {event.process}")
    handle.process.pinned = None
    if not event.unchanged:
        stop.fail_agent(context, errors.WRAPPER_CHANGED)


def handle_history_checked(context: SessionContext, event: HistoryChecked) -> None:
    context.clear_pending(f"history {event.number}")
    turn, handle = context.state.active_turn, context.agent_handle
    if (
        not (turn and handle and turn.number == event.number)
        or turn.process_name
        or turn.completion
    ):
        return
    context.history_checked_for = turn.number
    # If an unprompted turn has begun meanwhile, the new messages belong to it.
    if event.has_new_messages and not handle.process.unprompted_turn:
        stop.stop_agent(context, handle)


def start_agent(context: SessionContext, handle: AgentHandle, turn: ActiveTurn) -> None:
    """Run the agent's command under its new keeper, and start the handshake."""
    task, adapter = turn.task, handle.process.adapter
    variables = context.build_variables(task) if adapter.ONLY_VARIABLES is None else {}
    if confinement := context.build_confinement(task.agent):
        command = delegation.build_outside_command(adapter.setup.profile, task.agent)
        confinement = replace(
            confinement, delegation_command=command, session_id=adapter.setup.resume
        )
    start = keepers.Start(
        handle.process.name,
        task.agent.provider,
        adapter.build_arguments(),
        task.agent.cwd,
        task.caller,
        variables | adapter.build_variables(),
        turn.grace_periods,
        stderr=adapter.STDERR,
        only=adapter.ONLY_VARIABLES,
        pin=adapter.PINNED,
        untrusted=task.agent.distrust is not None,
        required_variables=list_required_variables(task.agent.mcp_config),
        confinement=confinement,
        add_dir=task.agent.add_dir,
    )
    context.send_to_keepers(start)
    handle.set_limits(task)
    handle_provider_events(context, handle, adapter.start_handshake)


def handle_provider_events(
    context: SessionContext, handle: AgentHandle, get_events: Callable[[], Iterable[ProviderEvent]]
) -> None:
    process, state, transcript = handle.process, context.state, context.transcript
    log, turn, is_active = state.log, context.running_turn, False
    for event in _catch_adapter_errors(context, get_events):
        if turn and (turn.retrying_since or not turn.has_model_output) and _is_model_output(event):
            turn.is_empty, turn.has_model_output, turn.retrying_since = False, True, None
        if isinstance(event, TextChunk):  # the fast path: by far the most common event
            if event.type != "log":
                is_active = True
                if not log.in_turn:
                    _begin_unprompted_turn(context, process)
            transcript.add_text(event)
        else:
            is_active = is_active or not isinstance(event, events.WriteInput)
            _handle_provider_event(context, handle, event)
    if not is_active:
        return
    process.active_at = context.now
    if process.ready and (turn := context.attached_turn):
        turn.active_at = context.now
    if state.idle_s:
        state.idle_until = context.now + state.idle_s
    if process.unprompted_turn == "implied":
        process.unprompted_end_at = context.now + UNPROMPTED_TURN_TIMEOUT_S


def end_unprompted_turn(
    context: SessionContext, process: AgentProcess, completion: Completion = SUCCESS
) -> None:
    if process.unprompted_turn:
        process.unprompted_turn = process.unprompted_end_at = None
        context.transcript.end_turn(None, completion)


def log_turn_end(context: SessionContext, turn: ActiveTurn) -> None:
    """Log `turn_ended` once the completion is final, which may be long before the process exits."""
    if turn.completion and not turn.verify_process and billing.is_priced(context, turn):
        if turn.completion == SUCCESS and billing.is_cost_missing(turn):
            set_completion(turn, errors.NO_USAGE, overwrite=True)
        if not (context.state.process and context.state.process.unprompted_turn):
            context.transcript.end_turn(turn.key, turn.completion)


def _ensure_settings(context: SessionContext, turn: ActiveTurn) -> bool:
    """Request missing settings. Return whether they are loaded, and any budget is enforceable."""
    if context.profile is None:
        context.request_once("profile", SETTINGS, GetProfile(context.id, turn.task.agent.provider))
        return False
    if not turn.task.budgeted:
        return True
    if not billing.is_priced(context, turn):
        return False
    if failure := billing.check_budget_enforceable(turn, context.profile):
        set_completion(turn, failure)
    return failure is None


def _spawn_agent(context: SessionContext, turn: ActiveTurn, profile: Profile) -> None:
    state, task, agent = context.state, turn.task, turn.task.agent
    adapter_type, conversation = ADAPTERS[agent.kind], state.conversation
    is_one_shot = adapter_type.ONE_SHOT
    resume_id = conversation.session_id if conversation.has_history else None
    if conversation.has_history and (is_one_shot or resume_id is None):
        set_completion(turn, errors.ONE_PROMPT_ONLY if is_one_shot else errors.NO_SESSION)
    elif error := check_project_settings(agent, profile) or _check_options(context, turn, profile):
        set_completion(turn, Completion("failed", error))
    elif resume_id and not conversation.is_fork_source and context.reserved is None:
        request = ReserveConversation(context.id, resume_id, state.adopted)
        context.request_once("conversation", STATUS_INDEX, request)
    elif context.reserved and context.reserved.holder_id:
        set_completion(turn, errors.build_conversation_in_use(context.reserved.holder_id))
    elif agent.delegate and (is_one_shot or agent.mode == "llm"):
        set_completion(turn, delegation.TOOLS_UNSUPPORTED)
    elif is_one_shot and task.prompt is None:
        set_completion(turn, SUCCESS)  # there is nothing to start until there is a prompt
    elif not is_one_shot or context.prompt is not None:
        has_prompted = state.finished_turn and state.finished_turn.completion.delivered
        setup = Setup(
            agent.cwd,
            resume_id,
            agent.model,
            agent.mode,
            profile,
            task.argv,
            task.wake_context,
            state.total_cost,
            delegation.build_server_command(profile, agent),
            untrusted=agent.distrust is not None,
            expand=task.expand_prompt,
            has_untrusted_settings=bool(agent.distrust and agent.distrust.settings_paths),
            fork=conversation.is_fork_source,
            is_foreign=conversation.is_fork_source or (state.adopted and not has_prompted),
            system_prompt=agent.system_prompt,
            effort=agent.effort,
            add_dir=agent.add_dir,
            mcp_config=agent.mcp_config,
            agent_arg=agent.agent_arg,
            schema=context.schema,
            sandboxed=agent.sandbox is not None,
        )
        name = context.allocate_process_name()
        state.process = AgentProcess(name, turn.grace_periods, adapter=adapter_type(setup))
        state.process.protection_stamp = turn.protection_stamp
        turn.process_name, turn.launched, turn.active_at = name, True, context.now
        turn.launch_count += 1
        context.send_to_keepers(keepers.Spawn(name, raw=is_one_shot))


def _check_options(context: SessionContext, turn: ActiveTurn, profile: Profile) -> ErrorInfo | None:
    """The gateway has not checked a `send`, and the provider may have been reconfigured since."""
    agent, attachments = turn.task.agent, context.prompt.attachments if context.prompt else ()
    if not (attachments or agent.agent_arg):
        return None
    is_untrusted = agent.distrust is not None
    return check_options(
        agent.provider, agent.kind, profile.program, agent, attachments, is_untrusted=is_untrusted
    )


def _use_ready_process(context: SessionContext, handle: AgentHandle, turn: ActiveTurn) -> None:
    process, task = handle.process, turn.task
    if process.pinned:
        context.request_once(
            f"recheck {process.name}", KEEPERS, keepers.CheckPinnedFiles(process.pinned)
        )
    elif task.prompt is None:
        turn.process_name = process.name
        change_stage(turn, "ready_without_prompt")
        set_completion(turn, SUCCESS)
    elif context.prompt and (
        error := _check_options(context, turn, process.adapter.setup.profile)
        or process.adapter.check_prompt(context.prompt)
    ):
        stop.conclude_turn(context, turn, Completion("failed", error), not task.keep)
    elif task.wake_context not in (None, process.adapter.setup.wake_context):
        stop.stop_agent(context, handle)  # only a new process can have it in its environment
    elif not resources.can_enforce_limits(process, turn):
        stop.stop_agent(context, handle)  # a new process has a new keeper
    elif turn.protection_stamp != process.protection_stamp and not turn.launched:
        stop.stop_agent(context, handle)  # only a new sandbox has new mounts
    elif context.prompt and process.adapter.needs_restart(context.prompt):
        stop.stop_agent(context, handle)
    elif context.prompt is not None and _ensure_history_checked(context, process, turn):
        _send_prompt(context, handle, turn, context.prompt)


def _ensure_history_checked(
    context: SessionContext, process: AgentProcess, turn: ActiveTurn
) -> bool:
    """Return whether `turn` may prompt `process`. If not, HistoryChecked will follow.

    A user may have continued the conversation in the agent's own program while `process` was idle.
    `process` would miss those messages, whereas a new process loads the saved conversation.
    """
    if turn.process_name or context.history_checked_for == turn.number:
        return True
    if process.adapter.setup.sandboxed:  # its conversation is private to the sandbox
        return True
    if (history_file := process.adapter.get_history_file()) is None:
        return True
    if history_file.loaded_until is None:
        active_at = datetime.fromtimestamp(process.active_at, UTC)
        loaded_until = active_at.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        history_file = replace(history_file, loaded_until=loaded_until, pid=process.pid)
    request = CheckHistory(context.id, turn.number, history_file)
    context.request_once(f"history {turn.number}", WORKSPACE_FILES, request)
    return False


def _send_prompt(
    context: SessionContext, handle: AgentHandle, turn: ActiveTurn, prompt: PromptInput
) -> None:
    process, task = handle.process, turn.task
    if not task.argv:  # a command gets no prompt
        prompt = checks.add_schema(prompt, process.adapter)
    change_stage(turn, "prompt_sent")
    turn.process_name = process.name
    turn.prompted_at = turn.active_at = context.now
    process.grace_periods = turn.grace_periods
    context.set_limits(task)
    turn_id = context.make_turn_id(turn.number, task.index)
    data = context.call_adapter(process.adapter.encode_prompt, prompt, turn_id)
    turn.prompt_write_number = handle.write(data, begins_turn=True)
    end_unprompted_turn(context, process)
    if not context.state.log.in_turn:
        context.transcript.begin_turn(turn.key, prompt.text)
    if process.adapter.ONE_SHOT:
        _finish_one_shot_input(context, handle, turn)


def _finish_one_shot_input(context: SessionContext, handle: AgentHandle, turn: ActiveTurn) -> None:
    """A one-shot process's stdin ends after the prompt, unless Drive requests may add to it."""
    if not handle.process.adapter.PLAIN_INPUT:
        return handle.close_input()
    handle.write(turn.buffered_input)
    turn.buffered_input = b""
    if turn.driven or turn.task.hold_input:
        return
    if turn.task.argv:
        turn.close_input_at = context.now + DRIVE_WAIT_S
    else:
        handle.close_input()


def _is_model_output(event: ProviderEvent) -> bool:
    if isinstance(event, TextChunk):
        return event.type in ("text", "thought") and bool(event.text.strip())
    if isinstance(event, events.UsageReport):
        return bool(event.input_tokens or event.output_tokens or event.cost_usd)
    return isinstance(
        event, events.ToolCall | events.Plan | events.PermissionRequested | events.ServiceRequested
    )


def _catch_adapter_errors(
    context: SessionContext, get_events: Callable[[], Iterable[ProviderEvent]]
) -> Iterator[ProviderEvent]:
    try:
        yield from get_events()
    except Exception as error:  # noqa: BLE001 - only the adapter's code can raise here
        context.adapter_failure = errors.build_adapter_failure(error)


def _handle_provider_event(
    context: SessionContext, handle: AgentHandle, event: ProviderEvent
) -> None:
    process, transcript, turn = handle.process, context.transcript, context.attached_turn
    match event:
        case events.TurnEnded(error):
            billing.close_bills(context)
            if turn:
                writes.record_open_tools(context, turn)
            if event.unprompted:
                completion = Completion("failed", error) if error else SUCCESS
                end_unprompted_turn(context, process, completion)
            elif turn and turn.stage == "prompted":
                _handle_turn_ended(context, handle, turn, event)
        case events.ToolCall():
            _begin_unprompted_turn(context, process)
            tool = transcript.add_tool_call(event)
            if turn:
                writes.record_tool_call(turn, tool.kind)
        case events.ToolResult():
            if turn:
                writes.record_tool_result(context, turn, event)
            transcript.add_tool_result(event)
        case events.UsageReport():
            billing.handle_usage_report(context, event)
        case events.WriteInput(data, needs_mcp_servers):
            provider = turn.task.agent.provider if turn and needs_mcp_servers else None
            handle.write(data, mcp_provider=provider)
        case events.Ready(session_id):
            process.ready, conversation = True, context.state.conversation
            process.adapter.drop_launch_options()
            if not conversation.is_fork_source or session_id not in ("", conversation.session_id):
                context.state.conversation = Conversation(session_id, conversation.has_history)
        case events.NotReady(error):
            stop.fail_agent(context, outages.build_failure(context, error, build_outage(error)))
        case events.Retrying():
            outages.handle_retrying(context, event)
        case events.TextChunk():
            transcript.add_text(event)
        case events.NewAnswer():
            transcript.close_answer()
        case events.Plan(entries):
            transcript.add_event("plan", data={"entries": entries})
        case events.PermissionRequested():
            if turn:
                tool = context.state.log.tools.get(event.call.id, Tool())
                writes.record_tool_call(turn, event.call.kind or tool.kind)
            permission_requests.handle_permission_requested(context, event)
        case events.ServiceRequested():
            if turn and not isinstance(event.service, services.ReadFile):
                writes.record_tool_call(turn, None)
            auxiliary.handle_service_requested(context, handle, event)
        case events.PermissionWithdrawn():
            if turn:
                permission_requests.handle_permission_withdrawn(context, turn, event)
        case events.TurnStarted():
            _begin_unprompted_turn(context, process)
            if process.unprompted_turn:
                process.unprompted_turn, process.unprompted_end_at = "declared", None
        case _:
            assert_never(event)


def _begin_unprompted_turn(context: SessionContext, process: AgentProcess) -> None:
    if process.ready and not (context.state.log.in_turn or process.stop_level):
        process.unprompted_turn = "implied"
        context.transcript.begin_unprompted_turn()


def _handle_turn_ended(
    context: SessionContext, handle: AgentHandle, turn: ActiveTurn, event: events.TurnEnded
) -> None:
    is_interrupted = turn.completion and not turn.ends_process
    change_stage(turn, "turn_interrupted" if is_interrupted else "turn_ended")
    turn.delivered = True
    turn.interrupt_until = turn.resend_interrupt_at = None
    permission_requests.cancel_requests(context, turn)
    context.transcript.end_answer()
    ends_process = not turn.task.keep or handle.process.adapter.ONE_SHOT
    if is_interrupted:
        context.send_to_keepers(keepers.ListProcesses(handle.process.name, turn.prompted_at))
    elif turn.completion:
        stop.stop_agent(context, handle)
    elif event.interrupted and turn.denied:
        stop.conclude_turn(context, turn, errors.build_denied(turn.denied[-1]), ends_process)
    elif event.problem:
        failure = outages.build_failure(context, event.problem, event.outage)
        stop.conclude_turn(context, turn, failure, ends_process)
    elif turn.is_empty:
        stop.conclude_turn(context, turn, errors.EMPTY_TURN, ends_process)
    elif checks.has_checks(turn.task):
        turn.verifying = True
    else:
        stop.conclude_turn(context, turn, SUCCESS, ends_process)
    log_turn_end(context, turn)
