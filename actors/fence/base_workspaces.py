"""A new worktree that starts at the work of another workspace (`Worktree.base_from`)."""

from msgspec.structs import replace

from corral.actors.fence.context import FenceContext, Handler
from corral.actors.fence.idempotency import get_worktree
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import Create, CreateWorkspace, Run
from corral.protocol.messages.journal import Load, Loaded
from corral.protocol.storage.records import Phase, make_failure

SOURCE_CHANGED = make_failure(
    ErrorCode.AGENT_BUSY,
    "The workspace that `base_from` names was used while it was copied. Try again.",
)


def apply_base_workspace(phase: Phase, loaded: Loaded) -> Phase:
    """Make a new `phase` create its worktree from the workspace that `base_from` names, if any."""
    request, source = phase.request, loaded.base_workspace
    if error := loaded.base_error:
        raise CorralError(error.code, error.message)
    if source is None:
        return phase
    assert isinstance(request, Run | Create | CreateWorkspace) and request.worktree
    worktree = replace(request.worktree, base=source.merged_commit)
    request = replace(request, cwd=source.cwd, worktree=worktree)
    return replace(phase, request=request, base_workspace=None if source.merged_commit else source)


def has_source_changed(context: FenceContext, phase: Phase) -> Handler[bool]:
    """Whether the worktree that `phase` has just created may have a partial copy of a turn."""
    worktree = get_worktree(phase.request)
    if not (worktree and phase.base_workspace) or phase.follow_up.turn_index:
        return False
    loaded = yield from context.load_record(Load(context.key, base_from=worktree.base_from))
    return loaded.base_workspace != phase.base_workspace
