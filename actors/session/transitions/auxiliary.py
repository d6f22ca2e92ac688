"""Work that corral runs beside the agent: its file and terminal requests, and --verify.

A terminal and --verify each run under a keeper of their own, at most once.
"""

import shlex
from typing import assert_never

from corral.actors.providers import events, services
from corral.actors.providers.services import Refused, ServiceResult
from corral.actors.providers.utf8 import decode_chunk
from corral.actors.session import errors, permissions
from corral.actors.session.context import AgentHandle, SessionContext
from corral.actors.session.messages import WORKSPACE_FILES, FileUsed, UseFile
from corral.actors.session.permission_details import build_details
from corral.actors.session.stages import set_completion
from corral.actors.session.state import (
    ActiveTurn,
    AgentProcess,
    AuxiliaryProcess,
    PermissionRequest,
    ServiceRequest,
    Terminal,
    Tool,
    VerifyProcess,
)
from corral.actors.session.transitions import permission_requests, stop
from corral.protocol.config.file import EXEC
from corral.protocol.messages import keepers
from corral.protocol.messages.workspaces import ScriptOutput
from corral.protocol.process_failures import (
    VERIFY_SHELL_NAME,
    VERIFY_TAIL_CHARS,
    build_verify_failure,
)
from corral.protocol.storage.records import COMPLETION_BY_REASON, SUCCESS

MAX_SERVICE_REQUESTS = 200
MAX_TERMINALS = 64
MAX_TERMINAL_BYTES = 1 << 20
MAX_FILE_CHARS = 16 << 20
# Agents write their command lines for bash.
_SHELL = ("/bin/sh", "-c", 'command -v bash >/dev/null && exec bash -c "$0"; eval "$0"')
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_FILE_TOPIC = "file"
_STOPPING = Refused("canceled", "The agent is being stopped.")


def handle_service_requested(
    context: SessionContext, handle: AgentHandle, event: events.ServiceRequested
) -> None:
    service, token, number = event.service, event.token, context.allocate_request_number()
    if len(handle.process.service_requests) >= MAX_SERVICE_REQUESTS:
        message = f"{MAX_SERVICE_REQUESTS} requests are open."
        _send_result(context, handle, token, Refused("failed", message))
    elif isinstance(service, services.WriteFile) and len(service.text) > MAX_FILE_CHARS:
        message = f"A file may hold {MAX_FILE_CHARS} characters at most."
        _send_result(context, handle, token, Refused("invalid", message))
    elif isinstance(service, services.UseTerminal):
        handle.process.service_requests.append(ServiceRequest(number, token, service))
    else:
        tool = _build_tool(service)
        content = service.text if isinstance(service, services.WriteFile) else None
        request = PermissionRequest(number, token, tool, context.now, service=service)
        request.details = build_details(tool, None, content)
        permission_requests.enqueue_request(context, request)


def advance_services(context: SessionContext, handle: AgentHandle) -> None:
    """Stop the terminals along with the agent's process, and run the allowed service requests."""
    process = handle.process
    for terminal in process.terminals.values():
        if context.is_unproven(terminal):
            context.state.unaccounted = context.state.unaccounted or terminal.name
            stop.fail_agent(context, errors.UNACCOUNTED)
    for terminal in process.terminals.values():
        if process.stop_level and not terminal.exit_event:
            terminal.grace_periods = process.grace_periods
            stop_level = "terminate" if process.stop_level == "ask" else process.stop_level
            context.get_handle(terminal).terminate(stop_level, context.now)
    for request in list(process.service_requests):
        if result := _run_service(context, process, request):
            process.service_requests.remove(request)
            _send_result(context, handle, request.token, result)


def has_active_services(context: SessionContext, process: AgentProcess) -> bool:
    has_live_terminal = any(not terminal.exit_event for terminal in process.terminals.values())
    return has_live_terminal or _FILE_TOPIC in context.pending_topics


def handle_file_used(context: SessionContext, event: FileUsed) -> None:
    context.clear_pending(_FILE_TOPIC)
    if handle := context.agent_handle:
        for request in list(handle.process.service_requests):
            if request.number == event.number:
                handle.process.service_requests.remove(request)
                _send_result(context, handle, request.token, event.outcome)


