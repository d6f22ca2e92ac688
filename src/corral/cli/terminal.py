"""Layout of tables and status lines.

Rich takes 23 ms to import, so it is loaded only to measure non-ASCII text, to wrap a cell or to
draw a status line. It is always passed `Text`, because it would interpret markup in a `str`.
"""

import io
import os
import time
from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal

import click
lazy from rich.cells import cell_len
lazy from rich.console import Console
lazy from rich.spinner import Spinner
lazy from rich.text import Text

from corral.render import STYLES, format_one_line

type Rows = Sequence[Sequence[str]]

_COLUMN_GAP = "  "
_MAX_ID_WIDTH = 24
_BAR_WIDTH = 20


def apply_style(text: str, style: str) -> str:
    """Wrap `text` in the escape codes for `style`: `bold`, `dim`, a colour name, or empty."""
    if not style or os.environ.get("NO_COLOR"):
        return text
    if style in ("bold", "dim"):
        return click.style(text, bold=style == "bold" or None, dim=style == "dim" or None)
    return click.style(text, style)


def format_table(rows: Rows, *, max_width: int | None = None, is_styled: bool = False) -> str:
    """Align `rows` in columns. Each row is one line, unless cells must wrap to fit `max_width`."""
    rows = [list(map(format_one_line, row)) for row in rows]
    widths = [max(map(_measure_width, column)) for column in zip(*rows, strict=True)]
    if max_width:
        widths = _shrink_columns(widths, max_width)
    lines = []
    for index, row in enumerate(rows):
        is_header = index == 0 and all(map(str.isupper, row))
        styles = [("bold" if is_header else STYLES.get(cell, "")) * is_styled for cell in row]
        for parts in zip_longest(*map(_wrap_cell, row, widths, strict=True), fillvalue=""):
            cells = map(_pad_cell, parts, widths, styles, strict=True)
            lines.append(_COLUMN_GAP.join(cells).rstrip() + "\n")
    return "".join(lines)


def format_terminal_table(rows: Rows) -> str:
    """Format `rows` for the terminal on stdout, with `~` for the home directory."""
    home = os.path.expanduser("~") + "/"
    rows = [[f"~/{c.removeprefix(home)}" if c.startswith(home) else c for c in row] for row in rows]
    return format_table(rows, max_width=_get_terminal_size(1)[0], is_styled=True)


def format_status_line(text: str) -> str:
    return _render_line(Text.assemble(_get_spinner_frame(), " ", (format_one_line(text), "dim")))


def format_progress(rows: Rows, fraction: float, summary: str) -> str:
    """Format as many `rows` as fit on half of the screen, followed by a progress bar."""
    column_count, line_count = _get_terminal_size(2)
    visible_rows = [
        [cell[: column_count // 2] for cell in row] for row in rows[: max(line_count // 2 - 1, 0)]
    ]
    lines = [
        Text.assemble(_get_spinner_frame(), " ", Text.from_ansi(line))
        for line in format_table(visible_rows, is_styled=True).splitlines()
    ]
    if hidden_count := len(rows) - len(visible_rows):
        summary += f"  ({hidden_count} more active)"
    filled = round(fraction * _BAR_WIDTH)
    bar = Text.assemble(("━" * filled, "green"), ("─" * (_BAR_WIDTH - filled), "dim"), " ", summary)
    return "".join(map(_render_line, [*lines, bar]))


def _get_terminal_size(fd: int) -> tuple[int, int]:
    column_count, line_count = os.get_terminal_size(fd)
    return column_count or 80, line_count or 24  # a new pseudo-terminal reports 0 for both


def _measure_width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _shrink_columns(widths: list[int], max_width: int) -> list[int]:
    """Narrow the columns of long text first, so that ids and keys can be copied whole."""
    available_width = max_width - len(_COLUMN_GAP) * (len(widths) - 1)
    long_columns = [index for index, width in enumerate(widths) if width > _MAX_ID_WIDTH]
    widths = [min(width, max_width) for width in widths]
    for indexes, min_width in ((long_columns, 8), (range(len(widths)), 2)):
        while indexes and sum(widths) > available_width:
            widest = max(indexes, key=widths.__getitem__)
            if widths[widest] <= min_width:
                break
            widths[widest] -= 1
    return widths


def _wrap_cell(text: str, width: int) -> list[str]:
    if _measure_width(text) <= width:
        return [text]
    return [line.plain for line in Text(text).wrap(Console(), width, overflow="fold")]


def _pad_cell(text: str, width: int, style: str) -> str:
    return (text and apply_style(text, style)) + " " * (width - _measure_width(text))


def _render_line(text: Text) -> str:
    """Truncate `text` to the terminal's width: the footer's cursor movement assumes no wrapping."""
    width = _get_terminal_size(2)[0] - 1
    text.truncate(width, overflow="ellipsis")
    output = io.StringIO()
    color_system: Literal["standard"] | None = None if os.environ.get("NO_COLOR") else "standard"
    Console(file=output, width=width, height=1, color_system=color_system).print(text)
    return output.getvalue()


def _get_spinner_frame() -> Text:
    frames = Spinner("dots").frames
    return Text(frames[int(time.monotonic() * 10) % len(frames)], "cyan")
