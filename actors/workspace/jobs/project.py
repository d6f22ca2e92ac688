"""Reading a repository's corral.toml."""

import contextlib
import os
from collections.abc import Iterator

from corral.actors.workspace.jobs.interface import INVALID_CONFIG, MAX_SPARES, JobError
from corral.protocol.config.toml_parse import parse_toml
lazy from corral.protocol.config.durations import parse_duration

MAX_BYTES = 32 << 10
_KEYS_BY_TABLE = {
    "worktree": ("copy", "setup", "teardown", "spares", "setup_inputs"),
    "merge": ("verify", "timeout"),
}


class WorktreeSettings:
    """The table `[worktree]`."""

    def __init__(self, table: dict[str, object]) -> None:
        self.copy = _parse_patterns(table, "copy")
        self.setup_inputs = _parse_patterns(table, "setup_inputs")
        self.setup = _build_script(_parse_strings(table, "worktree", "setup"))
        self.teardown = _build_script(_parse_strings(table, "worktree", "teardown"))
        self.allows_spares = table.get("spares") != 0  # those of a batch need no setting
        spare_count = table.get("spares", 0)
        if type(spare_count) is not int or not 0 <= spare_count <= MAX_SPARES:
            raise ValueError(f"worktree.spares must be a whole number from 0 to {MAX_SPARES}")
        self.spare_count = spare_count


def read_settings(path: str) -> WorktreeSettings:
    with _report_errors(path):
        return WorktreeSettings(_read_table(path, "worktree"))


def read_merge_check(path: str) -> str | None:
    with _report_errors(path):
        commands = _parse_strings(_read_table(path, "merge"), "merge", "verify")
    script = _build_script(commands)
    return f"set -e\n{script}" if len(commands) > 1 else script or None


def read_merge_timeout(path: str) -> float | None:
    """Return seconds."""
    with _report_errors(path):
        texts = _parse_strings(_read_table(path, "merge"), "merge", "timeout")
        if not texts:
            return None
        if len(texts) > 1 or not 0 < (timeout_s := parse_duration(texts[0])) < float("inf"):
            raise ValueError('merge.timeout must be one duration above 0, such as "2h"')
        return timeout_s


@contextlib.contextmanager
def _report_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise JobError(
            INVALID_CONFIG, f"{path}: {error}. Correct the file and try again."
        ) from None


def _read_table(path: str, name: str) -> dict[str, object]:
    """Check the keys of all tables, and return the table `name`."""
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 10} KiB")
    document = parse_toml(content)
    _check_keys(document, tuple(_KEYS_BY_TABLE), "the file")
    for table_name, table in document.items():
        _check_keys(table, _KEYS_BY_TABLE[table_name], f"[{table_name}]")
    return dict(document.get(name, {}))


def _check_keys(table: object, known_keys: tuple[str, ...], name: str) -> None:
    if not isinstance(table, dict):
        raise TypeError(f"{name} must be one table")
    for key in table.keys() - known_keys:
        raise ValueError(f"{name} has the unknown key {key!r}; it may have {', '.join(known_keys)}")


def _parse_strings(table: dict[str, object], table_name: str, key: str) -> list[str]:
    value = table.get(key, [])
    values = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) and "\0" not in item for item in values):
        raise ValueError(f"{table_name}.{key} must be a string, or a list of strings")
    return [item for item in map(str, values) if item.strip()]


def _parse_patterns(table: dict[str, object], key: str) -> list[str]:
    return [_normalize_pattern(pattern, key) for pattern in _parse_strings(table, "worktree", key)]


def _normalize_pattern(pattern: str, key: str) -> str:
    path = os.path.normpath(pattern)
    if os.path.isabs(path) or path.split("/")[0] in (".", "..", ".git"):
        raise ValueError(
            f"worktree.{key} has {pattern!r}, which is not a path below the repository"
        )
    return path


def _build_script(commands: list[str]) -> str:
    """In a list, each command has a shell of its own, and the first that fails ends the script."""
    if len(commands) == 1:
        return commands[0]
    return "\n".join(f"(\n{command}\n)" for command in commands)
