"""Messages between a fence and its workers (sessions and workspaces), and between fences.

A fence resends an instruction whenever it may have been lost. A worker must recognize a duplicate
by its `number`, and send its report again. The turns of one phase differ in their index.
"""

from msgspec import Struct, field

from corral.protocol.api.requests import Attachment, Limits, Permissions, Unanswered, Worktree
from corral.protocol.api.results import Usage
from corral.protocol.messages.base import Message
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import (
    AgentRecord,
    BaseWorkspace,
    Changeset,
    Completion,
    Conversation,
    Distrust,
    GracePeriods,
    Reason,
    Sandbox,
    Spare,
    Step,
    StopKind,
)


class WorkspaceTask(Struct, frozen=True, omit_defaults=True, kw_only=True):
    caller: Unredacted[str]  # the name of the file that holds the caller's environment
    agent_id: Unredacted[str | None] = None  # the agent that needs the task
    deadline: float | None = None
    lease_until: float | None = None


class OpenWorkspace(WorkspaceTask, frozen=True, kw_only=True, tag="Open"):
    """Make the workspace ready for an agent: create it, restore it, or check that it exists."""

    cwd: Unredacted[str]
    worktree: Worktree | None = None
    source: str | None = None  # the directory from whose repository the worktree is created
    title: str | None = None  # of the agent for which it is created
    copies_files: bool = False  # the worktree gets the index and the files of `source`
    base_workspace: BaseWorkspace | None = None  # the worktree that holds `source`
    sandbox: Sandbox | None = None  # of the agent that will work there
    merge_target: str | None = None  # of --merge-into, to be checked before the turn
    spare: Spare | None = None  # prepare it in advance, in a new directory below `cwd`


class ArchiveWorkspace(WorkspaceTask, frozen=True, kw_only=True, tag="Shelve"):
    """Archive the workspace's agents, and then itself.

    With `agent_id`, a plain directory is kept, and so is a worktree that other agents still use.
    """

    merged: Changeset | None = None  # keep the worktree if it differs from this, or is in use
    merged_commit: str | None = None  # to which its merge moved the target


class RollBackWorkspace(WorkspaceTask, frozen=True, kw_only=True, tag="Undo"):
    """Revert this phase's creation or restore of the worktree, unless another phase has used it."""

    teardown: bool  # run the teardown script


class CommitWorkspace(WorkspaceTask, frozen=True, kw_only=True, tag="CommitWorkspace"):
    """Stop the workspace's agents, and commit what is uncommitted. It reports a Changeset.

    This phase has just run a turn of `agent_id`, so that agent does not count as busy.
    A failure that an agent can correct sets `Completion.feedback`.
    """

    message: str
    moves_branch: bool  # if not, the worktree is left exactly as it was
    target: str | None = None  # None: the branch that the worktree was made from


class HandBackChangeset(WorkspaceTask, frozen=True, kw_only=True, tag="HandBackChangeset"):
    """Put the work on top of its target's tip, with any conflict markers, for an agent to fix."""

    changeset: Changeset


class PushBranch(WorkspaceTask, frozen=True, kw_only=True, tag="PushBranch"):
    """Push the worktree's branch. The completion's text is the URL of any pull request."""

    changeset: Changeset
    open_pr: bool
    title: str
    body: str


class DeleteWorkspace(WorkspaceTask, frozen=True, kw_only=True, tag="DeleteWorkspace"):
    force: bool = False  # also if its work is neither merged nor pushed


class MergeChangeset(Struct, frozen=True, tag="MergeChangeset", omit_defaults=True):
    """To a merge queue. A conflict or a check that ran and failed sets `Completion.feedback`."""

    changeset: Changeset
    caller: Unredacted[str]
    message: str  # of the one commit, if `squash` is set
    check: str | None = None
    # If set, `check` is the task's own, and later merges with this parent key must pass it too.
    check_scope: Unredacted[str | None] = None
    check_directory: str = ""  # relative to the worktree's root
    default_sandbox: Sandbox = Sandbox()  # for the check of a commit that has untrusted code
    max_memory: int | None = None  # of the check
    max_processes: int | None = None
    squash: bool = False
    deadline: float | None = None
    lease_until: float | None = None


