"""The merge queue's failures and notes. Each message names the cause and the user's next step."""

from msgspec.structs import replace

from corral.actors.merge_queue.stacks import MAX_RESTARTS
from corral.actors.merge_queue.stages import JOB_TIMEOUT_S, get_check_timeout
from corral.actors.workspace.messages import JobFinished
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages.merges import MergeQueueRecord
from corral.protocol.storage.records import Completion, make_failure

EMPTY_NOTE = "There was nothing to merge: the target branch has all of this work."
UNCHECKED_NOTE = "It was merged unchecked. Give --verify, or set [merge] verify in corral.toml."
TARGET_UNSTABLE = make_failure(
    ErrorCode.WORKSPACE_FAILED,
    f"Nothing was merged: the merge began again {MAX_RESTARTS} times, because the target branch "
    "moved or a job was killed. Merge again when the branch is less busy.",
)
SWAP_TIMED_OUT = make_failure(
    ErrorCode.WORKSPACE_FAILED,
    f"Nothing was merged: git took more than {JOB_TIMEOUT_S} s to move the target branch. Check "
    "the repository's hooks and filters, then merge again.",
)
SCRIPT_LOST = Completion(
    None,
    ErrorInfo(
        ErrorCode.KEEPER_LOST,
        "Nothing was merged. The keeper of the check was killed, so the check's processes may "
        "still be running. End them, then `corral resolve` the key.",
    ),
)


def build_check_failure(
    record: MergeQueueRecord, error: ErrorInfo, feedback: str | None
) -> Completion:
    """Name the command, which may come from corral.toml or from another task."""
    assert record.check and record.latest_changeset
    target, command = record.latest_changeset.target, record.check.text
    outcome = "fails" if feedback else "cannot be run"
    if record.check.sandbox:
        outcome += " in the sandbox"
    message = f"With this work on top of {target}, the check `{command}` {outcome}. {error.message}"
    return Completion("failed", ErrorInfo(error.code, message), feedback=feedback)


def build_check_timeout(record: MergeQueueRecord, event: JobFinished) -> JobFinished:
    """Return `event` as a failure of the check or of `setup`, whatever its exit status was."""
    assert record.check
    name = "`setup`" if record.stage == "setup" else "The check"
    problem, output = f"did not finish in {get_check_timeout(record):g} s.", event.output_tail or ""
    advice = "If it needs longer, set [merge] timeout in corral.toml."
    error = ErrorInfo(ErrorCode.VERIFY_FAILED, f"{name} {problem} {advice}\n{output}".rstrip())
    feedback = f"The check `{record.check.text}` {problem}\n{output}".rstrip()
    return replace(event, error=error, feedback=feedback if record.stage == "check" else None)


def build_git_timeout(record: MergeQueueRecord) -> Completion:
    return make_failure(
        ErrorCode.WORKSPACE_FAILED,
        f"Nothing was merged: git did not finish in {get_check_timeout(record):g} s. Check the "
        "repository's hooks, filters and signer, or set [merge] timeout in corral.toml.",
    )


def build_swap_unknown(commit: str, error: ErrorInfo) -> Completion:
    message = (
        f"The merge was interrupted, and its outcome cannot be read. {error.message} "
        f"Check whether the target branch contains {commit}, then `corral resolve` the key."
    )
    return Completion(None, ErrorInfo(ErrorCode.OUTCOME_UNKNOWN, message))
