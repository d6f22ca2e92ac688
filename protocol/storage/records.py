"""The records in the journal. A new field needs a default, and any other change a migration."""

from typing import Literal

from msgspec import Struct, field

from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.requests import Mode, Permissions, Run, SendPrompt, Unanswered, Work
from corral.protocol.api.results import Resources, Result, Usage
from corral.protocol.redaction import Unredacted

MAX_EXCERPT_CHARS = 4000  # of a prompt or an answer, in a commit message or a pull request

Reason = Literal[
    "cancel", "deadline", "lease", "idle", "budget", "parent", "shutdown", "interrupt", "stop"
]
HaltReason = Literal["stop", "interrupt"]
# "release" stops the process that a fenced key left idle. "absolve" frees an agent after `resolve`.
StopKind = Literal["interrupt", "stop", "archive", "release", "absolve"]
# These have no agent, except a "merge" that has further attempts.
WorkspaceKind = Literal[
    "create_workspace", "archive_workspace", "restore", "merge", "push", "remove_workspace"
]
Kind = Literal["run", "create", "send"] | StopKind | WorkspaceKind
Stage = Literal["waiting", "following", "queued", "working", "done"]
# "halt" is a StopTask, "shelve" archives the workspace, and "undo" rolls back its creation.
Step = Literal[
    "open",
    "turn",
    "steer",
    "halt",
    "shelve",
    "undo",
    "commit",
    "merge",
    "hand_back",
    "push",
    "delete",
]
# "open": the current phase is not "working" yet.
State = Literal["working", "open", "unknown", "settled"]


class GracePeriods(Struct, frozen=True):
    """The time allowed for each level of the stop escalation."""

    interrupt_s: float = 2.0
    terminate_s: float = 0.2
    kill_s: float = 0.5

    @property
    def total_s(self) -> float:
        return self.interrupt_s + self.terminate_s + self.kill_s


class Stored(Struct, frozen=True, omit_defaults=True):
    pass


class Outage(Stored, frozen=True):
    """A turn failed for a cause that may pass: a limit, an overload or a refused login."""

    reset_at: float | None = None  # Unix time, if the vendor gave one
    # The model has acted on the turn's prompt, or the saved conversation holds it. If not, the
    # prompt must be sent again.
    is_prompt_retained: bool = False


class Completion(Stored, frozen=True):
    """How a step or a phase ended. A `result` of None means that the outcome is unknown."""

    result: Result | None
    error: ErrorInfo | None = None
    text: str | None = None
    exit_code: int | None = None
    usage: Usage | None = None
    delivered: bool = False
    denied: tuple[str, ...] = ()
    left_running: tuple[int, ...] = ()
    human_intervention: bool = False
    model: Unredacted[str | None] = None  # the model that `usage` applies to
    outage: Outage | None = None
    feedback: str | None = None  # if a check ran and failed: the prompt of the next attempt
    baseline: Unredacted[str | None] = None  # for `require_changes`: the state before any turn
    attempt_count: int = 0  # only set if it is more than 1
    resources: Resources | None = None

    @property
    def did_nothing(self) -> bool:
        return self.result not in ("succeeded", None) and not self.delivered


SUCCESS = Completion("succeeded")
QUARANTINED = ErrorInfo(
    ErrorCode.QUARANTINED,
    "The agent has processes whose exit is not confirmed, so no new one may start. "
    "`corral show` lists them. The agent accepts work again once they have exited.",
)


def make_failure(code: str, message: str) -> Completion:
    return Completion("failed", ErrorInfo(code, message))


def add_resources(first: Resources | None, second: Resources | None) -> Resources | None:
    if first is None or second is None:
        return first or second
    return Resources(
        round(first.cpu_seconds + second.cpu_seconds, 3),
        max(first.peak_memory_bytes, second.peak_memory_bytes),
    )


def _make_abort(result: Result, message: str) -> Completion:
    return Completion(result, ErrorInfo(ErrorCode.CANCELED, message))


# A fence recognizes a reason by comparing errors, also those from a checkpoint or from a host of
# another release. These messages must therefore not change.
COMPLETION_BY_REASON: dict[Reason, Completion] = {
    "cancel": _make_abort("canceled", "The key was canceled. Use a new key to try again."),
    "deadline": _make_abort("timed_out", "The deadline passed. Use a new key to try again."),
    "lease": _make_abort(
        "canceled", "The lease was not renewed in time. Use a new key to try again."
    ),
    "idle": _make_abort("timed_out", "The agent was idle for too long. Use a new key to go on."),
    "budget": Completion(
        "over_budget",
        ErrorInfo(ErrorCode.OVER_BUDGET, "The budget is spent. Use a new key to go on."),
    ),
    "parent": _make_abort("canceled", "Its parent operation was canceled or did not succeed."),
    "shutdown": _make_abort("canceled", "The daemon was stopped. Use a new key to try again."),
    "interrupt": _make_abort("canceled", "The turn was interrupted. Send a new prompt to go on."),
    "stop": _make_abort("canceled", "The agent was stopped. Send a new prompt to resume it."),
}


