"""Checks of the home: its permissions and its disk space."""

import os
import shlex
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from rich.filesize import decimal

from corral.actors.workspace.jobs.filesystem import measure_size
from corral.doctor.findings import Finding
from corral.protocol.config.file import Config
from corral.protocol.storage.home import Home

WARNING_FREE_BYTES = 1 << 30
FAILURE_FREE_BYTES = 8 << 20


def check_permissions(home: Home) -> list[Finding]:
    directories = (home.state, home.worktrees, home.archives)
    # All three may have the same inaccessible parent, which is reported once.
    directory_findings = dict.fromkeys(filter(None, map(_check_directory, directories)))
    findings = [*directory_findings, *_check_config_permissions(home.config)]
    return findings or [Finding("permissions", "ok", f"only you can access {home.state}")]


def _check_directory(directory: Path) -> Finding | None:
    existing = _find_existing_ancestor(directory)
    metadata, quoted_path = existing.stat(), shlex.quote(str(existing))
    if not (existing.is_dir() and os.access(existing, os.R_OK | os.W_OK | os.X_OK)):
        message = f"{existing} is not a directory that you can write to. Set CORRAL_HOME to one."
        return Finding("permissions", "failure", message, str(existing))
    if existing == directory and metadata.st_uid != os.geteuid():
        message = f"{directory} belongs to another user. Run as that user, or set CORRAL_HOME."
        return Finding("permissions", "failure", message, str(directory))
    if existing == directory and metadata.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        message = f"Other users can access {directory}."
        return Finding(
            "permissions", "warning", message, str(directory), (f"chmod 700 {quoted_path}",)
        )
    return None


def _check_config_permissions(path: Path) -> Iterator[Finding]:
    if os.path.isfile(path) and path.stat().st_mode & stat.S_IWOTH:
        message = f"Anyone can change {path}, and with it the commands that corral runs."
        command = f"chmod o-w {shlex.quote(str(path))}"
        yield Finding("permissions", "failure", message, str(path), (command,))


def check_disk(home: Home, config: Config) -> Iterator[Finding]:
    directories = map(_find_existing_ancestor, (home.worktrees, home.state))
    for directory in {directory.stat().st_dev: directory for directory in directories}.values():
        free_bytes = shutil.disk_usage(directory).free
        message = f"{decimal(free_bytes)} are free in {directory}"
        if free_bytes >= WARNING_FREE_BYTES:
            yield Finding("disk", "ok", message, str(directory))
        elif free_bytes >= FAILURE_FREE_BYTES:
            yield Finding("disk", "warning", f"Only {message}.", str(directory), ("corral gc",))
        else:
            message = f"Only {message}, so new work may be refused. Free some space."
            yield Finding("disk", "failure", message, str(directory), ("corral gc",))
    ancestors = map(_find_existing_ancestor, (home.worktrees, home.archives))
    if len({path.stat().st_dev for path in ancestors}) > 1:
        message = f"Nothing can be archived: put {home.archives} on the worktrees' file system."
        yield Finding("disk", "failure", message, str(home.archives))
    if os.access(home.state, os.R_OK):
        yield Finding("disk", "ok", _format_disk_usage(home, config))


def _format_disk_usage(home: Home, config: Config) -> str:
    journal_bytes = sum(map(measure_size, home.state.glob(f"{home.journal.name}*")))
    worktree_count, archive_count = (
        len(list(path.glob("*"))) for path in (home.worktrees, home.archives)
    )
    return (
        f"journal {decimal(journal_bytes)}, "
        f"event logs {decimal(measure_size(home.agents))} of {config.log_mib:g} MiB, "
        f"traces {decimal(measure_size(home.traces))} of {config.trace_mib:g} MiB, "
        f"worktrees {worktree_count}, archives {archive_count}"
    )


def _find_existing_ancestor(path: Path) -> Path:
    return next(directory for directory in (path, *path.parents) if os.path.exists(directory))
