import random

import msgspec
import pytest

from corral.actors.admission.breaker import IDLE_TIMEOUT_S, SIBLING_REPORT_TTL_S
from corral.actors.admission.machine import Admission
from corral.protocol.api.errors import ErrorCode, ErrorInfo
from corral.protocol.messages.admission import (
    Admitted,
    Block,
    Circuit,
    CloseCircuit,
    EnterQueue,
    GroupRepeated,
    LeaveQueue,
    OpenCircuit,
    Pause,
    Paused,
    QueueEntered,
    Resumed,
)
from corral.protocol.messages.base import SetTimer, Tick
from corral.protocol.messages.hooks import ProviderChanged

CIRCUIT = Circuit("claude", "opus", "digest")
OTHER_CIRCUIT = Circuit("codex", None, "digest")
RATE_LIMITED = ErrorInfo(ErrorCode.RATE_LIMITED, "The limit is reached.")
LOGIN_REFUSED = ErrorInfo(ErrorCode.LOGIN_REFUSED, "The login is refused.")
ACTIONS = ["enter"] * 6 + ["outage"] * 4 + ["finish", "wait"] * 2 + ["cancel", "restart"]


class BreakerDriver:
    """Tracks what the fences have been told, and delivers a Tick only if one was requested."""

    def __init__(self, max_running=8):
        self.machine = Admission(max_running=max_running, has_hooks=True)
        self.now, self.timer_at = 0.0, None
        self.entries = {}
        self.running = {}  # whether each key is a probe
        self.pauses = {}
        self.hook_events = []
        self.entry_count = self.effect_count = 0

    def send_event(self, event):
        effects = self.machine.step(event, self.now)
        self.effect_count += len(effects)
        for effect in effects:
            if isinstance(effect, SetTimer):
                self.timer_at = (
                    effect.at if self.timer_at is None else min(self.timer_at, effect.at)
                )
                continue
            key = effect.to.removeprefix("fence/")
            match effect.message:
                case Admitted() | QueueEntered(admitted=True):
                    assert key not in self.running
                    self.running[key] = effect.message.is_probe
                    self.pauses.pop(key, None)
                case Paused(pause=pause):
                    assert key not in self.running
                    self.pauses[key] = pause
                case Resumed():
                    self.pauses.pop(key, None)
                case ProviderChanged():
                    self.hook_events.append(effect.message)

    def enter_queue(self, *keys, agent_id=None, **fields):
        for key in keys:
            self.entry_count += 1
            fields = {"circuit": CIRCUIT, "max_wait_s": 900} | fields
            self.entries[key] = EnterQueue(key, self.entry_count, agent_id or key, **fields)
            self.send_event(self.entries[key])

    def leave_queue(self, key):
        for mapping in (self.entries, self.running, self.pauses):
            mapping.pop(key, None)
        self.send_event(LeaveQueue(key))

    def report_outage(self, key, delay_s=10, error=RATE_LIMITED):
        del self.running[key]
        self.pauses[key] = Pause(error, self.now + delay_s)
        self.send_event(OpenCircuit(key, self.pauses[key]))

    def advance_time(self, seconds):
        end_time = self.now + seconds
        while self.timer_at is not None and self.timer_at <= end_time:
            self.now, self.timer_at = max(self.now, self.timer_at), None
            self.send_event(Tick())
        self.now = end_time

    def restart_machine(self):
        running, self.running, self.timer_at = self.running, {}, None
        self.machine = Admission(max_running=self.machine.max_running, has_hooks=True)
        for key, entry in self.entries.items():
            pause = Pause(RATE_LIMITED, 0) if running.get(key) else self.pauses.get(key)
            self.send_event(
                msgspec.structs.replace(
                    entry, recovering=True, admitted=key in running, pause=pause
                )
            )
        self.advance_time(0)

    def get_retry_times(self):
        return {key: pause.retry_at for key, pause in self.pauses.items()}


def start_outage(keys="abc", max_running=1, error=RATE_LIMITED, **fields):
    """The first of `keys` has met an outage, which is to be probed at the time 10."""
    driver = BreakerDriver(max_running)
    driver.enter_queue(*keys, **fields)
    driver.report_outage(keys[0], error=error)
    return driver


def test_outage_delays_queued_and_new_keys_until_one_probe_is_due():
    driver = start_outage()
    driver.enter_queue("d")
    driver.advance_time(9.9)
    assert (driver.running, driver.get_retry_times()) == ({}, dict.fromkeys("abcd", 10))
    driver.advance_time(100)
    assert driver.running == {"a": True}


def test_same_key_probes_again_and_each_key_learns_the_new_time():
    driver = start_outage("abc", max_running=2)
    driver.report_outage("b", delay_s=12)
    assert driver.get_retry_times() == dict.fromkeys("abc", 10)
    for retry_at in (30, 50):
        driver.advance_time(driver.pauses["a"].retry_at - driver.now)
        assert driver.running == {"a": True}
        driver.report_outage("a", delay_s=20)
        assert driver.get_retry_times() == dict.fromkeys("abc", retry_at)


