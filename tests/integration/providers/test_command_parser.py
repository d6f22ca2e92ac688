"""The shell command parser: its process, and its agreement with a real bash."""

import random
import shlex
import shutil
import subprocess

import pytest

from corral.actors.session.io import permission_facts
from tests.unit.session.test_permission_rules import ASK_PUSH, get_decision, make_command


def test_parser_process_is_killed_at_its_timeout(monkeypatch):
    assert "git push" in permission_facts.parse_command("é=1 git  push", ()).commands
    monkeypatch.setattr(permission_facts, "PARSE_TIMEOUT_S", 0.3)
    assert permission_facts.parse_command("a|" * 30_000 + "(", ()) is None


SCRIPT_TEMPLATES = [
    *("true; @", "true && @", "false || @", "true\n@", "@ | cat", "true | @", "! @", "( @ )"),
    *("{ @; }", "if @; then :; fi", "for i in 1; do @; done", "case a in a) @;; esac"),
    *("echo $(@)", 'echo "a $(@)"', "echo `@`", "x=$(@)", "echo ${y:-$(@)}", "cat <(@)"),
    *("cat <<E\n$(@)\nE", "cat <<'E'\nx\nE\n@", "cat <<-E | @\n\tx\n\tE", "sh <<'F'\n@\nF"),
    *("[ -n a ] && @", "[[ a =~ a ]] && @", "echo $((1 + 1)) 'a' \"b\" $'c'; @", ": # a\n@"),
    *("sh -c %", "bash -ec %", "eval %", "sh <<<%", "trap % EXIT", "echo % | sh", "time @"),
]
COMMAND_PREFIXES = [
    *("", "", "A=1 ", "env ", "env -u A B=2 ", "command ", "nice -n 1 ", "timeout 9 ", ">log "),
    *("xargs ", "exec ", "2>&1 "),
]
GIT_ARGUMENTS = [
    *("git push", "git  push a", "\\git 'push'", 'g"i"t pu\\sh', "git -C . push", "git >log push"),
    *("git -c a=b push", "git \\\n push", "git ${z}push", "git status"),
]
MUTATIONS = [*" \t\r\n\\'\"`$#;&|<>(){}[]=!-0E", "\\\n", "\\ ", "$(", "${", "''", "<<"]
GIT_STUB = """#!/bin/sh
while [ "$1" = -C ] || [ "$1" = -c ]; do shift 2; done
[ "$1" != push ] || : >"$HOME/pushed"
"""


def generate_script(rng):
    """It has no slash, so no mutation can name a file outside the working directory."""
    script = rng.choice(COMMAND_PREFIXES) + rng.choice(GIT_ARGUMENTS)
    for template in rng.sample(SCRIPT_TEMPLATES, rng.randint(0, 3)):
        is_quoted = "%" in template
        script = template.replace(
            "%" if is_quoted else "@", shlex.quote(script) if is_quoted else script
        )
    for _ in range(rng.randint(0, 3)):
        index = rng.randint(0, len(script))
        suffix = script[index + rng.randint(0, 1) :]
        script = script[:index] + rng.choice(MUTATIONS) + suffix
    return script


def prepare_bash_directory(directory):
    (directory / "bin").mkdir()
    for name in ("bash", "cat", "env", "nice", "sh", "timeout", "xargs"):
        (directory / "bin" / name).symlink_to(shutil.which(name))
    (directory / "bin/git").write_text(GIT_STUB)
    (directory / "bin/git").chmod(0o755)


def is_push_run_by_bash(script, directory):
    """Only the programs in `directory` are on PATH. Reading stdout waits for background jobs."""
    (directory / "pushed").unlink(missing_ok=True)
    environ = {"PATH": str(directory / "bin"), "HOME": str(directory)}
    options = {"cwd": directory, "env": environ, "input": b"", "capture_output": True}
    subprocess.run(["bash", "-c", "--", script], check=False, timeout=60, **options)
    return (directory / "pushed").exists()


@pytest.mark.parametrize("seed", range(3))
def test_ask_rule_matches_whenever_bash_runs_the_command(tmp_path, seed):
    prepare_bash_directory(tmp_path)
    rng, push_count = random.Random(seed), 0
    for _ in range(200):
        script = generate_script(rng)
        if is_push_run_by_bash(script, tmp_path):
            push_count += 1
            assert get_decision("allow", make_command(script), ASK_PUSH) == "ask", script
    assert push_count > 40
