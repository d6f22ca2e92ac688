"""Exit codes, and how errors and operations map to them."""

from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.results import Operation

SUCCESS = 0
FAILED = 1
USAGE = 2
UNKNOWN = 3
CONFLICT = 4
UNCONFIRMED = 5
TIMED_OUT = 124
HANGUP = 129  # as if by SIGHUP
CANCELED = 130
BROKEN_PIPE = 141  # as if by SIGPIPE

_BY_RESULT = {
    "succeeded": SUCCESS,
    "failed": FAILED,
    "canceled": CANCELED,
    "timed_out": TIMED_OUT,
    "over_budget": TIMED_OUT,
}
_USAGE_ERRORS = {
    ErrorCode.INVALID_REQUEST,
    ErrorCode.INVALID_CONFIG,
    ErrorCode.KEY_NOT_FOUND,
    ErrorCode.AGENT_NOT_FOUND,
    ErrorCode.AGENT_AMBIGUOUS,
    ErrorCode.WORKSPACE_NOT_FOUND,
    ErrorCode.WORKSPACE_AMBIGUOUS,
    ErrorCode.PROVIDER_NOT_FOUND,
    ErrorCode.HOST_NOT_FOUND,
    ErrorCode.LIMIT_EXCEEDED,
    ErrorCode.UNSUPPORTED_OPTION,
    ErrorCode.SANDBOX_UNAVAILABLE,
}
# Usage errors that only the launch of the agent reveals.
_LATE_USAGE_ERRORS = {
    ErrorCode.INVALID_REQUEST,
    ErrorCode.BUDGET_UNPRICED,
    ErrorCode.INVALID_CONFIG,
    ErrorCode.UNSUPPORTED_OPTION,
    ErrorCode.SANDBOX_UNAVAILABLE,
}


def get_error_exit_code(error: CorralError) -> int:
    if error.code == ErrorCode.KEY_CONFLICT:
        return CONFLICT
    return USAGE if error.code in _USAGE_ERRORS else FAILED


def get_turn_exit_code(operation: Operation) -> int:
    if operation.outcome == "unknown":
        return UNKNOWN
    error = operation.error
    if error and error.code in _LATE_USAGE_ERRORS:
        return USAGE
    if operation.result:
        return _BY_RESULT[operation.result]
    return UNCONFIRMED if operation.outcome == "pending" else FAILED


def get_cancel_exit_code(operation: Operation) -> int:
    """Use only `outcome`: `result` describes the canceled work, not the cancel."""
    return {"settled": SUCCESS, "pending": UNCONFIRMED, "unknown": UNKNOWN}[operation.outcome]


def get_control_exit_code(operation: Operation) -> int:
    """For interrupt, stop and archive. `result` counts too: under a fenced key they do nothing."""
    if operation.outcome == "settled":
        return get_turn_exit_code(operation)
    return get_cancel_exit_code(operation)
