"""The command that runs a plain command."""

from typing import Any, get_args

import click

from corral.cli import options
from corral.cli.console import Console
from corral.cli.foreground import run_in_foreground
from corral.cli.options import command
from corral.cli.piped_input import read_piped_input
from corral.client.blocking import Client
from corral.protocol.api.requests import Permissions


@command
@click.argument("argv", nargs=-1, required=True)
@options.new_process
@options.stdin
@click.option("--hold-input", is_flag=True, help="Keep stdin open for attach --drive.")
@click.option(
    "--permissions",
    type=click.Choice(get_args(Permissions)),
    help="The highest permission level for agents that it starts.  [default: allow]",
)
@options.archive
@options.checks
@options.commit
@options.work
def execute_command(console: Console, **arguments: Any) -> int:
    """Run a plain command, at most once per key.

    \b
      corral exec --key deploy-17 --timeout 5m -- ./deploy.sh production
    """
    return run_in_foreground(console, Client.exec, **read_piped_input(console, arguments))
