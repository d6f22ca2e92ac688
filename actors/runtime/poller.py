"""One wait for ZeroMQ sockets and file descriptors."""

import math
import selectors

import zmq

from corral.actors.runtime.interfaces import Callback
from corral.protocol.sockets import Socket

# A poll's timeout excludes time in system suspend, so return to the caller at least this often.
_MAX_TIMEOUT_S = 1.0
_POLLIN = int(zmq.POLLIN)


class Poller:
    """Descriptors are nested in an epoll instance, so a poll costs the same for any number."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._callbacks: dict[Socket | int, Callback] = {self._selector.fileno(): self._serve_files}
        self._poll_items = [(source, _POLLIN) for source in self._callbacks]

    def poll(self, timeout_s: float) -> list[Callback]:
        """Return the callbacks of all sources that are ready."""
        timeout_ms = -1
        if timeout_s < math.inf:
            timeout_ms = math.ceil(min(max(timeout_s, 0), _MAX_TIMEOUT_S) * 1e3)
        ready_items = zmq.zmq_poll(self._poll_items, timeout_ms)
        return [self._callbacks[source] for source, _ in ready_items]

    def watch(self, fd: int, on_read: Callback | None, on_write: Callback | None = None) -> None:
        events = (selectors.EVENT_READ if on_read else 0) | (
            selectors.EVENT_WRITE if on_write else 0
        )
        if fd not in self._selector.get_map():
            if events:
                self._selector.register(fd, events, (on_read, on_write))
        elif events:
            self._selector.modify(fd, events, (on_read, on_write))
        else:
            self._selector.unregister(fd)

    def watch_socket(self, socket: Socket, on_read: Callback | None) -> None:
        if on_read:
            self._callbacks[socket] = on_read
        else:
            del self._callbacks[socket]
        self._poll_items = [(source, _POLLIN) for source in self._callbacks]

    def close(self) -> None:
        self._selector.close()

    def _serve_files(self) -> None:
        keys_by_fd = self._selector.get_map()
        for key, events in self._selector.select(0):
            for index, event in enumerate((selectors.EVENT_READ, selectors.EVENT_WRITE)):
                # An earlier callback may have modified or unregistered this descriptor.
                current_key = keys_by_fd.get(key.fd)
                if events & event and current_key and current_key.data[index]:
                    current_key.data[index]()
