"""A temporary CORRAL_HOME, and helpers that run the CLI in it."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.processes import TIMEOUT_S, find_processes, kill_leftovers, kill_together

COMMAND_TIMEOUT_S = 90


@dataclass(frozen=True)
class CommandResult:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self) -> Any:
        assert self.stdout, self
        return json.loads(self.stdout)


class ScratchHome:
    """Owns `root`, and every process whose arguments or environment contain a path below it."""

    def __init__(self, root: Path, name: str = "home") -> None:
        self.root = root.resolve()
        self.path = self.root / name
        self.work = self.root / "work"  # where commands run
        self.path.mkdir(parents=True)
        self.work.mkdir(exist_ok=True)
        self.command = [sys.executable, "-P", "-m", "corral"]
        self._settings: dict[str, object] = {}
        self._processes: list[subprocess.Popen[str]] = []

    def __fspath__(self) -> str:
        return str(self.path)

    def configure(self, settings: Mapping[str, object]) -> None:
        """Add dotted keys to config.toml, as in {"limits.max_running": 1}."""
        self._settings |= settings
        lines = (
            f"{key} = {json.dumps(value, ensure_ascii=False)}\n"
            for key, value in self._settings.items()
        )
        temporary_path = self.path / "config.tmp"
        temporary_path.write_text("".join(lines))
        temporary_path.replace(self.path / "config.toml")

    def add_provider(
        self, name: str, command: Sequence[str], env: Mapping[str, str] | None = None
    ) -> None:
        table = {"kind": "acp", "command": command}
        table |= {f"env.{variable}": value for variable, value in (env or {}).items()}
        self.configure({f"providers.{name}.{key}": value for key, value in table.items()})

    def spawn(
        self, *args: object, env: Mapping[str, str] | None = None, **options: Any
    ) -> subprocess.Popen[str]:
        """Start a command, with output pipes. `env` adds variables, and `options` go to Popen."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        inherited_env = {
            name: value for name, value in os.environ.items() if name != "CORRAL_AGENT"
        }
        process = subprocess.Popen(
            [*self.command, *map(str, args)],
            env={**inherited_env, "CORRAL_HOME": str(self.path), **(env or {})},
            text=True,
            **{"cwd": self.work, **pipes, **options},
        )
        self._processes.append(process)
        return process

    def cli(self, *args: object, input: str = "", **options: Any) -> CommandResult:
        """Run a command and wait for it to exit."""
        process = self.spawn(*args, **{"stdin": subprocess.PIPE, **options})
        stdout, stderr = process.communicate(input, timeout=COMMAND_TIMEOUT_S)
        return CommandResult(process.returncode, stdout, stderr)

    def json(self, *args: object, code: int = 0, **options: Any) -> Any:
        """Run a command with --json, check its exit code, and return its parsed stdout."""
        result = self.cli(*args, "--json", **options)
        assert result.code == code, result
        return result.json

    def get_daemon_pids(self) -> dict[str, int]:
        """Return the pid of each role, or {} if no daemon is running."""
        status = self.cli("daemon", "status", "--json").json
        return {process["role"]: process["pid"] for process in status["processes"]}

    def kill_daemon(self) -> None:
        """SIGKILL every daemon process at once. Keepers and agents keep running."""
        pids = self.get_daemon_pids()
        assert pids, "No daemon is running."
        kill_together(pids.values())

    def read_daemon_log(self) -> str:
        log_path = self.path / "state/daemon.log"
        return log_path.read_text(errors="replace") if log_path.exists() else ""

    def close(self, timeout_s: float = TIMEOUT_S) -> None:
        """Stop the daemon. If any process remains, kill it and fail."""
        try:
            for process in self._processes:
                with process:
                    process.kill()
            if find_processes(self.root) and (self.path / "state").exists():
                self.cli("daemon", "stop")
        finally:
            leaked_processes = kill_leftovers(self.root, timeout_s)
        assert not leaked_processes, f"Processes were leaked: {leaked_processes}"
