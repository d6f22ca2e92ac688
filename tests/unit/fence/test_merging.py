"""The steps that commit, merge and push: their order, the swap grant, and further attempts."""

import pytest
from msgspec.structs import replace

from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.requests import Cancel, Merge, PushWorkspace, RemoveWorkspace, Wait
from corral.protocol.api.results import Usage, Workspace
from corral.protocol.messages.admission import Admitted, EnterQueue, LeaveQueue, QueueEntered
from corral.protocol.messages.base import Tick
from corral.protocol.messages.instructions import (
    Abort,
    ArchiveWorkspace,
    CommitWorkspace,
    DeleteWorkspace,
    DescendantSettled,
    ExecuteTask,
    Finished,
    MergeChangeset,
    RequestSwap,
    SwapDecided,
    UsageUpdated,
)
from corral.protocol.messages.journal import Recover, Save, Stale
from corral.protocol.storage.records import (
    COMPLETION_BY_REASON,
    SUCCESS,
    Changeset,
    Completion,
    Halt,
    OperationRecord,
    Sandbox,
    SandboxCeiling,
    WorkSummary,
)
from tests.unit.fence.fence_driver import (
    AGENT,
    ANSWER,
    DISK_FULL,
    KEY,
    PROMPT,
    START_TIME,
    FenceDriver,
    list_replies,
    list_statuses,
    list_types,
)

WORKSPACE = Workspace(id="0123", cwd="/worktrees/0123", branch="topic", status="active")
WORKTREE_AGENT = replace(AGENT, workspace_id=WORKSPACE.id, cwd=WORKSPACE.cwd, branch="topic")
WORK = WorkSummary("task", "Fix the parser", "prompt", "Fixed.", "own-check")
CHANGESET = Changeset(WORKSPACE.id, "/repo/.git", "/repo", "main", "base", "head")
MERGE = Merge(KEY, "topic")
CONFLICT = Completion("failed", ErrorInfo(ErrorCode.MERGE_CONFLICT, "a.py"), feedback="a.py")
CHECK_FAILED = Completion("failed", ErrorInfo(ErrorCode.VERIFY_FAILED, "No."), feedback="output")


@pytest.fixture
def driver():
    return FenceDriver()


def submit_request(driver, request, agent=WORKTREE_AGENT, deadline=None, **loaded):
    """Step a workspace request up to its Save or its rejection."""
    driver.send_request(request, deadline=deadline)
    driver.complete_load(**{"workspace": WORKSPACE} | loaded)
    return driver.complete_load(work=WORK, agent=agent)


def start_merge(driver, request=MERGE, changeset=CHANGESET, **fields):
    """Step a Merge until it is in the merge queue, and return its MergeChangeset."""
    submit_request(driver, request, **fields)
    driver.complete_save()
    driver.finish_step(SUCCESS)
    return driver.finish_step(SUCCESS, changeset=changeset)[0].task


def start_turn(driver, request):
    driver.send_request(request)
    driver.complete_load(agent=WORKTREE_AGENT)
    driver.complete_load(work=WORK)
    driver.send_event(QueueEntered(True))
    task = driver.complete_save()[0].task
    if request.merge_into:
        assert task.merge_target == request.merge_into
        return driver.finish_step(SUCCESS)[0].task
    return task


def request_swap(driver, commit="new"):
    return driver.send_event(RequestSwap("queue", 1, commit))


def fail_merge(driver, failure, agent=WORKTREE_AGENT):
    """Report a failure that an attempt may follow, and return the messages after its commit."""
    driver.send_event(Finished(driver.stored_record.current_phase.number, "merge", failure))
    driver.complete_load(agent=agent)
    return driver.complete_save()


def start_attempt(driver, failure):
    """Step a merge that is in the queue to its step "hand_back"."""
    fail_merge(driver, failure)
    driver.complete_load(agent=WORKTREE_AGENT)
    driver.send_event(QueueEntered(True))
    driver.complete_load()
    driver.complete_save()
    driver.finish_step(SUCCESS)


def get_operation(messages):
    [reply] = list_replies(messages)
    return reply.operation


