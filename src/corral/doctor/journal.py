"""Checks of the journal. They read its file directly, so they need no daemon."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec

from corral.actors.journal import listings, schema
from corral.doctor.findings import Finding, build_resolve_commands
from corral.doctor.spares import check_spares
from corral.protocol.api.errors import CorralError
from corral.protocol.api.requests import ListOperations
from corral.protocol.api.results import Operation


def check_journal(path: Path, is_daemon_running: bool) -> Iterator[Finding]:
    if not os.path.exists(path):
        yield Finding("journal", "ok", "none yet")
        return
    try:
        with contextlib.closing(schema.open_read_only(path)) as db:
            version = schema.check_version(db, path, "integrity")
            unsettled = list(listings.list_operations(db, ListOperations(0))) if version else []
            spare_findings = check_spares(db) if version == len(schema.MIGRATIONS) else []
    except msgspec.DecodeError as error:
        problem = sqlite3.DatabaseError(f"a record is unreadable: {error}")
        yield Finding("journal", "failure", schema.convert_error(problem, path).message, str(path))
    except CorralError as error:
        yield Finding("journal", "failure", error.message, str(path))
    except sqlite3.OperationalError as error:
        yield Finding("journal", "failure", f"Cannot read {path}: {error}.", str(path))
    except sqlite3.Error as error:
        yield Finding("journal", "failure", schema.convert_error(error, path).message, str(path))
    else:
        yield Finding("journal", "ok", "every page and index is intact", str(path))
        yield from _report_unsettled(unsettled, is_daemon_running)
        yield from spare_findings


def _report_unsettled(unsettled: list[Operation], is_daemon_running: bool) -> Iterator[Finding]:
    for operation in unsettled:
        if operation.outcome == "unknown":
            advice = f" Inspect {operation.cwd}, then resolve it." if operation.cwd else ""
            message = f"The outcome of {operation.key!r} is unknown.{advice}"
            yield Finding(
                "unknown", "warning", message, operation.key, build_resolve_commands(operation.key)
            )
    pending_count = sum(operation.outcome == "pending" for operation in unsettled)
    if pending_count and not is_daemon_running:
        message = f"Operations that wait for the daemon, and may be quarantined: {pending_count}."
        yield Finding("pending", "warning", message, commands=("corral daemon start",))
