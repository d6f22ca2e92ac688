"""Removes prompts and agents' output from a trace, which still replays afterwards.

Each event and snapshot is scrubbed, and the effects are recomputed from the result, so they cannot
contain anything else. Only fields that are declared `Unredacted` keep their text. All other text
is replaced by a pseudonym. Equal texts get equal pseudonyms, so comparisons give the same result.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from corral.actors.session.machine import Session
from corral.actors.session.messages import Restored
from corral.actors.session.state import decode_state, encode_state
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.messages.keepers import Output
from corral.protocol.redaction import Unredacted
from corral.protocol.storage import trace
from corral.traces.export import TimedEntry
from corral.traces.machine_registry import MachineRegistry
from corral.traces.reader import RawSnapshot, RawStep

# Members of an agent's frames that its protocol defines. A value is kept if it is an identifier.
_PROTOCOL_MEMBERS = re.compile(
    r"(.*[_a-z])?(id|Id|uuid|type|status|reason|Reason)|method|jsonrpc|kind|sessionUpdate|state"
    r"|role|model|currency|outcome|behavior|protocol|phase|cancelled"
)
# Members whose whole content, including its keys, comes from the model or from a tool.
_PAYLOAD_MEMBERS = re.compile(r"(?i).*(input|output|arguments|_result|meta|changes|structured.*)")
_FINGERPRINT = re.compile(rb'"fingerprint":"(\w+)"')
_IDENTIFIER = re.compile(r"[\w./:$-]{0,80}", re.ASCII)


def redact_entries(entries: Iterable[TimedEntry]) -> Iterator[TimedEntry]:
    registry, scrubber = MachineRegistry(), Scrubber()
    for entry in entries:
        try:
            if isinstance(entry, RawStep):
                yield _redact_step(registry, scrubber, entry)
            elif isinstance(entry, RawSnapshot):
                state = _encode_raw(scrubber.scrub(registry.decode_state(entry.actor, entry.state)))
                yield replace(entry, state=state)
                registry.machines[entry.actor] = registry.decode_state(entry.actor, state)
            else:
                registry.start(entry)
                yield entry
        except (msgspec.DecodeError, KeyError) as error:
            message = f"Part of the trace is from another version ({error}). Export with --key."
            raise CorralError(ErrorCode.INVALID_REQUEST, message) from None


def _redact_step(registry: MachineRegistry, scrubber: Scrubber, step: RawStep) -> RawStep:
    event, machine = registry.decode_event(step.actor, step.event), registry.get_machine(step.actor)
    # A plain command's output may look like a frame, but all of it is user data.
    scrubber.parses_frames = (
        isinstance(event, Output)
        and isinstance(machine, Session)
        and machine.has_protocol_output(event.process)
    )
    encoded_event = _encode_raw(scrubber.scrub(event))
    scrubber.parses_frames = False
    scrubbed_event = registry.decode_event(step.actor, encoded_event)
    try:
        effects = registry.step(step.actor, scrubbed_event, step.at)
    except Exception:  # noqa: BLE001 - recorded as null; it may be the bug that is being reported
        effects = None
    redacted_step = replace(step, event=encoded_event, effects=_encode_raw(effects))
    scrubber.map_fingerprints(step.effects, redacted_step.effects)
    return redacted_step


def _encode_raw(value: object) -> Raw:
    return Raw(trace.encoder.encode(value))


class Scrubber:
    def __init__(self) -> None:
        self.parses_frames = False  # whether bytes are the frames of an agent's protocol
        self._salt = os.urandom(16)
        self._fingerprints: dict[str, str] = {}

    def map_fingerprints(self, recorded_effects: Raw, redacted_effects: Raw) -> None:
        """Replace each recorded fingerprint in later events by that of the redacted request.

        A recorded one would confirm a guess at the prompt, and turn each repeat into a conflict.
        """
        originals = _FINGERPRINT.findall(memoryview(recorded_effects))
        replacements = _FINGERPRINT.findall(memoryview(redacted_effects))
        for original, replacement in zip(originals, replacements, strict=False):
            self._fingerprints.setdefault(original.decode(), replacement.decode())

    def scrub(self, value: Any, is_kept: Callable[[str], bool] = lambda text: False) -> Any:
        """Return a scrubbed copy of `value`. `is_kept` does not apply inside a nested Struct."""
        match value:
            case Restored(state=state) if state:
                return replace(value, state=encode_state(self.scrub(decode_state(state))))
            case Struct():
                names = value.__struct_fields__
                return type(value)(**{name: self._scrub_field(value, name) for name in names})
            case str() if not (isinstance(value, Enum) or is_kept(value)):
                return self._make_pseudonym(value)
            case bytes() | bytearray():
                return type(value)(b"\n".join(map(self._scrub_line, bytes(value).split(b"\n"))))
            case Raw():
                return _encode_raw(self._scrub_json(msgspec.json.decode(value)))
            case dict():  # the keys of a typed dict are ids and names
                return {key: self.scrub(item, is_kept) for key, item in value.items()}
            case list() | tuple() | set() | frozenset():
                return type(value)(self.scrub(item, is_kept) for item in value)
        return value

    def _scrub_field(self, struct: Struct, name: str) -> Any:
        value = getattr(struct, name)
        if name == "fingerprint" and value in self._fingerprints:
            return self._fingerprints[value]
        policy = _get_field_policies(type(struct))[name]
        return self._scrub_json(value) if policy.is_untyped else self.scrub(value, policy.is_kept)

    def _scrub_json(self, value: Any) -> Any:
        """Scrub JSON with no schema, where even the keys and the numbers may be user data."""
        match value:
            case dict():
                return {self.scrub(key): self._scrub_json(item) for key, item in value.items()}
            case list() | tuple():
                return type(value)(map(self._scrub_json, value))
            case int() | float():
                return type(value)()
        return self.scrub(value)

    def _scrub_line(self, line: bytes) -> bytes:
        try:
            frame = json.loads(line) if self.parses_frames else None
            if isinstance(frame, dict):
                return msgspec.json.encode(self._scrub_member("", frame))
        except ValueError, RecursionError:
            pass
        return self._make_pseudonym(line.decode(errors="replace")).encode()

    def _scrub_member(self, name: str, value: Any) -> Any:
        if isinstance(value, dict | list) and _PAYLOAD_MEMBERS.fullmatch(name):
            return type(value)()
        if isinstance(value, dict):
            keys = filter(_IDENTIFIER.fullmatch, value)
            return {key: self._scrub_member(key, value[key]) for key in keys}
        if isinstance(value, list):
            return [self._scrub_member(name, item) for item in value]
        if not isinstance(value, str):
            return value
        is_kept = _PROTOCOL_MEMBERS.fullmatch(name) and _IDENTIFIER.fullmatch(value)
        return value if is_kept else self._make_pseudonym(value)

    def _make_pseudonym(self, text: str) -> str:
        content = text.encode(errors="replace")
        return text and f"[{hashlib.blake2s(content, key=self._salt, digest_size=6).hexdigest()}]"


class _FieldPolicy:
    """What a field's annotation declares about its content."""

    def __init__(self, annotation: Any) -> None:
        parts = list(_flatten_annotation(annotation))
        self.is_untyped = Any in parts
        origins: list[Any] = [get_origin(part) for part in parts]
        self._is_unredacted = Unredacted in origins
        literals = (part for part in parts if get_origin(part) is Literal)
        self._literal_values = {value for literal in literals for value in get_args(literal)}

    def is_kept(self, text: str) -> bool:
        return self._is_unredacted or text in self._literal_values


def _flatten_annotation(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _flatten_annotation(argument)


@cache
def _get_field_policies(struct_type: type[Struct]) -> dict[str, _FieldPolicy]:
    hints = get_type_hints(struct_type, include_extras=True)
    return {name: _FieldPolicy(annotation) for name, annotation in hints.items()}
