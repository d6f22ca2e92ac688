"""Reads trace files, one line at a time."""

import codecs
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.storage import trace

ProgressCallback = Callable[[int], None]
MAX_LINE_BYTES = codec.MAX_FRAME_BYTES
_MAX_HEADER_BYTES = 1 << 16
_PROGRESS_BYTES = 1 << 20
_pack_double = struct.Struct("<d").pack


class RawSnapshot(trace.Snapshot, frozen=True):
    state: Raw


class RawStep(trace.TraceStep, frozen=True):
    """`event` and `effects` stay encoded, because their types depend on the actor's kind."""

    event: Raw
    effects: Raw


Entry = trace.TraceHeader | trace.TraceStart | RawSnapshot | RawStep | trace.TraceEnd
_decode_entry = msgspec.json.Decoder(Entry).decode


def read_trace(path: Path, on_progress: ProgressCallback | None = None) -> Iterator[Entry]:
    """Yield the entries of a file. Ignore a truncated last line, which a crash can leave."""
    try:
        with path.open("rb", buffering=_PROGRESS_BYTES) as file:
            header = file.readline(_MAX_HEADER_BYTES).removeprefix(codecs.BOM_UTF8) or b" "
            if len(header) >= _MAX_HEADER_BYTES - len(codecs.BOM_UTF8):
                raise _make_invalid_trace_error(path, "its first line is not a header")
            lines = chain([header], iter(partial(file.readline, MAX_LINE_BYTES + 1), b""))
            yield from _decode_lines(
                path, _report_progress(lines, on_progress) if on_progress else lines
            )
    except OSError as error:
        raise CorralError(
            ErrorCode.INVALID_REQUEST, f"Cannot read {path}: {error.strerror}."
        ) from None


def _decode_lines(path: Path, lines: Iterable[bytes]) -> Iterator[Entry]:
    has_header, decode_error = False, None
    for line_number, line in enumerate(lines, 1):
        if line.isspace():
            continue
        if len(line) > MAX_LINE_BYTES:
            raise _make_invalid_trace_error(
                path, f"line {line_number} is longer than {MAX_LINE_BYTES >> 20} MiB"
            )
        if decode_error:
            raise _make_invalid_trace_error(path, decode_error)
        try:
            entry = _decode_entry(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            decode_error = f"line {line_number} is corrupt ({error})"
            continue
        if not has_header:
            _check_header(path, entry)
            has_header = True
        yield entry
    if not has_header:
        raise _make_invalid_trace_error(path, decode_error or "it is empty")


def _check_header(path: Path, entry: Entry) -> None:
    if not isinstance(entry, trace.TraceHeader):
        raise _make_invalid_trace_error(path, "its header line is missing")
    if entry.version > trace.VERSION:
        message = (
            f"{path} has version {entry.version}, from corral {entry.release}. Upgrade corral."
        )
        raise CorralError(ErrorCode.INVALID_REQUEST, message)


def _make_invalid_trace_error(path: Path, cause: str) -> CorralError:
    message = f"{path} is not a valid trace: {cause}. Create one with `corral trace export`."
    return CorralError(ErrorCode.INVALID_REQUEST, message)


def _report_progress(lines: Iterable[bytes], on_progress: ProgressCallback) -> Iterator[bytes]:
    unreported_bytes = 0
    for line in lines:
        unreported_bytes += len(line)
        if unreported_bytes >= _PROGRESS_BYTES:
            on_progress(unreported_bytes)
            unreported_bytes = 0
        yield line


def compute_checksum(at: float, actor: str, event: bytes | Raw) -> int:
    """Return a CRC, with which replay detects an edited event even if the effects are equal."""
    return zlib.crc32(event, zlib.crc32(_pack_double(at) + actor.encode()))


class RawEffect(Struct):
    """An effect of any type. Only a Send has `to` and `message`."""

    type: str
    to: str = ""
    message: Raw = Raw()


class _DeferredSends(Struct):
    then: list[RawEffect] = msgspec.field(default_factory=list)


_decode_effects = msgspec.json.Decoder(list[RawEffect] | None).decode
_decode_deferred_sends = msgspec.json.Decoder(_DeferredSends).decode


def iter_effects(step: RawStep) -> Iterator[RawEffect]:
    """Yield the effects of `step`, including the sends that a Checkpoint defers in `then`."""
    for effect in _decode_effects(step.effects) or ():
        yield effect
        if effect.to:
            yield from _decode_deferred_sends(effect.message).then


def get_tag(struct_type: type[Struct]) -> str:
    """Return the `type` member of the encoded form, which need not be the class's name."""
    return str(struct_type.__struct_config__.tag)
