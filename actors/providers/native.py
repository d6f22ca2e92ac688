"""The base of the Claude Code and Codex adapters, where a turn can span several native turns."""

from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec import field

from corral.actors.providers.adapter import ProviderAdapter
from corral.actors.providers.errors import build_error, build_outage
from corral.actors.providers.events import (
    NewAnswer,
    ProviderEvent,
    Retrying,
    TextChunk,
    TurnEnded,
    TurnStarted,
    UsageReport,
    is_count,
)
from corral.actors.providers.json_lines import encode_token
from corral.actors.providers.json_values import get_field, get_string
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.redaction import Unredacted

MAX_TOKENS = (1 << 53) - 1

_INVALID_USAGE = ErrorInfo(
    ErrorCode.AGENT_ERROR, "The agent's token counts are negative or not whole. Update it."
)


class NativeAdapter(ProviderAdapter):
    CAN_STEER: ClassVar[bool] = True

    ready: bool = False
    model: Unredacted[str | None] = None
    prompted: bool = False  # a turn that corral started is open
    unprompted: bool = False  # a turn that the agent started is open
    outcome: TurnEnded = TurnEnded()  # the result of the agent's latest native turn
    # In a checkpoint of 0.1.0: the error for which the adapter interrupted the agent's retries.
    fatal_retry_error: ErrorInfo | None = field(default=None, name="gave_up_on")
    limit_reset_at: float | None = None  # Unix time, while the account is at a usage limit
    has_invalid_usage: bool = field(default=False, name="bad_usage")
    has_output: bool = field(default=False, name="has_worked")  # the model responded in this turn
    # The message that the latest text chunk belongs to.
    text_message_id: str | None = field(default=None, name="speaking")
    # Fails the turn even if a later steer in it succeeds.
    hook_error: ErrorInfo | None = field(default=None, name="hook_problem")

    def _record_hook_stop(self, reason: str) -> None:
        if self.prompted or self.unprompted:
            self.hook_error = self.hook_error or build_error(ErrorCode.PROMPT_BLOCKED, reason)

    def _start_unprompted_turn(self) -> Iterator[ProviderEvent]:
        if self.ready and not (self.prompted or self.unprompted):
            self.unprompted = True
            yield TurnStarted()

    def _join_unprompted_turn(self) -> Iterator[ProviderEvent]:
        """A prompt sent during an unprompted turn joins it, and owns its remaining output."""
        if self.prompted and self.unprompted:
            self.unprompted, self.hook_error = False, None
            yield TurnEnded(unprompted=True)

    def _end_turn(self) -> Iterator[ProviderEvent]:
        error, interrupted = self.outcome.problem, self.outcome.interrupted
        if interrupted and self.fatal_retry_error:
            error, interrupted = self.fatal_retry_error, False
        elif self.hook_error:
            error, interrupted = self.hook_error, False
        elif self.has_invalid_usage:
            error = error or _INVALID_USAGE
        # Both agents save a prompt that they have accepted, whatever the model then answers.
        is_retained = self.outcome.outage is None or self.outcome.outage.is_prompt_retained
        outage = build_outage(error, self.limit_reset_at, is_retained)
        turn_end = TurnEnded(error, interrupted, self.unprompted, outage)
        self.outcome = TurnEnded()
        self.fatal_retry_error = self.hook_error = self.text_message_id = None
        self.prompted = self.unprompted = self.has_invalid_usage = self.has_output = False
        yield turn_end

    def _start_message(self, message_id: str) -> Iterator[ProviderEvent]:
        """Only a turn's last message is its answer."""
        follows_text, self.text_message_id = self.text_message_id is not None, message_id
        if follows_text:
            yield TextChunk("text", "\n\n")
        yield NewAnswer()

    def _handle_retry(
        self, error: ErrorInfo, attempt: int, delay_s: float | None = None
    ) -> Iterator[ProviderEvent]:
        yield Retrying(error, delay_s, attempt, self.has_output)

    def _parse_counts(self, usage: Any, *names: str) -> list[int]:
        """A missing count is 0. An invalid count is also 0, and fails the turn."""
        counts = [get_field(usage, name) for name in names]
        self.has_invalid_usage |= any(count not in (None, parse_count(count)) for count in counts)
        return [parse_count(count) for count in counts]


def parse_count(value: Any) -> int:
    return int(value) if is_count(value) else 0


def parse_token(request_id: Any) -> str:
    return encode_token(get_string(request_id) or parse_count(request_id))


def sum_usage(*parts: UsageReport, model: str | None = None) -> UsageReport:
    """The sum has a cost only if every non-empty part has one."""
    nonempty = [part for part in parts if part.input_tokens or part.output_tokens or part.cost_usd]
    costs = [part.cost_usd for part in nonempty if part.cost_usd is not None]
    return UsageReport(
        min(sum(part.input_tokens for part in nonempty), MAX_TOKENS),
        min(sum(part.output_tokens for part in nonempty), MAX_TOKENS),
        min(sum(part.cache_read_tokens for part in nonempty), MAX_TOKENS),
        min(sum(part.cache_write_tokens for part in nonempty), MAX_TOKENS),
        sum(costs) if nonempty and len(costs) == len(nonempty) else None,
        model,
    )
