"""The steps of scripts/demo. Each asserts its result, so scripts/installs uses them as a test.

An optional argument is the `corral` program to run. The default is next to `sys.executable`.
"""

import hashlib
import os
import shlex
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.home import CommandResult, ScratchHome
from tests.support.processes import wait_until


def run_corral(home: ScratchHome, command_line: str, expected_code: int = 0) -> CommandResult:
    print(f"$ corral {command_line}", flush=True)
    result = home.cli(*shlex.split(command_line))
    answer = result.stdout.splitlines()  # when piped, stderr repeats these lines
    progress = [
        output_line for output_line in result.stderr.splitlines() if output_line not in answer
    ]
    for output_line in progress + answer:
        print(f"  {output_line}", flush=True)
    if result.code != expected_code:
        sys.exit(
            f"Expected exit code {expected_code}, got {result.code}.\n{home.read_daemon_log()}"
        )
    return result


def check_condition(condition: bool, description: str) -> None:
    if not condition:
        sys.exit(f"Check failed: {description}")
    print(f"Checked: {description}", flush=True)


def is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def wait_for_agent_output(home: ScratchHome, key: str, text: str) -> str:
    agent_id: str = wait_until(lambda: home.json("inspect", key)["agent_id"], "the agent to start")
    wait_until(lambda: text in home.cli("logs", agent_id, "--json").stdout, f"{text!r} in its log")
    return agent_id


def run_and_repeat(home: ScratchHome) -> None:
    print("1. At most once: a repeated key gets the stored answer.\n")
    command_line = "run -p demo --key fix-42 'Fix the flaky test'"
    first, repeated = run_corral(home, command_line), run_corral(home, command_line)
    check_condition(
        "Fix the flaky test" in first.stdout and repeated.stdout == first.stdout, "the same answer."
    )
    check_condition(len(home.json("ls", "--all")) == 1, "only one agent was started.")


def cancel_unresponsive_agent(home: ScratchHome) -> None:
    print("\n2. Stopped means stopped: this agent and its child ignore a cancel and SIGTERM.\n")
    run_corral(home, "run -p demo --key unresponsive --detach resist")
    pids = home.json("show", wait_for_agent_output(home, "unresponsive", "will not stop"))["pids"]
    check_condition(len(pids) == 2 and all(map(is_running, pids)), f"processes {pids} are running.")
    run_corral(home, "cancel unresponsive")
    check_condition(not any(map(is_running, pids)), f"processes {pids} no longer exist.")
    run_corral(home, "run -p demo --key unresponsive resist", expected_code=130)
    check_condition(len(home.json("ls", "--all")) == 2, "the canceled key started no new agent.")


def kill_daemon_during_turn(home: ScratchHome) -> None:
    print("\n3. Crash recovery: every daemon process is killed during a turn.\n")
    run_corral(home, "run -p demo --key recovered --detach 'work 5'")
    wait_for_agent_output(home, "recovered", "Hash some data")
    print("$ kill -KILL", *home.get_daemon_pids().values())
    home.kill_daemon()
    check_condition(not home.get_daemon_pids(), "no daemon is running.")
    answer = run_corral(home, "wait recovered").stdout
    check_condition(
        hashlib.sha256(bytes(5 << 20)).hexdigest()[:12] in answer,
        "the answer contains the expected hash.",
    )


def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="corral-demo-") as root,
        closing(ScratchHome(Path(root))) as home,
    ):
        home.command = sys.argv[1:] or [str(Path(sys.executable).with_name("corral"))]
        run_and_repeat(home)
        cancel_unresponsive_agent(home)
        kill_daemon_during_turn(home)
    print("\nThe daemon is stopped, no process is left, and the scratch home is removed.")


if __name__ == "__main__":
    main()
