"""Encodes JSON Lines, and decodes them despite banners, log lines and invalid Unicode."""

import json
import re
from collections.abc import Iterator

import msgspec

_OBJECT = re.compile(r'\{\s*"')
_OPEN_BRACE = ord("{")  # `in` finds an int several times as fast as a bytes object
_encode = msgspec.json.Encoder().encode


def encode_line(message: object) -> bytes:
    return _encode(message) + b"\n"


def encode_token(request_id: object) -> str:
    """Encode a JSON-RPC id as text, so that 1 and "1" stay distinct."""
    return _encode(request_id).decode()


def repair_json(text: str) -> bytes:
    """Replace lone surrogates, which Node writes, and escape raw control characters."""
    return json.dumps(json.loads(text, strict=False), ensure_ascii=False).encode(errors="replace")


class LineReader[T]:
    def __init__(self, message_type: type[T]) -> None:
        self._decode = msgspec.json.Decoder(message_type).decode

    def read(self, data: bytes) -> Iterator[T | str]:
        """Yield each message, or the text of a line that is not one, such as a banner."""
        for line in data.split(b"\n"):
            if _OPEN_BRACE not in line:
                if line.strip():
                    yield _decode_text(line)
                continue
            try:
                message: T | str = self._decode(line)
            except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
                message = self._repair(line)
            yield message

    def _repair(self, line: bytes) -> T | str:
        text = _decode_text(line)
        start = _OBJECT.search(text)  # a banner without a newline may precede the object
        try:
            return self._decode(repair_json(text[start.start() :])) if start else text
        except ValueError, RecursionError:
            return text


def _decode_text(line: bytes) -> str:
    return line.decode(errors="replace").removesuffix("\r") + "\n"
