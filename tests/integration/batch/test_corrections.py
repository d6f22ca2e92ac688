"""A `send` to the agent of a task that did not succeed runs that task's checks, and counts."""

import json

import pytest

from tests.integration.hub.conftest import fleet  # noqa: F401
from tests.integration.workspaces.conftest import _isolate_git_settings, repo  # noqa: F401
from tests.support.processes import wait_until
from tests.support.usage_steps import format_cost_step, sum_costs

FIX = "sh echo done > result.txt"
FAILING = {"prompt": "say first", "verify": "grep -q done result.txt"}


def get_task(client, task_id="a"):
    return next(task for task in client.read_batch("b").tasks if task.id == task_id)


def get_results(client):
    """The results of the task `a` and of the batch."""
    return get_task(client).operation.result, client.inspect("b").result


def test_passed_correction_makes_the_task_and_the_batch_succeed(batch, client, scripted):
    batch.write(a=FAILING | {"prompt": format_cost_step(1)}, after={"prompt": "x", "after": ["a"]})
    assert batch.cli().code == 1
    attempt = client.inspect("b/a")

    failed = client.send("a", f"{format_cost_step(0)}\nsay no change", key="c1")
    assert (failed.error.code, failed.corrects) == ("verify_failed", "b/a")
    assert get_task(client).operation.key == "b/a"
    cost_before = sum_costs(client, key="b")
    passed = client.send("a", f"{format_cost_step(5)}\n{FIX}", key="c2").check()

    task = get_task(client)
    assert (task.operation.key, [item.key for item in task.history]) == ("c2", ["b/a", "c1"])
    assert client.inspect("b/a") == attempt
    total = cost_before + passed.usage.cost_usd
    assert total > cost_before
    assert sum_costs(client, key="b") == client.inspect("b").usage.cost_usd == total
    assert batch.get_results("--retry") == {"c2": "succeeded", "b/after": "succeeded"}
    assert f"${total:.2f}" in batch.cli().stdout
    assert client.wait("b").result == "succeeded"

    prompt_count = len(scripted.read_prompts())
    assert client.send("a", f"{format_cost_step(5)}\n{FIX}", key="c2").repeated
    assert client.send("a", f"{format_cost_step(0)}\nsay no change", key="c1").result == "failed"
    assert len(scripted.read_prompts()) == prompt_count
    assert get_results(client) == ("succeeded", "succeeded")


def test_dependent_task_starts_while_the_batch_runs(batch, client, scripted):
    batch.write("jobs = 3", a=FAILING, slow="gate end", then={"prompt": "gate then", "after": "a"})
    batch.cli("--detach")
    wait_until(lambda: get_task(client).stage == "ended", "the failure of the task")
    client.send("a", FIX).check()
    scripted.wait_for_gate("then")
    scripted.open_gate("then")
    scripted.open_gate("end")
    assert client.wait("b").result == "succeeded"


def test_only_the_latest_turn_under_the_tasks_checks_counts(batch, client, home, scripted):
    batch.write(a=FAILING)
    batch.cli()
    weaker = client.send("a", "say x", verify="true").check()
    assert "--verify differs" in weaker.notes[0]
    assert get_results(client) == ("failed", "failed")

    for options in ({}, {"verify": "true"}):
        client.send("a", FIX, message_id=f"fix-{len(options)}").check()
        assert get_results(client) == ("succeeded", "succeeded")
        client.send("a", "sh rm result.txt", **options)
        assert get_results(client) == ("failed", "failed")
    client.send("a", FIX, message_id="fix-1").check()  # a duplicate, which runs nothing
    assert get_results(client) == ("failed", "failed")

    client.send("a", FIX, busy="steer").check()
    home.kill_daemon()
    assert get_results(client) == ("succeeded", "succeeded")
    client.send("a", "gate turn", key="interrupted", wait=False)
    scripted.wait_for_gate("turn")
    assert get_results(client) == ("failed", "failed")
    client.interrupt("a")
    assert client.wait("interrupted").result == "canceled"
    assert get_results(client) == ("failed", "failed")


def test_send_to_any_other_agent_gets_no_check(batch, client, home):
    (home.work / "kept").touch()
    batch.write(a=FAILING, good={"prompt": "x", "verify": "test -e kept"})
    replaced_id = batch.json(code=1)[0]["agent_id"]
    batch.cli("--retry")
    client.run("x", provider="scripted", verify="false", title="alone", parent="other")
    for agent in ("good", "alone", replaced_id):
        assert client.send(agent, "sh rm -f kept").check().corrects is None


def test_correction_runs_after_a_cancel(batch, client, scripted):
    batch.write(a=FAILING | {"prompt": "gate g"})
    batch.cli("--detach")
    scripted.wait_for_gate("g")
    assert client.cancel("b").result == "canceled"
    assert client.send("a", "say x").error.code == "verify_failed"
    client.send("a", FIX).check()
    assert get_results(client) == ("succeeded", "succeeded")


def test_correction_runs_after_the_deadline(batch, client, scripted):
    batch.write(a=FAILING | {"prompt": "gate g"})
    timeout_s = 1
    while not scripted.read_prompts():  # on a slow machine, a round may end before the prompt
        batch.cli("--retry", "--timeout", f"{timeout_s}s")
        timeout_s *= 2
    attempt = get_task(client).operation
    assert attempt.result == client.wait("b").result == "timed_out"
    assert client.send(attempt.agent_id, "say x").error.code == "verify_failed"
    client.send(attempt.agent_id, FIX).check()
    assert get_results(client) == ("succeeded", "succeeded")


