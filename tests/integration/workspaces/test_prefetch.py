"""A batch prepares the worktrees of its next tasks, and leaves none of them behind."""

import pytest

from corral import Batch, Task
from tests.integration.workspaces.repository import commit_files
from tests.integration.workspaces.spares import (
    SetupLog,
    limit_to_spares,
    list_worktree_paths,
    wait_for_spares,
)
from tests.support.processes import is_alive, kill_together, wait_until


@pytest.fixture
def setup_log(repo, tmp_path):
    log = SetupLog(tmp_path / "setup.log")
    repo.configure(setup=log.command)
    return log


@pytest.fixture
def blocked_setup(repo, gate):
    repo.configure(setup=limit_to_spares(gate))
    return gate


def submit_batch(client, *tasks, jobs=1):
    """The task `first` runs until the gate `first` opens."""
    tasks = (Task("first", "gate first"), *tasks)
    batch = Batch(tasks, key="b", jobs=jobs, defaults={"provider": "scripted", "worktree": True})
    client.batch(batch, wait=False)


def submit_parallel_batch(client, *tasks):
    """A spare's `setup` needs `jobs` above 1, so a task without a worktree takes the second job."""
    submit_batch(client, Task("filler", "gate filler", worktree=False), *tasks, jobs=2)


def open_gates(scripted):
    scripted.open_gate("filler")
    scripted.open_gate("first")


def assert_only_tasks_have_worktrees(home, repo, client, *task_ids):
    expected = {client.inspect(f"b/{task_id}").cwd for task_id in task_ids}
    assert list_worktree_paths(home) == set(repo.list_worktrees()) == expected
    assert len(repo.list_refs()) == len(task_ids) + 1


@pytest.mark.parametrize("options", [{}, {"after": "first"}, {"branch": "named"}])
def test_next_task_gets_prepared_worktree(home, repo, client, scripted, setup_log, options):
    submit_parallel_batch(client, Task("next", "sh cat build/head", **options))
    (spare_path,) = wait_for_spares(home, 1)
    open_gates(scripted)
    client.wait("b").check()
    operation = client.inspect("b/next")
    assert (operation.cwd, operation.text.strip()) == (spare_path, repo.first)
    assert operation.branch.startswith(options.get("branch", "corral-next-"))
    assert setup_log.count_runs(spare_path) == 1
    assert_only_tasks_have_worktrees(home, repo, client, "first", "next")


def test_claimed_spare_is_replaced_and_count_stays_within_jobs(
    home, repo, client, scripted, setup_log
):
    names = ("second", "third", "fourth")
    submit_batch(client, *(Task(name, f"gate {name}") for name in names))
    for index, (running, waiting) in enumerate(zip(("first", *names), names, strict=False)):
        scripted.wait_for_gate(running)
        (spare_path,) = wait_for_spares(home, 1)
        assert len(list_worktree_paths(home)) == index + 2
        scripted.open_gate(running)
        scripted.wait_for_gate(waiting)
        assert client.inspect(f"b/{waiting}").cwd == spare_path
    scripted.open_gate("fourth")
    client.wait("b").check()
    assert len(setup_log.list_paths()) == 4


def test_spare_is_set_up_with_environment_of_its_task(home, repo, client, scripted):
    repo.configure(setup='mkdir -p build; echo "$FLAVOR" >build/flavor')
    flavors = ("sweet", "sour")
    submit_parallel_batch(
        client, *(Task(f, "sh cat build/flavor", env={"FLAVOR": f}) for f in flavors)
    )
    wait_for_spares(home, 2)
    open_gates(scripted)
    client.wait("b").check()
    assert tuple(client.inspect(f"b/{name}").text.strip() for name in flavors) == flavors


