"""What clients send to the gateway. Every request is safe to send twice.

Each field declares its Policy (see fields.py), and each request has a row in request_table.py.
"""

import os
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, StructMeta, defstruct, field, structs

from corral.protocol.api.fields import KEY, OPTION, PLAIN, TEXT, Policy
from corral.protocol.api.results import (
    MemberRole,
    ResultOrOutcome,
)
from corral.protocol.redaction import Unredacted

MAX_PROMPT_CHARS = 16 << 20
MAX_STDIN_BYTES = 64 << 20
MAX_COMPARED_WORKSPACES = 50
MAX_ATTEMPTS = 100
MAX_BATCH_TASKS = 10_000
MAX_BATCH_PAGE_TASKS = 500
MAX_ATTACHMENT_BYTES = 32 << 20  # of all attachments of a prompt
MAX_SECONDS = 10 * 365 * 86400
ANY_HOST = "*"  # whichever joined host has the agent or workspace, but never the hub's own machine

# A `type` statement is evaluated on first use, so a command compiles only the patterns it needs.
type Key = Annotated[str, Meta(min_length=1, max_length=512)]
type Name = Annotated[str, Meta(min_length=1, max_length=512)]
# An absolute path or, on a joined host, a path relative to its root.
Directory = Annotated[str, Meta(pattern=r"^[^\x00]+$", max_length=4096)]
type Prompt = Annotated[str, Meta(min_length=1, max_length=MAX_PROMPT_CHARS)]
type Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
type SecondsOrZero = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
Permissions = Literal["deny", "ask", "edits", "allow"]  # from least to most permissive
PERMISSION_ORDER: tuple[Permissions, ...] = get_args(Permissions)
Mode = Literal["agent", "llm"]
type Argument = Annotated[str, Meta(pattern=r"^[^\x00]*$", max_length=1 << 17)]
type Revision = Annotated[str, Meta(pattern=r"^[^\x00]+$", max_length=1024)]
type CurveKey = Annotated[str, Meta(min_length=40, max_length=40, pattern=r"^[!-~]*$")]  # Z85
Busy = Literal["queue", "interrupt", "steer", "fail"]
Unanswered = Literal["fail", "deny"]
MediaType = Literal[
    "text/plain", "image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"
]
JsonText = Annotated[str, Meta(min_length=1, max_length=1 << 20)]
_MAX_100 = Meta(max_length=100)

# Fields that several requests have, with their policies.
_OperationKey = Annotated[Unredacted[Key], KEY]
_OptionalKey = Annotated[Unredacted[Key | None], KEY]
_Prompt = Annotated[Prompt, TEXT]
_Provider = Annotated[Unredacted[Name], Policy("option", "provider")]
_Cwd = Annotated[Unredacted[Directory], Policy("option", "directory")]
_TargetAgent = Annotated[Name, Policy("target", "none")]
# An id or its unique prefix, a branch, an agent's title or an operation's key.
_TargetWorkspace = Annotated[Name, OPTION]
_Attempts = Annotated[Annotated[int, Meta(ge=1, le=MAX_ATTEMPTS)] | None, OPTION]  # None means 1
# From a hub, which sends no `parent`: merges with the same value must pass each other's checks.
_CheckScope = _OptionalKey
_AllowPatterns = Annotated[tuple[Argument, ...], _MAX_100, Policy("option", "exec")]
_Unanswered = Annotated[Unanswered | None, OPTION]
_PlainName = Annotated[Name, PLAIN]
_PlainFlag = Annotated[bool, PLAIN]


