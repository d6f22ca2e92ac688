"""Incremental UTF-8 decoding whose state is plain bytes, so that it can be checkpointed."""

import codecs


def decode_chunk(data: bytes, is_last: bool = False) -> tuple[str, bytes]:
    """Return the text, and the bytes of an incomplete final character."""
    text, used = codecs.utf_8_decode(data, "replace", is_last)
    return text, data[used:]
