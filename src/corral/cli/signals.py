"""Handling of SIGINT and SIGTERM. `main` blocks both, and each command picks a handler here."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from corral.cli import exit_codes
from corral.protocol.api.errors import CorralError

CANCELLING_SIGNALS = {signal.SIGINT, signal.SIGTERM}


@contextmanager
def raise_on_signal() -> Iterator[None]:
    """Within this context, either signal raises KeyboardInterrupt."""
    for signal_number in CANCELLING_SIGNALS:
        signal.signal(signal_number, signal.default_int_handler)
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, CANCELLING_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, CANCELLING_SIGNALS)


class Canceller:
    """The first signal cancels, the second forces, and the third exits without confirmation.

    A thread receives the signals, so the main thread keeps printing the turn until the daemon
    replies, and the cancel is sent even while output is blocked. SIGURG wakes that thread to exit.
    """

    def __init__(self, cancel: Callable[[bool], object]) -> None:
        self._cancel = cancel
        self._signal_count = 0
        self._is_finished = False
        self._cancel_error: CorralError | None = None
        self._thread = threading.Thread(target=self._wait_for_signals, name="signals", daemon=True)

    @property
    def is_signalled(self) -> bool:
        return bool(self._signal_count or signal.sigpending() & CANCELLING_SIGNALS)

    def __enter__(self) -> None:
        for signal_number in CANCELLING_SIGNALS:
            signal.signal(signal_number, signal.default_int_handler)  # a shell's `&` ignores SIGINT
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG})
        self._thread.start()

    def __exit__(self, *exception_info: object) -> None:
        """Return once every signal so far has been handled."""
        self._is_finished = True
        assert self._thread.ident is not None
        signal.pthread_kill(self._thread.ident, signal.SIGURG)
        self._thread.join()
        if signal.sigpending() & CANCELLING_SIGNALS:
            self._handle_signal()
        if self._cancel_error:
            raise self._cancel_error

    def _wait_for_signals(self) -> None:
        while True:
            if signal.sigwait({*CANCELLING_SIGNALS, signal.SIGURG}) != signal.SIGURG:
                self._handle_signal()
            elif self._is_finished:
                return

    def _handle_signal(self) -> None:
        self._signal_count += 1
        try:
            self._cancel(self._signal_count > 1)
            self._cancel_error = None
        except CorralError as error:
            self._cancel_error = CorralError(error.code, f"Cannot cancel the work: {error}")
        if self._signal_count > 2:
            os._exit(exit_codes.FAILED if self._cancel_error else exit_codes.CANCELED)