def handle_output(
    context: SessionContext, process: AuxiliaryProcess, event: keepers.Output
) -> None:
    agent_process, turn = context.state.process, context.state.active_turn
    if isinstance(process, VerifyProcess):
        _log_verify_output(context, process, event.data)
        process.offset = event.offset
    elif agent_process and isinstance(process, Terminal):
        number = next(n for n, terminal in agent_process.terminals.items() if terminal is process)
        buffer = context.terminal_output.setdefault(number, bytearray())
        buffer += event.data
        del buffer[: max(len(buffer) - process.limit_bytes, 0)]
        process.offset = max(process.offset, event.offset - len(buffer))
        turn = context.running_turn
    context.send_to_keepers(keepers.AckOutput(process.name, process.offset))
    if turn:
        turn.active_at = context.now


def handle_script_output(context: SessionContext, event: ScriptOutput) -> None:
    """Log a workspace's `setup` or `teardown`. After a crash, part of it may be logged already."""
    name, offset = context.state.script_logged or ("", 0)
    new_byte_count = event.offset - offset if name == event.process else len(event.data)
    if new_byte_count > 0:
        context.state.script_logged = event.process, event.offset
        text = event.data[-new_byte_count:].decode(errors="replace")
        context.transcript.add_event("log", kind=event.script, text=text)


def release_terminal(context: SessionContext, process: AgentProcess, number: int) -> None:
    context.release_process(process.terminals.pop(number))
    context.terminal_output.pop(number, None)


def _run_service(
    context: SessionContext, process: AgentProcess, request: ServiceRequest
) -> ServiceResult | None:
    """Return the result of `request`, or None if it is still in progress."""
    match service := request.service:
        case services.UseTerminal():
            return _use_terminal(context, process, service)
        case services.OpenTerminal():
            return _open_terminal(context, process, request.number, service)
        case services.ReadFile() | services.WriteFile():
            if process.stop_level and _FILE_TOPIC not in context.pending_topics:
                return _STOPPING
            # One at a time, so that a read sees the write before it.
            sandboxed_process = process.name if process.adapter.setup.sandboxed else None
            message = UseFile(context.id, request.number, service, process.pid, sandboxed_process)
            context.request_once(_FILE_TOPIC, WORKSPACE_FILES, message)
            return None
        case _:
            assert_never(service)


def _open_terminal(
    context: SessionContext, process: AgentProcess, number: int, service: services.OpenTerminal
) -> ServiceResult | None:
    if terminal := process.terminals.get(number):
        if terminal.exit_event and not terminal.exit_event.started:
            error = terminal.exit_event.problem
            release_terminal(context, process, number)
            return Refused("failed", error.message) if error else _STOPPING
        return None if terminal.start else services.TerminalOpened(number)
    if process.stop_level or not (turn := context.running_turn):
        return _STOPPING
    if len(process.terminals) >= MAX_TERMINALS:
        return Refused("failed", f"{MAX_TERMINALS} terminals are open. Release one.")
    name, command = context.allocate_process_name(), service.command
    start = keepers.Start(
        name,
        provider=None,
        arguments=(command, *service.arguments) if service.arguments else (*_SHELL, command),
        cwd=service.cwd or process.adapter.setup.cwd,
        caller="",
        variables=dict(service.variables),
        grace_periods=process.grace_periods,
        stderr="merged",
        environment_source=process.name,
        confinement=context.build_confinement(turn.task.agent),
    )
    limit_bytes = MAX_TERMINAL_BYTES if service.limit_bytes is None else service.limit_bytes
    process.terminals[number] = Terminal(
        name,
        process.grace_periods,
        start=start,
        limit_bytes=min(limit_bytes, MAX_TERMINAL_BYTES),
        opened_at=context.now,
    )
    context.send_to_keepers(keepers.Spawn(name, raw=True))
    return None


