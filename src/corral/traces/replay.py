"""Feeds a trace to the current state machines at its recorded times, and compares the effects."""

from collections.abc import Container, Iterable
from typing import Any

import msgspec
from msgspec import Struct

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.version import RELEASE
from corral.protocol.storage import trace
from corral.traces.machine_registry import MachineRegistry
from corral.traces.reader import Entry, RawSnapshot, RawStep, compute_checksum

Difference = tuple[str, Any, Any]  # what differs, the expected and the actual value
_encode = trace.encoder.encode


class Divergence(Struct, frozen=True):
    step: int
    actor: str
    what: str
    expected: Any
    actual: Any
    event: Any = None


class ReplayResult(Struct, frozen=True, omit_defaults=True):
    steps: int
    diverged: bool
    divergence: Divergence | None = None
    states: dict[str, Any] | None = None  # by actor, at `until`
    cut_short: bool = False  # an export without its last line, so later steps may be missing
    recorded_by: str | None = None  # the other release that recorded the part that diverged


def replay_entries(
    entries: Iterable[Entry], until: int | None = None, actors: Container[str] | None = None
) -> ReplayResult:
    """Replay up to the first divergence, or up to the step `until`.

    With `actors`, only their steps run, and `until` returns the states of all of them.
    """
    registry = MachineRegistry()
    position = step_count = 0
    actor, expects_end = "", False
    file_release, other_release = RELEASE, None
    for entry in entries:
        if type(entry) is RawStep:
            position, actor, divergence = position + 1, entry.actor, None
            expects_end = entry.step > 0  # only an export numbers its steps, and has a TraceEnd
            if expects_end and entry.step != position:
                divergence = Divergence(position, actor, "the step's number", position, entry.step)
            elif actors is None or actor in actors:
                step_count += 1
                machine = registry.machines.get(actor)  # the step may stop it
                if difference := _replay_step(registry, entry):
                    divergence = Divergence(position, actor, *difference, _decode_json(entry.event))
                elif position == until and machine:
                    registry.machines.setdefault(actor, machine)
            if divergence:
                return ReplayResult(step_count, True, divergence, recorded_by=other_release)
            if position == until:
                break
        elif isinstance(entry, trace.TraceHeader):
            file_release = entry.release
        elif isinstance(entry, trace.TraceStart):
            release = entry.release or file_release
            other_release = None if release == RELEASE else release
            registry.start(entry)
        elif isinstance(entry, RawSnapshot) and (actors is None or entry.actor in actors):
            try:
                registry.machines[entry.actor] = registry.decode_state(entry.actor, entry.state)
            except (msgspec.DecodeError, KeyError) as error:
                what = "the snapshot before this step"
                divergence = Divergence(
                    position + 1, entry.actor, what, "a known state", repr(error)
                )
                return ReplayResult(step_count, True, divergence, recorded_by=other_release)
        elif isinstance(entry, trace.TraceEnd):
            if entry.steps != position:
                divergence = Divergence(
                    position + 1, actor, "the number of steps", entry.steps, position
                )
                return ReplayResult(step_count, True, divergence)
            expects_end = False
    if until is None:
        return ReplayResult(step_count, False, cut_short=expects_end)
    if position < until:
        message = f"The trace ends at step {position}. Set --until to {position} or less."
        raise CorralError(ErrorCode.INVALID_REQUEST, message)
    states = {
        name: state
        for name, state in registry.machines.items()
        if actors is not None or name == actor
    }
    return ReplayResult(step_count, False, states=msgspec.json.decode(_encode(states)))


def _replay_step(registry: MachineRegistry, step: RawStep) -> Difference | None:
    try:
        event = registry.decode_event(step.actor, step.event)
    except (msgspec.DecodeError, KeyError, RecursionError) as error:
        return "the event", "an event type of this actor", repr(error)
    try:
        actual = _encode(registry.step(step.actor, event, step.at))
    except Exception as error:  # noqa: BLE001 - a divergence, unless the trace recorded it too
        if _decode_json(step.effects) is None:
            return None
        return "the effects", _decode_json(step.effects), f"raised {error!r}"
    # Compare bytes first, for speed. They also differ if a tool has only reformatted the JSON.
    if msgspec.Raw(actual) != step.effects:
        difference = _find_first_difference(
            _decode_json(step.effects), _decode_json(actual), "effects"
        )
        if difference:
            return difference
    if step.crc is not None and step.crc != compute_checksum(step.at, step.actor, step.event):
        normalized_crc = compute_checksum(step.at, step.actor, _encode(_decode_json(step.event)))
        if step.crc != normalized_crc:
            return "the event's checksum", step.crc, normalized_crc
    return None


def _decode_json(data: bytes | msgspec.Raw) -> Any:
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        return "(nested too deeply)"


def _find_first_difference(expected: Any, actual: Any, path: str) -> Difference | None:
    if expected == actual:
        return None
    children: list[tuple[Any, Any, str]] = []
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        pairs = enumerate(zip(expected, actual, strict=True))
        children = [(*pair, f"{path}[{index}]") for index, pair in pairs]
    elif type(expected) is type(actual) is dict and expected.get("type") == actual.get("type"):
        children = [
            (expected.get(key), actual.get(key), f"{path}.{key}") for key in expected | actual
        ]
    differences = filter(None, (_find_first_difference(*child) for child in children))
    return next(differences, (path, expected, actual))
