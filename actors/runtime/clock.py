"""The daemon's clock. It approximates Unix time, counts through suspend, and never jumps."""

import os
import time
from pathlib import Path

import msgspec

_CLOCK_ID = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class Clock(msgspec.Struct, frozen=True):
    """Time since boot plus an offset that is fixed once per boot, and shared by all processes.

    Within a boot, time limits therefore ignore the wall clock. Across a reboot they follow it.
    """

    boot: str
    offset: float

    def now(self) -> float:
        return time.clock_gettime(_CLOCK_ID) + self.offset

    def convert_from_wall_time(self, unix_time: float) -> float:
        return self.now() + unix_time - time.time()

    def get_time_since_boot(self, timestamp: float) -> float:
        return timestamp - self.offset


def read_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def load_shared_clock(directory: Path) -> Clock:
    """Return this boot's clock. Its offset is a symlink's target, so it is written atomically."""
    boot = read_boot_id()
    link = directory / f"clock-{boot}"
    if not link.is_symlink():
        for stale_link in directory.glob("clock-*"):
            stale_link.unlink()
        link.symlink_to(repr(time.time() - time.clock_gettime(_CLOCK_ID)))
    return Clock(boot, float(os.readlink(link)))
