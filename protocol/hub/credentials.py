"""Key files: versioned, readable only by their owner, and written atomically."""

import contextlib
import os
import tempfile
from pathlib import Path

import msgspec
from msgspec import Struct

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.hub.wire import Token

VERSION = 1


class KeyFile(Struct, kw_only=True):
    version: int = VERSION


class Credential(KeyFile):
    """An invitation's token, with this home's own key pair instead of the invitation's."""

    token: Token
    enrolled: bool = False


def read_key_file[F: KeyFile](path: Path, file_type: type[F]) -> F | None:
    try:
        content = path.read_bytes()
        version = msgspec.json.decode(content, type=KeyFile).version
        if version <= VERSION:
            return msgspec.json.decode(content, type=file_type)
        reason = f"it has version {version}, from a newer corral. Upgrade corral"
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        reason = f"{error}. Restore it from a backup, or move it away"
    raise CorralError(ErrorCode.INVALID_CONFIG, f"Cannot read {path}: {reason}.")


def write_key_file(path: Path, content: KeyFile, *, keep_existing: bool = False) -> None:
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        fd, temporary_path = tempfile.mkstemp(dir=path.parent, prefix="draft-")
        try:
            with open(fd, "wb") as file:
                file.write(msgspec.json.encode(content))
                file.flush()
                os.fsync(fd)
            with contextlib.suppress(FileExistsError):
                (os.link if keep_existing else os.replace)(temporary_path, path)
        finally:
            Path(temporary_path).unlink(missing_ok=True)
        for directory in (path.parent, path.parent.parent):
            fd = os.open(directory, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)
    except OSError as error:
        message = (
            f"Cannot write {path}: {error.strerror}. "
            f"Check free space and permissions of {path.parent}, then retry."
        )
        raise CorralError(ErrorCode.STORAGE_FAILED, message) from None


def make_already_joined_error() -> CorralError:
    message = "This home has already joined a hub. Run `corral hub leave` first."
    return CorralError(ErrorCode.INVALID_REQUEST, message)
