"""Which requests a member may send, and how its scope is added to keys and removed from replies."""

from typing import Literal

from msgspec import Raw
from msgspec.structs import replace

from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.fields import get_declared_fields
from corral.protocol.api.replies import (
    AgentListReply,
    AgentReply,
    BatchReply,
    ErrorReply,
    OperationListReply,
    OperationReply,
    PageReply,
    Reply,
)
from corral.protocol.api.request_table import REQUEST_SPECS, HubPermission
from corral.protocol.api.requests import BatchRequest, Request
from corral.protocol.api.results import Agent, MemberRole, Operation, TaskReport
from corral.protocol.hub.scopes import add_scope, get_scope

Principal = MemberRole | Literal["invitation", "hub"]

# A hub and a host log these, because they may mean that a member exceeds its rights.
LOGGED_ERROR_CODES = (ErrorCode.FORBIDDEN, ErrorCode.INVALID_REQUEST)
_PERMISSIONS: dict[Principal, tuple[HubPermission, ...]] = {
    "invitation": ("greet", "enrol"),
    "reader": ("greet", "read"),
    "client": ("greet", "read", "work"),
    "hub": ("read", "work"),
}
# Other fields stay Raw, so that those which this release does not know are passed on unchanged.
_events_decoder = codec.Decoder(list[dict[str, Raw]])
_key_decoder = codec.Decoder(str)


def require_permission(principal: Principal, request: Request) -> None:
    permission = REQUEST_SPECS[type(request)].permission
    # A host checks its grant for each task, which the hub therefore sends as a request of its own.
    is_batch_for_host = principal == "hub" and isinstance(request, BatchRequest)
    if is_batch_for_host or permission not in _PERMISSIONS.get(principal, ()):
        tag = request.__struct_config__.tag
        if principal == "reader" and permission == "work":
            raise make_forbidden_error(
                f"This invitation is read-only, so it cannot `{tag}`. Ask for another."
            )
        raise make_forbidden_error(
            f"`{tag}` is not allowed over TCP. Send it on the machine itself."
        )


def make_forbidden_error(message: str) -> CorralError:
    return CorralError(ErrorCode.FORBIDDEN, message)


def reject_scoped_keys(request: Request) -> None:
    for name, key in _get_keys(request).items():
        if scope := get_scope(key):
            message = f"The {name} begins with {scope!r}, which is reserved. Choose another."
            raise CorralError(ErrorCode.INVALID_REQUEST, message)


def add_request_scope(scope: str, request: Request) -> Request:
    keys = {name: add_scope(scope, key) for name, key in _get_keys(request).items()}
    return replace(request, **keys) if keys and scope else request


def remove_reply_scope(scope: str, reply: Reply, request_key: str | None = None) -> Reply:
    """Remove `scope` from the keys in `reply`. `request_key` restores one that was shortened."""
    if not scope:
        return reply
    match reply:
        case ErrorReply(call_id, error):
            return ErrorReply(call_id, _unscope_error(scope, error))
        case OperationReply(call_id, operation):
            return OperationReply(call_id, _unscope_operation(scope, operation, request_key))
        case OperationListReply(call_id, operations):
            operations = tuple(_unscope_operation(scope, operation) for operation in operations)
            return OperationListReply(call_id, operations)
        case BatchReply(call_id, batch):
            tasks = tuple(_unscope_task(scope, task) for task in batch.tasks)
            operation = _unscope_operation(scope, batch.operation)
            return BatchReply(call_id, replace(batch, operation=operation, tasks=tasks))
        case AgentReply(call_id, agent):
            return AgentReply(call_id, _unscope_agent(scope, agent))
        case AgentListReply(call_id, agents):
            return AgentListReply(call_id, tuple(_unscope_agent(scope, agent) for agent in agents))
        case PageReply(call_id, page):
            try:
                return PageReply(call_id, replace(page, events=_unscope_events(scope, page.events)))
            except CorralError as malformed_events:
                return ErrorReply(call_id, malformed_events.problem)
    return reply


def _get_keys(request: Request) -> dict[str, str]:
    """Return the key fields that are set, by attribute name."""
    return {
        field.name: key
        for field in get_declared_fields(type(request))
        if field.policy and field.policy.is_key and (key := getattr(request, field.name))
    }


def _unscope_operation(scope: str, operation: Operation, key: str | None = None) -> Operation:
    return replace(
        operation,
        key=key or operation.key.removeprefix(scope),
        parent=_unscope_key(scope, operation.parent),
        corrects=_unscope_key(scope, operation.corrects),
        error=operation.error and _unscope_error(scope, operation.error),
    )


def _unscope_task(scope: str, task: TaskReport) -> TaskReport:
    history = tuple(_unscope_operation(scope, operation) for operation in task.history)
    return replace(task, operation=_unscope_operation(scope, task.operation), history=history)


def _unscope_agent(scope: str, agent: Agent) -> Agent:
    return replace(agent, key=_unscope_key(scope, agent.key))


def _unscope_key(scope: str, key: str | None) -> str | None:
    """Return None for a key of another scope, which must stay hidden."""
    return key.removeprefix(scope) if key and key.startswith(scope) else None


def _unscope_error(scope: str, error: ErrorInfo) -> ErrorInfo:
    return ErrorInfo(error.code, error.message.replace(scope, ""))


def _unscope_events(scope: str, encoded_events: Raw) -> Raw:
    events = _events_decoder.decode(bytes(encoded_events))
    for event in events:
        if "key" in event:
            key = _key_decoder.decode(bytes(event["key"]))
            event["key"] = Raw(codec.encode(key.removeprefix(scope)))
    return Raw(codec.encode(events))
