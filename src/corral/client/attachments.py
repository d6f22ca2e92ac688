"""Reads the files of `attach`. Content decides the media type, because vendors check it."""

import os
import re
from collections.abc import Iterable

from corral.client.arguments import PathLike, make_invalid_error
from corral.client.stdin import decode_text
from corral.protocol.api.errors import CorralError
from corral.protocol.api.requests import MAX_ATTACHMENT_BYTES, Attachment, MediaType

_SIGNATURES: dict[MediaType, bytes] = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF.{4}WEBP",
    "application/pdf": rb"%PDF-",
}


def read_attachments(paths: Iterable[PathLike]) -> list[Attachment]:
    attachments, remaining_bytes = [], MAX_ATTACHMENT_BYTES
    for path in paths:
        try:
            with open(os.fspath(path), "rb") as file:
                content = file.read(remaining_bytes + 1)
        except OSError as error:
            raise make_invalid_error("attach", f"cannot read {path}: {error.strerror}") from None
        except (TypeError, ValueError) as error:
            raise make_invalid_error("attach", error) from None
        if (remaining_bytes := remaining_bytes - len(content)) < 0:
            cause = f"with {path}, the files have more than {MAX_ATTACHMENT_BYTES >> 20} MiB"
            raise make_invalid_error("attach", f"{cause}. Name it in the prompt instead")
        attachments.append(_build_attachment(path, content))
    return attachments


def _build_attachment(path: PathLike, content: bytes) -> Attachment:
    name = os.fsencode(os.path.basename(path)).decode(errors="replace")
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, content):
            if _is_truncated(media_type, content):
                raise make_invalid_error("attach", f"the image {path} is truncated. Save it again")
            return Attachment(name, media_type, content)
    try:
        if b"\0" not in content:
            return Attachment(name, "text/plain", decode_text("attach", content).encode())
    except CorralError:
        pass
    cause = f"{path} is not UTF-8 text, a PDF, or a PNG, JPEG, GIF or WebP image"
    raise make_invalid_error("attach", f"{cause}. Convert it, or name it in the prompt instead")


def _is_truncated(media_type: MediaType, content: bytes) -> bool:
    """Claude Code would replace such an image with a notice, and its turn would succeed."""
    match media_type:
        case "image/png":
            return b"IEND" not in content
        case "image/jpeg":
            return b"\xff\xd9" not in content
        case "image/gif":
            return b"\0;" not in content
        case "image/webp":
            return len(content) < int.from_bytes(content[4:8], "little")
    return False
