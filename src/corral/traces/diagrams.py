"""Renders a trace as a Mermaid sequence diagram, or as a timeline for Perfetto."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, get_args

import msgspec
from msgspec import Raw, Struct

from corral.actors.session.messages import SETTINGS
from corral.actors.workspace.messages import JobFinished, ProbeDirectory
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.messages import (
    admission,
    base,
    batches,
    calls,
    journal,
    keepers,
    merges,
    workspaces,
)
from corral.protocol.messages.instructions import Task
from corral.protocol.storage import trace
from corral.traces.machine_registry import MachineRegistry, get_actor_kind
from corral.traces.reader import Entry, RawStep, get_tag, iter_effects

MAX_ARROWS = 400  # Mermaid rejects diagrams of over 50,000 characters
_MAX_CAUSE_DISTANCE = 10_000  # in steps; the timeline has no arrow from an older cause

# The sequence diagram omits these, which are frequent and show no decision.
_HIDDEN_ACTORS = (base.STORE, base.STATUS_INDEX, base.ADMISSION, base.GIT_HEAD, SETTINGS)
_HIDDEN_MESSAGES = (
    *(journal.Load, journal.Loaded, workspaces.LoadWorkspace, workspaces.SaveWorkspace),
    *(merges.LoadMergeQueue, merges.SaveMergeQueue, batches.LoadBatch, batches.LoadTask),
    *(keepers.AckOutput, keepers.Discard, keepers.TreeFound),
    *(calls.StoreEnvironment, calls.DeleteEnvironment, ProbeDirectory),
)
# The values that a label shows, as paths of encoded field names.
_DETAIL_PATHS = (
    *("request.type", "task.type", "task.kind", "work.name", "reason", "record.fence"),
    *("rung", "expired", "proof"),
    *("ending.result", "reply.operation.outcome", "reply.operation.result", "reply.error.code"),
)
_TASK_NAMES = {get_tag(task_type): task_type.__name__ for task_type in get_args(Task)}
# I/O actors are not traced, so the sender of their events is inferred from the event's type.
_SENDERS: dict[type | None, str] = {
    message_type: sender
    for module, sender in (
        (journal, base.JOURNAL),
        (keepers, base.KEEPERS),
        (admission, base.ADMISSION),
    )
    for message_type in vars(module).values()
    if isinstance(message_type, type) and message_type.__module__ == module.__name__
}
_SENDERS |= {calls.ClientRequest: base.GATEWAY, JobFinished: base.JOBS}
_SENDERS |= dict.fromkeys((batches.BatchSaved, batches.WakeBatch), base.JOURNAL)


class _MessageLabeler:
    """Finds a message's class by its tag, which is unique only among one receiver's messages."""

    def __init__(self, registry: MachineRegistry) -> None:
        self._types_by_kind = {
            kind: {get_tag(event_type): event_type for event_type in get_args(union)}
            for kind, union in registry.event_unions.items()
        }
        event_types = {cls for types in self._types_by_kind.values() for cls in types.values()}
        # For I/O actors. If two classes share a tag, the one that no machine receives is kept.
        ordered_types = sorted(_iter_subclasses(base.Message), key=lambda t: t not in event_types)
        self._io_types = {get_tag(message_type): message_type for message_type in ordered_types}

    def describe_message(self, receiver: str, encoded: Raw) -> tuple[type | None, str]:
        """Return the message's class, or None if this version lacks it, and its label."""
        message = msgspec.json.decode(encoded)
        types = self._types_by_kind.get(get_actor_kind(receiver), self._io_types)
        message_type = types.get(message["type"])
        name = message_type.__name__ if message_type else message["type"]
        details = ", ".join(_iter_details(message))
        return message_type, f"{name} ({details})" if details else name


def _iter_subclasses(struct_type: type[Struct]) -> Iterator[type[Struct]]:
    for subclass in struct_type.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


def _iter_details(message: dict[str, Any]) -> Iterator[str]:
    for path in _DETAIL_PATHS:
        value: Any = message
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        if value and path == "task.type":
            yield _TASK_NAMES.get(value, value)
        elif value:
            yield f"fenced by {value}" if path == "record.fence" else str(value).lower()


