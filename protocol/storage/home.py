"""The paths of one daemon's files. Only the owner can read anything under `state`."""

import os
from pathlib import Path

lazy import platformdirs

from corral.protocol.api.errors import CorralError, ErrorCode


class Home:
    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        root = root or os.environ.get("CORRAL_HOME")
        self.root = Path(root).expanduser().resolve() if root else None
        if self.root:
            self.config = self.root / "config.toml"
            self.state = self.root / "state"
            data_directory = self.root
        else:
            self.config = platformdirs.user_config_path("corral") / "config.toml"
            self.state = platformdirs.user_state_path("corral").resolve()
            data_directory = platformdirs.user_data_path("corral").resolve()
        # Beside `state`, not in it: these two hold work that exists nowhere else.
        self.worktrees = data_directory / "worktrees"
        self.archives = data_directory / "archives"
        self.journal = self.state / "journal.sqlite3"
        self.log = self.state / "daemon.log"
        self.agents = self.state / "agents"  # event logs and checkpoints
        self.keepers = self.state / "keepers"  # a directory for each process tree
        self.callers = self.state / "callers"  # environments, until their last launch
        self.sandboxes = self.state / "sandboxes"  # the private /tmp and home directory of each
        self.repositories = self.state / "repositories"  # the private git repositories of sandboxes
        self.conversations = self.state / "conversations"  # what sandboxed agents save
        self.env_digest_key = self.state / "env-digest.key"
        self.notifications = self.state / "notices"  # pending notifications for hooks
        self.traces = self.state / "traces"
        self.trash = self.state / "trash"  # what `gc` is about to delete
        self.scratch = self.state / "scratch"
        self.hub = self.state / "hub"  # keys
        self.hub_members = self.hub / "members.json"  # if this home is a hub
        self.hub_membership = self.hub / "membership.json"  # if it has joined one
        self.run = self.state / "run"  # sockets and locks
        self.daemon_lock = self.run / "daemon.lock"  # flocked by every daemon process
        self.start_lock = self.run / "start.lock"  # flocked by the client that starts the daemon
        self.processes = self.run / "processes.json"  # [{"role", "pid"}], valid while locked

    def create(self) -> None:
        directories = (self.root, self.state, self.run, self.agents, self.keepers, self.callers)
        try:
            for directory in filter(None, directories):
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.state.chmod(0o700)
        except OSError as error:
            raise CorralError(
                ErrorCode.INVALID_CONFIG,
                f"Cannot store state in {error.filename}: {error.strerror}. "
                "Set CORRAL_HOME to a directory that you own.",
            ) from None

    def get_event_log_path(self, agent_id: str) -> Path:
        return self.agents / agent_id / "events.v1.jsonl"
