"""--require-changes in a checkout that others write: only the agent's own changes count."""

import json

import pytest

from tests.integration.workspaces.conftest import _isolate_git_settings  # noqa: F401
from tests.integration.workspaces.repository import Repository
from tests.support.driver import Driver
from tests.support.processes import wait_until

COMMAND_STEP = "tool run the tests"


def format_edit_step(path, status="completed"):
    call = {"toolCallId": path, "kind": "edit", "locations": [{"path": path}], "status": status}
    return f"update {json.dumps({'sessionUpdate': 'tool_call', 'title': 'Edit', **call})}"


@pytest.fixture
def checkout(home):
    Repository(home.work)
    return home.work


@pytest.fixture
def start_turn(client, checkout, scripted):
    """Run `steps` under --require-changes, and return a function that ends the turn."""

    def start_turn(*steps):
        prompt = "\n".join((*steps, "gate turn", "say done"))
        client.run(prompt, "scripted", key="k", cwd=checkout, require_changes=True, wait=False)
        scripted.wait_for_gate("turn")
        return end_turn

    def end_turn():
        scripted.open_gate("turn")
        return client.wait("k")

    return start_turn


def assert_unattributed(operation):
    assert operation.error.code == "no_changes"
    assert "another turn or a merge" in operation.error.message


def test_changes_of_a_finished_turn_do_not_count_after_a_crash(
    client, checkout, scripted, start_turn
):
    end_turn = start_turn(COMMAND_STEP)
    agent_id = client.run("tool write\nsh touch other", "scripted", cwd=checkout).check().agent_id
    client.send(agent_id, "say a later turn that only reads").check()
    Driver(client, scripted).kill_daemon()
    assert_unattributed(end_turn())


def test_changes_of_a_running_command_do_not_count(client, checkout, start_turn):
    (directory := checkout / "subdirectory").mkdir()
    client.exec(["sleep", "600"], key="other", cwd=directory, wait=False)
    wait_until(lambda: any(agent.pids for agent in client.ls()), "the start of the command")
    end_turn = start_turn(COMMAND_STEP)
    (directory / "other").touch()
    assert_unattributed(end_turn())
    client.cancel("other")


def test_changes_of_a_merge_do_not_count(client, checkout, start_turn):
    end_turn = start_turn(COMMAND_STEP)
    client.exec(["touch", "other"], cwd=checkout, worktree=True, merge_into="main").check()
    assert (checkout / "other").exists()
    assert_unattributed(end_turn())


def test_own_edit_counts_beside_another_turn(client, checkout, start_turn):
    end_turn = start_turn(COMMAND_STEP, "sh touch own", format_edit_step("own"))
    client.exec(["touch", "other"], cwd=checkout).check()
    end_turn().check()


def test_turns_that_cannot_have_written_the_changes_are_ignored(client, checkout, start_turn):
    client.exec(["touch", "earlier"], cwd=checkout).check()
    end_turn = start_turn(COMMAND_STEP)
    client.run("say a turn that only reads", "scripted", cwd=checkout).check()
    client.exec(["touch", "elsewhere"], cwd=checkout, worktree=True).check()
    client.exec(["touch", "delegated"], cwd=checkout, parent="k").check()
    end_turn().check()


@pytest.mark.parametrize(("path", "status"), [("unchanged", "completed"), ("other", "failed")])
def test_edit_by_a_user_does_not_count_beside_ineffective_edits(checkout, start_turn, path, status):
    end_turn = start_turn(format_edit_step(path, status))
    (checkout / "other").touch()
    assert "called no tool that wrote" in end_turn().error.message


def test_edit_without_a_result_may_have_been_applied(start_turn):
    start_turn(format_edit_step("own", "in_progress"), "sh touch own")().check()
