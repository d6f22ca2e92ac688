"""Writes the exact bytes of an `exec` command's stdout to a file or a pipe."""

from corral.cli.console import Console
from corral.client.blocking import Client
from corral.protocol.api.results import Event, Operation
lazy from corral.protocol.api.command_output import REPLACEMENT_CHARACTER, get_exact_bytes

# A longer `text` may be only the end of the output: sessions and hub connections truncate it.
_MAX_COMPLETE_CHARS = (8 << 20) - 1


class OutputUnavailableError(Exception):
    """The exact bytes are no longer stored. The message gives the reason."""


class ExactOutput:
    def __init__(self, console: Console, client: Client) -> None:
        self._console = console
        self._client = client
        self._streamed_bytes = 0
        self._has_gap = False

    def write_event(self, event: Event) -> None:
        """Write a `text` event of the running turn. These must come in order, from the first."""
        content = get_exact_bytes(event)
        self._has_gap |= content is None
        if content and not self._has_gap:
            self._console.print_exactly(content)
            self._streamed_bytes += len(content)

    def write_remainder(self, operation: Operation) -> None:
        """Write all that has not been streamed, or raise OutputUnavailable."""
        text = operation.text or ""
        if len(text) <= _MAX_COMPLETE_CHARS and REPLACEMENT_CHARACTER not in text:
            self._write_unstreamed(text.encode())
        else:
            self._copy_from_log(operation)

    def _copy_from_log(self, operation: Operation) -> None:
        assert operation.agent_id
        next_seq = None  # until the turn has started
        for event in self._client.events(operation.agent_id, host=operation.host):
            if next_seq is None and (event.type, event.key) != ("turn_started", operation.key):
                continue
            if next_seq not in (None, event.seq):
                break
            next_seq = event.seq + 1
            if event.type == "turn_ended":
                return
            if event.type == "text":
                if (content := get_exact_bytes(event)) is None:
                    raise OutputUnavailableError(
                        "an earlier release of corral stored it only as text"
                    )
                self._write_unstreamed(content)
        raise OutputUnavailableError(
            "its event log has been pruned, or a full disk left it incomplete"
        )

    def _write_unstreamed(self, content: bytes) -> None:
        skipped_bytes = min(self._streamed_bytes, len(content))
        self._streamed_bytes -= skipped_bytes
        self._console.print_exactly(content[skipped_bytes:])
