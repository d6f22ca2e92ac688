import random

import pytest

from corral.actors.admission.machine import Admission
from corral.protocol.api.errors import ErrorInfo
from corral.protocol.messages.admission import (
    Block,
    Configure,
    EnterQueue,
    Flush,
    Flushed,
    LeaveQueue,
)
from corral.protocol.messages.base import Send


class AdmissionDriver:
    def __init__(self, max_running):
        self.machine = Admission(max_running=max_running)
        self.entry_count = 0

    def enter_queue(self, key, agent_id=None, lineage=()):
        """Return the reply, and store the other keys that were admitted in `also_admitted`."""
        self.entry_count += 1
        entry = EnterQueue(key, self.entry_count, agent_id or key, lineage)
        reply, *other_effects = self.machine.step(entry, 0)
        self.also_admitted = list_recipient_keys(other_effects)
        return reply.message

    def send_event(self, event):
        """Return the keys that `event` admits."""
        return list_recipient_keys(self.machine.step(event, 0))


def list_recipient_keys(effects):
    return [effect.to.removeprefix("fence/") for effect in effects]


def test_prompts_for_one_agent_run_in_order_while_other_agents_proceed():
    driver = AdmissionDriver(8)
    assert [driver.enter_queue(key, "a").admitted for key in "123"] == [True, False, False]
    assert driver.enter_queue("other", "b").admitted
    assert driver.send_event(LeaveQueue("1")) == ["2"]
    assert driver.send_event(LeaveQueue("2")) == ["3"]


def test_freed_slot_goes_to_ready_agent_before_next_prompt_of_same_agent():
    driver = AdmissionDriver(1)
    for key in ("a1", "a2", "b1"):
        driver.enter_queue(key, key[0])
    assert driver.send_event(LeaveQueue("a1")) == ["b1"]


def test_parent_lends_slot_to_one_descendant_at_a_time():
    driver = AdmissionDriver(1)
    assert driver.enter_queue("parent").admitted
    assert not driver.enter_queue("unrelated").admitted
    assert driver.enter_queue("first", lineage=("parent",)).admitted
    assert not driver.enter_queue("second", lineage=("parent",)).admitted
    assert driver.send_event(LeaveQueue("first")) == ["second"]
    assert driver.send_event(LeaveQueue("parent")) == []  # "second" has inherited the slot
    assert driver.send_event(LeaveQueue("second")) == ["unrelated"]


def test_parent_lends_slot_to_head_of_its_childs_queue():
    driver = AdmissionDriver(1)
    driver.enter_queue("parent")
    driver.enter_queue("unrelated")
    driver.enter_queue("head", "b")
    assert not driver.enter_queue("child", "b", lineage=("parent",)).admitted
    assert driver.also_admitted == ["head"]
    assert driver.send_event(LeaveQueue("head")) == ["child"]
    assert driver.send_event(LeaveQueue("child")) == []
    assert driver.send_event(LeaveQueue("parent")) == ["unrelated"]


def test_turn_that_queues_prompt_for_its_own_agent_keeps_its_slot():
    driver = AdmissionDriver(1)
    driver.enter_queue("first", "a")
    driver.enter_queue("next", "a", lineage=("first",))
    assert not driver.enter_queue("unrelated").admitted


def test_blocked_key_frees_its_slot_but_not_its_agent():
    driver, error = AdmissionDriver(1), ErrorInfo("blocked", "The agent is blocked.")
    for key in ("a1", "a2", "b1"):
        driver.enter_queue(key, key[0])
    assert driver.send_event(Block("a1", error)) == ["b1"]
    assert driver.enter_queue("a3", "a").rejection == error
    assert driver.send_event(LeaveQueue("b1")) == []
    assert driver.send_event(LeaveQueue("a1")) == ["a2"]


def test_raising_max_running_admits_ready_keys():
    driver = AdmissionDriver(1)
    for key in "abcd":
        driver.enter_queue(key)
    assert driver.send_event(Configure(3)) == ["b", "c"]


def test_flush_reaches_only_entries_with_lower_numbers():
    driver = AdmissionDriver(8)
    for key in "123":
        driver.enter_queue(key, "a")
    expected = [Send("fence/1", Flushed(1)), Send("fence/2", Flushed(2))]
    assert driver.machine.step(Flush("a", 3), 0) == expected


@pytest.mark.parametrize("seed", range(200))
def test_parents_waiting_for_children_never_deadlock_or_exceed_max_running(seed):
    rng = random.Random(seed)
    max_running = rng.randint(1, 3)
    driver, lineages, running = AdmissionDriver(max_running), {}, []

    def has_child(key):
        return any(lineage[:1] == (key,) for lineage in lineages.values())

    for index in range(400):
        if index < 60 and rng.random() < 0.7:
            parent = rng.choice([None, *running])
            key, lineage = str(index), (parent, *lineages[parent]) if parent else ()
            lineages[key] = lineage
            running += [key] * driver.enter_queue(key, lineage=lineage).admitted
        elif lineages:
            finishable_keys = [key for key in running if not has_child(key)]
            assert finishable_keys, "deadlock"
            key = rng.choice(finishable_keys)
            running.remove(key)
            del lineages[key]
            running += driver.send_event(LeaveQueue(key))
        leaf_keys = [key for key in running if not any(key in lineages[other] for other in running)]
        assert len(leaf_keys) <= max_running
    assert driver.machine == Admission(max_running=max_running)


@pytest.mark.parametrize("seed", range(500))
def test_turns_sharing_agents_never_deadlock_on_slots(seed):
    """Turns may still wait for each other in a cycle, which no number of slots would resolve."""
    rng = random.Random(seed)
    max_running = rng.randint(1, 2)
    driver, lineages, agent_ids, awaited_by, running = AdmissionDriver(max_running), {}, {}, {}, []
    for index in range(400):
        if index < 40 and rng.random() < 0.7:
            parent = rng.choice([None, *running])
            key, lineage = str(index), (parent, *lineages[parent]) if parent else ()
            lineages[key], agent_ids[key] = lineage, rng.choice([*"abc", key])
            is_awaited = agent_ids[key] != agent_ids.get(parent) and rng.random() < 0.7
            awaited_by[key] = parent if is_awaited else None
            running += [key] * driver.enter_queue(key, agent_ids[key], lineage).admitted
            running += driver.also_admitted
        elif finishable_keys := [key for key in running if key not in awaited_by.values()]:
            running.remove(key := rng.choice(finishable_keys))
            del awaited_by[key]
            running += driver.send_event(LeaveQueue(key))
        else:
            assert not driver.machine.ready, "deadlock"
        machine = driver.machine
        assert len(machine.slot_owners) <= max_running
        assert sorted(running) == sorted([*machine.slot_owners, *machine.lender_by_borrower])
    assert awaited_by or driver.machine == Admission(max_running=max_running)