def test_merge_is_archived_before_its_success_is_reported(driver):
    start_merge(driver)
    [instruction] = driver.finish_step(SUCCESS, merged_commit="new")
    assert isinstance(instruction.task, ArchiveWorkspace)
    assert (instruction.task.merged, instruction.task.agent_id) == (CHANGESET, None)
    operation = get_operation(driver.finish_step(SUCCESS, worktree_archived=True))
    assert (operation.result, operation.merged_commit) == ("succeeded", "new")


@pytest.mark.parametrize(
    ("verify", "project_check", "expected"),
    [
        ("given", "project", ("given", None)),
        (None, "project", ("project", None)),
        (None, None, ("own-check", "group")),
    ],
)
def test_check_precedence(driver, verify, project_check, expected):
    changeset = replace(CHANGESET, project_check=project_check)
    task = start_merge(driver, replace(MERGE, verify=verify), changeset, lineage=("group",))
    assert (task.check, task.check_scope) == expected


def test_grant_is_committed_before_it_is_sent(driver):
    start_merge(driver)
    assert list_types(request_swap(driver)) == [Save]
    assert driver.complete_save() == [SwapDecided(KEY, 1, "new", True)]


def test_grant_that_cannot_be_stored_is_not_sent(driver):
    start_merge(driver)
    request_swap(driver)
    assert driver.send_event(DISK_FULL) == []
    driver.now = driver.timer_at
    assert list_types(driver.send_event(Tick())) == [ExecuteTask]


def test_cancel_before_the_grant_wins(driver):
    start_merge(driver)
    driver.send_request(Cancel(KEY))
    assert list_types(driver.complete_save()) == [Abort]
    assert request_swap(driver) == [SwapDecided(KEY, 1, "new", False)]
    assert list_statuses(driver.finish_step(CONFLICT)) == [("settled", "canceled")] * 2


def test_cancel_of_an_ancestor_wins_before_its_notice_arrives(driver):
    start_merge(driver)
    request_swap(driver)
    driver.send_event(Stale())
    driver.complete_load(inherited_fence="parent")
    assert driver.complete_save()[-1] == SwapDecided(KEY, 1, "new", False)


def test_expired_deadline_refuses_the_grant(driver):
    start_merge(driver, deadline=START_TIME + 5)
    driver.now += 5
    request_swap(driver)
    assert driver.complete_save()[-1] == SwapDecided(KEY, 1, "new", False)
    messages = driver.finish_step(COMPLETION_BY_REASON["cancel"])
    assert list_statuses(messages) == [("settled", "timed_out")]


def test_settled_key_refuses_a_late_request(driver):
    start_merge(driver)
    driver.finish_step(CONFLICT)
    request_swap(driver)
    assert driver.complete_load() == [SwapDecided(KEY, 1, "new", False)]


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("is_merged", [True, False])
def test_cancel_after_the_grant_waits_for_the_outcome_even_after_a_restart(driver, wait, is_merged):
    start_merge(driver)
    request_swap(driver)
    driver.complete_save()
    driver.restart_fence()
    driver.send_request(Cancel(KEY, wait=wait))
    driver.complete_load()
    assert list_types(driver.complete_save()) == [Abort]
    driver.now += 60
    assert driver.send_event(Tick()) == []
    if is_merged:
        operation = get_operation(driver.finish_step(SUCCESS, merged_commit="new"))
        assert (operation.result, operation.merged_commit) == ("succeeded", "new")
    else:
        assert request_swap(driver, "rebuilt") == [SwapDecided(KEY, 1, "rebuilt", False)]
        assert get_operation(driver.finish_step(CONFLICT)).result == "canceled"


def test_cancel_of_a_parent_waits_for_its_childs_swap_and_reports_the_merge(driver):
    driver.send_request(Cancel(KEY, wait=False))
    driver.complete_load()
    saved = {"descendants": {"child": "working"}, "descendant_merges": {"child": None}}
    assert list_replies(driver.complete_save(**saved)) == []
    driver.now += 60
    assert driver.send_event(Tick()) == []
    operation = get_operation(driver.send_event(DescendantSettled("child", False, "new")))
    assert operation.notes == ("Its child 'child' had already merged, as new.",)