def test_successful_probe_releases_all_keys_within_max_running():
    driver = start_outage("abcd", max_running=2)
    driver.report_outage("b")
    driver.advance_time(10)
    driver.send_event(CloseCircuit("a"))
    assert (driver.running, driver.pauses) == ({"a": True, "b": False}, {})
    driver.leave_queue("a")
    assert driver.running == {"b": False, "c": False}


def test_delayed_key_stays_first_in_its_agents_queue():
    driver = start_outage("ab", max_running=8, agent_id="agent")
    driver.enter_queue("c", agent_id="agent", circuit=None)
    driver.leave_queue("b")
    assert driver.running == {}
    driver.leave_queue("a")
    assert driver.running == {"c": False}


@pytest.mark.parametrize(
    "circuit",
    [None, OTHER_CIRCUIT, Circuit("claude", "haiku", "digest"), Circuit("claude", "opus", "other")],
)
def test_other_circuit_gets_the_freed_slot(circuit):
    driver = BreakerDriver(1)
    driver.enter_queue("a", "b")
    driver.enter_queue("other", circuit=circuit)
    driver.report_outage("a")
    assert driver.running == {"other": False}


@pytest.mark.parametrize("event", [LeaveQueue("a"), Block("a", RATE_LIMITED)])
def test_probe_without_result_is_replaced_by_a_started_key(event):
    driver = BreakerDriver(2)
    driver.enter_queue("a", "started", "unstarted")
    driver.report_outage("a")
    driver.report_outage("started")
    driver.advance_time(10)
    driver.send_event(event)
    assert driver.running == {"a": True, "started": True}


@pytest.mark.parametrize("max_wait_s", [0, 5, 900])
def test_key_with_fallback_learns_of_the_pause_at_once(max_wait_s):
    driver = start_outage("a")
    driver.leave_queue("a")
    driver.enter_queue("b", has_fallback=True, max_wait_s=max_wait_s)
    assert (driver.running, driver.get_retry_times()) == ({}, {"b": 10})


@pytest.mark.parametrize(
    ("error", "fields"), [(RATE_LIMITED, {"max_wait_s": 0}), (LOGIN_REFUSED, {})]
)
def test_key_that_does_not_wait_is_an_extra_probe(error, fields):
    driver = start_outage(error=error, waits_for_login=True)
    driver.enter_queue("foreground", **fields)
    assert (driver.running, list(driver.pauses)) == ({"foreground": True}, ["a", "b", "c"])
    driver.send_event(CloseCircuit("foreground"))
    assert driver.pauses == {}


def test_keys_that_cannot_wait_for_the_reset_share_one_early_probe():
    driver = start_outage("a", max_running=8)
    driver.enter_queue("b", "c", max_wait_s=5)
    assert (driver.running, driver.pauses) == (
        {"a": True},
        dict.fromkeys("bc", Pause(RATE_LIMITED, 0)),
    )
    driver.report_outage("a")
    assert driver.get_retry_times() == dict.fromkeys("abc", 10)


def test_pause_without_keys_is_probed_by_the_next_key_at_once():
    driver = start_outage("a", max_running=8)
    driver.leave_queue("a")
    driver.enter_queue("b", "c")
    assert (driver.running, driver.pauses) == ({"b": True}, {"c": Pause(RATE_LIMITED, 0)})


def test_key_that_arrives_during_probe_begins_its_wait():
    driver = start_outage("a")
    driver.advance_time(60)
    driver.enter_queue("b")
    assert (driver.running, driver.get_retry_times()) == ({"a": True}, {"b": 10})


@pytest.mark.parametrize("cause", [None, "other parent", "repeat", "old report"])
def test_sibling_of_reporter_is_no_early_probe_without_cause(cause):
    driver = BreakerDriver()
    driver.enter_queue("a", lineage=("batch",))
    driver.report_outage("a", delay_s=86400)
    driver.leave_queue("a")
    if cause == "repeat":
        driver.send_event(GroupRepeated("batch"))
    driver.advance_time(SIBLING_REPORT_TTL_S if cause == "old report" else 1)
    driver.enter_queue("b", lineage=("other" if cause == "other parent" else "batch",))
    assert driver.running == ({"b": True} if cause else {})


def test_pause_without_keys_is_forgotten():
    driver = start_outage("a")
    driver.leave_queue("a")
    driver.advance_time(10 + IDLE_TIMEOUT_S)
    assert driver.machine.breakers == {}


def test_parent_of_delayed_child_lends_its_slot_to_the_probe():
    driver = start_outage("a")
    driver.enter_queue("parent", circuit=OTHER_CIRCUIT)
    driver.enter_queue("child", lineage=("parent",))
    driver.advance_time(10)
    assert driver.running == {"parent": False, "a": True}


def test_child_of_probe_is_not_delayed():
    driver = start_outage()
    driver.advance_time(10)
    driver.enter_queue("child", lineage=("a",))
    assert driver.running == {"a": True, "child": True}