class Turn(Struct, frozen=True, tag="Turn", omit_defaults=True):
    """Ensure that the agent has a process, and deliver `prompt` if there is one.

    The fence copies each request field of the same name, so a new option only needs a field here.
    """

    agent: AgentRecord
    prompt: str | None
    keep: bool  # leave the process running afterwards
    permissions: Permissions
    limits: Limits
    caller: Unredacted[str]
    boot: Unredacted[str]
    deadline: float | None = None
    lease_until: float | None = None
    budgeted: bool = False  # the key or an ancestor has a budget, so the cost must be known
    argv: tuple[str, ...] = ()
    hold_input: bool = False
    wake_context: str | None = None
    verify: str | None = None
    expand_prompt: bool = False
    stdin: bytes = b""
    attach: tuple[Attachment, ...] = ()
    schema: str | None = None
    require_changes: bool = False
    allow: tuple[str, ...] = ()  # the request's and the agent's, within the parent's bound
    unanswered: Unanswered | None = None  # overrides `agent.unanswered`
    parent_key: Unredacted[str | None] = None  # whose --require-changes this turn's changes meet
    index: int = 0  # above 0 for a follow-up
    baseline: Unredacted[str | None] = None  # from the Completion of an earlier turn
    has_next_attempt: bool = False  # a failed check gets a follow-up, so keep the process for it
    awaits_outage: bool = False  # an outage may get a follow-up, so stop the process before it
    has_fallback: bool = False  # so an outage stops even a process that cannot be resumed
    is_probe: bool = False  # report the first model output in a Progress


class Steer(Struct, frozen=True, tag="Steer", omit_defaults=True):
    """Add a prompt to the running turn. Finished reports that turn's completion, without usage.

    With no running turn, it fails undelivered with `agent_busy`, and the fence then queues it.
    A provider that cannot be steered fails with another error. An Abort ends the steered turn.
    """

    prompt: str
    boot: Unredacted[str]
    expand_prompt: bool = False


class StopTask(Struct, frozen=True, tag="Halt"):
    """Stop the work of phases with lower numbers. It never affects later work."""

    kind: StopKind
    force: bool = False


Task = (
    OpenWorkspace
    | ArchiveWorkspace
    | RollBackWorkspace
    | CommitWorkspace
    | HandBackChangeset
    | PushBranch
    | DeleteWorkspace
    | MergeChangeset
    | Turn
    | Steer
    | StopTask
)


class ExecuteTask(Message, frozen=True, tag="Perform"):
    key: Unredacted[str]
    number: int
    task: Task
    grace_periods: GracePeriods = field(name="graces")


class Abort(Message, frozen=True, tag="Abort"):
    """Includes the instruction that it aborts, because the worker may not have received that."""

    instruction: ExecuteTask = field(name="order")
    reason: Reason
    force: bool = False


class SuspendAgent(Message, frozen=True, tag="SuspendAgent"):
    """The phase `number` waits for an outage: stop the idle process, if it can be resumed."""

    number: int


class Progress(Message, frozen=True, tag="Progress"):
    """The task is running. With `expected_completion`, only its cleanup remains."""

    number: int
    expected_completion: Completion | None = field(default=None, name="foreseen")
    quarantined: bool = False
    is_finalizing: bool = False  # all processes have exited, and only a price lookup remains
    turn_index: int = 0
    has_model_output: bool = False  # only reported for a probe


class UsageUpdated(Message, frozen=True, tag="Metered"):
    """The turn's cumulative usage. Sent for each usage report, if the Turn is `budgeted`."""

    number: int
    usage: Usage
    model: Unredacted[str | None] = None
    turn_index: int = 0


class WorktreeLocation(Struct, frozen=True):
    cwd: Unredacted[str]
    branch: str


class Finished(Message, frozen=True, tag="Finished"):
    number: int
    step: Step
    completion: Completion = field(name="ending")
    conversation: Conversation | None = None
    left_idle: bool = False
    # Set for a worktree that has been opened.
    location: WorktreeLocation | None = field(default=None, name="place")
    distrust: Distrust | None = None  # of a workspace that has been opened
    worktree_archived: bool = False
    worktree_restored: bool = False  # by the step "open"
    notes: tuple[str, ...] = ()
    turn_index: int = 0
    changeset: Changeset | None = None  # from the step "commit"
    merged_commit: str | None = None  # from the step "merge"


class RequestSwap(Message, frozen=True, tag="RequestSwap"):
    """From a merge queue to a fence: `commit` has passed its check, and may become the target."""

    queue_id: Unredacted[str]
    number: int
    commit: str


class SwapDecided(Message, frozen=True, tag="SwapDecided"):
    """A grant is journaled first, and from then on a cancel waits for the swap's outcome."""

    key: Unredacted[str]
    number: int
    commit: str
    is_granted: bool


class IdleTimeoutExpired(Message, frozen=True, tag="Idled"):
    """This key's idle timeout has stopped the agent's process."""


class Follow(Message, frozen=True, tag="Follow"):
    """Send Followed to the key `follower` when the phase with this `number` is done."""

    follower: Unredacted[str]
    number: int


class CancelDescendant(Message, frozen=True, tag="Sweep"):
    """The journal has fenced this key. Send DescendantSettled to `ancestor` once it has ended."""

    ancestor: Unredacted[str | None]
    force: bool = False


class Followed(Message, frozen=True, tag="Followed"):
    """The phase that this key follows is done."""


class DescendantSettled(Message, frozen=True, tag="Swept"):
    key: Unredacted[str]
    unknown: bool
    merged_commit: str | None = None
