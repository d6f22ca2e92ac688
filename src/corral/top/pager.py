"""A scrollable pane of wrapped, appendable text. Markup and escape codes are not interpreted."""

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from corral.render import escape_control_characters

MAX_CHARS = 100_000
_MAX_PARTIAL_LINE_CHARS = 2000  # a partial line is rewrapped on every append


class Pager(ScrollView, can_focus=True):
    def __init__(self, prefix_styles: dict[str, str], id: str, follows_end: bool = False) -> None:
        super().__init__(id=id)
        self.text = ""
        self._prefix_styles = prefix_styles  # the first prefix that matches gives a line its style
        self._follows_end = follows_end  # unless the user has scrolled up
        self._width = 0
        self._wrapped: list[tuple[str, str]] = []
        self._partial_line = ""  # the text after the last newline
        self._complete_line_count = 0  # entries of _wrapped before the partial line

    def set_text(self, text: str) -> None:
        self.text, self._partial_line, self._complete_line_count = "", "", 0
        self._extend_lines(text)

    def append_text(self, text: str) -> None:
        if len(self.text) + len(text) > 2 * MAX_CHARS:
            self.set_text((self.text + text)[-MAX_CHARS:])
        else:
            self._extend_lines(text)

    def on_resize(self) -> None:
        if self._width != self.scrollable_content_region.width:
            self._width = self.scrollable_content_region.width
            self.set_text(self.text)

    def render_line(self, y: int) -> Strip:
        index = self.scroll_offset.y + y
        text, style = self._wrapped[index] if index < len(self._wrapped) else ("", "")
        strip = Strip([Segment(text, self.rich_style + Style.parse(style))])
        return strip.adjust_cell_length(self.size.width, self.rich_style)

    def _extend_lines(self, text: str) -> None:
        if self._follows_end and (self.is_vertical_scroll_end or not self.text):
            self.scroll_end(animate=False, force=True)  # once the new size is known
        self.text += text
        unwrapped = self._partial_line + escape_control_characters(text)
        *lines, self._partial_line = unwrapped.split("\n")
        if len(self._partial_line) > _MAX_PARTIAL_LINE_CHARS:
            lines, self._partial_line = [*lines, self._partial_line], ""
        del self._wrapped[self._complete_line_count :]
        for line in lines:
            self._wrap_line(line)
        self._complete_line_count = len(self._wrapped)
        if self._partial_line:
            self._wrap_line(self._partial_line)
        self.virtual_size = Size(0, len(self._wrapped))
        self.refresh()

    def _wrap_line(self, line: str) -> None:
        styles = (style for prefix, style in self._prefix_styles.items() if line.startswith(prefix))
        style, line = next(styles, ""), line.expandtabs(4)
        if not self._width or (line.isascii() and len(line) <= self._width):
            self._wrapped.append((line, style))
        else:
            pieces = Text(line).wrap(self.app.console, self._width)
            self._wrapped += [(piece.plain, style) for piece in pieces]
