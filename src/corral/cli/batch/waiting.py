"""`corral wait` for the key of a batch."""

from corral.cli import exit_codes
from corral.cli.batch.display import BatchDisplay
from corral.cli.batch.summary import print_summary
from corral.cli.console import Console
from corral.client.batch.reading import find_batch
from corral.client.batch.state import BatchState
from corral.client.batch.watcher import watch_batch
from corral.client.blocking import create_blocking_connection, run_to_completion
from corral.protocol.api.errors import CorralError, ErrorCode


def wait_for_batch(console: Console, key: str) -> int | None:
    """Return the exit code, or None if `key` names no batch."""
    connection = create_blocking_connection()
    try:
        key, page = run_to_completion(find_batch(connection, key))
    except CorralError as error:
        if error.code not in (ErrorCode.KEY_NOT_FOUND, ErrorCode.VERSION_MISMATCH):
            raise
        return None
    state = BatchState(key, [task.id for task in page.tasks], page)
    try:
        run_to_completion(watch_batch(connection, state, BatchDisplay(console, state)))
    finally:
        console.remove_footer()
    if console.json:
        console.print_json(state.operation)
    else:
        print_summary(console, state)
    if state.operation.outcome == "pending":  # the daemon was stopped before the last page
        return exit_codes.FAILED
    return exit_codes.get_turn_exit_code(state.operation)
