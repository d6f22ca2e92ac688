"""The feature `unattended`: which requests need it, and what a peer without it is sent."""

from msgspec.structs import replace

from corral.protocol.api.requests import Launch, Limits, Request

UNATTENDED = "unattended"
_OPTIONS = (
    "add_dir",
    "agent_arg",
    "allow",
    "attach",
    "attempts",
    "effort",
    "fallback",
    "fork",
    "mcp_config",
    "require_changes",
    "schema",
    "system_prompt",
    "unanswered",
)
_DEFAULT_OUTAGE_TIMEOUT_S = Limits().outage_timeout


def find_unattended_option(request: Launch) -> str | None:
    """Return the flag of an option that needs the feature. A batch's limits do not."""
    limits = request.limits
    if limits.outage_timeout != _DEFAULT_OUTAGE_TIMEOUT_S and not limits.waits_for_login:
        return "--outage-timeout"
    name = next((name for name in _OPTIONS if getattr(request, name, None)), None)
    return name and f"--{name.replace('_', '-')}"


def drop_outage_limits(request: Request) -> Request:
    """Every batch sets them, and a batch must still run on a peer that cannot decode them."""
    if not isinstance(request, Launch):
        return request
    limits = replace(
        request.limits, outage_timeout=_DEFAULT_OUTAGE_TIMEOUT_S, waits_for_login=False
    )
    return replace(request, limits=limits)