class Conversation(Stored, frozen=True):
    """What is needed to resume an agent in a new process."""

    session_id: Unredacted[str | None] = None
    has_history: bool = False
    is_fork_source: bool = False  # `session_id` is another agent's, so it is copied, not resumed


class Distrust(Stored, frozen=True):
    """The workspace has commits of a pull request that was not given `--trust`."""

    settings_paths: tuple[str, ...] = ()  # the agents' settings files that those commits change


class Sandbox(Stored, frozen=True):
    """What sandboxed work may reach beside its workspace, `add_dir` and its provider's API."""

    allow_hosts: tuple[str, ...] = ()  # HOST or HOST:PORT, where HOST may begin with `*.`
    read: tuple[str, ...] = ()  # absolute paths
    write: tuple[str, ...] = ()


class SandboxCeiling(Stored, frozen=True):
    """What a sandboxed operation reaches, which its descendants cannot exceed."""

    sandbox: Sandbox
    cwd: Unredacted[str]
    add_dir: tuple[str, ...] = ()
    origins: Unredacted[tuple[str, ...]] = ()  # see `AgentRecord.sandbox_origins`
    host: Unredacted[str | None] = None  # on a hub: the joined host that has these directories
    # The agent's provider and its fallbacks, whose logins and APIs it has. Empty without an agent.
    providers: Unredacted[tuple[str, ...]] = ()


class Changeset(Stored, frozen=True):
    """A worktree's committed work, and what its merge needs to know about the worktree."""

    workspace_id: Unredacted[str]
    git_dir: str  # the repository's common directory
    project: str  # the user's checkout
    target: str  # the branch to merge into
    base: str  # the work is the commits after this one
    head: str  # pinned by a ref under refs/corral/
    project_check: str | None = None  # `[merge] verify` from `project`
    sandbox: Sandbox | None = None  # if sandboxed work has written the worktree
    distrust: Distrust | None = None
    check_timeout_s: float | None = None  # `[merge] timeout` from `project`


class BaseWorkspace(Stored, frozen=True):
    """What a new worktree inherits from the one that its `base_from` names."""

    cwd: Unredacted[str]
    merged_commit: str | None = None  # if set, the work starts there, and `cwd` is in the project
    # These have the meanings of a Checkout's and a WorkspaceRecord's.
    base: str | None = None
    target: str | None = None
    is_base_on_target: bool = False
    sandbox: Sandbox | None = None
    phase_number: int = 0  # of the latest turn of any of its agents


class Spare(Stored, frozen=True):
    """Marks a worktree that was prepared in advance, and that no request has opened yet."""

    source: str  # these two name its pool: see KeepSpares
    batch_key: Unredacted[str] = ""
    size: int = 0  # in bytes, once it is ready
    output_tail: str | None = None  # of its `setup`
    error: str | None = None  # why its preparation failed
    defers_setup: bool = False  # `setup` runs at the claim, unless corral.toml has `spares`


class WorkSummary(Stored, frozen=True):
    """The task that was done in a worktree, for its commit, its merge and its pull request."""

    key: Unredacted[str] = ""
    title: str | None = None
    prompt: str = ""
    answer: str = ""
    check: str | None = None
    has_check_passed: bool = False
    cost_usd: float | None = None
    check_cwd: Unredacted[str | None] = None  # None: that of the phase


class Halt(Stored, frozen=True):
    """A stop or an interrupt of an agent. It ends a wait for an outage that began before `at`."""

    reason: HaltReason
    at: float


class AgentRecord(Stored, frozen=True):
    id: Unredacted[str]  # on a hub, empty until the host has reported it
    provider: Unredacted[str]
    kind: Unredacted[str]
    workspace_id: Unredacted[str]
    cwd: Unredacted[str]
    permissions: Permissions
    created_at: float
    title: str | None = None
    model: Unredacted[str | None] = None
    mode: Mode = "agent"
    conversation: Conversation = Conversation()
    branch: str | None = None  # only in a worktree
    delegate: bool = False
    host: Unredacted[str | None] = None  # on a hub: the joined host that has the full record
    distrust: Distrust | None = None
    system_prompt: str | None = None
    effort: Unredacted[str | None] = None
    add_dir: tuple[str, ...] = ()
    mcp_config: str | None = None
    agent_arg: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    unanswered: Unanswered | None = None
    latest_halt: Halt | None = None
    # For each turn whose request sets none.
    max_memory: int | None = None
    max_processes: int | None = None
    sandbox: Sandbox | None = None
    # The directories of its sandboxed ancestors, and those from which its or their worktrees came.
    sandbox_origins: Unredacted[tuple[str, ...]] = ()


