"""The table of agents. Only visible rows are rendered, so a long table stays fast."""

from typing import ClassVar

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from corral.render import STYLES, format_one_line
from corral.top.tree import HEADER, TreeRow

_WIDTHS = (13, 9, 6, 8)  # of the columns between the first and the last
_RIGHT_ALIGNED = ("TIME", "COST")


class AgentTable(ScrollView, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "turn_page(-1)", show=False),
        Binding("pagedown", "turn_page(1)", show=False),
        Binding("home", "move(-1_000_000_000)", show=False),
        Binding("end", "move(1_000_000_000)", show=False),
    ]

    class Changed(Message):
        """Posted when the selection or the selected row's data changes."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[TreeRow] = []
        self.cursor = 0
        self._name_width = 0

    @property
    def selected(self) -> TreeRow | None:
        return self.rows[self.cursor] if self.rows else None

    def set_rows(self, rows: list[TreeRow]) -> None:
        """Replace the rows, and keep the same agent selected."""
        previous, was_in_view = self.selected, self._cursor_region().overlaps(self.window_region)
        self.rows = rows
        self._name_width = max((cell_len(row.tree_prefix + row.name) for row in rows), default=0)
        self.virtual_size = Size(0, len(rows) + 1)
        indexes = (index for index, row in enumerate(rows) if previous and row.id == previous.id)
        self.select_row(next(indexes, self.cursor), reveal=was_in_view)

    def select_row(self, index: int, reveal: bool = True) -> None:
        self.cursor = max(min(index, len(self.rows) - 1), 0)
        if reveal:
            with_header = self._cursor_region().grow((1, 0, 0, 0))
            self.scroll_to_region(with_header, animate=False, force=True, immediate=True)
        self.refresh()
        self.post_message(self.Changed())

    def action_move(self, steps: int) -> None:
        self.select_row(self.cursor + steps)

    def action_turn_page(self, pages: int) -> None:
        self.action_move(pages * max(self.size.height - 2, 1))

    def on_mount(self) -> None:
        self.set_interval(1, self._refresh_elapsed_times)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) and offset.y:
            self.select_row(self.scroll_offset.y + offset.y - 1)

    def render_line(self, y: int) -> Strip:
        index = self.scroll_offset.y + y - 1
        if y == 0:
            line = self._format_line(HEADER, "bold")
        elif index < len(self.rows):
            row = self.rows[index]
            line = self._format_line(row.format_cells(), "" if row.agent else "bold")
        else:
            line = Text("" if index else "There are no agents to show.", "dim")
        strip = Strip(line.render(self.app.console)).adjust_cell_length(self.size.width, Style())
        is_selected = y and self.rows and index == self.cursor
        if is_selected:
            strip = Strip(Text(strip.text).render(self.app.console))
        return strip.apply_style(self.rich_style + Style(reverse=bool(is_selected)))

    def _format_line(self, cells: tuple[str, ...], style: str) -> Text:
        name_width = min(max(self._name_width, len(HEADER[0])), self.size.width // 3)
        widths = (name_width, *_WIDTHS)
        line = Text(end="")
        for index, (column, text) in enumerate(zip(HEADER, cells, strict=True)):
            cell_style = STYLES.get(text, style) if column == "STATUS" else style
            cell = Text(format_one_line(text), cell_style)
            if index < len(widths):
                cell.truncate(widths[index], overflow="ellipsis")
                cell.align("right" if column in _RIGHT_ALIGNED else "left", widths[index])
            line.append_text(cell).append("  ")
        line.rstrip()
        line.truncate(self.scrollable_content_region.width, overflow="ellipsis")
        return line

    def _cursor_region(self) -> Region:
        return Region(0, self.cursor + 1, 1, 1)

    def _refresh_elapsed_times(self) -> None:
        if any(row.operation.outcome == "pending" for row in self.rows):
            self.refresh()
