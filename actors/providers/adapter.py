"""The interface of provider adapters. They do no I/O: bytes go in, and events come out."""

from collections.abc import Iterable
from typing import ClassVar, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from corral.actors.providers.events import ProviderEvent
from corral.actors.providers.history_file import HistoryFile
from corral.actors.providers.services import ServiceResult
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.requests import Attachment, Mode
from corral.protocol.redaction import Unredacted


class Profile(Struct, frozen=True, omit_defaults=True):
    """The part of a provider's configuration that holds no secret, and so may be checkpointed."""

    mode: str | None = None
    options: tuple[tuple[str, str], ...] = ()
    auth_method: str | None = None
    client_tools: bool = True
    reports_cost: bool = False
    mcp_transports: tuple[str, ...] = ()
    # The command of `corral mcp` for this home.
    mcp_command: tuple[str, ...] = field(default=(), name="own_server")
    program: str | None = None  # `Provider.program`
    is_root: bool = False  # the agent runs as root


class Setup(Struct, frozen=True, omit_defaults=True):
    """The launch parameters of one agent process."""

    cwd: Unredacted[str]
    resume: str | None = None  # the provider's id of the conversation to resume
    model: Unredacted[str | None] = None
    mode: Mode = "agent"
    profile: Profile = Profile()
    argv: tuple[str, ...] = ()
    wake_context: str | None = None
    # The `total_cost` of the process before this one.
    previous_total_cost: float | None = field(default=None, name="cost_so_far")
    delegation: tuple[str, ...] = ()  # the command of the MCP server that `--delegate` offers
    untrusted: bool = False  # the agent must load no settings from the project in `cwd`
    expand: bool = False  # the `expand` of the turn that the process is started for
    has_untrusted_settings: bool = False  # the untrusted commits change agents' settings files
    fork: bool = False  # copy the conversation `resume`, and leave the original unchanged
    is_foreign: bool = False  # `resume` may have begun with another system prompt
    system_prompt: str | None = None
    effort: Unredacted[str | None] = None
    add_dir: tuple[str, ...] = ()
    mcp_config: str | None = None
    agent_arg: tuple[str, ...] = ()
    schema: str | None = None  # the `schema` of the turn that the process is started for
    sandboxed: bool = False  # it runs in corral's sandbox


class PromptInput(Struct, frozen=True):
    """What one turn gives the agent."""

    text: str
    expand: bool = False  # if false, the agent must not interpret commands or mentions in `text`
    attachments: tuple[Attachment, ...] = ()
    schema: str | None = None  # ignored unless `can_enforce_schema`
    continues_after_denial: bool = False  # `--unanswered deny`


class ProviderAdapter(Struct):
    """Translates the protocol of one agent process. Its fields are checkpointed."""

    CAN_STEER: ClassVar[bool] = False
    REPORTS_USAGE: ClassVar[bool] = True
    ONE_SHOT: ClassVar[bool] = False  # a process takes one prompt, and its exit ends the turn
    PLAIN_INPUT: ClassVar[bool] = False  # it runs without a handshake, and reads plain text
    # For keepers.Start.
    STDERR: ClassVar[Literal["tail", "marked"]] = "tail"
    ONLY_VARIABLES: ClassVar[tuple[str, ...] | None] = None
    PINNED: ClassVar[bool] = False

    setup: Setup

    @classmethod
    def can_enforce_schema(cls, schema: str) -> bool:
        """Whether `schema` goes through the agent's structured output, and not in the prompt."""
        return False

    def build_arguments(self) -> tuple[str, ...]:
        """Return the arguments to append to the provider's configured command."""
        return ()

    def build_variables(self) -> dict[str, str | None]:
        """Return environment variables for the agent. A value of None unsets one."""
        return {}

    def start_handshake(self) -> Iterable[ProviderEvent]:
        """Open the conversation. `Ready` or `NotReady` comes from here or from `parse_output`."""
        raise NotImplementedError

    def drop_launch_options(self) -> None:
        """After the handshake, keep these values, which may be large, out of every checkpoint."""
        self.setup = replace(
            self.setup, system_prompt=None, mcp_config=None, agent_arg=(), schema=None
        )

    def encode_prompt(self, prompt: PromptInput, turn_id: str) -> bytes:
        """Begin a turn, in one write. `turn_id` is a UUID that no other prompt has."""
        raise NotImplementedError

    def needs_restart(self, prompt: PromptInput) -> bool:
        """Whether only a new process can take `prompt`."""
        return False

    def check_prompt(self, prompt: PromptInput) -> ErrorInfo | None:
        """Return an error if the handshake has shown that the agent cannot take `prompt`."""
        return None

    def can_resume(self) -> bool:
        """Whether a new process can continue the conversation of this one."""
        return not self.ONE_SHOT

    def can_steer(self) -> bool:
        return self.CAN_STEER

    def encode_steer(self, text: str, turn_id: str, expand: bool = False) -> bytes:
        """Add `text` to the running turn, which must not end before the agent has handled it."""
        raise NotImplementedError

    def encode_interrupt(self) -> bytes:
        """Request the turn's end, or return b"" if it is too early. Repeated until `TurnEnded`."""
        raise NotImplementedError

    def encode_permission_response(self, token: str, allow: bool | None) -> bytes:
        """Allow or deny a `PermissionRequested` once. `allow=None` cancels the request."""
        raise NotImplementedError

    def parse_output(self, data: bytes) -> Iterable[ProviderEvent]:
        """Translate stdout: whole lines, unless ONE_SHOT. No input should make this raise."""
        raise NotImplementedError

    def encode_service_response(self, token: str, outcome: ServiceResult) -> bytes:
        """Respond to the `ServiceRequested` with this `token`."""
        raise NotImplementedError

    def handle_exit(self, exit_code: int) -> Iterable[ProviderEvent]:
        """Return a ONE_SHOT adapter's final events. Without a `TurnEnded`, the turn fails."""
        return ()

    def get_step_timeout(self) -> tuple[float, ErrorInfo] | None:
        """Return the protocol's timeout in seconds for the agent's next step, and its error."""
        return None

    def exits_at_end_of_input(self) -> bool:
        """Return False only if the agent is known to keep running after stdin is closed."""
        return True

    def get_history_file(self) -> HistoryFile | None:
        """Return None unless this idle process would miss a turn saved by another process."""
        return None

    def get_total_cost(self) -> float | None:
        """Return the conversation's cost, if the next process continues counting from it."""
        return None


def build_unsupported_error(reason: str) -> ErrorInfo:
    """`reason` names an option that the handshake has shown to be unsupported."""
    return ErrorInfo(ErrorCode.UNSUPPORTED_OPTION, f"The agent cannot take {reason}.")


def put_bounded[T](entries: dict[str, T], key: str, value: T, limit: int) -> None:
    """Evict the oldest entry beyond `limit`, which bounds the size of a checkpoint."""
    entries[key] = value
    if len(entries) > limit:
        del entries[next(iter(entries))]
