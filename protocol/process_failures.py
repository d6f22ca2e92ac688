"""What a keeper reports about a process that failed, as messages for users and agents."""

import signal

from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages.keepers import HostBlocked, LimitExceeded, TreeExited
from corral.protocol.storage.records import Completion, make_failure

# The `$0` of the shell that runs --verify. It tells that shell's errors from its command's.
VERIFY_SHELL_NAME = "corral-verify"
VERIFY_TAIL_CHARS = 4000
_NOT_RUN_CODES = (2, 126, 127)  # a syntax error, not executable, not found
_SIZE_UNITS = (("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10))


def build_verify_failure(command: str, event: TreeExited, output_tail: str) -> Completion:
    """Only a command that has run gives feedback, and so uses an attempt."""
    output, outcome = output_tail.strip(), describe_exit(event.exit_code)
    is_shell_error = output.rpartition("\n")[2].startswith(f"{VERIFY_SHELL_NAME}: ")
    if event.problem or not event.started or (is_shell_error and event.exit_code in _NOT_RUN_CODES):
        cause = event.problem.message if event.problem else f"Its shell {outcome}.\n{output}"
        return make_failure(ErrorCode.VERIFY_FAILED, f"--verify could not be run. {cause.strip()}")
    details = f" Its output ends:\n{output}" if output else ""
    error = ErrorInfo(ErrorCode.VERIFY_FAILED, f"The --verify command {outcome}.{details}")
    feedback = (
        "The task is not finished: its check failed. Fix the cause. The check will run again.\n\n"
        f"Command:\n{command}\n\nIt {outcome}.{details}"
    )
    return Completion("failed", error, feedback=feedback)


def describe_exit(exit_code: int | None) -> str:
    if exit_code is None:
        return "was lost"
    if exit_code < 0:
        return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with status {exit_code}"


def build_limit_failure(exceeded: LimitExceeded) -> Completion:
    if exceeded.resource == "memory":
        peak, limit = f"{_format_size(exceeded.peak)} of memory", _format_size(exceeded.limit)
    else:
        peak, limit = f"{exceeded.peak} processes", str(exceeded.limit)
    return make_failure(
        ErrorCode.RESOURCE_LIMIT_EXCEEDED,
        f"The work reached a peak of {peak}, above --max-{exceeded.resource} {limit}, and its "
        "processes were killed. Raise the limit or have the work use less, then use a new key.",
    )


def _format_size(byte_count: int) -> str:
    """Return a size as `--max-memory` takes it."""
    unit, scale = next((entry for entry in _SIZE_UNITS if byte_count >= entry[1]), ("", 1))
    return f"{byte_count / scale:.4g}{unit}"


def describe_blocked_host(event: HostBlocked) -> str:
    if event.address is None:
        return f"The sandbox blocked {event.host}. To allow it, add --allow-host {event.host}."
    address = f"[{event.address}]" if ":" in event.address else event.address
    port = event.host.rpartition(":")[2]
    return (
        f"The sandbox blocked {event.host}, which resolves to the private address {event.address}. "
        f"To allow it, add --allow-host {address}:{port} too."
    )
