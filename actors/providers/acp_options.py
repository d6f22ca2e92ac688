"""How an ACP agent receives the options of an agent, and which of them it cannot honour."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from corral.actors.providers import acp_client, acp_traits, delegation
from corral.actors.providers.adapter import Setup, build_unsupported_error
from corral.actors.providers.json_values import get_field, get_list, get_string
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.mcp_servers import decode_mcp_config, has_variables

FORK_DIRECTORY_ERROR = build_unsupported_error(
    "--fork into another directory than the source's. Omit --worktree and --cwd"
)
RESUME_DIRECTORY_ERROR = ErrorInfo(
    ErrorCode.CANNOT_RESUME,
    "The agent has no such conversation in this directory. Check the id of --resume-session, and "
    "use the directory in which it began.",
)


class EffortOption(Struct, frozen=True):
    """The config option for the reasoning effort, which depends on the selected model."""

    id: str
    levels: tuple[str, ...]


def build_arguments(setup: Setup) -> tuple[str, ...]:
    """A known program takes some options only on its command line."""
    flags = _get_option_flags(setup)
    values = {
        "--model": (setup.model,),
        "--system-prompt": (setup.system_prompt,),
        "--add-dir": setup.add_dir,
        "--mcp-config": (_encode_stdio_servers(setup),) if "--mcp-config" in flags else (),
    }
    arguments = (
        f"{flag}={value}" for name, flag in flags.items() for value in values[name] if value
    )
    traits = acp_traits.get_program_traits(setup.profile.program)
    return (*traits.arguments, *arguments, *setup.agent_arg)


def find_unsupported_option(
    program: str | None, agent_arg: Sequence[str], add_dir: Sequence[str]
) -> str:
    """Return what `program` is known not to honour, with the next step, or ""."""
    traits = acp_traits.get_program_traits(program)
    if agent_arg and traits.ignores_arguments:
        return "--agent-arg: it ignores its command line. Use `options` or `env` in config.toml"
    splits_paths = traits.option_flags.get("--add-dir") == "--include-directories"
    for directory in add_dir if splits_paths else ():
        if "," in directory:
            return f"--add-dir {directory!r}: it splits a path at a comma. Rename the directory"
    return ""


def build_session_params(setup: Setup) -> dict[str, object]:
    """Return the options' parameters for the request that opens a session."""
    flags, params = _get_option_flags(setup), dict[str, object]()
    if setup.system_prompt and "--system-prompt" not in flags:
        content = [{"type": "text", "text": setup.system_prompt}]
        params["systemPrompt"] = {"mode": "append", "content": content}
    if setup.add_dir and "--add-dir" not in flags:
        params["additionalDirectories"] = setup.add_dir
    return params


def check_capabilities(
    setup: Setup, capabilities: Any, traits: acp_traits.Traits
) -> ErrorInfo | None:
    """An agent silently ignores a parameter that it does not advertise."""
    params = build_session_params(setup)
    for name, capability, is_required in (
        ("--system-prompt", "systemPrompt", "systemPrompt" in params),
        ("--add-dir", "additionalDirectories", "additionalDirectories" in params),
        ("--fork", "fork", setup.fork and setup.resume),
    ):
        if is_required and get_field(capabilities, "sessionCapabilities", capability) is None:
            return build_unsupported_error(f"{name}. Remove it, or use another provider")
    if setup.system_prompt and setup.is_foreign and traits.keeps_first_system_prompt:
        return build_unsupported_error(
            "--system-prompt with --fork or --resume-session. Use the provider codex"
        )
    for name, server in decode_mcp_config(setup.mcp_config).items():
        if server.url and not get_field(capabilities, "mcpCapabilities", server.transport):
            return build_unsupported_error(
                f"--mcp-config: the server {name!r} uses {server.transport}. Use another transport"
            )
    return _check_stdio_servers(setup) if traits.ignores_stdio_servers else None


def parse_option_error(setup: Setup, error: Any) -> ErrorInfo | None:
    """Return an error if the failure of a handshake request shows an unsupported option."""
    if setup.mcp_config and "untrusted folder" in (get_string(error, "data", "details") or ""):
        return build_unsupported_error(  # see `acp_traits.GEMINI_TRUSTED_MODE`
            "--mcp-config in a directory that it does not trust. Trust the directory in gemini, "
            "or set GEMINI_CLI_TRUST_WORKSPACE=true"
        )
    return None


def has_model_flag(setup: Setup) -> bool:
    return "--model" in _get_option_flags(setup)


def find_config_option(options: Any, category: str) -> Any:
    matches = (option for option in get_list(options) if get_field(option, "category") == category)
    return next(matches, None)


def parse_effort_option(options: Any) -> EffortOption | None:
    option = find_config_option(options, "thought_level")
    # An entry is a value, or a group of values.
    entries = get_list(option, "options")
    choices = (choice for entry in entries for choice in get_list(entry, "options") or [entry])
    levels = tuple(filter(None, (get_string(choice, "value") for choice in choices)))
    option_id = get_string(option, "id")
    return EffortOption(option_id, levels) if option_id and levels else None


def build_effort_error(effort: str | None, option: EffortOption | None) -> ErrorInfo:
    if option:
        levels = ", ".join(option.levels)
        return build_unsupported_error(f"--effort {effort!r}. Use one of {levels:.200}")
    return build_unsupported_error("--effort with this model. Remove it, or use another --model")


def _encode_stdio_servers(setup: Setup) -> str:
    """Return Copilot's configuration. It omits `env`, since any user can read a command line."""
    entries = delegation.build_acp_servers(setup.delegation)
    entries += acp_client.format_mcp_servers(decode_mcp_config(setup.mcp_config))
    servers = {
        entry["name"]: {"command": entry["command"], "args": entry["args"], "tools": ["*"]}
        for entry in entries
        if "command" in entry and not entry["env"]
    }
    return msgspec.json.encode({"mcpServers": servers}).decode() if servers else ""


def _check_stdio_servers(setup: Setup) -> ErrorInfo | None:
    """Return an error unless `_encode_stdio_servers` has passed every stdio server."""
    servers = [server for server in decode_mcp_config(setup.mcp_config).values() if server.command]
    if (
        ("stdio" in setup.profile.mcp_transports and setup.mode == "agent")
        or any(server.env or any(map(has_variables, server.command)) for server in servers)
        or ((servers or setup.delegation) and "--mcp-config" not in _get_option_flags(setup))
    ):
        return build_unsupported_error(
            "a stdio MCP server over ACP. Add the server to the agent's own configuration"
        )
    return None


def _get_option_flags(setup: Setup) -> dict[str, str]:
    return acp_traits.get_program_traits(setup.profile.program).option_flags
