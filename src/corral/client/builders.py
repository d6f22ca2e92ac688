"""Builds validated requests from a method's arguments. Nothing here contacts the daemon.

`default_host` is the host of a call whose options name none.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any
lazy import shlex

from msgspec.structs import replace

from corral.client import prompts
from corral.client.arguments import (
    AgentName,
    InvalidArgumentError,
    build_request,
    convert_host_patterns,
    convert_limits,
    convert_to_list,
    get_or_create_key,
    make_invalid_error,
    require_utf8,
    resolve_directory,
    resolve_path,
    validate_host,
)
from corral.client.environment import encode_variables
from corral.client.options import (
    ControlOptions,
    ControlWorkspaceOptions,
    CreateOptions,
    CreateWorkspaceOptions,
    ExecOptions,
    LimitOptions,
    MergeOptions,
    NewAgentOptions,
    NewWorkspaceOptions,
    PushWorkspaceOptions,
    RemoveWorkspaceOptions,
    RunOptions,
    SendOptions,
)
from corral.client.stdin import resolve_stdin
from corral.protocol.api import requests
from corral.protocol.api.errors import CorralError
from corral.protocol.api.validation import validate_options
lazy from corral.client.attachments import read_attachments
lazy from corral.client.mcp_config import check_variables, convert_mcp_config
lazy from corral.protocol.api.json_schema import check_schema

# They control how `turns.execute_request` sends a request, and are not part of it.
_CALL_OPTIONS = ("env", "host", "on_event", "renew")
REPEATABLE_OPTIONS = ("add_dir", "agent_arg", "allow", "allow_host", "attach", "fallback")


def build_run(
    prompt: str, provider: str, options: RunOptions, default_host: str | None
) -> requests.Run:
    fields = _convert_options(options, RunOptions)
    _convert_prompt(fields, prompt)
    _convert_agent_options(fields, options, default_host)
    return _build_launch(requests.Run, provider=provider, **fields)


def build_exec(argv: Sequence[str], options: ExecOptions, default_host: str | None) -> requests.Run:
    # A command requests no permissions, so `permissions` only limits the agents that it starts.
    fields = _convert_options(options, ExecOptions)
    if fields.get("permissions") is None:
        fields["permissions"] = "allow"
    if isinstance(argv, str) or not argv:
        raise make_invalid_error("argv", "give the program and its arguments as a list")
    argv = [os.fspath(argument) for argument in argv]
    for index, argument in enumerate(argv):
        require_utf8(f"argument {index} of the command", argument)
    fields["stdin"] = resolve_stdin(options.get("stdin", False))
    _convert_location(fields, options.get("host") or default_host)
    return _build_launch(
        requests.Run, prompt=shlex.join(argv), provider="exec", argv=argv, **fields
    )


def build_create(
    provider: str, options: CreateOptions, default_host: str | None
) -> requests.Create:
    fields = _convert_options(options, CreateOptions)
    _convert_agent_options(fields, options, default_host)
    return _build_launch(requests.Create, provider=provider, **fields)


def build_send(agent: AgentName, prompt: str, options: SendOptions) -> requests.SendPrompt:
    fields = _convert_options(options, SendOptions)
    _convert_prompt(fields, prompt)
    return _build_launch(requests.SendPrompt, agent=agent, **fields)


def build_control(action: str, agent: AgentName, options: ControlOptions) -> requests.Control:
    fields = _convert_options(options, ControlOptions)
    return build_request(requests.Control, action=action, agent=agent, **fields)


def build_create_workspace(
    options: CreateWorkspaceOptions, default_host: str | None
) -> requests.CreateWorkspace:
    fields = _convert_options(options, CreateWorkspaceOptions)
    _convert_location(fields, options.get("host") or default_host)
    return _build_launch(requests.CreateWorkspace, **fields)


def build_control_workspace(
    action: str, workspace: str, options: ControlWorkspaceOptions
) -> requests.ControlWorkspace:
    fields = _convert_options(options, ControlWorkspaceOptions)
    return _build_launch(requests.ControlWorkspace, action=action, workspace=workspace, **fields)


def build_remove_workspace(
    workspace: str, options: RemoveWorkspaceOptions
) -> requests.RemoveWorkspace:
    fields = _convert_options(options, RemoveWorkspaceOptions)
    return _build_launch(requests.RemoveWorkspace, workspace=workspace, **fields)


def build_push_workspace(workspace: str, options: PushWorkspaceOptions) -> requests.PushWorkspace:
    fields = _convert_options(options, PushWorkspaceOptions)
    return _build_launch(requests.PushWorkspace, workspace=workspace, **fields)


def build_merge(workspace: str, options: Mapping[str, Any]) -> requests.Merge:
    fields = _convert_options(options, MergeOptions)
    return _build_launch(requests.Merge, workspace=workspace, **fields)


def build_group(
    key: str, cwd: str | None = None, parent: str | None = None, **limits: object
) -> requests.Group:
    return build_request(
        requests.Group, key=key, cwd=cwd, parent=parent, limits=convert_limits(limits)
    )


def reject_unknown_options(options: Mapping[str, object], options_type: Any) -> None:
    """Python does not check `**options` against its TypedDict at run time."""
    if unknown_names := options.keys() - options_type.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}")


def _build_launch[T: requests.Launch](request_type: type[T], **fields: object) -> T:
    request = build_request(request_type, **fields)
    if fields.get("attempts") == 1:  # the default, which must not change the fingerprint
        request = replace(request, attempts=None)
    validate_options(request)
    return request


def _convert_options(options: Mapping[str, Any], options_type: type) -> dict[str, Any]:
    """Return the request's fields, with `key` and `limits` converted."""
    reject_unknown_options(options, options_type)
    # `build_request` cannot check these types, because they do not reach it.
    validate_host(options.get("host"))
    for name in ("worktree", "renew"):
        if not isinstance(options.get(name), bool | None):
            raise make_invalid_error(name, f"expected a bool, got {options[name]!r}")
    if not ((on_event := options.get("on_event")) is None or callable(on_event)):
        raise make_invalid_error("on_event", f"expected a function, got {on_event!r}")
    fields = {name: value for name, value in options.items() if name not in _CALL_OPTIONS}
    for name in fields.keys() & REPEATABLE_OPTIONS:
        fields[name] = convert_to_list(fields[name])
    if patterns := fields.get("allow_host"):
        fields["allow_host"] = convert_host_patterns(patterns)
    if schema := prompts.encode_document("schema", fields.get("schema")):
        _check_schema(schema)
        fields["schema"] = schema
    fields["key"] = get_or_create_key(options.get("key"))
    if limits := _pop_fields(fields, LimitOptions.__optional_keys__):
        fields["limits"] = convert_limits(limits)
    return fields


