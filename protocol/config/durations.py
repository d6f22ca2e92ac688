"""Parses durations: 500ms, 90s, 1h30m, or seconds."""

import re

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_PART = _NUMBER + r"\s*(ms|s|m|h|d)\s*"


def parse_duration(text: str) -> float:
    """Return seconds, or raise ValueError."""
    normalized = text.strip().lower()
    if re.fullmatch(_NUMBER, normalized):
        return float(normalized)
    if not re.fullmatch(f"(?:{_PART})+", normalized):
        raise ValueError(f"{text!r} is not a duration. Write 500ms, 90s, 1h30m, or seconds")
    parts = re.findall(_PART, normalized)
    return sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in parts)
