"""Notifications for hooks. They are sent only while config.toml has a hook."""

from typing import Literal

from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.results import Operation, PermissionDetails
from corral.protocol.messages.base import Message
from corral.protocol.redaction import Unredacted

HOOKS = "hook"
OperationHookEvent = Literal["settled", "unknown", "needs_input"]
ProviderHookEvent = Literal["provider_paused", "provider_resumed"]
HookEvent = Literal[OperationHookEvent, ProviderHookEvent]


class Ended(Message, frozen=True, tag="Ended"):
    """An operation has ended. Its outcome is `settled` or `unknown`."""

    operation: Operation


class NeedsInput(Message, frozen=True, omit_defaults=True, tag="NeedsInput"):
    key: str
    agent_id: str
    request: str  # the value for `permit --request`
    title: str
    details: PermissionDetails | None = None


class ProviderChanged(Message, frozen=True, tag="ProviderChanged"):
    """A circuit has opened or closed. `key` met the outage, or was the probe that passed."""

    event: ProviderHookEvent
    key: Unredacted[str]
    provider: Unredacted[str]
    model: Unredacted[str | None]
    error: ErrorInfo  # the latest one
    retry_at: float | None  # None once it has resumed
