"""Reports of batches and other parents, also through a hub."""

from tests.integration.hub.conftest import fleet
from tests.integration.report.pages import list_headings, run_command
from tests.integration.workspaces.repository import Repository
from tests.support.driver import Driver
from tests.support.processes import wait_until
from tests.support.usage_steps import format_cost_step

__all__ = ["fleet"]


def test_batch_puts_failures_first_and_correction_counts(home, repo, client, batch, scripted):
    home.configure({"providers.scripted.reports_cost": True})
    key = "-it's $HOME `x`"
    batch.write(
        "budget = 2",
        good={"prompt": f"{format_cost_step(0.5)}\nsh touch good", "worktree": True},
        bad={"prompt": format_cost_step(0.5), "worktree": True, "verify": "test -e 'fixed'"},
        later={"prompt": format_cost_step(0), "after": ["bad"]},
    )
    batch.json(f"--key={key}", code=1)
    batch.path.unlink()
    page = client.report(key)
    assert list_headings(page) == ["`bad` failed", "`good` succeeded", "`later` not started"]
    assert list_headings(page, "h2") == ["Needs attention", "Ready to merge", "Timeline", "Tasks"]
    assert "cost `$1.00` · 50% of the budget" in page

    scripted.queue_turn(format_cost_step(0.75), "sh touch fixed")
    run_command(page, "Correct")
    page = client.report(key)
    assert "Merge all" in page and "2 attempts" in page, page
    run_command(page, "Merge all")
    assert list_headings(client.report(key))[-2:] == ["`good` merged", "`bad` merged"]


def test_running_batch_shows_permission_request(client, batch):
    batch.write(queued={"prompt": "say hi", "after": ["asks"]}, asks="ask")
    batch.json("--detach")
    page = wait_until(lambda: "needs input" in (page := client.report("b")) and page)
    assert list_headings(page) == ["`asks` needs input", "`queued` waiting"]
    assert "running**" in page
    run_command(page, "Allow")
    client.wait("b").check()


def test_unknown_task_is_resolved_from_the_page(client, batch, scripted):
    batch.write(a="gate turn")
    batch.json("--detach")
    scripted.wait_for_gate("turn")
    Driver(client, scripted).reboot("b/a")
    assert client.wait("b").outcome == "unknown"
    run_command(client.report("b"), "If it was done")
    assert client.wait("b").result == "succeeded"
    assert list_headings(client.report("b")) == ["`a` succeeded"]


def test_failed_merge_is_corrected_from_the_page(repo, client, batch, scripted):
    batch.write(a={"prompt": "sh touch new.txt", "worktree": True})
    batch.json()
    (merge,) = client.merge([], batch="b", verify="test -e fixed")
    assert merge.error.code == "verify_failed"
    page = client.report("b")
    assert list_headings(page) == ["`a` merge failed"]
    scripted.queue_turn("sh touch fixed")
    run_command(page, "Correct")
    page = client.report("b")
    assert list_headings(page) == ["`a` succeeded"]
    run_command(page, "Merge into `main`")
    assert repo.git("ls-tree", "--name-only", "main", "fixed") == "fixed"


def test_same_prompts_are_compared_and_not_merged_together(repo, client, batch):
    task = {"prompt": "sh pwd > a.txt", "worktree": True}
    batch.write(first=task, second=task, other="say hi")
    batch.json()
    page = client.report("b")
    assert "| | `first` | `second` |\n" in page and "Merge all" not in page
    client.merge(["b/first"], key="m")
    assert list_headings(client.report("b"))[0] == "`second` conflicting"
    assert [heading.split()[-1] for heading in list_headings(client.report("m"))] == ["merged"]


def test_task_is_merged_with_the_task_that_continues_it(repo, client, batch):
    batch.write(
        first={"prompt": "sh touch a", "worktree": True},
        second={"prompt": "sh touch b", "base_from": "first", "merge_into": "main"},
    )
    batch.json()
    assert list_headings(client.report("b")) == ["`first` merged", "`second` merged"]


def test_key_of_a_later_round_reports_the_whole_batch(home, client, batch, scripted):
    home.configure({"providers.scripted.reports_cost": True})
    cost_step = format_cost_step(0.5)
    batch.write(
        "budget = 2", a=cost_step, z={"prompt": cost_step, "after": ["a"], "verify": "false"}
    )
    batch.json(code=1)
    for round_key, expected_cost in (("b#2", "$1.50"), ("b#3", "$2.00")):
        client.cancel("b")
        batch.json("--retry", code=1)
        page = client.report(round_key)
        assert f"cost `{expected_cost}`" in page and "25% of the budget" in page, page

    page = client.report("b#2")
    assert page.startswith("# Report: `b`")
    assert list_headings(page) == ["`z` failed", "`a` succeeded"]
    client.exec(["true"], key="b#9")  # no round of the batch
    assert list_headings(client.report("b#9")) == ["`b#9` succeeded"]


def test_parent_without_plan_lists_descendants_and_attempts(client):
    """Release 0.1 stored a batch in this way."""
    client.group("old")
    client.group("old#2")
    for key, parent, program in (
        ("old/a", "old", "false"),
        ("old/a#2", "old#2", "true"),
        ("child", "old", "true"),
        ("grandchild", "child", "false"),
        ("old/unrelated", None, "false"),
    ):
        client.exec([program], key=key, parent=parent)
    page = client.report("old")
    assert list_headings(page) == ["`grandchild` failed", "`a` succeeded", "`child` succeeded"]
    assert "failed**" in page and "2 attempts" in page


def test_report_through_hub(fleet):
    host, program = fleet.add_host(skew_s=-3600), fleet.add_client()
    repository = Repository(host.root)
    options = {"key": "k", "host": "h", "cwd": host.root, "worktree": True}
    program.run("sh echo remote > new.txt", "scripted", **options).check()
    page = program.report("k")
    assert "\n+remote\n" in page and "sh echo remote" in page and "--host=h" in page
    assert repository.list_worktrees()
