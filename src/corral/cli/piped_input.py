"""Decides whether a command reads its stdin, and passes the content to the request."""

from typing import Any

from corral.cli.console import Console
from corral.cli.signals import raise_on_signal
from corral.client import stdin
from corral.client.arguments import make_invalid_error
from corral.protocol.api.requests import MAX_PROMPT_CHARS, MAX_STDIN_BYTES

FIRST_BYTE_TIMEOUT_S = 3

_FILE_OPTIONS = ("input", "memory", "wake_context", "schema", "mcp_config")


def read_piped_input(console: Console, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` with the content of stdin as `prompt` or as `stdin`."""
    is_requested: bool | None = arguments["stdin"]
    if arguments.get("prompt") == "-":
        if is_requested is False:
            raise make_invalid_error(
                "prompt", "- reads stdin, which --no-stdin forbids. Drop one of them"
            )
        arguments = arguments | {"prompt": _read_prompt(), "stdin": None}
    else:
        with raise_on_signal():
            should_read = _has_input(console, arguments) if is_requested is None else is_requested
            arguments = arguments | {"stdin": stdin.resolve_stdin(should_read) or None}
    if arguments.get("prompt") == "":
        raise make_invalid_error("prompt", "it is empty. Pass the text, or - to read it from stdin")
    return arguments


def _read_prompt() -> str:
    with raise_on_signal():
        content = stdin.read_stdin()
    if len(content) > MAX_STDIN_BYTES:
        raise make_invalid_error("prompt", f"it has more than {MAX_PROMPT_CHARS} characters")
    return stdin.decode_text("prompt", content)


def _has_input(console: Console, arguments: dict[str, Any]) -> bool:
    paths = [*filter(None, map(arguments.get, _FILE_OPTIONS)), *arguments.get("attach", ())]
    if not stdin.is_stdin_redirected() or any(map(stdin.is_stdin_path, paths)):
        return False
    if stdin.wait_for_stdin(FIRST_BYTE_TIMEOUT_S):
        return True
    console.print_note(
        f"No input arrived on stdin in {FIRST_BYTE_TIMEOUT_S} s, so the work starts without it. "
        "Pass --stdin to wait for it, or --no-stdin to start at once."
    )
    return False
