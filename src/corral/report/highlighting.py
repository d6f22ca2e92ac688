"""Highlights the lines of a diff in the language of their file."""

import functools
import itertools
from pathlib import PurePosixPath
from typing import Any

from markupsafe import Markup
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import find_lexer_class_for_filename
from pygments.lexers.special import TextLexer

from corral.report.escaping import escape_invisible
from corral.report.model import DiffLine, FileDiff

_FORMATTER = HtmlFormatter(nowrap=True)


def highlight_file(file: FileDiff) -> list[tuple[DiffLine, Markup]]:
    """Each hunk is lexed separately, since a string or a comment may end between two."""
    path = PurePosixPath(file.path)
    lexer = _find_lexer(f"file{path.suffix}" if path.suffix else path.name)
    highlighted: list[Markup] = []
    for is_code, lines in itertools.groupby(file.lines, lambda line: line.number is not None):
        # Pygments would drop a byte order mark.
        texts = [escape_invisible(line.text).replace("\ufeff", "\\ufeff") for line in lines]
        if is_code:
            html = highlight("\n".join(texts) + "\n", lexer, _FORMATTER).split("\n")[:-1]
            if len(html) == len(texts):  # the lexers of console sessions may drop lines
                highlighted += map(Markup, html)
                continue
        highlighted += map(Markup.escape, texts)
    return list(zip(file.lines, highlighted, strict=True))


@functools.lru_cache(maxsize=256)
def _find_lexer(file_name: str) -> Any:
    return (find_lexer_class_for_filename(file_name) or TextLexer)(stripnl=False)
