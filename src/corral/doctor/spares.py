"""Reports the spare worktrees of each repository, and the preparations that have failed."""

import sqlite3
import time
from itertools import groupby

from rich.filesize import decimal

from corral.actors.journal import spares
from corral.doctor.findings import Finding
from corral.protocol.messages.spares import StoredSpare

MAX_FAILURE_AGE_S = 86400  # only a later preparation replaces a failure, and there may be none


def check_spares(db: sqlite3.Connection) -> list[Finding]:
    unclaimed = [stored for stored in spares.list_spares(db) if not stored.is_claimed]
    findings = [
        Finding("spares", "ok", f"{source}: {_format_pool(list(pool))}", source)
        for source, pool in groupby(sorted(unclaimed, key=_get_source), _get_source)
    ]
    for spare in spares.list_failures(db, since=time.time() - MAX_FAILURE_AGE_S):
        message = (
            f"A spare worktree of {spare.source} could not be prepared. "
            f"Correct its corral.toml, or set `spares = 0` there. The error: {spare.error}"
        )
        findings.append(Finding("spares", "warning", message, spare.source))
    return findings


def _get_source(stored: StoredSpare) -> str:
    return stored.spare.source


def _format_pool(pool: list[StoredSpare]) -> str:
    usable = [stored for stored in pool if not (stored.is_abandoned or stored.is_removing)]
    ready_count = sum(stored.is_ready for stored in usable)
    return (
        f"{ready_count} ready, {len(usable) - ready_count} in preparation, "
        f"{len(pool) - len(usable)} to be removed, "
        f"{decimal(sum(stored.spare.size for stored in pool))}"
    )
