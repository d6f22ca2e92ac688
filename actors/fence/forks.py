"""A new agent that starts from a copy of another agent's conversation."""

from msgspec.structs import replace

from corral.actors.fence import phases
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import Create, Run
from corral.protocol.api.validation import make_request_error
from corral.protocol.messages.journal import Loaded
from corral.protocol.storage.records import Phase


def apply_fork_source(phase: Phase, loaded: Loaded) -> Phase:
    """Store in a new `phase` what it takes from the agent that its request forks, if any."""
    request, source = phase.request, loaded.fork_source
    if not (isinstance(request, Run | Create) and request.fork) or phase.host:
        return phase
    if source is None:
        assert loaded.fork_error
        raise CorralError(loaded.fork_error.code, loaded.fork_error.message)
    if source.provider != request.provider:
        raise make_request_error(
            f"The conversation of {request.fork!r} belongs to the provider {source.provider!r}, "
            f"so {request.provider!r} cannot copy it. Drop --provider."
        )
    if loaded.is_fork_source_busy:
        message = f"The agent {request.fork!r} is in a turn. Wait for that, or interrupt it."
        raise CorralError(ErrorCode.AGENT_BUSY, message)
    if not (source.conversation.has_history and source.conversation.session_id):
        raise make_request_error(
            f"The agent {request.fork!r} has no conversation to copy. Send it a prompt first."
        )
    phase = phases.replace_target(
        phase,
        conversation=replace(source.conversation, is_fork_source=True),
        model=request.model or source.model,
        system_prompt=request.system_prompt or source.system_prompt,
        effort=request.effort or source.effort,
    )
    if not request.inherits_cwd:
        return phase
    if request.worktree:
        return replace(phase, request=replace(request, cwd=source.cwd))
    return phases.replace_target(
        phase, workspace_id=source.workspace_id, cwd=source.cwd, branch=source.branch
    )
