"""MCP servers, as config.toml and a request's `mcp_config` declare them."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from corral.protocol.api.requests import StrictStruct

_NulFreeText = Annotated[str, Meta(pattern=r"^[^\x00]*$")]
_VariableName = Annotated[str, Meta(pattern=r"^[^\x00=]+$")]
_NonEmptyText = Annotated[str, Meta(min_length=1)]
_VARIABLE = r'\$\{(\w+)(?::-([^}"]*))?\}'  # ${NAME} or ${NAME:-DEFAULT}


class McpServer(StrictStruct, frozen=True):
    """A program to start, or a URL to call."""

    command: tuple[_NulFreeText, ...] = ()
    env: dict[_VariableName, _NulFreeText] = {}  # noqa: RUF012 - msgspec copies the default
    url: _NonEmptyText | None = None
    headers: dict[_NonEmptyText, _NulFreeText] = {}  # noqa: RUF012
    sse: bool = False

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError("an MCP server needs either `command` or `url`")
        if (self.url and self.env) or (self.command and (self.headers or self.sse)):
            raise ValueError("`env` goes with `command`, and `headers` and `sse` with `url`")

    @property
    def transport(self) -> str:
        return "stdio" if self.command else "sse" if self.sse else "http"


def decode_mcp_config(mcp_config: str | None) -> dict[str, McpServer]:
    """Raise a ValueError if it is invalid, which the gateway has checked for a stored request."""
    servers = msgspec.json.decode(mcp_config or "{}", type=dict[str, McpServer])
    for name in servers:
        # Agents put the name into the names of tools, and into dotted settings keys.
        if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
            raise ValueError(f"the name {name!r} is not 1 to 64 letters, digits, `-` or `_`")
    return servers


def has_variables(text: str | None) -> bool:
    return bool(text and re.search(_VARIABLE, text))


def list_required_variables(mcp_config: str | None) -> tuple[str, ...]:
    """Return the names of the variables that have no default."""
    matches = re.finditer(_VARIABLE, mcp_config) if mcp_config else ()
    return tuple(sorted({match[1] for match in matches if match[2] is None}))


def expand_variables(value: Any, variables: Mapping[str, str]) -> Any:
    """Expand each string in the JSON `value`. A variable that is unset or empty has its default."""
    match value:
        case str():
            return re.sub(_VARIABLE, lambda match: variables.get(match[1]) or match[2] or "", value)
        case list():
            return [expand_variables(item, variables) for item in value]
        case dict():
            return {name: expand_variables(item, variables) for name, item in value.items()}
    return value
