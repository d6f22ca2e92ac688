"""The checkpointed state of a session. It is stored before any effect that depends on it.

Checkpoints outlive upgrades: a new field needs a default, and no encoded name may change.
"""

from typing import Literal

import msgspec
from msgspec import Struct, field

from corral.actors.providers import AnyAdapter
from corral.actors.providers.services import Service
from corral.actors.session.check_messages import BuiltInCheck
from corral.actors.session.pricing import Account, Bill, get_model
from corral.protocol.api.results import PermissionDetails, Resources, Status, StopLevel
from corral.protocol.messages.base import get_session_address
from corral.protocol.messages.instructions import Turn
from corral.protocol.messages.keepers import (
    Keeper,
    Monitor,
    Pinned,
    Start,
    TreeExited,
    make_process_name,
)
from corral.protocol.messages.workspaces import StopIdleAgent
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import Completion, Conversation, GracePeriods, StopKind

Stage = Literal["starting", "prompted", "counting", "over"]  # see stages.py


class PendingWrite(Struct, omit_defaults=True):
    """A write to stdin that the keeper has not confirmed."""

    number: int
    data: bytes
    begins_turn: bool = False
    # The provider whose MCP servers are to be filled in.
    mcp_provider: str | None = field(default=None, name="servers_of")


class SupervisedProcess(Struct, omit_defaults=True):
    """One process tree, from before it is spawned until its exit is proven."""

    name: Unredacted[str]
    grace_periods: GracePeriods = field(name="graces")
    keeper: Keeper | None = None
    pid: int = 0
    offset: int = 0  # the output before this offset is no longer needed
    write_count: int = field(default=0, name="written")
    pending_writes: list[PendingWrite] = field(default_factory=list, name="outbox")
    input_closed: bool = False
    has_limits: bool = field(default=False, name="limited")  # the keeper has a deadline or a lease
    monitor: Monitor | None = None  # the latest that was sent
    resources: Resources | None = None  # the latest that was received
    stop_level: StopLevel | None = field(default=None, name="rung")
    quarantine_at: float | None = None
    quarantined: bool = False
    exit_event: TreeExited | None = field(default=None, name="gone")


class AuxiliaryProcess(SupervisedProcess, omit_defaults=True):
    """A command that corral runs for the agent or after it, at most once."""

    start: Start | None = None  # until it is known to have run
    launch_count: int = field(default=1, name="launches")


class Terminal(AuxiliaryProcess, omit_defaults=True):
    """Its latest output stays in the keeper's spool, to be read again after a restart."""

    limit_bytes: int = 0
    opened_at: float = 0


class VerifyProcess(AuxiliaryProcess, omit_defaults=True):
    """The --verify command."""

    undecoded: bytes = b""
    output_tail: str = field(default="", name="tail")


class ServiceRequest(Struct):
    """A file or terminal request that is allowed, and has not been answered yet."""

    number: int
    token: Unredacted[str]
    service: Service


class AgentProcess(SupervisedProcess, omit_defaults=True, kw_only=True):
    """The agent's own process tree. It stays in the state until its terminals have exited too."""

    adapter: AnyAdapter = field(name="dialogue")
    ready: bool = False  # the handshake has finished
    exited: bool = False  # the command exited by itself, before any limit expired
    pinned: Pinned | None = None  # until it is rechecked
    # A turn that the agent began itself: its protocol declared that, or its output implies it.
    unprompted_turn: Literal["declared", "implied"] | None = field(default=None, name="own_turn")
    # When an implied turn ends, unless there is more output.
    unprompted_end_at: float | None = field(default=None, name="quiet_at")
    active_at: float = 0  # when it last sent anything but a log line
    terminals: dict[int, Terminal] = {}  # by the number of the request that opened each
    service_requests: list[ServiceRequest] = field(default_factory=list, name="chores")
    # Key and number of the latest turn that used it.
    payer: Unredacted[tuple[str, int] | None] = None
    protection_stamp: Unredacted[str] = ""  # that of the turn that launched it


