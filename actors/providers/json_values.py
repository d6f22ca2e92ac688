"""Accessors for decoded JSON from an agent. A missing or mistyped value never raises."""

from typing import Any

MAX_NAME_CHARS = 200


def get_field(value: Any, *path: str) -> Any:
    """Return the member at `path` in nested objects, or None."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def get_string(value: Any, *path: str) -> str | None:
    value = get_field(value, *path)
    return value if isinstance(value, str) else None


def get_list(value: Any, *path: str) -> list[Any]:
    value = get_field(value, *path)
    return value if isinstance(value, list) else []


def get_name(value: Any, *path: str) -> str:
    """Return an id or a name, or "". It is truncated to bound the size of a checkpoint."""
    return (get_string(value, *path) or "")[:MAX_NAME_CHARS]


def join_strings(separator: str, *values: Any) -> str:
    """Join the `values` that are non-empty strings."""
    return separator.join(value for value in values if isinstance(value, str) and value)
