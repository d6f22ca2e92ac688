"""Parses memory sizes: 512M, 4G, 1.5GiB."""

import re

_UNITS = "kmgt"


def parse_size(text: str) -> int:
    """Return bytes, or raise ValueError. Each unit is a power of 1024, as for Docker or systemd."""
    match = re.fullmatch(
        rf"(\d{{1,20}}(?:\.\d+)?|\.\d+)\s*(?:([{_UNITS}])i?)?b?", text.strip().lower()
    )
    if not match:
        raise ValueError(f"{text!r} is not a size. Write 512M or 4G")
    number, unit = match.groups()
    return round(float(number) * (1024 << 10 * _UNITS.index(unit) if unit else 1))
