import msgspec
import pytest
from msgspec.structs import replace

from corral.actors.fence import phases
from corral.actors.fence.context import STORAGE_RETRY_S
from corral.actors.fence.machine import Fence
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.requests import (
    Cancel,
    Control,
    CreateWorkspace,
    Inspect,
    Limits,
    Renew,
    Resolve,
    Run,
    Wait,
    Worktree,
)
from corral.protocol.api.results import Operation, Usage
from corral.protocol.messages.admission import (
    Admitted,
    Block,
    Circuit,
    EnterQueue,
    Flushed,
    LeaveQueue,
    QueueEntered,
)
from corral.protocol.messages.base import PeerUp, Tick
from corral.protocol.messages.calls import ClientResponse
from corral.protocol.messages.hub import Forget, Relay, Relayed
from corral.protocol.messages.instructions import (
    Abort,
    CancelDescendant,
    DescendantSettled,
    ExecuteTask,
    Finished,
    Follow,
    Followed,
    OpenWorkspace,
    Progress,
    RollBackWorkspace,
    Steer,
    StopTask,
    UsageUpdated,
)
from corral.protocol.messages.journal import (
    AddClaim,
    Claim,
    DropClaim,
    Load,
    Recover,
    RemoveAgent,
    Save,
    Stale,
)
from corral.protocol.storage.records import (
    COMPLETION_BY_REASON,
    SUCCESS,
    AgentRecord,
    Completion,
    Location,
    Phase,
    make_failure,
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

RUN = Run(KEY, "fix it", "scripted", "/repo")
CANCELED = COMPLETION_BY_REASON["cancel"]
LAUNCH_FAILURE = make_failure(ErrorCode.COMMAND_NOT_FOUND, "The command was not found.")


@pytest.fixture
def driver():
    return FenceDriver()


# Commit before act


def test_turn_is_dispatched_only_after_intent_commit(driver):
    assert list_types(driver.send_request(PROMPT)) == [Load]
    assert list_types(driver.complete_load(agent=AGENT)) == [EnterQueue]
    assert list_types(driver.send_event(QueueEntered(True))) == [Save]
    [instruction] = driver.complete_save()
    assert (type(instruction), instruction.task.prompt) == (ExecuteTask, "fix it")


def test_result_is_returned_only_after_its_commit(driver):
    driver.start_turn()
    [save] = driver.send_event(Finished(1, "turn", ANSWER))
    assert save.record.phases[0].request is None  # the prompt is not kept
    messages = driver.complete_save()
    assert list_types(messages) == [LeaveQueue, ClientResponse]
    assert list_statuses(messages) == [("settled", "succeeded")]


def test_inspect_and_wait_during_save_are_answered_from_committed_record(driver):
    driver.start_turn(replace(PROMPT, wait=False))
    driver.send_event(Finished(1, "turn", ANSWER))
    assert driver.send_request(Inspect(KEY)) == driver.send_request(Wait(KEY)) == []
    assert list_statuses(driver.complete_save()) == [("settled", "succeeded")] * 2


def test_snapshot_is_refused_during_save_and_restores_after_it(driver):
    driver.submit_prompt()
    assert not driver.fence.can_snapshot()
    driver.complete_save()
    assert driver.fence.can_snapshot()
    driver.fence = msgspec.json.decode(msgspec.json.encode(driver.fence), type=Fence)
    assert list_statuses(driver.finish_step()) == [("settled", "succeeded")]


def test_request_options_reach_turn_by_field_name(driver):
    request = replace(PROMPT, verify="make test", wake_context="{}", expand_prompt=True)
    turn = driver.start_turn(request).task
    assert (turn.verify, turn.wake_context, turn.expand_prompt) == ("make test", "{}", True)
    assert turn.agent == AGENT  # not the name in `request.agent`


def test_transition_outside_stage_table_raises():
    with pytest.raises(AssertionError, match="done -> working"):
        phases.set_stage(Phase("send", AGENT, stage="done"), "working")


# Cancel


def test_cancel_before_request_prevents_dispatch(driver):
    driver.send_request(Cancel(KEY))
    assert list_types(driver.complete_load()) == [Save]
    assert list_statuses(driver.complete_save()) == [("settled", "canceled")]
    driver.send_request(PROMPT)
    messages = driver.complete_load(agent=AGENT)
    assert list_types(messages) == [ClientResponse]
    assert list_statuses(messages) == [("settled", "canceled")]


def test_cancel_during_intent_commit_is_acknowledged_only_after_its_own_commit(driver):
    driver.submit_prompt()
    assert driver.send_request(Cancel(KEY, wait=False)) == []
    assert list_types(driver.complete_save()) == [ExecuteTask, Save]
    messages = driver.complete_save()
    assert list_types(messages) == [Abort, ClientResponse]
    assert list_statuses(messages) == [("pending", "canceled")]


def test_cancel_of_queued_prompt_wins_over_concurrent_admission(driver):
    driver.submit_prompt(is_admitted=False)
    assert driver.complete_save() == []
    driver.send_request(Cancel(KEY))
    assert driver.send_event(Admitted(1)) == []
    assert list_types(driver.complete_save()) == [Save]
    assert list_types(driver.complete_save()) == [LeaveQueue, ClientResponse, ClientResponse]


def test_success_reported_after_fence_commit_is_canceled(driver):
    instruction = driver.start_turn()
    assert list_types(driver.send_request(Cancel(KEY))) == [Save]
    assert driver.complete_save() == [Abort(instruction, "cancel")]
    assert list_statuses(driver.finish_step(ANSWER)) == [("settled", "canceled")] * 2


def test_cancel_after_turn_is_decided_keeps_its_result(driver):
    driver.start_turn()
    driver.send_event(Progress(1, ANSWER))
    driver.send_request(Cancel(KEY))
    driver.complete_save()
    assert list_statuses(driver.finish_step(ANSWER)) == [("settled", "succeeded")] * 2


def test_forced_cancel_escalates_earlier_abort_without_commit(driver):
    instruction = driver.start_turn()
    driver.send_request(Cancel(KEY))
    driver.complete_save()
    assert driver.send_request(Cancel(KEY, force=True)) == [Abort(instruction, "cancel", True)]


def test_unconfirmed_stop_returns_pending_after_grace_periods(driver):
    driver.start_turn()
    driver.send_request(Cancel(KEY))
    driver.complete_save()
    driver.now = driver.timer_at
    assert driver.now == pytest.approx(START_TIME + driver.stored_record.grace_periods.total_s + 1)
    assert list_statuses(driver.send_event(Tick())) == [("pending", "canceled")] * 2


def test_cancel_after_completion_releases_idle_process(driver):
    driver.start_turn()
    driver.finish_step(left_idle=True)
    driver.send_request(Cancel(KEY))
    driver.complete_load()
    driver.complete_save()
    driver.complete_load()
    [instruction] = driver.complete_save()
    assert instruction.task == StopTask("release")
    assert list_statuses(driver.finish_step(SUCCESS)) == [("settled", "succeeded")]


def test_cancel_while_worktree_opens_rolls_back_and_skips_turn(driver):
    driver.send_request(replace(RUN, worktree=Worktree()), workspace_id="new", cwd="/trees/new")
    driver.complete_load()
    driver.send_event(QueueEntered(True))
    assert type(driver.complete_save()[0].task) is OpenWorkspace
    driver.send_request(Cancel(KEY))
    assert list_types(driver.complete_save()) == [Abort]
    [instruction] = driver.finish_step(SUCCESS)
    assert (type(instruction.task), instruction.task.teardown) == (RollBackWorkspace, False)
    assert RemoveAgent("call-1") in driver.last_save.changes
    assert list_statuses(driver.finish_step(SUCCESS)) == [("settled", "canceled")] * 2


def test_stop_of_agent_cancels_its_queued_prompt(driver):
    driver.submit_prompt(is_admitted=False)
    driver.complete_save()
    driver.send_event(Flushed(1))
    [reply] = list_replies(driver.complete_save())
    assert reply.operation.error == COMPLETION_BY_REASON["stop"].error


# Repeats, conflicts and claims


def test_repeat_during_turn_joins_it_without_second_dispatch(driver):
    driver.start_turn()
    driver.send_request(PROMPT)
    assert driver.complete_load(agent=AGENT) == []
    replies = list_replies(driver.finish_step())
    assert [reply.operation.repeated for reply in replies] == [False, True]


def test_different_prompt_under_same_key_conflicts(driver):
    driver.start_turn()
    driver.send_request(replace(PROMPT, prompt="do something else"))
    [response] = driver.complete_load(agent=AGENT)
    assert response.reply.error.code == ErrorCode.KEY_CONFLICT


@pytest.mark.parametrize(("delivered", "expected"), [(False, EnterQueue), (True, ClientResponse)])
def test_repeat_after_failure_runs_again_only_if_undelivered(driver, delivered, expected):
    driver.send_request(RUN)
    driver.complete_load()
    driver.send_event(QueueEntered(True))
    driver.complete_save()
    driver.finish_step(SUCCESS)
    driver.finish_step(replace(LAUNCH_FAILURE, delivered=delivered))
    driver.send_request(RUN)
    assert list_types(driver.complete_load()) == [expected]


def test_late_and_duplicate_reports_are_ignored(driver):
    driver.start_turn()
    assert driver.send_event(Finished(0, "turn", ANSWER)) == []
    assert driver.send_event(Finished(1, "open", SUCCESS)) == []


@pytest.fixture
def claim():
    """The claim of another key that is delivering PROMPT's message id."""
    holder = FenceDriver("holder")
    holder.start_turn(replace(PROMPT, key="holder", message_id=KEY))
    phase = holder.stored_record.current_phase
    return Claim("holder", phase.fingerprint, phase)


def test_claim_taken_during_save_makes_key_follow_and_share_result(driver, claim):
    driver.submit_prompt()
    assert list_types(driver.send_event(Stale())) == [LeaveQueue, Load]
    driver.complete_load(agent=AGENT, claim=claim)
    assert driver.complete_save() == [Follow(KEY, claim.phase.number)]
    driver.send_event(Followed())
    finished_claim = replace(claim, phase=phases.set_completion(claim.phase, ANSWER))
    driver.complete_load(agent=AGENT, claim=finished_claim)
    [reply] = list_replies(driver.complete_save())
    assert (reply.operation.text, reply.operation.repeated) == ("fixed", True)


def test_follower_runs_if_holder_drops_claim(driver, claim):
    driver.send_request(PROMPT)
    driver.complete_load(agent=AGENT, claim=claim)
    driver.complete_save()
    driver.send_event(Followed())
    assert list_types(driver.complete_load(agent=AGENT)) == [EnterQueue]
    [save] = driver.send_event(QueueEntered(True))
    assert AddClaim(AGENT.id, KEY, claim.fingerprint) in save.changes


def test_admitted_prompt_fails_if_its_agent_was_removed_while_it_was_queued(driver):
    driver.submit_prompt(is_admitted=False)
    driver.complete_save()
    [query] = driver.send_event(Admitted(1))
    assert query.to_prompt  # so a second creation that is queued behind it does not count
    driver.complete_load(missing=ErrorInfo(ErrorCode.AGENT_NOT_FOUND, "There is no such agent."))
    assert list_statuses(driver.complete_save()) == [("settled", "failed")]


def test_steer_that_misses_turn_is_queued(driver):
    busy_error = ErrorInfo(ErrorCode.AGENT_BUSY, "The agent is busy.")
    driver.send_request(replace(PROMPT, busy="steer"))
    driver.complete_load(agent=AGENT)
    driver.send_event(QueueEntered(False, rejection=busy_error))
    assert type(driver.complete_save()[0].task) is Steer
    assert list_types(driver.finish_step(Completion("failed", busy_error))) == [Load]
    assert DropClaim(AGENT.id, KEY) in driver.last_save.changes
    [entry] = driver.complete_load(agent=AGENT)
    assert (type(entry), entry.only_if_free) == (EnterQueue, False)


# Limits


def test_deadline_aborts_turn_but_keeps_result_completed_in_time(driver):
    instruction = driver.start_turn(deadline=START_TIME + 5)
    driver.now = driver.timer_at
    assert driver.now == START_TIME + 5
    assert list_types(driver.send_event(Tick())) == [Save]
    assert driver.complete_save() == [Abort(instruction, "deadline")]
    assert list_statuses(driver.finish_step(ANSWER)) == [("settled", "succeeded")]


def test_deadline_that_expires_during_queue_commit_prevents_dispatch(driver):
    driver.submit_prompt(is_admitted=False, deadline=START_TIME + 5)
    driver.send_event(Admitted(1))
    driver.now += 6
    assert list_types(driver.complete_save()) == list_types(driver.complete_save()) == [Save]
    assert list_statuses(driver.complete_save()) == [("settled", "timed_out")]


def test_renewal_extends_lease_only_before_expiry(driver):
    driver.start_turn(replace(PROMPT, limits=Limits(lease=10)))
    driver.now += 9
    driver.send_request(Renew(KEY))
    assert driver.complete_save()[0].task.lease_until == START_TIME + 19
    driver.now += 10
    driver.send_request(Renew(KEY))
    assert driver.complete_save()[0].reason == "lease"


def test_exceeded_budget_aborts_turn(driver):
    instruction = driver.start_turn(replace(PROMPT, limits=Limits(budget=1)))
    driver.send_event(UsageUpdated(1, Usage(cost_usd=2)))
    assert list_types(driver.complete_save(overspent=(KEY,))) == [CancelDescendant, Save]
    assert driver.complete_save() == [Abort(instruction, "budget")]


# Children


def test_cancel_of_parent_settles_only_after_its_descendants(driver):
    driver.send_request(Cancel(KEY))
    driver.complete_load()
    assert driver.complete_save(descendants={"child": "working"}) == [CancelDescendant(KEY)]
    messages = driver.send_event(DescendantSettled("child", unknown=False))
    assert list_statuses(messages) == [("settled", "canceled")]


def test_descendant_reports_to_its_ancestor_after_failed_commit(driver):
    driver.start_turn(replace(PROMPT, wait=False), deadline=driver.now + 1)
    driver.now += 1
    driver.send_event(CancelDescendant("parent"))
    driver.complete_load()
    driver.send_event(DISK_FULL)
    driver.now = driver.timer_at
    driver.send_event(Tick())
    driver.complete_save()
    assert DescendantSettled(KEY, unknown=False) in driver.finish_step()


def test_parent_fenced_during_child_intent_commit_prevents_dispatch(driver):
    driver.submit_prompt(replace(PROMPT, parent="parent"))
    driver.send_event(Stale())
    parent = replace(driver.stored_record, key="parent", fence="cancel")
    [save] = driver.complete_load(agent=AGENT, lineage=("parent",), parent=parent)
    assert (save.record.fence, save.record.phases) == ("parent", ())
    assert list_statuses(driver.complete_save()) == [("settled", "canceled")]


def test_child_reports_to_ancestor_only_after_its_turn_has_stopped(driver):
    instruction = driver.start_turn()
    driver.send_event(CancelDescendant("parent"))
    driver.complete_load(inherited_fence="parent")
    assert driver.complete_save() == [Abort(instruction, "parent")]
    assert DescendantSettled(KEY, unknown=False) in driver.finish_step(CANCELED)


# Storage failure


def test_failed_intent_commit_frees_slot_and_dispatches_nothing(driver):
    driver.submit_prompt()
    leave, response = driver.send_event(DISK_FULL)
    assert (leave, response.reply.error.code) == (LeaveQueue(KEY), ErrorCode.STORAGE_FAILED)


def test_failed_fence_commit_sends_no_abort(driver):
    driver.start_turn()
    driver.send_request(Cancel(KEY))
    [response] = driver.send_event(DISK_FULL)
    assert "Nothing is canceled" in response.reply.error.message


def test_stop_is_sent_even_if_its_commit_fails(driver):
    driver.send_request(Control(KEY, "stop", AGENT.id))
    driver.complete_load(agent=AGENT)
    instruction, response = driver.send_event(DISK_FULL)
    assert instruction.task == StopTask("stop")
    assert response.reply.error.code == ErrorCode.STORAGE_FAILED


def test_failed_result_commit_resends_instruction_after_retry_delay(driver):
    instruction = driver.start_turn()
    driver.send_event(Finished(1, "turn", ANSWER))
    assert driver.send_event(DISK_FULL) == []
    driver.now = driver.timer_at
    assert driver.now == START_TIME + STORAGE_RETRY_S
    assert driver.send_event(Tick()) == [instruction]


# Recovery


def test_recovery_restores_queue_entry_and_resends_same_instruction(driver):
    instruction = driver.start_turn()
    driver.restart_fence()
    driver.send_event(Recover())
    [entry] = driver.complete_load()
    assert entry == EnterQueue(
        KEY,
        1,
        AGENT.id,
        recovering=True,
        admitted=True,
        circuit=Circuit("scripted"),
        max_wait_s=900,
    )
    assert driver.send_event(QueueEntered(True)) == driver.send_event(PeerUp()) == [instruction]


def test_crash_between_fence_commit_and_abort_sends_abort_at_recovery(driver):
    instruction = driver.start_turn()
    [save] = driver.send_request(Cancel(KEY))
    driver.stored_record = save.record
    driver.restart_fence()
    driver.send_event(Recover())
    driver.complete_load()
    assert driver.send_event(QueueEntered(True)) == [Abort(instruction, "cancel")]


def test_unknown_outcome_blocks_agent_until_resolved(driver):
    driver.start_turn()
    messages = driver.finish_step(Completion(None, delivered=True))
    assert (type(messages[0]), list_statuses(messages)) == (Block, [("unknown", None)])
    driver.send_request(Resolve(KEY, "failed"))
    driver.complete_load()
    driver.complete_save()
    driver.complete_load()
    assert driver.complete_save()[0].task == StopTask("absolve")
    messages = driver.finish_step(SUCCESS)
    assert (messages[0], list_statuses(messages)) == (LeaveQueue(KEY), [("settled", "failed")])


@pytest.mark.parametrize("is_version_1", [False, True])
def test_workspace_phase_without_agent_recovers(driver, is_version_1):
    driver.send_request(CreateWorkspace(KEY, "/repo"), workspace_id="workspace", cwd="/repo")
    driver.complete_load()
    [instruction] = driver.complete_save()
    [phase] = driver.stored_record.phases
    assert phase.agent is None
    if is_version_1:
        placeholder = AgentRecord("", "", "", "workspace", "/repo", "allow", 0)
        phase = replace(phase, agent=placeholder, location=Location())
        driver.stored_record = replace(driver.stored_record, phases=(phase,))
    driver.restart_fence()
    driver.send_event(Recover())
    assert driver.complete_load() == [instruction]
    driver.send_request(Wait(KEY))
    [reply] = list_replies(driver.finish_step(SUCCESS))
    assert (reply.operation.agent_id, reply.operation.workspace_id) == (None, "workspace")


# Remote phases


def start_remote_phase(driver, request=RUN, **loaded_fields):
    driver.send_request(request, host="builder")
    messages = driver.complete_load(remote_location=Location(host="builder"), **loaded_fields)
    assert list_types(messages) == [Save]  # the host does its own admission
    [relay] = driver.complete_save()
    return relay


def make_host_report(outcome, kind="run", **fields):
    operation = Operation(key=KEY, outcome=outcome, phases=(kind,), agent_id="a1", **fields)
    return Relayed("builder", 1, operation)


@pytest.mark.parametrize(("work", "kind"), [(RUN, "run"), (PROMPT, "send")])
def test_remote_result_is_committed_before_host_may_forget_it(driver, work, kind):
    assert start_remote_phase(driver, work).is_first
    report = make_host_report("settled", kind, result="succeeded", delivered=True)
    assert list_types(driver.send_event(report)) == [Save]
    forget, response = driver.complete_save()
    assert forget == Forget(1)
    assert (response.reply.operation.agent_id, response.reply.operation.host) == ("a1", "builder")


def test_remote_cancel_stays_pending_until_host_confirms(driver):
    start_remote_phase(driver)
    driver.send_request(Cancel(KEY))
    [relay] = driver.complete_save()
    assert (type(relay), relay.fence, relay.is_first) == (Relay, "cancel", False)
    assert driver.send_event(Relayed("builder", 1)) == []  # the host is unreachable
    driver.send_event(make_host_report("settled", result="canceled", fenced=True))
    assert list_statuses(driver.complete_save()) == [("settled", "canceled")] * 2


def test_request_rejected_by_host_does_not_occupy_key(driver):
    start_remote_phase(driver)
    rejection = make_failure(ErrorCode.FORBIDDEN, "The grant does not allow it.")
    driver.send_event(Relayed("builder", 1, completion=rejection, refused=True))
    [reply] = list_replies(driver.complete_save())
    assert reply.error == rejection.error
    assert start_remote_phase(driver, replace(RUN, prompt="another")).request.prompt == "another"


def test_remote_request_carries_remaining_budget_of_ancestors(driver):
    request = replace(RUN, limits=Limits(budget=5))
    assert start_remote_phase(driver, request, budget_left_usd=2).budget_usd == 2
