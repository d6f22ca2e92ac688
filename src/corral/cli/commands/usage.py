"""The command that reports token usage and cost."""

from typing import Any

import click

from corral.cli import options
from corral.cli.console import Console
from corral.cli.options import simple_command
from corral.client.blocking import Client
from corral.protocol.api.results import Spending


@simple_command
@click.option("--since", metavar="ISO8601", help="Omit turns before this date or time.")
@click.option("--agent", help="Only this agent's turns.")
@click.option("--key", metavar="KEY", help="Only this operation and its descendants.")
@options.host
def show_usage(console: Console, **arguments: Any) -> None:
    """Show tokens and cost by day (UTC), provider and model.

    \b
      corral usage --since 2026-01-01
      corral usage --key nightly
    """
    rows = Client().usage(**arguments)
    if console.json:
        return console.print_json(rows)
    header = ("DAY", "PROVIDER", "MODEL", "TURNS", "INPUT", "OUTPUT", "USD")
    console.print_list([*rows, _sum_rows(rows)] if len(rows) > 1 else rows, header, _format_row)
    if unpriced_count := sum(row.unpriced_turns for row in rows):
        console.print_note(
            f"Turns with no known price: {unpriced_count}. Add [prices] to config.toml."
        )


def _sum_rows(rows: list[Spending]) -> Spending:
    costs = [row.cost_usd for row in rows if row.cost_usd is not None]
    return Spending(
        day="total",
        provider="",
        model=None,
        turns=sum(row.turns for row in rows),
        input_tokens=sum(row.input_tokens for row in rows),
        output_tokens=sum(row.output_tokens for row in rows),
        cost_usd=sum(costs) if costs else None,
        unpriced_turns=sum(row.unpriced_turns for row in rows),
    )


def _format_row(row: Spending) -> tuple[str, ...]:
    counts = (f"{count:,}" for count in (row.turns, row.input_tokens, row.output_tokens))
    cost = "-" if row.cost_usd is None else f"{row.cost_usd:.4f}"
    return row.day, row.provider, row.model or "", *counts, cost
