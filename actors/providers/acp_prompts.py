"""Builds the content blocks of an ACP prompt."""

import re
from collections.abc import Collection, Iterator
from itertools import pairwise
lazy from urllib.parse import quote

from corral.actors.providers import attachments
from corral.actors.providers.acp_traits import Traits
from corral.actors.providers.adapter import PromptInput, build_unsupported_error
from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.requests import Attachment

type Block = dict[str, object]

# Agents trim whitespace, and some strip invisible characters, before they look for a command.
_LITERAL_PREFIX = "Message:\n"
_LITERAL_SUFFIX = "(End of message)"
# `$name`, or a link such as `[$name](path)`. Codex finds one only within a single block.
_SKILL_MENTION = r"(?a)\[[$@](?=[\w:-]+\]\s*\()|\$(?=([\w:-]+))"


def build_blocks(
    prompt: PromptInput, traits: Traits, skills: Collection[str] | None
) -> list[Block]:
    """`skills` are the names that the agent has listed, or None if it has not yet done so."""
    blocks = [block for entry in prompt.attachments for block in _build_attachment_blocks(entry)]
    if not prompt.expand:
        blocks += map(_build_text_block, _build_literal_texts(prompt.text, traits))
    if traits.expands_skills:
        blocks = [part for block in blocks for part in _split_skill_mentions(block, skills)]
    # The prompt comes last, because some agents expand mentions only in the last block.
    return [*blocks, _build_text_block(prompt.text)] if prompt.expand else blocks


def check_attachments(
    prompt: PromptInput, traits: Traits, capabilities: Collection[str]
) -> ErrorInfo | None:
    """`capabilities` are the names of the agent's `promptCapabilities`."""
    takes_documents = "embeddedContext" in capabilities and not traits.ignores_documents
    for attachment in prompt.attachments:
        if prompt.expand and _is_command(prompt.text, traits):
            return build_unsupported_error("--attach with a command. Send them in separate prompts")
        is_supported = (
            "image" in capabilities if attachments.is_image(attachment) else takes_documents
        )
        if not (is_supported or attachments.is_text(attachment)):
            return build_unsupported_error(
                f"--attach {attachment.name!r}, of type {attachment.media_type}. Attach text, or "
                "name the file in the prompt"
            )
    return None


def _is_command(text: str, traits: Traits) -> bool:
    return text.replace("\ufeff", "").lstrip().startswith(traits.command_prefixes)


def _build_literal_texts(text: str, traits: Traits) -> list[str]:
    """Return texts in which the agent finds no command or mention."""
    if _is_command(text, traits):
        text = _LITERAL_PREFIX + text
    return [text, _LITERAL_SUFFIX] if traits.expands_last_block and "@" in text else [text]


def _split_skill_mentions(block: Block, skills: Collection[str] | None) -> Iterator[Block]:
    if not isinstance(text := block.get("text"), str):
        yield block
        return
    offsets = (
        mention.end()
        for mention in re.finditer(_SKILL_MENTION, text)
        if (name := mention[1]) is None
        or (name != name.upper() if skills is None else name in skills)
    )
    for start, end in pairwise((0, *offsets, len(text))):
        yield _build_text_block(text[start:end])


def _build_text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def _build_attachment_blocks(attachment: Attachment) -> list[Block]:
    if attachments.is_text(attachment):
        return [_build_text_block(attachments.format_text_attachment(attachment) + "\n")]
    data, media_type = attachments.encode_base64(attachment), attachment.media_type
    if attachments.is_image(attachment):
        return [{"type": "image", "mimeType": media_type, "data": data}]
    uri = f"attachment:///{quote(attachment.name)}"
    resource = {"uri": uri, "mimeType": media_type, "blob": data}
    # gemini joins the URI and the next block with no separator.
    return [{"type": "resource", "resource": resource}, _build_text_block(" (attached)\n")]
