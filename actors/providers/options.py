"""Finds the options that a provider cannot honour, as far as that is known before a handshake."""

from collections.abc import Sequence
from typing import Protocol

from corral.actors.providers import acp_options
from corral.actors.providers.agent_arguments import find_refused_argument
from corral.actors.providers.attachments import is_image, is_text
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.mcp_servers import decode_mcp_config
from corral.protocol.api.requests import Attachment, Mode
from corral.protocol.config.file import EXEC

_MAX_CODEX_TEXT_CHARS = 1 << 20  # of a turn's whole input
# An agent ignores any other level, or passes it on unchecked.
_EFFORT_LEVELS = {
    "claude": ("low", "medium", "high", "xhigh", "max"),
    "codex": ("none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra", "persistent"),
}


class AgentOptions(Protocol):
    """A Run or Create request, or an AgentRecord."""

    @property
    def mode(self) -> Mode: ...
    @property
    def system_prompt(self) -> str | None: ...
    @property
    def effort(self) -> str | None: ...
    @property
    def add_dir(self) -> tuple[str, ...]: ...
    @property
    def mcp_config(self) -> str | None: ...
    @property
    def agent_arg(self) -> tuple[str, ...]: ...


def check_options(
    provider_name: str,
    kind: str,
    program: str | None,
    options: AgentOptions,
    attachments: Sequence[Attachment] = (),
    is_fork: bool = False,
    is_untrusted: bool = False,
) -> ErrorInfo | None:
    """`kind` and `program` are those of the config.file.Provider."""
    if kind in ("command", "wrapper"):
        values = {
            "--system-prompt": options.system_prompt,
            "--effort": options.effort,
            "--attach": attachments,
            "--add-dir": options.add_dir,
            "--mcp-config": options.mcp_config,
            "--fork": is_fork,
            "--agent-arg": provider_name == EXEC and options.agent_arg,
        }
        names = ", ".join(name for name, value in values.items() if value)
        reason = names and f"{names}: it is a {kind}, not an agent. Use another provider"
    else:
        is_llm = options.mode == "llm"
        reason = _find_unsupported_option(
            kind, program, options, attachments
        ) or find_refused_argument(options.agent_arg, kind, program, is_llm, is_untrusted)
    if not reason:
        return None
    message = f"The provider {provider_name!r} cannot take {reason}."
    return ErrorInfo(ErrorCode.UNSUPPORTED_OPTION, message)


def _find_unsupported_option(
    kind: str, program: str | None, options: AgentOptions, attachments: Sequence[Attachment]
) -> str:
    if options.mcp_config and options.mode == "llm":
        return "--mcp-config with `--mode llm`, which has no tools. Remove one of them"
    if kind == "acp":
        return acp_options.find_unsupported_option(program, options.agent_arg, options.add_dir)
    levels = _EFFORT_LEVELS.get(kind)
    if levels and options.effort not in (None, *levels):
        return f"--effort {options.effort!r}. Use one of {', '.join(levels)}"
    return _find_unsupported_codex_option(options, attachments) if kind == "codex" else ""


def _find_unsupported_codex_option(options: AgentOptions, attachments: Sequence[Attachment]) -> str:
    for name, server in decode_mcp_config(options.mcp_config).items():
        if server.sse:
            return f"--mcp-config: the server {name!r} uses sse. Use its streamable HTTP endpoint"
    texts = (item.data.decode(errors="replace") for item in attachments if is_text(item))
    if sum(map(len, texts)) >= _MAX_CODEX_TEXT_CHARS:
        return (
            f"--attach with {_MAX_CODEX_TEXT_CHARS:,} characters of text or more. Name the file in "
            "the prompt"
        )
    for attachment in attachments:
        if not (is_text(attachment) or is_image(attachment)):
            return (
                f"--attach {attachment.name!r}, of type {attachment.media_type}. Attach text or "
                "an image, or name the file in the prompt"
            )
    return ""
