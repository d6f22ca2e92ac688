"""Reads when a usage limit resets, as Unix time, from an agent's fields or its error message."""

import re
from contextlib import suppress
from typing import Any
lazy from datetime import datetime, timedelta
lazy from zoneinfo import ZoneInfo

from corral.actors.providers.json_values import get_field

_MAX_TIMESTAMP = 1e10
# A message omits the seconds, and a limit may outlast its reset time. A clock time that passed
# less than this long ago has therefore passed, and does not mean the next day.
_MAX_LATENESS_S = 3600
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_UNIT_SECONDS = {"ms": 0.001, "d": 86400, "h": 3600, "m": 60, "s": 1}
_QUANTITY = (
    r"(\d{1,9}(?:\.\d+)?) ?(ms|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)"
    r"(?![a-z])"
)
_DELAY = rf"(?i)\b(?:try again|retry|resets?) (?:in|after) ((?:{_QUANTITY},? ?(?:and )?)+)"
# A clock time with no zone is ignored: the agent's zone is unknown.
_CLOCK_TIME = (
    r"(?i)\bresets (?:at )?(?:([a-z]{3}) (\d\d?),? (?:\d{4},? )?(?:at )?)?"
    r"(\d\d?)(?::(\d\d))?\s?([ap]m) \(([\w/+-]{1,60})\)"
)


def parse_timestamp(value: Any) -> float | None:
    """`value` is Unix time, or RFC 3339 text."""
    if isinstance(value, str):
        with suppress(ValueError):
            time = datetime.fromisoformat(value)
            value = time.tzinfo and time.timestamp()
    return float(value) if type(value) in (int, float) and 0 < value < _MAX_TIMESTAMP else None


def parse_claude_reset(info: Any) -> float | None:
    """`info` is the `rate_limit_info` of a `rate_limit_event`."""
    is_blocked = get_field(info, "status") == "rejected" and not get_field(info, "isUsingOverage")
    return parse_timestamp(get_field(info, "resetsAt")) if is_blocked else None


def parse_codex_reset(limits: Any) -> float | None:
    """`limits` is from `account/rateLimits/updated`. Every exhausted window must reset."""
    # With credits, Codex continues past the plan's windows.
    plan_names = () if get_field(limits, "credits", "hasCredits") else ("primary", "secondary")
    windows = (get_field(limits, name) for name in (*plan_names, "individualLimit"))
    reset_times = (
        parse_timestamp(get_field(window, "resetsAt"))
        for window in windows
        if get_field(window, "usedPercent") == 100 or get_field(window, "remainingPercent") == 0
    )
    return max(filter(None, reset_times), default=None)


def parse_reset_message(message: str, now: float) -> float | None:
    """Read "try again in 1m 20s", "resets Jan 9, 3pm (Europe/Paris)" or "reached|1760000000"."""
    if match := re.search(_DELAY, message):
        quantities = re.findall(_QUANTITY, match[1].lower())
        return now + sum(
            float(count) * _UNIT_SECONDS[unit if unit == "ms" else unit[0]]
            for count, unit in quantities
        )
    if match := re.search(_CLOCK_TIME, message):
        with suppress(ValueError, LookupError, OSError):  # no such date or zone
            return _resolve_clock_time(match, now)
    if match := re.search(r"limit reached\|(\d{10})\b", message):
        return float(match[1])
    return None


def _resolve_clock_time(match: re.Match[str], now: float) -> float:
    """Return the next occurrence of a `_CLOCK_TIME`."""
    month, day, hour_text, minute, half, zone = match.groups()
    earliest = datetime.fromtimestamp(now - _MAX_LATENESS_S, ZoneInfo(zone))
    hour = int(hour_text) % 12 + (12 if half.lower() == "pm" else 0)
    time = earliest.replace(hour=hour, minute=int(minute or 0), second=0, microsecond=0)
    if month:
        date = (_MONTHS.index(month.lower()) + 1, int(day))
        year = time.year + (date[0] < earliest.month)
        time = time.replace(year=year, month=date[0], day=date[1])
    elif time < earliest:
        time += timedelta(days=1)
    return time.timestamp()
