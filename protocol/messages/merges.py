"""The stored record of a merge queue, and its messages to and from the journal."""

from typing import Literal

from corral.protocol.api.errors import ErrorInfo
from corral.protocol.messages.base import Message
from corral.protocol.messages.instructions import ExecuteTask, Finished, MergeChangeset
from corral.protocol.messages.keepers import Keeper
from corral.protocol.messages.workspaces import SaveRevision
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import Changeset, Completion, Sandbox, Stored

MergeStage = Literal[
    "idle",
    "stack",
    "prepare",
    "setup",
    "check",
    "teardown",
    "grant",
    "swap",
    "recover",
    "clean_up",
]


class QueueEntry(Stored, frozen=True):
    instruction: ExecuteTask
    abort: Completion | None = None  # reported once no job involves the entry
    restart_count: int = 0  # its stacks that a moved target or a killed job made obsolete
    # These two are only set in a stack. An entry that conflicts or is empty has no `commit`.
    commit: str = ""
    completion: Completion | None = None  # becomes final once all earlier entries have landed

    @property
    def number(self) -> int:
        return self.instruction.number

    @property
    def request(self) -> MergeChangeset:
        assert isinstance(self.instruction.task, MergeChangeset)
        return self.instruction.task


class Stack(Stored, frozen=True):
    """Changesets that are rebased, each onto the one before, from the target's `tip`."""

    entries: tuple[QueueEntry, ...] = ()
    tip: str = ""
    passed_check_count: int = 0  # on the current candidate
    notes: tuple[str, ...] = ()


class CheckCommand(Stored, frozen=True):
    text: str
    directory: str = ""  # relative to the worktree's root
    sandbox: Sandbox | None = None


class ScopedChecks(Stored, frozen=True):
    """The checks of the tasks that have landed with one `MergeChangeset.check_scope`."""

    scope: Unredacted[str]
    commands: tuple[CheckCommand, ...]


class CheckWorktree(Stored, frozen=True):
    root: Unredacted[str] = ""
    setup: str = ""
    teardown: str = ""


class QueueJob(Stored, frozen=True):
    process: Unredacted[str]
    requested_at: float
    attempt: int = 1
    keeper: Keeper | None = None


class MergeReceipt(Stored, frozen=True):
    key: Unredacted[str]
    report: Finished


class MergeQueueRecord(Stored, frozen=True):
    """It omits the entries that wait for a stack, because their fences resend them."""

    id: Unredacted[str]
    stage: MergeStage = "idle"
    job: QueueJob | None = None
    stack: Stack = Stack()
    check: CheckCommand | None = None  # the one for which `worktree` is prepared
    worktree: CheckWorktree = CheckWorktree()
    latest_changeset: Changeset | None = None  # locates the repository until "clean_up" has run
    consecutive_failure_count: int = 0
    landed_checks: tuple[ScopedChecks, ...] = ()  # the most recently used scope is last
    receipts: tuple[MergeReceipt, ...] = ()  # each is kept until its key is settled
    settled_numbers: tuple[int, ...] = ()  # of the latest dropped receipts, to ignore late repeats
    process_count: int = 0
    revision: SaveRevision = (0, 0.0)


class LoadMergeQueue(Message, frozen=True, tag="LoadMergeQueue"):
    id: Unredacted[str]
    requested_at: float  # distinguishes its response from a late one to an earlier request


class MergeQueueLoaded(Message, frozen=True, tag="MergeQueueLoaded"):
    requested_at: float
    record: MergeQueueRecord | None
    problem: ErrorInfo | None = None


class SaveMergeQueue(Message, frozen=True, tag="SaveMergeQueue"):
    record: MergeQueueRecord


class MergeQueueSaved(Message, frozen=True, tag="MergeQueueSaved"):
    revision: SaveRevision
    settled_keys: Unredacted[tuple[str, ...]] = ()  # among those of the record's receipts
    problem: ErrorInfo | None = None
