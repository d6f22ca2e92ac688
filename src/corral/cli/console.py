"""All output passes through here, where control characters in untrusted text are escaped."""

import errno
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TextIO
lazy import select

import click
lazy import msgspec

lazy from corral.cli import exit_codes, terminal
lazy from corral.protocol.api.errors import CorralError
lazy from corral.protocol.api.results import Event
lazy from corral.render import describe_event, escape_control_characters, format_permit_hints

type _Row = Sequence[str]

_FOOTER_DELAY_S = 0.3  # work that ends sooner never imports Rich
_FOOTER_INTERVAL_S = 0.1
_ERASE_BELOW = "\r\x1b[J"

json_option = click.option(
    "--json", is_flag=True, expose_value=False, help="Print JSON, and nothing else, on stdout."
)


class OutputError(Exception):
    """A write to stdout or stderr failed. Not an OSError, so that no other handler catches it."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(cause.strerror)
        self.is_reader_closed = cause.errno in (errno.EPIPE, errno.EIO, errno.ECONNRESET)


class Console:
    def __init__(self, json: bool) -> None:
        self.json = json
        self._is_mid_line = False
        self._lock = threading.RLock()
        self._footer = ""  # the text last drawn
        self._footer_removed = threading.Event()

    @property
    def has_merged_streams(self) -> bool:
        """Whether stdout and stderr go to the same terminal, or the same log."""
        with suppress(OSError):
            return os.path.sameopenfile(1, 2)
        return False

    @property
    def is_live(self) -> bool:
        """Whether stderr is a terminal that this command may draw on."""
        return not self.json and _is_capable_terminal(2) and is_in_foreground(2)

    def show_footer(self, format_footer: Callable[[], str]) -> None:
        """Keep the result of `format_footer` below the output, except in the middle of a line.

        Rich's `Live` cannot stay below text that is streamed word by word.
        """
        if self.is_live:
            refresh = partial(self._refresh_footer, format_footer)
            threading.Thread(target=refresh, name="footer", daemon=True).start()

    def remove_footer(self) -> None:
        self._footer_removed.set()
        with suppress(OutputError):
            self._draw_footer("")

    def _refresh_footer(self, format_footer: Callable[[], str]) -> None:
        delay_s = _FOOTER_DELAY_S
        with suppress(OSError, OutputError):
            while not self._footer_removed.wait(delay_s):
                delay_s = _FOOTER_INTERVAL_S
                if is_in_foreground(2):
                    self._draw_footer(format_footer().rstrip("\n"))

    def _draw_footer(self, footer: str) -> None:
        with self._lock:
            previous_footer = self._footer
            self._footer = "" if self._footer_removed.is_set() else footer
            if self._footer != previous_footer and not self._is_mid_line:
                _write_all(sys.stderr, _ERASE_BELOW + _append_cursor_return(self._footer))

    def print_json(self, *values: object) -> None:
        """Print each value as one line of exact JSON."""
        _write_all(sys.stdout, msgspec.json.Encoder().encode_lines(values))

    def print(self, text: str, end: str = "\n") -> None:
        self.remove_footer()
        self.end_line()
        _write_all(sys.stdout, escape_control_characters(text) + end)

    def print_exactly(self, content: bytes) -> None:
        """Write `content` to stdout unchanged, or escaped if stdout is a terminal."""
        if os.isatty(1):
            self.print(content.decode(errors="replace"), end="")
        else:
            _write_all(sys.stdout, content)

    def print_note(self, text: str, style: str = "") -> None:
        self.end_line()
        self.print_progress(text + "\n", style)

    def print_permission_request(self, name: str, request: Event) -> None:
        """Report the request of one of several operations, with the commands that answer it."""
        self.print_note(f"{name}: {describe_event(request)}", "yellow")
        self.print_note("\n".join(format_permit_hints(request)), "dim")

    def print_progress(self, text: str, style: str = "") -> None:
        """Write `text` to stderr, above the footer. `style` is `dim` or a colour name."""
        if not text:
            return
        escaped = escape_control_characters(text)
        if style and _is_capable_terminal(2):
            escaped = terminal.apply_style(escaped, style)
        with self._lock:
            erase = _ERASE_BELOW if self._footer and not self._is_mid_line else ""
            self._is_mid_line = not text.endswith("\n")
            footer = "" if self._is_mid_line else _append_cursor_return(self._footer)
            _write_all(sys.stderr, erase + escaped + footer)

    def end_line(self) -> None:
        if self._is_mid_line:
            self.print_progress("\n")

    def print_error(self, error: CorralError) -> int:
        """Report a rejected request, and return its exit code."""
        self.remove_footer()
        if self.json:
            message = error.message.encode(errors="backslashreplace").decode()
            self.print_json({"error": {"code": error.code, "message": message}})
        else:
            self.print_note(f"corral: {error}")
        return exit_codes.get_error_exit_code(error)

    def print_result(self, value: object, text: str) -> None:
        """Print `value` if --json is set, and otherwise `text`."""
        if self.json:
            return self.print_json(value)
        self.print(text)

    def print_list[T](self, items: list[T], header: _Row, format_row: Callable[[T], _Row]) -> None:
        """Print `items` as JSON if --json is set, and otherwise as a table."""
        if self.json:
            return self.print_json(items)
        self.print_table([header, *map(format_row, items)])

    def print_table(self, rows: Sequence[_Row]) -> None:
        if _is_capable_terminal(1):
            _write_all(sys.stdout, terminal.format_terminal_table(rows))
        else:
            self.print(terminal.format_table(rows), end="")


def is_in_foreground(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:
        return False


def _is_capable_terminal(fd: int) -> bool:
    return os.isatty(fd) and os.environ.get("TERM") != "dumb"


def _append_cursor_return(lines: str) -> str:
    """Append the escape codes that move the cursor back to the start of `lines`."""
    return lines and lines + "\r" + "\x1b[A" * lines.count("\n")


def _write_all(stream: TextIO | None, content: str | bytes) -> None:
    """Write all of `content` unbuffered, even if the descriptor is non-blocking."""
    if stream is None:
        return
    if isinstance(content, str):
        content = content.encode(stream.encoding, "backslashreplace")
    remaining = memoryview(content)
    while remaining:
        try:
            remaining = remaining[os.write(stream.fileno(), remaining) :]
        except BlockingIOError:
            select.select([], [stream], [])
        except OSError as error:
            raise OutputError(error) from None
