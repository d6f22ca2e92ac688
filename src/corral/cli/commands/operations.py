"""Commands that inspect, cancel or resolve operations."""

import os
from typing import Any

import click
import msgspec

from corral import render
from corral.cli import exit_codes, options
from corral.cli.console import Console
from corral.cli.options import simple_command
from corral.client.blocking import Client
from corral.protocol.api.results import Operation
lazy from corral.cli.descendants import DescendantMonitor

_UNUSED_KEY_NOTE = "No request was made under this key itself. `corral ops` lists the keys in use."


def _is_unused(operation: Operation) -> bool:
    """A batch's task has a parent before it starts."""
    return operation.started_at is None and operation.parent is None


def _resolve_key(client: Client, key: str, host: str | None) -> str:
    """An unused `key` that is the path of a batch file stands for that batch's default key."""
    if host or not os.path.isfile(key) or client.inspect(key).started_at:
        return key
    real_path = os.path.realpath(key)
    return real_path if client.inspect(real_path).phases == ("batch",) else key


@simple_command
@options.key_argument
@click.option("--creation-key", metavar="KEY", help="Also find the agent created under this name.")
@options.host
def inspect_operation(console: Console, key: str, **arguments: Any) -> None:
    """Show an operation's outcome and details.

    \b
      corral inspect fix-42 --json | jq -r .result
    """
    client = Client()
    operation = client.inspect(_resolve_key(client, key, arguments.get("host")), **arguments)
    if console.json:
        return console.print_json(operation)
    fields = msgspec.to_builtins(operation) | {"text": None, "output": None}
    fields["retry_at"] = render.format_retry(operation.retry_at)
    console.print_table(render.format_fields(fields))
    if _is_unused(operation):
        console.print_note(_UNUSED_KEY_NOTE, "yellow")
    if operation.text:
        console.print(f"\n{operation.text}")


@simple_command
@click.option("--limit", type=int, help="Maximum number of settled operations.  [default: 100]")
@options.batch_filter
@options.result_filter
@options.host
def list_operations(console: Console, **arguments: Any) -> None:
    """List unsettled operations, and the latest settled ones.

    \b
      corral ops --limit 10
      corral ops --batch nightly --result timed_out
    """
    operations = Client().ops(**options.drop_unset_options(arguments))
    console.print_list(operations, ("KEY", "OUTCOME", "RESULT", "AGENT", "ERROR"), _format_row)


def _format_row(operation: Operation) -> tuple[str, ...]:
    error = operation.error.code if operation.error else ""
    result = operation.result or render.format_retry(operation.retry_at)
    return operation.key, operation.outcome, result, operation.agent_id or "", error


@simple_command
@options.key_argument
@options.force
@options.no_wait
@options.host
def cancel_operation(console: Console, key: str, force: bool, wait: bool, host: str | None) -> int:
    """Cancel a key, and wait until its work is confirmed stopped.

    Nothing under the key, or under its children, ever starts afterwards. That holds even if the
    cancel comes before the request.

    \b
      corral cancel fix-42
      corral cancel fix-42 --force --no-wait
    """
    client = Client(host=host)
    key = _resolve_key(client, key, host)
    descendants = DescendantMonitor(console, client, key, include_root=True)
    try:
        operation = client.cancel(key, force=force, wait=wait)
    finally:
        descendants.close()
    if not console.json:
        for note in (*operation.notes, *render.format_merge(operation)):
            console.print_note(note)
    if operation.result == "canceled" and operation.outcome == "settled" and not console.json:
        console.print(f"Canceled {key!r}. Nothing is running or will start under this key.")
        if _is_unused(operation):  # a mistyped key must not look like a stop
            console.print_note(_UNUSED_KEY_NOTE, "yellow")
        return exit_codes.SUCCESS
    if operation.outcome == "settled" and not console.json:
        console.print("The work had already ended. Nothing more will start under this key.")
    console.print_result(operation, render.format_outcome(operation))
    return exit_codes.get_cancel_exit_code(operation) if wait else exit_codes.SUCCESS


@simple_command
@click.argument("key")
@click.option(
    "--as", "as_", type=click.Choice(["succeeded", "failed"]), required=True, help="The result."
)
@options.host
def resolve_operation(console: Console, **arguments: Any) -> None:
    """Record the result of an operation whose outcome is unknown.

    \b
      corral resolve deploy-17 --as succeeded
    """
    operation = Client().resolve(**arguments)
    console.print_result(operation, render.format_outcome(operation))
