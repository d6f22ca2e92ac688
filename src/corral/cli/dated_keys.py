"""Lets a command name today's batch by the key that `corral batch` was given."""

from datetime import date

import click

from corral.cli.signals import raise_on_signal
from corral.client.date_template import DATE_PLACEHOLDER, insert_date
lazy from corral.client.blocking import Client


def resolve_dated_key(
    context: click.Context, parameter: click.Parameter, key: str | None
) -> str | None:
    """Replace `{date}` in `key`, if `key` itself is unused and the result is a batch's key."""
    if not key or DATE_PLACEHOLDER not in key:
        return key
    if context.resilient_parsing or context.params.get("host"):
        return key
    dated_key = insert_date(key, date.today())
    with raise_on_signal(), Client() as client:
        is_batch = client.inspect(dated_key).phases == ("batch",)
        return dated_key if is_batch and client.inspect(key).started_at is None else key
