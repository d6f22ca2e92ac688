"""Resolves `--max-memory` and `--max-processes` from the request, its agent and its parent."""

from msgspec.structs import replace

from corral.protocol.api.requests import Create, Limits, TurnRequest
from corral.protocol.storage.records import OperationRecord, Phase


def resolve_limits(phase: Phase, parent: OperationRecord | None) -> Phase:
    """Put the limits that apply in the request, which carries them to a session or a host."""
    request, agent = phase.request, phase.agent
    if not isinstance(request, Create | TurnRequest):
        return phase
    limits = request.limits
    if agent:
        limits = replace(
            limits,
            max_memory=limits.max_memory or agent.max_memory,
            max_processes=limits.max_processes or agent.max_processes,
        )
    return replace(phase, request=replace(request, limits=_cap_limits(limits, parent)))


def bound_children(
    record: OperationRecord, limits: Limits, parent: OperationRecord | None
) -> OperationRecord:
    limits = _cap_limits(limits, parent)
    return replace(record, max_memory=limits.max_memory, max_processes=limits.max_processes)


def _cap_limits(limits: Limits, parent: OperationRecord | None) -> Limits:
    if parent is None:
        return limits
    return replace(
        limits,
        max_memory=min(filter(None, (limits.max_memory, parent.max_memory)), default=None),
        max_processes=min(filter(None, (limits.max_processes, parent.max_processes)), default=None),
    )