def test_schema_and_required_changes_apply_since_the_attempt(batch, client, home, repo):  # noqa: F811
    (home.root / "schema.json").write_text(json.dumps({"type": "array"}))
    options = {"cwd": str(repo.path), "worktree": True, "require_changes": True}
    batch.write(a=options | {"prompt": f"{FIX}\nsay text", "schema": "schema.json"})
    assert batch.json(code=1)[0]["error"]["code"] == "output_invalid"
    assert client.send("a", "say text").error.code == "output_invalid"
    assert client.send("a", "say [1]").check().output == [1]
    assert client.send("a", "sh rm result.txt\nsay [1]").error.code == "no_changes"


def test_merge_takes_corrected_tasks_only(batch, client, cli, repo):  # noqa: F811
    options = FAILING | {"cwd": str(repo.path), "worktree": True}
    batch.write(a=options, other=options)
    batch.cli()
    assert "a, other: skipped (failed)" in cli("merge", "--batch", "b").stderr
    corrected = client.send("a", FIX).check()
    (merge,) = client.merge(batch="b")
    assert merge.check().workspace_id == corrected.workspace_id
    assert (repo.path / "result.txt").read_text() == "done\n"


def test_merge_takes_a_batch_that_has_no_stored_plan(client, repo):  # noqa: F811
    options = {"provider": "scripted", "cwd": repo.path, "worktree": True}
    client.run(FIX, key="old/a", parent="old", verify="false", **options)
    retried = client.run(FIX, key="old/a#2", parent="old#2", **options)
    assert [merge.check().workspace_id for merge in client.merge(batch="old")] == [
        retried.workspace_id
    ]


def test_correction_resolves_the_conflict_that_failed_the_merge(batch, client, repo, scripted):  # noqa: F811
    options = {"cwd": str(repo.path), "worktree": True, "merge_into": "main"}
    batch.write(a=options | {"prompt": "sh echo task > result.txt\ngate g"})
    batch.cli("--detach")
    scripted.wait_for_gate("g")
    (repo.path / "result.txt").write_text("user\n")
    repo.git("add", "result.txt")
    repo.git("commit", "-m", "Add result.txt")
    scripted.open_gate("g")
    assert client.wait("b").result == "failed"
    assert client.inspect("b/a").error.code == "merge_conflict"

    assert client.send("a", "next sh echo both > result.txt").check().merged_commit
    assert (repo.path / "result.txt").read_text() == "both\n"
    assert repo.git("log", "-1", "--format=%s") == "a: sh echo task > result.txt"
    later = client.send("a", "error -32603 broken")  # the merged work is final
    assert (later.result, later.corrects) == ("failed", None)
    assert get_results(client) == ("succeeded", "succeeded")


def test_task_on_a_host_is_corrected_and_listed(batch, fleet):  # noqa: F811
    host, hub = fleet.add_host(allow_exec=True), fleet.hub.client
    location = {"host": "h", "cwd": "."}
    batch.write(a=FAILING | location, good=location | {"prompt": "x"})
    hub.run("x", provider="scripted", host="h", cwd=".", verify="false")
    list(hub.batch(batch.path))
    assert [agent.title for agent in hub.ls(batch="b", result="failed", host="*")] == ["a"]

    assert "--verify differs" in hub.send("a", "say x", verify="true").notes[0]
    assert hub.send("a", "say x").error.code == "verify_failed"
    hub.send("a", f"{format_cost_step(2)}\n{FIX}").check()
    assert (host.root / "result.txt").exists()
    assert get_results(hub) == ("succeeded", "succeeded")
    assert sum_costs(hub, key="b") == 2
    assert len(hub.ls(batch="b", result="succeeded", host="h")) == 2


def test_correction_of_superseded_attempt_gets_a_revision(batch, client, scripted):
    batch.write(a=FAILING)
    batch.cli()
    client.send("a", "gate turn", key="late", wait=False)
    scripted.wait_for_gate("turn")
    batch.cli("--retry")
    revision = client.read_batch("b").revision
    scripted.open_gate("turn")
    client.wait("late")
    assert client.read_batch("b").revision > revision
    task = get_task(client)
    assert [(item.key, item.result) for item in task.history] == [
        ("b/a", "failed"),
        ("late", "failed"),
    ]


@pytest.mark.parametrize("is_canceled", [False, True])
def test_correction_prints_the_command_that_starts_the_later_tasks(batch, home, is_canceled):
    batch.write(a=FAILING, then={"prompt": "say x", "after": "a"}, last=FAILING)
    batch.cli()
    if is_canceled:
        home.cli("cancel", "b")
    assert "corral batch" not in home.cli("send", "b/a", "say no change").stderr
    command = home.cli("send", "b/a", FIX).stderr.partition("Start them with: ")[2].split()
    assert command == ["corral", "batch", "FILE", "--key=b", *["--retry"] * is_canceled]
    assert "corral batch" not in home.cli("send", "b/last", FIX).stderr  # it has no dependents
    assert batch.get_results(*command[3:])["b/then"] == "succeeded"
