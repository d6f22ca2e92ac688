"""The patterns of `--allow-host`, in normal form. Keepers import this module.

A pattern is HOST or HOST:PORT. HOST is a lowercase ASCII name, which may begin with `*.`, an IPv4
address, or an IPv6 address in brackets.
"""


def split_pattern(pattern: str) -> tuple[str, int | None]:
    """Return the host, without brackets, and the port. None matches every port."""
    host, _, port = pattern.rpartition(":")
    if host and port.isdigit():
        return host.strip("[]"), int(port)
    return pattern.strip("[]"), None


def format_pattern(host: str, port: int | None) -> str:
    host = f"[{host}]" if ":" in host else host
    return host if port is None else f"{host}:{port}"


def is_covered(pattern: str, allowed_patterns: tuple[str, ...]) -> bool:
    """Whether one of `allowed_patterns` matches everything that `pattern` matches."""
    host, port = split_pattern(pattern)
    return any(
        allowed_port in (None, port)
        and (host.endswith(allowed[1:]) if allowed.startswith("*") else host == allowed)
        for allowed, allowed_port in map(split_pattern, allowed_patterns)
    )
