"""Formatting of text, outcomes and tables."""

import random
import time
import unicodedata

import pytest
from freezegun import freeze_time
from rich.cells import cell_len

from corral import Event, Operation, render
from corral.cli.terminal import format_table
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.render import escape_control_characters, format_one_line


def test_random_text_is_escaped():
    generator = random.Random(7)
    alphabet = [*map(chr, range(0xA1)), "\r\n", "\u2028", "é"]
    for _ in range(500):
        text = "".join(generator.choices(alphabet, k=12))
        escaped = set(escape_control_characters(text)) - {"\n", "\t"}
        assert "Cc" not in map(unicodedata.category, escaped)
        assert len(format_one_line(text).splitlines()) == 1
    assert escape_control_characters("a\tb\r\nc é") == "a\tb\nc é"


def test_usage_is_printed_once_for_each_turn():
    def make_usage(count):
        return Event(1, "a", "usage", 0, data={"output_tokens": count})

    text, end = Event(1, "a", "text", 0, "ab"), Event(1, "a", "turn_ended", 0, status="succeeded")
    events = [text, make_usage(1), text, make_usage(2), end, make_usage(3), make_usage(4)]
    transcript = render.Transcript()
    assert ("".join(map(transcript.format_event, events)) + transcript.flush()).splitlines() == [
        "abab",
        "[usage] output_tokens: 2",
        "[turn succeeded]",
        "[usage] output_tokens: 4",
    ]


def test_crlf_split_between_events_is_one_newline():
    transcript = render.Transcript()
    events = [Event(1, "a", "text", 0, text) for text in ("one\r", "\ntwo")]
    assert (
        "".join(escape_control_characters(transcript.format_event(event)) for event in events)
        == "one\ntwo"
    )


@pytest.mark.parametrize(
    ("seconds", "age"), [(-5, "0s"), (59, "59s"), (60, "1m"), (7300, "2h"), (400_000, "4d")]
)
def test_format_age_uses_largest_unit(seconds, age):
    with freeze_time("2031-05-04") as clock:
        created_at = time.time()
        clock.tick(seconds)
        assert render.format_age(created_at) == age


@pytest.mark.parametrize(
    ("result", "message", "expected"),
    [
        ("failed", "The command exited with status 3.", "The command exited with status 3."),
        ("succeeded", None, "Operation 'k' succeeded."),
        (None, None, "Operation 'k' ran no work."),
    ],
)
def test_settled_outcome_is_one_sentence(result, message, expected):
    error = message and ErrorInfo(ErrorCode.AGENT_EXITED, message)
    assert render.format_outcome(Operation(key="k", result=result, error=error)) == expected


def test_table_without_max_width_has_one_line_per_row():
    rows = [("ID", "TITLE", "AGE"), ("a", "x\ny", "1s"), ("bcd", "", "")]
    assert format_table(rows) == "ID   TITLE  AGE\na    x\\ny   1s\nbcd\n"


@pytest.mark.parametrize("seed", range(20))
def test_table_wraps_to_max_width_without_losing_text_or_splitting_ids(seed):
    generator = random.Random(seed)
    rows = [
        ("0123456789abcdef", *("".join(generator.choices("ab 日", k=size)) for size in (30, 200)))
        for _ in range(3)
    ]
    max_width = generator.randint(40, 120)
    table = format_table(rows, max_width=max_width)
    assert max(map(cell_len, table.splitlines())) <= max_width
    assert table.count("0123456789abcdef") == len(rows)
    assert sorted("".join(table.split())) == sorted("".join(map("".join, rows)).replace(" ", ""))
