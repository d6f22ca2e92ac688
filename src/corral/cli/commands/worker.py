"""Commands that run a worker for an external task queue."""

import signal
from importlib.util import find_spec
from typing import Any, get_args
lazy import asyncio
lazy import socket

import click

from corral.cli.console import Console, json_option
from corral.cli.options import command
from corral.cli.signals import CANCELLING_SIGNALS
from corral.client.arguments import make_invalid_error, resolve_directory
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import Permissions
lazy from corral.temporal.activities import WorkerHost
lazy from corral.temporal.worker import run_worker


@click.group
@json_option
def worker_group() -> None:
    """Run agents as a worker of a workflow engine.

    \b
      corral worker temporal --name build-1
    """


@command
@click.option("--address", metavar="HOST:PORT", help="The server.  [default: localhost:7233]")
@click.option("--namespace", help="The Temporal namespace.  [default: default]")
@click.option("--task-queue", metavar="QUEUE", default="corral", show_default=True)
@click.option("--name", help="This host's name in workflows.  [default: its host name]")
@click.option("--host", "joined_as", metavar="NAME", help="On a hub: offer this joined host.")
@click.option("--root", metavar="DIR", help="Agents work in or below it.  [default: here]")
@click.option(
    "--max-permissions",
    type=click.Choice(get_args(Permissions)),
    default="edits",
    show_default=True,
    help="The highest permission level that a workflow may request.",
)
@click.option("--allow-exec", is_flag=True, help="Let workflows run commands, as with `verify`.")
def run_temporal_worker(
    console: Console,
    name: str | None,
    joined_as: str | None,
    root: str | None,
    max_permissions: Permissions,
    allow_exec: bool,
    **connection: Any,
) -> None:
    """Offer this host's agents as Temporal activities.

    It also reads Temporal's own TEMPORAL_* variables and profiles, for TLS and API keys. After
    Ctrl-C or SIGTERM, turns continue until their leases expire, so the next worker can join them.

    \b
      corral worker temporal --address temporal.internal:7233 --name build-1 --root ~/src
    """
    if not find_spec("temporalio"):
        raise CorralError(
            ErrorCode.INVALID_CONFIG,
            "The package temporalio is missing. Install corral with its extra `temporal`, as in "
            "`pip install '.[temporal]'` in its checkout.",
        )
    if joined_as and root:
        raise make_invalid_error("root", "a joined host sets its own root. Drop --root")
    name = name or joined_as or socket.gethostname()
    host = WorkerHost(
        name, "." if joined_as else resolve_directory(root), max_permissions, allow_exec, joined_as
    )

    def print_ready(queues: list[str]) -> None:
        if console.json:
            return console.print_json({"host": host.name, "root": host.root, "task_queues": queues})
        location = "its root" if joined_as else host.root
        console.print_note(
            f"Host {host.name} takes work from {queues[0]!r}, for agents in {location}."
        )

    async def serve_until_signal() -> None:
        stop = asyncio.Event()
        for signal_number in CANCELLING_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, CANCELLING_SIGNALS)
        await run_worker(host, stop=stop, on_ready=print_ready, **connection)

    asyncio.run(serve_until_signal())


worker_group.add_command(run_temporal_worker, "temporal")
