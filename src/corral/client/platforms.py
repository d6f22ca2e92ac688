"""Rejects the operating systems that corral does not support."""

import sys

lazy from corral.protocol.api.errors import CorralError, ErrorCode

_OS_NAMES = {"win": "Windows", "cygwin": "Windows", "darwin": "macOS", "freebsd": "FreeBSD"}


def require_linux() -> None:
    system: str = sys.platform
    if system != "linux":
        name = _OS_NAMES.get(system.rstrip("0123456789"), system)
        alternative = "WSL 2" if name == "Windows" else "a Linux container or virtual machine"
        raise CorralError(
            ErrorCode.UNSUPPORTED_PLATFORM,
            f"corral does not run on {name}: it needs Linux to prove that an agent has stopped. "
            f"Run it in {alternative}.",
        )
