"""Unless stdout is a terminal, `exec` writes the exact bytes of its command's stdout, or fails."""

import filecmp
import subprocess

import pytest

from tests.integration.hub.conftest import fleet  # noqa: F401 - a fixture
from tests.support.processes import wait_until

TEXT = b"a,b\r\n\0\x1b[31m\xc3\xa9 no final newline"
BINARY = TEXT + bytes(range(256)) + b"\xfd0\xfd1\xef\xbf\xbd\xe2\x82"


def run_to_file(home, *arguments, **options):
    """Return the exit code, the path of stdout, and stderr."""
    path = home.root / "stdout"
    with path.open("wb") as file:
        finished = home.cli(*arguments, stdout=file, **options)
    return finished.code, path, finished.stderr


@pytest.mark.parametrize("content", [b"", TEXT, BINARY], ids=["empty", "text", "binary"])
def test_first_run_repeat_and_wait_write_exact_bytes(home, content):
    (home.work / "content").write_bytes(content)
    request = ("exec", "--key", "key", "--", "sh", "-c", "cat content; cat content >&2; exit 3")
    for arguments in (request, request, ("wait", "key")):
        code, path, _ = run_to_file(home, *arguments)
        assert (code, path.read_bytes()) == (1, content)
    assert home.json("inspect", "key")["text"] == content.decode(errors="replace")


def test_output_shared_with_stderr_is_exact_and_written_once(home):
    (home.work / "content").write_bytes(BINARY)
    script = "cat content; until [ -e resume ]; do sleep 0.02; done"
    home.cli("exec", "--key", "key", "--detach", "--", "sh", "-c", script)
    path = home.root / "stdout"
    with path.open("wb") as file:
        process = home.spawn("wait", "key", stdout=file, stderr=subprocess.STDOUT)
    wait_until(path.read_bytes, "streamed output")
    (home.work / "resume").touch()
    assert (process.wait(), path.read_bytes()) == (0, BINARY)


def test_output_longer_than_the_stored_text_is_complete_after_a_crash(home):
    content_path = home.work / "content"
    content_path.write_bytes(
        BINARY + b"".join(b"%1023d\n" % index for index in range(33 << 10)) + BINARY
    )
    script = "head -c 300 content; until [ -e resume ]; do sleep 0.02; done; tail -c +301 content"
    home.cli("exec", "--key", "key", "--detach", "--", "sh", "-c", script)
    wait_until(lambda: home.json("show", "key")["pids"], "the command")
    home.kill_daemon()
    (home.work / "resume").touch()
    code, path, _ = run_to_file(home, "wait", "key", stderr=subprocess.DEVNULL)
    assert code == 0 and filecmp.cmp(path, content_path, shallow=False)


def test_repeat_fails_once_the_bytes_are_pruned(home):
    request = ("exec", "--key", "key", "--", "printf", r"\377")
    assert run_to_file(home, *request)[0] == 0
    wait_until(lambda: home.json("gc", "--older-than", "1ms")["freed"], "a pruned log")
    code, path, stderr = run_to_file(home, *request)
    assert (code, path.read_bytes()) == (1, b"") and "pruned" in stderr


def test_output_through_a_hub_is_exact(fleet):  # noqa: F811
    host = fleet.add_host(allow_exec=True)
    content = BINARY + bytes(11 << 20)  # as JSON, too long for one frame of the hub connection
    (host.root / "content").write_bytes(content)
    request = ("exec", "--host", "h", "--key", "key", "--", "cat", "content")
    for arguments in (request, ("wait", "key")):
        code, path, stderr = run_to_file(fleet.hub.home, *arguments)
        assert code == 0 and path.read_bytes() == content, stderr
