"""Checks of the daemon, running or not, and of its containment of agents."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from corral.actors.keeper import cgroup, files, linux
from corral.client.blocking import Client
from corral.client.daemon import DaemonStatus
from corral.client.versions import describe_release_difference
from corral.doctor.findings import Finding, build_resolve_commands
from corral.protocol.api.errors import CorralError
from corral.protocol.storage.home import Home

_STATUS_ATTEMPTS = 4


class _LogLine(msgspec.Struct):
    level: str
    message: str


def poll_status(client: Client) -> DaemonStatus:
    """Retry, so that a daemon that is starting or under load is not reported as hung."""
    for _ in range(_STATUS_ATTEMPTS):
        daemon_status = client.daemon_status()
        if daemon_status.release or not daemon_status.running:
            break
    return daemon_status


def check_health(home: Home, daemon_status: DaemonStatus) -> Iterator[Finding]:
    restart_commands = ("corral daemon restart",)
    if not daemon_status.running:
        yield _check_stopped_daemon(home)
    elif daemon_status.release is None:
        pids = " ".join(str(process.pid) for process in daemon_status.processes)
        message = f"The daemon does not respond. See {home.log}. Killing it affects no agent."
        yield Finding("daemon", "failure", message, None, (f"kill -KILL {pids}",) if pids else ())
    elif note := describe_release_difference(daemon_status.release):
        yield Finding("daemon", "warning", note, commands=restart_commands)
    elif restart_count := sum(process.restarts for process in daemon_status.processes):
        message = f"The daemon is running, after {restart_count} process restarts. See {home.log}."
        yield Finding("daemon", "warning", message, commands=restart_commands)
    else:
        yield Finding("daemon", "ok", f"corral {daemon_status.release} is running")
    if _read_last_line(crash_log := home.keepers / files.CRASH_LOG):
        message = f"A keeper has crashed. Report that with {crash_log}, then delete the file."
        yield Finding("daemon", "warning", message, str(crash_log))


def _check_stopped_daemon(home: Home) -> Finding:
    text = _read_last_line(home.log)
    try:
        last_entry = msgspec.json.decode(text, type=_LogLine)
    except msgspec.DecodeError:  # plain text, such as the interpreter's fatal error
        last_entry = _LogLine("error" if text else "info", text)
    if last_entry.level != "error":
        return Finding("daemon", "ok", "not running; the next command that needs it starts it")
    message = f"The daemon is not running, and {home.log} ends with: {last_entry.message}"
    return Finding("daemon", "warning", message, commands=("corral daemon start",))


def _read_last_line(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_bytes().rstrip().rpartition(b"\n")[2].decode(errors="replace")
    return ""


def check_containment(daemon_status: DaemonStatus) -> Finding:
    if missing_feature := linux.find_missing_feature():
        return Finding("containment", "failure", missing_feature)
    kind = daemon_status.containment or ("cgroup" if cgroup.can_create_cgroup() else "subreaper")
    message = "cgroup: an agent's exit is proven even if its keeper is killed"
    if kind != "cgroup":
        message = (
            "subreaper: stops are proven, but a killed keeper leaves its outcome unknown. "
            "The systemd service gets cgroups"
        )
    return Finding("containment", "ok", message, kind)


def check_quarantined_agents(client: Client, daemon_status: DaemonStatus) -> Iterator[Finding]:
    """Report nothing without a responsive daemon, which alone tracks the remaining processes."""
    try:
        agents = client.ls(limit=0) if daemon_status.queues else []
        quarantined = [
            (agent, client.inspect(agent.key or agent.id))
            for agent in agents
            if agent.status == "quarantined"
        ]
    except CorralError as error:
        yield Finding("quarantined", "warning", f"Cannot list the agents. {error}")
        return
    for agent, operation in quarantined:
        if operation.outcome == "unknown":
            message = f"{agent.id} accepts no prompt until you resolve {operation.key!r}."
            commands = build_resolve_commands(operation.key)
        elif not (agent.pids or agent.keeper_pid):
            message = (
                f"{agent.id} lost its keeper or its checkpoint, and may have left processes. Look "
                "for them. A stop then ends as unknown. Resolve it to release the agent."
            )
            key = f"stop-{agent.id}-{int(time.time())}"
            commands = (f"corral stop --key {key} {agent.id}; {build_resolve_commands(key)[0]}",)
        else:
            pids = " ".join(map(str, filter(None, agent.pids or [agent.keeper_pid])))
            message = (
                f"{agent.id} is not proven stopped, and is released when these processes exit: "
                f"{pids}. Look for a hung mount, a debugger or a suspended keeper."
            )
            commands = (f"corral stop --force {agent.id}",)
        yield Finding("quarantined", "warning", message, agent.id, commands)
