"""What a turn's processes use, and the end of the work when they exceed a resource limit."""

from corral.actors.session.context import SessionContext
from corral.actors.session.state import ActiveTurn, AgentProcess, SupervisedProcess
from corral.actors.session.transitions import stop
from corral.protocol.api.results import Resources
from corral.protocol.messages.keepers import LimitExceeded
from corral.protocol.process_failures import build_limit_failure
from corral.protocol.storage.records import add_resources


def can_enforce_limits(process: AgentProcess, turn: ActiveTurn) -> bool:
    """A keeper of an earlier release reports no resources, and ignores their limits."""
    has_limits = turn.task.limits.max_memory or turn.task.limits.max_processes
    return not has_limits or turn.launched or process.resources is not None


def handle_measured(context: SessionContext, process: SupervisedProcess, latest: Resources) -> None:
    """Add only what has changed, since adoption repeats `latest`."""
    turn = context.state.active_turn
    previous, process.resources = process.resources or Resources(), latest
    if turn and (context.attached_turn or turn.verifying):
        has_new_peak = latest.peak_memory_bytes != previous.peak_memory_bytes
        change = Resources(
            round(max(latest.cpu_seconds - previous.cpu_seconds, 0), 3),
            latest.peak_memory_bytes if has_new_peak else 0,
        )
        turn.resources = add_resources(turn.resources, change)


def get_total(context: SessionContext, turn: ActiveTurn) -> Resources | None:
    """A kept process reports nothing in a turn that leaves its figures unchanged."""
    process = context.state.process
    if process and process.resources and context.attached_turn:
        return add_resources(turn.resources, Resources(0, process.resources.peak_memory_bytes))
    return turn.resources


def handle_exceeded(context: SessionContext, exceeded: LimitExceeded) -> None:
    """One keeper has killed its tree. The limit is shared, so kill the other trees too."""
    turn, handle = context.state.active_turn, context.agent_handle
    failure = build_limit_failure(exceeded)
    if turn and (context.attached_turn or turn.verifying):
        stop.conclude_turn(context, turn, failure, force=True)
    elif handle:
        if failure.error and not handle.process.stop_level:
            context.transcript.add_event("log", text=failure.error.message)
        stop.stop_agent(context, handle, force=True)
