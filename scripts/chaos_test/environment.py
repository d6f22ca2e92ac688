"""The scratch home of a chaos run, and the checks for what the run leaves behind."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from corral.actors.keeper import cgroup
from corral.protocol.messages.calls import DAEMON_ENVIRONMENT_NAME
from corral.protocol.storage.home import Home
from scripts.chaos_test import processes
from scripts.chaos_test.records import OUTAGE_PROVIDERS, open_fault_log

CHECKOUT = Path(__file__).resolve().parents[2]
EXIT_TIMEOUT_S = 30
REMOVAL_WINDOW_S = 10
_TRACEBACK_HEADER = b"Traceback (most recent call last)"
CONFIG = """\
limits = { max_running = 6, trace_mib = 64 }
stop = { interrupt_grace = "200ms", terminate_grace = "50ms", kill_grace = "5s" }
"""


def build_agent_command(root: Path) -> list[str]:
    return [sys.executable, "-I", "-S", str(Path(__file__).with_name("agent.py")), str(root)]


@contextmanager
def isolate_environment(root: Path) -> Iterator[Path | None]:
    """Yield the parent cgroup of this home's keepers. Kill every descendant on exit."""
    for name in ("home", "work", "work/sandboxed", "locks"):
        (root / name).mkdir(exist_ok=True)
    argv = build_agent_command(root)
    commands = {"chaos": argv} | dict.fromkeys(OUTAGE_PROVIDERS, (*argv, "exclusive"))
    lines = (f"providers.{name}.command = {json.dumps(commands[name])}\n" for name in commands)
    (root / "agents.jsonl").touch()
    writable_paths = json.dumps([f"{root}/locks", f"{root}/agents.jsonl"])
    readable_paths = json.dumps([sys.executable, sys.prefix, sys.base_prefix, argv[3]])
    sandbox = f"sandbox = {{ write = {writable_paths}, read = {readable_paths} }}\n"
    (root / "home/config.toml").write_text(CONFIG + sandbox + "".join(lines))
    for name in ("CORRAL_AGENT", "CORRAL_KEEPER"):  # inherited values belong to another home
        os.environ.pop(name, None)
    os.environ |= {"CORRAL_HOME": str(root / "home"), "PYTHONPATH": str(CHECKOUT)}
    processes.adopt_orphans()
    parent = cgroup.get_own_directory()
    cgroup_path = f"{parent}/{root.name}"
    has_entered = parent is not None and cgroup.enter(cgroup_path)
    try:
        yield Path(cgroup_path) if has_entered else None
    finally:
        processes.kill_descendants()
        if has_entered:
            cgroup.leave(cgroup_path)
            cgroup.remove(cgroup_path)


def check_leftover_processes() -> Iterator[str]:
    deadline = time.monotonic() + EXIT_TIMEOUT_S
    while processes.reap_children() and time.monotonic() < deadline:
        time.sleep(0.01)
    for pid in processes.list_descendants():
        yield f"leftover: process {pid}, {' '.join(processes.read_command_line(pid)):.200}"


def check_leftover_files(root: Path, own_cgroup: Path | None) -> Iterator[str]:
    homes = [Home(state.parent) for state in root.glob("*/state")]
    state_files = [
        path
        for home in homes
        for directory in (home.keepers, home.callers)
        for path in directory.glob("*")
    ]
    cgroups = own_cgroup.glob("corral-*") if own_cgroup else ()
    for path in (*state_files, *cgroups):
        if path.name != DAEMON_ENVIRONMENT_NAME:
            yield f"leftover: {path}"


def check_tracebacks(root: Path) -> Iterator[str]:
    for log in root.rglob("*.log"):
        lines = [line for line in log.read_bytes().splitlines() if _TRACEBACK_HEADER in line]
        if count := sum(not _is_caused_by_removal(root, line) for line in lines):
            yield f"traceback: {count} in {log}"


def _is_caused_by_removal(root: Path, line: bytes) -> bool:
    """Whether `line` reports a bind that failed since `state/run` was removed just before."""
    if not (line.startswith(b"{") and b"No such file or directory for ipc path" in line):
        return False
    age_s = time.time() - datetime.fromisoformat(json.loads(line)["time"]).timestamp()
    return any(
        (fault.kind, fault.target) == ("runtime_file_removal", "run")
        and abs(time.monotonic() - age_s - fault.time) < REMOVAL_WINDOW_S
        for fault in open_fault_log(root).read_new_entries()
    )
