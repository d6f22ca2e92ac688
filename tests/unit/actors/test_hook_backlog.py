import pytest

from corral.actors.hooks import backlog
from corral.actors.hooks.backlog import Backlog


def test_backlog_limits_apply_per_hook_after_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_PENDING", 2)
    monkeypatch.setattr(backlog, "MAX_PENDING_BYTES", 10)
    queues = Backlog(tmp_path)
    for number, entry in enumerate([("a", b"1\n"), ("a", b"2\n"), ("b", b"12345678\n")]):
        queues.add(number, *entry)
    queues = Backlog(tmp_path)
    for hook_id in "ab":
        with pytest.raises(OSError, match="already pending"):
            queues.add(3, hook_id, b"3\n")
    assert queues.consume(queues.pop_name("a")) == b"1\n"
    queues.add(3, "a", b"3\n")
