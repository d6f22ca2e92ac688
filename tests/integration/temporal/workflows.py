"""The workflows that the tests start."""

import asyncio
from datetime import timedelta

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    import msgspec

    from corral.temporal import run_agent


@workflow.defn
class SingleAgent:
    @workflow.run
    async def run(self, job: dict) -> dict:
        return msgspec.to_builtins(await run_agent(**job))


@workflow.defn
class RawActivities:
    """Schedules the activities by name, as a workflow in another language does."""

    @workflow.run
    async def run(self, queue: str, job: dict, uses_home_queue: bool) -> dict:
        options = {
            "start_to_close_timeout": timedelta(minutes=1),
            "heartbeat_timeout": timedelta(seconds=10),
            "cancellation_type": workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        }
        if uses_home_queue:
            queue = await workflow.execute_activity("corral.place", task_queue=queue, **options)
        return await workflow.execute_activity("corral.run", job, task_queue=queue, **options)


@workflow.defn
class CancelOnSignal:
    @workflow.run
    async def run(self, job: dict) -> None:
        self._agent = asyncio.create_task(run_agent(**job))
        await asyncio.gather(self._agent, return_exceptions=True)

    @workflow.signal
    def cancel(self) -> None:
        self._agent.cancel()


@workflow.defn
class NonJsonArguments:
    """Adds arguments that a workflow's JSON input cannot carry."""

    @workflow.run
    async def run(self, job: dict, kind: str) -> None:
        arguments_by_kind = {
            "timedelta": {"timeout": timedelta(milliseconds=200)},
            "object": {"input": {"a": object()}},
            "long": {"prompt": "x" * 3_000_000},
        }
        await run_agent(**job | arguments_by_kind[kind])


WORKFLOWS = [SingleAgent, RawActivities, CancelOnSignal, NonJsonArguments]
