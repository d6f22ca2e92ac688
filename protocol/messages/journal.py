"""Messages to and from the journal."""

from msgspec import Struct, field

from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.results import Operation, Usage, Workspace
from corral.protocol.messages.base import Message
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.batch_status import BatchStatus
from corral.protocol.storage.records import (
    AgentRecord,
    BaseWorkspace,
    Conversation,
    Distrust,
    Halt,
    Location,
    OperationRecord,
    Phase,
    Reason,
    State,
    WorkSummary,
)

# By key: the merged commit, or None while the outcome of a granted swap is open.
DescendantMerges = dict[str, str | None]


class Load(Message, frozen=True, tag="Load"):
    """Read a key's record and all else that its fence needs. The reply is Loaded or Failed."""

    key: str
    agent: str | None = None  # an id, a unique prefix or an exact title
    creation_key: str | None = None
    message_id: str | None = None
    parent: str | None = None
    # An agent, whose latest operation is the default parent.
    calling_agent: str | None = field(default=None, name="within")
    workspace: str | None = None  # named as in a request
    scope: str = ""  # restricts the search to what was created in this scope
    host: str | None = None  # search this joined host instead of the local machine
    to_prompt: bool = False  # the agent counts as missing until its creation has begun
    fork: str | None = None  # a local agent, named like `agent`
    base_from: str | None = None  # a local workspace, named like `workspace`
    summarized_workspace_id: str | None = None  # get its `work`, and its latest `agent`
    with_usage: bool = False  # sum the usage of the key's batch even if that is active
    spare_source: str | None = None  # find a spare of this directory's repository
    watches_task: bool = False  # send BatchChanged once `Loaded.unstarted_task` is not pending


class Claim(Struct, frozen=True):
    """The phase, under some key, that holds a creation key or a message id."""

    key: Unredacted[str]
    fingerprint: str
    phase: Phase


class FailedTask(Struct, frozen=True, omit_defaults=True):
    """A batch task whose current attempt did not succeed, and what a correction takes from it."""

    id: Unredacted[str]
    attempt_key: Unredacted[str]
    parent: Unredacted[str | None] = None  # of that attempt
    # These six are options of the task.
    verify: str | None = None
    schema: str | None = None
    require_changes: bool = False
    commit: bool = False
    merge_into: str | None = None
    attempts: int = 1
    prompt_excerpt: str = ""  # the attempt's
    env_digest: str | None = None  # only if it has an `env`
    baseline: Unredacted[str | None] = None
    has_merge_conflict: bool = False  # the attempt, or a correction of it, ended in one


class Loaded(Message, frozen=True, tag="Loaded"):
    record: OperationRecord
    number: int  # a sequence number, greater than all earlier ones
    inherited_fence: Reason | None = None  # an ancestor's, which the record does not show yet
    descendants: dict[str, State] = {}  # noqa: RUF012 - unsettled ones, if the key ends them
    agent: AgentRecord | None = None
    claim: Claim | None = None
    lineage: Unredacted[tuple[str, ...]] = ()  # the parent first
    parent: OperationRecord | None = None
    # The latest key of the agent named by `calling_agent`.
    requester: Unredacted[str | None] = field(default=None, name="asker")
    workspace: Workspace | None = None
    missing: ErrorInfo | None = None  # why the named agent or workspace was not found
    # Its workspace is not ready for work.
    agent_is_archived: bool = field(default=False, name="agent_is_shelved")
    workspace_is_shared: bool = False  # with agents from outside the scope
    # For work on a joined host: the named agent if the hub has its record, else only the location.
    remote_agent: AgentRecord | None = field(default=None, name="elsewhere")
    remote_location: Location | None = None
    budget_left_usd: float | None = None  # for work on a host: the least among its ancestors
    fork_source: AgentRecord | None = None
    fork_error: ErrorInfo | None = None  # why that was not found
    is_fork_source_busy: bool = False
    base_workspace: BaseWorkspace | None = None
    base_error: ErrorInfo | None = None  # why no worktree can start from that
    work: WorkSummary | None = None
    failed_task: FailedTask | None = None  # for a prompt: the batch task of its agent
    descendant_merges: DescendantMerges = {}  # noqa: RUF012 - only if the key is fenced
    batch: BatchStatus | None = None
    spare_id: Unredacted[str | None] = None
    unstarted_task: Operation | None = None  # if a batch has planned a task under the key


