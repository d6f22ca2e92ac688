"""Derives an agent's public status from the state of its session."""

from corral.actors.session.context import SessionContext
from corral.actors.session.messages import SessionView
from corral.actors.session.state import ActiveTurn, AgentProcess, SessionState
from corral.protocol.api.results import PendingPermission, Status, StopLevel
from corral.protocol.storage.records import SUCCESS


def compute_status(state: SessionState) -> tuple[Status, StopLevel | None]:
    process, turn = state.process, state.active_turn
    if turn and turn.verify_process and turn.verify_process.quarantined:
        return "quarantined", turn.verify_process.stop_level
    if process and process.stop_level:
        if process.quarantined:
            return "quarantined", process.stop_level
        if not (turn and _is_exiting_normally(process, turn)):
            # Without a pid, no process has been signaled.
            return "cancelling", process.stop_level if process.pid else None
    if process is None and state.unaccounted:
        return "quarantined", None
    if turn is None:
        if process is None:
            return "stopped", None
        return "running" if process.unprompted_turn == "declared" else "idle", None
    if turn.completion and turn.verify_process:
        return "cancelling", turn.verify_process.stop_level
    if turn.completion and process and turn.stage != "over":
        return "cancelling", "ask"
    if turn.completion and process is None and state.log.status == "cancelling":
        return "cancelling", state.log.stop_level  # only a price lookup remains
    if turn.stage == "starting":
        return "starting", None
    return "needs_input" if turn.pending_requests else "running", None


def build_view(context: SessionContext) -> SessionView:
    state = context.state
    process, turn = state.process, state.active_turn
    conversation = state.conversation
    # Hide an agent whose first turn was aborted in the stage "starting".
    is_aborted = turn and turn.completion and turn.stage == "starting" and not state.finished_turn
    requests = turn.pending_requests if turn else {}
    questions = [PendingPermission(key, r.title, r.details) for key, r in requests.items()]
    return SessionView(
        status=state.log.status,
        seq=state.log.seq,
        finished=state.finished_turn.number if state.finished_turn else 0,
        hidden=bool(is_aborted) and state.log.status != "quarantined",
        session_id=None if conversation.is_fork_source else conversation.session_id or None,
        keeper=process.keeper if process else None,
        stop_level=state.log.stop_level,
        questions=tuple(questions),
        auxiliary_keepers=tuple([aux.keeper for aux in context.auxiliary_processes if aux.keeper]),
        adopted=state.adopted,
        tool=next(reversed(state.log.tools.values())).title if state.log.tools else None,
        turn_usage=turn.usage if turn else None,
    )


def _is_exiting_normally(process: AgentProcess, turn: ActiveTurn) -> bool:
    """A command's own exit, or an agent's after a successful `run`, is not a cancellation."""
    if turn.completion is None:
        return turn.verifying or (process.adapter.ONE_SHOT and process.exited)
    lowest_level = "ask" if process.adapter.exits_at_end_of_input() else "terminate"
    return turn.completion == SUCCESS and process.stop_level == lowest_level
