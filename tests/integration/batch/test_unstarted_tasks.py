"""`inspect`, `wait` and `cancel` for the key of a task that its batch has not started."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.driver import Driver, expect_error, get_state
from tests.support.processes import wait_until

DEPENDENT = {"prompt": "say second", "after": "first"}


def start_batch(batch, scripted, first_prompt="gate g"):
    batch.write(first=first_prompt, second=DEPENDENT)
    batch.cli("--detach")
    scripted.wait_for_gate("g")


def start_wait(client, executor):
    """Return the future of a `wait` for the task `second`, once the daemon has the request."""

    def has_open_wait():
        queues = client.daemon_status().queues  # None if the daemon is slow to reply
        return queues and queues.open_calls > 1  # the Run of `first` is open too

    future = executor.submit(client.wait, "b/second")
    wait_until(has_open_wait, "the call of `wait`")
    return future


@pytest.fixture
def executor():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def test_task_is_pending_and_wait_returns_its_result(batch, home, client, scripted):
    start_batch(batch, scripted)
    waiter = home.spawn("wait", "b/second", "--json")
    operation = client.inspect("b/second")
    assert (*get_state(operation), operation.parent) == ("pending", None, "b")
    inspected = home.cli("inspect", "b/second")
    assert "waiting" in inspected.stdout
    assert "No request" not in inspected.stderr
    assert expect_error(client.wait, "b/other").code == "key_not_found"

    Driver(client, scripted).kill_daemon()
    assert get_state(client.inspect("b/second")) == ("pending", None)
    scripted.open_gate("g")
    result = json.loads(waiter.communicate()[0])
    assert (result["result"], result["text"], result["notes"]) == ("succeeded", "second", [])


def test_wait_ends_when_a_dependency_fails(batch, home, client, scripted, executor):
    start_batch(batch, scripted, "gate g\nerror -32603 broken")
    future = start_wait(client, executor)
    scripted.open_gate("g")
    operation = future.result()
    assert (*get_state(operation), operation.error.code) == ("settled", None, "dependency_failed")
    assert client.inspect("b/second") == operation
    waited = home.cli("wait", "b/second")
    assert (waited.code, "comes after 'first'" in waited.stderr) == (1, True)


def test_wait_ends_when_the_task_leaves_the_plan(batch, client, scripted, executor):
    start_batch(batch, scripted)
    future = start_wait(client, executor)
    batch.write(first="gate g")
    batch.cli("--detach")
    assert get_state(future.result()) == ("settled", None)
    scripted.open_gate("g")


def test_wait_ends_when_the_batch_is_canceled(batch, client, scripted, executor):
    start_batch(batch, scripted)
    future = start_wait(client, executor)
    client.cancel("b")
    assert get_state(future.result()) == ("settled", "canceled")


def test_canceled_task_never_starts(batch, home, client, scripted, executor):
    start_batch(batch, scripted)
    future = start_wait(client, executor)
    canceled = home.cli("cancel", "b/second")
    assert (canceled.code, canceled.stderr) == (0, "")
    assert get_state(future.result()) == ("settled", "canceled")
    scripted.open_gate("g")
    assert client.wait("b").result == "failed"
    assert [task.operation.result for task in client.read_batch("b").tasks] == [
        "succeeded",
        "canceled",
    ]
    assert len(scripted.read_prompts()) == 1
