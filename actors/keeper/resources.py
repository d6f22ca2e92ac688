"""Gives a command its caller's resource limits and niceness, as far as the kernel allows."""

import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from corral.actors.keeper.records import LaunchSpec


class ResourceSettings:
    """The settings of a launch that differ from the keeper's own."""

    def __init__(self, launch: LaunchSpec) -> None:
        """Raise the keeper's own hard limits and priority first, if `launch` requires that."""
        self._rlimits: dict[int, tuple[int, int]] = {}
        self.is_reversible = True  # an unprivileged process can undo `apply`
        for kind, soft, hard in launch.rlimits:
            own_soft, own_hard = resource.getrlimit(kind)
            if hard > own_hard:
                with suppress(ValueError, OSError):
                    resource.setrlimit(kind, (own_soft, hard))
                    own_hard = hard
            hard = min(hard, own_hard)
            if (limits := (min(soft, hard), hard)) != (own_soft, own_hard):
                self._rlimits[kind] = limits
                self.is_reversible &= hard == own_hard
        own_niceness = os.getpriority(os.PRIO_PROCESS, 0)
        niceness = own_niceness if launch.niceness is None else launch.niceness
        lower_niceness(niceness)
        self._niceness = niceness if niceness > own_niceness else None
        self.is_reversible &= self._niceness is None

    def apply(self) -> None:
        for kind, limits in self._rlimits.items():
            with suppress(ValueError):  # a hard RLIMIT_NOFILE above fs.nr_open cannot be set again
                resource.setrlimit(kind, limits)
        if self._niceness is not None:
            os.setpriority(os.PRIO_PROCESS, 0, self._niceness)

    @contextmanager
    def apply_temporarily(self) -> Iterator[None]:
        assert self.is_reversible
        own_rlimits = {kind: resource.getrlimit(kind) for kind in self._rlimits}
        try:
            self.apply()
            yield
        finally:
            for kind, limits in own_rlimits.items():
                with suppress(ValueError):
                    resource.setrlimit(kind, limits)


def lower_niceness(target: int) -> None:
    """Get as close to `target` as RLIMIT_NICE and this process's privileges allow."""
    for niceness in range(target, os.getpriority(os.PRIO_PROCESS, 0)):
        with suppress(PermissionError):
            return os.setpriority(os.PRIO_PROCESS, 0, niceness)