class StrictStruct(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Rejects a misspelt field, which would otherwise leave the intended one at its default."""


class _MergeBases(StructMeta):
    """Gives a Struct the fields of two bases, whose slots Python cannot combine by inheritance."""

    def __new__(
        cls, name: str, bases: tuple[Any, ...], namespace: dict[str, Any], **config: Any
    ) -> Any:
        first, second = bases
        fields = [
            (info.name, info.type, field(default=info.default, name=info.encode_name))
            for info in structs.fields(second)
        ]
        merged = defstruct(f"_{name}Options", fields, bases=(first,), kw_only=True)
        return StructMeta(name, (merged,), namespace, **config)


class Limits(StrictStruct, frozen=True):
    timeout: Annotated[SecondsOrZero | None, PLAIN] = None
    deadline: Annotated[float | None, PLAIN] = None  # Unix time
    idle_timeout: Annotated[Seconds | None, PLAIN] = None
    lease: Annotated[Seconds | None, PLAIN] = None
    # The hub renews the lease of work on a joined host, so that a network partition ends the work.
    hub_renews: _PlainFlag = False
    start_timeout: Annotated[Seconds, PLAIN] = 60
    # None means 30 minutes for an agent, and no limit for a plain command.
    stall_timeout: Annotated[Seconds | None, PLAIN] = None
    permission_timeout: Annotated[Seconds, PLAIN] = 300
    # The total wait for a rate-limited or overloaded provider.
    outage_timeout: Annotated[SecondsOrZero, PLAIN] = 900
    waits_for_login: _PlainFlag = False  # a refused login is an outage too, as in a batch
    # In USD, children included.
    budget: Annotated[Annotated[float, Meta(gt=0, le=1e9)] | None, PLAIN] = None
    # Of the whole process tree. The memory is in bytes.
    max_memory: Annotated[Annotated[int, Meta(ge=1, le=1 << 62)] | None, PLAIN] = None
    max_processes: Annotated[Annotated[int, Meta(ge=1, le=1 << 22)] | None, PLAIN] = None


class Worktree(StrictStruct, frozen=True):
    """Work in a new worktree of the repository that contains `cwd`."""

    branch: Annotated[Revision | None, OPTION] = None  # created, unless it exists
    base: Annotated[Revision | None, OPTION] = None
    pr: Annotated[Annotated[int, Meta(ge=1, le=1 << 31)] | None, OPTION] = None
    # Apply a pull request's corral.toml, git hooks and agent settings.
    trust: Annotated[bool, Policy("option", "exec")] = False
    # The workspace whose work it continues, uncommitted changes included. It overrides `cwd`.
    base_from: Annotated[Name | None, OPTION] = None


class Attachment(StrictStruct, frozen=True):
    name: Annotated[Name, TEXT]  # the file's name, without its directory
    media_type: Annotated[MediaType, TEXT]  # text is UTF-8
    data: Annotated[bytes, Meta(max_length=MAX_ATTACHMENT_BYTES), TEXT]


class _LaunchOptions(StrictStruct, frozen=True, kw_only=True):
    """The options of every request that may start a process."""

    parent: _OptionalKey = None
    limits: Annotated[Limits, PLAIN] = Limits()
    wait: _PlainFlag = True


class _AgentOptions(_LaunchOptions, frozen=True, kw_only=True):
    """The options of a new agent. AgentRecord receives those for which it has a field."""

    title: Annotated[Name | None, PLAIN] = None
    permissions: Annotated[Permissions, Policy("option", "permissions")] = "ask"
    has_default_permissions: _PlainFlag = False  # in a sandbox, "allow" replaces `permissions`
    model: Annotated[Unredacted[Name | None], OPTION] = None
    mode: Annotated[Mode, OPTION] = "agent"
    # It needs `exec` because it can read the conversations of the host's owner.
    resume_session: Annotated[Name | None, Policy("option", "exec")] = None
    delegate: Annotated[bool, Policy("option", "all_providers")] = False  # offer it `corral mcp`
    system_prompt: Annotated[Argument | None, TEXT] = None  # added to the agent's own
    effort: Annotated[Unredacted[Name | None], OPTION] = None
    add_dir: Annotated[tuple[Directory, ...], _MAX_100, Policy("option", "directory")] = ()
    # `{NAME: SERVER}`, where a server is an mcp_servers.McpServer.
    mcp_config: Annotated[JsonText | None, Policy("text", "exec")] = None
    agent_arg: Annotated[tuple[Argument, ...], _MAX_100, Policy("text", "exec")] = ()
    allow: _AllowPatterns = ()
    unanswered: _Unanswered = None  # None means "fail"
    sandbox: Annotated[bool | None, OPTION] = None  # None: the parent's, else config.toml's default
    allow_host: Annotated[tuple[Name, ...], _MAX_100, OPTION] = ()  # each is HOST or HOST:PORT
    fork: Annotated[Name | None, OPTION] = None  # the agent whose conversation is copied
    inherits_cwd: Annotated[bool, OPTION] = False  # the directory of `fork` overrides `cwd`
    workspace: Annotated[Name | None, OPTION] = None  # overrides `cwd`
    worktree: Annotated[Worktree | None, OPTION] = None


class _PromptOptions(StrictStruct, frozen=True, kw_only=True):
    """The options of a prompt. Turn receives those for which it has a field."""

    # The agent may interpret slash commands and `@` mentions, and `@PATH` reads any file.
    expand_prompt: Annotated[bool, Policy("text", "exec")] = False
    wake_context: Annotated[Argument | None, TEXT] = None  # JSON
    attach: Annotated[tuple[Attachment, ...], _MAX_100, TEXT] = ()
    verify: Annotated[Argument | None, Policy("text", "exec")] = None
    schema: Annotated[JsonText | None, TEXT] = None
    require_changes: Annotated[bool, OPTION] = False
    attempts: _Attempts = None  # the most turns, if checks fail or the merge conflicts
    # After a success, commit on the worktree's branch, or merge into this one. Both run git hooks.
    commit: Annotated[bool, Policy("option", "exec")] = False
    merge_into: Annotated[Revision | None, Policy("option", "exec")] = None
    check_scope: _CheckScope = None


class Run(_AgentOptions, _PromptOptions, metaclass=_MergeBases, frozen=True, tag="run"):
    key: _OperationKey
    prompt: _Prompt
    provider: _Provider
    cwd: _Cwd
    # The command of the provider `exec`, whose prompt only describes it, and that command's stdin.
    argv: Annotated[tuple[Argument, ...], Policy("text", "exec")] = ()
    stdin: Annotated[bytes, Meta(max_length=MAX_STDIN_BYTES), Policy("text", "exec")] = b""
    hold_input: _PlainFlag = False  # the command's stdin stays open for `attach --drive`
    keep: _PlainFlag = False
    # Each is PROVIDER or PROVIDER:MODEL.
    fallback: Annotated[Unredacted[tuple[Name, ...]], _MAX_100, Policy("option", "provider")] = ()
    archive: Annotated[bool, OPTION] = False  # archive the agent and its worktree after a success


class Create(_AgentOptions, frozen=True, tag="create"):
    key: _OperationKey
    provider: _Provider
    cwd: _Cwd
    creation_key: _OptionalKey = None


class SendPrompt(_LaunchOptions, _PromptOptions, metaclass=_MergeBases, frozen=True, tag="send"):
    key: _OperationKey
    agent: _TargetAgent
    prompt: _Prompt
    message_id: _OptionalKey = None
    busy: Annotated[Busy, PLAIN] = "queue"
    # None means the agent's own.
    permissions: Annotated[Permissions | None, Policy("option", "permissions")] = None
    allow: _AllowPatterns = ()  # in addition to the agent's own
    unanswered: _Unanswered = None  # None means the agent's own
    human_intervention: _PlainFlag = False  # a person typed the prompt in `attach --drive`


class Control(StrictStruct, frozen=True, tag="control"):
    key: _OperationKey
    action: Annotated[Literal["interrupt", "stop", "archive"], Policy("kind", "none")]
    agent: _TargetAgent
    force: _PlainFlag = False
    wait: _PlainFlag = True


class CreateWorkspace(_LaunchOptions, frozen=True, tag="create_workspace"):
    key: _OperationKey
    cwd: _Cwd
    worktree: Annotated[Worktree | None, OPTION] = None


class ControlWorkspace(_LaunchOptions, frozen=True, tag="control_workspace"):
    key: _OperationKey
    action: Annotated[Literal["archive", "restore"], Policy("kind", "none")]
    workspace: _TargetWorkspace


class Merge(_LaunchOptions, frozen=True, tag="merge"):
    """Merge one worktree through the queue of its repository and target branch."""

    key: _OperationKey
    workspace: _TargetWorkspace
    into: Annotated[Revision | None, OPTION] = None  # None: the branch that it was made from
    verify: Annotated[Argument | None, Policy("text", "exec")] = None
    attempts: _Attempts = None  # the work as it is counts as the first
    squash: Annotated[bool, OPTION] = False
    check_scope: _CheckScope = None


class PushWorkspace(_LaunchOptions, frozen=True, tag="push_workspace"):
    """Commit on a worktree's branch, and push that."""

    key: _OperationKey
    workspace: _TargetWorkspace
    open_pr: Annotated[bool, OPTION] = False


class RemoveWorkspace(_LaunchOptions, frozen=True, tag="remove_workspace"):
    """Delete a worktree or its archive, its refs, and a branch that corral made for it."""

    key: _OperationKey
    workspace: _TargetWorkspace
    force: Annotated[bool, OPTION] = False  # also if its work is neither merged nor pushed


class Group(StrictStruct, frozen=True, tag="group"):
    """Store limits under a key for its children to inherit, and run nothing."""

    key: _OperationKey
    cwd: Annotated[Unredacted[Directory | None], PLAIN] = None  # stored, but never opened
    parent: _OptionalKey = None
    limits: Annotated[Limits, PLAIN] = Limits()  # `timeout`, `deadline`, `budget` and `max_*`


class PlannedTask(StrictStruct, frozen=True):
    """A task of a batch. The batch completes its `run` when the task starts."""

    id: Annotated[Unredacted[Name], PLAIN]
    run: Annotated[Run, PLAIN]  # its `key` is that of the first attempt
    # The ids of the tasks that must succeed first, which include those of the next three fields.
    after: Annotated[Unredacted[tuple[Name, ...]], PLAIN] = ()
    input_from: Annotated[Unredacted[tuple[Name, ...]], PLAIN] = ()
    base_from: Annotated[Unredacted[Name | None], PLAIN] = None
    fork_from: Annotated[Unredacted[Name | None], PLAIN] = None
    host: Annotated[Unredacted[Name | None], PLAIN] = None
    uses_batch_cwd: _PlainFlag = False  # the batch's first `cwd` replaces that of `run`
    inherits_provider: _PlainFlag = False  # that of the agent of `fork_from` replaces that of `run`
    environment_index: Annotated[int | None, PLAIN] = None  # into `Call.task_environments`


class SubmitBatch(StrictStruct, frozen=True, tag="batch"):
    """Store a plan, whose tasks the daemon then runs as children of `key`. A repeat rejoins it."""

    key: _OperationKey
    tasks: Annotated[tuple[PlannedTask, ...], Meta(min_length=1, max_length=MAX_BATCH_TASKS), PLAIN]
    cwd: Annotated[Unredacted[Directory | None], PLAIN] = None
    parent: _OptionalKey = None
    limits: Annotated[Limits, PLAIN] = Limits()  # those of a Group, and `lease`
    jobs: Annotated[Annotated[int, Meta(ge=1)] | None, PLAIN] = None  # None means `max_running`
    retry: _PlainFlag = False  # the tasks that did not succeed get a new attempt


class ReadBatch(StrictStruct, frozen=True, tag="read_batch"):
    """One page of the tasks that have changed since the revision `after`, oldest change first.

    With `follow`, the reply waits for 250 ms or for the end of the batch, unless it has `more`.
    """

    key: _OperationKey
    after: Annotated[int, Meta(ge=0, le=1 << 62), PLAIN] = 0
    follow: _PlainFlag = False
    with_plan: _PlainFlag = False  # fill in each task's `prompt`, `verify` and `base_from`


class Cancel(StrictStruct, frozen=True, tag="cancel"):
    key: _OperationKey
    force: _PlainFlag = False
    wait: _PlainFlag = True


class Wait(StrictStruct, frozen=True, tag="wait"):
    key: _OperationKey


class Inspect(StrictStruct, frozen=True, tag="inspect"):
    key: _OperationKey
    creation_key: _OptionalKey = None


class Resolve(StrictStruct, frozen=True, tag="resolve"):
    key: _OperationKey
    verdict: Annotated[Literal["succeeded", "failed"], PLAIN]


class Renew(StrictStruct, frozen=True, tag="renew"):
    """Extend the key's lease by its period."""

    key: _OperationKey


class ListOperations(StrictStruct, frozen=True, tag="list_operations"):
    """Every operation that is not settled, and the latest `limit` others, without their text."""

    limit: Annotated[int, Meta(ge=0, le=100_000), PLAIN] = 100
    # If set, list the latest operations whose keys have this prefix instead.
    prefix: Annotated[str, Meta(max_length=512), KEY] = ""
    batch: _OptionalKey = None  # only its attempts, their descendants and their corrections
    result: Annotated[ResultOrOutcome | None, PLAIN] = None


class ListAgents(StrictStruct, frozen=True, tag="list_agents"):
    all: _PlainFlag = False
    batch: _OptionalKey = None
    result: Annotated[ResultOrOutcome | None, PLAIN] = None  # of the agent's latest operation
    # Only these. A host does not know its hub's batches, so it gets these instead of `batch`.
    ids: Annotated[Unredacted[tuple[Name, ...] | None], PLAIN] = None
    # Of the stopped agents, only the latest `limit` and those that have stopped recently.
    limit: Annotated[Annotated[int, Meta(ge=0, le=1 << 31)] | None, PLAIN] = None


class AwaitChange(StrictStruct, frozen=True, tag="await_change"):
    """Wait, for two seconds at most, until a live agent's status differs from `revision`."""

    revision: Annotated[str, Meta(max_length=64), PLAIN] = ""


class ShowAgent(StrictStruct, frozen=True, tag="show_agent"):
    agent: _PlainName


class ReadEvents(StrictStruct, frozen=True, tag="read_events"):
    """One page of events. With `follow`, the reply waits up to a second for a first event."""

    agent: _PlainName
    after: Annotated[int, Meta(ge=0, le=1 << 62), PLAIN] = 0
    follow: _PlainFlag = False
    since: Annotated[float, PLAIN] = 0  # if `after` is 0, skip events with an earlier `time`


class Permit(StrictStruct, frozen=True, tag="permit"):
    """Allow or deny an agent's permission request."""

    agent: _PlainName
    allow: Annotated[bool, Policy("none", "approval")]
    request: Annotated[Unredacted[Name | None], PLAIN] = None
    edits_only: _PlainFlag = False  # allow nothing that the policy `edits` would not


class Drive(StrictStruct, frozen=True, tag="drive"):
    """Input from a person, for a running turn or for a command's stdin."""

    agent: _PlainName
    # If empty, the turn is only marked as driven by a person.
    text: Annotated[str, Meta(max_length=MAX_PROMPT_CHARS), PLAIN] = ""
    end_input: _PlainFlag = False


class ListSpending(StrictStruct, frozen=True, tag="list_spending"):
    """Tokens and cost, summed by day (UTC), provider and model."""

    since: Annotated[float, PLAIN] = 0  # Unix time
    agent: Annotated[Name | None, PLAIN] = None
    key: _OptionalKey = None  # that operation and all its descendants


class ListWorkspaces(StrictStruct, frozen=True, tag="list_workspaces"):
    all: _PlainFlag = False


class InspectWorkspace(StrictStruct, frozen=True, tag="inspect_workspace"):
    workspace: _PlainName


class DiffWorkspace(StrictStruct, frozen=True, tag="diff_workspace"):
    workspace: _PlainName
    name_only: _PlainFlag = False


class CompareWorkspaces(StrictStruct, frozen=True, tag="compare_workspaces"):
    """List the worktrees with these ids, and their `changes`. Any other id is left out."""

    ids: Annotated[tuple[Name, ...], Meta(max_length=MAX_COMPARED_WORKSPACES), PLAIN]


class Collect(StrictStruct, frozen=True, tag="collect"):
    """Free disk space, by the rules in docs/workspaces.md. The limits default to config.toml's."""

    older_than: Annotated[SecondsOrZero | None, PLAIN] = None
    max_log_bytes: Annotated[Annotated[int, Meta(ge=0, le=1 << 62)] | None, PLAIN] = None
    dry_run: _PlainFlag = False
    force: _PlainFlag = False  # also delete archived files that exist nowhere else
    routine: _PlainFlag = False  # the daemon's periodic run, which keeps archives and recent logs


class GetMetrics(StrictStruct, frozen=True, tag="examine"):
    pass


class Listen(StrictStruct, frozen=True, tag="listen"):
    """Become a hub on `endpoint`. If it is null, stop listening, and reply with the last one."""

    endpoint: Annotated[Name | None, PLAIN]


class Invite(StrictStruct, frozen=True, tag="invite"):
    name: Annotated[Unredacted[Name], PLAIN]
    role: Annotated[MemberRole, PLAIN] = "host"
    expires: Annotated[Seconds, PLAIN] = 3600
    endpoint: Annotated[Name | None, PLAIN] = None  # the hub's address, as the invitee reaches it


class ListMembers(StrictStruct, frozen=True, tag="list_members"):
    pass


class Revoke(StrictStruct, frozen=True, tag="revoke"):
    name: Annotated[Unredacted[Name], PLAIN]


class Grant(StrictStruct, frozen=True):
    """What a host's owner allows the hub."""

    root: Annotated[Directory, PLAIN]
    providers: Annotated[tuple[Name, ...] | None, PLAIN] = None  # None allows all
    max_permissions: Annotated[Permissions, PLAIN] = "edits"
    allow_exec: _PlainFlag = False
    sandbox: _PlainFlag = False  # all work runs in the sandbox of the host's config.toml


class Join(StrictStruct, frozen=True, tag="join"):
    credential: _PlainName  # the name of a credential file, so that no secret key is in a request
    grant: Annotated[Grant, PLAIN]


class Leave(StrictStruct, frozen=True, tag="leave"):
    pass


class ShowMembership(StrictStruct, frozen=True, tag="show_membership"):
    pass


class Enroll(StrictStruct, frozen=True, tag="enrol"):
    """Sent under an invitation's key, to replace that key with `public_key`."""

    public_key: Annotated[Unredacted[CurveKey], PLAIN]


class Shutdown(StrictStruct, frozen=True, tag="shutdown"):
    keep_agents: _PlainFlag = False


class Hello(Struct, frozen=True, tag="hello"):
    """The only request that every version accepts from every other."""

    protocol: Annotated[int, PLAIN]
    release: Annotated[str, PLAIN] = ""


class Ping(StrictStruct, frozen=True, tag="ping"):
    """Check that the daemon still has this connection's `call`. If not, send the call again."""

    call: _PlainName


WorkspaceRequest = ControlWorkspace | Merge | PushWorkspace | RemoveWorkspace  # names one
TurnRequest = Run | SendPrompt | Merge  # may send an agent a prompt
Launch = Run | Create | SendPrompt | CreateWorkspace | WorkspaceRequest  # may start a process
Work = Launch | Control
# These may start one, but have no key.
WorkspaceQuery = InspectWorkspace | DiffWorkspace | CompareWorkspaces | Collect
KeyedRequest = Work | Group | Cancel | Wait | Inspect | Resolve | Renew
Query = (
    ListOperations
    | ListAgents
    | AwaitChange
    | ShowAgent
    | ReadEvents
    | Permit
    | Drive
    | ListSpending
    | ListWorkspaces
    | GetMetrics
    | WorkspaceQuery
)
HubRequest = Listen | Invite | ListMembers | Revoke | Join | Leave | ShowMembership | Enroll
BatchRequest = SubmitBatch | ReadBatch
Request = KeyedRequest | BatchRequest | Query | HubRequest | Shutdown | Hello | Ping


class CallerEnvironment(StrictStruct, frozen=True):
    """What a process that is started for a request inherits. No state machine receives it."""

    environ: bytes  # NAME=VALUE entries, separated by NUL
    umask: Annotated[int, Meta(ge=0, le=0o777)] = 0o022
    added: tuple[str, ...] = ()  # the names from `--env`: only these are sent to another machine
    rlimits: tuple[tuple[int, int, int], ...] = ()  # resource, soft limit and hard limit
    niceness: int | None = None

    def select_added_variables(self) -> CallerEnvironment:
        names = {os.fsencode(name) for name in self.added}
        entries = self.environ.split(b"\0")
        added_entries = (entry for entry in entries if entry.partition(b"=")[0] in names)
        return CallerEnvironment(b"\0".join(added_entries), added=self.added)


class Call(StrictStruct, frozen=True):
    """A client's frame. `id` is unique to the call, and stays the same when it is sent again."""

    id: Name
    request: Request
    caller: CallerEnvironment | None = None  # for a Launch, a WorkspaceQuery or a Join
    # The agent that sends the call. The gateway overrides it from the process's ancestry.
    calling_agent: Name | None = field(default=None, name="within")
    expects: Name | None = None  # a daemon of another release only replies with its Welcome
    host: Name | None = None  # a joined host, or ANY_HOST
    # For a SubmitBatch: the distinct `env` tables of its tasks, each to be added to `caller`.
    task_environments: tuple[CallerEnvironment, ...] = ()
