"""The daemon's entry point. Clients start it; users run `corral daemon`."""

import argparse
import contextlib
import functools
import gc
import logging
import os
import signal

from corral.actors.daemon import logs, malloc_tuning
from corral.actors.daemon.resource_limits import reset_resource_limits
from corral.protocol.api import codec
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.storage.home import Home


def main() -> int:
    gc.disable()  # importing the actors is most of the start-up, and creates no garbage
    from corral.actors.daemon.daemon import Daemon  # before the umask: bytecode is for all users

    gc.freeze()
    gc.enable()
    formatter_class = functools.partial(
        argparse.HelpFormatter, width=80
    )  # detection would import shutil
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter_class)
    parser.add_argument("--home")
    parser.add_argument("--foreground", action="store_true")
    parser.add_argument("--json", action="store_true", help="print the final status on stdout")
    parser.add_argument(
        "--ready-fd", type=int, help="receives `ok` or an error, and is then closed"
    )
    parser.add_argument("--lock-fd", type=int, help="the lock of a daemon that lost its supervisor")
    parser.add_argument("--journal-lock-fd", type=int, help="that daemon's lock on the journal")
    options = parser.parse_args()

    os.umask(0o077)
    reset_resource_limits(is_service=options.foreground)
    malloc_tuning.pin_thresholds()
    home = Home(options.home)
    logs.install(home.log, also_to_stderr=options.foreground)
    os.chdir("/")
    daemon = Daemon(
        home,
        is_self_restarting=not options.foreground,
        inherited_lock=options.lock_fd,
        inherited_journal_lock=options.journal_lock_fd,
    )
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: daemon.quit())
    if not options.foreground:
        _reset_inherited_signals()
    ready_fds: list[int] = [] if options.ready_fd is None else [options.ready_fd]
    daemon.supervisor_only_fds += ready_fds

    def report_start(line: bytes = b"ok\n") -> None:
        while ready_fds:
            daemon.supervisor_only_fds.remove(fd := ready_fds.pop())
            with contextlib.suppress(BrokenPipeError), open(fd, "wb", buffering=0) as pipe:
                pipe.write(line)

    try:
        if not daemon.run(report_start) and options.foreground:
            message = f"A daemon already serves {home.state}. Replace it with --replace."
            raise CorralError(ErrorCode.DAEMON_UNAVAILABLE, message)
    except OSError as error:
        failure = CorralError(ErrorCode.STORAGE_FAILED, f"The daemon cannot start: {error}.")
    except CorralError as error:
        failure = error
    else:
        report_start()
        if options.json:
            _print_json({"running": False, "processes": []})
        return 0
    logging.getLogger("corral").error("%s", failure)
    report_start(codec.encode(failure.problem))
    if options.json:
        _print_json({"error": failure.problem})
    return 1


def _reset_inherited_signals() -> None:
    """Undo the parent's signal mask and SIG_IGN. Python itself ignores SIGPIPE and SIGXFSZ."""
    for signal_number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(signal_number) == signal.SIG_IGN:
            signal.signal(signal_number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _print_json(value: object) -> None:
    with contextlib.suppress(OSError):
        os.write(1, codec.encode(value).rstrip() + b"\n")


os._exit(main())  # everything is closed, and a client is waiting for this process to be gone
