"""The parts of ACP v1 that corral reads. Fields that agents vary or extend are `Any`."""

from typing import Any

from msgspec import UNSET, Struct, field

from corral.actors.providers.json_lines import encode_line

# An extension's request may use any type under any name, and must still get a response.
_NonObject = list[Any] | str | float | bool | None


class SessionUpdate(Struct, rename="camel"):
    """A `session/update`, or the tool call of a permission request."""

    session_update: Any = None
    content: Any = None
    tool_call_id: Any = None
    title: Any = None
    kind: Any = None
    status: Any = None
    raw_input: Any = None
    locations: Any = None
    entries: Any = None
    name: Any = None
    cost: Any = None
    usage: Any = None
    model: Any = None
    config_options: Any = None
    available_commands: Any = None
    message_id: Any = None
    description: Any = None
    used: Any = None
    meta: Any = field(name="_meta", default=None)


class AcpParams(Struct, rename="camel"):
    update: SessionUpdate | _NonObject = None
    tool_call: SessionUpdate | _NonObject = None
    options: Any = None
    request_id: Any = None
    description: Any = None
    message: Any = None
    meta: Any = field(name="_meta", default=None)
    # Copilot's session events.
    type: Any = None
    data: Any = None
    agent_id: Any = None
    # Qwen Code's retries.
    delay_ms: Any = None
    status_code: Any = None
    error_message: Any = None
    # Files and terminals.
    path: Any = None
    line: Any = None
    limit: Any = None
    content: Any = None
    command: Any = None
    args: Any = None
    env: Any = None
    cwd: Any = None
    output_byte_limit: Any = None
    terminal_id: Any = None


class AcpFrame(Struct):
    """JSON-RPC. A request has a `method` and an `id`; each side numbers its own requests."""

    id: int | float | str | None = None
    method: str | None = None
    params: AcpParams | _NonObject = None
    result: Any = UNSET
    error: Any = None

    def __post_init__(self) -> None:
        if self.method is None and self.result is UNSET and self.error is None:
            raise ValueError("not a JSON-RPC message: it has no method, result or error")


def encode_frame(**members: object) -> bytes:
    return encode_line({"jsonrpc": "2.0", **members})
