"""Keeps the text of users and agents as text. Jinja2's autoescape does the rest for HTML."""

import re

from corral.render import format_one_line

_BACKTICKS = re.compile(r"`+")
_LINE_SEGMENT = re.compile(r"[^\t\n]+")


def escape_invisible(text: str) -> str:
    """Escape control characters and bidirectional overrides, except tabs and line ends."""
    if text.isprintable():
        return text
    return _LINE_SEGMENT.sub(lambda match: format_one_line(match[0]), text.replace("\r\n", "\n"))


def format_code_span(text: str) -> str:
    """Backslashes would not do: GitHub also expands URLs, mentions, emoji and formulas in prose."""
    if not (text := format_one_line(text)).strip():
        return ""
    delimiter = _make_delimiter(text, 1)
    padding = " " * bool({text[0], text[-1]} & {"`", " "})
    return f"{delimiter}{padding}{text}{padding}{delimiter}"


def format_table_cell(text: str) -> str:
    """A table is split into cells before its code spans are parsed."""
    return format_code_span(text).replace("|", "\\|")


def format_code_block(text: str, language: str = "text") -> str:
    """The result must begin a line, outside any list or quotation."""
    fence = _make_delimiter(text, 3)
    return f"{fence}{language}\n{escape_invisible(text).removesuffix('\n')}\n{fence}"


def _make_delimiter(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in _BACKTICKS.findall(text))])
