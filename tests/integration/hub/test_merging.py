"""Merging, pushing and removing the worktrees of a host."""

import pytest

from tests.integration.workspaces.repository import IDENTITY, Gate, Repository, run_git
from tests.support.driver import expect_error, get_state
from tests.support.processes import wait_until
from tests.support.usage_steps import format_cost_step, sum_costs


@pytest.fixture
def host(fleet, monkeypatch):
    """A host that allows commands. Its root is the repository `host.repo`."""
    for name, value in IDENTITY.items():
        monkeypatch.setenv(name, value)
    host = fleet.add_host(allow_exec=True)
    host.repo = Repository(host.root)
    return host


def run_task(client, name, *steps, **options):
    prompt = "\n".join((f"sh touch {name}.txt", *steps))
    return client.run(prompt, "scripted", host="h", branch=name, **options).check()


def list_new_files(repo):
    return repo.git("diff", "--name-only", repo.first, "main").split()


def test_workspaces_are_found_merged_and_pruned_from_the_hub(fleet, hub, host):
    run_task(hub, "one")
    run_task(hub, "two", title="Second task")
    run_task(hub, "three", key="third")
    operations = fleet.hub.json("merge", "one", "Second task", "third", "--verify", "true")
    assert list_new_files(host.repo) == ["one.txt", "three.txt", "two.txt"]
    assert {operation["host"] for operation in operations} == {"h"}
    assert host.repo.git("rev-parse", "main") in [item["merged_commit"] for item in operations]
    assert len(fleet.hub.json("workspace", "prune", "--host", "h")) == 3
    assert host.repo.list_refs() == ["main"]


def test_client_merges_only_its_own_workspaces(fleet, hub, host):
    member = fleet.add_client()
    foreign_id = run_task(hub, "foreign").workspace_id
    run_task(member, "own", key="task")
    for call in (member.merge, member.workspace_push, member.workspace_rm):
        assert expect_error(call, foreign_id, host="h").code == "workspace_not_found"
    (operation,) = member.merge("task", key="k")
    assert operation.check().merged_commit == host.repo.git("rev-parse", "main")
    assert host.repo.git("log", "-1", "--format=%(trailers)") == "Corral-Key: task"
    (repeat,) = member.merge("task", key="k")
    assert repeat.repeated and repeat.merged_commit == operation.merged_commit


def test_tasks_of_a_batch_must_pass_each_others_checks(fleet, hub, host):
    (fleet.hub.root / "tasks.toml").write_text(
        'key = "nightly"\n[defaults]\nprovider = "scripted"\nhost = "h"\nworktree = true\n'
        '[[task]]\nid = "one"\nprompt = "sh touch one.txt"\nverify = "test ! -e two.txt"\n'
        '[[task]]\nid = "two"\nprompt = "sh touch two.txt"\nverify = "true"\n'
    )
    fleet.hub.json("batch", "tasks.toml")
    operations = fleet.hub.json("merge", "--batch", "nightly", code=1)
    assert sorted(operation["result"] for operation in operations) == ["failed", "succeeded"]
    assert len(list_new_files(host.repo)) == 1


def test_attempt_on_a_host_is_counted_and_billed(hub, host):
    run_task(hub, "one", f"next sh touch fixed.txt;; {format_cost_step(0.5)}")
    (operation,) = hub.merge("one", verify="test -e fixed.txt", attempts=2)
    assert (operation.check().attempt_count, operation.usage.cost_usd) == (2, 0.5)
    assert list_new_files(host.repo) == ["fixed.txt", "one.txt"]
    assert sum_costs(hub) == 0.5


def test_run_commits_or_merges_on_its_host(hub, host):
    run_task(hub, "one", commit=True, env={"GIT_AUTHOR_NAME": "Remote"})
    assert host.repo.git("log", "--format=%an", "main..one") == "Remote"
    assert run_task(hub, "two", merge_into="main").merged_commit
    assert list_new_files(host.repo) == ["two.txt"]


@pytest.mark.parametrize("is_partitioned", [False, True])
def test_cancel_wins_or_reports_the_merge(fleet, hub, host, tmp_path, is_partitioned):
    gate = Gate(tmp_path / "gate")
    run_task(hub, "one")
    (operation,) = hub.merge("one", verify=str(gate), wait=False)
    gate.wait_until_reached()
    if is_partitioned:
        host.proxy.disconnect()
        assert get_state(hub.cancel(operation.key, wait=False)) == ("pending", None)
        gate.open()
        wait_until(lambda: list_new_files(host.repo), "the merge")
        host.proxy.restore()
        assert hub.wait(operation.key).check().merged_commit == host.repo.git("rev-parse", "main")
    else:
        assert get_state(hub.cancel(operation.key)) == ("settled", "canceled")
        assert not list_new_files(host.repo)


def test_merge_survives_a_crash_of_the_hub_and_the_host(fleet, hub, host, tmp_path):
    gate = Gate(tmp_path / "gate")
    run_task(hub, "one")
    (operation,) = hub.merge("one", verify=str(gate), wait=False)
    gate.wait_until_reached()
    fleet.hub.kill_and_restart()
    host.kill_and_restart()
    gate.open()
    assert hub.wait(operation.key).check().merged_commit == host.repo.git("rev-parse", "main")
    assert host.repo.git("rev-list", "--count", f"{host.repo.first}..main") == "1"


def test_push_and_remove_on_a_host(hub, host, tmp_path):
    host.repo.git("clone", "-q", "--bare", ".", tmp_path / "origin.git")
    host.repo.git("remote", "add", "origin", tmp_path / "origin.git")
    run_task(hub, "one")
    assert expect_error(hub.workspace_rm, "one").code == "workspace_not_merged"
    hub.workspace_push("one").check()
    assert run_git(tmp_path / "origin.git", "diff", "--name-only", "main", "one") == "one.txt"
    hub.workspace_rm("one").check()
    assert not host.repo.list_worktrees()
    assert hub.workspace_inspect("one").status is None


@pytest.mark.parametrize(
    ("grant", "expected_text"),
    [({}, "--allow-exec"), ({"allow_exec": True, "sandbox": True}, "requires its sandbox")],
)
def test_grant_must_allow_merges_and_pushes(fleet, hub, host, grant, expected_text):
    agent_id = run_task(hub, "one").agent_id
    host.client.hub_join(host.token, root=host.root, **grant)
    for command in (
        ["merge", "one"],
        ["workspace", "push", "one"],
        ["send", agent_id, "say hi", "--merge-into", "main"],
    ):
        result = fleet.hub.cli(*command)
        assert result.code and expected_text in result.stderr, result
    if not grant:
        assert "--allow-exec" in expect_error(hub.send, agent_id, "say hi", commit=True).message
    assert host.repo.git("rev-list", "--all") == host.repo.first
