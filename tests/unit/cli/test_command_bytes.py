"""The command adapter preserves the exact bytes that `exec` prints."""

import random

import pytest

from corral.actors.providers.adapter import Profile, Setup
from corral.actors.providers.command import Command
from corral.actors.providers.events import TextChunk
from corral.protocol.messages.keepers import STDERR_MARK, STDOUT_ESCAPES, STDOUT_MARK


def create_command():
    return Command(Setup("/", None, None, "agent", Profile()))


@pytest.mark.parametrize("seed", range(50))
def test_bytes_survive_any_chunking_and_interleaved_stderr(seed):
    generator = random.Random(seed)
    pieces = [bytes(generator.choices(b"\xfd\xfe\xff012\xe2\x82\xac", k=9)) for _ in range(5)]
    stream = b""
    for piece in pieces:
        for byte, escaped in STDOUT_ESCAPES:
            piece = piece.replace(byte, escaped)
        stream += piece + STDERR_MARK + b"\xfd1" + STDOUT_MARK
    command = create_command()
    events = list(command.start_handshake())
    while stream:
        size = generator.randint(1, 6)
        events += command.parse_output(stream[:size])
        stream = stream[size:]
    events += command.handle_exit(0)
    texts = [event for event in events if isinstance(event, TextChunk) and event.type == "text"]
    assert b"".join(event.raw or event.text.encode() for event in texts) == b"".join(pieces)
    assert "".join(event.text for event in texts) == b"".join(pieces).decode(errors="replace")


def test_bytes_replaced_by_version_1_keeper_are_not_marked_exact():
    command = create_command()  # as restored from a checkpoint, after its handshake
    assert list(command.parse_output(b"\xfd1")) == [TextChunk("text", "\ufffd1")]
    assert list(command.parse_output(b"\xe9!")) == [TextChunk("text", "\ufffd!", b"\xe9!")]
