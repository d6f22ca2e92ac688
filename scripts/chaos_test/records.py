"""The logs of clients, agents and faults. Times are CLOCK_MONOTONIC, which processes share."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.results import Operation

Action = Literal[
    "run",
    "create",
    "send",
    "interrupt",
    "stop",
    "archive",
    "cancel",
    "inspect",
    "wait",
    "logs",
    "resolve",
    "workspace_create",
    "workspace_archive",
    "workspace_restore",
    "merge",
    "gc",
    "daemon_restart",
    "daemon_stop",
]
WORK_ACTIONS = ("run", "create", "send")
CONTROL_ACTIONS = ("interrupt", "stop", "archive")
WORKSPACE_ACTIONS = ("workspace_create", "workspace_archive", "workspace_restore")
KEYED_ACTIONS = (*WORK_ACTIONS, *CONTROL_ACTIONS, *WORKSPACE_ACTIONS, "merge")
FileKind = Literal["untracked", "ignored", "staged", "modified"]
# Only these have outages, so that their pauses delay no other request.
PRIMARY_PROVIDER, FALLBACK_PROVIDER = OUTAGE_PROVIDERS = ("primary", "fallback")
TurnOutage = Literal["none", "before_output", "after_output"]
FaultKind = Literal[
    "kill", "pause", "resume", "keeper_kill", "disk_fill", "disk_free", "runtime_file_removal"
]


class Script(Struct, frozen=True):
    """A prompt that scripts the agent's turn. `name` is unique to one message."""

    name: str
    chunks: tuple[str, ...]  # the answer
    pause_s: float = 0  # before each chunk
    ignores_stop: bool = False  # ignore session/cancel, SIGTERM and EOF on stdin
    forks_child: bool = False  # fork a detached child
    commands: tuple[tuple[str, ...], ...] = ()  # commands to run and wait for first
    file_kind: FileKind = "untracked"  # of the uncommitted change, in a worktree
    outages: tuple[TurnOutage, ...] = ()  # for each of the first turns


class Request(Struct, frozen=True, omit_defaults=True):
    action: Action
    key: str = ""
    agent: str = ""
    script: Script | None = None
    options: dict[str, Any] = {}
    workspace: str = ""
    first_key: str = ""  # for an alias: the first key with its message ID or creation key
    setup_s: float = 0  # how long the setup of its new worktree takes

    @property
    def has_follow_ups(self) -> bool:
        return "verify" in self.options or bool(self.script and self.script.outages)


class RequestEntry(Struct, frozen=True, tag=True):
    call_id: str
    time: float
    request: Request
    is_killable: bool = False  # the client may be killed before the response


class ResponseEntry(Struct, frozen=True, tag=True, omit_defaults=True):
    call_id: str
    time: float
    operation: Operation | None = None
    rejection: ErrorInfo | None = None
    live_processes: tuple[str, ...] = ()  # agent processes in /proc after the response
    seqs: tuple[int, ...] = ()  # of the events that the call read
    streamed_text: str | None = None  # their text, if it followed a turn
    worktree_exists: bool = False  # for the operation's workspace, after the response


class AgentAction(Struct, frozen=True):
    """`name` is the key of a launch or setup, the name of a script, or the process that forked."""

    kind: Literal[
        "started",
        "overlapped",
        "prompted",
        "followed_up",
        "orphaned",
        "outage",
        "check_failed",
        "check_passed",
        "answered",
        "forked",
        "wrote",
        "setup_started",
        "setup_ended",
    ]
    name: str
    agent: str
    process: str  # PID@START_TICKS
    time: float
    keeper: str = ""  # the name of the keeper's directory
    path: str = ""  # the file that was written, or else the working directory


class Fault(Struct, frozen=True):
    kind: FaultKind
    home: str
    time: float
    target: str = ""  # a role, a keeper's directory or a file


class Log[T]:
    """A JSON Lines file with concurrent writers, which may be killed during a write."""

    def __init__(self, path: Path, entry_type: Any) -> None:
        self._path = path
        self._decoder: msgspec.json.Decoder[T] = msgspec.json.Decoder(entry_type)
        self._offset = 0

    def append(self, entry: T) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(b"\n%b\n" % msgspec.json.encode(entry))  # the leading \n ends a partial line

    def read_new_entries(self) -> list[T]:
        """Return the entries appended since the previous call."""
        with self._path.open("a+b") as file:
            file.seek(self._offset)
            whole_lines = file.read().rpartition(b"\n")[0]
        self._offset += len(whole_lines)
        entries = []
        for line in whole_lines.split(b"\n"):
            with suppress(msgspec.DecodeError):
                entries.append(msgspec.json.decode(line, type=msgspec.Raw))
        return [self._decoder.decode(entry) for entry in entries]


def open_client_log(root: Path) -> Log[RequestEntry | ResponseEntry]:
    return Log(root / "clients.jsonl", RequestEntry | ResponseEntry)


def open_agent_log(root: Path) -> Log[AgentAction]:
    return Log(root / "agents.jsonl", AgentAction)


def open_fault_log(root: Path) -> Log[Fault]:
    return Log(root / "faults.jsonl", Fault)
