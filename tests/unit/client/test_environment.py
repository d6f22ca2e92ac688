import os

from corral.client.environment import capture_environment


def capture_entries(env=None):
    return set(capture_environment(env).environ.split(b"\0"))


def test_capture_follows_each_change_of_os_environ(monkeypatch):
    monkeypatch.setenv("COLOUR", "red")
    assert capture_entries() == {b"=".join(item) for item in os.environb.items()}
    assert b"COLOUR=red" in capture_entries()
    monkeypatch.setitem(os.environb, b"COLOUR", b"\xff")
    assert b"COLOUR=\xff" in capture_entries()
    monkeypatch.delenv("COLOUR")
    assert not any(entry.startswith(b"COLOUR=") for entry in capture_entries())


def test_added_variables_do_not_change_os_environ():
    assert b"ADDED_COLOUR=blue" in capture_entries({"ADDED_COLOUR": "blue"})
    assert "ADDED_COLOUR" not in os.environ
