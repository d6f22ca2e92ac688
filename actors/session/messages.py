"""Messages that stay within the session host: between sessions and their I/O actors."""

from msgspec import Struct, field

from corral.actors.providers.adapter import Profile
from corral.actors.providers.history_file import HistoryFile
from corral.actors.providers.services import ReadFile, ServiceResult, WriteFile
from corral.actors.session.check_messages import RunCheck
from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.results import Event, PendingPermission, Status, StopLevel, Usage
from corral.protocol.config.file import Price, Rule
from corral.protocol.messages.base import Message, Send
from corral.protocol.messages.calls import DescribeAgents
from corral.protocol.messages.keepers import Keeper, Write
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.trace import Unrecorded

SETTINGS = "settings"
WORKSPACE_FILES = "workfiles"


class SessionView(Struct, frozen=True):
    """What the status index shows of a session that is in memory."""

    status: Status
    seq: int
    finished: int  # the number of its latest finished turn
    hidden: bool = False
    session_id: str | None = None
    keeper: Keeper | None = None
    stop_level: StopLevel | None = field(default=None, name="rung")
    questions: tuple[PendingPermission, ...] = ()
    # The keepers of its terminals and of --verify.
    auxiliary_keepers: tuple[Keeper, ...] = field(default=(), name="errands")
    adopted: bool = False
    tool: str | None = None
    turn_usage: Usage | None = None


class Restore(Message, frozen=True, tag="Restore"):
    agent_id: str


class Restored(Message, frozen=True, tag="Restored"):
    state: bytes | None
    seq: int
    log_intact: bool = True
    error: str | None = None  # why the latest checkpoint cannot be read


class ReadAnswer(Message, frozen=True, omit_defaults=True, tag="Recall"):
    """Read an answer back from the log."""

    agent_id: str
    after: int
    until: int | None
    check: RunCheck | None = None  # send this to CHECKS with the answer, instead of AnswerLoaded


class AnswerLoaded(Message, frozen=True, tag="Recalled"):
    text: str
    log_intact: bool = True


class Checkpoint(Message, frozen=True, tag="Checkpoint"):
    """Store `state` and append `events` atomically, and only then send the messages in `then`."""

    agent_id: str
    state: Unrecorded
    events: tuple[Event, ...]
    then: tuple[Send, ...]


class NotStored(Message, frozen=True, tag="NotStored"):
    """A launch or a prompt was not sent, because its checkpoint could not be written."""

    problem: ErrorInfo


class ViewUpdated(Message, frozen=True, tag="Shown"):
    agent_id: str
    view: SessionView


class SessionStopped(Message, frozen=True, tag="Retired"):
    agent_id: str


class Postponed(Message, frozen=True, tag="Postponed"):
    """To STATUS_INDEX: this query is about a turn that has not reached the session yet."""

    query: DescribeAgents


class ReserveConversation(Message, frozen=True, tag="Reserve"):
    """To STATUS_INDEX, before a resume: most agents let two processes write to one conversation."""

    agent_id: str
    session_id: str
    adopted: bool


class ConversationReserved(Message, frozen=True, tag="Reserved"):
    # The agent that has the conversation open.
    holder_id: Unredacted[str | None] = field(default=None, name="rival_id")


class GetProfile(Message, frozen=True, tag="Consult"):
    """To SETTINGS."""

    agent_id: str
    provider: str


class ProfileLoaded(Message, frozen=True, tag="Consulted"):
    profile: Profile


class GetPrice(Message, frozen=True, tag="Quote"):
    """To SETTINGS: the price of the first of these models that has one."""

    agent_id: Unredacted[str]
    models: tuple[str, ...]
    published: bool  # also search the published prices, which is slower


class PriceLoaded(Message, frozen=True, tag="Quoted"):
    request: GetPrice = field(name="quote")
    price: Price | None = None
    configured: bool = False
    tiers: tuple[tuple[int, Price], ...] = ()  # for calls of more input tokens than this, ascending


class ResolvePermissionFacts(Message, frozen=True, omit_defaults=True, tag="Examine"):
    """To WORKSPACE_FILES: the facts that decide a permission request."""

    agent_id: str
    number: int
    cwd: str
    paths: tuple[str, ...]
    command: str | None = None
    command_cwd: str | None = None
    variables: tuple[tuple[str, str], ...] = ()
    # If set, `protected_paths` is computed in this process's environment. 0 is the daemon's.
    writer_pid: int | None = None
    added_directories: tuple[str, ...] = ()
    allow_patterns: tuple[str, ...] = ()


class PipelineStage(Struct, frozen=True):
    command: str
    programs: tuple[str, ...]
    is_filter: bool  # it only transforms stdin


class ParsedCommand(Struct, frozen=True):
    """What a command line may run. `corral.actors.session.shell` defines the placeholders."""

    commands: tuple[str, ...]  # each simple command, in every spelling that a rule may match
    programs: tuple[str, ...]  # the first command's program, then those that it is told to run
    stages: tuple[PipelineStage, ...] = ()  # only for a pipeline of literal commands


class PermissionFacts(Message, frozen=True, tag="Examined"):
    """Paths are absolute, with every symbolic link resolved."""

    number: int
    cwd: Unredacted[str]
    paths: tuple[str, ...]
    rules: tuple[Rule, ...]
    hooked: bool = False  # config.toml has a hook
    command_cwd: Unredacted[str | None] = None
    parsed_command: ParsedCommand | None = None  # only if a rule has a `command`
    protected_paths: tuple[str, ...] = ()  # of `paths`: they run commands or grant permissions
    added_directories: tuple[str, ...] = ()


class UseFile(Message, frozen=True, omit_defaults=True, tag="UseFile"):
    """To WORKSPACE_FILES. Safe to repeat. A new file gets the umask of the process `pid`."""

    agent_id: str
    number: int
    service: ReadFile | WriteFile
    pid: int
    # If set, `pid` belongs to this process tree, and the path is opened in its sandbox.
    sandboxed_process: Unredacted[str | None] = None


class FileUsed(Message, frozen=True, tag="FileUsed"):
    number: int
    outcome: ServiceResult


class CheckHistory(Message, frozen=True, tag="CheckHistory"):
    """To WORKSPACE_FILES, before the turn `number` prompts a process that has been idle."""

    agent_id: str
    number: int
    history_file: HistoryFile


class HistoryChecked(Message, frozen=True, tag="HistoryChecked"):
    number: int
    has_new_messages: bool  # another process has added to the conversation


class WriteWithServers(Message, frozen=True, tag="WriteWithServers"):
    """To KEEPERS: a Write, once the provider's MCP servers, with their secrets, are filled in."""

    write: Write
    provider: str
