"""The command that runs one more turn of an agent."""

from typing import Any, get_args

import click

from corral.cli import options
from corral.cli.console import Console
from corral.cli.foreground import run_in_foreground
from corral.cli.options import command
from corral.cli.piped_input import read_piped_input
from corral.client.blocking import Client
from corral.protocol.api.requests import Busy


@command
@click.argument("agent")
@click.argument("prompt")
@click.option("--message-id", metavar="ID", help="Deliver at most one prompt under this name.")
@click.option(
    "--busy",
    type=click.Choice(get_args(Busy)),
    help="What to do if a turn is running.  [default: queue]",
)
@options.turn
@options.work
def send_prompt(console: Console, **arguments: Any) -> int:
    """Run one more turn, resuming the agent if it is stopped.

    Piped input is appended to PROMPT, or is the prompt if PROMPT is -. Ctrl-C cancels the work,
    and a second Ctrl-C sends SIGKILL.

    \b
      git diff | corral send reviewer "Review this patch"
    """
    return run_in_foreground(console, Client.send, **read_piped_input(console, arguments))
