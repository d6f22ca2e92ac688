"""The fence's side of admission's circuit breaker."""

from msgspec.structs import replace

from corral.actors.fence import outages, phases
from corral.actors.fence.context import FenceContext, Handler
from corral.protocol.api.requests import TurnRequest
from corral.protocol.messages.admission import (
    Circuit,
    CloseCircuit,
    EnterQueue,
    OpenCircuit,
    Pause,
    Paused,
    Resumed,
)
from corral.protocol.messages.base import ADMISSION, GATEWAY, get_session_address
from corral.protocol.messages.calls import SyncEnvironment
from corral.protocol.messages.instructions import SuspendAgent
from corral.protocol.storage.records import OutageWait, Phase

# A shorter wait keeps an idle process, whose exit would end the agent's background commands.
MIN_SUSPENSION_S = 60.0


def add_circuit(entry: EnterQueue, phase: Phase) -> EnterQueue:
    if not outages.can_have_outage(phase):
        return entry
    assert phase.agent and isinstance(phase.request, TurnRequest)
    wait = phase.outage_wait
    return replace(
        entry,
        circuit=Circuit(phase.agent.provider, phase.agent.model, phase.credential_digest),
        max_wait_s=outages.get_remaining_s(phase),
        waits_for_login=phase.request.limits.waits_for_login,
        has_fallback=outages.has_fallback(phase),
        pause=wait and Pause(wait.error, wait.retry_at, wait.reset_at),
    )


def open_circuit(context: FenceContext, phase: Phase) -> None:
    """Report the outage that ended the turn of `phase`. That frees its slot."""
    wait = phase.outage_wait
    assert wait
    context.is_admitted = context.is_probe = False
    context.send(
        ADMISSION, OpenCircuit(context.key, Pause(wait.error, wait.retry_at, wait.reset_at))
    )
    context.send(GATEWAY, SyncEnvironment(phase.callers))


def close_circuit(context: FenceContext) -> None:
    """The provider has responded."""
    if context.is_probe:
        context.is_probe = False
        context.send(ADMISSION, CloseCircuit(context.key))


def handle_pause_change(
    context: FenceContext, phase: Phase, event: Paused | Resumed
) -> Handler[None]:
    if phase.stage != "queued":
        return
    if isinstance(event, Resumed):
        new_phase = outages.end_wait(phase, context.now)
    else:
        pause, started_at = event.pause, context.now
        if phase.outage_wait:
            started_at = phase.outage_wait.started_at
        else:
            context.send(GATEWAY, SyncEnvironment(phase.callers))
        wait = OutageWait(pause.error, started_at, pause.retry_at, pause.reset_at)
        new_phase = replace(phase, outage_wait=wait)
    if new_phase != phase:
        yield from context.save_record(phases.replace_current_phase(context.record, new_phase))
    if _should_suspend_agent(context, new_phase):
        context.send(get_session_address(phase.agent_id), SuspendAgent(phase.number))


def _should_suspend_agent(context: FenceContext, phase: Phase) -> bool:
    """Only a prompt that has not started can find a process, left idle by an earlier turn."""
    wait = phase.outage_wait
    if phase.kind != "send" or phase.steps or wait is None:
        return False
    is_long = wait.retry_at - wait.started_at >= MIN_SUSPENSION_S
    return is_long and not outages.check_wait(context.record, phase, context.now)
