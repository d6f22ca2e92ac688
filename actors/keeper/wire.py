"""Frames between a keeper and its client. Keepers outlive upgrades: see docs/keeper.md."""

import socket
import struct
from collections.abc import Iterable, Iterator

VERSION = 3
KNOWN_VERSIONS = (1, 2, 3)  # keepers of earlier versions are still adopted

# From the keeper. The payloads are in `records`.
HELLO, STATUS, EXIT_RECORD, STDIN_CLOSED, FORK_FAILED, HOSTS_BLOCKED = 1, 2, 3, 4, 5, 6
# From the client.
START, WRITE, CLOSE_INPUT, LIMIT, TERMINATE, PROGRESS, MONITOR = 16, 17, 18, 19, 20, 21, 22

HELLO_HEADER = struct.Struct("<H")  # the version, first in every version; a KeeperIdentity follows
FORK_FAILED_BODY = struct.Struct("<H")  # errno; sent by the fork server instead of HELLO
STDIN_CLOSED_BODY = struct.Struct("<Q")  # the command's output offset
WRITE_HEADER = struct.Struct("<Q?")  # number, begins_turn; the data follows
LIMIT_BODY = struct.Struct("<dddd")  # deadline, lease (or infinity), two grace periods
TERMINATE_BODY = struct.Struct("<Bdd")  # stop level, two grace periods
PROGRESS_BODY = struct.Struct("<QQ")  # read offset, acknowledged offset
MONITOR_HEADER = struct.Struct("<QQ?")  # max_memory, max_processes (or 0), is_idle; peers follow
MONITOR_PEER = struct.Struct("<IQ")  # a keeper's pid and start_ticks

_FRAME_HEADER = struct.Struct("<BI")  # kind, size of the payload
_FIELD_HEADER = struct.Struct("<I")
_RECEIVE_BYTES = 64 << 10


def pack_fields(fields: Iterable[bytes]) -> bytes:
    return b"".join([_FIELD_HEADER.pack(len(field)) + field for field in fields])


def unpack_fields(data: bytes) -> list[bytes]:
    fields = []
    end = 0
    while end < len(data):
        start = end + _FIELD_HEADER.size
        end = start + _FIELD_HEADER.unpack_from(data, end)[0]
        fields.append(data[start:end])
    return fields


class Connection:
    """Frames over a stream socket. No method blocks."""

    def __init__(self, stream: socket.socket) -> None:
        stream.setblocking(False)
        self._stream = stream
        self._received = bytearray()
        self.unsent = bytearray()
        self.fd = stream.fileno()

    def queue_frame(self, kind: int, payload: bytes) -> None:
        self.unsent += _FRAME_HEADER.pack(kind, len(payload))
        self.unsent += payload

    def flush(self) -> None:
        try:
            del self.unsent[: self._stream.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()  # `receive` reports EOF after the peer's last frames

    def receive(self) -> bool:
        """Buffer the available bytes. Return False if the peer has closed the connection."""
        try:
            data = self._stream.recv(_RECEIVE_BYTES)
        except BlockingIOError:
            return True
        except ConnectionError:
            return False
        self._received += data
        return bool(data)

    def read_frames(self) -> Iterator[tuple[int, bytes]]:
        """Yield complete frames. Those that the caller does not consume stay buffered."""
        received = self._received
        while len(received) >= _FRAME_HEADER.size:
            kind, size = _FRAME_HEADER.unpack_from(received)
            end = _FRAME_HEADER.size + size
            if len(received) < end:
                return
            payload = bytes(received[_FRAME_HEADER.size : end])
            del received[:end]
            yield kind, payload

    def close(self) -> None:
        self._stream.close()
