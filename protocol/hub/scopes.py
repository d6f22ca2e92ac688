"""Scopes keep the keys of different principals apart.

A key received over a link is stored with a prefix, the scope, that identifies its sender. On a
host, the keys of a hub's client therefore have two. A principal sees only the keys in its scope.
"""

import re

from corral.protocol.storage.digests import compute_digest

SCOPE_PREFIX = "hub:"
DIGEST_CHARS = 32
_SCOPE = r"(?:hub:[0-9a-f]{12}:)*"
_MAX_KEY_CHARS = 512


def make_scope(public_key: str) -> str:
    return f"{SCOPE_PREFIX}{compute_digest(public_key)[:12]}:"


def get_scope(key: str) -> str:
    match = re.match(_SCOPE, key) if key.startswith(SCOPE_PREFIX) else None
    return match[0] if match else ""


def add_scope(scope: str, key: str) -> str:
    """Prefix `key` with `scope`. A result that is too long is truncated, and ends in a digest."""
    scoped_key = scope + key
    is_within_limit = len(scoped_key) <= _MAX_KEY_CHARS
    return (
        scoped_key
        if is_within_limit
        else scoped_key[: _MAX_KEY_CHARS - DIGEST_CHARS] + compute_digest(key)
    )
