"""Messages between a batch's machine and the journal, the gateway and the fences.

The machine gets a SubmitBatch in a ClientRequest, which the gateway has prepared like a Group's,
with `remote_origin` and with `jobs` filled in. By then the call's environments are synced, in the
file `reply_to.name`, which the machine deletes. The machine sends a Group to the fence of each
round. Once the plan is stored, it passes the call on to the journal, as a ReadBatch.

A key is *used* if its operation is fenced or has a `started_at`. A task's *current attempt* is the
greater of its stored `attempt` and its last used one, so a task without a row has one too.
"""

from msgspec import Struct

from corral.protocol.api.requests import Run
from corral.protocol.api.results import Operation
from corral.protocol.messages.base import Message
from corral.protocol.messages.calls import ReplyAddress
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.batches import BatchRecord, Submission, TaskPlan, TaskState


class LoadBatch(Message, frozen=True, tag="LoadBatch"):
    """To the journal, which replies with BatchLoaded or Failed after all earlier writes."""

    key: Unredacted[str]
    # For a submission: summarize these tasks, with or without rows, instead of the stored plan.
    task_ids: Unredacted[tuple[str, ...] | None] = None


class TaskSummary(Struct, frozen=True, omit_defaults=True):
    id: Unredacted[str]
    state: TaskState = TaskState()  # its `attempt` is the current attempt
    has_succeeded: bool = False  # that attempt has, or a correction of it
    after: Unredacted[tuple[str, ...]] = ()  # only without `task_ids`
    # Only with `task_ids`, and if its key is used: the current attempt, without its text.
    operation: Operation | None = None
    has_outage: bool = False  # a repeat continues `operation`, whatever its latest error is


class BatchLoaded(Message, frozen=True, tag="BatchLoaded"):
    record: BatchRecord | None  # None if no plan is stored
    tasks: tuple[TaskSummary, ...] = ()  # in the order of the plan, or of `task_ids`
    round_number: int = 1  # that of the last used key among KEY#2, KEY#3 and so on, or else 1


class LoadTask(Message, frozen=True, tag="LoadTask"):
    """To the journal, which replies at once, with TaskLoaded or Failed."""

    key: Unredacted[str]
    task_id: Unredacted[str]
    attempt: int
    plan: TaskPlan | None = None  # use this instead of the stored one. The tasks may have no rows


class TaskLoaded(Message, frozen=True, tag="TaskLoaded"):
    plan: TaskPlan
    # By id, for each of `input_from`, `base_from`, `fork_from` and `branch_from`: the operation
    # that counts, as in `TaskReport.operation`. Only those of `input_from` need their text.
    results: dict[str, Operation] = {}  # noqa: RUF012
    earlier_attempts: tuple[Operation, ...] = ()  # before `attempt`, oldest first, without text


class SaveBatch(Message, frozen=True, tag="SaveBatch"):
    """To the journal: commit all of this, and reply with BatchSaved or Failed.

    The journal then informs the fences of `record.key` and `record.round_key`.
    """

    record: BatchRecord
    states: dict[str, TaskState] = {}  # noqa: RUF012 - by id. Each gets a new revision
    # Replaces the stored plan, and is refused if the disk is nearly full. `states` has all its ids.
    plan: tuple[TaskPlan, ...] | None = None


class BatchSaved(Message, frozen=True, tag="BatchSaved"):
    pass


class SaveTasks(Message, frozen=True, tag="SaveTasks"):
    """To the journal: store `states` as SaveBatch does, ignoring ids that are not in the plan.

    There is no reply, even to a failure: the machine loads its tasks again before the batch ends.
    """

    key: Unredacted[str]
    states: dict[str, TaskState]


class FenceTasks(Message, frozen=True, tag="FenceTasks"):
    """To the journal: give the unused ones of `task_keys` the fence of their parent, `round_key`.

    A Run would store the same for each. The reply is TasksFenced or Failed.
    """

    key: Unredacted[str]
    round_key: Unredacted[str]
    task_keys: Unredacted[tuple[str, ...]]
    now: float
    first_number: int = 0  # the journal sets it


class TasksFenced(Message, frozen=True, tag="TasksFenced"):
    task_keys: Unredacted[tuple[str, ...]]


class StartTask(Message, frozen=True, tag="StartTask"):
    """To the gateway: handle `run` as a call from the submitter, with the id `reply_to.call`.

    The fence's reply, or the gateway's ErrorReply, goes to `reply_to` in a ClientResponse. Several
    open calls have the same id. The error is `daemon_unavailable` only while the daemon stops.
    """

    reply_to: ReplyAddress
    run: Run
    submission: Submission
    environment_index: int | None = None
    host: Unredacted[str | None] = None
    is_comparison: bool = False  # see `ClientRequest.is_comparison`


class WakeBatch(Message, frozen=True, tag="WakeBatch"):
    """To the machine: load the tasks again, and start those that can. A repeat is harmless.

    The journal sends it at start for each batch that has not ended, after the fences' Recover. It
    also follows each commit of a correction or a `resolve` that changes a task's `has_succeeded`.
    The fence of a batch that has spares sends it once it is set.
    """


class StopBatch(Message, frozen=True, tag="StopBatch"):
    """To the machine, from the fence that gets the Cancel of `daemon stop`: start no more tasks.

    That fence is not set. It replies once the batch has ended, as it does to a Wait.
    """

    deadline: float | None = None  # until then, it waits for the removal of its spares
