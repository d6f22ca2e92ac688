"""Permission requests: each has its paths resolved, then the policy or a user answers it."""

from pathlib import PurePosixPath

import msgspec
from msgspec.structs import replace

from corral.actors.providers import delegation, events
from corral.actors.providers.services import OpenTerminal, ReadFile, Refused, WriteFile
from corral.actors.session import permissions
from corral.actors.session.context import SessionContext
from corral.actors.session.messages import WORKSPACE_FILES, PermissionFacts, ResolvePermissionFacts
from corral.actors.session.permission_details import (
    build_details,
    complete_details,
    escape_controls,
    get_content,
)
from corral.actors.session.state import ActiveTurn, PermissionRequest, ServiceRequest, Tool
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.requests import Permit, ShowAgent
from corral.protocol.messages.base import STATUS_INDEX
from corral.protocol.messages.calls import DescribeAgents
from corral.protocol.messages.hooks import HOOKS, NeedsInput

MAX_OPEN_REQUESTS = 100
# Throughout this module, `allow=None` cancels a request.
_STATUS_BY_ALLOW = {True: "allowed", False: "denied", None: "canceled"}
_DENIED = Refused("denied", "Permission was denied.")
_CANCELED = Refused("canceled", "No turn is running that could grant this.")
_OUTSIDE_WORKSPACE = Refused("denied", "That path leads out of the workspace.")
_CANNOT_ALLOW_ONCE = "The agent offers no way to allow this just once, so it is denied.\n"


def handle_permission_requested(context: SessionContext, event: events.PermissionRequested) -> None:
    turn = context.running_turn
    tool = context.transcript.add_tool_call(event.call) if turn else Tool()
    tool = replace(tool, cwd=event.cwd, leaves_sandbox=event.leaves_sandbox, forced=event.forced)
    tool.content_hashes = event.content_hashes
    number = context.allocate_request_number()
    request = PermissionRequest(number, event.token, tool, context.now, event.call.id)
    request.details = build_details(tool, event.reason, get_content(tool, event))
    if event.leaves_sandbox:
        # A rule for a command that has only a title matches that title.
        tool.command = tool.command or permissions.get_command_line(tool)
        tool.title = f"Leave the sandbox: {request.title}"
    if turn and not event.can_allow:
        context.transcript.add_event("log", text=_CANNOT_ALLOW_ONCE)
        _close_request(context, turn, _get_next_request_id(context), request, False)
    else:
        enqueue_request(context, request)


def enqueue_request(context: SessionContext, request: PermissionRequest) -> None:
    turn = context.running_turn
    if turn and len(turn.pending_requests) + len(turn.unresolved_requests) < MAX_OPEN_REQUESTS:
        turn.unresolved_requests.append(request)
    else:
        _send_response(context, request, None)


def advance_requests(context: SessionContext, turn: ActiveTurn) -> None:
    """Resolve one request at a time, so that responses keep the order of the requests."""
    number, tool = turn.unresolved_requests[0].number, turn.unresolved_requests[0].tool
    process = context.state.process
    # These two policies answer an ordinary edit alike, whether or not its paths are protected.
    ignores_protection = turn.task.permissions in ("allow", "deny") and not tool.leaves_sandbox
    is_write = tool.kind in permissions.EDIT_KINDS and not ignores_protection
    # git runs outside the sandbox, so it must not get variables that a sandboxed agent chose.
    writer_pid = process.pid if process and turn.task.agent.sandbox is None else 0
    message = ResolvePermissionFacts(
        context.id,
        number,
        turn.task.agent.cwd,
        tool.paths,
        permissions.get_command_line(tool),
        tool.cwd,
        tool.variables,
        writer_pid=writer_pid if is_write and process else None,
        added_directories=turn.task.agent.add_dir,
        allow_patterns=turn.task.allow,
    )
    context.request_once(f"examine {number}", WORKSPACE_FILES, message)


