"""A client's request on its way through the daemon, and the reply on its way back."""

from collections.abc import Callable
from typing import Concatenate

from msgspec import Struct, field

from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.replies import AnyReply, ErrorReply, HasReply, Reply
from corral.protocol.api.requests import (
    BatchRequest,
    HubRequest,
    KeyedRequest,
    Query,
    Shutdown,
)
from corral.protocol.api.results import Agent
from corral.protocol.messages.base import Message, Send
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.origins import RemoteOrigin
from corral.protocol.storage.records import GracePeriods, Sandbox

# The file with the daemon's own environment, for cleanup after a caller's file is deleted.
DAEMON_ENVIRONMENT_NAME = "daemon"


class ReplyAddress(Struct, frozen=True):
    to: Unredacted[str]  # the actor that sent the request
    name: Unredacted[str]  # random, so it is also the id of whatever the request creates
    call: Unredacted[str]  # the id of the client's Call

    def make_reply[**P](
        self, reply_type: Callable[Concatenate[str, P], Reply], /, *args: P.args, **kwargs: P.kwargs
    ) -> Send:
        """Return the effect that sends a `reply_type` with this call's id and these fields."""
        return Send(self.to, ClientResponse(self.name, reply_type(self.call, *args, **kwargs)))

    def make_error_reply(self, code: str, message: str) -> Send:
        return self.make_reply(ErrorReply, ErrorInfo(code, message))


class ClientRequest(Message, frozen=True, tag="Asked"):
    """A valid request, with the settings that were in force when it arrived."""

    reply_to: ReplyAddress = field(name="ticket")
    request: KeyedRequest | BatchRequest | Query | HubRequest | Shutdown
    grace_periods: GracePeriods = field(default=GracePeriods(), name="graces")
    deadline: float | None = None  # from `timeout` and `deadline`, on the runtime's clock
    provider_kind: Unredacted[str] = ""
    text_digest: str = ""  # replaces the prompt in fingerprints, so that a trace can omit it
    calling_agent: Unredacted[str | None] = field(default=None, name="within")
    # Why it cannot run now. A repeat still gets its stored result.
    rejection: ErrorInfo | None = field(default=None, name="refusal")
    # These two are the location of new work, unless the request names a workspace.
    workspace_id: Unredacted[str] = ""
    cwd: Unredacted[str] = ""
    hooked: bool = False  # config.toml has a hook
    shutting_down: bool = False  # DaemonShutdown sent it
    host: Unredacted[str | None] = None
    remote_origin: RemoteOrigin | None = field(default=None, name="via")
    adds_env: bool = False
    env_digest: str = ""
    credential_digest: Unredacted[str] = ""  # see `Phase.credential_digest`
    fallback_kinds: Unredacted[tuple[str, ...]] = ()  # the kind of each of `Run.fallback`
    # These two are [sandbox] of config.toml, and are not set for work on a joined host.
    configured_sandbox: Sandbox = Sandbox()
    is_sandbox_default: bool = False
    is_comparison: bool = False  # a repeat that only detects a conflict, and never runs again
    # For a ListAgents with a `limit`: those of which STATUS_INDEX has a view. It sets this field.
    session_agent_ids: Unredacted[tuple[str, ...] | None] = None

    @property
    def scope(self) -> str:
        return self.remote_origin.scope if self.remote_origin else ""


class ClientResponse(Message, HasReply, frozen=True, tag="Answered"):
    reply_to: Unredacted[str] = field(name="ticket")  # the name of the ReplyAddress
    reply: AnyReply


class QueueHead(Struct, frozen=True, omit_defaults=True):
    """The phase that is first in an agent's queue."""

    number: int
    admitted: bool
    retry_at: float | None = None  # set while a circuit breaker delays it


class DescribeAgents(Message, frozen=True, tag="Describe"):
    """A query about agents. The journal finds them; admission and the status index add state."""

    reply_to: ReplyAddress = field(name="ticket")
    request: Query
    agents: tuple[Agent, ...]
    queue_heads: dict[str, QueueHead] = field(default_factory=dict, name="lines")  # by agent id


class EventsReadable(Message, frozen=True, tag="Readable"):
    """To the gateway: reply to a ReadEvents from the agent's log now."""

    reply_to: str = field(name="ticket")
    agent_id: str
    active: bool  # the agent may log more events without a new request


class StoreEnvironment(Message, frozen=True, tag="KeepCaller"):
    """To the gateway: store the environment of an open call in the files with these names."""

    reply_to: str = field(name="ticket")
    names: tuple[str, ...]


class SyncEnvironment(Message, frozen=True, tag="SyncEnvironment"):
    """To the gateway: make these environment files survive a reboot, before a long wait."""

    names: tuple[str, ...]


class DeleteEnvironment(Message, frozen=True, tag="DropCaller"):
    """To the gateway: delete an environment file."""

    name: str = field(name="ticket")


class RetainEnvironments(Message, frozen=True, tag="CallersNeeded"):
    """To the gateway, at start: delete all other environment files, which a crash has left."""

    names: frozenset[str] = field(name="tickets")


class Quit(Message, frozen=True, tag="Quit"):
    """To the gateway, after a Shutdown: exit if `confirmed`, and otherwise accept work again."""

    confirmed: bool