def test_setup_runs_after_the_dependencies_of_its_task(home, repo, client, scripted, tmp_path):
    artifact = tmp_path / "artifact"
    artifact.write_text("old\n")
    repo.configure(setup=f"mkdir build; cp {artifact} build/artifact")
    submit_batch(
        client,
        Task("producer", f"gate producer\nsh echo new >{artifact}"),
        Task("next", "sh cat build/artifact", after="producer"),
        jobs=2,
    )
    (spare_path,) = wait_for_spares(home, 1)
    scripted.open_gate("producer")
    operation = client.wait("b/next").check()
    assert (operation.cwd, operation.text) == (spare_path, "new\n")


def test_setup_does_not_overlap_a_task_if_max_running_is_one(home, client, scripted, setup_log):
    home.configure({"limits.max_running": 1})
    submit_batch(client, Task("second", "gate first"), Task("last", "ok"), jobs=2)
    scripted.wait_for_gate("first")
    (spare_path,) = wait_for_spares(home, 1)
    assert setup_log.count_runs(spare_path) == 0
    assert len(setup_log.list_paths()) == 1
    scripted.open_gate("first")
    client.wait("b").check()
    assert len(setup_log.list_paths()) == 3


def test_setup_does_not_overlap_a_task_if_jobs_is_one(home, client, scripted, setup_log):
    submit_batch(client, Task("next", "ok"))
    scripted.wait_for_gate("first")
    (spare_path,) = wait_for_spares(home, 1)
    assert setup_log.count_runs(spare_path) == 0
    scripted.open_gate("first")
    assert client.wait("b/next").check().cwd == spare_path
    assert setup_log.count_runs(spare_path) == 1


def test_task_after_a_merge_starts_from_the_merged_commit(home, repo, client, scripted, setup_log):
    submit_batch(
        client,
        Task("merger", "gate merger\nsh echo merged >a.txt", merge_into="main"),
        Task("next", "sh cat a.txt build/head", after="merger"),
        Task("other", "gate other"),
        jobs=2,
    )
    (spare_path,) = wait_for_spares(home, 1)  # for `other`, at the commit before the merge
    scripted.open_gate("merger")
    operation = wait_until(lambda: (op := client.inspect("b/next")).result and op, "`next`")
    merged_commit = repo.git("rev-parse", "main")
    assert (operation.cwd, operation.start_commit) == (spare_path, merged_commit)
    assert operation.text.split() == ["merged", merged_commit]


def test_base_from_gets_uncommitted_work_beside_a_spare(home, client, scripted, setup_log):
    submit_batch(
        client,
        Task("source", "gate source\nsh echo draft >a.txt"),
        Task("next", "sh cat a.txt", base_from="source"),
        Task("other", "sh cat a.txt"),
        jobs=2,
    )
    wait_for_spares(home, 1)
    scripted.open_gate("source")
    scripted.open_gate("first")
    client.wait("b").check()
    assert [client.inspect(f"b/{name}").text for name in ("next", "other")] == ["draft\n", "a\n"]


def test_untrusted_pull_request_gets_no_spare_and_no_setup(
    home, repo, client, scripted, setup_log, tmp_path
):
    repo.git("switch", "-q", "--detach")
    repo.git("update-ref", "refs/pull/7/head", commit_files(repo.path, {"a.txt": "patch\n"}))
    repo.git("switch", "-q", "main")
    repo.git("clone", "-q", "--mirror", ".", tmp_path / "remote.git")
    repo.git("update-ref", "-d", "refs/pull/7/head")
    repo.git("remote", "add", "origin", tmp_path / "remote.git")
    tasks = Task("second", "gate second"), Task("pr", "sh cat a.txt; ls", pr=7), Task("last", "ok")
    submit_batch(client, *tasks, jobs=2)
    (spare_path,) = wait_for_spares(home, 1)
    scripted.open_gate("second")
    scripted.open_gate("first")
    client.wait("b").check()
    operation = client.inspect("b/pr")
    assert operation.cwd not in (spare_path, *setup_log.list_paths())
    assert operation.text.startswith("patch\n")
    assert "build" not in operation.text


