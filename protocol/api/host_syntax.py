"""Parses the patterns of `--allow-host`, as people write them, into their normal form."""

import re
from ipaddress import ip_address
from urllib.parse import urlsplit

from corral.protocol.api.host_patterns import format_pattern

# A resolver would read a name whose last label is a number as an IPv4 address.
_HOST_NAME = r"(\*\.)?([a-z0-9_-]+\.)*(?!(\d+|0x[0-9a-f]*)$)[a-z0-9_-]+"


def parse_host_pattern(text: str) -> str:
    """Return the normal form, or raise ValueError. `text` may be a URL that has no path."""
    authority = re.sub(r"(?i)^https?://", "", text.strip()).removesuffix("/")
    if authority.count(":") > 1 and "[" not in authority:
        authority = f"[{authority}]"
    try:
        parts = urlsplit(f"//{authority}")
        if parts.netloc != authority or re.search("[@%]", authority) or parts.port == 0:
            raise ValueError(authority)
        host, is_loopback = _parse_host(parts.hostname or "")
    except ValueError:
        raise ValueError(
            f"{text!r} is not HOST or HOST:PORT. Write one host, such as example.com, "
            "*.example.com or localhost:8080"
        ) from None
    if is_loopback and parts.port is None:
        example = format_pattern(host, 8080)
        raise ValueError(f"{text!r} is this machine, so it needs a port, as in {example}")
    return format_pattern(host, parts.port)


def _parse_host(host: str) -> tuple[str, bool]:
    """Return the host in normal form, and whether it is a loopback address."""
    name = host.removesuffix(".").encode("idna").decode()
    if re.fullmatch(_HOST_NAME, name):
        return name, name == "localhost"
    address = ip_address(host)
    return str(address), address.is_loopback
