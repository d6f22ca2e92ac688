"""How a `text` event keeps a command's exact stdout, which need not be UTF-8."""

import binascii

from corral.protocol.api.results import Event

REPLACEMENT_CHARACTER = "\ufffd"


def encode_exact_bytes(content: bytes) -> dict[str, str]:
    """Return the `data` of an event whose `text` has a replacement character."""
    return {"base64": binascii.b2a_base64(content, newline=False).decode()}


def get_exact_bytes(event: Event) -> bytes | None:
    """None if the event was stored without them."""
    if event.data and "base64" in event.data:
        return binascii.a2b_base64(event.data["base64"])
    text = event.text or ""
    return None if REPLACEMENT_CHARACTER in text else text.encode()
