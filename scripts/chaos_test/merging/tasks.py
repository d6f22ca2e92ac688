"""The changes that tasks make, and the check that the project applies to them."""

import json
import shlex
from pathlib import Path
from typing import Literal

from scripts.chaos_test.records import Log, Script
from scripts.chaos_test.repository import BRANCH, get_checkout, run_git

ChangeKind = Literal["good", "conflicting", "incompatible", "broken"]

# The commands of a task's first turn, and of each later one. Its name is $0, and its group $1.
_COMMANDS: dict[ChangeKind, tuple[str, str]] = {
    "good": (":", ":"),
    "conflicting": ("echo $0 >shared", "echo $0 >shared"),
    "incompatible": (": >$1.$0.exclusive", "rm -f $1.$0.exclusive"),
    "broken": (": >$0.broken", "rm -f $0.broken"),
}
# It fails for a broken file, and for two exclusive files of one group.
_CHECK = """\
sleep 0.2
ls | grep '[.]broken$' && exit 1
ls | grep '[.]exclusive$' | cut -d. -f1 | uniq -d | grep . && exit 1
git --no-optional-locks diff --exit-code HEAD && git rev-parse HEAD >>{log}"""
# It prolongs each swap before and after the ref moves, so that faults hit both.
_REFERENCE_TRANSACTION_HOOK = f"""\
#!/bin/sh
if grep -q ' refs/heads/{BRANCH}$' && [ "$CORRAL_KEEPER" ]; then sleep 0.3; fi
"""


def build_script(name: str, kind: ChangeKind, group_index: int) -> Script:
    first_command, later_command = _COMMANDS[kind]
    text = f"if [ -e $0.task ]; then {later_command}; else {first_command}; : >$0.task; fi"
    command = ("/bin/sh", "-c", text, name, f"group{group_index}")
    return Script(name, chunks=(kind,), commands=(command,))


def get_change_kind(script: Script) -> str:
    return script.chunks[0]


def get_passed_commits_path(root: Path) -> Path:
    return root / "passed-commits"


def open_foreign_commit_log(root: Path) -> Log[str]:
    """The subjects of the commits that the user has made on the target."""
    return Log(root / "foreign-commits.jsonl", str)


def open_finding_log(root: Path) -> Log[str]:
    """The violations that only the workload can observe."""
    return Log(root / "findings.jsonl", str)


def configure_project(root: Path) -> None:
    checkout, log_path = get_checkout(root), get_passed_commits_path(root)
    log_path.touch()
    command = _CHECK.format(log=shlex.quote(str(log_path)))
    with (checkout / "corral.toml").open("a") as file:
        file.write(f"[merge]\nverify = {json.dumps(command)}\n")
    run_git(checkout, "commit", "--message=Add the check", "corral.toml")
    hook_path = checkout / ".git/hooks/reference-transaction"
    hook_path.write_text(_REFERENCE_TRANSACTION_HOOK)
    hook_path.chmod(0o755)
