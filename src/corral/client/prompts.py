"""Builds a prompt from an instruction, stdin, memory and input, given as files or values."""

import errno
import os
from pathlib import Path
from typing import Any, TypeGuard

import msgspec

from corral.client.arguments import PathLike, make_invalid_error
from corral.client.stdin import Stdin, decode_text, resolve_stdin
from corral.protocol.api.requests import MAX_PROMPT_CHARS
lazy from corral.protocol.api.pipelines import append_input

# A path names a file. A dict or a list is the value itself.
Document = PathLike | dict[str, Any] | list[Any]
_MAX_SHOWN_PATH_CHARS = 300
_CONTENT_ADVICE = (
    ". A string is a file's path. To pass the content from Python, use a dict or a list"
)
# Numbers keep their digits, however many.
_decode_json = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


def compose_prompt(
    instruction: str,
    stdin: Stdin,
    memory: Document | None,
    input: Document | None,
    expand_prompt: bool,
) -> str:
    if stdin is False and memory is None and input is None:
        return instruction
    piped_text = decode_text("stdin", resolve_stdin(stdin))
    parts = [instruction, piped_text] if piped_text.strip() else [instruction]
    if expand_prompt and (len(parts) > 1 or memory is not None or input is not None):
        cause = "the agent would also expand mentions in stdin, `memory` or `input`"
        raise make_invalid_error("expand_prompt", f"{cause}. Drop those, or --expand-prompt")
    if memory is not None:
        if _is_path(memory):
            text: str | None = _read_file("memory", memory).strip()
        else:
            text = encode_document("memory", memory)
        parts.append(f"Memory context (journaled):\n{text}")
    prompt, encoded_input = "\n\n".join(map(str, parts)), encode_document("input", input)
    return prompt if encoded_input is None else append_input(prompt, encoded_input)


def encode_document(name: str, document: Document | None) -> str | None:
    """Compact, so that neither layout nor escapes make a repeat into a different request."""
    if document is None:
        return None
    try:
        if not _is_path(document):
            return msgspec.json.encode(document).decode()
        return msgspec.json.encode(_decode_json(_read_file(name, document))).decode()
    except (msgspec.DecodeError, RecursionError) as error:
        raise make_invalid_error(
            name, f"{document} does not contain one JSON value: {error}"
        ) from None
    except (TypeError, ValueError) as error:
        raise make_invalid_error(name, error) from None


def _is_path(document: Document) -> TypeGuard[PathLike]:
    return isinstance(document, str | os.PathLike)


def _read_file(name: str, path: PathLike) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_PROMPT_CHARS + 1)
    except OSError as error:
        shown_path = os.fspath(path)
        if len(shown_path) > _MAX_SHOWN_PATH_CHARS or not shown_path.isprintable():
            shown_path = f"{shown_path[:40]!r}..."
        reason = f"cannot read {shown_path}: {error.strerror}"
        if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
            reason += _CONTENT_ADVICE
        raise make_invalid_error(name, reason) from None
    except UnicodeDecodeError:
        raise make_invalid_error(name, f"{path} is not UTF-8. Save it as UTF-8") from None
    except ValueError as error:  # a NUL in the path
        raise make_invalid_error(name, f"{error}{_CONTENT_ADVICE}") from None
    if len(text) > MAX_PROMPT_CHARS:
        raise make_invalid_error(name, f"{path} has more than {MAX_PROMPT_CHARS} characters")
    return text
