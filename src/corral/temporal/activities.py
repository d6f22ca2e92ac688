"""The activities that a host runs. Each is a few calls of AsyncClient."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace
from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from corral.client import arguments
from corral.client.asynchronous import AsyncClient
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.api.host_patterns import is_covered
from corral.protocol.api.requests import PERMISSION_ORDER, Limits, Permissions
from corral.protocol.api.results import Operation
from corral.protocol.config.file import ConfigFile
from corral.protocol.storage.home import Home
from corral.temporal import contract
from corral.temporal.contract import Job, Json

MAX_HEARTBEAT_PERIOD_S = 5.0
QUARANTINE_POLL_S = 1.0
MAX_LAUNCH_ATTEMPTS = 3
MAX_RESULT_BYTES = 256 << 10  # Temporal rejects 2 MiB, and its JSON may be six times as long
TRUNCATED_TEXT_CHARS = 50_000
_EXEC_OPTIONS = ("verify", "commit", "merge_into", "mcp_config", "agent_arg", "allow")
_TRANSIENT_ERROR_CODES = (ErrorCode.DAEMON_UNAVAILABLE, ErrorCode.STORAGE_FAILED)


class WorkerHost(Struct, frozen=True):
    """The host that a worker offers, and the limits that its owner sets for workflows."""

    name: str
    root: str
    max_permissions: Permissions
    allow_exec: bool
    joined_as: str | None = None  # the host's name on this machine's hub, if it is remote


class Activities:
    def __init__(self, client: AsyncClient, host: WorkerHost, home_queue: str) -> None:
        self._client = client
        self._host = host
        self._home_queue = home_queue

    @activity.defn(name=contract.PLACEMENT_ACTIVITY)
    async def get_home_queue(self) -> str:
        """Return the queue that only this home polls. It is safe to retry on any host."""
        return self._home_queue

    @activity.defn(name=contract.RUN_ACTIVITY)
    async def reject_run(self, fields: Any) -> None:
        message = (
            f"A retry on this queue could reach another host. Schedule {contract.RUN_ACTIVITY} "
            f"on the queue that {contract.PLACEMENT_ACTIVITY} returns, as "
            "corral.temporal.run_agent does."
        )
        raise ApplicationError(message, type=ErrorCode.INVALID_REQUEST.value, non_retryable=True)

    @activity.defn(name=contract.RUN_ACTIVITY)
    async def run_job(self, fields: Any) -> Json:
        info = activity.info()
        key = contract.get_operation_key(
            info.workflow_run_id or info.activity_run_id or "", info.activity_id
        )
        try:
            operation = await self._run_to_completion(key, _parse_job(fields))
        except CorralError as error:
            raise _convert_error(error) from None
        except asyncio.CancelledError:
            details = activity.cancellation_details()
            if not (details and details.cancel_requested):
                raise _make_handover_error(key) from None
            await self.cancel_operation(key)
            raise
        if (operation.outcome, operation.result) != ("settled", "succeeded"):
            raise self._make_operation_error(operation)
        return self._build_result(operation)

    @activity.defn(name=contract.CANCEL_ACTIVITY)
    async def cancel_operation(self, key: str) -> Json:
        try:
            if not key.startswith(contract.KEY_PREFIX):
                raise arguments.make_invalid_error("key", f"{key!r} does not belong to a workflow")
            async with _send_heartbeats(MAX_HEARTBEAT_PERIOD_S):
                operation = await _poll_while_pending(lambda: self._client.cancel(key))
        except CorralError as error:
            raise _convert_error(error) from None
        except asyncio.CancelledError:
            raise _make_handover_error(key) from None  # the stop is not confirmed yet
        if operation.outcome == "unknown":
            raise self._make_operation_error(operation)
        return self._build_result(operation)

    def _authorize_job(self, job: Job) -> Job:
        host = self._host
        # A joined host applies its own config.toml.
        job = job if host.joined_as else _apply_default_sandbox(job)
        if job.permissions is None and host.max_permissions != "allow":  # the default may be that
            job = replace(job, permissions=host.max_permissions if job.sandbox else "ask")
        max_rank = PERMISSION_ORDER.index(host.max_permissions)
        if job.permissions and PERMISSION_ORDER.index(job.permissions) > max_rank:
            raise arguments.make_invalid_error(
                "permissions", f"the worker on {host.name} needs a higher --max-permissions"
            )
        for name in _EXEC_OPTIONS:
            if getattr(job, name) and not host.allow_exec:
                raise arguments.make_invalid_error(
                    name, f"the worker on {host.name} needs --allow-exec"
                )
        if "${" in msgspec.json.encode(job.mcp_config).decode():
            reason = "`${NAME}` would read the worker's own environment. Write the value"
            raise arguments.make_invalid_error("mcp_config", reason)
        if host.joined_as:  # a joined host enforces its own root
            return job
        paths = (job.add_dir,) if isinstance(job.add_dir, str) else job.add_dir
        add_dir = [arguments.resolve_directory_inside(host.root, path, "add_dir") for path in paths]
        cwd = arguments.resolve_directory_inside(host.root, job.cwd)
        return replace(job, cwd=cwd, add_dir=tuple(add_dir))

    async def _run_to_completion(self, key: str, job: Job) -> Operation:
        client = self._client
        lease_s = arguments.build_request(
            Limits, **arguments.convert_limits({"lease": job.lease})
        ).lease
        assert lease_s
        async with _send_heartbeats(
            min(lease_s / 3, MAX_HEARTBEAT_PERIOD_S), lambda: client.renew(key)
        ):
            if not await self._has_started(key):
                options = asdict(self._authorize_job(job))
                options["sandbox"] = options["sandbox"] or None
                # Shielded, because cancelling `run` cancels the key, which a shutdown must not do.
                await asyncio.shield(client.run(key=key, wait=False, renew=False, **options))
            return await _poll_while_pending(lambda: client.wait(key))

    async def _has_started(self, key: str) -> bool:
        """A started job is not authorized again: the previous worker may have had other limits."""
        if activity.info().attempt == 1:
            return False
        operation = await self._client.inspect(key)
        return bool(operation.phases) and not _is_retryable(operation)

    def _build_result(self, operation: Operation) -> Json:
        if len(msgspec.json.encode(operation)) > MAX_RESULT_BYTES:
            note = f"\n[Truncated. Run `corral wait {operation.key}` on {self._host.name}.]"
            text = (operation.text or "")[:TRUNCATED_TEXT_CHARS] + note
            operation = replace(operation, text=text, output=None)
        return {**msgspec.to_builtins(operation), "host": self._host.name}

    def _make_operation_error(self, operation: Operation) -> ApplicationError:
        assert operation.error
        is_retryable = _is_retryable(operation) and activity.info().attempt < MAX_LAUNCH_ATTEMPTS
        code = ErrorCode.OUTCOME_UNKNOWN if operation.outcome == "unknown" else operation.error.code
        return ApplicationError(
            f"{operation.key} on {self._host.name}: {operation.error.message}",
            self._build_result(operation),
            type=str(code),
            non_retryable=not is_retryable,
        )


def _apply_default_sandbox(job: Job) -> Job:
    """A workflow can neither turn off nor widen the sandbox of `[sandbox] default`."""
    config = ConfigFile(Home(None).config).read()
    if not config.is_sandbox_default:
        return job
    for pattern in arguments.convert_host_patterns(arguments.convert_to_list(job.allow_host)):
        if not is_covered(str(pattern), config.sandbox.allow_hosts):
            reason = f"the worker's host requires its sandbox. Add {pattern!r} to {config.path}"
            raise arguments.make_invalid_error("allow_host", reason)
    return replace(job, sandbox=True)


def _parse_job(fields: Any) -> Job:
    if not isinstance(fields, dict):
        raise arguments.make_invalid_error("job", "expected an object with a prompt and a provider")
    return arguments.build_request(Job, **fields)


def _is_retryable(operation: Operation) -> bool:
    """A repeated key runs again only if it failed before its prompt was delivered."""
    has_failed = operation.outcome == "settled" and operation.result == "failed"
    return has_failed and not operation.delivered


def _convert_error(error: CorralError) -> ApplicationError:
    is_permanent = error.code not in _TRANSIENT_ERROR_CODES
    return ApplicationError(error.message, type=error.code, non_retryable=is_permanent)


def _make_handover_error(key: str) -> ApplicationError:
    message = f"This attempt has ended. Another can join {key} until its lease expires."
    return ApplicationError(message, type="handed_over")


async def _poll_while_pending(request: Callable[[], Awaitable[Operation]]) -> Operation:
    """Repeat `request` while it returns `pending`, as it does for a quarantined agent."""
    while (operation := await request()).outcome == "pending":
        await asyncio.sleep(QUARANTINE_POLL_S)
    return operation


@asynccontextmanager
async def _send_heartbeats(
    period_s: float, on_acknowledged: Callable[[], Awaitable[object]] | None = None
) -> AsyncIterator[None]:
    info = activity.info()
    if info.heartbeat_timeout:
        period_s = min(period_s, info.heartbeat_timeout.total_seconds() / 3)
    handle = activity.client().get_async_activity_handle(task_token=info.task_token)

    async def send_sdk_heartbeats() -> None:
        while True:
            activity.heartbeat()  # the SDK receives a cancel in the response
            await asyncio.sleep(period_s)

    async def send_acknowledged_heartbeats(callback: Callable[[], Awaitable[object]]) -> None:
        """`activity.heartbeat` reports no failure, and a disconnected worker must not renew."""
        while True:
            with suppress(RPCError, AsyncActivityCancelledError, CorralError):
                await handle.heartbeat(rpc_timeout=timedelta(seconds=MAX_HEARTBEAT_PERIOD_S))
                await callback()
            await asyncio.sleep(period_s)

    tasks = [asyncio.create_task(send_sdk_heartbeats())]
    if on_acknowledged:
        tasks.append(asyncio.create_task(send_acknowledged_heartbeats(on_acknowledged)))
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
