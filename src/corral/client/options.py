"""The keyword arguments of the methods that start work, each declared once.

An option that has the name of a request's field is copied to that field, which defines its
default and its bounds. `builders` converts the others. docs/reference.md describes each option.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import TypedDict

from corral.client.arguments import Duration, PathLike
from corral.client.prompts import Document
from corral.client.stdin import Stdin
from corral.protocol.api.requests import Busy, Mode, Permissions, Unanswered
from corral.protocol.api.results import Event

OnEvent = Callable[[Event], object]
type Repeatable[T] = T | Sequence[T] | None


class LimitOptions(TypedDict, total=False):
    timeout: Duration | None
    deadline: datetime | str | None
    idle_timeout: Duration | None
    lease: Duration | None
    start_timeout: Duration | None
    stall_timeout: Duration | None
    permission_timeout: Duration | None
    outage_timeout: Duration | None
    waits_for_login: bool
    budget: float | None  # USD
    max_memory: int | str | None  # bytes, or a size such as `512M`
    max_processes: int | None


class OperationOptions(LimitOptions, total=False):
    """Accepted by every method that may start a process."""

    key: str | None
    parent: str | None
    env: Mapping[str, str] | None
    host: str | None


class NewWorkspaceOptions(TypedDict, total=False):
    """`branch`, `base` and `pr` each imply `worktree`."""

    cwd: PathLike | None
    worktree: bool
    branch: str | None
    base: str | None
    pr: int | None
    trust: bool


class NewProcessOptions(OperationOptions, NewWorkspaceOptions, total=False):
    """Shared by `run`, `create` and `exec`."""

    workspace: str | None
    title: str | None
    permissions: Permissions | None  # None: "allow" in a sandbox or for `exec`, else "ask"
    sandbox: bool | None  # None: the parent's, else config.toml's default
    allow_host: Repeatable[str]


class RuleOptions(TypedDict, total=False):
    """Shared by `run`, `create` and `send`."""

    allow: Repeatable[str]
    unanswered: Unanswered | None


class NewAgentOptions(NewProcessOptions, RuleOptions, total=False):
    """Shared by `run` and `create`."""

    model: str | None
    mode: Mode
    resume_session: str | None
    delegate: bool
    system_prompt: str | None
    effort: str | None
    add_dir: Repeatable[PathLike]
    mcp_config: Document | None
    agent_arg: Repeatable[str]
    fork: str | None


class TurnOptions(TypedDict, total=False):
    """Shared by `run`, `send` and `exec`."""

    stdin: Stdin
    verify: str | None
    schema: Document | None
    require_changes: bool
    commit: bool
    merge_into: str | None


class PromptOptions(TurnOptions, total=False):
    """Shared by `run` and `send`."""

    input: Document | None
    memory: Document | None
    wake_context: Document | None
    expand_prompt: bool
    attach: Repeatable[PathLike]
    attempts: int | None


class TaskOptions(NewAgentOptions, PromptOptions, total=False):
    """Shared by `run` and the tasks of a batch."""

    keep: bool
    archive: bool
    renew: bool
    fallback: Repeatable[str]


class WaitOptions(TypedDict, total=False):
    wait: bool
    on_event: OnEvent | None


class RunOptions(TaskOptions, WaitOptions):
    pass


class ExecOptions(NewProcessOptions, TurnOptions, WaitOptions, total=False):
    hold_input: bool
    archive: bool


class CreateOptions(NewAgentOptions, WaitOptions, total=False):
    creation_key: str | None


class SendOptions(OperationOptions, PromptOptions, RuleOptions, WaitOptions, total=False):
    message_id: str | None
    busy: Busy
    permissions: Permissions | None  # None: the agent's own
    human_intervention: bool


class BatchOptions(TaskOptions, total=False):
    jobs: int | None
    prompt: str | None
    provider: str | None


class TaskFields(TaskOptions, total=False):
    """The options of a `Task`. Its batch sets `key` and `parent`."""

    provider: str | None
    after: Repeatable[str]
    input_from: Repeatable[str]
    base_from: str | None


class TaskDefaults(TaskFields, total=False):
    prompt: str | None


class MergeOptions(TypedDict, total=False):
    """`key` is the parent of all merges, and the limits cover them together."""

    batch: str | None
    into: str | None
    verify: str | None
    attempts: int | None
    squash: bool
    key: str | None
    parent: str | None
    env: Mapping[str, str] | None
    host: str | None
    timeout: Duration | None
    deadline: datetime | str | None
    budget: float | None
    wait: bool


class ControlOptions(TypedDict, total=False):
    """Shared by `interrupt`, `stop` and `archive`."""

    key: str | None
    force: bool
    wait: bool
    host: str | None


class ControlWorkspaceOptions(OperationOptions, total=False):
    wait: bool


class PushWorkspaceOptions(ControlWorkspaceOptions, total=False):
    open_pr: bool


class CreateWorkspaceOptions(ControlWorkspaceOptions, NewWorkspaceOptions):
    pass


class RemoveWorkspaceOptions(ControlWorkspaceOptions, total=False):
    force: bool
