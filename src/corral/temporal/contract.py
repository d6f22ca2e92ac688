"""The interface between workflows and workers. Running workflows depend on all of it."""

from typing import Any

from corral.protocol.api.requests import Mode, Permissions, StrictStruct, Unanswered

PLACEMENT_ACTIVITY = "corral.place"
RUN_ACTIVITY = "corral.run"
CANCEL_ACTIVITY = "corral.cancel"

KEY_PREFIX = "temporal/"
DEFAULT_TASK_QUEUE = "corral"
DEFAULT_LEASE_S = 120.0

Json = dict[str, Any]


class Job(StrictStruct, frozen=True):
    """The argument of RUN_ACTIVITY: the options of `Client.run` that another machine may choose."""

    prompt: str
    provider: str
    cwd: str = "."
    worktree: bool = False
    branch: str | None = None
    base: str | None = None
    archive: bool = False
    title: str | None = None
    permissions: Permissions | None = None  # "ask" or, in a sandbox, the worker's highest level
    model: str | None = None
    mode: Mode = "agent"
    delegate: bool = False
    input: Json | list[Any] | None = None
    verify: str | None = None
    schema: Json | None = None
    require_changes: bool = False
    attempts: int | None = None
    commit: bool = False
    merge_into: str | None = None
    fallback: tuple[str, ...] | str = ()
    system_prompt: str | None = None
    effort: str | None = None
    add_dir: tuple[str, ...] | str = ()
    mcp_config: Json | None = None
    agent_arg: tuple[str, ...] | str = ()
    allow: tuple[str, ...] | str = ()
    unanswered: Unanswered | None = None
    sandbox: bool = False  # False leaves it to the host's config.toml
    allow_host: tuple[str, ...] | str = ()
    lease: float | str = DEFAULT_LEASE_S
    timeout: float | str | None = None
    deadline: str | None = None
    start_timeout: float | str | None = None
    stall_timeout: float | str | None = None
    permission_timeout: float | str | None = None
    outage_timeout: float | str | None = None
    budget: float | None = None
    max_memory: int | str | None = None
    max_processes: int | None = None


def get_host_queue(task_queue: str, host: str) -> str:
    return f"{task_queue}@{host}"


def get_operation_key(run_id: str, activity_id: str) -> str:
    """Return the same key for every attempt of an activity, so that a retry joins the turn."""
    return f"{KEY_PREFIX}{run_id}/{activity_id}"
