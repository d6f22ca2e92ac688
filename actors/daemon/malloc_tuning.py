"""Returns large blocks to the kernel, so one large reply does not inflate the daemon's RSS."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_THRESHOLD_BYTES = 4 << 20  # above a batch of streamed output, so streaming causes no page faults


def pin_thresholds() -> None:
    """By default, glibc raises both thresholds to suit the largest block freed, up to 32 MiB."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl has none, and needs none
        mallopt(_M_MMAP_THRESHOLD, _THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _THRESHOLD_BYTES)
