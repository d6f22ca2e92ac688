"""Checks that a daemon is compatible with this client, and names the side to update if not."""

import re
lazy import logging

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.replies import Welcome
from corral.protocol.api.version import PROTOCOL, RELEASE

_UPDATE_DAEMON = (
    f"Update it to this client's corral {RELEASE} with `corral daemon restart`, "
    "which keeps its agents running."
)
_UPDATE_CLIENT = "Update the client or, if that is done, restart the program that uses it."


class VersionCache:
    """The daemon's latest Welcome."""

    def __init__(self) -> None:
        self.welcome: Welcome | None = None
        self._last_release = RELEASE

    def update(self, welcome: Welcome) -> None:
        self.welcome = None
        if welcome.protocol != PROTOCOL:
            raise CorralError(
                ErrorCode.VERSION_MISMATCH,
                f"The daemon (corral {welcome.release}) speaks protocol {welcome.protocol}, and "
                f"this client {PROTOCOL}. "
                + (_UPDATE_DAEMON if welcome.protocol < PROTOCOL else _UPDATE_CLIENT),
            )
        if welcome.release != self._last_release and (
            warning := describe_release_difference(welcome.release)
        ):
            logging.getLogger("corral").warning(warning)
        self.welcome, self._last_release = welcome, welcome.release


class VersionCheck:
    """The features that one PendingCalls requires, checked again if the daemon is replaced."""

    def __init__(self, cache: VersionCache, welcome: Welcome, features: list[str]) -> None:
        self._cache = cache
        self._features = features
        self.release = self._check_features(welcome)

    def accept_welcome(self, welcome: Welcome) -> None:
        self._cache.update(welcome)
        self.release = self._check_features(welcome)

    def has_feature(self, feature: str) -> bool:
        return feature in self._offered_features

    def _check_features(self, welcome: Welcome) -> str:
        for feature in self._features:
            if feature not in welcome.features:
                cause = f"The daemon (corral {welcome.release}) lacks the feature {feature!r}."
                raise CorralError(ErrorCode.VERSION_MISMATCH, f"{cause} {_UPDATE_DAEMON}")
        self._offered_features = welcome.features
        return welcome.release


def describe_release_difference(release: str) -> str | None:
    """Return a warning if the daemon's `release` differs from the client's."""
    if release == RELEASE:
        return None
    if _parse_release(release) > _parse_release(RELEASE):
        return f"The daemon runs corral {release}, and this client {RELEASE}. {_UPDATE_CLIENT}"
    return f"The daemon still runs corral {release}. {_UPDATE_DAEMON}"


def _parse_release(release: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", release)))
