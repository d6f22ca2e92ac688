"""One turn's tokens and cost, from the three ways in which ACP agents report them."""

from collections.abc import Iterator
from itertools import accumulate
from operator import add
from typing import Any

from msgspec import Struct, field

from corral.actors.providers.events import UsageReport, is_cost, is_count
from corral.actors.providers.json_values import get_field, get_list, get_string
from corral.protocol.redaction import Unredacted

_KEYS = ("inputTokens", "outputTokens", "cachedReadTokens", "cachedWriteTokens", "thoughtTokens")
_INVALID_USAGE = UsageReport(-1)
MAX_CALL_COUNT = 1000  # a turn with more calls is not split into them


class UsageMeter(Struct, omit_defaults=True):
    model: Unredacted[str | None] = None
    # The session's cost, which agents keep across a resume.
    total_cost: float | None = field(default=None, name="total")
    # The part of `total_cost` that earlier turns were charged.
    billed_cost: float | None = field(default=None, name="counted")
    counts: tuple[int, int, int, int] | None = None
    context_sizes: list[int] = []
    earlier_counts: tuple[int, ...] = ()  # of the turn's earlier prompts

    def reset(self) -> None:
        """Called at the start and the end of a prompt, so that unprompted work is counted apart."""
        self.counts, self.context_sizes, self.earlier_counts = None, [], ()
        if self.total_cost is not None:
            self.billed_cost = self.total_cost

    def continue_turn(self) -> None:
        """Called at the start of a further prompt of the same turn."""
        self.earlier_counts = self._sum_counts()
        self.counts, self.context_sizes = None, []

    def record_context_size(self, token_count: Any) -> None:
        if is_count(token_count) and token_count and len(self.context_sizes) < MAX_CALL_COUNT:
            self.context_sizes.append(int(token_count))

    def record_cost(self, cost: Any) -> UsageReport | None:
        """Record the `cost` of a `usage_update`."""
        if get_field(cost, "currency") != "USD":
            return None
        if not is_cost(amount := get_field(cost, "amount")):
            return _INVALID_USAGE
        if amount < (self.billed_cost or 0):
            self.billed_cost = 0  # the agent has reset its total
        self.total_cost = float(amount)
        report = self._build_report()
        # An empty report would price the turn as free.
        return report if report.cost_usd or self.counts else None

    def record_call(self, usage: Any, model: Any) -> UsageReport | None:
        """Record a `token_usage` update, which covers one model call."""
        if _has_no_counts(usage):
            return None
        if (counts := _parse_counts(usage)) is None:
            return _INVALID_USAGE
        pairs = zip(counts, self.counts or (0, 0, 0, 0), strict=True)
        inputs, outputs, cache_read, cache_write = map(sum, pairs)
        if not is_count(inputs + outputs + cache_read + cache_write):
            return _INVALID_USAGE
        self.counts = inputs, outputs, cache_read, cache_write
        self.model = get_string(model) or self.model
        return self._build_report(call_input_tokens=counts[0])

    def record_result(self, result: Any) -> Iterator[UsageReport]:
        """Record the usage in the response to a prompt, unless each call was already reported."""
        usage = get_field(result, "usage")
        if usage is None or self.counts or _has_no_counts(usage):
            return
        if (totals := _parse_counts(usage)) is None or not is_count(sum(totals)):
            yield _INVALID_USAGE
            return
        if not any(totals):
            return  # no model was called
        model_usage = get_list(result, "_meta", "quota", "model_usage")  # resolves Gemini's "auto"
        if len(model_usage) == 1:
            self.model = get_string(model_usage[0], "model") or self.model
        total_size = sum(self.context_sizes)
        if not total_size or total_size != usage.get("totalTokens"):
            self.counts = totals
            yield self._build_report()
            return
        # Sizes that add up to the total are those of single calls, as Gemini reports them. Each
        # call gets its proportion of the totals, so that it is priced at its own tier.
        previous_input_tokens = 0
        for size in accumulate(self.context_sizes):
            inputs, outputs, reads, writes = (count * size // total_size for count in totals)
            self.counts = inputs, outputs, reads, writes
            yield self._build_report(call_input_tokens=inputs - previous_input_tokens)
            previous_input_tokens = inputs

    def _build_report(self, call_input_tokens: int | None = None) -> UsageReport:
        has_cost = self.total_cost is not None and self.billed_cost is not None
        cost = round((self.total_cost or 0) - (self.billed_cost or 0), 12) if has_cost else None
        inputs, outputs, reads, writes = self._sum_counts()
        return UsageReport(inputs, outputs, reads, writes, cost, self.model, call_input_tokens)

    def _sum_counts(self) -> tuple[int, ...]:
        zeros = (0, 0, 0, 0)
        return tuple(map(add, self.counts or zeros, self.earlier_counts or zeros, strict=True))


def _has_no_counts(usage: Any) -> bool:
    """A bare total cannot be priced."""
    return isinstance(usage, dict) and all(usage.get(name) is None for name in _KEYS)


def _parse_counts(usage: Any) -> tuple[int, int, int, int] | None:
    values = [get_field(usage, name) for name in _KEYS]
    counts = [0 if count is None else count for count in values]
    if not isinstance(usage, dict) or not all(map(is_count, counts)):
        return None
    inputs, outputs, cache_read, cache_write, thought = map(int, counts)
    # ACP counts the cache within the input, and thoughts within the output. Where an agent does
    # not, `totalTokens` exceeds their sum.
    total = usage.get("totalTokens")
    extra = total - inputs - outputs if is_count(total) else 0
    cached = cache_read + cache_write
    if extra in (cached, cached + thought) or cached > inputs:
        inputs, extra = inputs + cached, extra - cached
    return inputs, outputs + (thought if extra == thought else 0), cache_read, cache_write