def handle_permission_facts(context: SessionContext, facts: PermissionFacts) -> None:
    context.clear_pending(f"examine {facts.number}")
    turn = context.state.active_turn
    if (
        not (turn and turn.unresolved_requests)
        or turn.unresolved_requests[0].number != facts.number
    ):
        return
    request = turn.unresolved_requests.pop(0)
    service, request_id = request.service, _get_next_request_id(context)
    if isinstance(service, ReadFile | WriteFile):
        if not permissions.is_agent_path(facts.paths[0], facts):
            return _close_request(context, turn, request_id, request, False, _OUTSIDE_WORKSPACE)
        request.service = replace(service, path=facts.paths[0])
    decision = _evaluate_policy(context, turn, request, facts)
    if decision == "ask" and context.denies_unanswered:
        decision = "deny"
    request.details = complete_details(request, facts, is_pending=decision == "ask")
    if decision == "ask":
        request.is_plain_edit = (
            permissions.decide_permission("edits", request.tool, facts) == "allow"
        )
        turn.pending_requests[request_id] = request
        _log_request(context, request_id, request, "pending")
        if facts.hooked:
            title = escape_controls(request.title)
            context.send(
                HOOKS, NeedsInput(turn.key, context.id, request_id, title, request.details)
            )
    elif decision == "allow" and isinstance(service, ReadFile):
        _send_response(context, request, True)  # not logged, like the agent's own reads
    else:
        _close_request(context, turn, request_id, request, decision == "allow")


def handle_permit(context: SessionContext, query: DescribeAgents, permit: Permit) -> None:
    turn, reply_to = context.state.active_turn, query.reply_to
    if reply_to.call not in context.state.recent_calls:
        open_ids = list(turn.pending_requests) if turn else []
        request_id = permit.request or (open_ids[0] if len(open_ids) == 1 else None)
        if not (turn and request_id and request_id in open_ids):
            hint = f"Name one of {', '.join(open_ids)} with --request." if open_ids else None
            message = (
                f"The agent is not waiting on that permission request. {hint or 'None is open.'}"
            )
            reply = reply_to.make_error_reply(ErrorCode.NOTHING_TO_PERMIT, message)
            return context.effects.append(reply)
        if (
            permit.allow
            and permit.edits_only
            and not turn.pending_requests[request_id].is_plain_edit
        ):
            message = (
                "That is more than an edit, which is all that the host allows. Its owner can "
                "permit it there, or join again with --max-permissions allow."
            )
            return context.effects.append(reply_to.make_error_reply(ErrorCode.FORBIDDEN, message))
        context.record_call(reply_to.call)
        answer_request(context, turn, request_id, permit.allow)
    context.send(STATUS_INDEX, replace(query, request=ShowAgent(context.id)))


def answer_request(
    context: SessionContext, turn: ActiveTurn, request_id: str, allow: bool | None
) -> None:
    _close_request(context, turn, request_id, turn.pending_requests.pop(request_id), allow)


def cancel_requests(context: SessionContext, turn: ActiveTurn) -> None:
    while turn.unresolved_requests:
        request = turn.unresolved_requests.pop(0)
        _close_request(context, turn, _get_next_request_id(context), request, None)
    for request_id in list(turn.pending_requests):
        answer_request(context, turn, request_id, None)


def handle_permission_withdrawn(
    context: SessionContext, turn: ActiveTurn, event: events.PermissionWithdrawn
) -> None:
    unresolved = turn.unresolved_requests
    withdrawn = [request for request in unresolved if request.token == event.token]
    turn.unresolved_requests = [request for request in unresolved if request.token != event.token]
    for request_id, request in list(turn.pending_requests.items()):
        if request.token == event.token:
            withdrawn.append(turn.pending_requests.pop(request_id))
            _record_response(context, turn, request_id, request, None)
    for request in withdrawn if event.requires_response else ():
        _send_response(context, request, None)


