"""The command that follows an operation or a batch until it ends."""

from corral.cli import options
from corral.cli.console import Console
from corral.cli.options import simple_command
from corral.cli.progress import TurnReporter
from corral.client.blocking import Client
lazy from corral.cli.batch.waiting import wait_for_batch


@simple_command
@options.key_argument
@options.host
def wait_for_operation(console: Console, key: str, host: str | None) -> int:
    """Follow an operation until it ends. Ctrl-C cancels nothing.

    For the key of a batch, it prints the progress and the table of its tasks.

    \b
      corral run -p claude --key fix-42 --detach "Fix the failing test"
      corral wait fix-42
    """
    client = Client(host=host)
    may_be_batch = host is None and client.inspect(key).agent_id is None
    if may_be_batch and (exit_code := wait_for_batch(console, key)) is not None:
        return exit_code
    progress = TurnReporter(console, client)
    operation = client.wait(key, on_event=progress.on_event)
    return progress.report_result(operation, operation.text)
