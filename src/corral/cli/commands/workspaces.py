"""Commands for workspaces, and for the disk space that corral uses."""

from typing import Any

import click
import msgspec
lazy from rich.filesize import decimal

from corral import render
from corral.cli import options
from corral.cli.console import Console, json_option
from corral.cli.foreground import run_for_each_workspace, run_in_foreground
from corral.cli.options import command, simple_command
from corral.client.blocking import Client
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.results import Operation, Workspace
from corral.render import format_one_line

_FREED_LABELS = {
    "archive": "files of the archived workspace",
    "log": "event log and checkpoints of the agent",
    "leftover": "files of an agent that never started,",
    "spare": "spare worktree",
}
_LIST_HEADER = ("ID", "STATUS", "AGE", "TITLE", "RESULT", "LINES", "WORK", "BRANCH", "DIRECTORY")
# An older daemon or host, or a full disk, prevents the comparison but not the listing.
_COMPARISON_ERROR_CODES = (
    ErrorCode.VERSION_MISMATCH,
    ErrorCode.STORAGE_FAILED,
    ErrorCode.WORKSPACE_FAILED,
)
_workspaces_argument = click.argument("workspaces", metavar="WORKSPACE...", nargs=-1, required=True)


@command
@options.new_workspace
@options.operation
def create_workspace(console: Console, **arguments: Any) -> int:
    """Create a worktree, or register an existing directory, and print its id.

    \b
      corral workspace create --worktree --branch fix-42 --base main
    """

    def report_creation(operation: Operation) -> str | None:
        if operation.result != "succeeded" or console.json:
            return None
        branch = f", on the branch {operation.branch}" if operation.branch else ""
        location = format_one_line(f"{operation.cwd}{branch}")
        console.print_note(f"{operation.text or ''}The workspace is in {location}")
        return operation.workspace_id

    return run_in_foreground(
        console, Client.workspace_create, report_creation, streams_events=False, **arguments
    )


@command
@_workspaces_argument
@options.operation
def archive_workspaces(console: Console, **arguments: Any) -> int:
    """Archive workspaces and their agents. No file is lost.

    \b
      corral workspace archive fix-42 fix-43
    """
    return run_for_each_workspace(
        console, Client.workspace_archive, _format_archive_result, **arguments
    )


def _format_archive_result(operation: Operation) -> str | None:
    return f"{operation.text or ''}Archived." if operation.result == "succeeded" else None


@command
@click.argument("workspace")
@options.operation
def restore_workspace(console: Console, **arguments: Any) -> int:
    """Restore an archived workspace, and print its directory.

    \b
      cd "$(corral workspace restore fix-42)"
    """
    return run_in_foreground(
        console,
        Client.workspace_restore,
        _get_restored_directory,
        streams_events=False,
        **arguments,
    )


def _get_restored_directory(operation: Operation) -> str | None:
    return operation.cwd if operation.result == "succeeded" else None


@command
@_workspaces_argument
@click.option(
    "--open-pr", is_flag=True, help="Also open a pull request with gh, and print its URL."
)
@options.operation
def push_workspaces(console: Console, **arguments: Any) -> int:
    """Commit each worktree's changes, and push its branch.

    It never overwrites commits that were made elsewhere, and opens no second pull request.

    \b
      corral workspace push fix-42 --open-pr
    """
    return run_for_each_workspace(
        console, Client.workspace_push, lambda operation: operation.text, **arguments
    )


@command
@_workspaces_argument
@click.option("--force", is_flag=True, help="Also delete unmerged work, and stop a running turn.")
@options.operation
def remove_workspaces(console: Console, **arguments: Any) -> int:
    """Delete worktrees or their archives, with the branches that corral made.

    One whose work is neither merged nor pushed is refused, with a list of that work. Ignored files
    do not count as work.

    \b
      corral workspace rm fix-42
    """
    return run_for_each_workspace(console, Client.workspace_rm, _format_removal_result, **arguments)


def _format_removal_result(operation: Operation) -> str | None:
    return f"{operation.text or ''}Removed." if operation.result == "succeeded" else None


@simple_command
@click.option("-n", "--dry-run", is_flag=True, help="List them, and delete nothing.")
@options.host
def prune_workspaces(console: Console, dry_run: bool, host: str | None) -> None:
    """Delete every worktree that is merged or unchanged, archived ones too.

    A squash or a rebase counts as a merge. A worktree with a live agent is kept.

    \b
      corral workspace prune --dry-run
    """
    workspaces = Client().workspace_prune(dry_run=dry_run, host=host, on_note=console.print_note)
    if console.json:
        return console.print_json(workspaces)
    if workspaces:
        rows = [(item.id, _format_changes(item)[1], item.branch or "") for item in workspaces]
        console.print_table(rows)
    count = f"{len(workspaces)} workspace{'' if len(workspaces) == 1 else 's'}"
    console.print(f"{'Would remove' if dry_run else 'Removed'} {count}.")


