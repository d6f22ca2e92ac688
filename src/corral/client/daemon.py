"""A client's handle to the local daemon: its lock file, its processes, and how to start it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
lazy import fcntl  # absent on Windows, where `require_linux` must still be able to run

import zmq
from msgspec import Struct

from corral.client.platforms import require_linux
from corral.client.transport import Dealer, get_process_context
from corral.protocol.api.codec import Decoder
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.metrics import Counters, Queues
from corral.protocol.api.results import Containment
from corral.protocol.sockets import SocketDirectory, open_socket
from corral.protocol.storage.home import Home
lazy from corral.client.launch import launch_daemon  # usually the daemon is running
lazy from corral.protocol.ancestry import find_process_tree

EXIT_TIMEOUT_S = 30.0
START_LOCK_TIMEOUT_S = 60.0
_POLL_INTERVAL_S = 0.003


class DaemonProcess(Struct, frozen=True, omit_defaults=True):
    role: str
    pid: int
    restarts: int = 0


class DaemonStatus(Struct, frozen=True, omit_defaults=True):
    running: bool
    processes: tuple[DaemonProcess, ...]
    unconfirmed: tuple[str, ...] = ()  # keys whose processes may be alive, which prevent a stop
    unaccounted: tuple[str, ...] = ()  # agents that lost their keepers, and may have left processes
    # Only `daemon_status` sets the fields below, and only if the daemon replies.
    release: str | None = None
    started_at: float | None = None
    containment: Containment | None = None
    counters: Counters | None = None
    queues: Queues | None = None


class Daemon:
    is_remote = False

    def __init__(self, home: Home) -> None:
        require_linux()
        _require_outside_sandbox(home)
        self.home = home
        keeper = os.environ.get("CORRAL_KEEPER")
        self._inherits_keeper = bool(keeper and Path(keeper).is_relative_to(home.keepers))
        is_other_home = keeper and not self._inherits_keeper
        self.calling_agent = None if is_other_home else os.environ.get("CORRAL_AGENT") or None

    @cached_property
    def is_inside_agent(self) -> bool:
        """A daemon that was started from an agent's process tree would be ended with that agent."""
        return self._inherits_keeper or bool(find_process_tree(os.getpid(), self.home.keepers))

    def is_running(self) -> bool:
        try:
            with _open_lock_file(self.home.daemon_lock, os.O_RDONLY) as fd:
                return not _try_lock(fd, exclusive=False)
        except OSError:
            return False  # `start` reports what is wrong with the home

    def get_status(self) -> DaemonStatus:
        if not self.is_running():
            return DaemonStatus(False, ())
        try:
            processes = Decoder(list[DaemonProcess]).decode(self.home.processes.read_bytes())
        except OSError, CorralError:
            processes = []  # it has only just taken the lock
        live_processes = tuple(process for process in processes if _is_alive(process.pid))
        return DaemonStatus(True, live_processes)

    def connect(self) -> Dealer:
        try:
            directory = SocketDirectory(self.home.run)
            socket = open_socket(get_process_context(os.getpid()), zmq.DEALER)
        except (OSError, zmq.ZMQError) as error:
            message = f"Cannot connect to the daemon in {self.home.run}: {error}."
            raise CorralError(ErrorCode.DAEMON_UNAVAILABLE, message) from None
        socket.setsockopt(zmq.SNDHWM, 0)  # so that sending never blocks
        return Dealer(socket, directory.endpoint("gateway"), directory)

    def validate_frame(self, frame: bytes) -> None:
        """Raise if the peer would drop `frame` without a reply."""

    def make_downtime_error(self, timeout_s: float) -> CorralError:
        return CorralError(
            ErrorCode.DAEMON_UNAVAILABLE,
            f"The daemon has been down for {timeout_s:g} s, and an agent's process may "
            "not start it. Run `corral daemon start` outside the agent.",
        )

    def has_keepers(self) -> bool:
        return self.home.keepers.is_dir() and any(self.home.keepers.iterdir())

    def start(self) -> None:
        """Return once a daemon runs. Of any number of concurrent callers, one starts it."""
        with self.hold_start_lock():
            if not self.is_running():
                launch_daemon(self.home)

    @contextmanager
    def hold_start_lock(self) -> Iterator[int]:
        """Keep other clients from starting a daemon while the yielded descriptor is open."""
        self.home.create()
        try:
            with _open_lock_file(self.home.start_lock, os.O_RDWR | os.O_CREAT) as fd:
                # The wait is bounded, because the holder may be suspended. Starting a second
                # daemon is then safe: it sees the first one's lock and exits.
                any(
                    _try_lock(fd, exclusive=True) for _ in _poll_until_timeout(START_LOCK_TIMEOUT_S)
                )
                yield fd
        except OSError as error:
            raise CorralError(
                ErrorCode.DAEMON_UNAVAILABLE, f"Cannot start the daemon: {error}."
            ) from None

    def wait_for_exit(self, processes: tuple[DaemonProcess, ...]) -> None:
        """The lock alone is not enough: another client may start the next daemon at once."""
        for _ in _poll_until_timeout(EXIT_TIMEOUT_S):
            if not any(_is_alive(process.pid) for process in processes):
                status = self.get_status()
                if not status.running or status.processes:
                    return
        raise CorralError(
            ErrorCode.DAEMON_UNAVAILABLE,
            f"The daemon has not exited after {EXIT_TIMEOUT_S:g} s. See {self.home.log}; "
            "`corral daemon status` lists its processes, which are safe to kill.",
        )

    def require_outside_agent(self) -> None:
        if self.is_inside_agent:
            raise CorralError(
                ErrorCode.INVALID_REQUEST,
                "A daemon that an agent's process starts would be ended with that agent. "
                "Run this command outside the agent.",
            )


def _require_outside_sandbox(home: Home) -> None:
    """A sandbox hides its daemon, so a client would start another, which knows no agent."""
    outer_state = os.environ.get("CORRAL_SANDBOX")
    if outer_state and (home.root is None or home.state == Path(outer_state)):
        raise CorralError(
            ErrorCode.FORBIDDEN,
            "A sandboxed command cannot reach corral's daemon. To let an agent run other agents, "
            "start it with --delegate, and have it use those tools.",
        )


def _poll_until_timeout(timeout_s: float) -> Iterator[None]:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        yield
        time.sleep(_POLL_INTERVAL_S)
    yield


@contextmanager
def _open_lock_file(path: Path, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o600)
    try:
        yield fd
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
        os.close(fd)


def _try_lock(fd: int, *, exclusive: bool) -> bool:
    try:
        fcntl.flock(fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_alive(pid: int) -> bool:
    with suppress(OSError):  # where nothing reaps orphans, an exited daemon stays a zombie
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] not in (b"Z", b"X")
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
