"""Identifies the caller of this server from its ancestor processes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from corral.protocol.sandboxed_delegation import ADDED_PREFIX, INHERITED_PREFIX

_IDENTITY_VARIABLES = (b"CORRAL_AGENT", b"CORRAL_KEEPER")


def adopt_environment(agent_id: str | None) -> None:
    """Restore the caller's environment, because some agents pass only a few variables to a server.

    With `agent_id` (from `--delegate`), restore all variables, which the children need to log in.
    Otherwise restore only those that identify the calling agent.
    """
    environments = [
        env for env in map(_read_environment, _iter_ancestor_pids()) if b"CORRAL_KEEPER" in env
    ]
    keeper = environments[0][b"CORRAL_KEEPER"] if environments else None
    outermost = [env for env in environments if env[b"CORRAL_KEEPER"] == keeper][-1:]
    for environment in outermost:
        os.environb.update(
            {
                name: value
                for name, value in environment.items()
                if agent_id or name in _IDENTITY_VARIABLES
            }
        )
    if agent_id:
        os.environ["CORRAL_AGENT"] = agent_id


def adopt_prefixed_environment() -> dict[str, str]:
    """Switch to the environment of a sandboxed agent's caller. Return its `--env` variables."""
    inherited, added = (
        {
            name.removeprefix(prefix): value
            for name, value in os.environ.items()
            if name.startswith(prefix)
        }
        for prefix in (INHERITED_PREFIX, ADDED_PREFIX)
    )
    os.environ.clear()
    os.environ.update(inherited)
    return added


def get_parent_process_identity() -> str:
    """Return an id of the parent process, which stays the same if it restarts this server."""
    pid = os.getppid()
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{boot_id} {pid} {_read_stat_fields(pid)[19] if pid else ''}"


def _iter_ancestor_pids() -> Iterator[int]:
    pid = os.getpid()
    with suppress(OSError):
        while pid:
            yield pid
            pid = int(_read_stat_fields(pid)[1])


def _read_stat_fields(pid: int) -> list[str]:
    """Return the fields after the command name: 1 is the parent's pid, and 19 the start time."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()


def _read_environment(pid: int) -> dict[bytes, bytes]:
    try:
        entries = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
    except OSError:
        return {}
    return {name: value for name, _, value in (entry.partition(b"=") for entry in entries) if name}
