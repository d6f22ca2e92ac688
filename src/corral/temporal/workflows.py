"""The workflow API: it chooses a host once, and sends every attempt and the cancel to it."""

import asyncio
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, is_cancelled_exception

with workflow.unsafe.imports_passed_through():
    import msgspec

    from corral.client import arguments
    from corral.protocol.api.errors import CorralError
    from corral.protocol.api.requests import MAX_SECONDS, Limits
    from corral.protocol.api.results import Operation
    from corral.temporal import contract

_MAX_JOB_BYTES = 2_000_000  # a server rejects 2 MiB by default
_PLACEMENT_TIMEOUT = timedelta(seconds=10)
_RUN_TIMEOUT = timedelta(seconds=MAX_SECONDS)  # the job's own limits end a turn


async def run_agent(
    prompt: str,
    provider: str,
    *,
    host: str | None = None,
    task_queue: str = contract.DEFAULT_TASK_QUEUE,
    lease: float | str | timedelta = contract.DEFAULT_LEASE_S,
    give_up_after: timedelta | None = None,
    **options: Any,
) -> Operation:
    """Run one agent on `host`, or on any host of the queue. `options` are the fields of a Job.

    Any result but success raises ActivityError. A cancel waits for the confirmed stop.
    `give_up_after` limits each of its activities, and so the wait for a host that is down.
    """
    try:
        lease_s = _parse_lease(lease)
        job = _build_job(prompt=prompt, provider=provider, lease=lease_s, **options)
    except CorralError as error:  # Temporal retries any other exception type forever
        raise ApplicationError(error.message, type=error.code, non_retryable=True) from None
    activity_options: dict[str, Any] = {
        "schedule_to_close_timeout": give_up_after,
        "retry_policy": RetryPolicy(maximum_interval=timedelta(seconds=max(lease_s / 8, 1))),
    }
    home_queue = await workflow.execute_activity(
        contract.PLACEMENT_ACTIVITY,
        task_queue=contract.get_host_queue(task_queue, host) if host else task_queue,
        start_to_close_timeout=_PLACEMENT_TIMEOUT,
        **activity_options,
    )
    # The heartbeat timeout detects a dead worker while most of the lease remains for the retry.
    activity_options |= {"task_queue": home_queue, "start_to_close_timeout": _RUN_TIMEOUT}
    activity_options |= {"heartbeat_timeout": timedelta(seconds=lease_s / 4)}
    activity_id = workflow.uuid4().hex
    try:
        result = await workflow.execute_activity(
            contract.RUN_ACTIVITY, job, activity_id=activity_id, **activity_options
        )
    except (asyncio.CancelledError, ActivityError) as error:
        if is_cancelled_exception(error):
            # Between two attempts Temporal cancels an activity without notifying any worker.
            key = contract.get_operation_key(workflow.info().run_id, activity_id)
            cancel_handle = workflow.start_activity(
                contract.CANCEL_ACTIVITY, key, **activity_options
            )
            while not cancel_handle.done():
                with suppress(asyncio.CancelledError):  # a second cancel must not drop the first
                    await asyncio.shield(cancel_handle)
        raise
    return msgspec.convert(result, Operation)


def _parse_lease(lease: float | str | timedelta) -> float:
    return (
        arguments.build_request(Limits, **arguments.convert_limits({"lease": lease})).lease
        or contract.DEFAULT_LEASE_S
    )


def _build_job(**fields: Any) -> contract.Json:
    job = {name: _convert_to_json(value) for name, value in fields.items()}
    try:
        byte_count = workflow.payload_converter().to_payload(job).ByteSize()
    except (TypeError, ValueError, RuntimeError) as error:
        raise arguments.make_invalid_error("options", error) from None
    if byte_count > _MAX_JOB_BYTES:
        advice = "Put the long text in a file on the host, and refer to its path"
        raise arguments.make_invalid_error(
            "prompt", f"{byte_count:,} bytes exceed Temporal's payload limit. {advice}"
        )
    return job


def _convert_to_json(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.isoformat() if isinstance(value, datetime) else value
