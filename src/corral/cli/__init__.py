"""The command line: a thin layer over `Client`."""

import gc
import os
import signal
import sys


def main() -> None:
    if hasattr(signal, "pthread_sigmask"):
        # Blocked until the command installs its own handling; see corral.cli.signals.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    gc.set_threshold(100_000)  # imports create no garbage, so skip collections during them
    from corral.cli.app import run_cli

    os._exit(run_cli(sys.argv[1:]))  # output is flushed; skip interpreter teardown
