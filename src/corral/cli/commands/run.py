"""The command that runs one turn of a new agent."""

from typing import Any

import click

from corral.cli import options
from corral.cli.console import Console
from corral.cli.foreground import run_in_foreground
from corral.cli.options import command
from corral.cli.piped_input import read_piped_input
from corral.client.blocking import Client


@command
@click.argument("prompt")
@options.new_agent
@click.option("--keep", is_flag=True, help="Leave the agent's process running afterwards.")
@options.archive
@options.fallback
@options.turn
@options.work
def run_agent(console: Console, **arguments: Any) -> int:
    """Create an agent, run one turn, and stop its processes.

    Piped input is appended to PROMPT, or is the prompt if PROMPT is -. Ctrl-C cancels the work,
    and a second Ctrl-C sends SIGKILL.

    \b
      corral run -p claude --key fix-42 --timeout 10m "Fix the failing test"
    """
    return run_in_foreground(console, Client.run, **read_piped_input(console, arguments))
