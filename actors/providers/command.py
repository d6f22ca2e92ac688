"""The adapter for a plain command: stdin is the prompt, stdout the answer, and 0 is success."""

from collections.abc import Iterator
from typing import ClassVar, Literal

from corral.actors.providers.adapter import PromptInput, ProviderAdapter
from corral.actors.providers.events import ProviderEvent, Ready, TextChunk, TurnEnded
from corral.actors.providers.utf8 import decode_chunk
from corral.protocol.api.command_output import REPLACEMENT_CHARACTER
from corral.protocol.messages.keepers import ESCAPE, STDERR_MARK, STDOUT_ESCAPES, STDOUT_MARK


class Command(ProviderAdapter, tag="command", omit_defaults=True):
    """For `exec`, the command comes in `setup.argv`, and the prompt only describes it."""

    ONE_SHOT: ClassVar[bool] = True
    PLAIN_INPUT: ClassVar[bool] = True
    REPORTS_USAGE: ClassVar[bool] = False
    STDERR: ClassVar[Literal["tail", "marked"]] = "marked"

    in_stderr: bool = False
    stdout_rest: bytes = b""
    stderr_rest: bytes = b""
    is_escaped: bool = False  # False under a version 1 keeper
    escape_rest: bytes = b""  # the first byte of an escape sequence

    def build_arguments(self) -> tuple[str, ...]:
        return (*self.setup.argv, *self.setup.agent_arg)

    def start_handshake(self) -> Iterator[ProviderEvent]:
        self.is_escaped = True
        yield Ready(None)

    def encode_prompt(self, prompt: PromptInput, turn_id: str) -> bytes:
        return b"" if self.setup.argv else prompt.text.encode()

    def parse_output(self, data: bytes) -> Iterator[ProviderEvent]:
        while data:
            chunk, marker, data = data.partition(STDOUT_MARK if self.in_stderr else STDERR_MARK)
            yield from self._decode_output(chunk, self.in_stderr)
            self.in_stderr ^= bool(marker)

    def handle_exit(self, exit_code: int) -> Iterator[ProviderEvent]:
        for is_stderr in (False, True):
            yield from self._decode_output(b"", is_stderr, is_last=True)
        if exit_code == 0:
            yield TurnEnded()

    def _decode_output(
        self, chunk: bytes, is_stderr: bool, is_last: bool = False
    ) -> Iterator[TextChunk]:
        raw = None
        if is_stderr:
            text, self.stderr_rest = decode_chunk(self.stderr_rest + chunk, is_last)
        else:
            content = self.stdout_rest + self._unescape(chunk)
            text, self.stdout_rest = decode_chunk(content, is_last)
            if REPLACEMENT_CHARACTER in text and (self.is_escaped or ESCAPE not in content):
                raw = content[: len(content) - len(self.stdout_rest)]
        if text:
            yield TextChunk("stderr" if is_stderr else "text", text, raw)

    def _unescape(self, chunk: bytes) -> bytes:
        chunk = self.escape_rest + chunk
        if self.is_escaped and ESCAPE in chunk:
            self.escape_rest = ESCAPE if chunk.endswith(ESCAPE) else b""
            chunk = chunk.removesuffix(ESCAPE)
            for byte, escaped in reversed(STDOUT_ESCAPES):
                chunk = chunk.replace(escaped, byte)
        return chunk
