"""Help, hints for usage errors, and shell completion."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import COMMANDS


def test_command_list_has_one_untruncated_line_per_command(cli):
    lines = cli("--help", env={"COLUMNS": "80"}).stdout.splitlines()
    line_by_command = {line.split()[0]: line for line in lines if line.startswith("  ")}
    for name in COMMANDS:
        if name and " " not in name:
            assert line_by_command[name].endswith(".") and not line_by_command[name].endswith(
                "..."
            ), line_by_command[name]


def test_help_command_matches_help_option(cli):
    assert cli("help", "workspace", "diff") == cli("workspace", "diff", "--help")
    assert cli("help") == cli("--help")


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("rn", "Did you mean `corral run`?"),
        ("help cancle", "Did you mean `corral cancel`?"),
        ("ps", "Did you mean `corral ls`?"),
        ("daemon stats", "status"),
        ("run -p demo Fix the test", "Put the prompt in quotes"),
        ("run hello", "`-p claude`"),
        ("exec ls -l", "Put `--` before"),
    ],
)
def test_mistyped_command_gets_hint(cli, line, hint):
    rejected = cli(*line.split())
    assert rejected.code == 2 and hint in rejected.stderr


@pytest.mark.parametrize("line", ["--help", "help run", "completion bash", "ls", "doctor", "top"])
def test_closed_stdout_pipe_prints_no_error(home, line):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert home.cli(*line.split(), stdout=pipe).stderr == ""


@pytest.fixture
def complete_line(home):
    """Return a function that lists bash's completions for a command line."""

    def complete_line(line):
        words = line.split(" ")
        script = f"""
            eval "$(corral completion bash)"
            COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
            _corral_completion corral
            echo "${{COMPREPLY[@]}}"
        """
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "CORRAL_HOME": str(home.path)}
        process = subprocess.run(
            ["bash", "-c", script], env=environment, capture_output=True, check=True
        )
        assert process.stderr == b""
        return process.stdout.decode().split()

    return complete_line


def test_completion_starts_no_daemon(complete_line, client):
    assert complete_line("corral wor") == ["workspace", "worker"]
    assert complete_line("corral run --permissions e") == ["edits"]
    assert complete_line("corral run --cwd missing --timeout soon -p s") == ["scripted"]
    assert complete_line("corral logs ") == []
    assert not client.daemon_status().running


def test_completion_omits_names_that_need_quoting(complete_line, client):
    for name in ("review", "re;boot", "re$(x)"):
        operation = client.run("say hi", provider="scripted", key=f"k-{name}", title=name)
    assert complete_line("corral logs re") == ["review"]
    assert complete_line("corral cancel k") == ["k-review"]
    assert operation.workspace_id in complete_line("corral workspace diff ")