class Tool(Struct, omit_defaults=True):
    title: str | None = None
    kind: Unredacted[str | None] = None
    paths: tuple[str, ...] = ()
    name: Unredacted[str | None] = None
    command: str | None = None
    allowed: bool = False
    # Only a permission request supplies the following.
    cwd: Unredacted[str | None] = None
    variables: tuple[tuple[str, str], ...] = ()
    leaves_sandbox: bool = False
    forced: bool = False
    content_hashes: tuple[str, ...] = ()  # of the new texts in the diffs that it showed


class PermissionRequest(Struct, omit_defaults=True):
    """The agent's request to use one of its own tools or, with `service`, one of corral's."""

    number: int
    token: Unredacted[str]
    tool: Tool
    requested_at: float = field(name="asked_at")
    call_id: Unredacted[str] = ""
    service: Service | None = None
    is_plain_edit: bool = False  # the policy `edits` would allow it
    details: PermissionDetails | None = None

    @property
    def title(self) -> str:
        return self.tool.title or "a tool"


class SteerRequest(Struct, omit_defaults=True):
    """A Steer. It finishes with the turn that it was added to."""

    key: Unredacted[str]
    turn_number: int = field(default=0, name="job")
    completion: Completion | None = field(default=None, name="ending")


class ActiveTurn(Account, omit_defaults=True):
    """The one Turn that the session is working on."""

    key: Unredacted[str]
    number: int
    task: Turn = field(name="turn")  # without the text of the prompt
    grace_periods: GracePeriods = field(name="graces")
    # The process that this turn launched or prompted.
    process_name: Unredacted[str | None] = field(default=None, name="process")
    launched: bool = False
    launch_count: int = field(default=0, name="launches")
    prompt_write_number: int = field(default=0, name="prompt_write")
    stage: Stage = "starting"
    prompted_at: float = field(default=0, name="began_at")
    active_at: float = 0  # the start and stall timeouts count from here
    completion: Completion | None = field(default=None, name="ending")
    ends_process: bool = False  # the turn finishes only when the agent's process has exited
    delivered: bool = False  # the prompt may have reached the agent
    exit_code: int | None = None
    is_finalizing: bool = False  # only a price lookup remains
    denied: tuple[str, ...] = ()
    left_running: tuple[int, ...] = ()
    # Permission requests that wait for their PermissionFacts.
    unresolved_requests: list[PermissionRequest] = field(default_factory=list, name="unexamined")
    # Those that wait for a user, by request id.
    pending_requests: dict[str, PermissionRequest] = field(default_factory=dict, name="questions")
    interrupt_until: float | None = None
    resend_interrupt_at: float | None = field(default=None, name="ask_again_at")
    caller_dropped: bool = False
    verifying: bool = False  # the agent has succeeded, and the checks are to decide
    passed_checks: tuple[BuiltInCheck, ...] = ()
    baseline: Unredacted[str | None] = None  # of --require-changes, once it is saved
    protection_stamp: Unredacted[str] = ""  # of the paths that its sandbox must keep read-only
    verify_process: VerifyProcess | None = field(default=None, name="check")
    answer_lost: bool = False  # a power failure has damaged the log
    driven: bool = False  # a user has typed into it
    # Stdin for a command that has not started yet.
    buffered_input: bytes = field(default=b"", name="typed")
    close_input_at: float | None = None
    is_empty: bool = False  # the agent has sent no update and no usage since the prompt
    has_model_output: bool = False
    is_read_only: bool = False  # since the prompt, the agent has called no tool that could write
    has_only_edits: bool = False  # or else each such tool is an edit that names its paths
    edited_paths: tuple[str, ...] = ()  # of its completed edits, under --require-changes
    resources: Resources | None = None
    retrying_since: float | None = None  # when the agent began to retry its current model call
    notes: tuple[str, ...] = ()

    @property
    def model(self) -> str | None:
        return get_model(self, self.task.agent.model)


