"""Decides between a merge and a cancel: whichever the journal commits first wins."""

from msgspec.structs import replace

from corral.actors.fence import phases
from corral.actors.fence.context import FenceContext, Handler
from corral.protocol.messages.base import get_merge_queue_address
from corral.protocol.messages.instructions import RequestSwap, SwapDecided


def handle_request_swap(context: FenceContext, request: RequestSwap) -> Handler[None]:
    """If an ancestor has fenced the key unnoticed, the save is stale, and this runs again."""
    record, phase = context.record, context.record.current_phase
    is_granted = False
    if phase and phase.number == request.number and phase.step == "merge" and not record.fence:
        phase = replace(phase, granted_commit=request.commit)
        yield from context.save_record(phases.replace_current_phase(record, phase))
        is_granted = True
    decision = SwapDecided(context.key, request.number, request.commit, is_granted)
    context.send(get_merge_queue_address(request.queue_id), decision)
