"""Order, limits, reruns and retries."""

import asyncio
import json
from pathlib import Path

import pytest

from corral import AsyncClient
from corral.cli.batch.summary import format_diff_stat
from tests.integration.workspaces.repository import Repository
from tests.support.driver import CONFLICT, Driver
from tests.support.processes import is_alive, wait_until

FAIL = "error -32603 broken"


def make_cost_step(usd):
    cost = {"amount": usd, "currency": "USD"}
    update = {"sessionUpdate": "usage_update", "used": 1, "size": 9, "cost": cost}
    return f"update {json.dumps(update)}"


def test_results_follow_file_order_and_rerun_repeats_nothing(batch, scripted):
    batch.write(late={"prompt": "say 1", "after": ["early"]}, early="say 2")
    first = batch.json()
    assert [
        (operation["key"], operation["parent"], operation["text"], operation["repeated"])
        for operation in first
    ] == [
        ("b/late", "b", "1", False),
        ("b/early", "b", "2", False),
    ]
    assert batch.json() == [operation | {"repeated": True} for operation in first]
    assert "This is a repeat" in batch.cli().stderr
    assert scripted.read_prompts() == ["say 2", "say 1"]


def test_client_batch_and_command_share_keys(batch, home, client):
    batch.write(late={"prompt": "sh pwd", "after": ["early"]}, early="say 2")
    (home.work / "below").mkdir()
    late, early = client.batch(batch.path, cwd="below", jobs=1, timeout=60)
    assert (late.key, late.cwd, early.text) == ("b/late", str(home.work / "below"), "2")
    assert [operation["repeated"] for operation in batch.json("--cwd", "below")] == [True, True]
    with pytest.raises(TypeError, match="timout"):
        client.batch(batch.path, timout=1)


def test_canceling_asyncio_task_cancels_batch(batch, home, client, scripted):
    batch.write("jobs = 1", first="hold", second="say never")

    async def cancel_batch():
        async with AsyncClient(home) as corral:
            task = asyncio.create_task(corral.batch(batch.path))
            await asyncio.to_thread(wait_until, scripted.read_prompts)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(cancel_batch())
    first = client.inspect("b/first")
    assert (first.outcome, first.result) == ("settled", "canceled")
    assert [operation.result for operation in client.batch(batch.path)] == ["canceled", "canceled"]
    assert scripted.read_prompts() == ["hold"]


def test_default_key_is_real_path_and_cwd_is_from_first_run(home, scripted):
    file, link = home.root / "real.toml", home.root / "link.toml"
    task = '[[task]]\nid = "{}"\nprovider = "scripted"\nprompt = "sh pwd"\n'
    file.write_text(task.format("a"))
    link.symlink_to(file)
    home.json("batch", "../link.toml")
    file.write_text(task.format("a") + task.format("b"))
    rerun = home.json("batch", "real.toml", cwd=home.root)
    assert [operation["key"] for operation in rerun] == [f"{file}/a", f"{file}/b"]
    assert [operation["text"].strip() for operation in rerun] == [str(home.work)] * 2
    assert f"works in {home.work}" in home.cli("batch", file, cwd=home.root).stderr
    assert len(scripted.read_prompts()) == 2


def test_jobs_limits_concurrent_tasks(batch, client, scripted):
    batch.write(a="gate a", b="gate b", c="gate c")
    process = batch.spawn("--jobs", 2)
    scripted.wait_for_gate("a")
    scripted.wait_for_gate("b")
    assert client.inspect("b/c").started_at is None
    scripted.open_gate("b")
    scripted.wait_for_gate("c")
    scripted.open_gate("a")
    scripted.open_gate("c")
    assert process.wait() == 0


def test_failure_blocks_only_dependents_until_retry(batch, scripted):
    tasks = {"b": {"prompt": "say b", "after": "a"}, "c": "say c"}
    batch.write(a=FAIL, **tasks)
    a, b, c = batch.json(code=1)
    assert (a["result"], b["result"], c["result"]) == ("failed", None, "succeeded")
    assert b["error"]["code"] == "dependency_failed"
    assert "--retry" in batch.cli().stderr
    assert batch.get_results("--retry", code=1)["b/a#2"] == "failed"
    batch.write(a="say fixed", **tasks)
    expected = dict.fromkeys(["b/a#3", "b/b", "b/c"], "succeeded")
    assert (
        batch.get_results("--retry")
        == batch.get_results("--retry")
        == batch.get_results()
        == expected
    )
    assert sorted(scripted.read_prompts()) == [FAIL, FAIL, "say b", "say c", "say fixed"]


def test_edited_task_conflicts_and_starts_nothing(batch, scripted):
    batch.write(a="say one")
    batch.json()
    batch.write(new="say new", a="say two")
    assert batch.json(code=4)["error"]["code"] == CONFLICT
    assert "a: The result is from before the task was edited" in batch.cli("--retry").stderr
    assert scripted.read_prompts() == ["say one", "say new"]


