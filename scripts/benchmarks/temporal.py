"""A run through `corral worker temporal`, and an empty activity on the same development server."""

import asyncio
import operator
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from corral.temporal import run_agent
from scripts.benchmarks.corral_local import PROVIDER, open_scratch_home
from scripts.benchmarks.trial import Trial, expect_equal

_TASK_QUEUE = "bench"


@activity.defn
async def return_greeting() -> str:
    return "hi"


@workflow.defn
class EmptyWorkflow:
    @workflow.run
    async def run(self) -> str:
        timeout = timedelta(minutes=1)
        return await workflow.execute_activity(return_greeting, start_to_close_timeout=timeout)


@workflow.defn
class AgentWorkflow:
    @workflow.run
    async def run(self) -> str | None:
        return (await run_agent("say hi", PROVIDER)).text


@contextmanager
def _start_server(trial: Trial) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    argv = ["temporal", "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"]
    env = {"HOME": str(trial.root), "PATH": os.environ["PATH"]}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            expect_equal(any(f":{port}" in line for line in server.stdout), True)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


async def _sample_workflows(trial: Trial, address: str) -> None:
    client = await Client.connect(address)
    async with Worker(
        client,
        task_queue=_TASK_QUEUE,
        workflows=[EmptyWorkflow, AgentWorkflow],
        activities=[return_greeting],
        workflow_runner=UnsandboxedWorkflowRunner(),  # a sandbox imports this module for each run
    ):
        for _ in trial.scale_range(30):
            for name in ("EmptyWorkflow", "AgentWorkflow"):
                workflow_id = trial.generate_key()
                with trial.measure(name=name):
                    text = await client.execute_workflow(
                        name, id=workflow_id, task_queue=_TASK_QUEUE
                    )
                expect_equal(text, "hi")


def measure_turn(trial: Trial) -> None:
    with _start_server(trial) as address, open_scratch_home(trial) as home:
        worker = home.spawn("worker", "temporal", "--json", "--address", address, stderr=None)
        assert worker.stdout
        expect_equal("task_queues" in worker.stdout.readline(), True)
        asyncio.run(_sample_workflows(trial, address))
    agent_samples, empty_samples = trial.series["AgentWorkflow"], trial.series["EmptyWorkflow"]
    trial.samples = list(map(operator.truediv, agent_samples, empty_samples, strict=True))
    trial.expect_prompts(len(trial.samples))
    trial.drop_warm_up()
