"""One host's worker: its connection, its three task queues, and its shutdown."""

import asyncio
import logging
import os
from collections.abc import Callable
from datetime import timedelta

from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from corral.client.asynchronous import AsyncClient
from corral.protocol.api.errors import CorralError, ErrorCode
from corral.protocol.hub import credentials
from corral.protocol.storage.home import Home
from corral.temporal.activities import Activities, WorkerHost
from corral.temporal.contract import get_host_queue

DEFAULT_ADDRESS = "localhost:7233"
MAX_ACTIVITIES = 10_000  # `max_running` queues turns, and a cancel must always find a slot


async def run_worker(
    host: WorkerHost,
    task_queue: str,
    address: str | None,
    namespace: str | None,
    stop: asyncio.Event,
    on_ready: Callable[[list[str]], None],
) -> None:
    """Poll until `stop` is set. Active turns then continue until their leases expire."""
    logging.getLogger("temporalio.activity").addFilter(_strip_expected_traceback)
    temporal = await _connect_to_temporal(address, namespace)
    async with AsyncClient(host=host.joined_as) as client:
        await client.daemon_start()
        if host.joined_as:
            await _require_joined_host(client, host.joined_as)
        host_queue = get_host_queue(task_queue, host.name)
        # Not based on the host name, which may change when a container restarts with this home.
        home_queue = f"{task_queue}#{_home_id(Home())}#{host.joined_as or ''}"
        activities = Activities(client, host, home_queue)
        shared_activities: list[Callable[..., object]] = [
            activities.get_home_queue,
            activities.reject_run,
        ]
        home_activities: list[Callable[..., object]] = [
            activities.run_job,
            activities.cancel_operation,
        ]
        activities_by_queue = {
            task_queue: shared_activities,
            host_queue: shared_activities,
            home_queue: home_activities,
        }
        workers = [
            Worker(
                temporal,
                task_queue=queue,
                activities=queue_activities,
                max_concurrent_activities=MAX_ACTIVITIES,
                max_heartbeat_throttle_interval=timedelta(seconds=1),
            )
            for queue, queue_activities in activities_by_queue.items()
        ]
        worker_tasks = [asyncio.create_task(worker.run()) for worker in workers]
        stop_task = asyncio.create_task(stop.wait())
        on_ready(list(activities_by_queue))
        await asyncio.wait([*worker_tasks, stop_task], return_when=asyncio.FIRST_COMPLETED)
        if errors := [task.exception() for task in worker_tasks if task.done()]:
            raise _make_unavailable_error("The worker cannot poll Temporal", errors[0])
        await asyncio.gather(*(worker.shutdown() for worker in workers))


async def _require_joined_host(client: AsyncClient, name: str) -> None:
    """Without the host, this worker would take jobs from the shared queue and fail them."""
    if all((member.name, member.role) != (name, "host") for member in await client.hub_ls()):
        message = f"This hub has no host {name!r}. See `corral hub ls`."
        raise CorralError(ErrorCode.HOST_NOT_FOUND, message)


def _strip_expected_traceback(record: logging.LogRecord) -> bool:
    """A failed turn or a rejected job is not a bug, so log it without a traceback."""
    if record.exc_info and isinstance(error := record.exc_info[1], ApplicationError):
        record.msg, record.args, record.exc_info = "%s: %r", (error.type, error.message), None
    return True


async def _connect_to_temporal(address: str | None, namespace: str | None) -> Client:
    try:
        options = ClientConfig.load_client_connect_config()
    except RuntimeError as error:
        raise CorralError(
            ErrorCode.INVALID_CONFIG, f"Temporal's client settings are invalid: {error}"
        ) from None
    for name in [name for name in os.environ if name.startswith("TEMPORAL_")]:
        del os.environ[name]  # agents inherit the rest, but not the fleet's credentials
    options["target_host"] = address or options.get("target_host") or DEFAULT_ADDRESS
    options["namespace"] = namespace or options.get("namespace") or "default"
    try:
        return await Client.connect(**options)
    except (RuntimeError, ValueError) as error:
        raise _make_unavailable_error(
            f"Cannot reach Temporal at {options['target_host']}", error
        ) from None


def _make_unavailable_error(summary: str, cause: BaseException | None) -> CorralError:
    message = f"{summary}. Check that it runs, and check --address and --namespace.\n{cause}"
    return CorralError(ErrorCode.TEMPORAL_UNAVAILABLE, message)


class _HomeIdentity(credentials.KeyFile):
    id: str


def _home_id(home: Home) -> str:
    """Return a persistent id of the home that stores the keys. Host names are not unique."""
    path = home.state / "temporal-home.json"
    credentials.write_key_file(path, _HomeIdentity(os.urandom(8).hex()), keep_existing=True)
    identity = credentials.read_key_file(path, _HomeIdentity)
    assert identity
    return identity.id
