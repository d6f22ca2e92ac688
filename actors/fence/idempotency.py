"""Builds the phase for a request, and decides whether it is new, a repeat or a conflict."""

from typing import Any, assert_never

from msgspec import Struct
from msgspec.structs import replace

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import (
    ANY_HOST,
    Control,
    ControlWorkspace,
    Create,
    CreateWorkspace,
    Group,
    Merge,
    PushWorkspace,
    RemoveWorkspace,
    Run,
    SendPrompt,
    Work,
    WorkspaceRequest,
    Worktree,
)
from corral.protocol.messages.calls import ClientRequest
from corral.protocol.messages.journal import AddClaim, Claim, Load, Loaded
from corral.protocol.storage.digests import compute_fingerprint
from corral.protocol.storage.records import (
    MAX_EXCERPT_CHARS,
    AgentRecord,
    Conversation,
    Kind,
    Location,
    OperationRecord,
    Phase,
)

# One key may hold one phase of each of these kinds. Any other kind must be alone under its key.
_KEY_SHARING_KINDS = ("create_workspace", "restore", "create", "send")
_AGENT_ENDING_KINDS = ("archive_workspace", "remove_workspace")


def build_query(
    request: Work | Group, calling_agent: str | None = None, agent_id: str | None = None
) -> Load:
    """Build the journal query for `request`. `agent_id` overrides the agent that it names."""
    key = request.key
    match request:
        case Run() | Create():
            return Load(
                key,
                creation_key=_get_creation_key(request),
                parent=request.parent,
                calling_agent=calling_agent,
                workspace=request.workspace,
                fork=request.fork,
                base_from=request.worktree.base_from if request.worktree else None,
                spare_source=None if request.fork else _get_spare_source(request),
            )
        case SendPrompt():
            return Load(
                key,
                agent_id or request.agent,
                message_id=request.message_id or key,
                parent=request.parent,
                calling_agent=calling_agent,
            )
        case Control():
            return Load(key, agent_id or request.agent)
        case CreateWorkspace(worktree=Worktree(base_from=base_from)):
            return Load(
                key,
                parent=request.parent,
                calling_agent=calling_agent,
                base_from=base_from,
                spare_source=_get_spare_source(request),
            )
        case CreateWorkspace() | Group():
            return Load(key, parent=request.parent, calling_agent=calling_agent)
        case ControlWorkspace():
            # As the agent's child, an archive of the agent's own workspace would cancel itself.
            calling_agent = calling_agent if request.action == "restore" else None
            return Load(
                key, parent=request.parent, calling_agent=calling_agent, workspace=request.workspace
            )
        case Merge() if agent_id:
            return Load(key, agent_id)
        case Merge() | PushWorkspace() | RemoveWorkspace():
            return Load(
                key, parent=request.parent, calling_agent=calling_agent, workspace=request.workspace
            )
        case _:
            assert_never(request)


def _get_spare_source(request: Run | Create | CreateWorkspace) -> str | None:
    worktree = request.worktree
    return request.cwd if worktree and not (worktree.pr or worktree.base_from) else None


def find_previous_phase(record: OperationRecord, request: Work) -> Phase | None:
    """Return the key's phase of the same kind. Raise a conflict if the key cannot be shared."""
    kind, previous = _get_kind(request), None
    for phase in record.phases:
        if phase.kind == kind:
            previous = phase
        elif phase.fingerprint and not {kind, phase.kind}.issubset(_KEY_SHARING_KINDS):
            raise make_conflict(f"The key {record.key!r} was used for `{phase.kind}`")
    return previous


def build_phase(
    call: ClientRequest, request: Work, loaded: Loaded, previous: Phase | None, now: float
) -> Phase:
    """Build a local or remote phase. Raise a conflict if it is not a repeat of `previous`."""
    kind = _get_kind(request)
    if loaded.workspace_is_shared and kind in _AGENT_ENDING_KINDS and not previous:
        message = (
            f"The workspace {_get_target_name(request)!r} has agents of other clients. "
            "Archive your own agents instead."
        )
        raise CorralError(ErrorCode.FORBIDDEN, message)
    target = _find_target(call, request, loaded, previous)
    if isinstance(request, Run | Create):
        target = _build_agent(call, request, target, now)
    elif target.host:
        target = replace(target, created_at=now)  # becomes `Relay.since`
    needs_environment = call.adds_env if target.host else not isinstance(request, Control)
    phase = Phase(
        kind,
        agent=target if isinstance(target, AgentRecord) else None,
        location=target if isinstance(target, Location) else Location(),
        fingerprint=compute_fingerprint(request, call.text_digest, target),
        text_digest=call.text_digest,
        env_digest=call.env_digest,
        credential_digest=call.credential_digest,
        fallback_kinds=call.fallback_kinds,
        has_schema=isinstance(request, Run | SendPrompt) and request.schema is not None,
        origin=call.reply_to.call,
        agent_name=_get_target_name(request),
        request=request,
        caller=call.reply_to.name if needs_environment else None,
        makes_worktree=not target.host and get_worktree(request) is not None,
    )
    if isinstance(request, Run | SendPrompt) and not phase.host and phase.is_in_worktree:
        phase = replace(
            phase, prompt_excerpt=request.prompt[:MAX_EXCERPT_CHARS], check=request.verify
        )
    if previous:
        if previous.fingerprint != phase.fingerprint or _is_other_remote_agent(previous, phase):
            raise make_conflict(f"The key {request.key!r} was used for a different request")
        # A retry may change `--env`, because the environment may be why it failed.
        if not (_has_same_env(previous, phase) or can_retry(previous, call)):
            raise make_conflict(f"The key {request.key!r} was used with a different --env")
    return phase


