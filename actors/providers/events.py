"""The events into which every provider adapter translates its agent's output."""

from typing import Any, Literal, TypeGuard
lazy import hashlib

from msgspec import Struct, field

from corral.actors.providers.services import Service
from corral.protocol.api.errors import ErrorInfo
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import Outage


class WriteInput(Struct, frozen=True):
    """Bytes for the agent's stdin."""

    data: bytes
    # The keeper client adds the configured MCP servers to `data`, and expands their variables.
    needs_mcp_servers: bool = field(default=False, name="names_servers")


class Ready(Struct, frozen=True):
    """The conversation is open. It repeats if `session_id` changes, which is "" until saved."""

    session_id: str | None


class NotReady(Struct, frozen=True):
    """The conversation cannot be opened."""

    problem: ErrorInfo


class TextChunk(Struct, frozen=True):
    type: Literal["text", "thought", "log", "stderr", "verify"]
    text: str
    raw: bytes | None = None  # a command's exact stdout, if `text` has a replacement character


class NewAnswer(Struct, frozen=True):
    """Any later text replaces the text so far as the turn's answer."""


class ToolCall(Struct, frozen=True):
    """A tool call has started, or has new details."""

    id: str
    title: str | None = None
    kind: str | None = None  # as in ACP: read, search, think, edit, delete, move, execute, fetch
    input: Any = None
    paths: tuple[str, ...] = ()
    name: str | None = None  # the agent's own name for the tool


class ToolResult(Struct, frozen=True):
    id: str
    status: Literal["completed", "failed", "canceled"]
    text: str | None = None


class Plan(Struct, frozen=True):
    entries: list[dict[str, str]]


class PermissionRequested(Struct, frozen=True):
    """A permission request. `token` identifies it in `encode_permission_response`."""

    token: str
    call: ToolCall
    can_allow: bool = True  # the agent offers a way to allow it just this once
    reason: str | None = None  # the agent's own explanation
    cwd: str | None = None  # the directory in which a command would run
    content: str | None = None  # what an edit would write: a diff, or the new text
    leaves_sandbox: bool = False  # it would run outside the agent's own sandbox, or widen that
    forced: bool = False  # the user's own rule or the agent's safety check requires the request
    content_hashes: tuple[str, ...] = ()  # of the new texts that `content` was made from


class PermissionWithdrawn(Struct, frozen=True):
    """The agent has canceled the permission request with this `token`."""

    token: str
    # The protocol still requires a response.
    requires_response: bool = field(default=False, name="awaits_answer")


class ServiceRequested(Struct, frozen=True):
    """A file or terminal request. `token` identifies it in `encode_service_response`."""

    token: str
    service: Service


class UsageReport(Struct, frozen=True, omit_defaults=True):
    """The running turn's cumulative usage. It replaces the turn's earlier reports.

    The session validates the values, so an adapter may forward them unchecked.
    """

    input_tokens: int = 0  # including the cached ones
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float | None = None  # only if the agent reports a cost
    model: Unredacted[str | None] = None
    # Set if this report adds exactly one model call: its input tokens, which decide its price tier.
    call_input_tokens: int | None = None


def is_count(value: Any) -> TypeGuard[int]:
    """JSON does not distinguish 7 from 7.0."""
    return type(value) in (int, float) and 0 <= value < 1 << 53 and value == int(value)


def is_cost(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and 0 <= value < 1e9


class TurnStarted(Struct, frozen=True):
    """The agent has started a turn without a prompt. `TurnEnded(unprompted=True)` ends it."""


class Retrying(Struct, frozen=True):
    """A model call has failed, and the agent will retry it. The session may abort the turn."""

    problem: ErrorInfo
    delay_s: float | None = None
    attempt: int | None = None
    follows_output: bool = False  # the model has responded in this turn, perhaps with no event
    # If false, an interrupt removes the turn from the agent's history: its prompt and tool calls.
    is_turn_retained: bool = True


class TurnEnded(Struct, frozen=True):
    """The turn has ended. If it carries no error, the agent reports success."""

    problem: ErrorInfo | None = None
    interrupted: bool = False
    unprompted: bool = False
    outage: Outage | None = None  # if the error may pass


ProviderEvent = (
    WriteInput
    | Ready
    | NotReady
    | TextChunk
    | NewAnswer
    | ToolCall
    | ToolResult
    | Plan
    | PermissionRequested
    | PermissionWithdrawn
    | ServiceRequested
    | UsageReport
    | Retrying
    | TurnStarted
    | TurnEnded
)


def hash_content(text: str) -> str:
    """Hash `text` as a diff shows it: without a BOM, and with normalized line endings."""
    lines = text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")
    return hashlib.sha256(lines.encode(errors="surrogatepass")).hexdigest()