class Location(Stored, frozen=True):
    """Where a phase without an AgentRecord runs. The fields mean the same as an AgentRecord's."""

    workspace_id: Unredacted[str] = ""
    cwd: Unredacted[str] = ""
    branch: str | None = None
    host: Unredacted[str | None] = None
    created_at: float = 0


class FollowUp(Stored, frozen=True):
    """What a phase carries from its earlier turns to the current or next one."""

    turn_index: int = 0
    completion: Completion | None = None  # of the earlier turns together
    feedback: str | None = None  # from the latest check that failed
    handover: str | None = None  # for a fallback agent: what its predecessors have done
    is_prompt_retained: bool = False  # the agent has the prompt of this attempt
    has_later_prompts: bool = False  # other keys have used the agent since its latest turn
    failed_check_count: int = 0
    fallback_count: int = 0
    outage_count: int = 0  # in a row, without model output
    waited_s: float = 0  # for outages, before the current wait


FIRST_TURN = FollowUp()


class OutageWait(Stored, frozen=True):
    error: ErrorInfo
    started_at: float
    retry_at: float
    reset_at: float | None = None  # if the vendor gave one


class Correction(Stored, frozen=True):
    """What a prompt to the agent of a batch task that did not succeed has from that task."""

    attempt_key: Unredacted[str]
    has_task_checks: bool  # False if an option of its own replaces one, so that it cannot count
    baseline: Unredacted[str | None] = None  # the attempt's, for `require_changes`


class Phase(Stored, frozen=True):
    """One request under a key: its intent, and once it is done, its result."""

    kind: Kind
    # None for a workspace request, and for a remote agent of which the hub has no record yet.
    # A version 1 journal has a record with an empty `id` there, which the properties allow for.
    agent: AgentRecord | None = None
    fingerprint: str = ""
    text_digest: str = ""
    origin: Unredacted[str] = ""  # the id of the call that requested it
    # The agent or workspace as the request named it, which may be ambiguous by the next repeat.
    agent_name: Unredacted[str | None] = None
    stage: Stage = "waiting"
    request: Work | None = None  # dropped, with its prompt, once done
    caller: Unredacted[str | None] = None  # the file that holds its environment
    interrupts: bool = False  # it is queued behind a turn that it interrupts
    number: int = 0  # the sequence number among all phases, which identifies it in messages
    steps: tuple[Step, ...] = ()  # the remaining steps; the first is in progress
    boot: Unredacted[str | None] = None  # the boot in which that step began
    # It was aborted before it ended, which overrides the result that its worker reports.
    abort_reason: Reason | None = field(default=None, name="verdict")
    completion: Completion | None = field(default=None, name="ending")
    left_idle: bool = False  # the agent's process outlived the phase
    agent_removed: bool = False  # it did nothing, so the agent that it created was removed
    makes_worktree: bool = False
    base_workspace: BaseWorkspace | None = None  # whose files the new worktree gets
    worktree_archived: bool = False
    worktree_restored: bool = False  # by a "merge", which reverts that if it fails
    # Becomes `completion` when the cleanup step of its workspace has finished.
    deferred_completion: Completion | None = field(default=None, name="held")
    start_commit: str | None = None
    end_commit: str | None = None
    notes: tuple[str, ...] = ()
    refused: bool = False  # its host rejected the request
    env_digest: str | None = None  # of `--env`. None: it was stored without one, and matches any
    location: Location = Location()  # only used if there is no `agent`
    credential_digest: Unredacted[str] = ""  # equal for callers that have the same login
    fallback_kinds: Unredacted[tuple[str, ...]] = ()  # the kind of each of `Run.fallback`
    has_schema: bool = False  # its answer was to fit a schema
    follow_up: FollowUp = FIRST_TURN  # once done, kept only if a repeat may continue it
    # The outage that it waits for or, if it is local and "working", that it probes.
    outage_wait: OutageWait | None = None
    # In a worktree, these two outlast `request`, for the WorkSummary of a later commit.
    prompt_excerpt: str = ""
    check: str | None = None
    work: WorkSummary | None = None  # only if it commits
    changeset: Changeset | None = None  # from its latest commit, until that is handed back
    committed_at: float = 0
    default_sandbox: Sandbox | None = None  # if it merges: for a check that runs untrusted code
    granted_commit: str | None = None  # the merge queue may move the target branch to it
    merged_commit: str | None = None
    correction: Correction | None = None

    @property
    def step(self) -> Step | None:
        return self.steps[0] if self.stage == "working" else None

    @property
    def is_in_worktree(self) -> bool:
        """A worktree's directory is named by its id. Any other id is a digest of the directory."""
        return bool(self.target.branch) or self.target.workspace_id in self.target.cwd

    @property
    def merges(self) -> bool:
        if isinstance(self.request, Run | SendPrompt):
            return self.request.merge_into is not None
        return self.kind == "merge"

    @property
    def commits(self) -> bool:
        return self.merges or self.moves_branch

    @property
    def moves_branch(self) -> bool:
        """Whether it commits on the worktree's own branch."""
        if isinstance(self.request, Run | SendPrompt):
            return self.request.commit
        return self.kind == "push"

    @property
    def target(self) -> AgentRecord | Location:
        """The host, workspace and directory in which the phase runs."""
        return self.agent or self.location

    @property
    def agent_id(self) -> str:
        """Empty if the phase has no agent, or its host has not reported the id yet."""
        return self.agent.id if self.agent else ""

    @property
    def host(self) -> str | None:
        """The joined host that runs the phase, or None if it is local."""
        return self.target.host

    @property
    def retry_at(self) -> float | None:
        """None unless it waits for an outage to end."""
        wait = self.outage_wait
        return wait.retry_at if wait and (self.stage == "queued" or self.host) else None

    @property
    def callers(self) -> tuple[str, ...]:
        """The environment files. The launch consumes the first, and later steps any second."""
        archives = isinstance(self.request, Run) and self.request.archive
        if self.caller and (archives or self.commits):
            return self.caller, f"{self.caller}.teardown"
        return (self.caller,) if self.caller else ()


