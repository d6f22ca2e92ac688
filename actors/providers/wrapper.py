"""The relayflows wrapper protocol, version 1: identify, take one request, acknowledge, answer."""

import re
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import msgspec

from corral.actors.providers.adapter import PromptInput, ProviderAdapter
from corral.actors.providers.events import (
    NotReady,
    ProviderEvent,
    Ready,
    TextChunk,
    TurnEnded,
    UsageReport,
)
from corral.actors.providers.json_lines import encode_line, repair_json
from corral.actors.providers.utf8 import decode_chunk
from corral.protocol.api.errors import ErrorCode, ErrorInfo

ARGUMENT = "--relayflows-adapter-v1"
PROTOCOL = "relayflows-agent-cli-v1"
EXECUTE, RESULT = f"{PROTOCOL}-execute", f"{PROTOCOL}-result"
HANDSHAKE_TIMEOUT_S = 10
MAX_HANDSHAKE_BYTES = 8192
MAX_OUTPUT_BYTES = 1 << 20
_EXECUTE_LINE = re.compile(rb"\n%b\r?\n" % EXECUTE.encode())


class Wrapper(ProviderAdapter, tag="wrapper", omit_defaults=True):
    ONE_SHOT: ClassVar[bool] = True
    PINNED: ClassVar[bool] = True
    ONLY_VARIABLES: ClassVar[tuple[str, ...] | None] = (
        *("PATH", "HOME", "SHELL", "USER", "LOGNAME"),
        *("TMPDIR", "TMP", "TEMP"),
        *("LANG", "LC_ALL", "LC_CTYPE", "TZ"),
    )

    stage: Literal["identify", "identified", "acknowledge", "output", "broken"] = "identify"
    data: bytes = b""  # buffered output
    output_bytes: int = 0
    is_plain: bool = False  # the output cannot be an envelope, so it is streamed
    # The end of the output, for finding an EXECUTE line that spans two chunks.
    tail: bytes = msgspec.field(default=b"\n", name="latest")

    def build_arguments(self) -> tuple[str, ...]:
        return (ARGUMENT, *self.setup.agent_arg)

    def start_handshake(self) -> tuple[ProviderEvent, ...]:
        return ()

    def encode_prompt(self, prompt: PromptInput, turn_id: str) -> bytes:
        self.stage = "acknowledge"
        request: dict[str, object] = {"protocol": PROTOCOL, "instruction": prompt.text}
        if self.setup.model:
            request["model"] = self.setup.model
        if self.setup.wake_context:
            compact_json = msgspec.json.format(self.setup.wake_context.encode(), indent=-1)
            request["wakeContext"] = msgspec.Raw(compact_json)
        return encode_line(request)

    def get_step_timeout(self) -> tuple[float, ErrorInfo] | None:
        if self.stage not in ("identify", "acknowledge") or b"\n" in self.data:
            return None
        violation = f"did not print {self._expected_line} in {HANDSHAKE_TIMEOUT_S} s"
        return HANDSHAKE_TIMEOUT_S, self._build_error(violation)

    def parse_output(self, data: bytes) -> Iterator[ProviderEvent]:
        if self.stage == "output":
            yield from self._parse_answer(data)
        elif self.stage != "broken":
            self.data += data
            yield from self._parse_handshake()

    def handle_exit(self, exit_code: int) -> Iterator[ProviderEvent]:
        yield from self.parse_output(b"")
        if self.stage == "acknowledge" and self.data:
            yield from self.parse_output(b"\n")
        if self.stage == "acknowledge":
            yield self._abort_turn(f"exited with status {exit_code} before it printed {EXECUTE}")
        elif self.stage == "output" and _EXECUTE_LINE.search(self.tail + b"\n"):
            yield self._abort_turn(f"printed {EXECUTE} twice")
        elif self.stage == "output":
            yield from self._parse_result(succeeded=exit_code == 0)

    @property
    def _expected_line(self) -> str:
        return PROTOCOL if self.stage == "identify" else EXECUTE

    def _parse_handshake(self) -> Iterator[ProviderEvent]:
        first_line, newline, rest = self.data.partition(b"\n")
        text = first_line.removesuffix(b"\r").decode(errors="replace")
        if self.stage == "identified":  # early output is buffered until the request is sent
            if len(self.data) > MAX_HANDSHAKE_BYTES + MAX_OUTPUT_BYTES:
                yield self._abort_turn("printed too much before it had the request")
        elif len(first_line) > MAX_HANDSHAKE_BYTES:
            yield self._abort_turn(f"printed a handshake line of over {MAX_HANDSHAKE_BYTES} bytes")
        elif newline and text != self._expected_line:
            yield self._abort_turn(f"printed {text[:200]!r} in place of {self._expected_line}")
        elif newline:
            self.data = b""
            self.stage = "identified" if self.stage == "identify" else "output"
            if rest:
                yield from self.parse_output(rest)
            if self.stage == "identified":
                yield Ready(None)

    def _parse_answer(self, data: bytes) -> Iterator[ProviderEvent]:
        self.output_bytes += len(data)
        window = self.tail + data
        self.tail = window[-len(EXECUTE) - 2 :]
        self.data += data
        if self.output_bytes > MAX_OUTPUT_BYTES:
            violation = f"printed more than {MAX_OUTPUT_BYTES} bytes"
            yield self._abort_turn(violation, ErrorCode.LIMIT_EXCEEDED)
        elif _EXECUTE_LINE.search(window):
            yield self._abort_turn(f"printed {EXECUTE} twice")
        elif self.is_plain or self.data.lstrip()[:1] not in (b"", b"{"):
            self.is_plain = True
            text, self.data = decode_chunk(self.data)
            yield TextChunk("text", text)

    def _parse_result(self, succeeded: bool) -> Iterator[ProviderEvent]:
        text, self.data = decode_chunk(self.data, is_last=True)
        envelope = None if self.is_plain else _parse_envelope(text)
        if envelope is not None:
            output, usage = envelope.get("output"), envelope.get("usage")
            if "output" not in envelope or not isinstance(usage, dict):
                yield self._abort_turn("printed a result without `output` or `usage`")
                return
            text = output if isinstance(output, str) else msgspec.json.encode(output).decode()
            counts: list[Any] = [usage.get(name) for name in ("input_tokens", "output_tokens")]
            yield UsageReport(*counts)
        if text:
            yield TextChunk("text", text)
        if succeeded:
            yield TurnEnded()

    def _abort_turn(self, violation: str, code: ErrorCode = ErrorCode.AGENT_ERROR) -> ProviderEvent:
        is_early = self.stage in ("identify", "identified")
        error = self._build_error(violation, code)
        self.stage, self.data = "broken", b""
        return NotReady(error) if is_early else TurnEnded(error)

    def _build_error(self, violation: str, code: ErrorCode = ErrorCode.AGENT_ERROR) -> ErrorInfo:
        if self.stage in ("identify", "identified"):
            code = ErrorCode.START_FAILED
        return ErrorInfo(code, f"The wrapper {violation}. Make it follow the protocol {PROTOCOL}.")


def _parse_envelope(text: str) -> dict[str, Any] | None:
    try:
        value = msgspec.json.decode(repair_json(text))
    except ValueError, RecursionError:
        return None
    return value if isinstance(value, dict) and value.get("protocol") == RESULT else None
