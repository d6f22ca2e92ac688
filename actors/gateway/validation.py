"""Checks that a request's types cannot express, and the values that the gateway derives from it."""

import math
import re

from msgspec.structs import replace

from corral.actors.runtime.clock import Clock
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import (
    Call,
    CallerEnvironment,
    Create,
    CreateWorkspace,
    Launch,
    Limits,
    Permit,
    Run,
)
from corral.protocol.api.validation import make_request_error, validate_options
from corral.protocol.config.file import Config
from corral.protocol.messages.calls import ReplyAddress
from corral.protocol.storage.digests import compute_digest, derive_worktree_id
from corral.protocol.storage.home import Home
from corral.protocol.storage.origins import RemoteOrigin
lazy from corral.actors.providers.options import check_options
lazy from corral.protocol.hub.wire import MAX_CALL_BYTES

_AGENT_OPTIONS = ("system_prompt", "effort", "add_dir", "mcp_config", "agent_arg", "fork")


def validate_call(call: Call, home: Home, is_local: bool) -> None:
    if call.host and is_local and not home.hub_members.exists():
        message = f"There is no host {call.host!r}: this home is no hub. See `corral hub --help`."
        raise CorralError(ErrorCode.HOST_NOT_FOUND, message)
    if call.calling_agent and isinstance(call.request, Permit) and call.request.allow:
        message = "An agent cannot grant permissions. Ask a person, or use --permissions."
        raise make_request_error(message)


def validate_launch(call: Call, request: Launch) -> None:
    get_environment(call)
    validate_options(request)
    if call.host:
        # The hub would reject this too, but only after the journal has stored it.
        max_stdin_bytes = MAX_CALL_BYTES * 3 // 4  # a call has it in base64
        if isinstance(request, Run) and len(request.stdin) > max_stdin_bytes:
            message = f"`stdin` for a host may have {max_stdin_bytes >> 20} MiB at most."
            raise CorralError(ErrorCode.LIMIT_EXCEEDED, f"{message} Put it in a file on the host.")
    elif isinstance(request, Run | Create | CreateWorkspace) and not request.cwd.startswith("/"):
        message = f"`cwd` is {request.cwd!r}, but only work on a joined host has a relative one."
        raise make_request_error(f"{message} Send an absolute path.")


def validate_providers(request: Run | Create, config: Config) -> list[str]:
    """Return the kinds of the request's provider and fallbacks, if each can honour its options."""
    kinds = [_validate_provider(request, config)]
    for fallback in request.fallback if isinstance(request, Run) else ():
        # A fallback starts a new conversation, without the first provider's arguments.
        request = replace(request, provider=fallback.partition(":")[0], fork=None, agent_arg=())
        kinds.append(_validate_provider(request, config))
    return kinds


def _validate_provider(request: Run | Create, config: Config) -> str:
    provider, worktree = config.get_provider(request.provider), request.worktree
    attachments = request.attach if isinstance(request, Run) else ()
    if attachments or any(getattr(request, name) for name in _AGENT_OPTIONS):
        error = check_options(
            request.provider,
            provider.kind,
            provider.program,
            request,
            attachments,
            is_fork=bool(request.fork),
            is_untrusted=bool(worktree and worktree.pr and not worktree.trust),
        )
        if error:
            raise CorralError(error.code, error.message)
    return provider.kind


def get_environment(call: Call) -> CallerEnvironment:
    if call.caller is None:
        message = "A request that may start a process needs `caller`. Send its environment."
        raise make_request_error(message)
    return call.caller


def locate_workspace(
    request: Launch, reply_to: ReplyAddress, worktrees_directory: str
) -> tuple[str, str]:
    """Return the workspace id and the working directory of new work."""
    if not isinstance(request, Run | Create | CreateWorkspace):
        return "", ""
    if request.worktree:
        workspace_id = derive_worktree_id(reply_to.name)
        return workspace_id, f"{worktrees_directory}/{workspace_id}"
    # Work anywhere inside a worktree belongs to it, so that archiving the worktree stops it.
    if match := re.match(f"{re.escape(worktrees_directory)}/([0-9a-f]{{16}})(/|$)", request.cwd):
        return match[1], request.cwd
    return compute_digest(request.cwd)[:16], request.cwd


def compute_deadline(limits: Limits, clock: Clock, origin: RemoteOrigin | None) -> float | None:
    """Return the earlier of `limits.timeout` and `limits.deadline`, on the runtime's clock."""
    started_at = origin.as_of if origin else clock.now()
    deadline = min(
        math.inf if limits.timeout is None else started_at + limits.timeout,
        math.inf if limits.deadline is None else clock.convert_from_wall_time(limits.deadline),
    )
    return None if deadline == math.inf else deadline
