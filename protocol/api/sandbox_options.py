"""The feature `sandbox`: which requests need it, and what a peer without it is sent."""

from msgspec.structs import replace

from corral.protocol.api.requests import Create, Join, Launch, Request, Run

SANDBOX = "sandbox"


def find_sandbox_option(request: Request) -> str | None:
    """Return the flag of an option that needs the feature."""
    if isinstance(request, Join):
        return "--sandbox" if request.grant.sandbox else None
    if not isinstance(request, Launch):
        return None
    sandbox = getattr(request, "sandbox", None)
    options = {
        "--sandbox": sandbox,
        "--no-sandbox": sandbox is False,
        "--allow-host": getattr(request, "allow_host", ()),
        "--max-memory": request.limits.max_memory,
        "--max-processes": request.limits.max_processes,
    }
    return next((flag for flag, value in options.items() if value), None)


def drop_default_permissions(request: Request) -> Request:
    """A peer without the feature cannot decode the flag, and has no sandbox for it to apply to."""
    if isinstance(request, Run | Create):
        return replace(request, has_default_permissions=False)
    return request
