"""What the gateway sends back: one Reply subclass for each kind of result.

On the wire a reply has no tag. It is the call's `id`, and either `error` or the result's field.
"""

from collections.abc import Callable, Container
from functools import cache
from typing import TYPE_CHECKING, Any

from msgspec import Raw, Struct, defstruct, field, structs

from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.metrics import Metrics
from corral.protocol.api.results import (
    Agent,
    BatchPage,
    Collection,
    Diff,
    Member,
    Operation,
    Spending,
    Status,
    Workspace,
)
from corral.protocol.redaction import Unredacted


class Welcome(Struct, frozen=True):
    protocol: int
    release: str
    features: tuple[str, ...]


class Page(Struct, frozen=True):
    agent_id: Unredacted[str]
    events: Raw  # a JSON array of Events, copied from the log without being parsed
    more: bool  # whether further events are stored or, with `follow`, may still be logged


class ShutdownResult(Struct, frozen=True):
    """The daemon is about to exit, unless `unconfirmed` names work that is not proven ended."""

    unconfirmed: Unredacted[tuple[str, ...]] = ()
    # Agents whose processes no daemon could prove ended.
    unaccounted: Unredacted[tuple[str, ...]] = ()


class Reply(Struct, frozen=True):
    """The base of all replies. The first field that a subclass adds identifies it on the wire."""

    id: Unredacted[str]


class ErrorReply(Reply, frozen=True):
    error: ErrorInfo


class OperationReply(Reply, frozen=True):
    operation: Operation


class OperationListReply(Reply, frozen=True):
    operations: tuple[Operation, ...]
    caller_key: str | None = None  # the latest operation of the calling agent


class BatchReply(Reply, frozen=True):
    batch: BatchPage


class AgentReply(Reply, frozen=True):
    agent: Agent


class AgentListReply(Reply, frozen=True):
    agents: tuple[Agent, ...]


class SpendingReply(Reply, frozen=True):
    spending: tuple[Spending, ...]


class WorkspaceReply(Reply, frozen=True):
    workspace: Workspace


class WorkspaceListReply(Reply, frozen=True):
    workspaces: tuple[Workspace, ...] = ()


class DiffReply(Reply, frozen=True):
    diff: Diff


class CollectionReply(Reply, frozen=True):
    collection: Collection


class PageReply(Reply, frozen=True):
    page: Page


class RevisionReply(Reply, frozen=True):
    revision: str


class WelcomeReply(Reply, frozen=True):
    welcome: Welcome


class PingReply(Reply, frozen=True):
    working: bool


class ShutdownReply(Reply, frozen=True):
    shutdown_result: ShutdownResult = field(name="farewell")


class MetricsReply(Reply, frozen=True):
    metrics: Metrics = field(name="vitals")


class MemberListReply(Reply, frozen=True, omit_defaults=True):
    members: tuple[Member, ...]
    endpoint: str | None = None  # while the hub listens


class EndpointReply(Reply, frozen=True, omit_defaults=True):
    endpoint: str | None = None


class TokenReply(Reply, frozen=True):
    token: str


class MemberReply(Reply, frozen=True, omit_defaults=True):
    member: Member | None = None  # None if this host has joined no hub


_REPLY_TYPES = {
    subclass.__struct_encode_fields__[1]: subclass for subclass in Reply.__subclasses__()
}

# msgspec decodes only tagged unions. So a reply inside a message is decoded as the union of the
# fields of all subclasses, and then narrowed. No other code sees that Struct.
if TYPE_CHECKING:
    AnyReply = Reply
else:
    AnyReply = defstruct(
        "Reply",
        [
            (name, subclass.__annotations__[name] | None, field(default=None, name=encoded_name))
            for subclass in _REPLY_TYPES.values()
            for name, encoded_name in zip(
                subclass.__struct_fields__[1:], subclass.__struct_encode_fields__[1:], strict=True
            )
        ],
        bases=(Reply,),
        module=__name__,
        omit_defaults=True,
    )

_fields_decoder = codec.Decoder(dict[str, Raw])
_get_decoder: Callable[[type[Reply]], codec.Decoder[Reply]] = cache(codec.Decoder)
_NULL, _EMPTY_ARRAY = Raw(b"null"), Raw(b"[]")


class HasReply:
    """A mixin for a Struct with a field `reply: AnyReply`, which it narrows after decoding."""

    __slots__ = ()

    def __post_init__(self: Any) -> None:
        if type(self.reply) is AnyReply:
            structs.force_setattr(self, "reply", _narrow_reply(self.reply))


def decode_reply(frame: bytes) -> Reply:
    """Build a decoder only for the frame's type, because one for AnyReply takes a millisecond."""
    fields = {name: raw for name, raw in _fields_decoder.decode(frame).items() if raw != _NULL}
    has_workspaces = fields.get("workspaces", _EMPTY_ARRAY) != _EMPTY_ARRAY
    reply = _get_decoder(_find_reply_type(fields, has_workspaces)).decode(frame)
    return _replace_status(reply, "queued", "waiting")


def prepare_for_wire(reply: Reply) -> Reply:
    """Release 0.1 cannot decode the status `waiting`, so it is sent as `queued` with `retry_at`."""
    return _replace_status(reply, "waiting", "queued")


def _replace_status(reply: Reply, old_status: Status, new_status: Status) -> Reply:
    def convert_agent(agent: Agent) -> Agent:
        is_match = agent.retry_at is not None and agent.status == old_status
        return structs.replace(agent, status=new_status) if is_match else agent

    if isinstance(reply, AgentReply):
        return AgentReply(reply.id, convert_agent(reply.agent))
    if isinstance(reply, AgentListReply):
        return AgentListReply(reply.id, tuple(map(convert_agent, reply.agents)))
    return reply


def check_reply[R: Reply](reply: Reply, reply_type: type[R]) -> R:
    """Return `reply` as the `reply_type` of its request, or raise its error."""
    if isinstance(reply, reply_type):
        return reply
    if isinstance(reply, ErrorReply):
        raise CorralError(reply.error.code, reply.error.message)
    try:
        return reply_type(reply.id)  # its result is optional, and absent
    except TypeError:
        message = (
            f"The daemon sent {type(reply).__name__}, but {reply_type.__name__} was expected. "
            "Update corral, then run `corral daemon restart`."
        )
        raise CorralError(ErrorCode.VERSION_MISMATCH, message) from None


def _narrow_reply(reply: Any) -> Reply:
    fields = zip(reply.__struct_encode_fields__, structs.astuple(reply), strict=True)
    encoded_names = {name for name, value in fields if value is not None}
    reply_type = _find_reply_type(encoded_names, bool(reply.workspaces))
    return reply_type(*[getattr(reply, name) for name in reply_type.__struct_fields__])


def _find_reply_type(encoded_names: Container[str], has_workspaces: bool) -> type[Reply]:
    if has_workspaces:  # a hub of release 0.1 adds an empty `agents`
        return WorkspaceListReply
    for first_field, reply_type in _REPLY_TYPES.items():
        if first_field in encoded_names:
            return reply_type
    return Reply
