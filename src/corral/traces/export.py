"""Merges the recordings of all processes into one trace: sorted, numbered and linked by cause."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.version import RELEASE
from corral.protocol.messages.base import ADMISSION, PeerUp, StopActor, Tick, get_fence_address
from corral.protocol.messages.calls import ClientRequest
from corral.protocol.storage import trace
from corral.traces.machine_registry import get_actor_kind
from corral.traces.reader import (
    Entry,
    RawSnapshot,
    RawStep,
    compute_checksum,
    get_tag,
    iter_effects,
    read_trace,
)

TimedEntry = trace.TraceStart | RawSnapshot | RawStep
# A message that a crash has lost is never received, so the index of senders needs a bound.
_MAX_SENDERS = 100_000
_EXTERNAL_EVENT_TAGS = (get_tag(ClientRequest), get_tag(PeerUp))  # no step causes these
_FENCE_PREFIX = get_fence_address("")


def read_recordings(directory: Path) -> Iterator[TimedEntry]:
    """Yield the entries of all trace files in `directory`, sorted by time."""
    paths = sorted(directory.glob("*.jsonl"))
    paths_by_process = itertools.groupby(paths, lambda path: path.name.partition(".")[0])
    streams = (_read_files(list(group)) for _, group in paths_by_process)
    return heapq.merge(*streams, key=lambda entry: entry.at)


def _read_files(paths: list[Path]) -> Iterator[TimedEntry]:
    for path in paths:
        # A file may have been pruned, or corrupted by a power failure. The next is self-contained.
        with suppress(CorralError):
            for entry in read_trace(path):
                if isinstance(entry, trace.TraceHeader):
                    release = entry.release
                elif isinstance(entry, trace.TraceStart):
                    yield replace(entry, release=release)
                elif isinstance(entry, TimedEntry):
                    yield entry


class _RecordParent(Struct):
    parent: str | None = None


class _MessageWithRecord(Struct):
    """Decodes only `record.parent`, from a Save. For any other message, it is None."""

    record: _RecordParent = msgspec.field(default_factory=_RecordParent)


def find_actors_for_key(
    key: str, entries: Iterable[Entry], machine_kinds: Container[str]
) -> frozenset[str]:
    """Return the fences of `key` and its descendants, and the machines that worked for them."""
    fences, workers, is_key_found = {get_fence_address(key)}, set(), False
    for step in entries:
        if not (isinstance(step, RawStep) and step.actor.startswith(_FENCE_PREFIX)):
            continue
        for send in filter(lambda effect: effect.to, iter_effects(step)):
            parent = msgspec.json.decode(send.message, type=_MessageWithRecord).record.parent
            if parent is not None and get_fence_address(parent) in fences:
                fences.add(step.actor)
            if step.actor in fences:
                is_key_found = True
                is_machine = get_actor_kind(send.to) in machine_kinds
                if is_machine and not send.to.startswith(_FENCE_PREFIX):
                    workers.add(send.to)
    if not is_key_found:
        message = f"The trace has no step for the key {key!r}. Its steps may have been pruned."
        raise CorralError(ErrorCode.KEY_NOT_FOUND, message)
    return frozenset(fences | workers - {ADMISSION})


def filter_by_actor(actors: Container[str], entries: Iterable[TimedEntry]) -> Iterator[TimedEntry]:
    return (
        entry for entry in entries if isinstance(entry, trace.TraceStart) or entry.actor in actors
    )


def finalize_export(
    entries: Iterable[TimedEntry], machine_kinds: Container[str], redacted: bool
) -> Iterator[Entry]:
    """Add the header, the last line, and each step's number, cause and checksum."""
    yield trace.TraceHeader(trace.VERSION, RELEASE, redacted)
    causes, step_count = _CauseTracker(machine_kinds), 0
    for entry in entries:
        if isinstance(entry, RawStep):
            step_count += 1
            crc = compute_checksum(entry.at, entry.actor, entry.event)
            cause = causes.add_step(entry, step_count)
            entry = replace(entry, step=step_count, cause=cause, crc=crc)
        yield entry
    yield trace.TraceEnd(step_count)


class _Tagged(Struct):
    type: str


class _CauseTracker:
    """Finds the step that caused each event.

    A message between state machines is matched by its content. A Tick is attributed to the
    machine's latest timer, and any other event to its latest request to an I/O actor.
    """

    def __init__(self, machine_kinds: Container[str]) -> None:
        self._machine_kinds = machine_kinds
        # Step numbers, by the future receiver and either the message's hash, "timer" or "io".
        self._senders: OrderedDict[tuple[str, int | str], int] = OrderedDict()

    def add_step(self, step: RawStep, step_number: int) -> int | None:
        """Record the effects of `step`, and return the number of the step that caused it."""
        cause = self._senders.pop((step.actor, hash(bytes(step.event))), None)
        tag = msgspec.json.decode(step.event, type=_Tagged).type
        if cause is None and tag not in _EXTERNAL_EVENT_TAGS:
            cause = self._senders.get((step.actor, "timer" if tag == get_tag(Tick) else "io"))
        for effect in iter_effects(step):
            if effect.type == get_tag(StopActor):
                self._senders.pop((step.actor, "timer"), None)
                self._senders.pop((step.actor, "io"), None)
            elif get_actor_kind(effect.to) in self._machine_kinds:
                self._add_sender((effect.to, hash(bytes(effect.message))), step_number)
            else:
                self._add_sender((step.actor, "io" if effect.to else "timer"), step_number)
        return cause

    def _add_sender(self, key: tuple[str, int | str], step_number: int) -> None:
        self._senders[key] = step_number
        self._senders.move_to_end(key)
        if len(self._senders) > _MAX_SENDERS:
            self._senders.popitem(last=False)


def encode_jsonl(entries: Iterable[Entry]) -> Iterator[bytes]:
    return (trace.encoder.encode(entry) + b"\n" for entry in entries)
