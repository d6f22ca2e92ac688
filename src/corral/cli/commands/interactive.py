"""The command that opens a conversation in the agent's own program."""

import click

from corral import render
from corral.cli import exit_codes
from corral.cli.console import Console
from corral.cli.options import simple_command
from corral.client.blocking import Client
from corral.protocol.storage.home import Home
lazy from corral.interactive import Handover


@simple_command
@click.argument("agent")
def open_conversation(console: Console, agent: str) -> int:
    """Stop an agent, and open its conversation in its own program.

    An archived worktree is restored first. Quit the program before the next send, which then
    knows what was said there.

    \b
      corral open reviewer
    """
    client = Client()
    handover = Handover(client, Home(), agent)
    operation = client.stop(handover.agent.id)
    if exit_code := exit_codes.get_control_exit_code(operation):
        console.print_note("The agent is not confirmed stopped, so it was not opened.")
        console.print_result(operation, render.format_outcome(operation))
        return exit_code
    handover.execute_program()
