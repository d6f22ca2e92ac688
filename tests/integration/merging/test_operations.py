"""A merge as an operation: its cancel, its limits, its slot and its agent's other prompts."""

import json
import os

import pytest

from corral import CorralError
from tests.integration.workspaces.repository import commit_files, write_files
from tests.support.processes import is_alive, wait_until


def run_task(client, prompt="sh echo work >a.txt", **options):
    return client.run(prompt, "scripted", branch="work", key="task", **options)


def set_project_check(repo, command):
    write_files(repo.path, {"corral.toml": f"[merge]\nverify = {json.dumps(command)}\n"})


def make_failing_check(gate):
    """Return a check that waits at `gate`, and fails until the file `fixed` exists."""
    return f"{gate}; test -e fixed"


@pytest.mark.parametrize("key", ["merge", "merge/work"])
def test_cancel_during_the_swap_reports_the_merge(repo, client, home, gate, key):
    run_task(client).check()
    script = f'if [ "$1" = prepared ] && grep -q refs/heads/main; then {gate}; fi'
    repo.install_hook("reference-transaction", script)
    client.merge(["work"], key="merge", wait=False)
    gate.wait_until_reached()
    cancel = home.spawn("cancel", "--no-wait", key)
    wait_until(lambda: client.inspect("merge/work").fenced, "the fence")
    assert client.inspect("merge/work").result is None
    gate.open()
    output = cancel.communicate()
    operation, tip = client.wait("merge/work"), repo.git("rev-parse", "main")
    assert (operation.result, operation.merged_commit) == ("succeeded", tip)
    assert tip != repo.first and tip[:7] in str(output)
    assert tip in client.cancel("merge").notes[0]


def test_cancel_ends_the_check_and_keeps_the_answer(repo, client, gate):
    set_project_check(repo, str(gate))
    run_task(client, "sh touch new\nsay done", merge_into="main", wait=False)
    pid = gate.wait_until_reached()
    operation = client.cancel("task")
    assert (operation.result, operation.text, is_alive(pid)) == ("canceled", "done", False)
    assert repo.git("rev-parse", "main") == repo.first


def test_waiting_merge_holds_no_slot_and_its_attempt_follows_other_prompts(
    repo, client, home, scripted, gate
):
    home.configure({"limits.max_running": 1})
    set_project_check(repo, make_failing_check(gate))
    run_task(client, merge_into="main", attempts=2, wait=False)
    gate.wait_until_reached()
    assert client.send("task", "say other").text == "other"
    scripted.queue_turn("sh touch fixed")
    gate.open()
    operation = client.wait("task").check()
    assert (operation.attempt_count, operation.worktree_archived) == (2, True)
    assert len(scripted.read_prompts()) == 3
    assert repo.git("log", "-1", "--format=%(trailers:key=Corral-Key,valueonly)") == "task"
    callers = home.path / "state/callers"
    wait_until(lambda: os.listdir(callers) == ["daemon"], "the environments to be deleted")


def test_agent_that_is_stopped_during_the_check_gets_no_attempt(repo, client, scripted, gate):
    run_task(client).check()
    [merge] = client.merge(["work"], verify=make_failing_check(gate), attempts=2, wait=False)
    gate.wait_until_reached()
    client.stop("task")
    gate.open()
    assert client.wait(merge.key).error.code == "verify_failed"
    assert len(scripted.read_prompts()) == 1


def test_repeat_continues_an_attempt_that_an_outage_has_ended(repo, client, scripted):
    run_task(client).check()
    commit_files(repo.path, {"a.txt": "main\n"})
    scripted.queue_turn("say began\noutage limit 86400\nsh echo both >a.txt")
    [failed] = client.merge(["work"], key="merge", attempts=2)
    assert failed.error.code == "agent_rate_limited"
    scripted.open_gate("limit")
    [merged] = client.merge(["work"], key="merge", attempts=2)
    assert merged.check().attempt_count == 2
    assert repo.git("show", "main:a.txt") == "both"


def test_queued_prompts_each_get_their_own_commit(repo, client, scripted):
    run_task(client, "First\ngate g\nsh touch one", commit=True, wait=False)
    scripted.wait_for_gate("g")
    second = client.send("task", "Second\nsh touch two", commit=True, wait=False)
    scripted.open_gate("g")
    assert client.wait(second.key).check().end_commit == repo.git("rev-parse", "work")
    log = repo.git("log", "--format=%s", "--name-only", "main..work")
    assert log.split() == ["Second", "two", "First", "one"]


def test_own_check_is_the_latest_and_outlasts_later_prompts(repo, client):
    run_task(client, verify="true").check()
    client.send("task", "sh touch needed", verify="test -e needed").check()
    client.send("task", "sh rm needed").check()
    [operation] = client.merge(["work"])
    assert "test -e needed" in operation.error.message


def test_title_names_an_active_workspace_before_an_archived_one(repo, client):
    client.run("say old", "scripted", worktree=True, title="Title", archive=True).check()
    expected_id = run_task(client, title="Title").workspace_id
    assert client.workspace_diff("Title").workspace_id == expected_id
    client.run("say new", "scripted", worktree=True, title="Title").check()
    with pytest.raises(CorralError, match="several workspaces"):
        client.workspace_diff("Title")


@pytest.mark.parametrize(
    ("options", "expected_text"), [({}, "--worktree"), ({"worktree": True, "keep": True}, "--keep")]
)
def test_commit_is_refused_before_the_turn(repo, client, scripted, options, expected_text):
    with pytest.raises(CorralError, match=expected_text):
        client.run("say done", "scripted", commit=True, **options)
    assert scripted.read_prompts() == []