def _evaluate_policy(
    context: SessionContext, turn: ActiveTurn, request: PermissionRequest, facts: PermissionFacts
) -> permissions.Decision:
    if turn.task.agent.mode == "llm":
        return "deny"
    service, tool, policy = request.service, request.tool, turn.task.permissions
    # A child agent gets at most its parent's permissions, so starting one needs no approval.
    is_delegation = turn.task.agent.delegate and delegation.is_delegation_tool(tool.name, tool.kind)
    if isinstance(service, ReadFile) or is_delegation:
        return permissions.decide_permission(policy, tool, facts, otherwise="allow")
    decision = permissions.decide_permission(policy, tool, facts)
    if decision != "deny" and service and (grant := _find_grant(context, turn, request)):
        if isinstance(service, OpenTerminal):
            grant.allowed = False  # it covers one run
        return "allow"
    return decision


def _find_grant(
    context: SessionContext, turn: ActiveTurn, request: PermissionRequest
) -> Tool | None:
    """Return an allowed tool call that covers `request.service`, so no user is asked twice."""
    requested_tool, cwd = request.tool, turn.task.agent.cwd

    def normalize_path(path: str | None) -> PurePosixPath:
        return PurePosixPath(cwd, path or "")  # keeps `..`, which a link may redirect

    for tool in context.state.log.tools.values():
        if not tool.allowed:
            continue
        if isinstance(request.service, OpenTerminal):
            is_covered = (
                tool.kind == "execute"
                and tool.command is not None
                and tool.command == requested_tool.command
                and normalize_path(tool.cwd) == normalize_path(requested_tool.cwd)
                and not permissions.has_significant_variables(requested_tool)
            )
        else:
            paths = tool.paths if tool.kind in permissions.EDIT_KINDS else ()
            is_covered = normalize_path(requested_tool.paths[0]) in map(normalize_path, paths)
            if is_covered and tool.content_hashes and isinstance(request.service, WriteFile):
                is_covered = events.hash_content(request.service.text) in tool.content_hashes
        if is_covered:
            return tool
    return None


def _close_request(
    context: SessionContext,
    turn: ActiveTurn,
    request_id: str,
    request: PermissionRequest,
    allow: bool | None,
    rejection: Refused = _DENIED,
) -> None:
    _send_response(context, request, allow, rejection)
    _record_response(context, turn, request_id, request, allow)


def _send_response(
    context: SessionContext,
    request: PermissionRequest,
    allow: bool | None,
    rejection: Refused = _DENIED,
) -> None:
    if (handle := context.agent_handle) is None:
        return
    adapter, token = handle.process.adapter, request.token
    if request.service is None:
        handle.write(context.call_adapter(adapter.encode_permission_response, token, allow))
        if allow and (tool := context.state.log.tools.get(request.call_id)):
            tool.allowed = permissions.is_same_action(tool, request.tool)
            tool.cwd, tool.content_hashes = request.tool.cwd, request.tool.content_hashes
    elif allow:
        handle.process.service_requests.append(
            ServiceRequest(request.number, token, request.service)
        )
    else:
        result = _CANCELED if allow is None else rejection
        handle.write(context.call_adapter(adapter.encode_service_response, token, result))


def _record_response(
    context: SessionContext,
    turn: ActiveTurn,
    request_id: str,
    request: PermissionRequest,
    allow: bool | None,
) -> None:
    turn.active_at = context.now
    if allow is False:
        turn.denied = (*turn.denied[1 - MAX_OPEN_REQUESTS :], request.title)
    _log_request(context, request_id, request, _STATUS_BY_ALLOW[allow])


def _log_request(
    context: SessionContext, request_id: str, request: PermissionRequest, status: str
) -> None:
    is_first_event = request_id == _get_next_request_id(context)
    data = msgspec.to_builtins(request.details) if is_first_event else None
    context.transcript.add_event(
        "permission", id=request_id, title=request.title, status=status, data=data or None
    )


def _get_next_request_id(context: SessionContext) -> str:
    """A request's id is the `seq` of its first log event."""
    return str(context.transcript.next_seq)