def test_unknown_task_is_retried_only_after_resolve(batch, client, scripted):
    batch.write(a="gate a")
    process = batch.spawn()
    scripted.wait_for_gate("a")
    process.kill()
    Driver(client, scripted).reboot("a")
    scripted.open_gate("a")
    client.wait("b/a")
    retried = batch.cli("--retry")
    assert retried.code == 1
    assert "corral resolve b/a" in retried.stderr
    assert len(scripted.read_prompts()) == 1
    client.resolve("b/a", "failed")
    assert batch.get_results("--retry") == {"b/a#2": "succeeded"}


def test_budget_covers_all_tasks(batch, home, scripted):
    home.configure({"providers.scripted.reports_cost": True})
    batch.write(
        "budget = 1\njobs = 1", a=make_cost_step(0.6), b=make_cost_step(0.6) + "\nhold", c="say c"
    )
    assert list(batch.get_results(code=1).values()) == ["succeeded", "over_budget", "over_budget"]
    assert len(scripted.read_prompts()) == 2
    rerun = batch.cli()
    assert "b, c: The budget is spent." in rerun.stderr
    assert "$1.20" in rerun.stderr


def test_deadline_covers_all_tasks_and_resets_on_retry(batch, scripted):
    batch.write("jobs = 1", a="gate g", b="gate g", c={"prompt": "say c", "after": "b"})
    assert set(batch.get_results("--timeout", "500ms", code=1).values()) == {"timed_out"}
    assert not any(map(is_alive, scripted.read_agent_pids()))
    scripted.open_gate("g")
    assert set(batch.get_results("--timeout", "1h", code=1).values()) == {"timed_out"}
    assert {operation["parent"] for operation in batch.json("--retry")} == {"b#2"}


def test_rerun_notes_that_it_keeps_first_limits(batch, scripted):
    batch.write("timeout = '1h'", a="gate g")
    note = "The limits are those of the batch's first run."
    assert note not in batch.cli("--detach").stderr
    assert note in batch.cli("--detach").stderr
    scripted.open_gate("g")


def test_canceled_batch_stays_canceled_until_retry(batch, client, scripted):
    batch.write("jobs = 1", a="say a", b="gate g", c="say c")
    process = batch.spawn()
    scripted.wait_for_gate("g")
    assert client.cancel("b").outcome == "settled"
    assert process.wait() == 1
    scripted.open_gate("g")
    assert list(batch.get_results(code=1).values()) == ["succeeded", "canceled", "canceled"]
    assert scripted.read_prompts() == ["say a", "gate g"]
    assert list(batch.get_results("--retry")) == ["b/a", "b/b#2", "b/c#2"]


def test_permission_request_prints_task_and_permit_command(batch, cli):
    batch.write(a="ask")
    process = batch.spawn()
    next(line for line in process.stderr if line.startswith("a: [permission pending]"))
    assert cli(*process.stderr.readline().split()[3:]).code == 0
    assert process.wait() == 0


def test_summary_lists_branches_and_changed_lines(batch, home):
    Repository(home.work)
    batch.write(
        a={"prompt": "sh seq 3 >one", "branch": "shared"},
        b={
            "prompt": f"sh cat one one >two\n{make_cost_step(0.25)}",
            "branch": "shared",
            "after": "a",
        },
        c={"prompt": "sh seq 1 >one", "worktree": True},
    )
    for _ in range(2):
        header, a, b, c = (line.split() for line in batch.cli().stdout.splitlines())
        assert header == ["TASK", "RESULT", "BRANCH", "LINES", "TIME", "COST"]
        assert a[1:5] == b[1:5] == ["succeeded", "shared", "+9", "-0"]
        assert (b[-1], c[3]) == ("$0.25", "+1")
        assert c[2].startswith("corral-c-")


def test_retry_on_named_branch_reuses_worktree(batch, home):
    Repository(home.work)
    batch.write(a={"prompt": "sh echo x >>tries", "branch": "w", "verify": "sed 1d tries | grep x"})
    (first,), (second,) = batch.json(code=1), batch.json("--retry")
    assert first["cwd"] == second["cwd"]
    assert batch.get_results() == {"b/a#2": "succeeded"}


def test_diff_stat_counts_lines_that_resemble_headers():
    patch = "diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n--- x\n+++ y\n \f-\n+z\n"
    assert format_diff_stat(patch * 2) == "+4 -2"


def test_demo_example_gives_documented_results(home):
    example = (Path(__file__).parents[3] / "config/batches/demo.toml").read_text()
    quick = example.replace("work 2", "work 0").replace("work 3", "work 0")
    results = [operation["result"] for operation in home.json("batch", "-", input=quick, code=1)]
    assert results == ["succeeded", "succeeded", "failed", "succeeded"]


def test_file_errors_are_reported_together_and_start_no_daemon(batch, client):
    batch.write(good="hi", bad={"prompt": "hi", "pr": "x"}, worse={"promt": "hi"})
    result = batch.cli()
    assert result.code == 2
    assert "'bad'" in result.stderr
    assert "'worse'" in result.stderr
    assert not client.daemon_status().running


def test_batch_from_pipe_requires_key(cli):
    assert "--key" in cli("batch", "-", input='[[task]]\nid = "a"\nprompt = "hi"').stderr
