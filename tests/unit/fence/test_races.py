"""Event orders that the simulator reaches too rarely to guard."""

from msgspec.structs import replace

from corral.protocol.api.requests import Cancel, Create, Limits, Renew, Worktree
from corral.protocol.messages.admission import Admitted, Block, LeaveQueue, QueueEntered
from corral.protocol.messages.instructions import Finished
from corral.protocol.messages.journal import RemoveAgent
from corral.protocol.storage.records import COMPLETION_BY_REASON, SUCCESS, Completion
from tests.unit.fence.fence_driver import AGENT, KEY, PROMPT, FenceDriver, list_types


def start_creation(driver, **fields):
    """Step a Create until its agent is being launched."""
    request = Create(KEY, "scripted", "/repo", **fields)
    driver.send_request(request, provider_kind="acp", workspace_id="w", cwd="/worktrees/w")
    driver.complete_load()
    driver.send_event(QueueEntered(True))
    driver.complete_save()
    driver.finish_step(SUCCESS)


def test_agent_stays_blocked_after_later_phase_of_unknown_key_ends():
    driver = FenceDriver()
    start_creation(driver)
    agent = driver.stored_record.current_phase.agent
    driver.send_request(replace(PROMPT, agent=agent.id))
    driver.complete_load(agent=agent)
    driver.complete_save()
    messages = driver.finish_step(Completion(None)) + driver.complete_save()
    assert driver.stored_record.current_phase is None
    assert Block in list_types(messages) and LeaveQueue not in list_types(messages)


def test_canceled_creation_stays_listed_while_its_process_is_idle():
    driver = FenceDriver()
    start_creation(driver, worktree=Worktree())
    driver.send_request(Cancel(KEY))
    driver.complete_save()
    driver.finish_step(SUCCESS, left_idle=True)
    assert ("undo",) in [phase.steps for phase in driver.stored_record.phases]
    assert RemoveAgent not in list_types(driver.last_save.changes)


def test_lease_that_expired_at_keeper_fences_key_despite_renewal():
    driver = FenceDriver()
    instruction = driver.start_turn(replace(PROMPT, limits=Limits(lease=10)))
    driver.now += 9
    driver.send_request(Renew(KEY))
    driver.complete_save()
    driver.send_event(Finished(instruction.number, "turn", COMPLETION_BY_REASON["lease"]))
    assert driver.last_save.record.fence == "lease"


def test_queued_prompt_asks_whether_its_agent_awaits_a_second_creation():
    driver = FenceDriver()
    driver.submit_prompt(is_admitted=False)
    driver.complete_save()
    [query] = driver.send_event(Admitted(1))
    assert (query.agent, query.to_prompt) == (AGENT.id, True)
