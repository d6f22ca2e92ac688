"""Digests of a caller's variables: those given with `--env`, and those that select a login."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
lazy import hmac

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.requests import CallerEnvironment
from corral.protocol.storage.paths import sync_path

# The names of variables that select an account or an endpoint. A variable that is missing here
# makes two logins share a pause; one that differs between callers with one login splits it.
_CREDENTIAL_NAMES = frozenset(
    (b"HOME", b"XDG_CONFIG_HOME", b"XDG_DATA_HOME", b"HTTP_PROXY", b"HTTPS_PROXY", b"ALL_PROXY")
)
_CREDENTIAL_PREFIXES = (
    *(b"ANTHROPIC_", b"OPENAI_", b"AWS_", b"AZURE_", b"GOOGLE_", b"CLOUD_ML_"),
    *(b"CLAUDE_CODE_USE_", b"COPILOT_PROVIDER_", b"OPENCODE_CONFIG"),
    *(b"CODEX_HOME", b"CODEX_CONFIG", b"COPILOT_HOME", b"GEMINI_CLI_HOME", b"QWEN_HOME"),
)
_CREDENTIAL_SUFFIXES = (
    *(b"_KEY", b"_TOKEN", b"_SECRET", b"_CREDENTIALS", b"_CONFIG_DIR"),
    *(b"_BASE_URL", b"_API_URL", b"_API_BASE", b"_ENDPOINT"),
)


def _is_credential(entry: bytes) -> bool:
    name, _, value = entry.partition(b"=")
    name = name.upper()
    if not value or name.startswith(b"CORRAL_"):
        return False
    return (
        name in _CREDENTIAL_NAMES
        or name.startswith(_CREDENTIAL_PREFIXES)
        or name.endswith(_CREDENTIAL_SUFFIXES)
    )


class EnvDigester:
    """Digests are keyed, so that a journal or a trace cannot confirm a guess at a short secret."""

    def __init__(self, key_path: Path) -> None:
        self._key_path = key_path
        self._cached_environ: bytes | None = None
        self._cached_credential_digest = ""

    def compute_digest(self, caller: CallerEnvironment | None) -> str:
        """Return "" if `caller` has no explicit variable. Their order does not count."""
        if not (caller and caller.added):
            return ""
        return self._digest_entries(caller.select_added_variables().environ.split(b"\0"))

    def compute_credential_digest(self, caller: CallerEnvironment) -> str:
        if caller.environ != self._cached_environ:
            entries = filter(_is_credential, caller.environ.split(b"\0"))
            self._cached_credential_digest = self._digest_entries(entries)
            self._cached_environ = caller.environ
        return self._cached_credential_digest

    def _digest_entries(self, entries: Iterable[bytes]) -> str:
        return hmac.digest(self._key, b"\0".join(sorted(entries)), "sha256").hex()[:32]

    @cached_property
    def _key(self) -> bytes:
        """The key is the target of a symbolic link, so it is never partly written."""
        try:
            if not os.path.lexists(self._key_path):
                self._key_path.symlink_to(os.urandom(24).hex())
                sync_path(self._key_path.parent)
            return os.readlink(bytes(self._key_path))
        except OSError as error:
            message = f"Cannot use {self._key_path}: {error.strerror}. Correct that, then retry."
            raise CorralError(ErrorCode.STORAGE_FAILED, message) from None
