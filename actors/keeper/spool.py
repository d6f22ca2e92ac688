"""The spool file: a header with the keeper's status and identity, then stdout in a ring buffer."""

import os
from collections.abc import Iterator
from contextlib import suppress

from corral.actors.keeper import files
from corral.actors.keeper.records import KeeperIdentity, KeeperStatus

CAPACITY = 128 << 20
_IDENTITY_POSITION = 512  # the first sector holds only the status
_RING_POSITION = 8192


def list_extents(offset: int, size: int, capacity: int) -> Iterator[tuple[int, int]]:
    """Yield the file position and length of a range of the stream: two extents if it wraps."""
    while size > 0:
        ring_offset = offset % capacity
        length = min(size, capacity - ring_offset)
        yield _RING_POSITION + ring_offset, length
        offset += length
        size -= length


class SpoolWriter:
    """Used by the keeper. It advances `status.end_offset` and `status.start_offset`."""

    def __init__(
        self,
        directory: str,
        identity: KeeperIdentity,
        status: KeeperStatus,
        capacity: int = CAPACITY,
    ) -> None:
        self._status = status
        self._capacity = capacity
        path = f"{directory}/{files.SPOOL}"
        # Allocate the header now, so that the status can be saved even when the disk is full.
        with open(path, "xb") as file:
            file.write(files.add_checksum_header(status.pack()).ljust(_IDENTITY_POSITION, b"\0"))
            file.write(files.add_checksum_header(identity.pack()))
        self.fd = os.open(path, os.O_WRONLY)

    def append(self, data: bytes) -> int:
        """Store as much of `data` as fits in the ring and on the disk. Return the byte count."""
        status = self._status
        size = min(len(data), status.start_offset + self._capacity - status.end_offset)
        stored_bytes = 0
        with suppress(OSError):
            for position, length in list_extents(status.end_offset, size, self._capacity):
                chunk = data[stored_bytes : stored_bytes + length]
                written_bytes = os.pwrite(self.fd, chunk, position)
                stored_bytes += written_bytes
                if written_bytes < length:
                    break
        status.end_offset += stored_bytes
        return stored_bytes

    def release(self, offset: int) -> list[tuple[int, int]]:
        """Let the ring reuse the space before `offset`. Return the extents that are now free."""
        status = self._status
        start = status.start_offset
        status.start_offset = max(start, min(offset, status.end_offset))
        if status.start_offset > start:
            # Save before reuse, so that no reader mistakes new bytes for the released ones.
            self.save_status(status.pack())
        return list(list_extents(start, status.start_offset - start, self._capacity))

    def save_status(self, packed_status: bytes) -> bool:
        """Store the status for a client that finds this keeper killed. Return False on failure."""
        try:
            os.pwrite(self.fd, files.add_checksum_header(packed_status), 0)
        except OSError:
            return False
        return True


class SpoolReader:
    """Used by the client, whether the keeper is running, has exited or was killed."""

    def __init__(self, directory: str, capacity: int = CAPACITY) -> None:
        self._fd = os.open(f"{directory}/{files.SPOOL}", os.O_RDONLY)
        self._capacity = capacity

    def read(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes: fewer where the ring wraps, none if the file is truncated."""
        position, length = next(list_extents(offset, size, self._capacity))
        return os.pread(self._fd, length, position)

    def close(self) -> None:
        os.close(self._fd)


def read_header(directory: str) -> tuple[KeeperIdentity | None, KeeperStatus | None]:
    try:
        with open(f"{directory}/{files.SPOOL}", "rb") as file:
            header = file.read(_RING_POSITION)
    except FileNotFoundError, NotADirectoryError:
        return None, None
    status = files.extract_record(header)
    identity = files.extract_record(header[_IDENTITY_POSITION:])
    return (
        KeeperIdentity.unpack(identity) if identity else None,
        KeeperStatus.unpack(status) if status else None,
    )
