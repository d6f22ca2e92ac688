"""The command that starts an idle agent."""

from operator import attrgetter
from typing import Any

import click

from corral.cli import options
from corral.cli.console import Console
from corral.cli.foreground import run_in_foreground
from corral.cli.options import command
from corral.client.blocking import Client


@command
@options.new_agent
@click.option("--creation-key", metavar="KEY", help="Create at most one agent under this name.")
@options.permissions
@options.work
def create_agent(console: Console, **arguments: Any) -> int:
    """Start an idle agent, and print its id.

    \b
      corral create -p codex --title reviewer --creation-key reviewer
    """
    return run_in_foreground(console, Client.create, attrgetter("agent_id"), **arguments)