def test_restart_restores_latest_pause_before_any_key_is_admitted():
    driver = BreakerDriver()
    driver.now = 5
    driver.enter_queue("queued", recovering=True)
    driver.enter_queue("other", recovering=True, circuit=OTHER_CIRCUIT)
    driver.enter_queue("stale", recovering=True, pause=Pause(RATE_LIMITED, 1))
    driver.enter_queue("latest", recovering=True, pause=Pause(RATE_LIMITED, 10))
    driver.advance_time(0)
    assert driver.running == {"other": False}
    assert driver.get_retry_times() == dict.fromkeys(["queued", "stale", "latest"], 10)
    assert driver.hook_events == []


def test_restart_during_probe_admits_no_second_one():
    driver = start_outage(max_running=1)
    driver.advance_time(10)
    driver.machine.max_running = 8
    driver.restart_machine()
    assert driver.running == {"a": True}


def test_hooks_get_one_event_at_each_end_of_a_pause():
    driver = start_outage("ab", max_running=2)
    driver.report_outage("b")
    driver.advance_time(10)
    driver.report_outage("a")
    driver.advance_time(10)
    driver.send_event(CloseCircuit("a"))
    driver.send_event(CloseCircuit("a"))
    assert driver.hook_events == [
        ProviderChanged("provider_paused", "a", "claude", "opus", RATE_LIMITED, 10),
        ProviderChanged("provider_resumed", "a", "claude", "opus", RATE_LIMITED, None),
    ]


@pytest.mark.parametrize("max_running", [8, 1000])
def test_effect_count_is_linear_in_the_key_count(max_running):
    keys = [str(index) for index in range(1000)]
    driver = BreakerDriver(max_running)
    driver.enter_queue(*keys)
    for index, key in enumerate(list(driver.running)):
        driver.report_outage(key, delay_s=10 + index)
    driver.restart_machine()
    driver.advance_time(10)
    for key in keys:  # each is the probe when it is canceled
        assert driver.running == {key: True}
        driver.leave_queue(key)
    assert driver.effect_count < 10 * len(keys)


def take_random_step(driver, rng, is_outage_over):
    """Take one step that is possible for the fences, and return False if there is none."""
    parent_keys = {entry.lineage[0] for entry in driver.entries.values() if entry.lineage}
    probing_parents = [key for key in driver.running if driver.running[key] and key in parent_keys]
    finishable_keys = [key for key in driver.running if key not in parent_keys]
    action = "finish" if is_outage_over else rng.choice(ACTIONS)
    if action == "enter":
        parent = rng.choice([None, *driver.running])
        driver.enter_queue(
            str(driver.entry_count),
            agent_id=None if parent else rng.choice([None, "shared"]),
            lineage=(parent, *driver.entries[parent].lineage) if parent else (),
            circuit=rng.choice([CIRCUIT, CIRCUIT, OTHER_CIRCUIT]),
            max_wait_s=rng.choice([0, 3, 900, 900]),
            waits_for_login=rng.random() < 0.5,
            has_fallback=rng.random() < 0.2,
        )
    elif action == "outage" and driver.running:
        error = rng.choice([RATE_LIMITED, LOGIN_REFUSED])
        driver.report_outage(rng.choice(list(driver.running)), rng.uniform(0, 10), error)
    elif action == "cancel" and driver.entries:
        driver.leave_queue(rng.choice(list(driver.entries)))
    elif action == "restart":
        driver.restart_machine()
    elif action == "finish" and probing_parents:  # waiting for a child takes a tool call
        driver.running[probing_parents[0]] = False
        driver.send_event(CloseCircuit(probing_parents[0]))
    elif action == "finish" and finishable_keys:
        key = rng.choice(finishable_keys)
        if driver.running[key] and rng.random() < 0.8:
            driver.send_event(CloseCircuit(key))
        driver.leave_queue(key)
    elif driver.timer_at is not None:
        driver.advance_time(max(0, driver.timer_at - driver.now))
    else:
        return False
    return True


@pytest.mark.parametrize("seed", range(300))
def test_random_outages_never_deadlock_or_leak_state(seed):
    rng = random.Random(seed)
    max_running = rng.randint(1, 3)
    driver = BreakerDriver(max_running)
    for _ in range(80):
        take_random_step(driver, rng, is_outage_over=False)
        machine = driver.machine
        assert set(driver.running) == {*machine.slot_owners, *machine.lender_by_borrower}
        assert not machine.ready or len(machine.slot_owners) >= max_running
        for breaker in machine.breakers.values():
            assert set(breaker.iterate_keys()) & set(driver.running) <= {breaker.probe}
            assert breaker.probe or driver.timer_at <= max(driver.now, breaker.due_at)
        driver.machine = msgspec.json.decode(msgspec.json.encode(machine), type=Admission)
    while take_random_step(driver, rng, is_outage_over=True):
        pass
    assert not driver.entries, "deadlock"
    assert driver.machine == Admission(max_running=max_running, has_hooks=True)
