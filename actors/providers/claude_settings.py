"""The arguments and handshake requests that configure one Claude Code process."""

from typing import Any

from corral.actors.providers import delegation, errors, mcp_servers
from corral.actors.providers.adapter import Setup, build_unsupported_error
from corral.actors.providers.json_values import get_field, get_name
from corral.actors.providers.output_schemas import parse_claude_schema
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.mcp_servers import decode_mcp_config

SET_SERVERS = "mcp_set_servers"
_ARGUMENTS = (
    "--print",
    "--verbose",
    "--input-format=stream-json",
    "--output-format=stream-json",
    "--include-partial-messages",
    "--include-hook-events",  # for the reason of a hook that stops a turn
    "--permission-prompt-tool=stdio",
    "--permission-mode=default",  # overrides the user's settings
    "--disallowedTools=AskUserQuestion",  # a permission request can only be allowed or denied
)


def build_arguments(setup: Setup) -> tuple[str, ...]:
    return (
        *_ARGUMENTS,
        *([f"--resume={setup.resume}"] if setup.resume else []),
        *(["--fork-session"] if setup.resume and setup.fork else []),
        *([f"--model={setup.model}"] if setup.model else []),
        *([f"--effort={setup.effort}"] if setup.effort else []),
        *(f"--add-dir={directory}" for directory in setup.add_dir),
        *(["--tools=", "--strict-mcp-config"] if setup.mode == "llm" else []),
        *(["--setting-sources=user"] if setup.untrusted else []),
        *delegation.build_claude_arguments(setup.delegation),
        *setup.agent_arg,
    )


def list_requests(setup: Setup) -> list[dict[str, object]]:
    """The control requests of the handshake, in order."""
    initialize: dict[str, object] = {"subtype": "initialize"}
    if setup.system_prompt:
        initialize["appendSystemPrompt"] = setup.system_prompt
        if setup.resume:  # Claude would reuse the prompt with which the conversation began
            initialize["systemPromptSnapshot"] = False
    if schema := parse_claude_schema(setup.schema):
        initialize["jsonSchema"] = schema
    requests = [initialize]
    if settings := build_nesting_settings(setup):
        requests.append({"subtype": "apply_flag_settings", "settings": settings})
    if setup.effort:
        requests.append({"subtype": "get_settings"})
    if setup.mcp_config or mcp_servers.has_configured_servers(setup):
        servers = mcp_servers.format_claude_servers(decode_mcp_config(setup.mcp_config))
        requests.append({"subtype": SET_SERVERS, "servers": servers})
    return requests


def build_nesting_settings(setup: Setup) -> dict[str, object]:
    """Root cannot mount a new /proc in corral's sandbox, so Claude's own must reuse that one."""
    if setup.sandboxed and setup.profile.is_root:
        return {"sandbox": {"enableWeakerNestedSandbox": True}}
    return {}


def check_response(setup: Setup, subtype: object, response: Any) -> ErrorInfo | None:
    """Claude would run without an effort level that the model lacks, or a server that failed."""
    if subtype == "get_settings" and get_name(response, "applied", "effort") != setup.effort:
        model, effort = (get_name(response, "applied", name) for name in ("model", "effort"))
        return build_unsupported_error(
            f"--effort {setup.effort!r}: with the model {model!r} and your settings, it would use "
            f"{repr(effort) if effort else 'no level'}. Change --effort or --model"
        )
    failures = get_field(response, "errors")
    if subtype == SET_SERVERS and failures and isinstance(failures, dict):
        details = (f"MCP server {name!r}: {get_name(error)}" for name, error in failures.items())
        return errors.build_error(ErrorCode.START_FAILED, "; ".join(details))
    return None
