"""Keepers: one small process for each process tree, which outlives the daemon.

`client` runs in the daemon, and `process` in the keepers. The modules at this level are shared, and
import neither of them, nor `sandbox`.
"""

import os
import sys

lazy from corral.protocol.storage.home import Home


def build_server_command(home: Home, listen_fd: int, control_fd: int) -> list[str]:
    """Return the fork server's argv. It inherits both fds, and exits at EOF on `control_fd`."""
    script = os.path.join(os.path.dirname(os.path.abspath(__file__)), "process/bootstrap.py")
    arguments = (home.keepers, home.sandboxes, listen_fd, control_fd)
    return [sys.executable, "-I", "-S", script, *map(str, arguments)]
