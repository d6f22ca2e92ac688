"""The command that reports on a batch or an operation."""

from typing import Literal

import click

from corral.cli import options
from corral.cli.console import Console
from corral.cli.options import simple_command
from corral.client.blocking import Client


@simple_command
@options.key_argument
@click.option(
    "--format",
    type=click.Choice(["html", "markdown"], case_sensitive=False),
    help="[default: html if FILE ends in .html, else markdown]",
)
@click.option("-o", "--output", metavar="FILE", help="Write this file, instead of stdout.")
@options.host
def write_report(
    console: Console,
    key: str,
    format: Literal["html", "markdown"] | None,
    output: str | None,
    host: str | None,
) -> None:
    """Write a page about a batch, or an operation and its children.

    What needs a person comes first. Each task has its answer, checks, diff and cost, and the
    commands that merge, correct or discard it.

    \b
      corral report nightly -o nightly.html
      corral report nightly --format markdown
    """
    output = None if output == "-" else output
    page = Client().report(key, format=format, output=output, host=host)
    if console.json:
        console.print_json({"path": output, "text": page if output is None else None})
    elif output is None:
        console.print_exactly(page.encode())
