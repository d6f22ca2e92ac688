"""The command that opens the dashboard."""

import os
lazy import asyncio
lazy import signal

from corral.cli.console import Console
from corral.cli.options import simple_command
from corral.client.blocking import Client
lazy from corral.client.passive import PassiveClient
lazy from corral.top.app import DashboardApp
lazy from corral.top.model import DashboardModel
lazy from corral.top.tree import HEADER


@simple_command
def show_dashboard(console: Console) -> None:
    """Monitor and control all agents in a live dashboard.

    Key bindings are shown on the bottom line. In a pipe, this prints the tree of agents once.

    \b
      corral top
    """
    if console.json:
        return console.print_json(Client().ls())
    Client().daemon_start()
    is_interactive = console.is_live and os.isatty(0) and os.isatty(1)
    asyncio.run(_run_dashboard() if is_interactive else _print_tree(console))


async def _run_dashboard() -> None:
    async with PassiveClient() as client:
        app = DashboardApp(client)
        for signal_number in (signal.SIGINT, signal.SIGTERM):  # exit cleanly, to leave raw mode
            asyncio.get_running_loop().add_signal_handler(signal_number, app.exit)
        await app.run_async()


async def _print_tree(console: Console) -> None:
    async with PassiveClient() as client:
        rows = await DashboardModel(client).fetch_rows()
    console.print_table([HEADER, *(row.format_cells() for row in rows)])
