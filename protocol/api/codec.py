"""The codec of all frames: a frame is one JSON value, of bounded size and depth."""

from typing import Any

import msgspec

from corral.protocol.api.errors import CorralError, ErrorCode

MAX_FRAME_BYTES = 256 << 20
MAX_DEPTH = 64

_encoder = msgspec.json.Encoder()


def encode(message: object) -> bytes:
    try:
        frame = _encoder.encode(message)
    except UnicodeEncodeError as error:
        excerpt = error.object[max(error.start - 20, 0) : error.end + 20]
        raise CorralError(
            ErrorCode.INVALID_REQUEST,
            f"The text near {excerpt!a} is not valid UTF-8. Convert it first.",
        ) from None
    _check_size(frame)
    return frame


class Decoder[T]:
    """Messages have fixed types, which bound the depth of any value that is decoded."""

    def __init__(self, message_type: type[T]) -> None:
        self._decode = msgspec.json.Decoder(message_type).decode

    def decode(self, frame: bytes) -> T:
        _check_size(frame)
        try:
            return self._decode(frame)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise CorralError(ErrorCode.INVALID_REQUEST, f"Malformed message: {error}") from None
        except RecursionError:
            raise CorralError(
                ErrorCode.LIMIT_EXCEEDED, f"A message may nest {MAX_DEPTH} levels deep at most."
            ) from None


class Envelope(msgspec.Struct, frozen=True):
    id: str = ""
    expects: str | None = None


def read_envelope(frame: bytes) -> Envelope:
    """Read what an ErrorReply needs from a malformed call, as far as it can be read."""
    try:
        return msgspec.json.decode(frame, type=Envelope)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return Envelope()


def is_shallow(value: Any) -> bool:
    """Whether free-form JSON, such as an agent's, may be put into a message."""
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for item in level
            for child in (item.values() if isinstance(item, dict) else item)
            if isinstance(child, dict | list)
        ]
        if not level:
            return True
    return False


def _check_size(frame: bytes) -> None:
    if len(frame) > MAX_FRAME_BYTES:
        raise CorralError(
            ErrorCode.LIMIT_EXCEEDED,
            f"A message of {len(frame)} bytes is over the limit of {MAX_FRAME_BYTES >> 20} MiB.",
        )