def render_mermaid(entries: Iterable[Entry]) -> Iterator[bytes]:
    aliases: dict[str, str] = {}
    lines = []
    for (sender, receiver, label), repeats in itertools.groupby(_iter_arrows(entries)):
        repeat_count = sum(1 for _ in repeats)
        text = _escape_text(label if repeat_count == 1 else f"{label} ({repeat_count} times)")
        source = aliases.setdefault(sender, f"a{len(aliases)}")
        target = receiver and aliases.setdefault(receiver, f"a{len(aliases)}")
        lines.append(f"{source}->>{target}: {text}" if target else f"Note over {source}: {text}")
        if len(lines) > MAX_ARROWS:
            lines[-1] = f"Note over {source}: only the first {MAX_ARROWS} messages are drawn"
            break
    if not lines:
        message = "The trace has no message to draw. Run an operation first."
        raise CorralError(ErrorCode.INVALID_REQUEST, message)
    participants = [
        f"participant {alias} as {_escape_text(actor[:60])}" for actor, alias in aliases.items()
    ]
    yield "\n    ".join(["sequenceDiagram", *participants, *lines]).encode() + b"\n"


def _iter_arrows(entries: Iterable[Entry]) -> Iterator[tuple[str, str, str]]:
    """Yield (sender, receiver, label). An empty receiver makes it a note on the sender."""
    registry = MachineRegistry()
    labeler = _MessageLabeler(registry)
    live_actors: dict[str, str] = {}  # the process name of each
    for entry in entries:
        if isinstance(entry, trace.TraceStart) and entry.restarted:
            for actor, process_name in list(live_actors.items()):
                if process_name == entry.shell:
                    del live_actors[actor]
                    yield actor, "", "its process restarts"
        if not isinstance(entry, RawStep) or entry.actor in _HIDDEN_ACTORS:
            continue
        live_actors[entry.actor] = registry.get_process_name(entry.actor)
        event_type, label = labeler.describe_message(entry.actor, entry.event)
        sender = _SENDERS.get(event_type)
        if sender and sender not in _HIDDEN_ACTORS and event_type not in _HIDDEN_MESSAGES:
            yield sender, entry.actor, label
        for effect in iter_effects(entry):
            if effect.type == get_tag(base.StopActor):
                del live_actors[entry.actor]
            elif effect.to and effect.to not in _HIDDEN_ACTORS:
                message_type, label = labeler.describe_message(effect.to, effect.message)
                if message_type not in _HIDDEN_MESSAGES:
                    yield entry.actor, effect.to, label


def _escape_text(text: str) -> str:
    """Keys are the user's text, and must not be parsed as Mermaid syntax or HTML."""
    return re.sub(r"[^\w (),./-]", lambda match: f"#{ord(match[0])};", text)


def render_perfetto(entries: Iterable[Entry]) -> Iterator[bytes]:
    """Yield the Trace Event format: a track per machine, a slice per step, an arrow per cause."""
    separator = b'{"traceEvents":[\n'
    for event in _iter_timeline_events(entries):
        yield separator + msgspec.json.encode(event)
        separator = b",\n"
    yield b"]}\n" if separator == b",\n" else b'{"traceEvents":[]}\n'


def _iter_timeline_events(entries: Iterable[Entry]) -> Iterator[dict[str, Any]]:
    """A slice lasts until its machine's next step, so a long slice shows a long wait."""
    registry = MachineRegistry()
    labeler = _MessageLabeler(registry)
    pids: dict[str, int] = {}
    tracks: dict[str, dict[str, int]] = {}
    positions: dict[int, dict[str, Any]] = {}  # of recent steps, where arrows start
    open_slices: dict[str, dict[str, Any]] = {}
    started_at = None
    for step in entries:
        if not isinstance(step, RawStep):
            continue
        if (process := registry.get_process_name(step.actor)) not in pids:
            pid = pids[process] = len(pids) + 1
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}}
        if step.actor not in tracks:
            track = tracks[step.actor] = {"pid": pids[process], "tid": 100 + len(tracks)}
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": step.actor}}
        started_at = started_at or step.at
        elapsed_us = round((step.at - started_at) * 1e6)
        position = positions[step.step] = {**tracks[step.actor], "ts": elapsed_us}
        positions.pop(step.step - _MAX_CAUSE_DISTANCE, None)
        if previous := open_slices.get(step.actor):
            yield previous | {"dur": elapsed_us - previous["ts"]}
        open_slices[step.actor] = _build_slice(labeler, step) | position
        if any(effect.type == get_tag(base.StopActor) for effect in iter_effects(step)):
            yield open_slices.pop(step.actor)
        if step.cause in positions:
            flow = {"name": "cause", "cat": "cause", "id": step.step}
            yield {"ph": "s", **flow, **positions[step.cause]}
            yield {"ph": "f", "bp": "e", **flow, **position}
    yield from open_slices.values()


def _build_slice(labeler: _MessageLabeler, step: RawStep) -> dict[str, Any]:
    sends = [
        f"{labeler.describe_message(effect.to, effect.message)[1]} to {effect.to}"
        for effect in iter_effects(step)
        if effect.to
    ]
    _, name = labeler.describe_message(step.actor, step.event)
    return {"ph": "X", "name": name, "dur": 1, "args": {"step": step.step, "sends": sends}}
