"""Runs a keyed request in the foreground, for every command that starts work."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from corral import render
from corral.cli import exit_codes, options
from corral.cli.console import Console
from corral.cli.progress import TurnReporter
from corral.cli.signals import Canceller, raise_on_signal
from corral.client.arguments import get_or_create_key
from corral.client.blocking import Client
from corral.protocol.api.errors import CorralError
from corral.protocol.api.results import Operation


def run_in_foreground(
    console: Console,
    method: Callable[..., Operation],
    get_answer: Callable[[Operation], str | None] = lambda operation: operation.text,
    *,
    key: str | None,
    streams_events: bool = True,
    on_signal: Callable[[], object] = lambda: None,
    wait: bool,
    **arguments: Any,
) -> int:
    """Call the Client `method`, print its result and return the exit code. A signal cancels."""
    client = Client(host=arguments.get("host"))  # also used to cancel, permit and poll
    progress = TurnReporter(console, client, method is Client.exec, arguments.get("fallback", ()))
    may_request_permission = arguments.get("permissions", "allow") not in ("allow", "deny")
    on_event = progress.on_event if may_request_permission or not console.json else None
    final_key = get_or_create_key(key)
    if key is None and wait and not console.json:
        console.print_note(f"Key: {final_key}")

    def cancel_operation(force: bool) -> None:
        on_signal()
        client.cancel(final_key, force=force, wait=False)

    operation, canceller = None, Canceller(cancel_operation)
    with canceller:
        client.daemon_start()
        if not canceller.is_signalled:  # a request sent now could precede the cancel
            keywords = options.drop_unset_options(
                arguments | {"on_event": on_event if streams_events else None}
            )
            operation = method(client, key=final_key, wait=wait, **keywords)
        if operation is None or (canceller.is_signalled and not wait):
            operation, wait = client.cancel(final_key), True

    with nullcontext() if canceller.is_signalled else raise_on_signal():
        if wait:
            return progress.report_result(operation, get_answer(operation))
        _report_detached(console, operation)
    return exit_codes.SUCCESS


class _JsonCollector(Console):
    def __init__(self) -> None:
        super().__init__(json=True)
        self.values: list[object] = []

    def print_json(self, *values: object) -> None:
        self.values += values


def run_for_each_workspace(
    console: Console,
    method: Callable[..., Operation],
    get_answer: Callable[[Operation], str | None],
    workspaces: Sequence[str],
    *,
    key: str | None,
    **arguments: Any,
) -> int:
    """Call `method` for each in turn, and return the first exit code that is not 0.

    With several, each has the key `KEY/WORKSPACE` and --json prints a list. Only a signal keeps the
    later ones from running.
    """
    run = partial(
        run_in_foreground, method=method, get_answer=get_answer, streams_events=False, **arguments
    )
    if len(workspaces) == 1:
        return run(console=console, workspace=workspaces[0], key=key)
    collector, signalled, exit_code = _JsonCollector(), threading.Event(), exit_codes.SUCCESS
    item_console = collector if console.json else console
    for name in dict.fromkeys(workspaces):
        if signalled.is_set():
            exit_code = exit_code or exit_codes.CANCELED
            break
        if not console.json:
            console.print_note(render.format_one_line(f"{name}:"), "bold")
        try:
            item_exit_code = run(
                console=item_console,
                workspace=name,
                key=None if key is None else f"{key}/{name}",
                on_signal=signalled.set,
            )
        except CorralError as error:
            item_exit_code = item_console.print_error(error)
        exit_code = exit_code or item_exit_code
    if console.json:
        console.print_json(collector.values)
    return exit_code


def _report_detached(console: Console, operation: Operation) -> None:
    if console.json:
        return console.print_json(operation)
    if operation.repeated:
        console.print_note("This is a repeat: nothing was started.")
    if operation.outcome == "pending":
        console.print_note(f"Follow it with: {render.format_command('wait', operation.key)}")
    else:
        console.print_note(render.format_outcome(operation))
    console.print(operation.key)
