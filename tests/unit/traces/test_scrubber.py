from typing import Any, Literal

import msgspec
import pytest
from msgspec import Raw, Struct, defstruct

from corral.protocol.redaction import Unredacted
from corral.traces.redact import Scrubber


def scrub_field(name, annotation, value):
    struct_type = defstruct("NewMessage", [(name, annotation)])
    return getattr(Scrubber().scrub(struct_type(value)), name)


class Inner(Struct):
    text: str


@pytest.mark.parametrize("name", ["user_name", "account_id", "api_key", "token"])
def test_new_field_is_scrubbed_whatever_its_name(name):
    assert "canary" not in scrub_field(name, str, "canary")
    assert scrub_field(name, Unredacted[str], "canary") == "canary"


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Literal["auto"] | str, "canary"),
        (list[tuple[Literal["auto"], str]], [("auto", "canary")]),
        (Unredacted[list[Inner]], [Inner("canary")]),
        (dict[int, bytearray], {1: bytearray(b"canary")}),
        (dict[str, Any] | None, {"canary": [{"canary": "canary"}, 7.654321]}),
        (Raw, Raw(b'[{"canary": "canary", "pin": 7.654321}]')),
    ],
)
def test_nested_and_untyped_content_is_scrubbed_and_still_decodes(annotation, value):
    scrubbed = scrub_field("content", annotation, value)
    text = bytes(scrubbed).decode() if isinstance(scrubbed, Raw) else repr(scrubbed)
    assert "canary" not in text and "7.654321" not in text
    if annotation != Literal["auto"] | str:  # msgspec cannot decode this union
        assert msgspec.json.decode(msgspec.json.encode(scrubbed), type=annotation) == scrubbed


def test_literal_value_is_kept():
    assert scrub_field("mode", Literal["auto", "manual"] | None, "auto") == "auto"


def test_equal_texts_get_equal_pseudonyms():
    first, second, third = Scrubber().scrub(["a", "a", "b"])
    assert first == second != third