class FinishedTurn(Struct, omit_defaults=True):
    """The latest turn, for a fence that repeats its instruction. Its answer is in the log."""

    key: Unredacted[str]
    number: int
    completion: Completion = field(name="ending")
    left_idle: bool
    index: int = 0
    notes: tuple[str, ...] = ()


class WriteAccess(Struct, frozen=True, omit_defaults=True):
    """A turn that could write files. --require-changes of other agents reads it."""

    key: Unredacted[str]
    parent: Unredacted[str | None]
    directories: Unredacted[tuple[str, ...]]
    ended_at: float | None = None


class StopRequest(Struct, omit_defaults=True):
    """A StopTask that has not been answered yet."""

    key: Unredacted[str]
    number: int
    kind: StopKind
    turn_number: int = field(name="job")  # the turn that must finish first, or 0
    # The process that must exit first.
    process_name: Unredacted[str | None] = field(name="process")
    idle_stop: StopIdleAgent | None = None  # if a workspace sent this instead


class LogState(Struct, omit_defaults=True):
    seq: int = 0
    status: Status = "stopped"
    stop_level: StopLevel | None = field(default=None, name="rung")
    in_turn: bool = False
    answer_after: int | None = None  # the answer is the turn's text that follows this event
    answer_until: int | None = None  # up to this one
    answer_mark: int = 0  # the next `answer_after`, once MAX_ANSWER_CHARS follow this event
    chars_since_mark: int = 0
    answering: bool = False
    answer_closed: bool = False  # a tool has run since, so more text begins a new answer
    tools: dict[str, Tool] = {}


class SessionState(Struct, omit_defaults=True):
    log: LogState
    conversation: Conversation = Conversation()
    adopted: bool = False  # it came by --resume-session, so another agent may have it too
    process_count: int = field(default=0, name="processes")
    process: AgentProcess | None = None
    # A process whose exit could not be proven, until `corral resolve`.
    unaccounted: Unredacted[str | None] = None
    checkpoint_error: str | None = None  # why its checkpoint was lost, until that is resolved
    active_turn: ActiveTurn | None = field(default=None, name="job")
    finished_turn: FinishedTurn | None = field(default=None, name="done")
    stop_requests: list[StopRequest] = field(default_factory=list, name="halts")
    # The numbers of the latest interrupts, to detect repeats.
    recent_interrupts: tuple[int, ...] = field(default=(), name="interrupts")
    stopped_below: int = 0  # a stop has canceled the turns with lower numbers
    interrupted_number: int = 0  # an interrupt has canceled the follow-ups of this phase
    idle_s: float | None = None
    idle_until: float | None = None
    # The ids of the latest Permit and Drive calls, to detect repeats.
    recent_calls: tuple[str, ...] = field(default=(), name="calls")
    request_count: int = field(default=0, name="requests")
    steer_requests: dict[int, SteerRequest] = field(default_factory=dict, name="riders")
    # The highest number that was evicted from `steer_requests`.
    max_evicted_steer: int = field(default=0, name="riders_forgotten")
    total_cost: float | None = None
    bills: list[Bill] = []
    script_logged: tuple[str, int] | None = None  # a workspace script's process and offset
    write_access: WriteAccess | None = None  # of the latest finished turn that had any

    def find_write_access(self, ended_at: float | None) -> WriteAccess | None:
        """Return that of the active turn, if its agent or its --verify could write."""
        turn = self.active_turn
        if turn is None or not turn.prompted_at:
            return None
        if turn.is_read_only and not (turn.verifying and turn.task.verify):
            return None
        directories = (turn.task.agent.cwd, *turn.task.agent.add_dir)
        return WriteAccess(turn.key, turn.task.parent_key, directories, ended_at)


def get_unknown_process_name(agent_id: str) -> str:
    """Return a placeholder for the processes of a lost checkpoint. Real ones count from 1."""
    return make_process_name(get_session_address(agent_id), 0)


encode_state = msgspec.msgpack.Encoder().encode
decode_state = msgspec.msgpack.Decoder(SessionState).decode
