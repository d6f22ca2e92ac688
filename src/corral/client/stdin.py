"""Reads this process's stdin, for a prompt or for a command's input."""

import os
import stat
import sys
lazy import select

from corral.client.arguments import make_invalid_error
from corral.protocol.api.requests import MAX_STDIN_BYTES

# The content itself, or whether to read this process's stdin.
Stdin = bool | str | bytes

_FILE_DESCRIPTOR = 0


def resolve_stdin(stdin: Stdin) -> bytes:
    """Return the content that `stdin` stands for."""
    if isinstance(stdin, bool):
        content = read_stdin() if stdin else b""
    elif isinstance(stdin, str | bytes):
        content = stdin.encode(errors="surrogateescape") if isinstance(stdin, str) else stdin
    else:
        raise make_invalid_error(
            "stdin", f"expected text, bytes or a bool, not {type(stdin).__name__}"
        )
    if len(content) > MAX_STDIN_BYTES:
        advice = "Put it in a file that the work reads itself, or pass --no-stdin"
        raise make_invalid_error("stdin", f"it has more than {MAX_STDIN_BYTES >> 20} MiB. {advice}")
    return content


def read_stdin() -> bytes:
    """Read to the end of file, or to one byte past MAX_STDIN_BYTES."""
    content = bytearray()
    try:
        while sys.stdin and len(content) <= MAX_STDIN_BYTES:
            wait_for_stdin(None)  # another process may have made the descriptor non-blocking
            if not (chunk := os.read(_FILE_DESCRIPTOR, 1 << 20)):
                break
            content += chunk
    except OSError as error:
        raise make_invalid_error("stdin", f"it cannot be read: {error.strerror}") from None
    return bytes(content)


def wait_for_stdin(timeout_s: float | None) -> bool:
    """Return whether stdin has a byte to read, or has reached its end of file."""
    return bool(select.select([_FILE_DESCRIPTOR], [], [], timeout_s)[0])


def is_stdin_redirected() -> bool:
    """Whether stdin is a pipe, or a file of which no other process has read a part."""
    if not sys.stdin:
        return False
    mode = os.fstat(_FILE_DESCRIPTOR).st_mode
    if stat.S_ISREG(mode):
        return os.lseek(_FILE_DESCRIPTOR, 0, os.SEEK_CUR) == 0
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)  # Node.js and ksh pipe through sockets


def is_stdin_path(path: str) -> bool:
    """Whether `path` names the same pipe or file as stdin, as /dev/stdin does."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(_FILE_DESCRIPTOR))
    except OSError, ValueError:
        return False


def decode_text(name: str, content: bytes) -> str:
    """Drop a BOM, and convert CRLF to LF if every line ends with it."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        cause = f"stdin is not UTF-8 (at byte {error.start}). Convert it, as with iconv"
        raise make_invalid_error(name, cause) from None
    # In a patch, whose CRs count, some lines end with a plain LF.
    return text.replace("\r\n", "\n") if text.count("\r\n") == text.count("\n") else text
