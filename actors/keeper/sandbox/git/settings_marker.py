"""The marker that tells which of a root's agent settings sandboxed work may have written.

A mount cannot protect a missing `opencode.json`, nor the settings of every subdirectory. Their
ctime, which no process can set, is compared with the start of the first sandbox instead.

The marker has one JSON object on each line, with one of the fields of `SettingsMarker`. Lines are
only appended, so concurrent writers need no lock.
"""

import dataclasses
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from corral.protocol.config.settings_paths import is_agent_settings_path

_NAME = "unreviewed-settings"


@dataclasses.dataclass(frozen=True)
class SettingsMarker:
    path: Path
    since_ns: int
    protected: set[str]  # read-only in every sandbox. Relative to the root, as is `committed`
    committed: set[str]  # or staged. git can store what is not in the working tree


def read_marker(directory: Path) -> SettingsMarker | None:
    """`directory` is the root's, in `Home.repositories`."""
    if not (path := directory / _NAME).exists():
        return None
    entries = _read_entries(path)
    protected = [set(entry["protected"]) for entry in entries if "protected" in entry]
    return SettingsMarker(
        path,
        min((entry["since_ns"] for entry in entries if "since_ns" in entry), default=0),
        set.intersection(*protected) if protected else set(),
        {name for entry in entries for name in entry.get("committed", ())},
    )


def record_start(directory: Path) -> None:
    """Call this before each turn too: the user may have deleted the marker of a kept agent."""
    if directory.exists() and not (directory / _NAME).exists():
        _append_entry(directory, {"since_ns": time.time_ns()})


def record_protected(directory: Path, paths: list[str]) -> None:
    record_start(directory)
    _append_entry(directory, {"protected": paths})


def record_committed(directory: Path, paths: Iterable[str]) -> None:
    if settings_paths := sorted(filter(is_agent_settings_path, paths)):
        record_start(directory)
        _append_entry(directory, {"committed": settings_paths})


def _append_entry(directory: Path, entry: dict[str, Any]) -> None:
    with (directory / _NAME).open("ab", buffering=0) as file:
        if entry not in _read_entries(directory / _NAME):
            file.write(json.dumps(entry).encode() + b"\n")


def _read_entries(path: Path) -> list[dict[str, Any]]:
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    except ValueError:  # a power failure has damaged it, so no setting is trusted
        return []
