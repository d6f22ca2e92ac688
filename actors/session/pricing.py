"""Computes cost from the configured price, else the agent's figure, else the published price."""

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from corral.actors.providers.events import UsageReport, is_cost, is_count
from corral.actors.session.messages import GetPrice, PriceLoaded
from corral.protocol.api.results import Usage
from corral.protocol.config.file import Price
from corral.protocol.redaction import Unredacted

MAX_MODEL_CHARS = 512
_EMPTY_REPORT = UsageReport()


class Account(Struct, omit_defaults=True, kw_only=True):
    """The usage of one turn, as the session checkpoints it."""

    # The provider's latest running total.
    report: UsageReport | None = field(default=None, name="spent")
    loaded_price: PriceLoaded | None = field(default=None, name="quoted")
    usage: Usage | None = None  # as last logged
    unpriced_calls: list[UsageReport] = []  # model calls that wait for their model's price
    priced_calls: UsageReport | None = None  # the sum of the calls priced at their own tier


class Bill(Account, omit_defaults=True):
    """The account of an unprompted turn. It is kept until the journal has stored it."""

    key: Unredacted[str]  # the operation that pays
    number: int  # of that operation's phase
    index: int  # unique among the agent's bills
    process: Unredacted[str]
    model: Unredacted[str | None]  # as requested
    is_open: bool = True  # the provider's next report replaces `report`
    stored_usage: Usage | None = None
    retry_at: float | None = None


def validate_report(report: UsageReport) -> UsageReport | None:
    """Return `report` with normalized types, or None if a figure is invalid."""
    counts, cost_usd = _get_counts(report), report.cost_usd
    if not all(map(is_count, counts)) or not (cost_usd is None or is_cost(cost_usd)):
        return None
    inputs, outputs, read, written = map(int, counts)
    cost_usd = float(cost_usd) if cost_usd else None  # agents report 0 for an unknown price
    model = report.model[:MAX_MODEL_CHARS] if report.model else None
    call_tokens = int(report.call_input_tokens) if is_count(report.call_input_tokens) else None
    return UsageReport(inputs, outputs, read, written, cost_usd, model, call_tokens)


def add_report(account: Account, report: UsageReport) -> None:
    if report.call_input_tokens is not None:
        account.unpriced_calls.append(_subtract_counts(report, account.report or _EMPTY_REPORT))
    account.report = report


def get_model(account: Account, requested_model: str | None) -> str | None:
    return (account.report.model if account.report else None) or requested_model


def get_missing_price(
    agent_id: str, account: Account, requested_model: str | None
) -> GetPrice | None:
    """Return the lookup for the oldest unpriced call, or else for the rest of `account.report`."""
    if account.report is None:
        return None
    report = account.unpriced_calls[0] if account.unpriced_calls else account.report
    models = tuple(dict.fromkeys(filter(None, (report.model, requested_model))))
    request = GetPrice(agent_id, models, published=account.report.cost_usd is None)
    return request if models and not has_price(account, request) else None


def has_price(account: Account, request: GetPrice) -> bool:
    loaded = account.loaded_price.request if account.loaded_price else None
    return bool(
        loaded and loaded.models == request.models and loaded.published >= request.published
    )


def price_oldest_call(account: Account) -> None:
    """A call whose model has no price stays in the remainder, which the latest model prices."""
    call, loaded = account.unpriced_calls.pop(0), account.loaded_price
    if loaded and (price := _get_tier_price(loaded, call.call_input_tokens or 0)):
        total = account.priced_calls or _EMPTY_REPORT
        counts = map(sum, zip(_get_counts(total), _get_counts(call), strict=True))
        inputs, outputs, read, written = (min(count, 1 << 62) for count in counts)
        cost_usd = (total.cost_usd or 0) + _compute_cost(call, price)
        account.priced_calls = UsageReport(inputs, outputs, read, written, cost_usd)


def compute_usage(account: Account, report: UsageReport) -> Usage:
    cost_usd, loaded = report.cost_usd, account.loaded_price
    has_tokens = report.input_tokens or report.output_tokens
    if loaded and loaded.price and (cost_usd is None or (loaded.configured and has_tokens)):
        priced_calls = account.priced_calls or _EMPTY_REPORT
        # A total does not give the size of each call in it, so it gets the lowest tier.
        remainder_usd = _compute_cost(_subtract_counts(report, priced_calls), loaded.price)
        cost_usd = round((priced_calls.cost_usd or 0) + remainder_usd, 12)
    return Usage(report.input_tokens, report.output_tokens, cost_usd)


def _get_tier_price(loaded: PriceLoaded, input_tokens: int) -> Price | None:
    prices = (price for threshold, price in reversed(loaded.tiers) if input_tokens > threshold)
    return next(prices, loaded.price)


def _compute_cost(report: UsageReport, price: Price) -> float:
    read, written = report.cache_read_tokens, report.cache_write_tokens
    micro_usd = (
        max(report.input_tokens - read - written, 0) * price.input
        + read * (price.input if price.cache_read is None else price.cache_read)
        + written * (price.input if price.cache_write is None else price.cache_write)
        + report.output_tokens * price.output
    )
    return micro_usd / 1e6


def _subtract_counts(report: UsageReport, subtrahend: UsageReport) -> UsageReport:
    pairs = zip(_get_counts(report), _get_counts(subtrahend), strict=True)
    inputs, outputs, read, written = (max(total - part, 0) for total, part in pairs)
    return replace(
        report,
        input_tokens=inputs,
        output_tokens=outputs,
        cache_read_tokens=read,
        cache_write_tokens=written,
    )


def _get_counts(report: UsageReport) -> tuple[int, ...]:
    return astuple(report)[:4]
