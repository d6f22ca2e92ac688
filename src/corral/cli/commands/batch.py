"""The command that runs the tasks of a batch file."""

import os
from typing import Any

import click

from corral.cli import options
from corral.cli.console import Console
from corral.cli.options import command
lazy from corral.cli.batch.dry_run import check_batch_file
lazy from corral.cli.batch.foreground import run_batch_file


@command
@click.argument("file")
@click.option("-j", "--jobs", metavar="N", type=int, help="Parallel tasks.  [default: max_running]")
@click.option("--retry", is_flag=True, help="Rerun the tasks that did not succeed.")
@click.option("--dry-run", is_flag=True, help="Check the file, print the order, and start nothing.")
@options.operation
@options.budget
@click.option("-p", "--provider", help="The provider for tasks that set none.")
@click.option("--model", help="The model for tasks that set none.")
@click.option(
    "--cwd",
    metavar="DIR",
    callback=lambda context, option, path: (
        path if context.params.get("host") else path and os.path.abspath(path)
    ),
    help="The directory for tasks that set none.  [default: where the batch first ran]",
)
@options.permissions
@options.sandbox
@options.resource_limits
def run_batch(
    console: Console, file: str, retry: bool, wait: bool, dry_run: bool, **arguments: Any
) -> int:
    """Run the tasks of a TOML file in parallel, under one key.

    One cancel, deadline or budget covers them all. Running it again rejoins the work and repeats
    nothing. A task takes `id`, `prompt`, `after` and any option of `run`:

    \b
      budget = 20
      [defaults]
      provider = "claude"
      worktree = true
      permissions = "edits"
      [[task]]
      id = "docs"
      prompt = "Fix the broken links in docs/"

    \b
      corral batch nightly.toml --dry-run
      corral batch nightly.toml --jobs 4 --timeout 8h
      corral batch nightly.toml --retry
    """
    if dry_run:
        return check_batch_file(console, file, options.drop_unset_options(arguments))
    return run_batch_file(
        console, file, options.drop_unset_options(arguments), retry=retry, wait=wait
    )
