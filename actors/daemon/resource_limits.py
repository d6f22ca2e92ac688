"""The daemon outlives the command that starts it, and must not keep that command's limits."""

import os
import resource
import threading
from contextlib import suppress

lazy from corral.actors.keeper.resources import lower_niceness

_STACK_BYTES = 8 << 20
_UNLIMITED_RESOURCES = (
    resource.RLIMIT_AS,
    resource.RLIMIT_CPU,
    resource.RLIMIT_DATA,
    resource.RLIMIT_FSIZE,
)
_SOFT_LIMITS = {
    **dict.fromkeys(_UNLIMITED_RESOURCES, resource.RLIM_INFINITY),
    resource.RLIMIT_NOFILE: resource.RLIM_INFINITY,
    resource.RLIMIT_NPROC: resource.RLIM_INFINITY,
    resource.RLIMIT_NICE: resource.RLIM_INFINITY,
    resource.RLIMIT_STACK: _STACK_BYTES,
    resource.RLIMIT_CORE: 0,
}


def reset_resource_limits(is_service: bool) -> None:
    """A service keeps its hard limits and niceness, which were chosen for it."""
    for resource_id, soft_limit in _SOFT_LIMITS.items():
        with suppress(ValueError):  # only a privileged process can raise a hard limit
            if resource_id in _UNLIMITED_RESOURCES and not is_service:
                resource.setrlimit(resource_id, (soft_limit, soft_limit))
        with suppress(ValueError):
            hard_limit = resource.getrlimit(resource_id)[1]
            resource.setrlimit(resource_id, (min(soft_limit, hard_limit), hard_limit))
    threading.stack_size(_STACK_BYTES)  # libc took its default from the parent's RLIMIT_STACK
    if not is_service and os.getpriority(os.PRIO_PROCESS, 0) > 0:
        lower_niceness(0)
