"""Measurements of acpx, the fastest CLI that drives an ACP agent."""

import os
import shlex
import subprocess

from scripts.benchmarks import npm
from scripts.benchmarks.trial import Trial, expect_equal


def _measure_command(trial: Trial, arguments: list[str], expected_line: str) -> None:
    command = list(npm.install_cli("acpx", "0.28.0"))
    command += ["--agent", shlex.join(trial.agent_command), "--approve-all", *arguments]
    env = {"PATH": os.environ["PATH"], "HOME": str(trial.root / "user")}
    os.mkdir(env["HOME"])
    for _ in trial.scale_range(12):
        with trial.measure():
            output = subprocess.check_output(
                command, cwd=trial.root, env=env, stdin=subprocess.DEVNULL, text=True
            )
        expect_equal(
            expected_line if expected_line in output.splitlines() else output, expected_line
        )
    trial.drop_warm_up()


def measure_run(trial: Trial) -> None:
    _measure_command(trial, ["exec", "say hi"], "hi")
    trial.expect_prompts(len(trial.samples) + 1)


def measure_status(trial: Trial) -> None:
    _measure_command(trial, ["status"], "status: no-session")
