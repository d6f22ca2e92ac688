"""The operation of a batch's key: the record of a group, with a result derived from the tasks."""

from msgspec import Struct
from msgspec.structs import replace

from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.results import Operation, Result, Usage
from corral.protocol.redaction import Unredacted


class BatchStatus(Struct, frozen=True, omit_defaults=True):
    """It applies to the batch's key, and to the key of its current round."""

    key: Unredacted[str]
    round_key: Unredacted[str]
    is_active: bool
    submitted_at: float
    lease_s: float | None = None
    usage: Usage = Usage()
    # These three are only set once the batch has ended. A `result` of None is then unknown.
    result: Result | None = None
    error: ErrorInfo | None = None
    ended_at: float | None = None
    uses_spares: bool = False  # see `BatchRecord.uses_spares`


def apply_batch_status(operation: Operation, status: BatchStatus | None) -> Operation:
    """`operation` is that of the group, which is not settled while it has fenced descendants."""
    if status is None:
        return operation
    operation = replace(operation, usage=status.usage, phases=("batch",))
    if operation.key != status.round_key:  # its own fence ended an earlier round
        operation = replace(operation, result=None, error=None, fenced=False)
    if status.is_active or operation.outcome == "pending":
        return replace(operation, outcome="pending")
    if operation.outcome == "unknown":
        return replace(operation, ended_at=status.ended_at)
    return replace(
        operation,
        outcome="settled" if status.result else "unknown",
        result=status.result,
        error=status.error,
        ended_at=status.ended_at,
    )