class OperationRecord(Stored, frozen=True):
    """The stored state of one key."""

    key: Unredacted[str]
    number: int = 0
    parent: Unredacted[str | None] = None
    fence: Reason | None = None
    deadline: float | None = None
    lease_s: float | None = None
    lease_until: float | None = None
    permissions: Permissions | None = None  # the upper bound for its children
    allow: tuple[str, ...] = ()  # the `--allow` patterns in force, which also bound its children's
    allow_ceiling: tuple[str, ...] | None = None  # the only patterns that it may have, if limited
    budget_usd: float | None = None
    budgeted: bool = False  # it, or an ancestor, has a budget
    # The upper bounds for each of its children.
    max_memory: int | None = None
    max_processes: int | None = None
    started_at: float | None = None
    ended_at: float | None = None  # when its latest request was done
    grace_periods: GracePeriods = field(default=GracePeriods(), name="graces")
    phases: tuple[Phase, ...] = ()
    resolved_as: Result | None = None  # the result that `corral resolve` gave
    cwd: Unredacted[str | None] = None  # the directory of a group's first request
    start_commit: str | None = None  # the HEAD of that directory at that time
    hooked: bool = False  # notify hooks when it ends
    sandbox_ceiling: SandboxCeiling | None = None  # set if it is sandboxed
    # Replaces `permissions` as the bound of a host that chooses the default for a new agent.
    host_ceiling: Permissions | None = None
    corrects: Unredacted[str | None] = None  # the key of an attempt of a batch task

    @property
    def current_phase(self) -> Phase | None:
        """Phases run in order, so only the first that is not done can be in progress."""
        for phase in self.phases:
            if phase.stage != "done":
                return phase
        return None

    @property
    def state(self) -> State:
        if current_phase := self.current_phase:
            return "working" if current_phase.stage == "working" else "open"
        return "unknown" if self.has_unknown else "settled"

    @property
    def has_unknown(self) -> bool:
        return any(phase.completion and phase.completion.result is None for phase in self.phases)

    @property
    def merged_commit(self) -> str | None:
        return next((phase.merged_commit for phase in self.phases if phase.merged_commit), None)

    @property
    def child_abort_reason(self) -> Reason:
        """Children inherit the reasons "deadline" and "budget". Any other becomes "parent"."""
        return self.fence if self.fence in ("deadline", "budget") else "parent"

    @property
    def ends_children(self) -> bool:
        return self.fence is not None or any(
            phase.completion and phase.completion.result != "succeeded" for phase in self.phases
        )
