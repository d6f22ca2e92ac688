"""The command that merges worktrees."""

from typing import Any

import click

from corral.cli import options
from corral.cli.console import Console
from corral.cli.dated_keys import resolve_dated_key
from corral.cli.options import command
lazy from corral.cli.merging import merge_in_foreground


@command
@click.argument("workspaces", metavar="[WORKSPACE]...", nargs=-1)
@click.option(
    "--batch",
    metavar="KEY",
    callback=resolve_dated_key,
    help="Merge this batch's successful tasks.",
)
@click.option(
    "--into", metavar="BRANCH", help="The target.  [default: the branch that each was made from]"
)
@click.option(
    "--verify",
    metavar="CMD",
    help="The check that must pass.  [default: [merge] verify, else each task's own]",
)
@click.option(
    "--attempts",
    metavar="N",
    type=int,
    help="Send a conflict or a failed check back to the agent, for up to N tries.  [default: 1]",
)
@click.option("--squash", is_flag=True, help="Make one commit for each workspace.")
@options.unleased_operation
@options.budget
def merge_workspaces(console: Console, **arguments: Any) -> int:
    """Commit, rebase, check and merge worktrees, and archive them.

    The target moves only to a commit that has passed the check. A WORKSPACE is an id, a branch, an
    agent's title or an operation's key. Ctrl-C cancels the merges that have not happened.

    \b
      corral merge fix-42 --verify "make test"
      corral merge --batch nightly --attempts 2
    """
    return merge_in_foreground(console, **options.drop_unset_options(arguments))
