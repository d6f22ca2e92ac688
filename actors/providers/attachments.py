"""Converts attachments to the text that agents' protocols carry."""

lazy import base64

from corral.protocol.api.requests import Attachment


def is_text(attachment: Attachment) -> bool:
    return attachment.media_type.startswith("text/")


def is_image(attachment: Attachment) -> bool:
    return attachment.media_type.startswith("image/")


def encode_base64(attachment: Attachment) -> str:
    return base64.b64encode(attachment.data).decode()


def format_text_attachment(attachment: Attachment) -> str:
    text = attachment.data.decode(errors="replace")
    return f"<attachment name={attachment.name!r}>\n{text}\n</attachment>"
