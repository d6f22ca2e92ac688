"""AsyncClient: many tasks on one socket, and what cancelling a task means."""

import asyncio
import threading

import pytest

from corral import AsyncClient, Operation
from corral.protocol.api.requests import Cancel, Hello, Run
from tests.support.processes import is_alive


async def cancel_and_wait(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_concurrent_tasks_share_client_without_new_threads(home):
    async def main():
        async with AsyncClient(home) as corral:
            await corral.daemon_start()
            threads = threading.active_count()
            keys = [f"key-{number}" for number in range(3000)]
            operations = await asyncio.gather(*map(corral.cancel, keys))
            assert [operation.key for operation in operations] == keys
            assert threading.active_count() <= threads

    asyncio.run(main())


def test_concurrent_first_calls_send_one_hello(home, gateway):
    async def main():
        async with AsyncClient(home) as corral:
            await asyncio.gather(*(corral.inspect(str(number)) for number in range(50)))

    gateway.handler = lambda call: {"operation": Operation(key=call.request.key)}
    asyncio.run(main())
    assert len(gateway.get_calls(Hello)) == 1


def test_canceled_task_returns_after_agent_exits(home, scripted):
    async def main():
        async with AsyncClient(home) as corral:
            task = asyncio.create_task(corral.run("gate g", provider="scripted", key="k"))
            await asyncio.to_thread(scripted.wait_for_gate, "g")
            await cancel_and_wait(task)
            assert not is_alive(scripted.read_agent_pids()[0])
            operation = await corral.inspect("k")
            assert (operation.outcome, operation.result) == ("settled", "canceled")

    asyncio.run(main())


def test_cancel_during_daemon_start_fences_key(home, scripted):
    async def main():
        async with AsyncClient(home) as corral:
            task = asyncio.create_task(corral.run("say hi", provider="scripted", key="k"))
            await asyncio.sleep(0)
            await cancel_and_wait(task)
            assert (await corral.run("say hi", provider="scripted", key="k")).result == "canceled"

    asyncio.run(main())
    assert not scripted.read_agent_pids()


def test_second_cancel_forces_even_if_task_exits(home, gateway):
    async def main():
        async with AsyncClient(home) as corral:
            task = asyncio.create_task(corral.run("hi", provider="demo", key="k"))
            await asyncio.to_thread(gateway.wait_for_call, Run)
            task.cancel()
            graceful = await asyncio.to_thread(gateway.wait_for_call, Cancel)
            task.cancel()
            await asyncio.sleep(0)
            await cancel_and_wait(task)
            forced = await asyncio.to_thread(gateway.wait_for_call, Cancel, 2)
            assert (graceful.request.force, forced.request.force) == (False, True)
            for call in (graceful, forced):
                gateway.send_reply(call, operation=Operation(key="k", result="canceled"))

    asyncio.run(main())


def test_event_loop_shutdown_cancels_running_key(home, client, scripted):
    async def main():
        corral = AsyncClient(home)
        task = asyncio.create_task(corral.run("gate g", provider="scripted", key="k"))
        await asyncio.to_thread(scripted.wait_for_gate, "g")
        return task

    assert asyncio.run(main()).cancelled()
    assert client.inspect("k").result == "canceled"


def test_canceled_wait_leaves_operation_running(home, scripted):
    async def main():
        async with AsyncClient(home) as corral:
            await corral.run("gate g\nsay done", provider="scripted", key="k", wait=False)
            task = asyncio.create_task(corral.wait("k"))
            await asyncio.to_thread(scripted.wait_for_gate, "g")
            await cancel_and_wait(task)
            scripted.open_gate("g")
            assert (await corral.wait("k")).text == "done"

    asyncio.run(main())


def test_client_is_reusable_across_event_loops(home):
    corral, streamed = AsyncClient(home), []

    async def record_event(event):
        await asyncio.sleep(0)
        streamed.append(event)

    async def read_events(agent):
        async with corral:
            return [event async for event in corral.events(agent, follow=True)]

    operation = asyncio.run(corral.run("say hi", provider="demo", on_event=record_event))
    logged = asyncio.run(read_events(operation.agent_id))
    assert [event.text for event in streamed if event.type == "text"] == ["hi"]
    assert set(map(repr, streamed)) <= set(map(repr, logged))
