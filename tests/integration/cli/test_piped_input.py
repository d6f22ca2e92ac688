"""Stdin that is a pipe or a file reaches the prompt or the command, and counts for identity."""

import os
import random
import socket
import subprocess

import pytest

from corral import Client, CorralError
from tests.integration.hub.conftest import fleet  # noqa: F401 - a fixture

RUN = ("run", "-p", "scripted")
COPY_STDIN = ("--", "sh", "-c", "cat > copy")


def run_with_stdin(home, stdin, *arguments):
    process = home.spawn(*arguments, stdin=stdin)
    _, stderr = process.communicate(timeout=60)
    return process.returncode, stderr


def test_run_and_send_append_piped_text_to_prompt(home, scripted):
    agent_id = home.json(*RUN, "say one", input="say two\n")["agent_id"]
    home.json("send", agent_id, "say three", input="\ufeffsay four\r\n")
    assert scripted.read_prompts() == ["say one\n\nsay two\n", "say three\n\nsay four\n"]


@pytest.mark.parametrize("command", [(*RUN, "--key=k", "say one"), ("exec", "--key=k", "cat")])
def test_different_stdin_under_one_key_is_conflict(home, command):
    home.json(*command, input="say a\n")
    assert home.json(*command, input="say a\n")["repeated"]
    assert home.cli(*command, input="say b\n").code == 4
    assert home.cli(*command).code == 4


def test_exec_gets_exact_bytes_from_file(home):
    content = random.Random(1).randbytes(300_000)
    (home.work / "content").write_bytes(content)
    with open(home.work / "content", "rb") as file:
        assert run_with_stdin(home, file, "exec", *COPY_STDIN)[0] == 0
    assert (home.work / "copy").read_bytes() == content


def test_exec_reads_socket_as_pipe(home):
    reader, writer = socket.socketpair()
    with reader:
        with writer:
            writer.sendall(b"content")
        run_with_stdin(home, reader, "exec", *COPY_STDIN)
    assert (home.work / "copy").read_bytes() == b"content"


def test_partly_read_file_is_left_for_its_reader(home):
    (home.work / "lines").write_text("first\nsecond\n")
    with open(home.work / "lines", "rb", buffering=0) as file:
        file.read(len("first\n"))
        run_with_stdin(home, file, "exec", *COPY_STDIN)
        assert file.read() == b"second\n"
    assert (home.work / "copy").read_bytes() == b""


def test_no_stdin_leaves_pipe_unread(home, scripted):
    home.json(*RUN, "--no-stdin", "say one", input="say two\n")
    assert scripted.read_prompts() == ["say one"]


def test_silent_pipe_is_reported_and_only_stdin_option_waits_for_it(home):
    reader, writer = os.pipe()
    waiting = home.spawn("exec", "--stdin", *COPY_STDIN, stdin=reader)
    code, stderr = run_with_stdin(home, reader, "exec", "true")
    assert code == 0 and "--no-stdin" in stderr
    assert waiting.poll() is None
    os.write(writer, b"late")
    os.close(writer)
    os.close(reader)
    assert waiting.wait() == 0
    assert (home.work / "copy").read_bytes() == b"late"


def test_stdin_named_as_input_file_is_not_also_appended(home, scripted):
    home.json(*RUN, "--input", "/dev/stdin", "say one", input='{"a": 1}', code=0)
    assert scripted.read_prompts() == ['say one\n\ninput:\n{"a":1}']


def test_endless_stdin_is_refused_before_anything_starts(home):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as producer:
        code, stderr = run_with_stdin(home, producer.stdout, "exec", *COPY_STDIN)
        producer.kill()
    assert code == 2 and "64 MiB" in stderr
    assert not (home.work / "copy").exists()


@pytest.mark.parametrize("data", [{"stdin": "@secret"}, {"input": {}}, {"memory": []}])
def test_expand_prompt_is_refused_with_appended_data(client, scripted, data):
    with pytest.raises(CorralError, match="Invalid expand_prompt"):
        client.run("/review", provider="scripted", expand_prompt=True, **data)
    assert scripted.read_prompts() == []


def test_client_passes_stdin_content(client):
    assert client.exec(["tr", "a", "b"], stdin="aaa").text == "bbb"


def test_stdin_too_long_for_a_host_is_refused_before_it_is_stored(fleet):  # noqa: F811
    fleet.add_host(allow_exec=True)
    with Client(home=fleet.hub.home.path) as client:
        with pytest.raises(CorralError, match="15 MiB") as raised:
            client.exec(["cat"], host="h", key="key", stdin=bytes(16 << 20))
        assert raised.value.code == "limit_exceeded"
        assert client.inspect("key").phases == ()
