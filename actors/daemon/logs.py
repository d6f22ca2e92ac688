"""The daemon's log: JSON Lines, which all its processes append to, within a fixed size."""

import contextlib
import fcntl
import logging
import os
from datetime import UTC, datetime
from pathlib import Path

import msgspec

MAX_BYTES = 4 << 20
BACKUP_COUNT = 3


def install(path: Path, also_to_stderr: bool) -> None:
    logging.basicConfig(
        format="%(levelname)s %(message)s",
        handlers=[LogFile(path), *([logging.StreamHandler()] if also_to_stderr else [])],
    )
    logging.getLogger("corral").setLevel(logging.INFO)


class LogFile(logging.Handler):
    """Rotates by copying, because the same file is the stderr of each of the daemon's processes."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError), open(self._path, "ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_size >= MAX_BYTES:
                self._rotate_files()
            file.write(_format_record(record))

    def _rotate_files(self) -> None:
        backups = [Path(f"{self._path}.{number}") for number in range(1, BACKUP_COUNT + 1)]
        for source, target in zip(backups[-2::-1], backups[::-1], strict=False):
            with contextlib.suppress(FileNotFoundError):
                source.replace(target)
        with contextlib.suppress(OSError):  # on a full disk, the newest lines matter most
            backups[0].write_bytes(self._path.read_bytes())
        os.truncate(self._path, 0)


def _format_record(record: logging.LogRecord) -> bytes:
    fields = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname.lower(),
        "pid": record.process,
        "message": _escape_surrogates(record.getMessage()),
    }
    if record.exc_info:
        fields["exception"] = _escape_surrogates(
            logging.Formatter().formatException(record.exc_info)
        )
    return msgspec.json.encode(fields) + b"\n"


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
