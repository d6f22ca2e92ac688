"""Finds the other agents that could write during a turn.

It reads their checkpoints, which survive a crash, and cost their turns no further write.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from corral.actors.session.io.checkpoint_file import read_state
from corral.actors.session.state import WriteAccess, decode_state
from corral.protocol.messages.base import get_session_address
from corral.protocol.messages.keepers import get_owner_address


def list_foreign_directories(
    agents_directory: Path, keepers_directory: Path, agent_id: str, since: float
) -> Iterator[str]:
    """Yield where agents could write after `since`, except `agent_id` and its descendants."""
    accesses = dict(_read_accesses(agents_directory, keepers_directory, since))
    own_access = accesses.pop(agent_id, None)
    own_keys = {own_access.key} if own_access else set()
    while child_ids := [id for id, access in accesses.items() if access.parent in own_keys]:
        own_keys.update(accesses.pop(child_id).key for child_id in child_ids)
    for access in accesses.values():
        yield from access.directories


def _read_accesses(
    agents_directory: Path, keepers_directory: Path, since: float
) -> Iterator[tuple[str, WriteAccess]]:
    keeper_owners = set(map(get_owner_address, os.listdir(keepers_directory)))
    for directory in agents_directory.iterdir():
        # A silent process changes no checkpoint.
        is_running = get_session_address(directory.name) in keeper_owners
        if encoded := read_state(directory, modified_since=0 if is_running else since):
            with suppress(msgspec.DecodeError):  # its session reports that
                state = decode_state(encoded)
                access = state.find_write_access(None) or state.write_access
                if access and (access.ended_at is None or access.ended_at >= since):
                    yield directory.name, access
