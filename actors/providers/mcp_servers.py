"""Gives an agent the MCP servers of `--mcp-config` and of its provider's configuration."""

from collections.abc import Mapping

import msgspec

from corral.actors.providers import acp_client
from corral.actors.providers.adapter import Setup
from corral.protocol.api.mcp_servers import McpServer, expand_variables, has_variables

_STARTUP_TIMEOUT_S = 60  # Codex's default is too short for `npx` to download a server


def has_configured_servers(setup: Setup) -> bool:
    return bool(setup.profile.mcp_transports) and setup.mode != "llm"


def needs_secrets(setup: Setup) -> bool:
    """Whether the request that names the servers must go through `complete_servers`."""
    return has_configured_servers(setup) or has_variables(setup.mcp_config)


def complete_servers(
    data: bytes, servers: Mapping[str, McpServer], variables: Mapping[str, str]
) -> bytes:
    """Expand `variables` in the servers of an encoded request, and add the other `servers`."""
    match request := msgspec.json.decode(data):
        case {"request": {"servers": entries} as body}:
            body["servers"] = format_claude_servers(servers) | expand_variables(entries, variables)
        case {"params": {"config": entries} as params}:
            params["config"] = format_codex_servers(servers) | {
                key: expand_variables(value, variables) if key.startswith("mcp_servers.") else value
                for key, value in entries.items()
            }
        case {"params": {"mcpServers": entries} as params}:
            names = {entry["name"] for entry in entries}
            others = {name: server for name, server in servers.items() if name not in names}
            params["mcpServers"] = expand_variables(entries, variables)
            params["mcpServers"] += acp_client.format_mcp_servers(others)
    return msgspec.json.encode(request) + b"\n"


def format_claude_servers(servers: Mapping[str, McpServer]) -> dict[str, object]:
    return {
        name: {"type": server.transport, **_format_endpoint(server, "headers")}
        for name, server in servers.items()
    }


def format_codex_servers(servers: Mapping[str, McpServer]) -> dict[str, object]:
    """Return entries for a thread's `config`. Dotted keys leave the user's own servers in place."""
    startup = {"required": True, "startup_timeout_sec": _STARTUP_TIMEOUT_S}
    return {
        f"mcp_servers.{name}": _format_endpoint(server, "http_headers") | startup
        for name, server in servers.items()
    }


def _format_endpoint(server: McpServer, headers_key: str) -> dict[str, object]:
    if server.url:
        return {"url": server.url, headers_key: server.headers}
    return {"command": server.command[0], "args": server.command[1:], "env": server.env}