def test_turn_that_merges_ends_its_process_and_frees_its_slot_after_the_commit(driver):
    assert not start_turn(driver, replace(PROMPT, merge_into="main")).keep
    [instruction] = driver.finish_step()
    assert isinstance(instruction.task, CommitWorkspace)
    assert instruction.task.message == "fix it\n\nfixed\n\nCorral-Key: key\n"
    assert (instruction.task.moves_branch, instruction.task.target) == (False, "main")
    messages = driver.finish_step(SUCCESS, changeset=CHANGESET)
    assert isinstance(messages[0].task, MergeChangeset)
    assert LeaveQueue(KEY) in messages
    driver.restart_fence()
    driver.send_event(Recover())
    assert list_types(driver.complete_load()) == [ExecuteTask]


def test_failed_merge_keeps_the_answer_and_usage_of_its_turn(driver):
    start_turn(driver, replace(PROMPT, merge_into="main"))
    driver.finish_step(replace(ANSWER, usage=Usage(3, 4), exit_code=0))
    assert driver.send_event(UsageUpdated(1, Usage(3, 4))) == []  # a late duplicate
    driver.finish_step(SUCCESS, changeset=CHANGESET)
    operation = get_operation(driver.finish_step(CONFLICT))
    assert (operation.result, operation.error) == ("failed", CONFLICT.error)
    assert (operation.text, operation.usage, operation.exit_code) == ("fixed", Usage(3, 4), 0)
    assert (operation.delivered, operation.attempt_count) == (True, 1)


def test_cancel_that_follows_the_last_commit_keeps_the_success(driver):
    start_turn(driver, replace(PROMPT, commit=True))
    driver.finish_step()
    driver.send_request(Cancel(KEY))
    driver.complete_save()
    messages = driver.finish_step(SUCCESS, changeset=CHANGESET)
    assert list_statuses(messages) == [("settled", "succeeded")] * 2


def test_cancel_that_aborts_the_commit_ends_the_process_that_the_turn_left_idle(driver):
    start_turn(driver, replace(PROMPT, commit=True))
    driver.finish_step(left_idle=True)
    driver.send_request(Cancel(KEY))
    driver.complete_save()
    driver.finish_step(COMPLETION_BY_REASON["cancel"])
    assert driver.stored_record.current_phase.kind == "release"


def test_failed_turn_commits_nothing(driver):
    start_turn(driver, replace(PROMPT, merge_into="main"))
    messages = driver.finish_step(replace(CHECK_FAILED, delivered=True))
    assert ExecuteTask not in list_types(messages)
    assert list_statuses(messages) == [("settled", "failed")]


def test_attempt_waits_for_admission_under_a_new_number(driver):
    start_merge(driver, replace(MERGE, attempts=2))
    fail_merge(driver, CONFLICT)
    [entry] = driver.complete_load(agent=WORKTREE_AGENT)
    assert isinstance(entry, EnterQueue) and entry.number > 1
    driver.send_event(QueueEntered(False))
    assert driver.complete_save() == []
    assert driver.send_event(Finished(1, "merge", CONFLICT)) == []  # a duplicate
    driver.send_event(Admitted(entry.number))
    driver.complete_load(agent=WORKTREE_AGENT)
    driver.complete_load()
    driver.complete_save()
    steps = driver.stored_record.current_phase.steps
    assert steps == ("open", "hand_back", "turn", "commit", "merge")


@pytest.mark.parametrize(("failure", "ending"), [(CONFLICT, "markers"), (CHECK_FAILED, "output")])
def test_attempt_has_the_agents_permissions_and_is_the_last(driver, failure, ending):
    start_merge(driver, replace(MERGE, attempts=2, verify="make"))
    start_attempt(driver, failure)
    turn = driver.finish_step(replace(SUCCESS, feedback="markers"))[0].task
    assert "main" in turn.prompt and turn.prompt.endswith(ending)
    assert (turn.permissions, turn.verify, turn.keep) == (AGENT.permissions, None, False)
    assert driver.finish_step()[0].task.message.startswith("Fix the parser\n\nFixed.\n")
    driver.finish_step(SUCCESS, changeset=CHANGESET)
    operation = get_operation(driver.finish_step(failure))
    assert (operation.error, operation.attempt_count) == (failure.error, 2)


