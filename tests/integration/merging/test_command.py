"""`corral merge`, `Client.merge` and batches that merge, as their users call them."""

import asyncio
import json
import signal

import pytest

from corral import AsyncClient, CorralError
from tests.integration.workspaces.repository import get_checkout_state


@pytest.fixture
def run_task(client, repo):
    def run_task(name, script, *steps, **options):
        prompt = "\n".join((f"sh {script}", *steps, f"say Finished {name}"))
        return client.run(prompt, "scripted", branch=name, title=f"Task {name}", **options).check()

    return run_task


def write_batch(home, *tasks):
    tables = (
        "[[task]]\n" + "".join(f"{name} = {json.dumps(value)}\n" for name, value in task.items())
        for task in tasks
    )
    path = home.root / "tasks.toml"
    path.write_text('[defaults]\nprovider = "scripted"\nworktree = true\n' + "".join(tables))
    return path


def list_files(repo, branch="main"):
    return set(repo.git("ls-tree", "--name-only", branch).split()) - {
        *(".gitignore", "a.txt", "b.txt", "src")
    }


def test_each_kind_of_name_merges_its_workspace_once(run_task, repo, cli, client):
    first = run_task("one", "touch one")
    run_task("two", "touch two")
    run_task("three", "touch three", key="third")
    arguments = ("merge", "one", first.workspace_id, "Task two", "third", "--key=m", "--json")
    result = cli(*arguments, "--verify=true")
    assert result.code == 0, result
    assert [(merge["branch"], merge["parent"]) for merge in result.json] == [
        (branch, "m") for branch in ("one", "two", "three")
    ]
    assert list_files(repo) == {"one", "two", "three"}
    assert (repo.git("status", "--porcelain"), client.workspace_ls()) == ("", [])

    head = repo.git("rev-parse", "main")
    repeated = cli(*arguments, "--verify=true").json
    assert [merge["merged_commit"] for merge in repeated] == [
        merge["merged_commit"] for merge in result.json
    ]
    assert all(merge["repeated"] for merge in repeated)
    assert cli(*arguments, "--verify=false").code == 4
    assert repo.git("rev-parse", "main") == head


def test_conflict_exits_1_names_the_file_and_blocks_no_other_merge(run_task, repo, cli):
    run_task("left", "echo left >a.txt")
    right = run_task("right", "echo right >a.txt; touch new")
    run_task("other", "touch other")
    first = cli("merge", "left")
    assert (first.code, "unchecked" in first.stderr) == (0, True), first
    state = get_checkout_state(right.cwd)
    result = cli("merge", "right", "other", "--verify=true")
    rows = [line.split()[:2] for line in result.stdout.splitlines()[1:]]
    assert (result.code, rows) == (1, [["right", "merge_conflict"], ["other", "merged"]]), result
    assert "a.txt" in result.stderr
    assert get_checkout_state(right.cwd) == state
    assert list_files(repo) == {"other"}


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ((), "--batch"),
        (("one", "misspelt"), "There is no workspace 'misspelt'"),
        (("one", "--batch=missing"), "No batch with the key 'missing'"),
        (("one", "--attempts=0"), "attempts"),
        (("one", "--into="), "into"),
        (("",), "workspace"),
    ],
)
def test_bad_arguments_merge_nothing(run_task, repo, cli, arguments, expected_text):
    run_task("one", "touch one")
    result = cli("merge", *arguments)
    assert (result.code, expected_text in result.stderr) == (2, True), result
    assert list_files(repo) == set()


def test_running_workspace_is_refused_and_the_others_merge(run_task, repo, client, scripted):
    run_task("one", "touch one")
    client.run("sh touch busy\ngate g", "scripted", branch="busy", key="busy", wait=False)
    scripted.wait_for_gate("g")
    refused, merged = client.merge(["busy", "one"])
    assert (refused.error.code, merged.result) == ("agent_busy", "succeeded")
    scripted.open_gate("g")
    client.wait("busy").check()
    assert list_files(repo) == {"one"}


def test_sigint_during_the_check_cancels_the_merge(run_task, repo, home, gate):
    run_task("one", "touch one")
    process = home.spawn("merge", "one", f"--verify={gate}", "--json")
    gate.wait_until_reached()
    process.send_signal(signal.SIGINT)
    (merge,) = json.loads(process.communicate()[0])
    assert (process.returncode, merge["result"], list_files(repo)) == (130, "canceled", set())


