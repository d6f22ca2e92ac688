"""Captures what a launched process inherits from the calling process."""

import os
import posix
import resource
import threading
from collections.abc import Mapping

from corral.client.arguments import make_invalid_error
from corral.protocol.api.requests import CallerEnvironment

_RLIMITS = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})


def capture_environment(env: Mapping[str, str] | None = None) -> CallerEnvironment:
    """Return this process's variables with `env` applied, its umask and its resource limits."""
    # The dict behind `os.environ`, whose copy is atomic. `os.environb` makes several Python calls
    # for each variable, and raises KeyError if another thread unsets one meanwhile.
    variables = posix.environ.copy()
    if env is not None:
        variables |= encode_variables(env)
    environ = b"\0".join(map(b"=".join, variables.items()))
    rlimits = tuple([(rlimit, *resource.getrlimit(rlimit)) for rlimit in _RLIMITS])
    niceness = os.getpriority(os.PRIO_PROCESS, 0)
    return CallerEnvironment(environ, _umask_reader.read(), tuple(env or ()), rlimits, niceness)


def encode_environment(env: Mapping[str, str]) -> CallerEnvironment:
    """Return only the variables of `env`, to be added to a captured environment."""
    entries = map(b"=".join, encode_variables(env).items())
    return CallerEnvironment(b"\0".join(entries), added=tuple(env))


def encode_variables(env: Mapping[str, str]) -> dict[bytes, bytes]:
    if not isinstance(env, Mapping):
        raise make_invalid_error("env", "expected a mapping from names to values")
    variables = {}
    for name, value in env.items():
        try:
            raw_name, raw_value = os.fsencode(name), os.fsencode(value)
        except TypeError, ValueError:
            reason = f"the name and the value of {name!r} must be text"
            raise make_invalid_error("env", reason) from None
        if not raw_name or b"=" in raw_name or b"\0" in raw_name + raw_value:
            reason = f"{name!r} is empty, has `=` in its name, or contains a NUL"
            raise make_invalid_error("env", reason)
        variables[raw_name] = raw_value
    return variables


class _UmaskReader:
    """`os.umask` reads only by setting. Setting the last value leaves other threads unaffected."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._last_umask = 0o077

    def read(self) -> int:
        with self._lock:
            umask = os.umask(self._last_umask)
            if umask != self._last_umask:
                os.umask(umask)
                self._last_umask = umask
            return umask


_umask_reader = _UmaskReader()
