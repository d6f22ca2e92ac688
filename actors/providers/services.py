"""The file and terminal requests that an agent can send to corral, and their results."""

from typing import Literal

from msgspec import Struct

from corral.protocol.redaction import Unredacted


class ReadFile(Struct, frozen=True, tag="ReadFile"):
    path: str
    first_line: int = 1
    lines: int | None = None


class WriteFile(Struct, frozen=True, tag="WriteFile"):
    path: str
    text: str


class OpenTerminal(Struct, frozen=True, tag="OpenTerminal"):
    command: str  # a shell command line if `arguments` is empty
    arguments: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()
    cwd: Unredacted[str | None] = None
    limit_bytes: int | None = None


class UseTerminal(Struct, frozen=True, tag="UseTerminal"):
    terminal: int
    action: Literal["output", "wait", "kill", "release"]


Service = ReadFile | WriteFile | OpenTerminal | UseTerminal


class Served(Struct, frozen=True, tag="Served"):
    pass


class Refused(Struct, frozen=True, tag="Refused"):
    reason: Literal["missing", "invalid", "denied", "canceled", "failed"]
    message: str


class FileText(Struct, frozen=True, tag="FileText"):
    text: str


class TerminalOpened(Struct, frozen=True, tag="TerminalOpened"):
    terminal: int


class TerminalExit(Struct, frozen=True, tag="TerminalExit"):
    exit_code: int | None  # a signal is negative


class TerminalOutput(Struct, frozen=True, tag="TerminalOutput"):
    text: str
    truncated: bool
    exit: TerminalExit | None


ServiceResult = Served | Refused | FileText | TerminalOpened | TerminalExit | TerminalOutput