@lru_cache(16)  # a check takes milliseconds, and the tasks of a batch may share a schema
def _check_schema(schema: str) -> None:
    try:
        check_schema(schema)
    except CorralError as error:
        raise InvalidArgumentError.for_argument("schema", error.message) from None


def _convert_prompt(fields: dict[str, Any], instruction: str) -> None:
    """Replace the PromptOptions in `fields` with `prompt` and an encoded `wake_context`."""
    fields["prompt"] = prompts.compose_prompt(
        instruction,
        stdin=fields.pop("stdin", False),
        memory=fields.pop("memory", None),
        input=fields.pop("input", None),
        expand_prompt=fields.get("expand_prompt", False),
    )
    fields["wake_context"] = prompts.encode_document("wake_context", fields.get("wake_context"))
    if fields.get("attach"):
        fields["attach"] = read_attachments(fields["attach"])


def _convert_agent_options(
    fields: dict[str, Any], options: NewAgentOptions, default_host: str | None
) -> None:
    host = options.get("host") or default_host
    if fields.get("fork") is not None and fields.get("cwd") is fields.get("workspace") is None:
        fields["inherits_cwd"] = True
    _convert_location(fields, host)
    if fields.get("permissions") is None:
        fields.update(permissions="ask", has_default_permissions=True)
    if fields.get("unanswered") == "fail":  # the default, which must not change the fingerprint
        del fields["unanswered"]
    if paths := fields.get("add_dir"):
        if not all(paths):  # typically an unset shell variable, which would resolve to `.`
            raise make_invalid_error("add_dir", "it is empty. Give it a value")
        fields["add_dir"] = [
            _get_remote_path(path) if host else resolve_directory(path, "add_dir") for path in paths
        ]
    if document := prompts.encode_document("mcp_config", fields.get("mcp_config")):
        fields["mcp_config"] = convert_mcp_config(document)
        encode_variables(env := options.get("env") or {})  # raises if `env` is invalid
        if not host:  # a host has its own environment
            check_variables(fields["mcp_config"], {*os.environ, *env})


def _convert_location(fields: dict[str, Any], host: str | None) -> None:
    """Replace the NewWorkspaceOptions in `fields` with `cwd` and a Worktree."""
    location = _pop_fields(fields, NewWorkspaceOptions.__optional_keys__)
    cwd, is_worktree = location.pop("cwd", None), location.pop("worktree", False)
    if fields.get("workspace") is not None or "inherits_cwd" in fields:
        if cwd is not None:
            raise make_invalid_error("cwd", "`workspace` sets the directory. Give one of the two")
        fields["cwd"] = "/"  # required, but unused
    elif host:
        fields["cwd"] = _get_remote_path(cwd or ".")
    else:
        fields["cwd"] = resolve_path(cwd)
    if is_worktree or any(location.get(name) is not None for name in ("branch", "base", "pr")):
        fields["worktree"] = build_request(requests.Worktree, **location)
    elif location.get("trust"):
        raise make_invalid_error("trust", "it needs a new worktree. Add `pr`, `base` or `branch`")


def _get_remote_path(path: object) -> object:
    """Only a host can resolve its own paths."""
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _pop_fields(fields: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: fields.pop(name) for name in sorted(fields.keys() & names)}
