"""Converts and validates single arguments: durations, times, paths and keys."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Self

import msgspec

from corral.protocol.api.errors import CorralError, ErrorCode
lazy from corral.protocol.api.host_syntax import parse_host_pattern
lazy from corral.protocol.config.durations import parse_duration
lazy from corral.protocol.config.sizes import parse_size

Duration = float | str | timedelta  # a float is seconds; a str is like `500ms` or `1h30m`
PathLike = str | os.PathLike[str]
# So that `Operation.agent_id` can be passed as it is. None raises an error that says why.
AgentName = str | None
_MIN_MEMORY_BYTES = 1 << 20


class InvalidArgumentError(CorralError):
    argument_name = ""  # a batch uses it to find the line in its file

    @classmethod
    def for_argument(cls, name: str, message: str) -> Self:
        error = cls(ErrorCode.INVALID_REQUEST, message)
        error.argument_name = name
        return error


def make_invalid_error(name: str, reason: object) -> CorralError:
    return InvalidArgumentError.for_argument(name, f"Invalid {name}: {reason}.")


def build_request[T](request_type: type[T], **fields: object) -> T:
    """Construct a Struct, and check the types and bounds that its constructor does not."""
    for name, value in fields.items():
        for item in value if isinstance(value, list) else (value,):
            if isinstance(item, str) and not item.isascii():
                require_utf8(name, item)
    try:
        return msgspec.convert(fields, request_type)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$.")  # the error has no path attribute
        name = path.rstrip("`").rpartition(".")[2].partition("[")[0]
        if fields.get(name) == "":  # typically an unset shell variable
            reason = "it is empty. Give it a value"
        elif name == "agent" and fields[name] is None:
            reason = "it is None, as is the `agent_id` of a failed `create`. Call `check()` on that"
        raise make_invalid_error(name or "request", reason) from None


def require_utf8(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        reason = f"it is not UTF-8 at character {error.start}. Convert it"
        raise make_invalid_error(name, reason) from None


def validate_host(host: object) -> None:
    if host == "":  # typically an unset shell variable
        raise make_invalid_error("host", "it is empty. Name one from `corral hub ls`")
    if not isinstance(host, str | None):
        raise make_invalid_error("host", f"expected a name from `corral hub ls`, got {host!r}")


def get_or_create_key(key: str | None) -> str:
    return os.urandom(10).hex() if key is None else key


def convert_to_list(value: object) -> list[object]:
    """A repeatable option takes a sequence, a single value or None."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(value)
    return [] if value is None else [value]


def convert_limits(limits: Mapping[str, object]) -> dict[str, object]:
    """Convert to the units of `Limits`, and drop the values that are None."""
    return {
        name: _LIMIT_CONVERTERS.get(name, convert_duration)(name, value)
        for name, value in limits.items()
        if value is not None
    }


def convert_duration(name: str, value: object) -> object:
    """Return seconds. A value of any other type is left for `build_request` to check."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    try:
        return parse_duration(value) if isinstance(value, str) else value
    except ValueError as error:
        raise make_invalid_error(name, error) from None


def convert_time(name: str, value: object) -> float:
    """Return Unix time. A time without an offset is local."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, datetime):
            return value.timestamp()
        if isinstance(value, str):
            return datetime.fromisoformat(value.strip().upper()).timestamp()
    reason = f"{value!r} is not an ISO 8601 time, such as 2031-05-04T18:30:00Z"
    raise make_invalid_error(name, reason)


def _convert_dollars(name: str, value: object) -> object:
    try:
        return float(value.strip().removeprefix("$")) if isinstance(value, str) else value
    except ValueError:
        raise make_invalid_error(name, f"{value!r} is not an amount of USD, such as 2.50") from None


def _convert_size(name: str, value: object) -> object:
    try:
        size = parse_size(value) if isinstance(value, str) else value
    except ValueError as error:
        raise make_invalid_error(name, error) from None
    if isinstance(size, int) and size < _MIN_MEMORY_BYTES:  # typically the unit is missing
        raise make_invalid_error(name, f"{value!r} is less than 1M. Write 512M or 4G")
    return size


_LIMIT_CONVERTERS: dict[str, Callable[[str, object], object]] = {
    "deadline": convert_time,
    "budget": _convert_dollars,
    "max_memory": _convert_size,
    "max_processes": lambda name, value: value,
    "waits_for_login": lambda name, value: value,
}


def convert_host_patterns(patterns: Sequence[object]) -> list[object]:
    """An item that is not a string is left for `build_request` to check."""
    try:
        return [parse_host_pattern(item) if isinstance(item, str) else item for item in patterns]
    except ValueError as error:
        raise make_invalid_error("allow_host", error) from None


def resolve_path(path: PathLike | None, name: str = "cwd") -> str:
    """Return the real path, which need not exist. None is the current directory."""
    try:
        return os.getcwd() if path is None else os.path.realpath(path)
    except FileNotFoundError:
        reason = "the current directory has been removed. Change to another"
        raise make_invalid_error(name, reason) from None
    except (OSError, TypeError, ValueError) as error:
        raise make_invalid_error(name, error) from None


def resolve_directory(path: PathLike | None, name: str = "cwd") -> str:
    """Like `resolve_path`, for a directory that must exist."""
    real_path = resolve_path(path, name)
    if path is not None and not os.path.isdir(real_path):
        raise make_invalid_error(name, f"there is no directory {real_path!r}")
    return real_path


def resolve_directory_inside(root: str, cwd: str, name: str = "cwd") -> str:
    """`root` is a real path, and `cwd` may be relative to it."""
    path = resolve_directory(os.path.join(root, cwd), name)
    if os.path.commonpath((root, path)) != root:
        raise make_invalid_error(name, f"{cwd!r} is outside {root}. Choose a directory in it")
    return path
