"""The table, the report and `merge --batch` agree after corrections, merges and removals."""

from tests.integration.report.pages import list_headings
from tests.integration.workspaces.conftest import _isolate_git_settings, repo  # noqa: F401


def build_task(name, **options):
    return {"prompt": f"sh echo text >{name}.txt", "worktree": True, **options}


def test_merge_of_a_chain_leaves_nothing_to_suggest(repo, batch, cli):  # noqa: F811
    batch.write(first=build_task("first"), second={"prompt": "say fine", "base_from": "first"})
    assert "merge --batch" in batch.cli().stderr
    assert cli("merge", "--batch=b").code == 0
    notes = cli("wait", "b").stderr
    assert "2 merged." in notes and "merge --batch" not in notes


def test_removed_worktrees_are_skipped_and_stay_merged(repo, batch, client):  # noqa: F811
    batch.write(kept=build_task("kept"), discarded=build_task("discarded"))
    discarded_id = batch.json()[1]["workspace_id"]
    client.workspace_rm(discarded_id, force=True).check()
    (merge,) = client.merge([], batch="b", key="m")
    assert repo.git("rev-parse", "main") == merge.merged_commit
    assert [item.merged_commit for item in client.merge([], batch="b")] == [None]
    assert client.workspace_prune()

    assert client.merge([], batch="b") == []
    (repeat,) = client.merge([], batch="b", key="m")
    assert repeat.merged_commit == merge.merged_commit
    page = client.report("b")
    assert list_headings(page)[0] == "`kept` merged" and merge.merged_commit[:12] in page


def test_task_after_a_late_correction_advises_a_rerun(batch, client, cli):
    advice = "To start it, run"
    batch.write(
        first={"prompt": "say no", "verify": "test -e fixed"},
        second={"prompt": "say two", "after": "first"},
        third={"prompt": "say three", "after": "second"},
    )
    assert advice not in batch.cli().stderr + client.report("b")
    client.send("first", "sh touch fixed").check()
    notes = cli("wait", "b").stderr
    assert "second: The tasks before it have since succeeded." in notes
    assert "third: It comes after 'second'" in notes
    page = client.report("b")
    assert list_headings(page)[0] == "`second` not started" and advice in page


def test_path_of_the_file_inspects_and_cancels_its_batch(home, client, scripted):
    path = home.work / "tasks.toml"
    path.write_text('[[task]]\nid = "a"\nprovider = "scripted"\nprompt = "gate turn"\n')
    home.json("batch", path.name, "--detach")
    scripted.wait_for_gate("turn")
    assert home.json("inspect", path.name)["outcome"] == "pending"
    assert home.cli("cancel", path.name).code == 0
    assert client.inspect(f"{path.resolve()}/a").result == "canceled"