@simple_command
@click.option("-a", "--all", is_flag=True, help="Include archived workspaces.")
@click.option("--no-changes", is_flag=True, help="Run no git, and leave out LINES and WORK.")
@options.host
def list_workspaces(console: Console, all: bool, no_changes: bool, host: str | None) -> None:
    """List the workspaces that are not archived, and whether their work is merged.

    \b
      corral workspace ls --all
    """
    try:
        workspaces = Client().workspace_ls(all=all, changes=not no_changes, host=host)
    except CorralError as error:
        if no_changes or error.code not in _COMPARISON_ERROR_CODES:
            raise
        workspaces = Client().workspace_ls(all=all, host=host)
        console.print_note(f"Cannot compare the worktrees. {error.message}")
    console.print_list(workspaces, _LIST_HEADER, _format_row)


def _format_row(workspace: Workspace) -> tuple[str, ...]:
    cells = (
        workspace.id,
        workspace.status,
        render.format_age(workspace.created_at or 0),
        workspace.title,
        workspace.result,
        *_format_changes(workspace),
        workspace.branch,
        workspace.cwd,
    )
    return tuple(cell or "" for cell in cells)


def _format_changes(workspace: Workspace) -> tuple[str, str]:
    if (changes := workspace.changes) is None:
        return "", ""
    lines = f"+{changes.added_line_count} -{changes.deleted_line_count}"
    return lines if changes.file_count else "", changes.state + ", pushed" * changes.pushed


@simple_command
@click.argument("workspace")
@options.host
def inspect_workspace(console: Console, workspace: str, host: str | None) -> None:
    """Show a workspace's details, and whether it can be restored.

    \b
      corral workspace inspect fix-42
    """
    result = Client().workspace_inspect(workspace, host=host)
    if console.json:
        return console.print_json(result)
    age = {"created_at": None, "age": result.created_at and render.format_age(result.created_at)}
    console.print_table(render.format_fields(msgspec.to_builtins(result) | age))


@simple_command
@click.argument("workspace")
@click.option("--name-only", is_flag=True, help="List the files, without the patch.")
@options.host
def print_workspace_diff(
    console: Console, workspace: str, name_only: bool, host: str | None
) -> None:
    """Print all changes since the base, untracked files included.

    \b
      corral workspace diff fix-42 --name-only
    """
    result = Client().workspace_diff(workspace, name_only=name_only, host=host)
    if console.json:
        console.print_json(result)
    elif name_only:
        console.print("".join(f"{format_one_line(file.path)}\n" for file in result.files), end="")
    else:
        console.print_exactly(result.raw_patch or result.patch.encode())


@click.group(
    commands={
        "create": create_workspace,
        "ls": list_workspaces,
        "inspect": inspect_workspace,
        "diff": print_workspace_diff,
        "push": push_workspaces,
        "archive": archive_workspaces,
        "restore": restore_workspace,
        "rm": remove_workspaces,
        "prune": prune_workspaces,
    }
)
@json_option
def workspace_group() -> None:
    """Create, compare, push, archive and delete workspaces.

    A WORKSPACE is an id, a unique prefix of one, a branch, an agent's title or an operation's key.

    \b
      corral workspace ls
      corral workspace diff fix-42
    """


@simple_command
@click.option(
    "--older-than", metavar="DURATION", help="The minimum age.  [default: limits.keep_days, 30d]"
)
@click.option(
    "--max-log-mib",
    metavar="N",
    type=click.IntRange(0),
    help="Also delete the oldest event logs beyond this total.  [default: limits.log_mib, 1024]",
)
@click.option("-n", "--dry-run", is_flag=True, help="Delete nothing, even with --force.")
@click.option("--force", is_flag=True, help="Also permanently delete old archives' ignored files.")
def collect_garbage(console: Console, **arguments: Any) -> None:
    """Free disk space: compact old archives, and delete old logs.

    An old archive loses its copies of files that any clone of the repository has. All other work
    stays, as do results and whatever belongs to an agent that is alive.

    \b
      corral gc --older-than 168h --dry-run
    """
    collection = Client().gc(**options.drop_unset_options(arguments))
    if console.json:
        return console.print_json(collection)
    for note in collection.notes:
        console.print_note(note)
    if collection.freed:
        console.print_table(
            [
                (decimal(item.bytes), f"{_FREED_LABELS[item.kind]} {item.id}")
                for item in collection.freed
            ]
        )
    console.print(f"{'Would free' if collection.dry_run else 'Freed'} {decimal(collection.bytes)}.")
