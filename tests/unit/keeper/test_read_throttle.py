"""The throttling of a burst of output, on a real pipe and a virtual clock."""

import os
from types import SimpleNamespace

import pytest

from corral.actors.keeper.process.stdio import Stdout
from corral.actors.keeper.records import KeeperStatus


@pytest.fixture
def read_after():
    """Return a function that reads `byte_count` bytes late by `delay_s`, and returns the pause."""
    read_fd, write_fd = os.pipe()
    stdout = Stdout(read_fd, SimpleNamespace(append=len), KeeperStatus(), is_marked=False)

    def read_after(delay_s, byte_count):
        os.write(write_fd, bytes(byte_count))
        stdout.read_available(now := stdout.resume_at + delay_s)
        return stdout.resume_at - now

    yield read_after
    stdout.close()
    os.close(write_fd)


def test_late_read_continues_a_burst_only_if_output_has_accumulated(read_after):
    pauses = [read_after(0.0001, 100) for _ in range(32)]
    assert pauses == [0] * 31 + [pytest.approx(0.004)]
    assert read_after(0.1, 4096) == pytest.approx(0.004)
    assert read_after(0.1, 100) == 0
