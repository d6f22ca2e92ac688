"""What commands read and print, against the real daemon."""

import contextlib
import json
import os
import pty
import re
import shlex
import subprocess
import unicodedata

import pytest

CONTROL_TEXT = "a\x1b]0;title\x07\x1b[2J\x9b31m\x7f\rb"


def find_control_characters(text):
    return {character for character in text if unicodedata.category(character) == "Cc"} - {
        "\n",
        "\t",
    }


@pytest.fixture
def spawn_in_terminal(home):
    """Run a command whose controlling terminal is a pty, and return the other end."""
    master_fd, slave_fd = pty.openpty()

    def spawn(*arguments):
        process = home.spawn(
            *arguments, preexec_fn=lambda: os.login_tty(slave_fd), pass_fds=[slave_fd]
        )
        os.close(slave_fd)
        return process, master_fd

    yield spawn
    os.close(master_fd)


def read_screen(fd, until=None):
    screen = b""
    with contextlib.suppress(OSError):  # the command has closed the terminal
        while not (until and until in screen):
            screen += os.read(fd, 4096)
    return screen.decode()


def test_answer_goes_to_stdout_and_progress_to_stderr(cli):
    first = cli("run", "-p", "scripted", "tool Reading\nsay the answer")
    assert (first.code, first.stdout) == (0, "the answer\n")
    assert "[tool] Reading" in first.stderr
    assert "repeat" not in first.stderr
    key = re.search(r"Key: (\w+)", first.stderr)[1]
    repeat = cli("run", "-p", "scripted", "tool Reading\nsay the answer", "--key", key)
    assert (repeat.code, repeat.stdout) == (0, "the answer\n")
    assert "repeat" in repeat.stderr


def test_terminal_shows_answer_once(spawn_in_terminal):
    run, screen = spawn_in_terminal("run", "-p", "demo", "say unmistakable")
    assert read_screen(screen).count("unmistakable") == 1
    assert run.wait() == 0


@pytest.mark.parametrize(
    ("keystrokes", "expected"), [(b"y\n", "allow"), (b"what?\nNo\n", "reject")]
)
def test_terminal_prompt_answers_permission_request(
    spawn_in_terminal, client, keystrokes, expected
):
    run, screen = spawn_in_terminal("run", "-p", "scripted", "--key", "k", "ask")
    for line in keystrokes.splitlines(keepends=True):
        read_screen(screen, until=b"[y/n]")
        os.write(screen, line)
    read_screen(screen)
    run.wait()
    assert client.inspect("k").text.startswith(expected)


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_permission_request_prints_working_permit_command(home, options):
    run = home.spawn("run", "-p", "scripted", "ask", *options)
    hint = next(line for line in run.stderr if "To allow: corral" in line)
    assert home.cli(*shlex.split(hint)[3:]).code == 0
    assert "allow_once" in run.communicate()[0]


def test_create_and_detach_print_ids_that_other_commands_accept(cli):
    agent = cli("create", "-p", "demo").stdout.strip()
    key = cli("send", agent, "say hi", "--detach").stdout.strip()
    assert cli("wait", key).stdout == "hi\n"
    assert key in cli("ops").stdout
    assert agent in cli("ls").stdout
    assert cli("archive", agent).code == 0
    assert cli("ls", "--json").json == []
    assert [row["status"] for row in cli("ls", "--all", "--json").json] == ["archived"]
    events = [json.loads(line) for line in cli("logs", agent, "-f", "--json").stdout.splitlines()]
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))


def test_every_command_escapes_control_characters(home, client):
    def read_raw_output(*arguments):
        process = home.spawn(*arguments)
        return (process.stdout.buffer.read() + process.stderr.buffer.read()).decode()

    run = (
        "run",
        "-p",
        "demo",
        "--key",
        CONTROL_TEXT,
        "--title",
        CONTROL_TEXT,
        f"say {CONTROL_TEXT}",
    )
    read_commands = [(verb, CONTROL_TEXT) for verb in ("show", "logs", "inspect", "wait")]
    for arguments in [
        run,
        ("ls",),
        ("ops",),
        *read_commands,
        ("show", CONTROL_TEXT + "?"),
        (CONTROL_TEXT,),
    ]:
        output = read_raw_output(*arguments)
        assert r"\x1b" in output, arguments
        assert not find_control_characters(output), arguments
    assert home.json("inspect", CONTROL_TEXT)["text"] == CONTROL_TEXT


def test_unencodable_character_is_escaped(cli):
    run = cli("run", "-p", "demo", "say ☃", env={"PYTHONIOENCODING": "ascii"})
    assert (run.code, run.stdout) == (0, "\\u2603\n")


def test_full_disk_on_stdout_is_reported(home):
    with open("/dev/full", "w") as full:
        listing = home.cli("daemon", "status", stdout=full)
    assert listing.code == 1
    assert "No space left" in listing.stderr


def test_prompts_arrive_unchanged(cli, scripted):
    dashed, large = "--json '$(x)' \"é\"", "é $(x)\r\n" * 600_000 + "\n"
    assert cli("run", "-p", "scripted", "--", dashed).stdout == "ok\n"
    assert cli("run", "-p", "scripted", "-", input="\ufeff" + large).code == 0
    assert scripted.read_prompts() == [dashed, large]


def test_utf16_prompt_is_rejected(home, tmp_path):
    (tmp_path / "prompt").write_text("café", encoding="utf-16")
    with (tmp_path / "prompt").open() as stdin:
        rejected = home.json("run", "-p", "demo", "-", stdin=stdin, code=2)
    assert "not UTF-8" in rejected["error"]["message"]


def test_columns_align_with_wide_characters(cli, client):
    client.create("demo", title="日本語日本語")
    header, row = cli("ls").stdout.splitlines()
    assert header.index("DIRECTORY") == row.index("/") + 6


def test_merged_stdout_and_stderr_contain_answer_once(cli):
    assert (
        cli("run", "-p", "scripted", "--key", "k", "say hi", stderr=subprocess.STDOUT).stdout
        == "hi\n"
    )


@pytest.mark.parametrize("command", ["cancel", "inspect"])
def test_unused_key_prints_warning(cli, client, command):
    client.run("hold", provider="scripted", key="real", wait=False)
    assert "No request was made" in cli(command, "rael").stderr
    assert "No request was made" not in cli(command, "real").stderr


def test_agent_is_found_by_key_unless_a_title_matches(cli, client):
    first = client.run("say one", provider="scripted", key="k").agent_id
    assert cli("send", "k", "say two").stdout == "two\n"
    assert "one" in cli("logs", "k").stdout and client.show("k").id == first
    titled = client.create(provider="scripted", title="k").agent_id
    assert client.show("k").id == titled


def test_no_color_disables_escape_codes(spawn_in_terminal, client, monkeypatch):
    client.run("say hi", provider="scripted", key="k")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    screen = read_screen(spawn_in_terminal("ops")[1])
    assert "succeeded" in screen and "\x1b" not in screen


def test_prompt_with_bom_and_crlf_equals_plain_prompt(cli, scripted):
    for content in ("café\n\ncrème\n", "\ufeffcafé\r\n\r\ncrème\r\n"):
        assert cli("run", "-p", "scripted", "--key", "k", "-", input=content).code == 0
    assert scripted.read_prompts() == ["café\n\ncrème\n"]
