"""A keeper's directory, and the checksum header that detects a partly written record.

A keeper prepares the directory under a spare name, and renames it just before it runs the command.
The rename atomically marks the start, and can succeed only once for each name.
"""

import os
import struct
from binascii import crc32
from contextlib import suppress

from corral.actors.keeper.records import ExitRecord

VERSION = 2
_KNOWN_VERSIONS = (1, 2)  # version 1 has a shorter KeeperStatus
SOCKET = "keeper.sock"
SPOOL = "spool"
EXIT = "exit"
BLOCKED_HOSTS = "blocked-hosts"  # lines, as in a HOSTS_BLOCKED frame
SPARE_PREFIX = ".spare-"
CRASH_LOG = "crashes.log"  # in the parent of the keepers' directories

_MAGIC = b"CRLK"
_HEADER = struct.Struct("<4sHII")  # magic, version, size, CRC-32


def make_spare_name(pid: int, start_ticks: int) -> str:
    return f"{SPARE_PREFIX}{pid}-{start_ticks}"


def add_checksum_header(record: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, len(record), crc32(record)) + record


def extract_record(data: bytes) -> bytes | None:
    """Return the record at the start of `data`, or None if it is corrupt or of unknown version."""
    if len(data) < _HEADER.size:
        return None
    magic, version, size, checksum = _HEADER.unpack_from(data)
    record = data[_HEADER.size : _HEADER.size + size]
    is_valid = (magic, size, checksum) == (_MAGIC, len(record), crc32(record))
    return record if is_valid and version in _KNOWN_VERSIONS else None


def write_exit_record(directory: str, exit_record: ExitRecord) -> bool:
    """Return False if the write fails."""
    try:
        with open(f"{directory}/{EXIT}", "wb") as file:
            file.write(add_checksum_header(exit_record.pack()))
    except OSError:
        return False
    return True


def read_exit_record(directory: str) -> ExitRecord | None:
    try:
        with open(f"{directory}/{EXIT}", "rb") as file:
            record = extract_record(file.read())
    except FileNotFoundError, NotADirectoryError:
        return None
    return ExitRecord.unpack(record) if record else None


def remove_directory(directory: str) -> None:
    # Delete the exit record last, so that it survives an interrupted removal.
    for name in (SOCKET, SPOOL, BLOCKED_HOSTS, EXIT):
        with suppress(OSError):
            os.unlink(f"{directory}/{name}")
    with suppress(OSError):
        os.rmdir(directory)
