"""A program that prints a model's price tiers from the data in `genai-prices`. It is offline.

It runs in a process of its own because its imports would stall the session host for a tenth of a
second, and stay in its memory.
"""

import json
import sys

from genai_prices import Usage, calc_price
from genai_prices.types import TieredPrices

Rates = dict[str, float]


def get_tiers(model: str) -> list[tuple[int, Rates]]:
    """Return (input token threshold, rates) for each tier, or [] if `model` is unknown."""
    vendor, _, name = model.partition("/")  # as opencode and OpenRouter write them
    for reference, provider in [(model, None), *([(name, vendor)] if name else [])]:
        try:
            prices = calc_price(Usage(input_tokens=0), reference, provider_id=provider).model_price
            tiered_prices = [
                price for price in vars(prices).values() if isinstance(price, TieredPrices)
            ]
            thresholds = sorted(
                {0, *(tier.start for price in tiered_prices for tier in price.tiers)}
            )
            tiers = [(start, _get_rates(reference, provider, start + 1)) for start in thresholds]
        except LookupError, ValueError:
            continue
        return tiers if any(tiers[0][1].values()) else []
    return []


def _get_rates(model: str, provider: str | None, input_tokens: int) -> Rates:
    """USD per million tokens, as the marginal price of one token in a call of `input_tokens`."""

    def get_price(**counts: int) -> float:
        with_token, without_token = (
            calc_price(usage, model, provider_id=provider).total_price
            for usage in (Usage(**counts), Usage(input_tokens=input_tokens))
        )
        return float((with_token - without_token) * 1_000_000)

    return {
        "input": get_price(input_tokens=input_tokens + 1),
        "output": get_price(input_tokens=input_tokens, output_tokens=1),
        "cache_read": get_price(input_tokens=input_tokens + 1, cache_read_tokens=1),
        "cache_write": get_price(input_tokens=input_tokens + 1, cache_write_tokens=1),
    }


if __name__ == "__main__":
    print(json.dumps(get_tiers(json.load(sys.stdin))))
