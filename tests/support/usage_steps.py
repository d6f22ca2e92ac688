"""Steps that make the scripted agent report usage."""

import json
from typing import Any

from corral import Client


def format_call_step(
    input_tokens: int, output_tokens: int = 0, cached_tokens: int = 0, **fields: object
) -> str:
    """Return a step that reports the tokens of one model call."""
    usage = {
        "inputTokens": input_tokens,
        "outputTokens": output_tokens,
        "cachedReadTokens": cached_tokens,
    }
    return f"update {json.dumps({'sessionUpdate': 'token_usage', 'usage': usage, **fields})}"


def format_cost_step(total_usd: float) -> str:
    """Return a step that reports the session's cumulative cost."""
    cost = {"amount": total_usd, "currency": "USD"}
    return f"update {json.dumps({'sessionUpdate': 'usage_update', 'cost': cost})}"


def sum_costs(client: Client, **filters: Any) -> float:
    return round(sum(row.cost_usd or 0 for row in client.usage(**filters)), 9)
