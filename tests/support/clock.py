"""A clock for the embedded daemon that a test can advance."""

import msgspec

from corral.actors.runtime.clock import Clock

MINUTE, HOUR = 60, 3600


class JumpingClock(Clock, frozen=True):
    """The real clock plus an offset. `jump` simulates a suspend for actors, but not for keepers."""

    jumps: list[float] = msgspec.field(default_factory=list)

    def now(self) -> float:
        return super().now() + sum(self.jumps)

    def jump(self, seconds: float) -> None:
        self.jumps.append(seconds)
