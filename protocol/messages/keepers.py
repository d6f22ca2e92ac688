"""Messages between a state machine that owns a process tree and the KEEPERS I/O actor.

`process` identifies one tree: the owner's address with `-` for `/`, then `-` and a number, as in
`session-4f2a-1`. Replies go to that owner. All commands are idempotent, and are ignored after
TreeExited.
"""

from typing import Literal

from msgspec import Struct, field

from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.results import Containment, Resources, StopLevel
from corral.protocol.messages.base import Message
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import GracePeriods, Sandbox

MAX_LINE_BYTES = 64 << 20
# In "marked" output these two bytes, which are invalid in UTF-8, select the stream that follows.
STDERR_MARK, STDOUT_MARK = b"\xfe", b"\xff"
# In stdout, both marks and ESCAPE are escaped. A version 1 keeper replaces each with 0xFD.
ESCAPE = b"\xfd"
STDOUT_ESCAPES = ((ESCAPE, b"\xfd0"), (STDERR_MARK, b"\xfd1"), (STDOUT_MARK, b"\xfd2"))


def make_process_name(owner: str, number: int) -> str:
    return f"{owner.replace('/', '-')}-{number}"


def get_process_number(process: str) -> int:
    number = process.rpartition("-")[2]
    return int(number) if number.isdecimal() else 0


def get_owner_address(process: str) -> str:
    return process.rpartition("-")[0].replace("-", "/", 1)


class Keeper(Struct, frozen=True):
    """Identifies a keeper despite pid reuse, and locates its orphans."""

    pid: int
    start_ticks: int
    boot: Unredacted[str]
    containment: Containment
    cgroup: str | None = None


class Spawn(Message, frozen=True, tag="Spawn"):
    """Request a keeper. It runs nothing until Start, and exits if the daemon exits first."""

    process: str
    raw: bool = False  # send its output as it comes, rather than in whole lines


class Spawned(Message, frozen=True, tag="Spawned"):
    process: Unredacted[str]
    keeper: Keeper


class Confinement(Struct, frozen=True, omit_defaults=True):
    """The sandbox of one command."""

    sandbox: Sandbox
    # Commands with the same name share their private /tmp and home directory. An agent's is its id.
    name: Unredacted[str]
    workspace: Unredacted[str]  # a directory in the workspace
    add_dir: tuple[str, ...] = ()
    # If set, the sandbox has a socket whose connections each start this command outside it.
    delegation_command: tuple[str, ...] = ()
    session_id: Unredacted[str | None] = None  # a saved conversation to copy in, if it is missing


class Start(Message, frozen=True, tag="Start"):
    """Run the command at most once. The reply is TreeStatus, or TreeExited if the launch fails."""

    process: Unredacted[str]
    # The provider's configured command precedes `arguments`, and its `env` applies.
    provider: Unredacted[str | None]
    arguments: tuple[str, ...]
    cwd: Unredacted[str]
    caller: Unredacted[str]  # the name of a CallerEnvironment file in Home.callers
    variables: dict[str, str | None]  # applied last; None removes the variable
    grace_periods: GracePeriods = field(name="graces")
    # "tail": stderr's tail goes in TreeExited. "merged": stderr shares stdout's pipe. "marked": as
    # "tail", and stderr is also inserted in the output, between marks.
    stderr: Literal["tail", "merged", "marked"] = "tail"
    only: tuple[str, ...] | None = None  # inherit no other variables
    # A running tree, whose environment replaces the caller's.
    environment_source: str | None = field(default=None, name="beside")
    pin: bool = False  # run the program by its real path, and reply with Pinned
    untrusted: bool = False  # an agent's environment must not name files of its worktree
    required_variables: tuple[str, ...] = ()  # `--mcp-config` uses them
    confinement: Confinement | None = None
    add_dir: tuple[str, ...] = ()  # an agent may load their settings, as it does those of `cwd`


class Pinned(Message, frozen=True, tag="Pinned"):
    """The stamps of a command's program and script files, taken just before the launch."""

    process: Unredacted[str]
    stamps: dict[str, str]


class CheckPinnedFiles(Message, frozen=True, tag="Recheck"):
    pinned: Pinned


class PinnedFilesChecked(Message, frozen=True, tag="Rechecked"):
    process: Unredacted[str]
    unchanged: bool


class Adopt(Message, frozen=True, tag="Adopt"):
    """Reconnect after a restart. Output from `offset` follows, then TreeStatus or TreeExited."""

    process: str
    keeper: Keeper
    offset: int
    raw: bool = False


