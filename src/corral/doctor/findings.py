"""The result types of `corral doctor`."""

import shlex
from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    """A `failure` makes corral unusable or unsafe. A `warning` needs the user's attention."""

    check: str
    status: Literal["ok", "absent", "warning", "failure"]
    message: str
    subject: str | None = None  # the provider, key, agent or path
    commands: tuple[str, ...] = ()  # alternatives, each of which fixes the problem


class Report(Struct, frozen=True):
    ok: bool
    findings: tuple[Finding, ...]


def build_resolve_commands(key: str) -> tuple[str, ...]:
    key_arguments = ["--", key] if key.startswith("-") else [key]
    commands = (
        ["corral", "resolve", "--as", result, *key_arguments] for result in ("succeeded", "failed")
    )
    return tuple(map(shlex.join, commands))
