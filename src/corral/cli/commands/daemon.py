"""Commands that manage the daemon."""

import os

import click
from msgspec.structs import asdict

from corral import render
from corral.cli import exit_codes
from corral.cli.console import Console, json_option
from corral.cli.options import simple_command
from corral.client.blocking import Client
from corral.client.daemon import Daemon, DaemonProcess, DaemonStatus
from corral.client.versions import describe_release_difference
from corral.protocol.storage.home import Home
from corral.render import format_one_line
lazy from corral.client import launch


@simple_command
def start_daemon(console: Console) -> None:
    """Start the daemon. Other commands start it on demand.

    \b
      corral daemon start
    """
    _print_status(console, Client().daemon_start())


@simple_command
def stop_daemon(console: Console) -> int:
    """Stop all agents, then the daemon.

    \b
      corral daemon stop
    """
    status = Client().daemon_stop()
    _print_status(console, status)
    if status.unconfirmed:
        return exit_codes.UNCONFIRMED
    return exit_codes.UNKNOWN if status.unaccounted else exit_codes.SUCCESS


@simple_command
def restart_daemon(console: Console) -> None:
    """Replace the daemon, as after an upgrade. Agents keep running.

    \b
      corral daemon restart
    """
    _print_status(console, Client().daemon_restart())


@simple_command
def show_daemon_status(console: Console) -> None:
    """Show the daemon's processes and counters, without starting it.

    \b
      corral daemon status --json | jq .running
    """
    status = Client().daemon_status()
    _print_status(console, status)
    if console.json or not status.running:
        return
    if status.release is None:
        return console.print(f"The daemon does not answer. See {format_one_line(str(Home().log))}.")
    rows = [("release", status.release)]
    if status.started_at and status.counters and status.queues:
        rows += [
            ("up for", render.format_age(status.started_at)),
            ("containment", f"{status.containment}"),
        ]
        metrics = asdict(status.queues) | asdict(status.counters)
        rows += [(name.replace("_", " "), str(value)) for name, value in metrics.items()]
    console.print("")
    console.print_table(rows)
    if note := describe_release_difference(status.release):
        console.print(note)


@simple_command
@click.option("--replace", is_flag=True, help="Take over from a running daemon, and its agents.")
def run_daemon(console: Console, replace: bool) -> None:
    """Run the daemon in the foreground, as a service manager would.

    \b
      corral daemon run --replace
    """
    home = Home()
    daemon = Daemon(home)
    daemon.require_outside_agent()
    with daemon.hold_start_lock() as lock:
        if replace:
            with Client() as client:
                client.daemon_stop(keep_agents=True)
        # The daemon closes this when it is ready. Until then, no client starts a second daemon.
        os.set_inheritable(lock, True)
        options = ["--foreground", "--ready-fd", str(lock), *(["--json"] if console.json else [])]
        command, environment = launch.build_command(home, *options), launch.build_environment()
        os.chdir("/")
        os.execve(command[0], command, environment)


@click.group(
    commands={
        "start": start_daemon,
        "stop": stop_daemon,
        "restart": restart_daemon,
        "status": show_daemon_status,
        "run": run_daemon,
    }
)
@json_option
def daemon_group() -> None:
    """Start, stop or inspect the daemon.

    \b
      corral daemon status
      corral daemon restart
    """


def _print_status(console: Console, status: DaemonStatus) -> None:
    if console.json:
        return console.print_json(status)
    console.print("The daemon is running." if status.running else "The daemon is not running.")
    if status.processes:
        console.print_table(list(map(_format_row, status.processes)))
    if status.unconfirmed:
        names = ", ".join(map(format_one_line, status.unconfirmed))
        console.print(f"It keeps running until this work is confirmed stopped: {names}")
    if status.unaccounted:
        names = ", ".join(map(format_one_line, status.unaccounted))
        console.print(f"These agents lost their keepers, and may have left processes: {names}")
        console.print("Check for them, then run `corral daemon start` and `corral doctor`.")


def _format_row(process: DaemonProcess) -> tuple[str, str, str]:
    restarts = f"restarts: {process.restarts}" if process.restarts else ""
    return f"  {process.role}", str(process.pid), restarts
