"""Chunk boundaries in a stream never change what is parsed from it."""

import itertools
import json
import random

import pytest

from corral.actors.keeper.client.output_stream import LineBuffer
from corral.actors.providers import wrapper
from corral.actors.providers.adapter import PromptInput, Setup
from corral.actors.providers.command import Command
from corral.actors.providers.events import NotReady, Ready, TextChunk, TurnEnded, UsageReport
from corral.actors.providers.json_lines import LineReader
from corral.protocol.messages.keepers import STDERR_MARK, STDOUT_MARK

NOISE_BYTES = [
    b"a",
    b" ",
    b"\n",
    b"\r\n",
    b"{",
    b"}",
    b'"',
    b"\0",
    b"\xc3",
    b"\x80",
    *map(str.encode, "é😀"),
]
with_seeds = pytest.mark.parametrize("seed", range(5))


def generate_noise(rng, max_length=30):
    return b"".join(rng.choices(NOISE_BYTES, k=rng.randrange(max_length)))


def split_randomly(data, rng, max_size=12):
    while data:
        size = rng.randint(1, max_size)
        yield data[:size]
        data = data[size:]


def join_text(events, type="text"):
    return "".join(
        event.text for event in events if isinstance(event, TextChunk) and event.type == type
    )


@with_seeds
def test_line_buffer_yields_whole_lines_and_skips_oversized_ones(seed):
    rng = random.Random(seed)
    for _ in range(200):
        data, reader = generate_noise(rng, 100) + b"\n", LineBuffer(12)
        overflows, chunks = zip(*map(reader.feed, split_randomly(data, rng)), strict=True)
        lines = data.split(b"\n")[:-1]
        assert b"".join(chunks) == b"".join(line + b"\n" for line in lines if len(line) <= 12)
        assert sum(overflows) == sum(len(line) > 12 for line in lines)


@with_seeds
def test_noise_between_messages_loses_no_message(seed):
    rng, reader = random.Random(seed), LineReader(dict)
    for _ in range(200):
        messages = [
            {"n": n, "text": generate_noise(rng).decode(errors="replace")} for n in range(5)
        ]
        lines = (json.dumps(item, ensure_ascii=rng.random() < 0.5).encode() for item in messages)
        data = b"".join(
            generate_noise(rng) + b"\n" + line + rng.choice([b"\n", b"\r\n"]) for line in lines
        )
        assert [item for item in reader.read(data) if "n" in item] == messages


@with_seeds
def test_command_stdout_and_stderr_stay_separate(seed):
    rng = random.Random(seed)
    for _ in range(200):
        parts, command = [generate_noise(rng, 8) for _ in range(6)], Command(Setup("/"))
        data = b"".join(map(bytes.__add__, parts, itertools.cycle([STDERR_MARK, STDOUT_MARK])))
        events = [
            event for chunk in split_randomly(data, rng) for event in command.parse_output(chunk)
        ]
        events += command.handle_exit(0)
        assert join_text(events) == b"".join(parts[::2]).decode(errors="replace")
        assert join_text(events, "stderr") == b"".join(parts[1::2]).decode(errors="replace")


def run_wrapper(chunks):
    adapter, events = wrapper.Wrapper(Setup("/")), []
    for chunk in chunks:
        events += adapter.parse_output(chunk)
        if adapter.stage == "identified":
            adapter.encode_prompt(PromptInput("Go"), "uuid")
    events += adapter.handle_exit(0)
    control_events = [
        event for event in events if isinstance(event, NotReady | Ready | UsageReport | TurnEnded)
    ]
    return control_events, join_text(events) if TurnEnded() in control_events else None


@with_seeds
def test_wrapper_result_is_independent_of_chunk_boundaries(seed):
    rng, success_count = random.Random(seed), 0
    result = {"protocol": wrapper.RESULT, "output": "é", "usage": {"input_tokens": 1}}
    lines = [
        f"{text}\n".encode() for text in (wrapper.PROTOCOL, wrapper.EXECUTE, json.dumps(result))
    ]
    for _ in range(300):
        parts = [
            rng.choice([line] * 5 + [generate_noise(rng), rng.choice(lines)]) for line in lines
        ]
        data = b"".join(parts) + rng.choice([b"", generate_noise(rng), lines[1], lines[1][:-1]])
        control_events, text = run_wrapper([data])
        assert run_wrapper(split_randomly(data, rng)) == (control_events, text)
        assert sum(isinstance(item, NotReady | TurnEnded) for item in control_events) <= 1
        success_count += text is not None
    assert 30 < success_count < 270
