"""The results that users receive: operations, agents, events and workspaces."""

from typing import Any, Literal, Self

from msgspec import Struct

from corral.protocol.api.errors import CorralError, ErrorInfo
from corral.protocol.redaction import Unredacted

Outcome = Literal["pending", "settled", "unknown"]
Result = Literal["succeeded", "failed", "canceled", "timed_out", "over_budget"]
# The result of a settled operation, and otherwise its outcome.
ResultOrOutcome = Literal[Result, "pending", "unknown"]
Status = Literal[
    "queued",
    "waiting",
    "starting",
    "idle",
    "running",
    "needs_input",
    "cancelling",
    "stopped",
    "quarantined",
    "archived",
]
WorkspaceStatus = Literal[
    "creating", "active", "archiving", "archived", "restoring", "removing", "removed"
]
ChangeState = Literal["unchanged", "merged", "unmerged", "conflicting"]
StopLevel = Literal["ask", "terminate", "kill"]
Containment = Literal["cgroup", "subreaper"]
MemberRole = Literal["host", "client", "reader"]


class Usage(Struct, frozen=True):
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None


class Resources(Struct, frozen=True):
    """What an operation's processes have used."""

    cpu_seconds: float = 0
    peak_memory_bytes: int = 0


class Spending(Struct, frozen=True):
    day: str
    provider: Unredacted[str]
    model: Unredacted[str | None]
    turns: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None  # of the turns that have a price
    unpriced_turns: int


class Operation(Struct, frozen=True, kw_only=True):
    """The work requested under one key."""

    key: Unredacted[str]
    outcome: Outcome = "settled"
    result: Result | None = None
    error: ErrorInfo | None = None
    agent_id: Unredacted[str | None] = None
    workspace_id: Unredacted[str | None] = None
    cwd: Unredacted[str | None] = None
    branch: str | None = None
    parent: Unredacted[str | None] = None
    text: str | None = None
    output: Any = None  # `text`, parsed
    exit_code: int | None = None
    usage: Usage = Usage()
    delivered: bool = False
    repeated: bool = False
    denied: tuple[str, ...] = ()
    human_intervention: bool = False
    phases: tuple[str, ...] = ()
    fenced: bool = False
    started_at: float | None = None
    ended_at: float | None = None
    start_commit: str | None = None
    end_commit: str | None = None
    worktree_archived: bool = False
    notes: tuple[str, ...] = ()  # messages for the user about its workspace
    left_running: tuple[int, ...] = ()  # pids that an interrupted turn started and did not end
    host: Unredacted[str | None] = None  # the joined host that it runs on
    attempt_count: int = 0  # the turns that count against `attempts`
    provider: Unredacted[str | None] = None  # the one that gave the result, or is working on it
    retry_at: float | None = None  # Unix time, while it waits for an outage to end
    merged_commit: str | None = None  # the commit to which its merge moved the target branch
    resources: Resources = Resources()
    corrects: Unredacted[str | None] = None  # the key of the batch task's attempt that it corrects

    def check(self) -> Self:
        """Return the operation if it succeeded, or else raise a CorralError that holds it."""
        if self.result == "succeeded" and self.outcome == "settled":
            return self
        if self.error:
            raise CorralError(self.error.code, self.error.message, self)
        message = f"{self.key!r} is {self.outcome} and has not succeeded."
        raise CorralError(self.outcome, message, self)