def can_retry(previous: Phase, call: ClientRequest) -> bool:
    """A phase that failed undelivered or in an outage runs again, but not for a mere resend."""
    completion = previous.completion
    return bool(
        completion
        and completion.result == "failed"
        and (completion.outage or not completion.delivered)
        and previous.origin != call.reply_to.call
        and not call.is_comparison
    )


def list_claims(phase: Phase) -> list[AddClaim]:
    """List the creation key and message id that `phase` must hold. `Load` looks up the first."""
    request, agent = phase.request, phase.agent
    if not agent or agent.host:
        return []
    claims = []
    if isinstance(request, Run | Create):
        claims.append(AddClaim("", _get_creation_key(request), phase.fingerprint))
    if isinstance(request, Run):
        fingerprint = compute_fingerprint(request, phase.text_digest, agent, as_message=True)
        claims.append(AddClaim(agent.id, request.key, fingerprint))
    if isinstance(request, SendPrompt):
        claims.append(AddClaim(agent.id, request.message_id or request.key, phase.fingerprint))
    return claims


def matches_claim(claim: Claim, phase: Phase) -> bool:
    holder = claim.phase
    # A follower gets the holder's agent, and runs it if the holder ends without doing so.
    is_pending = holder.completion is None
    if is_pending and holder.agent and phase.agent and holder.agent.sandbox != phase.agent.sandbox:
        return False
    return claim.fingerprint == phase.fingerprint and _has_same_env(holder, phase)


def make_claim_conflict(phase: Phase) -> CorralError:
    claim = list_claims(phase)[0]
    claim_type = "message id" if claim.agent_id else "creation key"
    return make_conflict(f"The {claim_type} {claim.name!r} was used for a different request")


def make_conflict(cause: str) -> CorralError:
    return CorralError(ErrorCode.KEY_CONFLICT, f"{cause}. Nothing was run. Choose a new one.")


def get_worktree(request: Work | None) -> Worktree | None:
    return request.worktree if isinstance(request, Run | Create | CreateWorkspace) else None


def build_from_options[T: Struct](struct_type: type[T], request: Work, **fields: Any) -> T:
    """Build `struct_type` from `fields`, and its other fields from same-named request fields."""
    names = (name for name in struct_type.__struct_fields__ if name in request.__struct_fields__)
    return struct_type(**{name: getattr(request, name) for name in names} | fields)


def _get_kind(request: Work) -> Kind:
    match request:
        case Run():
            return "run"
        case Create():
            return "create"
        case SendPrompt():
            return "send"
        case Control():
            return request.action
        case CreateWorkspace():
            return "create_workspace"
        case ControlWorkspace():
            return "restore" if request.action == "restore" else "archive_workspace"
        case Merge():
            return "merge"
        case PushWorkspace():
            return "push"
        case RemoveWorkspace():
            return "remove_workspace"
        case _:
            assert_never(request)


def _get_target_name(request: Work) -> str | None:
    if isinstance(request, WorkspaceRequest):
        return request.workspace
    return request.agent if isinstance(request, SendPrompt | Control) else None


def _get_creation_key(request: Run | Create) -> str:
    return (request.creation_key if isinstance(request, Create) else None) or request.key


def _find_target(
    call: ClientRequest, request: Work, loaded: Loaded, previous: Phase | None
) -> AgentRecord | Location:
    """Return the existing agent that `request` names, or else the location in which it runs."""
    # A repeat keeps its first target, because a prefix or title may now resolve to another.
    if previous and previous.agent_name and previous.agent_name == _get_target_name(request):
        matching_hosts = (None, ANY_HOST, previous.host) if previous.host else (None,)
        if call.host in matching_hosts:
            return previous.target
    if loaded.missing:
        raise CorralError(loaded.missing.code, loaded.missing.message)
    if target := loaded.remote_agent or loaded.remote_location or loaded.agent:
        return target
    if (workspace := loaded.workspace) and workspace.cwd:
        return Location(workspace.id, workspace.cwd, workspace.branch)
    return Location(call.workspace_id, call.cwd)


def _build_agent(
    call: ClientRequest, request: Run | Create, location: AgentRecord | Location, now: float
) -> AgentRecord:
    return build_from_options(
        AgentRecord,
        request,
        id="" if location.host else call.reply_to.name,  # a host assigns its own ids
        kind=call.provider_kind,
        workspace_id=location.workspace_id,
        cwd=location.cwd,
        branch=location.branch,
        host=location.host,
        created_at=now,
        sandbox=None,  # see `sandboxes.assign_sandbox`
        max_memory=request.limits.max_memory,
        max_processes=request.limits.max_processes,
        conversation=Conversation(request.resume_session, request.resume_session is not None),
    )


def _is_other_remote_agent(previous: Phase, phase: Phase) -> bool:
    """A remote fingerprint omits the agent, whose id the hub may not know yet."""
    return (
        bool(phase.host)
        and isinstance(phase.request, SendPrompt | Control)
        and phase.agent_name != previous.agent_name
        and (phase.agent_id or phase.agent_name) != previous.agent_id
    )


def _has_same_env(first: Phase, second: Phase) -> bool:
    return None in (first.env_digest, second.env_digest) or first.env_digest == second.env_digest
