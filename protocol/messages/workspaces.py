"""The stored record of a workspace, and the messages of workspaces and queries."""

from typing import Literal

from msgspec import Struct, field

from corral.protocol.api.errors import ErrorInfo
from corral.protocol.api.requests import WorkspaceQuery
from corral.protocol.api.results import Workspace, WorkspaceStatus
from corral.protocol.messages.base import Message
from corral.protocol.messages.calls import ReplyAddress
from corral.protocol.messages.instructions import ExecuteTask, Finished, WorkspaceTask
from corral.protocol.messages.keepers import Keeper
from corral.protocol.messages.spares import StoredSpare
from corral.protocol.redaction import Unredacted
from corral.protocol.storage.records import Completion, Distrust, Sandbox, Spare, Stored

WorkspaceStage = Literal[
    "probe",
    "create",
    "assess",
    "setup",
    "stop",
    "teardown",
    "pack",
    "unpack",
    "remove",
    "audit",
    "delete",
    "suspend",
    "commit",
    "hand_back",
    "compare",
    "push",
    "seal",
]
# The save count and the time of the latest save. After a crash, a count may be used twice.
SaveRevision = tuple[int, float]


class Checkout(Stored, frozen=True):
    """A worktree. Its jobs report all fields but the first two."""

    root: str
    branch: str
    git_dir: str | None = None  # the repository's common directory
    project: str | None = None
    base: str | None = None
    setup: str = ""  # cleared once it has succeeded
    setup_ended_at: float | None = None
    teardown: str = ""
    distrust: Distrust | None = None  # as of the latest OpenWorkspace
    current_branch: str | None = None  # after a rename or a switch, as of the latest archive
    trusted_commit: str | None = None  # its first commit, if it was created with `--trust`
    is_setup_sandboxed: bool = False  # sandboxed work may have written what `setup` runs
    target: str | None = None  # the default branch to merge into
    is_base_on_target: bool = False  # as of its creation
    # Of its latest merge: the changeset's head, and the commit to which the target moved.
    merged_head: str | None = None
    merged_commit: str | None = None
    merged_base: str | None = None  # the base of its first merged changeset


class ActiveTask(Stored, frozen=True):
    """The instruction that a workspace is executing. It is saved before each process starts."""

    instruction: ExecuteTask = field(name="order")
    initial_status: WorkspaceStatus = field(name="was")
    stage: WorkspaceStage = "probe"
    process: Unredacted[str | None] = None
    keeper: Keeper | None = None
    attempt: int = 1
    # Set once the task has failed or been aborted. It is reported after the rollback.
    completion: Completion | None = field(default=None, name="ending")
    keeps_workspace: bool = field(default=False, name="spares_workspace")  # archives one agent only
    log_agent_id: str | None = field(default=None, name="listener")  # gets the output of `teardown`
    output_tail: str | None = field(default=None, name="text")  # of its latest script
    notes: tuple[str, ...] = ()
    outputs: dict[str, list[str]] = field(default_factory=dict)  # of the jobs of `job_tasks`
    # The spare that it has claimed, until "create" has taken that over. Its `teardown` is due.
    spare: Checkout | None = None
    spare_count: int = 0  # `worktree.spares` of corral.toml
    is_spare_stale: bool = False  # so the others of its pool are too

    @property
    def request(self) -> WorkspaceTask:
        assert isinstance(self.instruction.task, WorkspaceTask)
        return self.instruction.task


