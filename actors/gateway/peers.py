"""Identifies the agent behind a local connection, from the kernel's credentials of its peer."""

from pathlib import Path

import zmq

from corral.protocol.ancestry import find_agent_id

MAX_CACHED_CONNECTIONS = 4096


class PeerAgents:
    def __init__(self, keepers_directory: Path) -> None:
        self._keepers_directory = keepers_directory
        self._agent_ids: dict[bytes, str | None] = {}  # by routing id

    def get_agent_id(self, routing_id: bytes, frame: zmq.Frame) -> str | None:
        """The result is cached for the connection, because a process never leaves its tree."""
        if routing_id not in self._agent_ids:
            if len(self._agent_ids) >= MAX_CACHED_CONNECTIONS:
                del self._agent_ids[next(iter(self._agent_ids))]
            pid = int(str(frame["Peer-Address"]).rpartition(":")[2])  # HOST:UID:GID:PID
            self._agent_ids[routing_id] = find_agent_id(pid, self._keepers_directory)
        return self._agent_ids[routing_id]
