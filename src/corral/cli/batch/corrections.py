"""After a correction has passed, prints the command that starts the tasks that come after it."""

import os
import time
from contextlib import suppress

from corral import render
from corral.cli.console import Console
from corral.client.blocking import Client
from corral.protocol.api.errors import CorralError
from corral.protocol.api.results import BatchPage, Operation


def print_rerun_hint(console: Console, client: Client, attempt_key: str) -> None:
    with suppress(CorralError):  # the correction's result does not depend on the hint
        page = client.read_batch(client.inspect(attempt_key).parent or "")
        task = next((task for task in page.tasks if task.operation.corrects == attempt_key), None)
        if task is None or page.operation.outcome == "pending":
            return
        if dependents := _list_unblocked_dependents(page, task.id):
            batch_key = attempt_key.rpartition(f"/{task.id}")[0]
            command = _format_rerun_command(batch_key, _needs_retry(page, dependents))
            console.print_note(
                f"The batch has ended, so the tasks after {task.id!r} have not started. "
                f"Start them with: {command}",
                "yellow",
            )


def _list_unblocked_dependents(page: BatchPage, task_id: str) -> list[Operation]:
    succeeded_ids = {task.id for task in page.tasks if task.operation.result == "succeeded"}
    return [
        task.operation
        for task in page.tasks
        if task_id in task.after and succeeded_ids >= {*task.after} and not task.operation.phases
    ]


def _needs_retry(page: BatchPage, dependents: list[Operation]) -> bool:
    """A plain rerun starts nothing under a key that is canceled or past a limit."""
    has_expired = page.deadline is not None and page.deadline <= time.time()
    return has_expired or any(operation.fenced for operation in (page.operation, *dependents))


def _format_rerun_command(batch_key: str, needs_retry: bool) -> str:
    """Only the default key names the file. --key also selects the day of a key with `{date}`."""
    options = ["--retry"] if needs_retry else []
    if os.path.isabs(batch_key) and os.path.isfile(batch_key):
        return render.format_command("batch", batch_key, *options)
    return render.format_command("batch", "FILE", f"--key={batch_key}", *options)
