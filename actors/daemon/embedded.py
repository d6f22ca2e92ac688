"""The daemon's actors in threads of the calling process, connected over `inproc://`."""

import contextlib
import threading
from collections.abc import Iterator

from corral.actors.daemon.daemon import Daemon
from corral.actors.runtime.clock import Clock
from corral.actors.runtime.worker import start_in_worker
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.storage.home import Home


@contextlib.contextmanager
def run_embedded_daemon(home: Home, clock: Clock | None = None) -> Iterator[None]:
    """Clients of `home` reach it as usual. On exit agents keep running, as in `daemon restart`."""
    daemon = Daemon(home, single_process=True, clock=clock)
    startup_ended, is_serving = threading.Event(), False

    def handle_ready() -> None:
        nonlocal is_serving
        is_serving = True
        startup_ended.set()

    def run_daemon() -> None:
        try:
            daemon.run(handle_ready)
        finally:
            startup_ended.set()

    exit_future = start_in_worker(run_daemon)
    try:
        startup_ended.wait()
        if not is_serving:
            message = f"A daemon already serves {home.state}. Stop it, or choose another home."
            raise CorralError(ErrorCode.DAEMON_UNAVAILABLE, message)
        yield
    finally:
        daemon.quit()
        exit_future.get()  # raises the daemon's own error, if it had one
