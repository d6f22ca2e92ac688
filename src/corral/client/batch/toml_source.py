"""A batch file's tables, and the errors found in them, each reported with its line."""

from pathlib import Path
from typing import Any

lazy import toml_rs  # tomllib gives no positions. Only an error report loads this

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.config.toml_parse import parse_toml

MAX_BYTES = 64 << 20
MAX_REPORTED_ERRORS = 20
TOP_LEVEL, DEFAULTS = -2, -1  # any other table index is the index of a [[task]]


class BatchSource:
    def __init__(self, file: str) -> None:
        self._name = file
        self._errors: set[tuple[int, str, str]] = set()  # table index, option name, message
        try:
            self._path = Path(file).resolve() if file != "-" and Path(file).is_file() else None
            self.directory = self._path.parent if self._path else Path()
            with open(0 if file == "-" else file, "rb", closefd=file != "-") as stream:
                self._content = stream.read(MAX_BYTES + 1)
            if len(self._content) > MAX_BYTES:
                raise ValueError(f"It is larger than {MAX_BYTES >> 20} MiB. Split it")
            self.tables: dict[str, Any] = parse_toml(self._content)
        except OSError as error:
            raise self._make_error(f"Cannot read it: {error.strerror}") from None
        except (ValueError, RuntimeError) as error:
            raise self._make_error(str(error)) from None

    def get_default_key(self) -> str:
        if self._path is None:
            raise self._make_error("A pipe has no path to use as the batch's key. Give a --key")
        return str(self._path)

    def add_error(self, table_index: int, name: str, message: str) -> None:
        self._errors.add((table_index, name, message))

    def raise_errors(self) -> None:
        """Raise one CorralError that lists the errors in line order, if there are any."""
        if not self._errors:
            return
        lines = self._locate_options()
        errors = sorted(
            (lines.get((index, name)) or lines.get((index, ""), 0), index, message)
            for index, name, message in self._errors
        )
        report = [
            f"{self._name}{f':{line}' if line else ''}: {self._format_label(index)}{message}"
            for line, index, message in errors[:MAX_REPORTED_ERRORS]
        ]
        if len(errors) > MAX_REPORTED_ERRORS:
            report.append(f"There are {len(errors) - MAX_REPORTED_ERRORS} more errors.")
        raise CorralError(ErrorCode.INVALID_REQUEST, "\n".join([*report, "Nothing was started."]))

    def _locate_options(self) -> dict[tuple[int, str], int]:
        return _find_lines(self._content.decode("utf-8-sig"))

    def _make_error(self, message: str) -> CorralError:
        return CorralError(ErrorCode.INVALID_REQUEST, f"{self._name}: {message}.")

    def _format_label(self, table_index: int) -> str:
        if table_index < 0:
            return "[defaults]: " if table_index == DEFAULTS else ""
        return f"task {self.tables['task'][table_index].get('id', table_index + 1)!r:.80}: "


def _find_lines(text: str) -> dict[tuple[int, str], int]:
    """Map a table index and an option name to a line. The name "" is the table itself."""
    try:
        root: Any = toml_rs.load_with_metadata(text).meta["nodes"]
    except toml_rs.TOMLDecodeError:
        return {}  # its limits on numbers and nesting are lower than tomllib's
    tables = {TOP_LEVEL: root, DEFAULTS: root.get("defaults", {})}
    if isinstance(tasks := root.get("task", {}).get("value"), list):
        tables |= enumerate(tasks)
    lines = {}
    for index, table in tables.items():
        if index != TOP_LEVEL:
            lines[index, ""] = _get_first_line(table)
        children = table["value"] if _has_position(table) else table
        for name, node in children.items() if isinstance(children, dict) else ():
            lines[index, name.replace("-", "_")] = _get_first_line(node)
    return lines


def _has_position(node: dict[str, Any]) -> bool:
    """A table from a [header] or a dotted key has none: its node is a dict of its children."""
    return isinstance(node.get("key_line") or node.get("value_line"), int | tuple)


def _get_first_line(node: dict[str, Any]) -> int:
    if not _has_position(node):
        return min(filter(None, map(_get_first_line, node.values())), default=0)
    line: int | tuple[int, int] = node.get("key_line") or node["value_line"]
    return line[0] if isinstance(line, tuple) else line
