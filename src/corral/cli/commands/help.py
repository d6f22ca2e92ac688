"""Commands for help and shell completion."""

import click
lazy from click.shell_completion import get_completion_class

from corral.cli.console import Console
from corral.cli.options import simple_command


@simple_command
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def print_completion_script(console: Console, shell: str) -> None:
    """Print a shell completion script.

    It completes commands, options, providers, agents, keys and workspaces. Put the line for your
    shell in its start-up file:

    \b
      eval "$(corral completion bash)"
      eval "$(corral completion zsh)"
      corral completion fish | source
    """
    completer = get_completion_class(shell)
    assert completer
    root = click.get_current_context().find_root().command
    _print_text(console, completer(root, {}, "corral", "_CORRAL_COMPLETE").source())


@simple_command
@click.argument("command", nargs=-1)
def show_help(console: Console, command: tuple[str, ...]) -> None:
    """Show a command's options and examples.

    \b
      corral help workspace diff
    """
    context = click.get_current_context().find_root()
    for name in command:
        if not isinstance(group := context.command, click.Group):
            break
        _, subcommand, _ = group.resolve_command(context, [name])
        assert subcommand
        context = click.Context(subcommand, context, name)
    _print_text(console, context.get_help())


def _print_text(console: Console, text: str) -> None:
    console.print_result({"text": text}, text.rstrip("\n"))
