"""Parses a TOML file's bytes. Workspace jobs use this, so it imports nothing slow."""

import tomllib
import unicodedata
from typing import Any


def parse_toml(content: bytes) -> dict[str, Any]:
    """Raise a ValueError that names the cause. It quotes no line, which might contain a secret."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("TOML must be saved as UTF-8, and this file is not") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"This is not TOML: {error}{_get_hint(error)}") from None


def _get_hint(error: tomllib.TOMLDecodeError) -> str:
    """Describe the character at the error's position, if it is easy to misread."""
    character = error.doc[error.pos : error.pos + 1]  # tomllib has replaced CRLF with LF in `doc`
    if character == "\r":
        return ". Lines must end with LF or CRLF, and this one ends with CR"
    if not character.isascii():
        return f". The character there is {unicodedata.name(character, ascii(character))}"
    if character == "`":
        return ". The character there is a backtick, as in Markdown"
    if character.isalpha() and error.msg == "Invalid value":
        return '. Text needs "quotes"'
    return ""
