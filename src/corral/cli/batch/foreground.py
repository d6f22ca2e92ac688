"""Submits a batch, and shows its progress until it is over. The daemon runs it."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from corral import render
from corral.cli import exit_codes
from corral.cli.batch.display import BatchDisplay, print_header
from corral.cli.console import Console, OutputError
from corral.cli.signals import Canceller, raise_on_signal
from corral.client.batch.file import load_batch
from corral.client.batch.parsed import ParsedBatch
from corral.client.batch.state import BatchState, has_succeeded
from corral.client.batch.submission import reject_detached_lease, submit_batch
from corral.client.batch.toml_source import BatchSource
from corral.client.batch.watcher import watch_batch
from corral.client.blocking import Client, create_blocking_connection, run_to_completion
from corral.protocol.storage.home import Home
lazy from corral.cli.batch.summary import print_summary


class _HangupError(Exception):
    """The terminal has closed."""


def run_batch_file(
    console: Console, file: str, arguments: dict[str, Any], *, retry: bool, wait: bool
) -> int:
    with nullcontext() if os.path.isfile(file) else raise_on_signal():  # a pipe may never end
        source = BatchSource(file)
    batch = load_batch(source, Home(), arguments)
    if not wait:
        reject_detached_lease(batch)
    return _run_batch(console, batch, retry, wait)


def _run_batch(console: Console, batch: ParsedBatch, retry: bool, wait: bool) -> int:
    client, connection, key = Client(), create_blocking_connection(), batch.key
    canceller = Canceller(lambda force: client.cancel(key, force=force, wait=False))
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})  # until the batch is stored
    try:
        with canceller:
            run_to_completion(connection.send_hello())
            if canceller.is_signalled:  # no task may start before the cancel is recorded
                client.cancel(key, wait=False)
                retry = False
            state = run_to_completion(submit_batch(connection, batch, retry))
            key = state.operation.key
            if canceller.is_signalled:  # with `retry`, this key may be a new one
                client.cancel(key, wait=False)
                wait = True
            with _raise_on_hangup():
                print_header(console, state, batch)
                if wait:
                    display = BatchDisplay(console, state, batch)
                    run_to_completion(watch_batch(connection, state, display, batch.lease_s))
    except (OutputError, _HangupError) as error:
        if batch.lease_s:
            client.cancel(key)
        if isinstance(error, OutputError):
            raise
        return exit_codes.HANGUP
    finally:
        console.remove_footer()
    with raise_on_signal():
        if console.json:
            console.print_json(state.list_operations())
        elif wait:
            print_summary(console, state)
        else:
            _report_detached(console, state)
    if not wait or all(map(has_succeeded, state.list_operations())):
        return exit_codes.SUCCESS
    return exit_codes.CANCELED if canceller.is_signalled else exit_codes.FAILED


@contextmanager
def _raise_on_hangup() -> Iterator[None]:
    """Handle only the first SIGHUP, as terminal and shell each send one. Respect `nohup`."""

    def handle_hangup(*_: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        raise _HangupError

    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handle_hangup)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})
        yield
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _report_detached(console: Console, state: BatchState) -> None:
    console.print_note(f"Follow it with: {render.format_command('wait', state.key)}")
    console.print_note(f"Cancel it with: {render.format_command('cancel', state.operation.key)}")
    console.print(render.format_one_line(state.key))
