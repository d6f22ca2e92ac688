import io
import random
from pathlib import Path
from unittest import mock

import msgspec
import pytest

from corral.protocol.api.results import Event
from corral.protocol.storage import event_log


@pytest.mark.parametrize("seed", range(40))
def test_read_seeks_by_seq_or_time_and_omits_partial_line(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(event_log, "PAGE_BYTES", rng.choice([1, 300, 1 << 20]))
    texts = [None, "", '\n{"seq":1,"time":0', "x" * 10_000]
    events = [
        Event(seq, "agent", "text", 100.0 + seq // 3, rng.choice(texts))
        for seq in range(1, rng.randrange(1, 40))
    ]
    lines = [msgspec.json.encode(event) + b"\n" for event in events]
    log = tmp_path / "log"
    log.write_bytes(b"".join(lines) + b'{"seq":99,"agent_id":"ag'[: rng.randrange(25)])

    for after in range(len(lines) + 2):
        assert list(event_log.read_lines(log, after)) == lines[after:]
    for since in range(99, 116):
        expected = [line for line, event in zip(lines, events, strict=True) if event.time >= since]
        assert event_log.read_page(log, 0, since)[0][:1] == expected[:1]


def test_consecutive_pages_skip_search_until_log_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "PAGE_BYTES", 1)
    monkeypatch.setattr(
        event_log, "_skip_old_lines", skip := mock.Mock(wraps=event_log._skip_old_lines)
    )
    lines = [msgspec.json.encode(Event(seq, "agent", "text", 0)) + b"\n" for seq in range(1, 10)]
    log = tmp_path / "log"
    log.write_bytes(b"".join(lines[:3]))
    assert list(event_log.read_lines(log, 0)) == lines[:3] and not skip.called
    log.write_bytes(b"".join(lines[3:]))  # as after pruning
    assert list(event_log.read_lines(log, 3)) == lines[3:] and skip.call_count == 1


class GrowingFile(io.RawIOBase):
    """Reports end of file once at `eof_offset`, as if the rest were still being written."""

    def __init__(self, content, eof_offset):
        self._file, self._eof_offset = io.BytesIO(content), eof_offset
        self.seek, self.tell = self._file.seek, self._file.tell
        self.readable = self.seekable = lambda: True

    def readinto(self, buffer):
        if self._eof_offset is None or self.tell() > self._eof_offset:
            return self._file.readinto(buffer)
        if self.tell() == self._eof_offset:
            self._eof_offset = None
            return 0
        return self._file.readinto(memoryview(buffer)[: self._eof_offset - self.tell()])


@pytest.mark.parametrize("after", [0, 1, 2])
def test_line_completed_during_read_is_not_split_or_skipped(after, tmp_path, monkeypatch):
    lines = [b'{"seq":%d,"text":"%b"}\n' % (seq, b"x" * 10 * seq**2) for seq in (1, 2, 3)]
    content = b"".join(lines)
    for eof_offset in range(len(lines[0] + lines[1]), len(content)):
        file = io.BufferedReader(GrowingFile(content, eof_offset))
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", lambda *_, file=file: file)
            page, _ = event_log.read_page(tmp_path, after)
        assert page in (lines[after:], lines[after:2]), eof_offset
