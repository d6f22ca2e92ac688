"""Hosts that the sandbox has blocked: each is named once per turn, in the log and in `notes`."""

from corral.actors.session.context import SessionContext
from corral.protocol.messages.keepers import HostBlocked
from corral.protocol.process_failures import describe_blocked_host

MAX_NOTES = 20
_OVERFLOW_NOTE = f"The sandbox blocked more hosts than these {MAX_NOTES}."


def handle_host_blocked(context: SessionContext, event: HostBlocked) -> None:
    turn, note = context.state.active_turn, describe_blocked_host(event)
    if turn:
        if note not in turn.notes and len(turn.notes) >= MAX_NOTES:
            note = _OVERFLOW_NOTE
        if note in turn.notes:
            return
        turn.notes += (note,)
    context.transcript.add_event("log", kind="sandbox", text=f"{note}\n")
