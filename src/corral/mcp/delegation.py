"""Implements each tool with a few calls of AsyncClient."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, assert_never

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from corral.client import arguments, builders
from corral.mcp import reports, tools
from corral.mcp.client import DelegationClient
from corral.mcp.descendants import CallerContext, Descendants, PendingChildren
from corral.mcp.reports import Json
from corral.protocol.api.errors import CorralError, ErrorCode, ErrorInfo
from corral.protocol.api.requests import Permissions
from corral.protocol.api.results import Operation
from corral.protocol.config.file import Config, ConfigFile

PROGRESS_PERIOD_S = 10
MAX_TITLE_CHARS = 40
IDLE_TIMEOUT_S = 60  # a child's process is kept this long for another `send`
StartFunction = Callable[..., Awaitable[Operation]]
ProgressCallback = Callable[[str], Awaitable[None]]


class ServerOptions(Struct, frozen=True):
    """The server's command-line options, which the model cannot change."""

    root: str
    provider: str | None
    permissions: Permissions
    max_wait_s: float
    env: dict[str, str] = {}  # the caller's `--env`, which a child's sandbox would otherwise drop


class Delegation:
    def __init__(
        self,
        client: DelegationClient,
        descendants: Descendants,
        config: ConfigFile,
        options: ServerOptions,
    ) -> None:
        self._client = client
        self._descendants = descendants
        self._config = config
        self._options = options
        self._child_limit_lock = asyncio.Lock()
        self._send_keys: dict[asyncio.Task[Operation], str] = {}  # of each unanswered `send`

    async def call_tool(self, call: tools.ToolArguments, on_progress: ProgressCallback) -> Json:
        match call:
            case tools.SpawnAgents():
                operations = await self._spawn_agents(call.tasks)
            case tools.SendPrompt():
                operation = await self._send_prompt(call, on_progress)
                return await self._build_report([operation], includes_answers=True)
            case tools.Wait():
                operations = (
                    await self._get_operations(call.keys) or await self._descendants.list_pending()
                )
            case tools.Status():
                operations = (
                    await self._get_operations(call.keys) or await self._descendants.list_latest()
                )
                return await self._build_report(operations, includes_answers=False)
            case tools.Logs():
                agent_id = await self._descendants.get_agent_id(call.key)
                events = self._client.events(agent_id, call.after)
                return await reports.build_log_page(events, call.after)
            case tools.Cancel():
                await self._get_operations(call.keys)
                cancels = (self._client.cancel(key, force=call.force) for key in call.keys)
                operations = await asyncio.shield(asyncio.gather(*cancels))
                return await self._build_report(operations, includes_answers=False)
            case _:
                assert_never(call)
        wait_s = self._limit_wait(call.wait_seconds)
        return await self._build_report(
            await self._wait_for_operations(operations, wait_s, on_progress), includes_answers=True
        )

    async def _spawn_agents(self, tasks: Sequence[tools.DelegatedTask]) -> list[Operation]:
        config, caller = self._config.read(), await self._descendants.get_caller_context()
        added_depth = 2 if any(task.delegate for task in tasks) else 1
        if await self._descendants.get_depth(caller) + added_depth > config.max_depth:
            advice = "Omit `delegate`" if added_depth == 2 else "Do the work yourself"
            raise CorralError(
                ErrorCode.LIMIT_EXCEEDED,
                f"The maximum delegation depth is {config.max_depth} (limits.max_depth). {advice}.",
            )
        starts: dict[str, StartFunction] = {}
        occurrences = Counter[tools.DelegatedTask]()  # equal tasks in one call get separate keys
        for task in tasks:
            identity = replace(task, timeout="")
            occurrences[identity] += 1
            key = self._descendants.derive_key(
                caller.key, task.name, identity, occurrences[identity]
            )
            if key in starts:
                raise arguments.make_invalid_error(
                    "name", f"two tasks are named {task.name!r}. Rename one"
                )
            starts[key] = partial(self._client.run, **self._build_run_options(task, caller, config))
        return await self._start_operations(starts, caller, config)

    def _build_run_options(
        self, task: tools.DelegatedTask, caller: CallerContext, config: Config
    ) -> dict[str, Any]:
        """Validate `task` too, so that no task starts if any is invalid."""
        provider = (
            task.provider or self._options.provider or caller.provider or config.default_provider
        )
        if not provider:
            names = ", ".join(sorted(set(config.providers) - {"exec"}))
            raise arguments.make_invalid_error(
                "provider", f"each task needs one. Choose from {names}"
            )
        for name in (provider, *(fallback.partition(":")[0] for fallback in task.fallback)):
            config.get_provider(name)
        options: Any = {
            "title": task.name or " ".join(task.prompt[:MAX_TITLE_CHARS].split()) or None,
            "model": task.model or None,
            "cwd": arguments.resolve_directory_inside(self._options.root, task.cwd),
            "worktree": task.worktree,
            "delegate": task.delegate,
            "permissions": self._options.permissions,
            "effort": task.effort or None,
            "schema": _decode_schema(task.schema),
            "require_changes": task.require_changes,
            "attempts": task.attempts,
            "fallback": task.fallback,
            "timeout": task.timeout or None,
            "env": self._options.env,
        }
        builders.build_run(task.prompt, provider, options, default_host=None)
        return {"prompt": task.prompt, "provider": provider, **options}

    async def _send_prompt(
        self, call: tools.SendPrompt, on_progress: ProgressCallback
    ) -> Operation:
        """Two calls to the daemon: one for the limit, and one that sends and waits."""
        descendants = self._descendants
        async with self._child_limit_lock:
            children, pending_keys = await self._read_pending_children()
            agent_id = await descendants.get_agent_id(call.key, children.by_key.get(call.key))
            parent = children.caller_key or (await descendants.get_caller_context()).key
            key = descendants.derive_key(parent, call.name, agent_id, call.prompt)
            max_children = self._config.read().max_children
            await descendants.check_child_limit([key], pending_keys, max_children)
            # A task of its own, which continues if the MCP client abandons the call.
            task = asyncio.create_task(self._send_and_wait(call, agent_id, key, parent))
            self._send_keys[task] = key
            task.add_done_callback(self._send_keys.pop)
        await _wait_with_progress([task], 1, self._limit_wait(call.wait_seconds), on_progress)
        operation = await asyncio.shield(task)
        if key in pending_keys:  # it has joined an earlier call, whose result is still new
            return replace(operation, repeated=operation.outcome == "pending")
        return operation

    async def _send_and_wait(
        self, call: tools.SendPrompt, agent_id: str, key: str, parent: str
    ) -> Operation:
        send = partial(
            self._client.send_abandonable,
            agent_id,
            call.prompt,
            key=key,
            parent=parent,
            busy=call.busy,
            timeout=call.timeout or None,
            idle_timeout=IDLE_TIMEOUT_S,
            env=self._options.env,
        )
        if not (wait_s := self._limit_wait(call.wait_seconds)):
            return await send(wait=False)
        try:
            return await asyncio.wait_for(send(), wait_s)
        except TimeoutError:  # only a reply proves that the request is committed
            return replace(await send(wait=False), repeated=False)

    async def _read_pending_children(self) -> tuple[PendingChildren, set[str]]:
        """Also return the keys that count for the limit, including any `send` not yet committed."""
        sent_keys = set(self._send_keys.values())
        children = await self._descendants.read_pending_children()
        return children, sent_keys.union(children.by_key)

    def _limit_wait(self, wait_s: float) -> float:
        return min(wait_s, self._options.max_wait_s)

    async def _start_operations(
        self, starts: dict[str, StartFunction], caller: CallerContext, config: Config
    ) -> list[Operation]:
        async def start_operation(key: str) -> Operation:
            try:
                return await starts[key](key=key, parent=caller.key, wait=False)
            except CorralError as error:
                if len(starts) == 1:
                    raise
                # Other tasks have started, and raising would lose their keys.
                return Operation(
                    key=key, result="failed", error=ErrorInfo(error.code, error.message)
                )

        async def start_all() -> list[Operation]:
            async with self._child_limit_lock:
                _, pending_keys = await self._read_pending_children()
                await self._descendants.check_child_limit(starts, pending_keys, config.max_children)
                return await asyncio.gather(*map(start_operation, starts))

        # A client also cancels a call that it is about to retry, which must not cancel any key.
        return await asyncio.shield(start_all())

    async def _wait_for_operations(
        self, operations: list[Operation], wait_s: float, on_progress: ProgressCallback
    ) -> list[Operation]:
        keys = [
            operation.key for operation in operations if operation.outcome == "pending" and wait_s
        ]
        wait_tasks = {
            key: asyncio.create_task(self._client.wait(key)) for key in dict.fromkeys(keys)
        }
        try:
            await _wait_with_progress(wait_tasks.values(), len(operations), wait_s, on_progress)
            results = {key: wait.result() for key, wait in wait_tasks.items() if wait.done()}
        finally:
            for wait in wait_tasks.values():
                wait.cancel()
        return [
            replace(results[operation.key], repeated=False)
            if operation.key in results
            else operation
            for operation in operations
        ]

    async def _get_operations(self, keys: Sequence[str]) -> list[Operation]:
        return [replace(await self._descendants.get_operation(key), repeated=False) for key in keys]

    async def _build_report(self, operations: Sequence[Operation], includes_answers: bool) -> Json:
        self._descendants.cache_agent_ids(operations)
        max_answer_chars = reports.MAX_CHARS // max(len(operations), 1) if includes_answers else 0

        async def report_operation(operation: Operation) -> Json:
            busy_agent_id = operation.agent_id if operation.outcome == "pending" else None
            agent = await self._client.show(busy_agent_id) if busy_agent_id else None
            return reports.build_operation_report(operation, agent, max_answer_chars)

        result: Json = {"agents": await asyncio.gather(*map(report_operation, operations))}
        if any(operation.outcome == "pending" for operation in operations):
            result["note"] = "Pending operations continue. Call `wait` for their results."
        return result


async def _wait_with_progress(
    tasks: Collection[asyncio.Task[Operation]],
    operation_count: int,
    wait_s: float,
    on_progress: ProgressCallback,
) -> None:
    """Wait until all `tasks` are done, for `wait_s` at most. It cancels none of them."""
    clock, unfinished = asyncio.get_running_loop().time, set(tasks)
    deadline = clock() + wait_s
    while unfinished and clock() < deadline:
        await on_progress(f"Waiting for {len(unfinished)} of {operation_count}")
        timeout = min(deadline - clock(), PROGRESS_PERIOD_S)
        _, unfinished = await asyncio.wait(
            unfinished, timeout=timeout, return_when="FIRST_COMPLETED"
        )


def _decode_schema(text: str) -> Json | None:
    """The client would take a string for the path of a file."""
    try:
        return msgspec.json.decode(text, type=Json) if text else None
    except (msgspec.DecodeError, RecursionError) as error:
        raise arguments.make_invalid_error("schema", f"it is no JSON object: {error}") from None