class WorkspaceRecord(Stored, frozen=True):
    id: Unredacted[str]
    cwd: Unredacted[str]
    created_at: float
    status: WorkspaceStatus = "creating"
    checkout: Checkout | None = None
    created_by_phase: int = field(default=0, name="made_by")  # only that phase may roll it back
    restored_by_phase: int = 0  # until another phase opens it, that one may roll the restore back
    archived_by_phase: int = field(default=0, name="archived_by")
    process_count: int = field(default=0, name="processes")
    task: ActiveTask | None = None
    receipts: tuple[Finished, ...] = ()  # the latest, for repeated instructions
    revision: SaveRevision = (0, 0.0)
    # That of its latest sandboxed agent. From then on, what runs its files must run inside.
    sandbox: Sandbox | None = None
    spare: Spare | None = None  # while it is set, no request finds the workspace

    def to_result(self) -> Workspace:
        checkout = self.checkout
        return Workspace(
            id=self.id,
            cwd=self.cwd,
            branch=(checkout.current_branch or checkout.branch) if checkout else None,
            status=self.status,
            kind="worktree" if checkout else "directory",
            project=checkout.project if checkout else None,
            base=checkout.base if checkout else None,
            created_at=self.created_at,
        )


class LoadWorkspace(Message, frozen=True, tag="LoadWorkspace"):
    id: Unredacted[str]
    # Distinguishes its response from a late one to an earlier request.
    requested_at: float = field(name="asked_at")


class WorkspaceLoaded(Message, frozen=True, tag="WorkspaceLoaded"):
    requested_at: float = field(name="asked_at")
    record: WorkspaceRecord | None
    problem: ErrorInfo | None = None


class SaveWorkspace(Message, frozen=True, tag="SaveWorkspace"):
    record: WorkspaceRecord
    list_agents: bool = False


class WorkspaceAgent(Struct, frozen=True):
    agent_id: Unredacted[str]
    is_archived: bool = field(name="archived")
    is_busy: bool = field(name="at_work")


class WorkspaceSaved(Message, frozen=True, tag="WorkspaceSaved"):
    """`agents` is read in the same transaction, so any later agent sees the new status."""

    revision: SaveRevision
    agents: tuple[WorkspaceAgent, ...] = field(default=(), name="tenants")
    problem: ErrorInfo | None = None


class StopIdleAgent(Message, frozen=True, tag="StopIdleAgent"):
    """To a session: stop the agent's process unless it has a turn. Later turns are unaffected."""

    requester: Unredacted[str]
    revision: SaveRevision  # identifies the request


class IdleAgentStopped(Message, frozen=True, tag="IdleAgentStopped"):
    agent_id: Unredacted[str]
    revision: SaveRevision
    is_busy: bool = False
    error: ErrorInfo | None = None  # the exit of its processes is not confirmed


class RunQuery(Message, frozen=True, tag="RunErrand"):
    """From the journal: a request, with the stored data that it needs."""

    reply_to: ReplyAddress = field(name="ticket")
    request: WorkspaceQuery
    workspace: WorkspaceRecord | None = None
    # For `gc`: the agents whose operations are all settled, and the others.
    settled_agent_ids: tuple[str, ...] = field(default=(), name="at_rest")
    busy_agent_ids: tuple[str, ...] = field(default=(), name="at_work")
    worktrees: tuple[WorkspaceRecord, ...] = ()  # for CompareWorkspaces
    spares: tuple[StoredSpare, ...] = ()  # for `gc`


class ReadHead(Message, frozen=True, tag="ReadHead"):
    requester: str = field(name="asker")
    directory: str


class Head(Message, frozen=True, tag="Head"):
    commit: str | None = None
    branch: str | None = None


class ScriptOutput(Message, frozen=True, tag="ScriptOutput"):
    """To a session: whole lines from `setup` or `teardown`, for its event log.

    After a crash they are sent again, perhaps in other chunks. `offset` is the end of `data` in the
    output of `process`, so that the session can skip what it has logged.
    """

    script: str
    process: Unredacted[str]
    data: bytes
    offset: int


class Evict(Message, frozen=True, tag="Evict"):
    """To the sessions' store: move files into `Home.trash`, unless their agent is in memory."""

    requester: Unredacted[str] = field(name="asker")
    logs: tuple[str, ...]  # agents that lose their event log, and keep their checkpoints
    directories: tuple[str, ...] = field(name="folders")  # agents that lose all their files
    dry_run: bool = False


class Evicted(Message, frozen=True, tag="Evicted"):
    agents: tuple[str, ...]
