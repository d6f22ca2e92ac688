"""The journal's records of a batch. The results of its tasks are in their own operations."""

import re
from typing import Literal

from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.requests import PlannedTask
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.origins import RemoteOrigin
from corral.protocol.storage.records import Stored

# "stopping": after `daemon stop`, it starts no task. Its key is pending unless it has "ended".
BatchStage = Literal["running", "stopping", "ended"]
TaskStage = Literal["waiting", "running", "ended"]


class Submission(Stored, frozen=True):
    """The call that last submitted a batch, on whose behalf its tasks start."""

    call_id: Unredacted[str]
    environment: Unredacted[str]  # the name of its environment file, deleted when the batch ends
    submitted_at: float
    calling_agent: Unredacted[str | None] = None
    remote_origin: RemoteOrigin | None = None
    lease_s: float | None = None  # the fence of the round enforces it, from `submitted_at`


class BatchRecord(Stored, frozen=True):
    """It has no result, because a correction or `resolve` can change that after it has ended."""

    key: Unredacted[str]
    submission: Submission
    jobs: int
    round_number: int = 1  # a new round follows one whose key is fenced
    cwd: Unredacted[str | None] = None  # of the first submission
    stage: BatchStage = "running"
    is_rerun: bool = False  # becomes `repeated` of its operation
    was_stopped: bool = False  # by `daemon stop`
    ended_at: float | None = None
    recent_call_ids: Unredacted[tuple[str, ...]] = ()  # a resend of one of these changes nothing
    # By id, the attempt of each task that was running when the submission removed it from the plan.
    removed_attempts: Unredacted[dict[str, int]] = {}  # noqa: RUF012
    uses_spares: bool = False  # it prefetches worktrees, and ends only after releasing them

    @property
    def round_key(self) -> str:
        """The key of the group that is the parent of new attempts."""
        return get_attempt_key(self.key, self.round_number)


class TaskPlan(Stored, frozen=True):
    task: PlannedTask
    # Those of `task.after` that name the same branch, whose worktree it therefore shares.
    branch_from: Unredacted[tuple[str, ...]] = ()


class TaskState(Stored, frozen=True):
    stage: TaskStage = "waiting"
    attempt: int = 1  # the current one, whose key may be unused
    # Why the current attempt did not start. If set, the task's report is an Operation with only
    # its key, its parent, this error and, if `is_rejected`, the result "failed".
    error: ErrorInfo | None = None
    is_rejected: bool = False
    is_repeated: bool = False  # an earlier submission started it. Becomes `Operation.repeated`
    is_edited: bool = False  # see `TaskReport.is_edited`
    # The `ended_at` of a failure, undelivered or in an outage, after which its key runs again.
    previous_ended_at: float | None = None
    may_retry: bool = False  # it gets a new attempt if that key does not run again
    is_relaunch: bool = False  # it repeats a continuation after an outage, which failed to launch


def get_attempt_key(key: str, attempt: int) -> str:
    return key if attempt == 1 else f"{key}#{attempt}"


def remove_repeat_suffix(key: str) -> str:
    """Remove the `#N` of a task's later attempt, or of a batch's later round."""
    return re.sub(r"#\d+$", "", key)


def get_task_key(batch_key: str, task_id: str, attempt: int) -> str:
    return get_attempt_key(f"{batch_key}/{task_id}", attempt)
