"""Converts an `{"mcpServers": {...}}` document, as in .mcp.json, to a request's `mcp_config`."""

from collections.abc import Container
from typing import Any, Literal

import msgspec
from msgspec import Struct

from corral.client.arguments import make_invalid_error
from corral.protocol.api.mcp_servers import McpServer, list_required_variables


class _Document(Struct, rename="camel"):
    mcp_servers: dict[str, Any]


class _ServerEntry(Struct, rename="camel"):
    """Other keys are ignored: each editor adds its own."""

    type: Literal["stdio", "http", "streamable-http", "sse"] | None = None
    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str = ""
    headers: dict[str, str] = {}
    disabled: bool = False
    oauth: Any = None
    headers_helper: Any = None


def convert_mcp_config(document: str) -> str | None:
    """The result is sorted and compact, so that the file's layout is no part of its identity."""
    try:
        entries = msgspec.json.decode(document, type=_Document).mcp_servers
    except msgspec.ValidationError as error:
        advice = 'Write {"mcpServers": {"NAME": {"command": ..., "args": [...]}}}'
        raise make_invalid_error("mcp_config", f"{error}. {advice}") from None
    servers = {}
    for name, table in entries.items():
        try:
            if not (entry := msgspec.convert(table, _ServerEntry)).disabled:
                servers[name] = _convert_server(entry)
        except ValueError as error:
            raise make_invalid_error("mcp_config", f"server {name!r}: {error}") from None
    return msgspec.json.encode(servers, order="sorted").decode() if servers else None


def check_variables(mcp_config: str | None, variable_names: Container[str]) -> None:
    """Only the launch expands them, so that no secret is stored."""
    for name in list_required_variables(mcp_config):
        if name not in variable_names:
            reason = f"the variable {name} is not set. Export it, or use --env"
            raise make_invalid_error("mcp_config", reason)


def _convert_server(entry: _ServerEntry) -> McpServer:
    if entry.oauth or entry.headers_helper:
        raise ValueError("`oauth` and `headersHelper` are not supported. Use `headers`")
    command = (entry.command, *entry.args) if entry.command else ()
    return McpServer(command, entry.env, entry.url or None, entry.headers, entry.type == "sse")
