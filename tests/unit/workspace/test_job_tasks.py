"""The tasks that commit a worktree, hand it back or archive it after a merge."""

import pytest
from msgspec.structs import replace

from corral.actors.workspace.jobs import interface
from corral.protocol.api.errors import ErrorCode
from corral.protocol.messages import keepers
from corral.protocol.messages.base import Tick
from corral.protocol.messages.instructions import (
    Abort,
    ArchiveWorkspace,
    CommitWorkspace,
    HandBackChangeset,
)
from corral.protocol.messages.workspaces import (
    IdleAgentStopped,
    SaveWorkspace,
    StopIdleAgent,
    WorkspaceAgent,
)
from corral.protocol.storage.records import SUCCESS, Changeset
from tests.unit.workspace.test_machine import CANCELED, ERROR, Driver, make_instruction, make_record

CHANGESET = Changeset("w", "/repo/.git", "/repo", "main", "base", "head")
COMMIT = make_instruction(2, CommitWorkspace, message="Subject", moves_branch=False)
HAND_BACK = make_instruction(3, HandBackChangeset, changeset=CHANGESET)
FINISH = make_instruction(4, ArchiveWorkspace, merged=CHANGESET, merged_commit="merged")
IDLE_AGENT, BUSY_AGENT = WorkspaceAgent("a", False, False), WorkspaceAgent("a", False, True)


def make_driver(*agents):
    return Driver(make_record(target="main"), agents)


def confirm_stop(driver, request, **fields):
    driver.step(IdleAgentStopped("a", request.revision, **fields))


def test_commit_waits_for_its_agents_through_a_crash_and_repeats_its_receipt():
    driver = make_driver(IDLE_AGENT)
    stale_request = driver.step(COMMIT, stop_at=StopIdleAgent)
    driver.restart()
    request = driver.step(COMMIT, stop_at=StopIdleAgent)
    assert driver.step(Tick(), stop_at=StopIdleAgent) == request
    confirm_stop(driver, stale_request)
    assert driver.commands == []
    confirm_stop(driver, request)
    driver.kill_job()
    driver.finish_job(interface.CommitResult(base="base", head="head"))
    driver.step(COMMIT)
    assert [receipt.changeset for receipt in driver.receipts] == [CHANGESET] * 2
    assert (len(driver.commands), driver.get_state()) == (2, ("active", None))


@pytest.mark.parametrize(
    ("fields", "code"), [({"is_busy": True}, ErrorCode.AGENT_BUSY), ({"error": ERROR}, ERROR.code)]
)
def test_commit_fails_unless_each_agent_has_stopped(fields, code):
    driver = make_driver(IDLE_AGENT)
    confirm_stop(driver, driver.step(COMMIT, stop_at=StopIdleAgent), **fields)
    assert (driver.receipts[0].completion.error.code, driver.commands) == (code, [])


def test_only_the_agent_of_the_same_phase_may_be_busy():
    driver = make_driver(BUSY_AGENT)
    driver.step(COMMIT)
    assert driver.receipts[0].completion.error.code == ErrorCode.AGENT_BUSY
    own_commit = replace(COMMIT, number=3, task=replace(COMMIT.task, agent_id="a"))
    assert driver.step(own_commit, stop_at=StopIdleAgent)


def test_abort_terminates_a_commit_but_no_hand_back():
    driver = make_driver()
    driver.step(COMMIT)
    assert driver.step(Abort(COMMIT, "cancel"), stop_at=keepers.Terminate)
    driver.kill_job()
    assert (driver.list_completions(), driver.receipts[0].changeset) == ([CANCELED], None)
    driver.step(HAND_BACK)
    assert not driver.step(Abort(HAND_BACK, "cancel"), stop_at=keepers.Terminate)


def test_archive_after_a_merge_continues_after_a_crash():
    driver = make_driver()
    driver.step(FINISH)
    driver.record = driver.finish_job(stop_at=SaveWorkspace).record
    driver.restart()
    driver.step(FINISH)
    assert driver.get_state() == ("archiving", "pack")


@pytest.mark.parametrize("cause", ["newer changes", "new turn"])
def test_merge_is_recorded_even_if_the_worktree_is_kept(cause):
    driver = make_driver()
    driver.step(FINISH)
    driver.agents = (BUSY_AGENT,)
    driver.finish_job(error=ERROR if cause == "newer changes" else None)
    assert (driver.list_completions(), driver.get_state()) == ([SUCCESS], ("active", None))
    assert "kept" in driver.receipts[0].notes[0]
    assert driver.record.checkout.merged_commit == "merged"
