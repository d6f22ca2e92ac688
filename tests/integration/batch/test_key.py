"""`wait`, `inspect`, `cancel`, `ops`, parents and hooks treat a batch's key as any operation."""

import json

from corral.protocol.api.errors import ErrorCode
from corral.protocol.api.requests import MAX_BATCH_PAGE_TASKS
from tests.support.driver import CONFLICT, Driver, expect_error, get_state
from tests.support.processes import wait_until
from tests.support.usage_steps import format_cost_step


def test_key_is_pending_until_all_tasks_have_ended(batch, home, client, scripted):
    batch.write("jobs = 1", a="error -32603 broken", b="gate g")
    batch.cli("--detach")
    scripted.wait_for_gate("g")
    assert get_state(client.inspect("b")) == ("pending", None)
    assert expect_error(client.run, "say hi", "scripted", key="b").code == CONFLICT
    Driver(client, scripted).kill_daemon()
    states = {row["key"]: row["outcome"] for row in home.json("ops")}
    assert states == {"b": "pending", "b/a": "settled", "b/b": "pending"}
    scripted.open_gate("g")
    operation = client.wait("b")
    assert (*get_state(operation), operation.fenced) == ("settled", "failed", False)
    assert operation.error.code == "tasks_failed"
    assert operation.ended_at >= client.inspect("b/b").ended_at


def test_key_stands_for_its_later_rounds(batch, client, scripted):
    batch.write(a="gate first")
    batch.cli("--detach")
    scripted.wait_for_gate("first")
    assert get_state(client.cancel("b")) == ("settled", "canceled")

    batch.write(a="gate second")
    batch.cli("--detach", "--retry")
    scripted.wait_for_gate("second")
    assert get_state(client.inspect("b")) == ("pending", None)
    assert get_state(client.cancel("b")) == ("settled", "canceled")
    assert client.inspect("b/a#2").result == "canceled"

    batch.write(a="say hi")
    batch.cli("--detach", "--retry")
    operation = client.wait("b")
    assert (operation.key, *get_state(operation)) == ("b", "settled", "succeeded")
    (task,) = client.read_batch("b").tasks
    assert [attempt.key for attempt in (*task.history, task.operation)] == ["b/a", "b/a#2", "b/a#3"]


def test_cancel_of_parent_waits_for_batch(batch, client, scripted):
    batch.write('jobs = 1\nparent = "p"', a="gate g", b="say hi")
    batch.cli("--detach")
    scripted.wait_for_gate("g")
    assert get_state(client.cancel("p")) == ("settled", "canceled")
    page = client.read_batch("b")
    assert get_state(page.operation) == ("settled", "canceled")
    assert [task.operation.result for task in page.tasks] == ["canceled"] * 2


def test_unknown_task_leaves_batch_unknown_until_it_is_resolved(batch, client, scripted):
    batch.write(a="gate g")
    batch.cli("--detach")
    scripted.wait_for_gate("g")
    Driver(client, scripted).reboot("b/a")
    operation = client.wait("b")
    assert get_state(operation) == ("unknown", None)
    assert "'b/a'" in operation.error.message
    client.resolve("b/a", "succeeded")
    assert get_state(client.wait("b")) == ("settled", "succeeded")


def test_hook_runs_once_for_batch_and_not_for_repeat(batch, home, client):
    home.configure({"hooks.log.command": 'cat >"$$.draft"; mv "$$.draft" "$$.json"'})
    batch.write(a="say hi")
    assert [batch.cli().code, batch.cli().code] == [0, 0]
    client.run("say hi", "scripted", key="last")

    def read_keys():
        return sorted(json.loads(path.read_text())["key"] for path in home.path.glob("*.json"))

    wait_until(lambda: "last" in read_keys(), "the last notification")
    wait_until(lambda: not list(home.path.glob("state/notices/*")), "hooks to finish")
    assert read_keys() == ["b", "b/a", "last"]


def test_usage_is_summed_over_all_attempts_and_rounds(batch, client):
    batch.write(a=format_cost_step(0.25), b=f"{format_cost_step(0.5)}\nerror -32603 broken")
    assert batch.cli().code == 1
    client.cancel("b")
    assert batch.cli("--retry").code == 1
    assert client.inspect("b/b#2").parent == "b#2"
    assert client.inspect("b").usage.cost_usd == 1.25


def test_plan_larger_than_one_page_is_read_whole(batch, client):
    task_ids = [f"t{index}" for index in range(MAX_BATCH_PAGE_TASKS + 1)]
    batch.write("jobs = 1", **dict.fromkeys(task_ids, "hold"))
    assert batch.cli("--detach").code == 0
    page = client.read_batch("b")
    assert [task.id for task in page.tasks] == task_ids
    assert page.task_count == len(task_ids)


def test_other_request_under_key_of_task_is_not_its_success(batch, client, scripted):
    batch.write("jobs = 1", first="gate g", a="say planned", last={"prompt": "x", "after": "a"})
    batch.cli("--detach")
    scripted.wait_for_gate("g")
    client.run("say other", "scripted", key="b/a").check()
    scripted.open_gate("g")
    assert client.wait("b").result == "failed"
    errors = {task.id: task.operation.error for task in client.read_batch("b").tasks}
    assert (errors["a"].code, errors["last"].code) == (ErrorCode.KEY_CONFLICT, "dependency_failed")


def test_cancel_fences_unstarted_tasks_and_runs_their_hooks(batch, home, client, scripted):
    log_path = home.root / "hook.log"
    home.configure({"hooks.log.command": f"cat >>'{log_path}'"})
    batch.write("jobs = 1", a="gate g", ready="say no", blocked={"prompt": "say no", "after": "a"})
    batch.cli("--detach")
    scripted.wait_for_gate("g")
    assert client.cancel("b").result == "canceled"
    for key in ("b/ready", "b/blocked"):
        operation = client.run("say no", provider="scripted", key=key)
        assert (operation.result, operation.parent, operation.fenced) == ("canceled", "b", True)
    assert scripted.read_prompts() == ["gate g"]
    wait_until(lambda: log_path.exists() and log_path.read_text().count("\n") == 4, "four hooks")
    keys = {json.loads(line)["key"] for line in log_path.read_text().splitlines()}
    assert keys == {"b", "b/a", "b/ready", "b/blocked"}
