import random

import pytest

from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError
from corral.protocol.api.requests import Call, CallerEnvironment, Limits, Run
from corral.protocol.config.durations import parse_duration

CALL = Call(
    "1",
    Run("k", "é\n\0$(x)", "demo", "/", limits=Limits(timeout=1.5)),
    CallerEnvironment(b"A=\xff"),
)
decode = codec.Decoder(Call).decode


def test_call_round_trips():
    assert decode(codec.encode(CALL)) == CALL


def test_misspelt_field_is_rejected_by_name():
    with pytest.raises(CorralError, match="timeuot"):
        decode(codec.encode(CALL).replace(b"timeout", b"timeuot"))


def test_size_limit_applies_to_encoding_and_decoding(monkeypatch):
    frame = codec.encode(CALL)
    monkeypatch.setattr(codec, "MAX_FRAME_BYTES", len(frame) - 1)
    for convert in (lambda: codec.encode(CALL), lambda: decode(frame)):
        with pytest.raises(CorralError, match="over the limit"):
            convert()


def test_json_past_max_depth_is_not_shallow():
    value = []
    for _ in range(codec.MAX_DEPTH - 1):
        value = {"inner": value}
    assert codec.is_shallow(value)
    assert not codec.is_shallow([value])


def test_corrupt_frame_decodes_or_raises_corral_error():
    rng, frame, rejection_count = random.Random(1), codec.encode(CALL), 0
    for _ in range(3000):
        index = rng.randrange(len(frame))
        noise = rng.choice([rng.randbytes(2), b"", b"[" * 100_000, b"\\ud83d", b"1e999"])
        try:
            assert isinstance(
                decode(frame[:index] + noise + frame[index + rng.randrange(3) :]), Call
            )
        except CorralError:
            rejection_count += 1
    assert rejection_count > 2000


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("90s", 90), ("1h30m", 5400), (" 1H 30M ", 5400), ("2.5", 2.5)],
)
def test_duration_parses_in_any_case_and_spacing(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-1s", "1h30", "10 minutes", "nan", "1e3"])
def test_malformed_duration_is_rejected(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)
