import os
import random

import pytest

from corral.actors.keeper import command, files
from corral.actors.keeper.client.output_stream import LineBuffer
from corral.actors.keeper.records import KeeperIdentity, KeeperStatus
from corral.actors.keeper.spool import SpoolReader, SpoolWriter, read_header
from corral.protocol.api.errors import ErrorCode

# Written by version 1. Every later release must read it.
EXIT_RECORD_V1 = bytes.fromhex(
    "43524c4b010054000000c4784c2b3c00000009000000000000000200000000000000080000000000"
    "000007000000000000000300000000000000f4010000000000002a000000f7ffffff010301010300"
    "000065727204000000726573740100000000"
)


@pytest.mark.parametrize("seed", range(100))
def test_random_stream_through_small_spool_yields_its_lines(tmp_path, seed):
    rng = random.Random(seed)
    capacity, max_line_bytes = rng.randint(1, 200), rng.randint(1, 40)
    lines = [
        bytes(rng.choices(b"ab\r\0\xff", k=rng.randint(0, max_line_bytes + 3))) for _ in range(60)
    ]
    stream = b"\n".join(lines)
    status = KeeperStatus()
    writer = SpoolWriter(str(tmp_path), KeeperIdentity(1, 2, "boot", None), status, capacity)
    reader, line_buffer = SpoolReader(str(tmp_path), capacity), LineBuffer(max_line_bytes)
    position, received = 0, []
    while position < len(stream):
        writer.append(stream[status.end_offset : status.end_offset + rng.randint(0, 300)])
        assert status.end_offset - status.start_offset <= capacity
        if position < status.end_offset:
            chunk = reader.read(
                position, min(rng.randint(1, max_line_bytes), status.end_offset - position)
            )
            position += len(chunk)
            overflowed, complete_lines = line_buffer.feed(chunk)
            assert complete_lines[-1:] in (b"", b"\n")
            assert stream[: position - line_buffer.buffered_bytes].endswith(complete_lines)
            assert line_buffer.buffered_bytes <= max_line_bytes
            received += [None] * overflowed + complete_lines.split(b"\n")[:-1]
        writer.release(rng.randint(status.start_offset, position))
        assert read_header(str(tmp_path))[1].start_offset == status.start_offset
    if not line_buffer.is_skipping:
        received.append(line_buffer.take_remainder())
    reader.close()
    os.close(writer.fd)
    assert received == [line if len(line) <= max_line_bytes else None for line in lines]


def test_version_1_exit_record_decodes(tmp_path):
    (tmp_path / "exit").write_bytes(EXIT_RECORD_V1)
    exit_record = files.read_exit_record(str(tmp_path))
    assert (exit_record.stderr, exit_record.unspooled_output, exit_record.swept) == (
        b"err",
        b"rest",
        False,
    )
    assert vars(exit_record.status) == {
        "end_offset": 9,
        "start_offset": 2,
        "changed_offset": 8,
        "expired_offset": 7,
        "written": 3,
        "start_ticks": 500,
        "pid": 42,
        "exit_code": -9,
        "exited": True,
        "stop_level": 3,
        "expired": 1,
        "output_closed": True,
        "cpu_ms": 0,
        "peak_memory_bytes": 0,
        "exceeded_limit": 0,
        "exceeded_peak": 0,
        "is_sandboxed": False,
        "init_pid": 0,
        "init_ticks": 0,
    }


def test_extract_record_rejects_corrupt_or_truncated_data():
    for index in range(len(EXIT_RECORD_V1)):
        flipped = bytearray(EXIT_RECORD_V1)
        flipped[index] ^= 1
        assert files.extract_record(bytes(flipped)) is None
        assert files.extract_record(EXIT_RECORD_V1[:index]) is None


def test_keeper_error_codes_match_protocol():
    for name in ("COMMAND_NOT_FOUND", "DIRECTORY_MISSING", "START_FAILED"):
        assert getattr(command, name) == ErrorCode[name]
