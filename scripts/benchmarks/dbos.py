"""Measurements of DBOS, the fastest durable engine, in a separate process and virtualenv."""

import json
import subprocess
import sys
from collections.abc import Callable

from scripts.benchmarks.trial import CACHE_DIRECTORY, CHECKOUT, Trial

PACKAGE_SPEC = "dbos==3.9.0"
VENV = CACHE_DIRECTORY / PACKAGE_SPEC.replace("==", "-")
PYTHON = VENV / "bin/python"


def _install_dbos() -> None:
    if not (VENV / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], check=True)
        pip = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", PACKAGE_SPEC]
        subprocess.run([PYTHON, *pip], check=True, stdout=2)
        (VENV / "installed").touch()


def _build_measurement(name: str) -> Callable[[Trial], None]:
    def measure(trial: Trial) -> None:
        _install_dbos()
        driver = ["-m", "scripts.benchmarks.dbos_driver", name, str(trial.root), str(trial.scale)]
        trial.samples = json.loads(subprocess.check_output([PYTHON, *driver], cwd=CHECKOUT))

    return measure


measure_operation = _build_measurement("measure_operation")
measure_throughput = _build_measurement("measure_throughput")
measure_repeat = _build_measurement("measure_repeat")
measure_cancel = _build_measurement("measure_cancel")
measure_memory = _build_measurement("measure_memory")