class TaskReport(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The state of one task of a batch."""

    id: Unredacted[str]
    index: int  # its position in the plan
    stage: Literal["waiting", "running", "ended"]
    # The one that counts: its latest attempt, or the correction of that attempt that has passed.
    operation: Operation
    # Its other attempts and corrections, oldest first, without their text.
    history: tuple[Operation, ...] = ()
    after: Unredacted[tuple[str, ...]] = ()
    base_from: Unredacted[str | None] = None  # the task whose work is part of this one's
    is_edited: bool = False  # its result is from before its latest edit
    prompt: str | None = None
    verify: str | None = None


class BatchPage(Struct, frozen=True, kw_only=True):
    operation: Operation  # of the key to cancel: KEY, or KEY#2 after a fenced KEY
    task_count: int
    jobs: int
    revision: int  # the `after` of the next page
    more: bool = False  # further changes are stored
    tasks: tuple[TaskReport, ...] = ()
    budget_usd: float | None = None
    deadline: float | None = None  # Unix time


class PermissionDetails(Struct, frozen=True, omit_defaults=True):
    """What a permission request covers. Control characters in its text are escaped."""

    # Of the tool, or `sandbox` if it leaves the agent's own sandbox.
    kind: Unredacted[str | None] = None
    reason: str | None = None  # in the agent's words
    forced: bool = False  # a rule or a safety check of the agent's own requires the request
    command: str | None = None  # unless the title is the command
    cwd: Unredacted[str | None] = None
    env: tuple[str, ...] = ()  # NAME=VALUE
    paths: tuple[str, ...] = ()  # those that the title does not name, with links resolved
    content: str | None = None  # of an edit: a diff, or the new text


class PendingPermission(Struct, frozen=True, omit_defaults=True):
    """A permission request that waits for `permit`."""

    id: Unredacted[str]
    title: str
    details: PermissionDetails | None = None


class Agent(Struct, frozen=True, kw_only=True):
    """One conversation with a provider. It outlives its processes."""

    id: Unredacted[str]
    title: str | None = None
    provider: Unredacted[str]
    status: Status = "stopped"
    workspace_id: Unredacted[str | None] = None
    cwd: Unredacted[str]
    pids: tuple[int, ...] = ()  # the agent's process first, then all that it started
    model: Unredacted[str | None] = None
    usage: Usage = Usage()  # over all its turns
    key: Unredacted[str | None] = None  # its current or latest operation
    result: ResultOrOutcome | None = None  # of `key`
    created_at: float = 0
    session_id: Unredacted[str | None] = None  # the provider's id for the conversation
    has_history: bool = True  # the provider has saved the conversation. Release 0.1 omits it
    rung: StopLevel | None = None  # the level of a stop escalation that is in progress
    containment: Containment | None = None
    keeper_pid: int | None = None
    questions: tuple[PendingPermission, ...] = ()
    tool: str | None = None  # the title of its latest open tool call
    turn_usage: Usage | None = None  # of the active turn
    retry_at: float | None = None  # Unix time, if `status` is "waiting"
    sandboxed: bool = False
    host: Unredacted[str | None] = None  # the joined host that it runs on


class Event(Struct, frozen=True, omit_defaults=True):
    """One line of an agent's log. docs/reference.md says which fields each type has."""

    seq: int
    agent_id: str
    type: str
    time: float
    text: str | None = None
    key: str | None = None
    id: str | None = None
    title: str | None = None
    kind: str | None = None
    status: str | None = None
    data: dict[str, Any] | None = None


class Recovery(Struct, frozen=True, omit_defaults=True):
    """Whether a workspace can be restored: with `action`, or else for a `reason`."""

    kind: Literal["recoverable", "unavailable"]
    action: Literal["unarchive", "restore"] | None = None
    reason: str | None = None
    message: str | None = None


class Changes(Struct, frozen=True):
    """A worktree's work, committed or not, in relation to the branch `target`."""

    state: ChangeState
    target: str | None
    file_count: int
    added_line_count: int
    deleted_line_count: int
    pushed: bool = False  # it is not merged, and a remote has all of it
    unique_file_count: int = 0  # ignored or copied files that alone prevent its removal


class Workspace(Struct, frozen=True, kw_only=True):
    """A directory, or a git worktree that corral created. An unknown one has only `id`."""

    id: Unredacted[str]
    cwd: Unredacted[str | None] = None
    branch: str | None = None
    status: WorkspaceStatus | None = None
    kind: Literal["directory", "worktree"] | None = None
    project: str | None = None  # the checkout that a worktree was created from
    base: str | None = None
    created_at: float | None = None
    recovery: Recovery | None = None  # only from `inspect`
    # Only `ls` gives the rest, and only for a worktree.
    title: str | None = None  # of its first agent that has one
    result: ResultOrOutcome | None = None  # of its latest turn
    changes: Changes | None = None


class FileChange(Struct, frozen=True):
    path: str
    status: str  # git's letter: A, D, M, T or U


class Diff(Struct, frozen=True):
    workspace_id: Unredacted[str]
    base: str | None
    files: tuple[FileChange, ...]
    patch: str
    raw_patch: bytes | None = None  # the exact bytes, if they are not UTF-8


class Freed(Struct, frozen=True):
    kind: Literal["archive", "log", "leftover", "spare"]
    id: Unredacted[str]  # of a workspace for an archive or a spare, otherwise of an agent
    bytes: int


class Collection(Struct, frozen=True):
    dry_run: bool
    bytes: int
    freed: tuple[Freed, ...]
    notes: tuple[str, ...] = ()


class Member(Struct, frozen=True):
    """A host or a program that a hub has invited."""

    name: Unredacted[str]
    connected: bool
    role: MemberRole
    status: Literal["invited", "expired", "joined", "revoked", "leaving", "left"]
    # Keys that its revocation or leaving has canceled, and that are not yet proven ended.
    unconfirmed: Unredacted[tuple[str, ...]] = ()
