"""Chooses a new agent's sandbox, and refuses work that is wider than its parent's or its host's."""

from pathlib import PurePosixPath

from msgspec.structs import replace

from corral.actors.fence.idempotency import get_worktree
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.host_patterns import is_covered
from corral.protocol.api.requests import Create, Run
from corral.protocol.api.validation import make_request_error
from corral.protocol.config.file import EXEC
from corral.protocol.config.settings_paths import is_read_only_in_sandbox
from corral.protocol.messages.calls import ClientRequest
from corral.protocol.messages.journal import Loaded
from corral.protocol.storage.records import OperationRecord, Phase, Sandbox, SandboxCeiling

# Each can open a host to the sandbox, or pass it a variable or a conversation of the host's owner.
_WIDENING_OPTIONS = ("agent_arg", "mcp_config", "resume_session")


def assign_sandbox(phase: Phase, call: ClientRequest, loaded: Loaded) -> Phase:
    """Give the agent that a new `phase` creates its sandbox, and the default permissions."""
    request, agent = phase.request, phase.agent
    if not (isinstance(request, Run | Create) and agent):
        return phase
    ceiling = loaded.parent.sandbox_ceiling if loaded.parent else None
    sources = (ceiling, loaded.fork_source, phase.base_workspace)
    inherited = next((source.sandbox for source in sources if source and source.sandbox), None)
    is_default = bool(inherited) or call.is_sandbox_default or _is_required_by_host(call)
    if not (is_default if request.sandbox is None else request.sandbox):
        if request.allow_host and not phase.host:
            raise make_request_error("--allow-host applies to a sandbox only. Add --sandbox.")
        return phase
    sandbox = inherited or call.configured_sandbox
    allow_hosts = dict.fromkeys((*sandbox.allow_hosts, *request.allow_host))
    ancestors = (ceiling.cwd, *ceiling.origins) if ceiling else ()
    agent = replace(
        agent,
        sandbox=replace(sandbox, allow_hosts=tuple(allow_hosts)),
        sandbox_origins=(request.cwd, *ancestors) if request.worktree else ancestors,
        permissions="allow" if request.has_default_permissions else request.permissions,
    )
    return replace(phase, agent=agent)


def apply_ceiling(
    record: OperationRecord, call: ClientRequest, phase: Phase, parent: OperationRecord
) -> OperationRecord:
    """Refuse a `phase` that is wider than its parent or its host allows, and bound its children."""
    if parent.sandbox_ceiling and (excess := _find_child_excess(phase, parent.sandbox_ceiling)):
        message = (
            f"The parent operation {parent.key!r} is sandboxed, so its child cannot {excess}. "
            "Stay within the parent's sandbox, or run this as an operation of its own."
        )
        raise CorralError(ErrorCode.FORBIDDEN, message)
    is_required = _is_required_by_host(call)
    if is_required and (excess := _find_hub_excess(phase, call)):
        message = (
            f"The host requires its sandbox, so the hub's work cannot {excess}. "
            "The host's owner can widen it under [sandbox] in config.toml."
        )
        raise CorralError(ErrorCode.FORBIDDEN, message)
    if (agent := phase.agent) and agent.sandbox:
        ceiling = SandboxCeiling(
            agent.sandbox,
            agent.cwd,
            agent.add_dir,
            agent.sandbox_origins,
            agent.host,
            _list_providers(phase),
        )
    elif is_required:  # a workspace request, whose scripts the hub's agents may have written
        ceiling = SandboxCeiling(call.configured_sandbox, phase.target.cwd)
    else:
        return record
    return replace(record, sandbox_ceiling=ceiling)


def _list_providers(phase: Phase) -> tuple[str, ...]:
    assert phase.agent
    fallbacks = phase.request.fallback if isinstance(phase.request, Run) else ()
    return (phase.agent.provider, *(fallback.partition(":")[0] for fallback in fallbacks))


def _is_required_by_host(call: ClientRequest) -> bool:
    return bool(call.remote_origin and call.remote_origin.requires_sandbox)


# Each of these returns what `phase` would do beyond its bound, to complete "it cannot ...".


def _find_child_excess(phase: Phase, ceiling: SandboxCeiling) -> str | None:
    agent, request = phase.agent, phase.request
    if phase.host or ceiling.host:  # neither machine knows both directories
        return "be started through a hub"
    if phase.merges or phase.kind == "push":
        return "merge or push"
    if agent is None:
        return "create, archive, restore or remove a workspace without an agent"
    if excess := _find_sandbox_excess(agent.sandbox, ceiling.sandbox):
        return excess
    for provider in _list_providers(phase) if ceiling.providers else ():
        if provider not in (EXEC, *ceiling.providers):
            return (
                f"have the login and API of {provider}, but only of {', '.join(ceiling.providers)}"
            )
    if isinstance(request, Run | Create) and request.worktree:
        cwd, is_related = request.cwd, request.cwd in ceiling.origins
    else:  # a descendant may have a worktree of its own
        cwd, is_related = agent.cwd, phase.kind == "send" and ceiling.cwd in agent.sandbox_origins
    # `cwd` makes its whole checkout writable, so a parent's `add_dir` cannot be one.
    if not (is_related or _is_writable(cwd, (ceiling.cwd,))):
        return f"work in {cwd}, which is outside {ceiling.cwd} or read-only in it"
    writable = (ceiling.cwd, *ceiling.add_dir, *ceiling.sandbox.write)
    return next(
        (f"write {path}" for path in agent.add_dir if not _is_writable(path, writable)), None
    )


def _find_hub_excess(phase: Phase, call: ClientRequest) -> str | None:
    if call.adds_env:  # PATH and a provider's base URL decide what the sandbox reaches
        return "use --env"
    if (worktree := get_worktree(phase.request)) and worktree.trust:
        return "use --trust"
    for name in _WIDENING_OPTIONS:
        if getattr(phase.request, name, None):
            return f"use --{name.replace('_', '-')}"
    agent = phase.agent
    return _find_sandbox_excess(agent.sandbox, call.configured_sandbox) if agent else None


def _find_sandbox_excess(sandbox: Sandbox | None, bound: Sandbox) -> str | None:
    if sandbox is None:
        return "run without a sandbox"
    for pattern in sandbox.allow_hosts:
        if not is_covered(pattern, bound.allow_hosts):
            return f"reach the host {pattern}"
    for path in sandbox.write:
        if not _is_writable(path, bound.write):
            return f"write {path}"
    for path in sandbox.read:
        if not _list_relative_paths(path, (*bound.read, *bound.write)):
            return f"read {path}"
    return None


def _is_writable(path: str, roots: tuple[str, ...]) -> bool:
    return not all(map(is_read_only_in_sandbox, _list_relative_paths(path, roots)))


def _list_relative_paths(path: str, roots: tuple[str, ...]) -> list[str]:
    """Return `path` relative to each root that holds it. Clients and hosts have resolved links."""
    pure_path = PurePosixPath(path)
    if ".." in pure_path.parts:
        return []
    return [str(pure_path.relative_to(root)) for root in roots if pure_path.is_relative_to(root)]
