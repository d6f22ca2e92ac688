"""The further turns of a phase: their order, their races with aborts, and their waits."""

import pytest
from msgspec.structs import replace

from corral.actors.fence import outages
from corral.actors.fence.follow_ups import CONTINUE_PROMPT
from corral.actors.fence.machine import Fence
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.api.requests import Attachment, Cancel, Control, Limits, Run
from corral.protocol.api.results import Usage
from corral.protocol.messages.admission import (
    Admitted,
    CloseCircuit,
    Flushed,
    OpenCircuit,
    Pause,
    Paused,
    QueueEntered,
)
from corral.protocol.messages.base import Tick
from corral.protocol.messages.calls import ClientRequest, ReplyAddress
from corral.protocol.messages.instructions import ExecuteTask, Finished, Progress, UsageUpdated
from corral.protocol.messages.journal import RecordHalt, Recover, Save
from corral.protocol.messages.usage import StoreBill
from corral.protocol.storage.digests import compute_text_digest
from corral.protocol.storage.records import SUCCESS, Completion, Halt, Outage
from tests.unit.fence.fence_driver import (
    AGENT,
    ANSWER,
    KEY,
    PROMPT,
    START_TIME,
    FenceDriver,
    list_replies,
    list_statuses,
    list_types,
)

ATTACHMENTS = (Attachment("notes", "text/plain", b"text"),)
CHECKED = replace(PROMPT, verify="make", attempts=2, attach=ATTACHMENTS, expand_prompt=True)
CHECK_FAILED = Completion(
    "failed", ErrorInfo(ErrorCode.VERIFY_FAILED, "No."), delivered=True, feedback="again"
)
LIMITED = ErrorInfo(ErrorCode.RATE_LIMITED, "Limited.")


@pytest.fixture
def driver():
    return FenceDriver()


def make_outage(reset_at=None, is_prompt_retained=True):
    return Completion(
        "failed", LIMITED, delivered=True, outage=Outage(reset_at, is_prompt_retained)
    )


def admit_retry(driver, **fields):
    """Advance to the retry of a waiting phase, and return its Turn."""
    driver.now = driver.stored_record.current_phase.retry_at
    driver.send_event(Admitted(1, **fields))
    driver.complete_load(agent=AGENT)
    return driver.complete_save()[0].task


def test_feedback_is_committed_before_it_is_sent_as_literal_text(driver):
    driver.start_turn(CHECKED)
    report = Finished(1, "turn", replace(CHECK_FAILED, baseline="before"))
    assert list_types(driver.send_event(report)) == [Save]
    [instruction] = driver.complete_save()
    turn = instruction.task
    assert (instruction.number, turn.index, turn.prompt, turn.baseline) == (1, 1, "again", "before")
    assert not (turn.attach or turn.expand_prompt or turn.has_next_attempt)


def test_reports_of_earlier_turn_are_ignored(driver):
    driver.start_turn(CHECKED)
    driver.finish_step(CHECK_FAILED)
    for event in (
        Finished(1, "turn", CHECK_FAILED),
        UsageUpdated(1, Usage(1)),
        Progress(1, ANSWER),
    ):
        assert not driver.send_event(event)
    assert driver.fence.expected_completion is None


def test_result_sums_usage_of_all_turns(driver):
    driver.start_turn(CHECKED)
    driver.finish_step(replace(CHECK_FAILED, usage=Usage(1, 2, 0.5)))
    [reply] = list_replies(driver.finish_step(replace(ANSWER, usage=Usage(3, 4, 0.25))))
    assert (reply.operation.usage, reply.operation.attempt_count) == (Usage(4, 6, 0.75), 2)
    assert [change.turn_index for change in driver.last_save.changes] == [1]


@pytest.mark.parametrize("completion", [CHECK_FAILED, make_outage()])
def test_cancel_that_races_with_report_prevents_follow_up(driver, completion):
    driver.start_turn(CHECKED)
    driver.send_event(Progress(1, completion))
    driver.send_request(Cancel(KEY))
    driver.complete_save()
    messages = driver.finish_step(completion)
    assert set(list_statuses(messages)) == {("settled", "canceled")}
    assert ExecuteTask not in list_types(messages)


@pytest.mark.parametrize("reason", ["stop", "interrupt"])
def test_flush_that_races_with_outage_prevents_wait(driver, reason):
    driver.start_turn()
    driver.send_event(Flushed(1, reason))
    assert list_statuses(driver.finish_step(make_outage())) == [("settled", "canceled")]


def test_interrupt_spares_queued_prompt(driver):
    driver.submit_prompt(is_admitted=False)
    driver.complete_save()
    assert not driver.send_event(Flushed(1, "interrupt"))


@pytest.mark.parametrize("is_prompt_retained", [False, True])
def test_prompt_is_sent_again_only_if_it_is_not_retained(driver, is_prompt_retained):
    driver.start_turn(CHECKED)
    driver.finish_step(make_outage(START_TIME + 60, is_prompt_retained))
    turn = admit_retry(driver)
    expected = (CONTINUE_PROMPT, ()) if is_prompt_retained else (PROMPT.prompt, ATTACHMENTS)
    assert (turn.prompt, turn.attach) == expected
    assert turn.has_next_attempt


def test_reboot_during_wait_restores_pause_and_continues_in_new_boot(driver):
    driver.start_turn()
    driver.finish_step(make_outage(START_TIME + 60))
    driver.fence = Fence(KEY, "next boot")
    driver.send_event(Recover())
    [entry] = driver.complete_load()
    assert (entry.admitted, entry.pause.retry_at) == (False, START_TIME + 60)
    driver.send_event(QueueEntered(False))
    assert not driver.complete_load(agent=AGENT)
    assert admit_retry(driver).boot == "next boot"


