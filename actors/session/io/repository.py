"""The steps before and after a sandboxed turn, which synchronize its private repository."""

import contextlib
import os
import time
from pathlib import Path

import msgspec

from corral.actors.keeper.sandbox.git import layout, mounts, settings_marker, transfer
from corral.actors.session.check_messages import CheckFinished, RunCheck
from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.requests import CallerEnvironment
from corral.protocol.storage.home import Home
from corral.protocol.storage.records import make_failure


def import_refs(request: RunCheck, home: Home) -> CheckFinished:
    started_at = time.time()
    try:
        current = transfer.synchronize(home.repositories, request.cwd, _read_environ(request, home))
        stamp = mounts.compute_protection_stamp(home, current) if current else ""
        root = Path(layout.find_root(request.cwd))
        settings_marker.record_start(layout.get_directory(home.repositories, root))
    except OSError as error:
        message = f"Cannot prepare the sandbox's git repository. {error}."
        return CheckFinished(request.number, make_failure(ErrorCode.SANDBOX_UNAVAILABLE, message))
    notes = tuple(transfer.list_events(current, started_at))
    return CheckFinished(request.number, notes=notes, protection_stamp=stamp)


def export_commits(request: RunCheck, home: Home) -> CheckFinished:
    try:
        notes = transfer.finish_turn(home.repositories, request.cwd, request.prompted_at)
    except OSError as error:
        message = f"Cannot bring git's changes out of the sandbox. {error}."
        return CheckFinished(request.number, make_failure(ErrorCode.WORKSPACE_FAILED, message))
    return CheckFinished(request.number, notes=tuple(notes))


def _read_environ(request: RunCheck, home: Home) -> dict[str, str] | None:
    """The file is gone if a process was launched for an earlier turn of the phase."""
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        content = (home.callers / request.caller).read_bytes()
        entries = os.fsdecode(msgspec.json.decode(content, type=CallerEnvironment).environ)
        return dict(entry.split("=", 1) for entry in entries.split("\0") if "=" in entry)
    return None