def test_attempt_that_fails_before_its_commit_frees_its_slot(driver):
    start_merge(driver, replace(MERGE, attempts=2))
    start_attempt(driver, CONFLICT)
    assert LeaveQueue(KEY) in driver.finish_step(replace(CONFLICT, feedback=None))


def test_hand_back_that_leaves_no_conflict_needs_no_turn(driver):
    start_merge(driver, replace(MERGE, attempts=2))
    start_attempt(driver, CONFLICT)
    assert isinstance(driver.finish_step(SUCCESS)[0].task, CommitWorkspace)


def test_check_that_could_not_start_uses_no_attempt(driver):
    start_merge(driver, replace(MERGE, attempts=2))
    messages = driver.finish_step(replace(CHECK_FAILED, feedback=None))
    assert list_statuses(messages) == [("settled", "failed")]


def test_agent_that_was_stopped_meanwhile_gets_no_attempt(driver):
    start_merge(driver, replace(MERGE, attempts=2))
    stopped_agent = replace(WORKTREE_AGENT, latest_halt=Halt("stop", START_TIME + 1))
    operation = get_operation(fail_merge(driver, CONFLICT, stopped_agent))
    assert operation.error == CONFLICT.error and "stopped" in operation.notes[0]


def test_attempts_without_an_agent_fail_with_the_conflict(driver):
    start_merge(driver, replace(MERGE, attempts=2), agent=None)
    operation = get_operation(driver.finish_step(CONFLICT))
    assert operation.error == CONFLICT.error and "no agent" in operation.notes[0]


def test_push_commits_on_the_branch_and_reports_the_url(driver):
    submit_request(driver, PushWorkspace(KEY, "topic", open_pr=True))
    driver.complete_save()
    assert driver.finish_step(SUCCESS)[0].task.moves_branch
    push = driver.finish_step(SUCCESS, changeset=CHANGESET)[0].task
    assert (push.open_pr, push.title) == (True, WORK.title)
    assert get_operation(driver.finish_step(replace(SUCCESS, text="url"))).text == "url"


def test_repeat_of_a_removal_gets_its_result_although_the_workspace_is_gone(driver):
    request = RemoveWorkspace(KEY, "topic", force=True)
    driver.send_request(request)
    driver.complete_load(workspace=WORKSPACE)
    assert driver.complete_save()[0].task == DeleteWorkspace(caller="call-1", force=True)
    driver.finish_step(SUCCESS)
    driver.send_request(request)
    messages = driver.complete_load(missing=ErrorInfo(ErrorCode.WORKSPACE_NOT_FOUND, "Gone."))
    assert list_statuses(messages) == [("settled", "succeeded")]


def test_key_conflicts_with_another_target(driver):
    start_merge(driver)
    driver.send_request(replace(MERGE, into="release"))
    [reply] = list_replies(driver.complete_load(workspace=WORKSPACE))
    assert reply.error.code == ErrorCode.KEY_CONFLICT


def test_plain_directory_is_refused(driver):
    directory = Workspace(id="4567", cwd="/repo", status="active")
    [reply] = list_replies(submit_request(driver, MERGE, workspace=directory))
    assert reply.error.code == ErrorCode.INVALID_REQUEST and "--worktree" in reply.error.message
    driver.send_request(Wait(KEY))
    assert list_replies(driver.complete_load())[0].error.code == ErrorCode.KEY_NOT_FOUND


@pytest.mark.parametrize("work", [replace(MERGE, attempts=2), PushWorkspace(KEY, "topic")])
def test_child_of_sandboxed_work_cannot_merge_or_push(driver, work):
    parent = OperationRecord("parent", sandbox_ceiling=SandboxCeiling(Sandbox(), WORKSPACE.cwd))
    agent = replace(WORKTREE_AGENT, sandbox=Sandbox())
    [reply] = list_replies(submit_request(driver, work, agent, parent=parent))
    assert reply.error.code == ErrorCode.FORBIDDEN