def test_merge_continues_after_its_client_and_the_daemon_are_killed(
    run_task, repo, home, client, gate
):
    run_task("one", "touch one")
    process = home.spawn("merge", "one", f"--verify={gate}", "--key=m")
    gate.wait_until_reached()
    process.kill()
    process.communicate()
    home.kill_daemon()
    gate.open()
    assert client.wait("m/one").check().merged_commit == repo.git("rev-parse", "main")
    assert repo.git("rev-list", "--count", "main") == "2"


def test_batch_merges_only_worktrees_whose_last_task_succeeded(home, repo, cli):
    path = write_batch(
        home,
        {"id": "good", "prompt": "sh touch good", "verify": "test -e good"},
        {"id": "bad", "prompt": "sh touch bad", "verify": "false"},
        {"id": "first", "prompt": "sh touch first", "branch": "shared"},
        {"id": "last", "prompt": "exit 1", "branch": "shared", "after": ["first"]},
    )
    assert f"corral merge --batch={path}" in cli("batch", path).stderr
    result = cli("merge", "--batch", "../tasks.toml", "--json")
    assert (result.code, len(result.json), list_files(repo)) == (0, 1, {"good"}), result
    head = repo.git("rev-parse", "main")
    assert (cli("merge", "--batch", path).code, repo.git("rev-parse", "main")) == (0, head)


def test_tasks_that_pass_alone_and_fail_together_do_not_both_merge(home, repo, client):
    path = write_batch(
        home,
        {"id": "one", "prompt": "sh touch one", "verify": "test ! -e two"},
        {"id": "two", "prompt": "sh touch two", "verify": "test -e two"},
    )
    client.batch(path, key="night")
    merges = client.merge(batch="night")
    assert sorted(merge.result for merge in merges) == ["failed", "succeeded"]
    assert list_files(repo) in ({"one"}, {"two"})


@pytest.mark.parametrize("target", ["main", "release"])
def test_later_task_starts_from_the_merged_result(home, repo, cli, target):
    repo.git("branch", "release")
    path = write_batch(
        home,
        {"id": "one", "prompt": "sh touch one", "merge_into": target},
        {"id": "two", "prompt": "sh cp one two", "merge_into": target, "after": ["one"]},
    )
    for _ in range(2):  # its own merges have moved HEAD, which is no conflict for a rerun
        result = cli("batch", path)
        assert (result.code, result.stdout.count("merged")) == (0, 2), result
    assert list_files(repo, target) == {"one", "two"}


def test_task_after_merges_into_two_branches_needs_a_base(home, repo, cli):
    path = write_batch(
        home,
        {"id": "one", "prompt": "ok", "merge_into": "main"},
        {"id": "two", "prompt": "ok", "merge_into": "release"},
        {"id": "three", "prompt": "ok", "after": ["one", "two"]},
    )
    result = cli("batch", path)
    assert (result.code, "Set its `base`" in result.stderr) == (2, True), result


def test_exec_commits_and_merges(repo, cli):
    assert cli("exec", "--branch=work", "--commit", "--", "touch", "one").code == 0
    assert (list_files(repo, "work"), list_files(repo)) == ({"one"}, set())
    result = cli("exec", "--workspace=work", "--merge-into=main", "--", "touch", "two")
    assert (result.code, "The work is merged" in result.stderr) == (0, True), result
    assert list_files(repo) == {"one", "two"}


def test_exec_exits_1_if_its_merge_fails(repo, cli):
    (repo.path / "corral.toml").write_text('[merge]\nverify = "false"\n')
    result = cli("exec", "--worktree", "--merge-into=main", "--", "touch", "one")
    assert (result.code, list_files(repo)) == (1, set()), result


def test_cancel_after_a_merge_reports_it(run_task, client, cli):
    run_task("one", "touch one")
    commit = client.merge("one", key="m")[0].check().merged_commit
    assert commit[:12] in cli("cancel", "m").stderr
    assert commit[:12] in cli("cancel", "m/one").stderr


def test_async_client_merges_and_rejects_an_unknown_name(run_task, repo, home):
    async def merge(name):
        async with AsyncClient(home=home.path) as client:
            return await client.merge(name, squash=True)

    run_task("one", "touch one")
    with pytest.raises(CorralError, match="no workspace"):
        asyncio.run(merge("two"))
    (operation,) = asyncio.run(merge("one"))
    assert operation.check().merged_commit == repo.git("rev-parse", "main")
