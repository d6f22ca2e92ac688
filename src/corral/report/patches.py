"""Splits a patch from git into files and lines, and cuts it to a size."""

import codecs
import re

from corral.report.limits import MAX_DIFF_FILES, MAX_DIFF_LINE_CHARS
from corral.report.model import DiffLine, FileDiff, TaskDiff

_FILE_HEADER = re.compile(r"^diff --git (.*)\n", re.MULTILINE)
_HUNK_HEADER = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")
_REMARK_BY_HEADER = {
    "new file mode": "new",
    "deleted file mode": "deleted",
    "new mode": "mode changed",
    "GIT binary patch": "binary",
}


def parse_patch(patch: str, max_lines: int) -> TaskDiff:
    """Short files get their lines first, so that one generated file does not displace the rest."""
    parts = _FILE_HEADER.split(patch)
    bodies = parts[2::2]
    files = [FileDiff(path=_parse_path(names)) for names in parts[1::2]]
    remaining_count = max_lines
    for index in sorted(range(len(files)), key=lambda index: len(bodies[index])):
        _parse_file(files[index], bodies[index], remaining_count * (index < MAX_DIFF_FILES))
        remaining_count -= len(files[index].lines)
    shown_files = files[: min(MAX_DIFF_FILES, max_lines)]
    return TaskDiff(
        files=shown_files,
        file_count=len(files),
        added_line_count=sum(file.added_line_count for file in files),
        deleted_line_count=sum(file.deleted_line_count for file in files),
        is_cut=len(shown_files) < len(files) or any(file.omitted_line_count for file in files),
    )


def _parse_path(names: str) -> str:
    """`names` is `a/PATH b/PATH`, as renames are not detected. git may quote each, as C does."""
    name = names[: len(names) // 2]
    if name.startswith('"'):
        name = codecs.escape_decode(name[1:-1].encode())[0].decode(errors="replace")
    return name.removeprefix("a/")


def _parse_file(file: FileDiff, body: str, max_lines: int) -> None:
    header, separator, hunks = body.partition("\n@@ ")
    file.remarks = [
        text for name, text in _REMARK_BY_HEADER.items() if f"\n{name}" in f"\n{header}"
    ]
    if not separator:
        return
    file.added_line_count, file.deleted_line_count = hunks.count("\n+"), hunks.count("\n-")
    lines = f"@@ {hunks}".removesuffix("\n").split("\n", max_lines)
    if len(lines) > max_lines:
        file.omitted_line_count = lines.pop().count("\n") + 1
    old_number = new_number = 0
    for line in lines:
        sign, text = line[:1] or " ", line[1:]  # diff.suppressBlankEmpty omits the space
        if len(text) > MAX_DIFF_LINE_CHARS:
            omitted_count = len(text) - MAX_DIFF_LINE_CHARS
            text = f"{text[:MAX_DIFF_LINE_CHARS]} [Cut: {omitted_count:,} more characters.]"
        if match := _HUNK_HEADER.match(line):
            old_number, new_number = map(int, match.groups())
        if sign in "+- ":
            file.lines.append(DiffLine(sign, text, old_number if sign == "-" else new_number))
            old_number, new_number = old_number + (sign != "+"), new_number + (sign != "-")
        else:
            file.lines.append(DiffLine(sign, text))