def test_sandboxed_task_commits_in_prepared_worktree(home, repo, client, scripted, setup_log):
    home.configure({"sandbox.read": [scripted.command[3]], "sandbox.write": [scripted.command[4]]})
    prompt = f"sh cat build/head; touch {repo.path}/escaped; git commit -qm inside --allow-empty"
    submit_parallel_batch(client, Task("next", prompt, sandbox=True, branch="work"))
    (spare_path,) = wait_for_spares(home, 1)
    open_gates(scripted)
    client.wait("b").check()
    operation = client.inspect("b/next")
    assert (operation.cwd, operation.text.strip()) == (spare_path, repo.first)
    assert repo.git("log", "-1", "--format=%s", "work") == "inside"
    assert not (repo.path / "escaped").exists()


def test_spare_is_removed_if_its_task_never_starts(home, repo, client, scripted, setup_log):
    submit_batch(
        client, Task("failing", "gate failing\nexit 1"), Task("next", "ok", after="failing"), jobs=2
    )
    wait_for_spares(home, 1)
    scripted.open_gate("failing")
    scripted.open_gate("first")
    assert client.wait("b").result == "failed"
    assert_only_tasks_have_worktrees(home, repo, client, "first", "failing")


@pytest.mark.parametrize("command", [("cancel", "b"), ("daemon", "stop")])
@pytest.mark.parametrize("is_daemon_killed", [False, True])
def test_stop_returns_after_setup_of_spare_has_exited(
    home, repo, client, scripted, blocked_setup, command, is_daemon_killed
):
    home.configure({"stop.kill_grace": "60s"})  # `daemon stop` waits that long for a removal
    submit_parallel_batch(client, Task("next", "ok"))
    scripted.wait_for_gate("first")
    blocked_setup.wait_until_reached()
    if is_daemon_killed:
        home.kill_daemon()
        home.json("daemon", "start")
    home.json(*command)
    assert not any(map(is_alive, blocked_setup.list_pids()))
    assert len(list_worktree_paths(home)) == 1
    assert_only_tasks_have_worktrees(home, repo, client, "first")


def test_task_does_not_wait_for_unfinished_spare(home, repo, client, scripted, blocked_setup):
    submit_parallel_batch(client, Task("next", "ok"))
    pid = blocked_setup.wait_until_reached()
    open_gates(scripted)
    client.wait("b").check()
    assert not is_alive(pid)
    assert_only_tasks_have_worktrees(home, repo, client, "first", "next")


@pytest.mark.parametrize("target", ["core", "workspaces", "daemon"])
def test_prefetch_continues_after_sigkill(home, repo, client, scripted, blocked_setup, target):
    submit_parallel_batch(client, Task("next", "ok"))
    scripted.wait_for_gate("first")
    scripted.wait_for_gate("filler")
    blocked_setup.wait_until_reached()
    pids = home.get_daemon_pids()
    kill_together(pids.values() if target == "daemon" else [pids[target]])
    blocked_setup.open()
    home.json("daemon", "start")
    (spare_path,) = wait_for_spares(home, 1)
    open_gates(scripted)
    client.wait("b").check()
    assert client.inspect("b/next").cwd == spare_path
    assert_only_tasks_have_worktrees(home, repo, client, "first", "next")


def test_paused_provider_gets_spare_only_after_it_resumes(home, client, scripted, setup_log):
    client.run("outage limit 600", provider="scripted", key="limited", wait=False)
    wait_until(lambda: client.inspect("limited").retry_at, "the pause")
    submit_batch(client, Task("next", "ok"))
    wait_until(lambda: client.inspect("b/first").retry_at, "the task to wait")
    # Its `setup` would have begun after that of a spare.
    other_path = client.workspace_create(worktree=True).check().cwd
    assert list_worktree_paths(home) == set(setup_log.list_paths()) == {other_path}
    scripted.open_gate("limit")
    client.run("say probe", provider="scripted", outage_timeout=0).check()
    wait_for_spares(home, 1)