def test_probe_closes_circuit_once_at_first_model_output(driver):
    driver.start_turn()
    assert OpenCircuit in list_types(driver.finish_step(make_outage()))
    assert admit_retry(driver, is_probe=True).is_probe
    progress = Progress(1, turn_index=1, has_model_output=True)
    assert driver.send_event(progress) == [CloseCircuit(KEY)]
    assert not driver.send_event(progress)


@pytest.mark.parametrize("reset_delay_s", [None, -1, 0.001])
def test_waits_add_up_to_outage_timeout_without_busy_loop(driver, reset_delay_s):
    driver.start_turn()
    for _ in range(50):
        driver.finish_step(make_outage(reset_delay_s and driver.now + reset_delay_s))
        if driver.stored_record.current_phase.retry_at >= driver.timer_at:
            break
        admit_retry(driver)
    driver.now = driver.timer_at
    assert driver.now == pytest.approx(START_TIME + Limits().outage_timeout)
    driver.send_event(Tick())
    assert list_statuses(driver.complete_save()) == [("settled", "failed")]


def test_delayed_prompt_fails_undelivered_if_reset_is_beyond_its_timeout(driver):
    driver.submit_prompt(is_admitted=False)
    driver.complete_save()
    driver.send_event(Paused(1, Pause(LIMITED, 86400, 86400)))
    driver.complete_save()
    [reply] = list_replies(driver.complete_save())
    assert not reply.operation.delivered
    assert "1970-01-02 00:00:00 UTC" in reply.operation.error.message


def test_resend_of_same_call_does_not_continue(driver):
    request = replace(PROMPT, limits=Limits(outage_timeout=0))
    driver.start_turn(request)
    driver.finish_step(make_outage())
    driver.complete_save()
    reply_to = ReplyAddress("gateway", "other name", "call-1")
    driver.send_event(ClientRequest(reply_to, request, text_digest=compute_text_digest(request)))
    assert list_statuses(driver.complete_load(agent=AGENT)) == [("settled", "failed")]


def test_backoff_grows_within_its_bounds_and_differs_by_key():
    delays = [outages.compute_backoff(KEY, count) for count in (1, 2, 3, 4, 5, 10_000)]
    assert delays == sorted(delays)
    assert outages.MIN_BACKOFF_S <= delays[0] < 7
    assert 200 < delays[-1] <= outages.MAX_BACKOFF_S
    assert outages.compute_backoff("other", 1) != delays[0]


def test_interrupt_between_attempts_of_run_aborts_follow_up_to_end_its_process(driver):
    driver.send_request(Run(key=KEY, prompt="fix it", provider="scripted", cwd="/repo", attempts=2))
    driver.complete_load()
    driver.send_event(QueueEntered(True))
    driver.complete_save()
    driver.finish_step(SUCCESS)
    driver.send_event(Flushed(1, "interrupt"))
    [abort] = driver.finish_step(CHECK_FAILED, left_idle=True)
    assert (abort.reason, abort.instruction.task.index) == ("interrupt", 1)


@pytest.mark.parametrize("is_admitted", [False, True])
@pytest.mark.parametrize("halt_delay_s", [-1, 1])
def test_recovered_wait_ends_only_for_later_interrupt(driver, halt_delay_s, is_admitted):
    driver.submit_prompt(is_admitted=False)
    driver.complete_save()
    driver.send_event(Paused(1, Pause(LIMITED, START_TIME + 30)))
    driver.complete_save()
    driver.restart_fence()
    driver.send_event(Recover())
    driver.complete_load()
    driver.send_event(QueueEntered(is_admitted))
    agent = replace(AGENT, latest_halt=Halt("interrupt", START_TIME + halt_delay_s))
    driver.complete_load(agent=agent)
    completion = driver.last_save.record.phases[0].completion
    assert (completion and completion.result) == ("canceled" if halt_delay_s > 0 else None)


@pytest.mark.parametrize("action", ["stop", "interrupt"])
def test_halt_is_committed_with_its_intent(driver, action):
    driver.send_request(Control(KEY, action, AGENT.id))
    [save] = driver.complete_load(agent=AGENT)
    assert save.changes == (RecordHalt(AGENT.id, Halt(action, START_TIME)),)


@pytest.mark.parametrize("is_probe_failed", [False, True])
def test_fallback_waits_briefly_for_probe_in_progress(driver, is_probe_failed):
    request = Run(key=KEY, prompt="fix it", provider="scripted", cwd="/repo", fallback=("backup",))
    driver.send_request(request, fallback_kinds=("acp",))
    driver.complete_load()
    driver.send_event(QueueEntered(False))
    driver.complete_save()
    driver.send_event(Paused(1, Pause(LIMITED, START_TIME)))
    assert not driver.complete_save()
    assert driver.timer_at == START_TIME + outages.PROBE_GRACE_S
    if is_probe_failed:
        driver.send_event(Paused(1, Pause(LIMITED, START_TIME + 60)))
        driver.complete_save()
    else:
        driver.now = driver.timer_at
        driver.send_event(Tick())
    driver.complete_load()
    assert driver.last_save.record.current_phase.agent.provider == "backup"


def test_bill_of_replaced_agent_is_stored(driver):
    driver.start_turn()
    old_agent = replace(AGENT, id="old")
    driver.send_event(StoreBill(old_agent.id, 1, 7, Usage(1, 2, 0.5), None))
    [save] = driver.complete_load(agent=old_agent)
    assert [(change.agent, change.bill_index) for change in save.changes] == [(old_agent, 7)]