def _use_terminal(
    context: SessionContext, process: AgentProcess, service: services.UseTerminal
) -> ServiceResult | None:
    terminal = process.terminals.get(service.terminal)
    if terminal is None:
        return Refused("missing", f"There is no terminal {service.terminal}.")
    status = services.TerminalExit(terminal.exit_event.exit_code) if terminal.exit_event else None
    match service.action:
        case "output":
            data = bytes(context.terminal_output.get(service.terminal, b""))
            if is_truncated := terminal.offset > 0:
                data = data.lstrip(_CONTINUATION_BYTES)
            return services.TerminalOutput(
                decode_chunk(data, bool(status))[0], is_truncated, status
            )
        case "wait":
            return status
        case "kill" | "release":
            if status is None:
                context.get_handle(terminal).terminate("terminate", context.now)
                return None
            if service.action == "release":
                release_terminal(context, process, service.terminal)
            return services.Served()
        case _:
            assert_never(service.action)


def _build_tool(service: services.ReadFile | services.WriteFile | services.OpenTerminal) -> Tool:
    if isinstance(service, services.ReadFile):
        return Tool(f"Read {service.path}", "read", (service.path,))
    if isinstance(service, services.WriteFile):
        return Tool(f"Write {service.path}", "edit", (service.path,))
    argv = (service.command, *service.arguments)
    command_line = shlex.join(argv) if service.arguments else service.command
    command = permissions.extract_command({"command": command_line})
    title = command_line[: permissions.MAX_TITLE_CHARS]
    return Tool(title, "execute", command=command, cwd=service.cwd, variables=service.variables)


def _send_result(
    context: SessionContext, handle: AgentHandle, token: str, result: ServiceResult
) -> None:
    handle.write(
        context.call_adapter(handle.process.adapter.encode_service_response, token, result)
    )


def start_verify(context: SessionContext, turn: ActiveTurn) -> None:
    task, grace_periods, name = turn.task, turn.grace_periods, context.allocate_process_name()
    assert task.verify
    argv = ("/bin/sh", "-c", task.verify, VERIFY_SHELL_NAME)
    start = keepers.Start(
        name,
        EXEC,
        argv,
        task.agent.cwd,
        task.caller,
        context.build_variables(task),
        grace_periods,
        stderr="merged",
        confinement=context.build_confinement(task.agent),
    )
    turn.verify_process = VerifyProcess(name, grace_periods, start=start)
    turn.active_at = context.now
    context.send_to_keepers(keepers.Spawn(name, raw=True))


def finish_verify(
    context: SessionContext, turn: ActiveTurn, process: VerifyProcess, event: keepers.TreeExited
) -> None:
    _log_verify_output(context, process, b"", is_last=True)
    turn.verify_process = None
    context.release_process(process)
    if is_unaccounted := bool(context.state.unaccounted):
        set_completion(turn, errors.UNACCOUNTED, overwrite=True)
    if turn.completion:
        stop.conclude_turn(context, turn, turn.completion, ends_process=is_unaccounted)
    elif event.proof == "lost" or (turn.task.boot != context.boot and not event.started):
        stop.conclude_turn(context, turn, errors.PROCESS_LOST)
    elif event.proof == "swept":
        stop.conclude_turn(context, turn, errors.KEEPER_KILLED)
    elif event.expired:
        stop.conclude_turn(context, turn, COMPLETION_BY_REASON[event.expired])
    elif event.exit_code == 0:
        stop.conclude_turn(context, turn, SUCCESS, ends_process=not turn.task.keep)
    else:
        turn.exit_code = event.exit_code
        failure = build_verify_failure(turn.task.verify or "", event, process.output_tail)
        stop.conclude_turn(context, turn, failure, ends_process=not turn.task.keep)


def _log_verify_output(
    context: SessionContext, process: VerifyProcess, data: bytes, is_last: bool = False
) -> None:
    text, process.undecoded = decode_chunk(process.undecoded + data, is_last)
    if text:
        process.output_tail = (process.output_tail + text)[-VERIFY_TAIL_CHARS:]
        context.transcript.add_text(events.TextChunk("verify", text))
