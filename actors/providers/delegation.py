"""Configures `corral mcp` in each kind of agent, and recognizes calls to its tools."""

import re
from typing import Any

import msgspec

from corral.actors.providers.adapter import Profile
from corral.actors.providers.json_values import get_field, get_string
from corral.protocol.api.errors import ErrorCode
from corral.protocol.sandboxed_delegation import RELAY_COMMAND
from corral.protocol.storage.records import AgentRecord, make_failure

SERVER_NAME = "corral"
TOOLS_UNSUPPORTED = make_failure(
    ErrorCode.START_FAILED,
    "--delegate needs an agent that takes tools: not `--mode llm`, a wrapper or a plain command.",
)
# A blocking tool returns `pending` before the agent's tool timeout or the stall timeout expires.
_ACP_WAIT_S, _NATIVE_WAIT_S = 50, 600
_STARTUP_TIMEOUT_S = 60
_TOOLS = "(?:spawn_agents|send|wait|status|logs|cancel)"
_TOOL_NAME = re.compile(rf"mcp__{SERVER_NAME}__{_TOOLS}")


def build_server_command(profile: Profile, agent: AgentRecord) -> tuple[str, ...]:
    """Return the command that `agent` runs for the tools. In a sandbox, that is a relay."""
    if not agent.delegate:
        return ()
    if agent.sandbox:
        return RELAY_COMMAND
    return (*profile.mcp_command, *_build_caller_options(agent))


def build_outside_command(profile: Profile, agent: AgentRecord) -> tuple[str, ...]:
    """Return the server that the keeper of a sandboxed `agent` starts for each relay."""
    if not agent.delegate:
        return ()
    wait_s = _ACP_WAIT_S if agent.kind == "acp" else _NATIVE_WAIT_S
    options = (f"--sandboxed-root={agent.cwd}", f"--max-wait={wait_s}")
    return (*profile.mcp_command, *_build_caller_options(agent), *options)


def build_acp_servers(command: tuple[str, ...]) -> list[dict[str, object]]:
    if not command:
        return []
    return [{"name": SERVER_NAME, **_build_server_entry(command, _ACP_WAIT_S), "env": []}]


def build_claude_arguments(command: tuple[str, ...]) -> tuple[str, ...]:
    if not command:
        return ()
    # Without `alwaysLoad`, the model would see the tools only if it searched for them.
    server = _build_server_entry(command, _NATIVE_WAIT_S) | {"alwaysLoad": True}
    servers = {"mcpServers": {SERVER_NAME: server}}
    return (f"--mcp-config={msgspec.json.encode(servers).decode()}",)


def build_codex_config(command: tuple[str, ...]) -> dict[str, object]:
    """An entry for a thread's `config`. The dotted key leaves the user's own servers in place."""
    if not command:
        return {}
    timeouts = {"startup_timeout_sec": _STARTUP_TIMEOUT_S, "tool_timeout_sec": 2 * _NATIVE_WAIT_S}
    server = _build_server_entry(command, _NATIVE_WAIT_S) | timeouts | {"required": True}
    return {f"mcp_servers.{SERVER_NAME}": server}


def parse_acp_tool_name(title: str | None, tool_input: Any) -> str | None:
    """ACP does not identify a tool's server. Three agents put it in the title or the input."""
    if title == "Approve MCP tool call" and get_field(tool_input, "server_name") == SERVER_NAME:
        quoted = (get_string(tool_input, "request", "message") or "").split('"')[1:2]
        title = f"mcp__{SERVER_NAME}__{''.join(quoted)}"
    elif title and title.startswith(f"{SERVER_NAME}_"):  # opencode
        title = f"mcp__{SERVER_NAME}__{title.removeprefix(f'{SERVER_NAME}_')}"
    return title if title and _TOOL_NAME.fullmatch(title) else None


def is_delegation_tool(name: str | None, kind: str | None) -> bool:
    """For any other `kind`, such as a command, the model controls the title."""
    return bool(name and kind in (None, "other") and _TOOL_NAME.fullmatch(name))


def _build_caller_options(agent: AgentRecord) -> tuple[str, ...]:
    return (f"--agent={agent.id}", f"--permissions={agent.permissions}")


def _build_server_entry(command: tuple[str, ...], wait_s: int) -> dict[str, object]:
    return {"command": command[0], "args": [*command[1:], f"--max-wait={wait_s}"]}
