"""Settings that corral gives Codex for one process or thread. None is written to a file."""

from pathlib import PurePosixPath
from typing import Any

import msgspec

from corral.actors.providers import delegation, mcp_servers
from corral.actors.providers.adapter import Setup
from corral.actors.providers.codex_sandbox import HOOK_COMMAND
from corral.actors.providers.json_values import (
    get_field,
    get_list,
    get_name,
    get_string,
    join_strings,
)
from corral.protocol.api.mcp_servers import decode_mcp_config

MAX_MODELS = 100
_TOOL_FEATURES = (
    *("apps", "browser_use", "code_mode", "code_mode_host", "computer_use", "goals"),
    *("image_generation", "model_catalog_lookup", "multi_agent", "plugins", "shell_tool"),
    *("sleep_tool", "tool_suggest", "view_image", "defer_async_user_messaging"),
)
_DISABLED = {"enabled": False}
_NO_TOOLS = {
    "features": dict.fromkeys(_TOOL_FEATURES, False),
    "tools": {"update_plan": _DISABLED, "experimental_request_user_input": _DISABLED},
    "agents": _DISABLED,
    "web_search": "disabled",
}
_WRITABLE_SANDBOXES = ("workspace-write", "danger-full-access", ":workspace", ":danger-full-access")
_MARKED_UNTRUSTED = "is marked as untrusted"  # Codex keeps this text stable for its clients


def build_arguments(setup: Setup) -> tuple[str, ...]:
    hook = f'{{type="command",command={_quote_toml(HOOK_COMMAND)}}}'
    arguments: tuple[str, ...] = (
        "app-server",
        "-c",
        f'hooks.PermissionRequest=[{{matcher="Bash",hooks=[{hook}]}}]',
    )
    arguments += setup.agent_arg
    return arguments + build_untrusted_arguments(setup) if setup.untrusted else arguments


def build_untrusted_arguments(setup: Setup) -> tuple[str, ...]:
    entries = (f'{_quote_toml(path)}={{trust_level="untrusted"}}' for path in _list_parents(setup))
    return ("-c", f"projects={{{','.join(entries)}}}")


def list_queries(setup: Setup) -> dict[str, dict[str, object]]:
    """The requests, by method, whose results `build_overrides` needs before a thread opens."""
    queries: dict[str, dict[str, object]] = {}
    if setup.mode != "llm":
        queries["hooks/list"] = {"cwds": [setup.cwd]}
    if setup.untrusted:
        queries["skills/list"] = {"cwds": [setup.cwd]}
    if setup.effort:
        queries["model/list"] = {"includeHidden": True, "limit": MAX_MODELS}
    return queries | {"config/read": {"cwd": setup.cwd, "includeLayers": True}}


def build_thread_request(setup: Setup, overrides: dict[str, Any]) -> tuple[str, dict[str, object]]:
    """Return the method and the parameters that open the thread."""
    config = overrides | mcp_servers.format_codex_servers(decode_mcp_config(setup.mcp_config))
    if setup.effort:
        config["model_reasoning_effort"] = setup.effort
    params: dict[str, object] = {
        "config": config | delegation.build_codex_config(setup.delegation),
        # Send every permission request to corral, regardless of the user's configuration.
        "approvalPolicy": "untrusted",
        "approvalsReviewer": "user",
        "model": setup.model,
    }
    if setup.mode == "llm":
        params["sandbox"] = "read-only"
    if setup.add_dir:
        params["runtimeWorkspaceRoots"] = [setup.cwd, *setup.add_dir]
    if not setup.resume:
        # Given a `cwd`, which defaults to its own, Codex would save the project as trusted.
        return "thread/start", params
    params |= {"threadId": setup.resume, "cwd": setup.cwd, "excludeTurns": True}
    return "thread/fork" if setup.fork else "thread/resume", params


def find_models_without_effort(setup: Setup, result: Any) -> dict[str, str]:
    """Return the levels of each listed model that lacks `setup.effort`, which Codex would send."""
    models = {}
    for model in get_list(result, "data")[:MAX_MODELS]:
        entries = get_list(model, "supportedReasoningEfforts")
        levels = [get_name(entry, "reasoningEffort") for entry in entries]
        if setup.effort not in levels:
            models[get_name(model, "model")] = get_name(", ".join(levels))
    return models


def build_overrides(setup: Setup, method: str, result: Any) -> dict[str, object]:
    """Return the part of the thread's `config` that follows from one query's result."""
    if method == "config/read":
        overrides = _build_project_overrides(setup, result) | _build_tool_overrides(setup, result)
        if setup.system_prompt:
            configured = get_field(result, "config", "developer_instructions")
            instructions = join_strings("\n\n", configured, setup.system_prompt)
            overrides["developer_instructions"] = instructions
        return overrides
    entry = next(iter(get_list(result, "data")), None)
    if method == "skills/list":  # Codex loads even an untrusted project's skills
        skills = (item for item in get_list(entry, "skills") if get_field(item, "scope") == "repo")
        paths = [get_string(skill, "path") for skill in skills]
        return {"skills.config": [{"path": path, **_DISABLED} for path in paths]}
    for hook in get_list(entry, "hooks"):
        source, command = get_field(hook, "source"), get_field(hook, "command")
        if source == "sessionFlags" and command == HOOK_COMMAND:
            state = {"trusted_hash": get_string(hook, "currentHash")}
            return {"hooks.state": {get_string(hook, "key") or "": state}}
    return {}


def _build_project_overrides(setup: Setup, result: Any) -> dict[str, object]:
    """Codex trusts a project that it may write to, unless the user marked it untrusted."""
    disabled_reasons = {
        str(PurePosixPath(directory).parent): get_string(layer, "disabledReason") or ""
        for layer in get_list(result, "layers")
        if (directory := get_string(layer, "name", "dotCodexFolder"))
    }
    if setup.untrusted:
        paths, level = [*_list_parents(setup), *disabled_reasons], "untrusted"
    elif setup.mode == "llm" or _get_sandbox_setting(result) not in _WRITABLE_SANDBOXES:
        return {}
    else:
        paths = [
            path
            for path, reason in disabled_reasons.items()
            if reason and _MARKED_UNTRUSTED not in reason
        ]
        level = "trusted"
    return {"projects": {path: {"trust_level": level} for path in paths}} if paths else {}


def _build_tool_overrides(setup: Setup, result: Any) -> dict[str, object]:
    if setup.mode == "llm":
        servers = get_field(result, "config", "mcp_servers")
        disabled = dict.fromkeys(servers if isinstance(servers, dict) else (), _DISABLED)
        return {**_NO_TOOLS, "mcp_servers": disabled}
    if _get_sandbox_setting(result):
        return {}
    if setup.sandboxed:  # Codex's own sandbox would forbid a commit, or a server on localhost
        return {"sandbox_mode": "danger-full-access"}
    # This is Codex's default once the user has answered its trust prompt. Before that, the default
    # is read-only, and every edit would be a sandbox escalation.
    return {"sandbox_mode": "workspace-write"}


def _get_sandbox_setting(result: Any) -> str | None:
    config = get_field(result, "config")
    return get_string(config, "default_permissions") or get_string(config, "sandbox_mode")


def _list_parents(setup: Setup) -> list[str]:
    """`cwd` and its parents. One without a trust level inherits that of the main checkout."""
    return [setup.cwd, *map(str, PurePosixPath(setup.cwd).parents)]


def _quote_toml(text: str) -> str:
    return msgspec.json.encode(text).decode().replace("\x7f", "\\u007f")