class Write(Message, frozen=True, tag="Write"):
    """Write to stdin. `number` counts from 1, and only the next in sequence is accepted.

    A write with `begins_turn` is rejected once the tree is stopping or the command has exited.
    """

    process: str
    number: int
    data: bytes
    begins_turn: bool = False


class CloseInput(Message, frozen=True, tag="CloseInput"):
    """Close stdin after the accepted writes."""

    process: str


class Limit(Message, frozen=True, tag="Limit"):
    """Replace the times at which the keeper stops the tree. Ignored after an expiry."""

    process: str
    deadline: float | None
    lease_until: float | None
    grace_periods: GracePeriods = field(name="graces")


class Monitor(Message, frozen=True, tag="Monitor", omit_defaults=True):
    """Report the tree's use in ResourcesMeasured, and replace its resource limits."""

    process: Unredacted[str]
    max_memory: int | None = None
    max_processes: int | None = None
    # Between turns only the limits apply. The peak begins anew after that.
    is_idle: bool = False
    # The pid and start_ticks of keepers whose trees also count for the limits and the peak.
    peers: tuple[tuple[int, int], ...] = ()


class Terminate(Message, frozen=True, tag="Terminate"):
    """Start the stop escalation at `stop_level`. A lower level never replaces a higher one."""

    process: str
    stop_level: StopLevel = field(name="rung")
    grace_periods: GracePeriods = field(name="graces")


class AckOutput(Message, frozen=True, tag="Kept"):
    """The owner will never adopt from before this offset, so the spool may reuse the space."""

    process: str
    offset: int


class ListProcesses(Message, frozen=True, tag="Census"):
    """List the live processes that started after `since`, excluding the command itself."""

    process: str
    since: float


class ProcessesListed(Message, frozen=True, tag="Counted"):
    process: Unredacted[str]
    pids: tuple[int, ...]


class Discard(Message, frozen=True, tag="Discard"):
    """Delete a tree's files. A tree that is still running is killed first."""

    process: str


class TreeFound(Message, frozen=True, tag="Found"):
    """Sent at start-up for each tree that has files. The owner replies with Adopt or Discard."""

    process: Unredacted[str]


class Output(Message, frozen=True, tag="Output"):
    """Stdout up to `offset`. Unless raw, whole lines: only the last may lack its newline."""

    process: Unredacted[str]
    data: bytes
    offset: int
    written: int  # how many writes the keeper has accepted


class Overflow(Message, frozen=True, tag="Overflow"):
    """A line is longer than MAX_LINE_BYTES. It is skipped."""

    process: Unredacted[str]


class HostBlocked(Message, frozen=True, tag="HostBlocked"):
    """The sandbox's proxy has refused a connection. It is repeated after an Adopt."""

    process: Unredacted[str]
    host: str  # HOST:PORT
    address: str | None = None  # the private address to which an allowed `host` resolves


class ResourcesMeasured(Message, frozen=True, tag="ResourcesMeasured"):
    """The totals so far. It precedes the output or the exit that they were measured for."""

    process: Unredacted[str]
    resources: Resources


class LimitExceeded(Struct, frozen=True):
    """A limit of Monitor, for which the keeper has killed its tree."""

    resource: Literal["memory", "processes"]
    limit: int
    peak: int


class TreeStatus(Message, frozen=True, tag="Report"):
    """The tree's state has changed. All output from before the change has been sent."""

    process: Unredacted[str]
    pid: int
    written: int
    stop_level: StopLevel | None = field(default=None, name="rung")
    expired: Literal["deadline", "lease"] | None = None
    exit_code: int | None = None  # the command's own; a signal is negative
    output_closed: bool = False
    stdin_closed: bool = False  # by the running command; set in one TreeStatus only
    exceeded: LimitExceeded | None = None  # always reported before TreeExited


class TreeExited(Message, frozen=True, tag="Gone"):
    """The final message for a tree, sent after all its output.

    `proof` is "empty" if the keeper reaped the last process, or never started one; "swept" if the
    keeper was killed and its cgroup or sandbox has been emptied; "lost" if there is no such proof.
    """

    process: Unredacted[str]
    proof: Literal["empty", "swept", "lost"]
    started: bool = True  # False: the command has certainly never run
    written: int | None = None  # None: unknown, because the keeper was killed
    problem: ErrorInfo | None = None  # why the command could not be run
    expired: Literal["deadline", "lease"] | None = None
    exit_code: int | None = None
    stderr: str = ""  # the last 8 KiB
