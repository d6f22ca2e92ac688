"""Give one prompt to an agent on each of several hosts, and collect the answers.

    corral worker temporal --name build-1              # on each host
    python fleet_workflow.py claude "Which tests fail here?" build-1 build-2

Temporal's address comes from TEMPORAL_ADDRESS, and is localhost:7233 without it.
"""

import asyncio
import sys
from uuid import uuid4

from temporalio import workflow
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import ActivityError
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from corral.temporal import run_agent


@workflow.defn
class AskEveryHost:
    @workflow.run
    async def run(self, provider: str, prompt: str, hosts: list[str]) -> dict[str, str]:
        runs = (run_agent(prompt, provider, host=host, timeout="30m") for host in hosts)
        # With return_exceptions, a failure does not stop the other hosts, and a cancel of the
        # workflow waits until every host has confirmed the stop.
        results = await asyncio.gather(*runs, return_exceptions=True)
        answers = {}
        for host, result in zip(hosts, results, strict=True):
            if isinstance(result, ActivityError):
                answers[host] = f"failed: {result.cause}"
            elif isinstance(result, BaseException):
                raise result
            else:
                answers[host] = result.text or ""
        return answers


async def main(provider: str, prompt: str, *hosts: str) -> None:
    options = ClientConfig.load_client_connect_config()
    options.setdefault("target_host", "localhost:7233")
    client = await Client.connect(**options)
    async with Worker(client, task_queue="ask-every-host", workflows=[AskEveryHost]):
        answers = await client.execute_workflow(
            AskEveryHost.run,
            args=[provider, prompt, list(hosts)],
            id=f"ask-{uuid4()}",
            task_queue="ask-every-host",
        )
    for host, answer in answers.items():
        print(f"{host}: {answer}")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