class Change(Struct, frozen=True):
    """A change to store in the same transaction as a record."""


class AddAgent(Change, frozen=True, tag="AddAgent"):
    agent: AgentRecord


class UseAgent(Change, frozen=True, tag="UseAgent"):
    """The key is now the agent's latest operation, which also unarchives the agent."""

    agent_id: str
    number: int


class SetConversation(Change, frozen=True, tag="NoteConversation"):
    agent_id: str
    conversation: Conversation


class SetAgentLocation(Change, frozen=True, tag="PlaceAgent"):
    agent_id: str
    cwd: str
    branch: str | None
    distrust: Distrust | None = None


class RecordHalt(Change, frozen=True, tag="RecordHalt"):
    agent_id: str
    halt: Halt


class DropTitle(Change, frozen=True, tag="DropTitle"):
    agent_id: str


class ArchiveAgent(Change, frozen=True, tag="ArchiveAgent"):
    """Has no effect if a phase later than `number` has used the agent."""

    agent_id: str
    number: int


class RemoveAgent(Change, frozen=True, tag="RemoveAgent"):
    agent_id: str


class AddClaim(Change, frozen=True, tag="AddClaim"):
    agent_id: str  # empty for a creation key
    name: str
    fingerprint: str


class DropClaim(Change, frozen=True, tag="DropClaim"):
    agent_id: str
    name: str


class ClaimSpare(Change, frozen=True, tag="ClaimSpare"):
    spare_id: Unredacted[str]


class RecordUsage(Change, frozen=True, tag="Spend"):
    """A turn's total usage so far. The same commit fences each key that is over budget."""

    number: int
    agent: AgentRecord
    at: float
    usage: Usage
    model: str | None
    bill_index: int = 0  # set for a turn that the agent began itself
    turn_index: int = 0  # 0 for the key's first turn that has any usage


AnyChange = (
    RecordUsage
    | AddAgent
    | UseAgent
    | SetConversation
    | SetAgentLocation
    | RecordHalt
    | DropTitle
    | ArchiveAgent
    | RemoveAgent
    | AddClaim
    | DropClaim
    | ClaimSpare
)


class Save(Message, frozen=True, tag="Save"):
    """Commit a record and its changes, and fence all its descendants if it ends them.

    The reply is Saved after the sync, or else Stale or Failed with nothing stored.
    """

    record: OperationRecord
    changes: tuple[AnyChange, ...] = ()
    new_work: bool = False  # refused when the disk is nearly full, so that stopping still works


class Saved(Message, frozen=True, tag="Saved"):
    descendants: dict[str, State] = {}  # noqa: RUF012
    # Keys, this one or its ancestors, that have just been fenced.
    overspent: Unredacted[tuple[str, ...]] = ()
    has_usage_for_hub: bool = False
    descendant_merges: DescendantMerges = {}  # noqa: RUF012 - as in Loaded


class Stale(Message, frozen=True, tag="Stale"):
    """Since the Load, this key or its parent was fenced, or a claim was taken. Load again."""


class Failed(Message, frozen=True, tag="Failed"):
    problem: ErrorInfo


class BatchChanged(Message, frozen=True, tag="BatchChanged"):
    """To the fences of a batch's key and of its round, after a commit of its BatchRecord.

    Also to the fence of a task that has stopped waiting: see `Load.watches_task`.
    """

    has_finished: bool = False  # it has just ended with new results, so its hooks are due


class Recover(Message, frozen=True, tag="Recover"):
    """Sent at start to the fence of each unsettled key: working keys first, then by number.

    After any restart, it also goes to each workspace whose removal is unfinished, and to SPARES.
    """
