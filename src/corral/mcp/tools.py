"""The arguments of each tool. Models read these docstrings and descriptions."""

from inspect import cleandoc
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from corral.protocol.api.requests import (
    MAX_ATTEMPTS,
    MAX_SECONDS,
    Busy,
    Key,
    Name,
    Prompt,
    StrictStruct,
)

INSTRUCTIONS = "Delegate tasks to other coding agents with spawn_agents, then steer or stop them."
ChildKey = Annotated[Key, Meta(description="A `key` from an earlier result.")]
ChildKeys = Annotated[
    tuple[Key, ...], Meta(max_length=1000, description="Keys from earlier results.")
]
TaskName = Annotated[
    str,
    Meta(max_length=200, description="Unique among your tasks. Needed to run a task again."),
]
WaitSeconds = Annotated[
    float,
    Meta(ge=0, le=MAX_SECONDS, description="0 returns immediately. Default: the maximum."),
]
Timeout = Annotated[
    str, Meta(description="Stop the task after this duration, such as 90s or 1h30m.")
]


class DelegatedTask(StrictStruct, frozen=True):
    prompt: Annotated[Prompt, Meta(description="The whole task: the agent knows nothing else.")]
    name: TaskName = ""
    provider: Annotated[str, Meta(description="Such as claude or codex. Default: your own.")] = ""
    model: Name | msgspec.UnsetType = msgspec.UNSET
    cwd: Annotated[str, Meta(description="A directory in or below yours.")] = "."
    worktree: Annotated[
        bool, Meta(description="Work on a new git branch from HEAD, in a separate directory.")
    ] = False
    delegate: Annotated[bool, Meta(description="Give it these tools too.")] = False
    timeout: Timeout = ""
    # None of these can widen permissions, run a command or read a file.
    effort: Annotated[str, Meta(description="The reasoning effort, such as low or high.")] = ""
    schema: Annotated[str, Meta(description="A JSON Schema, as text, for the answer.")] = ""
    require_changes: Annotated[bool, Meta(description="Fail unless it changes files.")] = False
    attempts: Annotated[
        int,
        Meta(
            ge=1, le=MAX_ATTEMPTS, description="Most turns, if `schema` or `require_changes` fails."
        ),
    ] = 1
    fallback: Annotated[
        tuple[Name, ...], Meta(description="Providers to use if its own is rate-limited.")
    ] = ()


class SpawnAgents(StrictStruct, frozen=True):
    """Run one new agent for each task, in parallel, and return their answers.

    Use `worktree` for tasks that edit the same files. Such edits stay uncommitted in the result's
    `cwd`, unless the prompt asks for a commit. A `pending` task continues: call `wait`.
    Repeating a task starts nothing new, and returns its result.
    """

    tasks: Annotated[tuple[DelegatedTask, ...], Meta(min_length=1, max_length=1000)]
    wait_seconds: WaitSeconds = MAX_SECONDS


class SendPrompt(StrictStruct, frozen=True):
    """Send another prompt to the agent of `key`, which continues its conversation.

    Returns the answer, under a new key.
    """

    key: ChildKey
    prompt: Prompt
    name: TaskName = ""
    busy: Annotated[Busy, Meta(description="What to do if the agent is busy.")] = "queue"
    timeout: Timeout = ""
    wait_seconds: WaitSeconds = MAX_SECONDS


class Wait(StrictStruct, frozen=True):
    """Wait for tasks to end, and return the answers. With no keys, wait for all pending tasks."""

    keys: ChildKeys = ()
    wait_seconds: WaitSeconds = MAX_SECONDS


class Status(StrictStruct, frozen=True):
    """Return the status of tasks immediately, without answers. With no keys, list your latest."""

    keys: ChildKeys = ()


class Logs(StrictStruct, frozen=True):
    """Read one page of an agent's messages and tool calls."""

    key: ChildKey
    after: Annotated[int, Meta(ge=0, description="The `next` of the previous page.")] = 0


class Cancel(StrictStruct, frozen=True):
    """Cancel tasks and their descendants permanently. `settled` proves that no process is left."""

    keys: Annotated[ChildKeys, Meta(min_length=1)]
    force: Annotated[bool, Meta(description="Kill immediately, with no grace period.")] = False


ToolArguments = SpawnAgents | SendPrompt | Wait | Status | Logs | Cancel
TOOLS: dict[str, type[ToolArguments]] = {
    "spawn_agents": SpawnAgents,
    "send": SendPrompt,
    "wait": Wait,
    "status": Status,
    "logs": Logs,
    "cancel": Cancel,
}
READ_ONLY_TOOLS = (Wait, Status, Logs)


def get_description(arguments_type: type[ToolArguments]) -> str:
    return " ".join(cleandoc(arguments_type.__doc__ or "").split())


def build_schema(arguments_type: type[ToolArguments]) -> dict[str, Any]:
    """Return the JSON Schema without defaults or `$ref`, which some model APIs reject."""
    (root,), definitions = msgspec.json.schema_components([arguments_type], ref_template="{name}")

    def inline_references(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            definition = definitions[node["$ref"]]
            return inline_references(
                {
                    name: value
                    for name, value in definition.items()
                    if name not in ("title", "description")
                }
            )
        if "enum" in node:
            node = node | {"type": "string"}
        return {name: inline_references(value) for name, value in node.items() if name != "default"}

    inlined: dict[str, Any] = inline_references(root)
    return inlined
