"""Spawns the daemon, detached from the session, descriptors and secrets of the client."""

import fcntl
import os
import select
import signal
import subprocess
import sys
import threading
from functools import partial

from corral.protocol.api.codec import Decoder
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.storage.home import Home

MAX_ATTEMPTS = 5
READY_TIMEOUT_S = 60.0
_READY = b"ok\n"

# The daemon outlives the client, so it must not inherit the client's secrets.
_ALLOWED_NAMES = {"PATH", "HOME", "LANG", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "CORRAL_CGROUP"}
_ALLOWED_NAMES |= {"PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYTHONUTF8"}
_ALLOWED_NAMES |= {"PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX"}
_ALLOWED_PREFIXES = ("LC_", "XDG_")


def build_command(home: Home, *options: str) -> list[str]:
    home_options = ["--home", str(home.root)] if home.root else []
    return [sys.executable, "-P", "-m", "corral.actors.daemon", *options, *home_options]


def build_environment() -> dict[str, str]:
    variables = {
        name: value
        for name, value in os.environ.items()
        if name in _ALLOWED_NAMES or name.startswith(_ALLOWED_PREFIXES)
    }
    if search_path := variables.get("PYTHONPATH"):  # the daemon runs in `/`
        variables["PYTHONPATH"] = os.pathsep.join(
            map(os.path.abspath, search_path.split(os.pathsep))
        )
    return variables


def launch_daemon(home: Home) -> None:
    """Return once the daemon is ready, or raise what it reports."""
    for _ in range(MAX_ATTEMPTS):
        report = _spawn_and_read_report(home)
        if report == _READY:
            return
        if report:
            error = Decoder(ErrorInfo).decode(report)
            raise CorralError(error.code, error.message)
    raise CorralError(
        ErrorCode.DAEMON_UNAVAILABLE,
        f"The daemon died {MAX_ATTEMPTS} times while starting. See {home.log}.",
    )


def _spawn_and_read_report(home: Home) -> bytes:
    read_end, write_end = os.pipe()
    with open(read_end, "rb", buffering=0) as pipe:
        try:
            daemon = _spawn_daemon(home, write_end)
        finally:
            os.close(write_end)
        threading.Thread(
            target=_reap_daemon, args=(daemon,), name="corral-reaper", daemon=True
        ).start()
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        report = b""
        while report != _READY:
            if not poller.poll(READY_TIMEOUT_S * 1000):
                raise CorralError(
                    ErrorCode.DAEMON_UNAVAILABLE,
                    f"The daemon is not ready after {READY_TIMEOUT_S:g} s. See {home.log}.",
                )
            if not (chunk := pipe.read(65536)):
                break
            report += chunk
        return report


def _spawn_daemon(home: Home, write_end: int) -> subprocess.Popen[bytes]:
    ready_fd = fcntl.fcntl(
        write_end, fcntl.F_DUPFD_CLOEXEC, 3
    )  # this process's stdio may be closed
    with open(ready_fd, "wb"), open(home.log, "ab", opener=partial(os.open, mode=0o600)) as log:
        return subprocess.Popen(
            build_command(home, "--ready-fd", str(ready_fd)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            pass_fds=[ready_fd],
            cwd="/",
            env=build_environment(),
            start_new_session=True,
        )


def _reap_daemon(daemon: subprocess.Popen[bytes]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # for the main thread
    daemon.wait()
